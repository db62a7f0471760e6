// Operations across the 32 lanes of a warp. All lanes must call them together.
#pragma once

#include <stdint.h>

#include "common/portable.h"

namespace pcaug {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

__device__ inline int lane() { return threadIdx.x % kWarp; }
__device__ inline int warp() { return threadIdx.x / kWarp; }
__device__ inline int warps() { return blockDim.x / kWarp; }

template <class T, class Combine> __device__ inline T warp_reduce(T value, Combine combine) {
  for (int apart = kWarp / 2; apart > 0; apart /= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, apart));
  return value;
}

__device__ inline int32_t warp_min(int32_t value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
  return warp_reduce(value, lesser<int32_t>);
#else
  return __reduce_min_sync(kAllLanes, value);
#endif
}

__device__ inline int warp_sum(int value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
  return warp_reduce(value, [](int a, int b) { return a + b; });
#else
  return __reduce_add_sync(kAllLanes, value);
#endif
}

__device__ inline float warp_sum(float value) {
  return warp_reduce(value, [](float a, float b) { return a + b; });
}

// The sum over this lane and all lower ones.
__device__ inline int get_warp_prefix_sum(int value) {
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int lower = __shfl_up_sync(kAllLanes, value, distance);
    if (lane() >= distance) value += lower;
  }
  return value;
}

// This warp's number among all of the launch.
__device__ inline int64_t grid_warp() { return int64_t(blockIdx.x) * warps() + warp(); }

// How many of a ballot's flags belong to lower lanes.
__device__ inline int flags_before(unsigned flags) { return __popc(flags & ((1u << lane()) - 1)); }

// The first lane whose flag is set, counting round from lane `start` % 32.
__device__ inline int first_lane(bool flag, unsigned start) {
  const unsigned flags = __ballot_sync(kAllLanes, flag);
  return (__ffs(__funnelshift_r(flags, flags, start)) - 1 + start) % kWarp;
}

struct Lowest {
  int32_t value = INT32_MAX;
  int index = INT32_MAX;
};

// Gives every thread of a block the lowest value, with the lowest index among ties. Lives in
// shared memory. Calls in a row need no barrier between them if `turn` counts them.
struct BlockArgmin {
  int32_t values[2][kWarp];
  int indices[2][kWarp];

  __device__ Lowest reduce(Lowest mine, int turn) {
    mine = across_warp(mine);
    if (lane() == 0) values[turn & 1][warp()] = mine.value, indices[turn & 1][warp()] = mine.index;
    __syncthreads();
    const int from = lesser(lane(), warps() - 1);
    return across_warp({values[turn & 1][from], indices[turn & 1][from]});
  }

  static __device__ Lowest across_warp(Lowest mine) {
    const int32_t value = warp_min(mine.value);
    return {value, warp_min(mine.value == value ? mine.index : INT32_MAX)};
  }
};

}  // namespace pcaug
