// Farthest-point sampling on a GPU: one block per cloud.
#pragma once

#include "common/position.cuh"
#include "common/warp.cuh"
#include "sampling/sampling.h"

namespace pcaug::sampling {

// Each thread keeps `Held` points in registers, and any further ones in memory.
template <int Held> __global__ void __launch_bounds__(1024) farthest_kernel(Farthest job, int32_t* workspace) {
  __shared__ BlockArgmin argmin;
  const float* points = job.points + int64_t(blockIdx.x) * job.count * 3;
  int64_t* index = job.index + int64_t(blockIdx.x) * job.samples;
  int32_t* stored = workspace + int64_t(blockIdx.x) * job.count;
  Position held[Held];
  int32_t nearness[Held];
#pragma unroll
  for (int n = 0; n < Held; ++n) {
    const int j = threadIdx.x * Held + n;
    held[n] = Position::of(points, lesser(j, job.count - 1));
    nearness[n] = j < job.count ? kUnseen : kChosen;
  }
  const int first_stored = Held * blockDim.x + threadIdx.x;
  for (int j = first_stored; j < job.count; j += blockDim.x) stored[j] = kUnseen;

  int last = job.first(blockIdx.x);
  for (int sample = 0;;) {
    if (threadIdx.x == 0) index[sample] = last;
    if (++sample == job.samples) return;
    const Position chosen = Position::of(points, last);
    Lowest best;
    auto update = [&](int j, Position point, int32_t& known) {
      known = greater(j == last ? kChosen : known, -(__float_as_int(point.square_to(chosen)) & INT32_MAX));
      if (known < best.value) best = {known, j};
    };
#pragma unroll
    for (int n = 0; n < Held; ++n) update(threadIdx.x * Held + n, held[n], nearness[n]);
#pragma unroll 1
    for (int j = first_stored; j < job.count; j += blockDim.x) update(j, Position::of(points, j), stored[j]);
    last = argmin.reduce(best, sample).index;
  }
}

}  // namespace pcaug::sampling
