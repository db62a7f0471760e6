// Counter-based random numbers: a value depends on its seed and counter alone, so results do not
// depend on the thread count, and loops vectorise.
#pragma once

#include <stdint.h>

namespace pcaug::packed {
namespace {

// Output number `counter` of SplitMix64 (Steele, Lea and Flood, 2014).
inline uint64_t hash64(uint64_t seed, uint64_t counter) {
  uint64_t x = seed + (counter + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// A uniform integer from 0 to `size` - 1.
inline int64_t sample_index(uint64_t seed, uint64_t counter, uint64_t size) {
  return static_cast<unsigned __int128>(hash64(seed, counter)) * size >> 64;
}

// A multiply-xorshift hash in 32-bit arithmetic, with half of `seed` entering each round.
inline uint32_t hash32(uint64_t seed, uint32_t counter) {
  uint32_t x = counter + uint32_t(seed);
  x = (x ^ x >> 16) * 0x21f0aaad ^ uint32_t(seed >> 32);
  x = (x ^ x >> 15) * 0x735a2d97;
  return x ^ x >> 15;
}

template <class To, class From> To cast_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// log(x) for a positive normal x, from x = 2^exponent * mantissa and the series of atanh.
inline float approximate_log(float x) {
  constexpr int32_t kSqrtHalfBits = 0x3f3504f3;
  const int32_t bits = cast_bits<int32_t>(x), exponent = (bits - kSqrtHalfBits) >> 23;
  const float mantissa = cast_bits<float>(bits - exponent * (1 << 23));
  const float s = (mantissa - 1) / (mantissa + 1), s2 = s * s;
  return exponent * 0.69314718f + s * (2 + s2 * (2.f / 3 + s2 * (2.f / 5 + s2 * (2.f / 7))));
}

// Writes Count standard normal values by the Box-Muller transform.
template <int Count> void sample_normal(uint64_t seed, float* __restrict out) {
  static_assert(Count % 2 == 0);
  const uint64_t radius_seed = hash64(seed, 0), angle_seed = hash64(seed, 1);
  for (int i = 0; i < Count / 2; ++i) {
    const float uniform = int32_t(hash32(radius_seed, i) >> 1 | 1) * 0x1p-31f;
    const float radius = __builtin_sqrtf(-2 * approximate_log(uniform));
    // The angle covers a half circle, where Taylor series suffice. Its lowest bit picks the half.
    const uint32_t bits = hash32(angle_seed, i);
    const float angle = int32_t(bits) * (1.57079633f * 0x1p-31f), a2 = angle * angle;
    const float sine = angle * (1 + a2 * (-1.f / 6 + a2 * (1.f / 120 + a2 * (-1.f / 5040 + a2 * (1.f / 362880)))));
    const float cosine = 1 + a2 * (-1.f / 2 + a2 * (1.f / 24 + a2 * (-1.f / 720 + a2 * (1.f / 40320))));
    out[i] = radius * sine;
    out[i + Count / 2] = cast_bits<float>(cast_bits<uint32_t>(radius * cosine) ^ bits << 31);
  }
}

}  // namespace
}  // namespace pcaug::packed
