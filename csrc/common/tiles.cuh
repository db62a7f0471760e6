// A block's tile of the product A B^T, for matrices whose rows are aligned to four floats.
#pragma once

#include "common/instructions.cuh"
#include "common/warp.cuh"

namespace pcaug {

enum Arithmetic {
  kFloat32,
  kTf32,
  kSplitTf32,    // three TF32 products, of each number's leading bits and the rest: nearly float32
  kDifferences,  // no product, but squared distances between the rows
};

// Each of the block's four warps has all rows of 32 columns.
template <Arithmetic Kind, int Rows> struct Tile {
  static constexpr bool kTensor = (Kind == kTf32 || Kind == kSplitTf32) && kHasTf32;
  static constexpr int kThreads = 4 * kWarp, kHeight = Rows, kWidth = 4 * kWarp;
  static constexpr int kOwnRows = Rows / 8, kOwnColumns = 8;
  // The depth is taken in chunks, whose rows are spaced to avoid bank conflicts.
  static constexpr int kChunk = 16, kStride = kTensor ? 16 : 20, kStages = kTensor && Kind == kTf32 ? 3 : 2;
  static constexpr int kStage = (kHeight + kWidth) * kStride, kSharedFloats = kStages * kStage;
  // The four lanes that share a row differ in bit 0 and in this bit. Without tensor cores, which
  // fix the layout, it is chosen so that neighbouring lanes share their reads of both matrices.
  static constexpr int kRowMate = kTensor ? 2 : 16;

  float sum[kOwnRows][kOwnColumns];

  static __device__ int lane_row() { return kTensor ? lane() / 4 : lane() / 2 % 8; }
  static __device__ int lane_column() { return lane() % 2 + (lane() & kRowMate ? 2 : 0); }
  static __device__ int row(int i) { return 8 * i + lane_row(); }
  static __device__ int column(int j) { return warp() * kWarp + j / 2 * 8 + 2 * lane_column() + j % 2; }

  // The tile's r-th rows are row_a(r) of `a` and row_b(r) of `b`. `shared` must be free, and is so
  // again afterwards.
  template <class A, class B>
  __device__ Tile(float* shared, int depth, const float* a, const A& row_a, const float* b, const B& row_b) {
    constexpr int kAtOnce = kThreads / 4, kFromA = (kHeight + kAtOnce - 1) / kAtOnce, kFromB = kWidth / kAtOnce;
    const int first = threadIdx.x / 4, offset = threadIdx.x % 4 * 4;
    int from_a[kFromA], from_b[kFromB];
#pragma unroll
    for (int n = 0; n < kFromA; ++n) from_a[n] = row_a((first + n * kAtOnce) % kHeight) * depth;
#pragma unroll
    for (int n = 0; n < kFromB; ++n) from_b[n] = row_b(first + n * kAtOnce) * depth;
    auto fetch = [&](int chunk) {
      float* to = shared + chunk % kStages * kStage + first * kStride + offset;
      const bool present = chunk * kChunk + offset < depth;
      const int d = present ? chunk * kChunk + offset : 0;
      if (chunk * kChunk < depth) {
#pragma unroll
        for (int n = 0; n < kFromA; ++n)
          if (kHeight >= kAtOnce || first < kHeight) start_copy(to + n * kAtOnce * kStride, a + (from_a[n] + d), present);
#pragma unroll
        for (int n = 0; n < kFromB; ++n) start_copy(to + (kHeight + n * kAtOnce) * kStride, b + (from_b[n] + d), present);
      }
      end_copy_group();
    };
#pragma unroll
    for (int n = 0; n < kOwnRows * kOwnColumns; ++n) sum[n / kOwnColumns][n % kOwnColumns] = 0;
    for (int chunk = 0; chunk < kStages - 1; ++chunk) fetch(chunk);
#pragma unroll 1
    for (int chunk = 0; chunk * kChunk < depth; ++chunk) {
      await_copies<kStages - 2>();
      __syncthreads();
      fetch(chunk + kStages - 1);
      const float* stage = shared + chunk % kStages * kStage;
      if constexpr (kTensor) add_on_tensor_cores(stage, stage + kHeight * kStride);
      else add(stage, stage + kHeight * kStride);
    }
    __syncthreads();
  }

 private:
  static __device__ float4 quad(const float* rows, int r, int q) {
    return *reinterpret_cast<const float4*>(rows + r * kStride + 4 * q);
  }

  static __device__ float term(float a, float b, float sum) {
    return Kind == kDifferences ? fmaf(a - b, a - b, sum) : fmaf(a, b, sum);
  }

  __device__ void add(const float* a, const float* b) {
#pragma unroll 1
    for (int q = 0; q < kChunk / 4; ++q) {
      float4 right[kOwnColumns];
#pragma unroll
      for (int j = 0; j < kOwnColumns; ++j) right[j] = quad(b, column(j), q);
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        const float4 left = quad(a, row(i), q);
#pragma unroll
        for (int j = 0; j < kOwnColumns; ++j)
          sum[i][j] = term(left.w, right[j].w,
                           term(left.z, right[j].z, term(left.y, right[j].y, term(left.x, right[j].x, sum[i][j]))));
      }
    }
  }

  static __device__ float rest(float x) { return x - __uint_as_float(__float_as_uint(x) & 0xffffe000u); }
  static __device__ void multiply(float* upper, float* lower, float4 a, float2 b) {
    if constexpr (Kind == kSplitTf32) {
      multiply_tf32(upper, lower, {rest(a.x), rest(a.y), rest(a.z), rest(a.w)}, b);
      multiply_tf32(upper, lower, a, {rest(b.x), rest(b.y)});
    }
    multiply_tf32(upper, lower, a, b);
  }

  // The order of the depth is free, so a lane reads four neighbouring values for two products.
  __device__ void add_on_tensor_cores(const float* a, const float* b) {
    float4 right[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) right[j] = quad(b, warp() * kWarp + 8 * j + lane_row(), lane_column());
#pragma unroll
    for (int i = 0; i < kOwnRows; i += 2) {
      const float4 upper = quad(a, row(i), lane_column()), lower = quad(a, row(i + 1), lane_column());
#pragma unroll
      for (int j = 0; j < 4; ++j)
        multiply(&sum[i][2 * j], &sum[i + 1][2 * j], {upper.x, lower.x, upper.y, lower.y}, {right[j].x, right[j].y});
#pragma unroll
      for (int j = 0; j < 4; ++j)
        multiply(&sum[i][2 * j], &sum[i + 1][2 * j], {upper.z, lower.z, upper.w, lower.w}, {right[j].z, right[j].w});
    }
  }
};

}  // namespace pcaug
