// Chooses one row for each distinct cell key of a cloud, with a hash table.
#pragma once

#include <algorithm>
#include <vector>

#include "packed/random.h"

namespace pcaug::packed {

// Open addressing with linear probing. An entry holds its key's chosen row so far in the low bits,
// and a tag from the key's hash in the others, so that a collision seldom has to read the key.
class CellTable {
 public:
  CellTable(const int64_t* keys, int64_t rows, bool is_random, uint64_t seed)
      : keys_(keys), rows_(rows), is_random_(is_random), seed_(seed), entries_(std::min<int64_t>(3 * rows + 1, UINT32_MAX), kEmpty) {
    while (row_mask_ < rows) row_mask_ = 2 * row_mask_ + 1;
  }

  // Marks one row of each key: a uniform choice if `is_random`, otherwise the first.
  void insert_all(uint8_t* mask) {
    std::fill_n(mask, rows_, 1);
    Probe blocks[2][kBlockRows];
    prefetch_block(0, blocks[0]);
    for (int64_t begin = 0, block = 0; begin < rows_; begin += kBlockRows, block ^= 1) {
      prefetch_block(begin + kBlockRows, blocks[block ^ 1]);
      // Most rows find an empty slot, and take it without an unpredictable branch.
      Probe deferred[kBlockRows];
      int deferred_count = 0;
      for (int i = 0, count = std::min<int64_t>(kBlockRows, rows_ - begin); i < count; ++i) {
        const Probe probe = blocks[block][i];
        const uint32_t entry = entries_[probe.slot];
        entries_[probe.slot] = choose(entry == kEmpty, probe.entry, entry);
        deferred[deferred_count] = probe;
        deferred_count += entry != kEmpty;
      }
      for (int i = 0; i < deferred_count; ++i) insert(deferred[i], mask);
    }
  }

  // After `insert_all`, returns the chosen row that has the key of `row`.
  uint32_t get_representative(uint32_t row) { return find_entry(make_probe(row)) & row_mask_; }

 private:
  static constexpr uint32_t kEmpty = UINT32_MAX;  // no row has all the bits of row_mask_
  static constexpr int kBlockRows = 64;

  struct Probe {
    uint32_t slot, entry;
  };

  static uint32_t choose(bool condition, uint32_t if_true, uint32_t if_false) {
    return if_false ^ ((if_false ^ if_true) & -uint32_t(condition));
  }

  Probe make_probe(uint32_t row) const {
    uint64_t hash = keys_[row] * 0x9e3779b97f4a7c15u;
    hash = (hash ^ hash >> 32) * 0xbf58476d1ce4e5b9;
    return {uint32_t((hash >> 32) * entries_.size() >> 32), (uint32_t(hash) & ~row_mask_) | row};
  }

  void prefetch_block(int64_t begin, Probe* __restrict probes) const {
    for (int i = 0, count = std::min<int64_t>(kBlockRows, rows_ - begin); i < count; ++i) {
      probes[i] = make_probe(begin + i);
      __builtin_prefetch(&entries_[probes[i].slot]);
    }
  }

  // Returns the entry that has the probe's key, or else the first empty one.
  uint32_t& find_entry(Probe probe) {
    for (uint32_t slot = probe.slot;; slot = slot + 1 == entries_.size() ? 0 : slot + 1) {
      uint32_t& entry = entries_[slot];
      if (entry == kEmpty) return entry;
      if ((entry ^ probe.entry) <= row_mask_ && keys_[entry & row_mask_] == keys_[probe.entry & row_mask_]) return entry;
    }
  }

  // The row with the lowest priority wins its cell. hash32 is a bijection, so there are no ties.
  void insert(Probe probe, uint8_t* mask) {
    uint32_t& entry = find_entry(probe);
    if (entry == kEmpty) return void(entry = probe.entry);
    const uint32_t row = probe.entry & row_mask_, holder = entry & row_mask_;
    const bool wins = is_random_ ? hash32(seed_, row) < hash32(seed_, holder) : row < holder;
    entry = choose(wins, probe.entry, entry);
    mask[choose(wins, holder, row)] = 0;
  }

  const int64_t* keys_;
  int64_t rows_;
  bool is_random_;
  uint64_t seed_;
  std::vector<uint32_t> entries_;
  uint32_t row_mask_ = 0;
};

}  // namespace pcaug::packed
