// Vectors as wide as the instruction set that this translation unit is compiled for.
// Everything has internal linkage, so the linker cannot swap in another set's copy.
#pragma once

#include <stdint.h>

#include <new>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "common/portable.h"

namespace pcaug {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));

template <class V> V load(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}
template <class V> void store(void* to, V v) { __builtin_memcpy(to, &v, sizeof v); }

// Touch only the first `count` lanes' memory; the other lanes load as zero.
inline Floats load_some(const void* from, int count) {
  if (count >= kLanes) return load<Floats>(from);
#ifdef __AVX512F__
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#else
  Floats v{};
  for (int lane = 0; lane < count; ++lane) v[lane] = load<float>(static_cast<const char*>(from) + 4 * lane);
  return v;
#endif
}
inline void store_some(void* to, Floats v, int count) {
  if (count >= kLanes) return store(to, v);
#ifdef __AVX512F__
  _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
#else
  for (int lane = 0; lane < count; ++lane) store<float>(static_cast<char*>(to) + 4 * lane, v[lane]);
#endif
}

inline void add_scaled(float* to, const float* from, float scale, int count) {
  int c = 0;
  for (; c + kLanes <= count; c += kLanes) store(to + c, load<Floats>(to + c) + scale * load<Floats>(from + c));
  if (const int left = count - c) store_some(to + c, load_some(to + c, left) + scale * load_some(from + c, left), left);
}

constexpr float kInfinity = __builtin_inff();

inline int padded(int count, int step) { return (count + step - 1) / step * step; }

// Zeroed memory that starts on a cache line.
template <class T> class Scratch {
 public:
  explicit Scratch(int64_t count) : data_(static_cast<T*>(operator new(count * sizeof(T), kLine))) {
    __builtin_memset(data_, 0, count * sizeof(T));
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() { operator delete(data_, kLine); }
  operator T*() const { return data_; }

 private:
  static constexpr std::align_val_t kLine{64};
  T* const data_;
};

template <class V> V low(V a, V b) { return a < b ? a : b; }
template <class V> V high(V a, V b) { return a > b ? a : b; }
inline Floats high_or_nan(Floats a, Floats b) { return a != a ? a : high(a, b); }

inline Ints lane_numbers() {
  static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

template <int Apart, int... Lane> Ints swapped(Ints v, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(v, v, (Lane ^ Apart)...);
#else
  return __builtin_shuffle(v, Ints{(Lane ^ Apart)...});
#endif
}

// The lowest lane's value, in every lane.
template <int Apart = kLanes / 2> Ints lowest(Ints v) {
  v = low(v, swapped<Apart>(v, std::make_integer_sequence<int, kLanes>()));
  if constexpr (Apart > 1) v = lowest<Apart / 2>(v);
  return v;
}

// The highest lane's value, and the sum of all, in every lane.
template <int Apart = kLanes / 2> Floats highest(Floats v) {
  v = high(v, (Floats)swapped<Apart>((Ints)v, std::make_integer_sequence<int, kLanes>()));
  if constexpr (Apart > 1) v = highest<Apart / 2>(v);
  return v;
}
template <int Apart = kLanes / 2> Floats total(Floats v) {
  v += (Floats)swapped<Apart>((Ints)v, std::make_integer_sequence<int, kLanes>());
  if constexpr (Apart > 1) v = total<Apart / 2>(v);
  return v;
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// For each choice among eight lanes, their numbers, one to a byte.
struct ChosenLanes {
  uint64_t bytes[256] = {};
  constexpr ChosenLanes() {
    for (int choice = 0; choice < 256; ++choice)
      for (int lane = 7; lane >= 0; --lane)
        if (choice >> lane & 1) bytes[choice] = bytes[choice] << 8 | lane;
  }
};
constexpr ChosenLanes kChosenLanes;
#endif

// Writes `first` plus the number of each chosen lane, and gives their count. `to` has room for all lanes.
__attribute__((always_inline)) inline int store_places(int* to, Ints chosen, int first) {
#if defined(__AVX512F__)
  const __mmask16 choice = _mm512_movepi32_mask((__m512i)chosen);
  store(to, _mm512_maskz_compress_epi32(choice, (__m512i)(lane_numbers() + first)));
  return __builtin_popcount(choice);
#elif defined(__AVX2__)
  const int choice = _mm256_movemask_ps((__m256)chosen);
  store(to, (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kChosenLanes.bytes[choice])) + first);
  return __builtin_popcount(choice);
#else
  int count = 0;
  for (int lane = 0; lane < kLanes; ++lane) to[count] = first + lane, count -= chosen[lane];
  return count;
#endif
}

// The first position of the lowest value, given each lane's lowest and where its vector began.
inline int first_lowest(Ints best, Ints where) {
  return lowest(best == lowest(best) ? where + lane_numbers() : Ints{} + INT32_MAX)[0];
}

// 2 sqrt(x) + offset for x > 0. On x86 an estimate and one Newton step are as accurate as
// the square-root instruction and over twice as fast; the factor 2 saves that step a product.
inline Floats twice_root_plus(Floats x, float offset) {
#ifdef __AVX2__
#ifdef __AVX512F__
  Floats inverse = _mm512_maskz_rsqrt14_ps(0xffff, x);
#else
  Floats inverse = _mm256_rsqrt_ps(x);
#endif
  Floats root = x * inverse;
  return root * (3.0f - root * inverse) + offset;
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return 2.0f * x + offset;
#endif
}

}  // namespace
}  // namespace pcaug
