// Vector operations of the neighbour searches that need an instruction set's intrinsics.
#pragma once

#include "common/simd.h"

namespace pcaug {
namespace {

// Returns sum + x * x. Fusing is explicit so that every search rounds a distance identically.
inline Floats add_square(Floats sum, Floats x) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(x, x, sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(x, x, sum);
#elif defined(__aarch64__)
  for (int lane = 0; lane < kLanes; ++lane) sum[lane] = __builtin_fmaf(x[lane], x[lane], sum[lane]);
  return sum;
#else
  return sum + x * x;
#endif
}

inline Floats sum_squares(Floats x, Floats y, Floats z) { return add_square(add_square(x * x, y), z); }

// Returns one bit for each lane of a comparison's result.
inline unsigned get_lane_bits(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask);
#elif defined(__SSE2__)
  return __builtin_ia32_movmskps((Floats)mask);
#else
  mask &= Ints{1, 2, 4, 8};
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

inline int count_lanes(unsigned lane_bits) {
  // Baseline x86-64 has no population count instruction, so four lanes use a table of nibbles.
  return kLanes == 4 ? 0x4332322132212110 >> 4 * lane_bits & 7 : __builtin_popcount(lane_bits);
}

// Stores the lanes in `lane_bits` consecutively, and returns their count. `to` has room for all lanes.
__attribute__((always_inline)) inline int store_lanes(float* to, Floats values, unsigned lane_bits) {
#if defined(__AVX512F__)
  store(to, _mm512_maskz_compress_ps(lane_bits, values));
#elif defined(__AVX2__)
  store(to, _mm256_permutevar8x32_ps(values, _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kChosenLanes.bytes[lane_bits]))));
#else
  for (int lane = 0; lane < kLanes; ++lane) store(to, ((Ints)values)[lane]), to += lane_bits >> lane & 1;
#endif
  return count_lanes(lane_bits);
}

}  // namespace
}  // namespace pcaug
