// N neighbouring channels in one thread's registers, so that memory is read in wide words.
#pragma once

#include "common/instructions.cuh"

namespace pcaug {

template <int N> struct Pack {
  float at[N];

  Pack() = default;
  __device__ Pack(float all) {
    for (float& x : at) x = all;
  }
  template <class Make> static __device__ Pack of(const Make& make) {
    Pack result;
#pragma unroll
    for (int n = 0; n < N; ++n) result.at[n] = make(n);
    return result;
  }
  __device__ float operator[](int n) const { return at[n]; }
  friend __device__ Pack operator+(Pack a, Pack b) { return of([&](int n) { return a[n] + b[n]; }); }
  friend __device__ Pack operator-(Pack a, Pack b) { return of([&](int n) { return a[n] - b[n]; }); }
  friend __device__ Pack operator*(Pack a, Pack b) { return of([&](int n) { return a[n] * b[n]; }); }
  __device__ void operator+=(Pack other) { *this = *this + other; }
};

struct Bfloat16 {
  uint16_t bits;

  static __device__ unsigned rounded(float x) {
    const unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  }
};

// Loads may pass earlier stores: a thread must not load what it has stored.
template <int N> __device__ Pack<N> load_pack(const float* from) {
  if constexpr (N == 1) {
    return __ldg(from);
  } else {
    const float4 word = __ldg(reinterpret_cast<const float4*>(from));
    const float values[] = {word.x, word.y, word.z, word.w};
    return Pack<N>::of([&](int n) { return values[n]; });
  }
}

template <int N> __device__ Pack<N> load_pack(const Bfloat16* from) {
  if constexpr (N == 1) {
    return __uint_as_float(unsigned(__ldg(&from->bits)) << 16);
  } else {
    const uint2 word = __ldg(reinterpret_cast<const uint2*>(from));
    const unsigned bits[] = {word.x << 16, word.x & 0xffff0000u, word.y << 16, word.y & 0xffff0000u};
    return Pack<N>::of([&](int n) { return __uint_as_float(bits[n]); });
  }
}

__device__ inline void store_pack(float* to, Pack<1> x) { *to = x[0]; }
__device__ inline void store_pack(float* to, Pack<4> x) { *reinterpret_cast<float4*>(to) = {x[0], x[1], x[2], x[3]}; }
__device__ inline void store_pack(Bfloat16* to, Pack<1> x) { to->bits = Bfloat16::rounded(x[0]); }
__device__ inline void store_pack(Bfloat16* to, Pack<4> x) {
  auto pair = [&](int n) { return Bfloat16::rounded(x[n]) | Bfloat16::rounded(x[n + 1]) << 16; };
  *reinterpret_cast<uint2*>(to) = {pair(0), pair(2)};
}

__device__ inline void add_pack(float* to, Pack<1> x) { atomicAdd(to, x[0]); }
__device__ inline void add_pack(float* to, Pack<4> x) { add_atomically(to, {x[0], x[1], x[2], x[3]}); }

// Whether rows of these arrays can be taken four channels at a time.
template <class... T> bool packs_by_four(int channels, const T*... arrays) {
  return channels % 4 == 0 && (reinterpret_cast<uintptr_t>(arrays) | ...) % 16 == 0;
}

}  // namespace pcaug
