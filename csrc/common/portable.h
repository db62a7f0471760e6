// Marks code that CPU and CUDA kernels share.
#pragma once

#ifdef __CUDACC__
#define PCAUG_ANYWHERE __host__ __device__ inline
#define PCAUG_KERNEL_CODE __device__
#define PCAUG_UNROLL _Pragma("unroll")
#define PCAUG_UNROLL_ON_GPU _Pragma("unroll 4")
#else
#define PCAUG_ANYWHERE inline
#define PCAUG_KERNEL_CODE __attribute__((always_inline))
#define PCAUG_UNROLL _Pragma("GCC unroll 16")
#define PCAUG_UNROLL_ON_GPU
#endif

namespace pcaug {

template <class T> PCAUG_ANYWHERE T lesser(T a, T b) { return b < a ? b : a; }
template <class T> PCAUG_ANYWHERE T greater(T a, T b) { return a < b ? b : a; }
template <class T> PCAUG_ANYWHERE T divide_up(T n, int step) { return (n + step - 1) / step; }
PCAUG_ANYWHERE int round_up(int n, int step) { return divide_up(n, step) * step; }

}  // namespace pcaug
