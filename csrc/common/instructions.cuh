// Instructions that only some chips have. The test shim stands in for this file.
#pragma once

#include <stdint.h>

namespace pcaug {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#define PCAUG_AMPERE
constexpr bool kHasTf32 = true;
#else
constexpr bool kHasTf32 = false;
#endif

// A warp's sum[16, 8] += a[16, 8] b[8, 8], reading ten bits of each mantissa. Lane 4 g + t holds
// a[g, t], a[g + 8, t], a[g, t + 4], a[g + 8, t + 4]; b[t, g], b[t + 4, g]; and columns 2 t and
// 2 t + 1 of the sum's rows g, in `upper`, and g + 8, in `lower`.
__device__ inline void multiply_tf32(float* upper, float* lower, float4 a, float2 b) {
#ifdef PCAUG_AMPERE
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
      : "r"(__float_as_uint(a.x)), "r"(__float_as_uint(a.y)), "r"(__float_as_uint(a.z)),
        "r"(__float_as_uint(a.w)), "r"(__float_as_uint(b.x)), "r"(__float_as_uint(b.y)));
#endif
}

// Starts to copy four floats, or zeros if they are not `present`, to shared memory.
__device__ inline void start_copy(float* to, const float* from, bool present) {
#ifdef PCAUG_AMPERE
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(unsigned(__cvta_generic_to_shared(to))),
               "l"(__cvta_generic_to_global(from)), "r"(present ? 16 : 0) : "memory");
#else
  *reinterpret_cast<float4*>(to) = present ? *reinterpret_cast<const float4*>(from) : float4{};
#endif
}

__device__ inline void end_copy_group() {
#ifdef PCAUG_AMPERE
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but this thread's latest `Pending` groups.
template <int Pending> __device__ inline void await_copies() {
#ifdef PCAUG_AMPERE
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

__device__ inline void add_atomically(float* to, float4 x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float4*>(to), x);
#else
  atomicAdd(to, x.x), atomicAdd(to + 1, x.y), atomicAdd(to + 2, x.z), atomicAdd(to + 3, x.w);
#endif
}

}  // namespace pcaug
