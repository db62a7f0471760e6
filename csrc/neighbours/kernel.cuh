// Neighbour searches on a GPU. Distances last only as long as a tile of them is being looked at.
#pragma once

#include "common/position.cuh"
#include "common/tiles.cuh"
#include "neighbours/neighbours.h"
#include "neighbours/shortlist.cuh"

namespace pcaug::neighbours {

constexpr int kThreads = 128, kWarps = kThreads / kWarp;
constexpr int kRun = 4;  // rows that share a warp's reads in `nearest_in_space` and `centre_rows`

// Up to `size` rows of one cloud: the `number`-th such run of the batch.
struct Run {
  int64_t cloud;
  int first, count;

  __device__ Run(int64_t number, int rows, int size)
      : cloud(number / divide_up(rows, size)), first(number % divide_up(rows, size) * size),
        count(lesser(size, rows - first)) {}
};

// For up to three channels: plain differences, which no offset disturbs.
template <int Slots> __global__ void __launch_bounds__(kThreads) nearest_in_space(Batch job) {
  __shared__ Candidate entries[kWarps][kRun * Slots * kWarp];
  const auto [points, queries, count, channels, k, index] = job.first;
  const Run run(grid_warp(), job.queries, kRun);
  if (run.cloud >= job.clouds) return;
  const int64_t first_query = run.cloud * job.queries + run.first;
  Shortlists<Slots> lists{entries[warp()], k};
  for (int start = lane(); start - lane() < count; start += kOffered * kWarp) {
    Position near[kOffered];
#pragma unroll
    for (int n = 0; n < kOffered; ++n)
      near[n] = Position::of(points, run.cloud * count + lesser(start + n * kWarp, count - 1), channels);
#pragma unroll 1
    for (int q = 0; q < run.count; ++q) {
      const Position query = Position::of(queries, first_query + q, channels);
      Candidate fresh[kOffered];
#pragma unroll
      for (int n = 0; n < kOffered; ++n) fresh[n] = Candidate::at(start + n * kWarp, count, near[n].square_to(query));
      lists.offer(q, fresh);
    }
  }
#pragma unroll 1
  for (int q = 0; q < run.count; ++q) lists[q].write(index + (first_query + q) * k);
}

// Rows taken about a centre inside their cloud, so that an offset costs no precision.
struct Centred {
  float *rows, *lengths;  // the rows, and their squared lengths
  int count;
};

__global__ void __launch_bounds__(kThreads) centre_rows(Batch job, const float* rows, Centred to) {
  constexpr int kSamples = 8;
  const int count = job.first.count, channels = job.first.channels;
  const Run run(grid_warp(), to.count, kRun);
  if (run.cloud >= job.clouds) return;
  const float* cloud = job.first.points + run.cloud * count * channels;
  const int64_t first = run.cloud * to.count + run.first;
  float lengths[kRun] = {};
  for (int c = lane(); c < channels; c += kWarp) {
    float centre = 0, values[kRun];
#pragma unroll
    for (int s = 0; s < kSamples; ++s) centre += cloud[int64_t(count) * s / kSamples * channels + c] / kSamples;
#pragma unroll
    for (int r = 0; r < kRun; ++r) values[r] = rows[(first + lesser(r, run.count - 1)) * channels + c] - centre;
#pragma unroll
    for (int r = 0; r < kRun; ++r) {
      if (r < run.count) to.rows[(first + r) * channels + c] = values[r];
      lengths[r] += values[r] * values[r];
    }
  }
#pragma unroll
  for (int r = 0; r < kRun; ++r) {
    const float length = warp_sum(lengths[r]);
    if (lane() == 0 && r < run.count) to.lengths[first + r] = length;
  }
}

// A block takes `Rows` queries. The tile's stages and then its squares use the first half of
// shared memory, and the lists the second: 64 KB, which every supported chip has.
constexpr int kHalfBytes = 32 * 1024;
PCAUG_ANYWHERE constexpr int rows_for(int slots) { return kHalfBytes / sizeof(Candidate) / kWarp / slots; }

// Nothing is nearer than a copy, and augmentations make many. False in some lane otherwise.
__device__ inline bool found_only_copies(const Batch& job, int64_t cloud, int64_t query) {
  const auto [points, queries, count, channels, k, index] = job.first;
  __syncwarp();
  bool same = true;
  for (int slot = lane(); slot < k; slot += kWarp) {
    const float* point = points + (cloud * count + index[query * k + slot]) * channels;
#pragma unroll 4
    for (int c = 0; c < channels; ++c) same &= point[c] == queries[query * channels + c];
  }
  return same;
}

// False in some thread if rounding may have chosen the neighbours.
template <int Slots, Arithmetic Kind> __device__ bool search_tiles(const Batch& job, const Centred& points, const Centred& queries) {
  constexpr int Rows = rows_for(Slots);
  constexpr bool kDirect = Kind == kDifferences;
  using Product = Tile<Kind, Rows>;
  constexpr int kWidth = Product::kWidth, kEach = Rows / kWarps;
  static_assert(kWidth == kOffered * kWarp && 4 * Product::kSharedFloats <= kHalfBytes && 4 * Rows * kWidth <= kHalfBytes);
  float* shared = reinterpret_cast<float*>(dynamic_shared_memory());
  // Rows are shuffled differently, so that the tile's stores fall in different banks.
  auto square = [&](int r, int column) { return shared + r * kWidth + (column ^ (r % 4 * 8)); };
  Candidate* entries = reinterpret_cast<Candidate*>(dynamic_shared_memory() + kHalfBytes);
  Shortlists<Slots> lists{entries + warp() * kEach * Slots * kWarp, job.first.k};
  const Run run(blockIdx.x, queries.count, Rows);
  const int64_t first_query = run.cloud * queries.count + run.first;
  const int own = lesser(kEach, run.count - warp() * kEach), depth = job.first.channels;
  const float* query_rows = (kDirect ? job.first.queries : queries.rows) + first_query * depth;
  const float own_length = queries.lengths[first_query + lesser(warp() * kEach + lane(), run.count - 1)];

  for (int start = 0; start < points.count; start += kWidth) {
    const int64_t first_point = run.cloud * points.count + start;
    const int last = points.count - 1 - start;
    const Product tile(shared, depth, query_rows, [&](int r) { return lesser(r, run.count - 1); },
                       (kDirect ? job.first.points : points.rows) + first_point * depth,
                       [&](int r) { return lesser(r, last); });
    float lengths[kOffered];
#pragma unroll
    for (int n = 0; n < kOffered; ++n) lengths[n] = points.lengths[first_point + lesser(n * kWarp + lane(), last)];
#pragma unroll
    for (int i = 0; i < tile.kOwnRows; ++i)
#pragma unroll
      for (int j = 0; j < tile.kOwnColumns; j += 2)
        *reinterpret_cast<float2*>(square(tile.row(i), tile.column(j))) = {tile.sum[i][j], tile.sum[i][j + 1]};
    __syncthreads();
#pragma unroll 1
    for (int q = 0; q < own; ++q) {
      const float length = __shfl_sync(kAllLanes, own_length, q);
      Candidate fresh[kOffered];
#pragma unroll
      for (int n = 0; n < kOffered; ++n) {
        const float sum = *square(warp() * kEach + q, n * kWarp + lane());
        fresh[n] = Candidate::at(start + n * kWarp + lane(), points.count, kDirect ? sum : lengths[n] - 2 * sum + length);
      }
      lists.offer(q, fresh);
    }
    __syncthreads();
  }
  bool sure = true;
#pragma unroll 1
  for (int q = 0; q < own; ++q) {
    const int64_t query = first_query + warp() * kEach + q;
    const float farthest = lists[q].write(job.first.index + query * lists.k);
    const bool resolved = products_resolve(__shfl_sync(kAllLanes, own_length, q), farthest);
    if (!kDirect && __ballot_sync(kAllLanes, !resolved)) sure &= found_only_copies(job, run.cloud, query);
  }
  return sure;
}

template <int Slots, Arithmetic Kind>
__global__ void __launch_bounds__(kThreads, Kind == kSplitTf32 ? 3 : 2)
nearest_in_features(Batch job, Centred points, Centred queries) {
  if (__syncthreads_or(!search_tiles<Slots, Kind>(job, points, queries))) search_tiles<Slots, kDifferences>(job, points, queries);
}

// A warp per centre.
__global__ void __launch_bounds__(kThreads) ball_kernel(Batch job, float radius) {
  const int count = job.first.count, k = job.first.k;
  const int64_t query = grid_warp();
  if (query >= job.clouds * job.queries) return;
  const float* points = job.first.points + query / job.queries * count * 3;
  const Position centre = Position::of(job.first.queries, query);
  int64_t* index = job.first.index + query * k;
  Lowest nearest;
  int found = 0, padding = 0;
  for (int start = 0; start < count && found < k; start += kWarp) {
    const int j = start + lane();
    const float square = Position::of(points, lesser(j, count - 1)).square_to(centre);
    const int32_t key = Candidate::at(j, count, square).key;
    if (key < nearest.value) nearest = {key, j};
    const bool inside = j < count && square <= radius * radius;
    const unsigned flags = __ballot_sync(kAllLanes, inside);
    const int slot = found + flags_before(flags);
    if (inside && slot < k) index[slot] = j;
    if (found == 0) padding = start + __ffs(flags) - 1;
    found += __popc(flags);
  }
  if (found == 0) padding = BlockArgmin::across_warp(nearest).index;
  for (int slot = found + lane(); slot < k; slot += kWarp) index[slot] = padding;
}

}  // namespace pcaug::neighbours
