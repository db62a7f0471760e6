// The multiscale kernel's state. Each level's clouds and matching are in global memory, read through
// the L1 cache; what every bid or round touches is in shared memory.
#pragma once

#include "emd/blocks.h"
#include "emd/market.cuh"

namespace pcaug::emd {

constexpr int kMinBlockShift = 5;  // a block of objects is at least one row of kWarp
constexpr int kMaxBidsPerRound = 512;
constexpr int kClaimSlots = 4096;  // objects that share a slot cannot be sold in the same round

// Serves one level at a time.
struct SearchState {
  BlockTable table;
  Bid bids[kMaxBidsPerRound];
  unsigned claims[kClaimSlots];                      // zero between rounds
  unsigned requeued_lanes[kMaxBidsPerRound / kWarp];  // one ballot per kWarp bids
  uint8_t shortlists[kWarp][kMostBlocks];            // one list of blocks per warp
};
static_assert(kMostBlocks <= 256, "a block's index must fit a byte");
static_assert(sizeof(SearchState::bids) >= sizeof(int) * kMaxPoints / 32, "pair_greedily lists its objects there");

// A pair's workspace holds both clouds' sort keys, then the levels from the finest to the coarsest.
struct MultiscaleLayout {
  static constexpr int kMaxCoarsestSize = 256;  // points; coarser levels would add rounds of few bids
  static constexpr int kMaxLevels = 5;
  static constexpr int kAlignment = 128;  // bytes in a cache line
  static_assert(kMaxPoints <= kMaxCoarsestSize << 2 * (kMaxLevels - 1));

  // A Layout with its objects padded to whole blocks, followed by a byte per bidder.
  struct Level {
    Layout layout;
    size_t offset;  // within the batch's workspace
    int block_shift;
  } levels[kMaxLevels];
  int coarsest_level;  // level 0 is the finest
  size_t keys_offset, pair_bytes;

  // Of the first pair. Tests lower `max_coarsest_size`, to give small clouds several levels.
  explicit MultiscaleLayout(int point_count, int max_coarsest_size = kMaxCoarsestSize)
      : levels{}, coarsest_level(0), keys_offset(0),
        pair_bytes(round_up(2 * sizeof(unsigned) * point_count, kAlignment)) {
    for (int size = point_count;; size = divide_up(size, kFamily), ++coarsest_level) {
      const int block_shift = get_block_shift(size, kMinBlockShift);
      Layout layout(round_up(size, 1 << block_shift));
      layout.points = size;
      levels[coarsest_level] = {layout, pair_bytes, block_shift};
      pair_bytes += round_up(layout.bytes + size, kAlignment);
      if (size <= max_coarsest_size) break;
    }
  }
  MultiscaleLayout() = default;

  __device__ void advance_to_pair(int64_t pair) {
    keys_offset += pair * pair_bytes;
    for (Level& level : levels) level.offset += pair * pair_bytes;
  }
};

// A BlockMarket between sorted clouds, in the coordinates of cost_between. Functions that take any
// Market use the members here that hide the base's.
template <bool Squared> struct LevelMarket : BlockMarket<Squared> {
  using Base = BlockMarket<Squared>;

  SearchState& search;
  Bid* const bids;
  uint8_t* const preferred_block;  // per bidder: that of its last bid
  const int block_shift;

  __device__ LevelMarket(const MultiscaleLayout::Level& level, char* workspace, Control& control, SearchState& search)
      : Base(level.layout, workspace + level.offset, control), search(search), bids(search.bids),
        preferred_block(reinterpret_cast<uint8_t*>(workspace + level.offset + level.layout.bytes)),
        block_shift(level.block_shift) {}

  // Rows are contiguous, so that each starts a cache line.
  __device__ Point& object(int row, int column) { return object(row * kWarp + column); }
  __device__ Point& object(int j) { return this->objects[j]; }
  __device__ unsigned& get_claim(int j) { return search.claims[unsigned(j) % kClaimSlots]; }

  __device__ int get_block_count() const { return this->rows >> (block_shift - kMinBlockShift); }
  __device__ int get_block_begin(int block) const { return block << block_shift; }
  __device__ int get_block_end(int block) const { return lesser((block + 1) << block_shift, this->n); }

  static __device__ int32_t cost(const Point& a, const Point& b) {
    const float unrounded = Base::get_unrounded_cost(a, b);
    return __float_as_int(Squared ? unrounded + kRounder : fmaf(2, unrounded, kRounder));
  }
};

}  // namespace pcaug::emd
