// A block's share of a [rows, channels] matrix: 32 channels of one part of the rows.
#pragma once

#include "common/pack.cuh"
#include "common/warp.cuh"
#include "norms/norms.h"

namespace pcaug::norms {

inline int64_t slabs(int channels, int parts) { return int64_t(divide_up(channels, kWarp)) * parts; }

template <int N> struct Sums {
  Pack<N> first, second;
};

// A thread has N channels from c, in every `step`-th row from `begin` to `end`.
template <int N> struct Slab {
  static constexpr int kAcross = kWarp / N;
  int channels, part, c, step;
  bool present;  // threads past the last channel have channel 0 and no rows
  int64_t begin, end;

  __device__ Slab(int64_t rows, int channels, int parts) : channels(channels), step(blockDim.x / kAcross) {
    const int across = divide_up(channels, kWarp);
    part = blockIdx.x / across;
    c = blockIdx.x % across * kWarp + threadIdx.x % kAcross * N;
    present = c < channels;
    if (!present) c = 0;
    const int64_t share = divide_up(rows, parts);
    begin = share * part + threadIdx.x / kAcross;
    end = present ? lesser(share * (part + 1), rows) : 0;
  }

  // True in one thread of the block for each channel.
  __device__ bool leads() const { return present && threadIdx.x < kAcross; }

  template <class T> __device__ Pack<N> read(const T* from, int64_t row = 0) const {
    return load_pack<N>(from + row * channels + c);
  }
  template <class T> __device__ void write(T* to, int64_t row, Pack<N> value) const {
    store_pack(to + row * channels + c, value);
  }

  // Adds up over the block, in a fixed order. A kernel may call it only once.
  __device__ Sums<N> total(Sums<N> mine) const {
    __shared__ Sums<N> of_warps[kWarp][kAcross];
    for (int apart = kAcross; apart < kWarp; apart *= 2) {
      mine.first += Pack<N>::of([&](int n) { return __shfl_xor_sync(kAllLanes, mine.first[n], apart); });
      mine.second += Pack<N>::of([&](int n) { return __shfl_xor_sync(kAllLanes, mine.second[n], apart); });
    }
    if (lane() < kAcross) of_warps[warp()][lane()] = mine;
    __syncthreads();
    Sums<N> all{};
    for (int w = 0; w < warps(); ++w) {
      all.first += of_warps[w][lane() % kAcross].first;
      all.second += of_warps[w][lane() % kAcross].second;
    }
    return all;
  }

  __device__ void write_part(float* sums, Sums<N> mine) const {
    const Sums<N> all = total(mine);
    if (leads()) write(sums, 2 * part, all.first), write(sums, 2 * part + 1, all.second);
  }

  // This thread's share of what `write_part` left in an earlier launch.
  __device__ Sums<N> read_parts(const float* sums, int parts) const {
    Sums<N> mine{};
#pragma unroll 4
    for (int other = threadIdx.x / kAcross; other < parts; other += step) {
      mine.first += read(sums, 2 * other);
      mine.second += read(sums, 2 * other + 1);
    }
    return mine;
  }
};

template <int N> struct Statistics {
  Pack<N> mean, variance;

  static __device__ Statistics about(Pack<N> pivot, Sums<N> sums, int64_t count) {
    const Pack<N> offset = sums.first * (1.0f / count), square = sums.second * (1.0f / count);
    return {pivot + offset, Pack<N>::of([&](int n) { return variance_of(offset[n], square[n]); })};
  }
};

template <int N> __global__ void join_parts_kernel(Moments job) {
  const Slab<N> slab(0, job.channels, 1);
  const Sums<N> sums = slab.total(slab.read_parts(job.sums, job.parts));
  if (!slab.leads()) return;
  const auto statistics = Statistics<N>::about(slab.read(job.mean), sums, job.count);
  slab.write(job.mean, 0, statistics.mean);
  slab.write(job.variance, 0, statistics.variance);
}

}  // namespace pcaug::norms
