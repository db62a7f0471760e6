// Selection of rows within one cloud, in linear time. These loops are bound by memory and branches,
// so they are compiled once.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <vector>

#include "packed/random.h"

namespace pcaug::packed {

// An unsigned integer with the same order as `score`.
inline uint32_t get_ordered_bits(float score) {
  const int32_t bits = cast_bits<int32_t>(score);
  return bits ^ (bits >> 31 | INT32_MIN);
}

// Marks the `count` lowest scores; ties go to the first rows. A histogram of the high bits finds the
// bin of the threshold, and only that bin is searched.
inline void mask_lowest(const float* __restrict scores, uint8_t* __restrict mask, int64_t rows, int64_t count) {
  if (count <= 0 || count >= rows) return void(std::fill_n(mask, rows, count > 0));
  constexpr int kShift = 20, kBins = 1 << (32 - kShift);
  // Neighbouring rows often share a bin; two histograms halve that dependency chain.
  uint32_t histograms[2][kBins] = {};
  const int64_t half = rows / 2;
  for (int64_t i = 0; i < half; ++i)
    ++histograms[0][get_ordered_bits(scores[i]) >> kShift], ++histograms[1][get_ordered_bits(scores[half + i]) >> kShift];
  if (rows % 2) ++histograms[0][get_ordered_bits(scores[rows - 1]) >> kShift];
  uint32_t bin = 0;
  for (; count > histograms[0][bin] + histograms[1][bin]; ++bin) count -= histograms[0][bin] + histograms[1][bin];

  const uint32_t bin_start = bin << kShift;
  for (int64_t i = 0; i < rows; ++i) mask[i] = get_ordered_bits(scores[i]) < bin_start;
  std::vector<uint64_t> candidates;  // a score's bits, then its row
  candidates.reserve(histograms[0][bin] + histograms[1][bin]);
  for (int64_t i = 0; i < rows; ++i)
    if (const uint64_t bits = get_ordered_bits(scores[i]); bits >> kShift == bin) candidates.push_back(bits << 32 | i);
  std::nth_element(candidates.begin(), candidates.begin() + count, candidates.end());
  for (int64_t i = 0; i < count; ++i) mask[uint32_t(candidates[i])] = 1;
}

// Marks `count` uniformly chosen rows, by rejection sampling of the smaller of the two sets.
inline void mask_random(uint8_t* mask, int64_t rows, int64_t count, uint64_t seed) {
  const bool value = 2 * count <= rows;
  std::fill_n(mask, rows, !value);
  for (int64_t remaining = value ? count : rows - count, draw = 0; remaining > 0; ++draw) {
    uint8_t& entry = mask[sample_index(seed, draw, rows)];
    remaining -= entry != value;
    entry = value;
  }
}

// Writes the rows from `begin` to `end` that `mask` marks, and returns their count. `index` has room for all.
inline int64_t list_masked(const uint8_t* mask, int64_t* __restrict index, int64_t begin, int64_t end) {
  int64_t count = 0;
#pragma GCC unroll 4
  for (int64_t i = begin; i < end; ++i) index[count] = i, count += mask[i] != 0;
  return count;
}

// Writes a uniform permutation of `first_row` to `first_row + rows - 1` (Fisher-Yates, inside out).
inline void shuffle_rows(int64_t* index, int64_t rows, int64_t first_row, uint64_t seed) {
  for (int64_t i = 0; i < rows; ++i) {
    const int64_t other = sample_index(seed, i, i + 1);
    index[i] = first_row + i;
    std::swap(index[i], index[other]);
  }
}

// Copies rows of `Bytes` bytes, or of `row_bytes` if Bytes is 0. Returns false at an index out of range.
template <int Bytes>
bool gather_rows(const char* in, const int64_t* index, char* __restrict out, int64_t count, int64_t rows, int64_t row_bytes) {
  const int64_t size = Bytes ? Bytes : row_bytes;
  for (int64_t i = 0; i < count; ++i) {
    if (uint64_t(index[i]) >= uint64_t(rows)) return false;
    if (size) std::memcpy(out + i * size, in + index[i] * size, size);
  }
  return true;
}

// Copies rows of `Width` values, or of `width` if Width is 0, with zeros in those that `mask` marks.
template <int Width, class T> void zero_rows(const T* in, const uint8_t* mask, T* __restrict out, int64_t rows, int64_t width) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  const int64_t size = Width ? Width : width;
  for (int64_t i = 0; i < rows; ++i) {
    const Bits kept_bits = -Bits(!mask[i]);  // A branch on a random mask would be mispredicted.
    for (int64_t k = i * size; k < (i + 1) * size; ++k) out[k] = cast_bits<T>(cast_bits<Bits>(in[k]) & kept_bits);
  }
}

// Copies `rows` runs of `Bytes` bytes, or of `run_bytes` if Bytes is 0. Strides are in bytes.
template <int Bytes>
void copy_strided(const char* in, int64_t in_stride, char* __restrict out, int64_t out_stride, int64_t rows, int64_t run_bytes) {
  const int64_t size = Bytes ? Bytes : run_bytes;
  for (int64_t i = 0; size && i < rows; ++i) std::memcpy(out + i * out_stride, in + i * in_stride, size);
}

}  // namespace pcaug::packed
