// Stands in for csrc/common/instructions.cuh.
#pragma once

#include "cuda_shim.h"

namespace pcaug {

constexpr bool kHasTf32 = true;

inline void multiply_tf32(float* upper, float* lower, float4 a, float2 b) {
  struct Share { float a[4], b[2]; };
  auto cut = [](float x) { return __uint_as_float(__float_as_uint(x) & 0xffffe000u); };
  const auto lanes = shim::exchange(Share{{cut(a.x), cut(a.y), cut(a.z), cut(a.w)}, {cut(b.x), cut(b.y)}});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int d = 0; d < 8; ++d) {
    const Share rows = lanes[4 * g + d % 4];
    for (int j = 0; j < 2; ++j) {
      const float right = lanes[4 * (2 * t + j) + d % 4].b[d / 4];
      upper[j] += rows.a[d / 4 * 2] * right;
      lower[j] += rows.a[d / 4 * 2 + 1] * right;
    }
  }
}

// A copy spoils its target at once and lands only when it is awaited, as badly as a GPU may.
struct Copy {
  float4 *to, value;
  int age;
};
inline std::vector<Copy> copies[1024];

inline void start_copy(float* to, const float* from, bool present) {
  float4* target = reinterpret_cast<float4*>(to);
  copies[threadIdx.x].push_back({target, present ? *reinterpret_cast<const float4*>(from) : float4{}, 0});
  *target = {NAN, NAN, NAN, NAN};
}

inline void end_copy_group() {
  for (Copy& copy : copies[threadIdx.x]) ++copy.age;
}

template <int Pending> void await_copies() {
  std::erase_if(copies[threadIdx.x], [](const Copy& copy) {
    if (copy.age > Pending) *copy.to = copy.value;
    return copy.age > Pending;
  });
}

inline void add_atomically(float* to, float4 x) {
  atomicAdd(to, x.x), atomicAdd(to + 1, x.y), atomicAdd(to + 2, x.z), atomicAdd(to + 3, x.w);
}

}  // namespace pcaug
