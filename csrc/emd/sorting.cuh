// The leaf order of a k-d tree, computed by one block of threads: as in TreeOrder, every aligned
// run of 2^k points is one cell. Each depth sorts its cells along their widest axes.
#pragma once

#include "emd/geometry.h"
#include "emd/market.cuh"

namespace pcaug::emd {

// A key is a coordinate, quantized within its cell, above a point's index. So no two are equal.
constexpr int kIndexBits = 16;
static_assert(kMaxPoints <= 1 << kIndexBits);

__device__ inline int get_point_index(unsigned key) { return key & ((1u << kIndexBits) - 1); }

// Sets each key's coordinate. A group of adjacent lanes, up to a warp, processes each cell.
__device__ inline void update_keys(const Point* cloud, unsigned* keys, int point_count, int cell_size) {
  const int group_size = lesser(cell_size / kFamily, kWarp), cells_per_warp = kWarp / group_size;
  for (int first = warp() * cells_per_warp; first * cell_size < point_count; first += warps() * cells_per_warp) {
    const int cell = first + lane() / group_size;
    const int begin = cell * cell_size + lane() % group_size, end = lesser((cell + 1) * cell_size, point_count);
    Point low{INFINITY, INFINITY, INFINITY}, high{-INFINITY, -INFINITY, -INFINITY};
    PCAUG_UNROLL_ON_GPU for (int k = begin; k < end; k += group_size) {
      const Point point = cloud[get_point_index(keys[k])];
      for (int axis = 0; axis < 3; ++axis) {
        low[axis] = lesser(low[axis], point[axis]);
        high[axis] = greater(high[axis], point[axis]);
      }
    }
    int widest_axis = 0;
    float origin = 0, width = -1;
    PCAUG_UNROLL for (int axis = 0; axis < 3; ++axis) {
      for (int mask = group_size / 2; mask > 0; mask /= 2) {
        low[axis] = lesser(low[axis], __shfl_xor_sync(kAllLanes, low[axis], mask));
        high[axis] = greater(high[axis], __shfl_xor_sync(kAllLanes, high[axis], mask));
      }
      if (high[axis] - low[axis] > width) widest_axis = axis, origin = low[axis], width = high[axis] - low[axis];
    }
    const float scale = ((1 << (32 - kIndexBits)) - 1) / greater(width, 1e-3f);
    for (int k = begin; k < end; k += group_size) {
      const int index = get_point_index(keys[k]);
      keys[k] = unsigned((cloud[index][widest_axis] - origin) * scale) << kIndexBits | index;
    }
  }
  __syncthreads();
}

// A bitonic sort of each cell. Every comparator is ascending, so those past the end can be omitted.
__device__ inline void sort_cells(unsigned* keys, int point_count, int cell_size) {
  for (int run = 2; run <= cell_size; run *= 2) {
    for (int distance = run / 2; distance > 0; distance /= 2) {
      const int partner_mask = distance == run / 2 ? run - 1 : distance;
      for (int comparator = threadIdx.x;; comparator += blockDim.x) {
        const int left = comparator + (comparator & -distance), right = left ^ partner_mask;
        if (left >= point_count) break;
        if (right >= point_count) continue;
        const unsigned left_key = keys[left], right_key = keys[right];
        if (right_key < left_key) keys[left] = right_key, keys[right] = left_key;
      }
      __syncthreads();
    }
  }
}

// Afterwards get_point_index(keys[k]) is the index in `cloud` of the k-th leaf. `keys` must hold a
// permutation of the indices.
__device__ inline void sort_by_tree(const Point* cloud, unsigned* keys, int point_count) {
  int cell_size = 1;
  while (cell_size < point_count) cell_size *= 2;
  for (; cell_size > kFamily; cell_size /= 2) {
    update_keys(cloud, keys, point_count, cell_size);
    sort_cells(keys, point_count, cell_size);
  }
}

}  // namespace pcaug::emd
