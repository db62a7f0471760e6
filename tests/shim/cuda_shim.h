// Runs CUDA kernel source on a CPU, one block at a time: as fibers in shuffled order, or,
// with SHIM_REAL_THREADS, on operating-system threads for the sanitizers.
#pragma once

#include <pthread.h>
#include <semaphore.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <numeric>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)

struct alignas(8) float2 { float x, y; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct Dim { unsigned x; };
inline Dim blockIdx, blockDim;

namespace shim {

#ifdef SHIM_REAL_THREADS

inline thread_local Dim thread_index;

// std::barrier spins before it blocks, which is slow with far more threads than cores.
// Consecutive phases alternate between two barriers. With one, ThreadSanitizer would order a fast
// thread's next arrival before a slow thread's departure, and miss races between them.
struct Barrier {
  explicit Barrier(unsigned size) {
    for (auto& barrier : barriers) pthread_barrier_init(&barrier, nullptr, size);
  }
  ~Barrier() {
    for (auto& barrier : barriers) pthread_barrier_destroy(&barrier);
  }
  void arrive_and_wait() { pthread_barrier_wait(&barriers[phase_by_thread[thread_index.x] ^= 1]); }
  pthread_barrier_t barriers[2];
  int phase_by_thread[1024] = {};
};

// Runs one thread of every block. Starting a thread for each block is slow under the sanitizers.
struct Worker {
  explicit Worker(unsigned index) {
    sem_init(&started, 0, 0), sem_init(&finished, 0, 0);
    thread = std::jthread([this, index] {
      thread_index.x = index;
      for (sem_wait(&started); body; sem_wait(&started)) (*body)(), sem_post(&finished);
    });
  }
  ~Worker() { start(nullptr); }
  void start(const std::function<void()>* next_body) { body = next_body, sem_post(&started); }

  const std::function<void()>* body = nullptr;
  sem_t started, finished;
  std::jthread thread;
};

inline void run_block(const std::function<void()>& body, std::mt19937&) {
  static std::deque<Worker> workers;
  while (workers.size() < blockDim.x) workers.emplace_back(workers.size());
  for (unsigned t = 0; t < blockDim.x; ++t) workers[t].start(&body);
  for (unsigned t = 0; t < blockDim.x; ++t) sem_wait(&workers[t].finished);
}

#else

inline Dim thread_index;

struct Fiber {
  jmp_buf resume;
  const unsigned* awaited = nullptr;  // runnable once this differs from `seen`
  unsigned seen = 0;
  bool started = false, finished = false;
};
inline std::vector<Fiber> fibers;
inline jmp_buf scheduler;
inline const std::function<void()>* fiber_body;

struct Barrier {
  explicit Barrier(unsigned size) : size(size) {}
  __attribute__((noinline)) void arrive_and_wait() {
    Fiber& self = fibers[thread_index.x];
    self.awaited = &generation;
    self.seen = generation;
    if (++arrived == size) arrived = 0, ++generation;
    if (!_setjmp(self.resume)) _longjmp(scheduler, 1);
  }
  unsigned size, arrived = 0, generation = 0;
};

// Contexts only start fibers: switching with them would cost a system call each time.
__attribute__((noinline)) inline bool try_run(unsigned t) {
  constexpr size_t kStack = 1 << 16;
  static const auto stacks = std::unique_ptr<char[]>(new char[1024 * kStack]);
  Fiber& fiber = fibers[t];
  if (fiber.finished || (fiber.awaited && *fiber.awaited == fiber.seen)) return false;
  thread_index.x = t;
  if (_setjmp(scheduler)) return true;
  if (fiber.started) _longjmp(fiber.resume, 1);
  fiber.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = &stacks[t * kStack];
  context.uc_stack.ss_size = kStack;
  makecontext(&context, +[] {
    (*fiber_body)();
    fibers[thread_index.x].finished = true;
    _longjmp(scheduler, 1);
  }, 0);
  return setcontext(&context);
}

// Each warp runs as far ahead as the barriers allow, which is what exposes a missing one.
inline void run_block(const std::function<void()>& body, std::mt19937& random) {
  fibers.assign(blockDim.x, {});
  fiber_body = &body;
  std::vector<unsigned> warps(blockDim.x / 32);
  std::iota(warps.begin(), warps.end(), 0);
  for (bool moved = true; std::exchange(moved, false);) {
    std::shuffle(warps.begin(), warps.end(), random);
    for (unsigned warp : warps) {
      for (bool again = true; std::exchange(again, false);) {
        const unsigned start = random(), stride = random() | 1;
        for (unsigned k = 0; k < 32; ++k)
          if (try_run(32 * warp + (start + k * stride) % 32)) again = moved = true;
      }
    }
  }
  for (const Fiber& fiber : fibers)
    if (!fiber.finished) std::fputs("shim: deadlock at a barrier\n", stderr), std::abort();
}

#endif

struct Letter { char bytes[24]; };

struct Warp {
  Barrier barrier{32};
  Letter mail[2][32];  // two rounds, so that one barrier per exchange is enough
  bool side[32] = {};
};
inline std::unique_ptr<Barrier> block_barrier;
inline std::deque<Warp> block_warps;
inline std::vector<char> shared_memory;

template <class T> struct Lanes {
  const Letter* mail;

  T operator[](int lane) const {
    T value;
    std::memcpy(&value, mail + lane, sizeof value);
    return value;
  }
};

// Every lane's value, indexed by lane.
template <class T> Lanes<T> exchange(T value) {
  static_assert(sizeof value <= sizeof(Letter));
  Warp& warp = block_warps[thread_index.x / 32];
  const unsigned lane = thread_index.x % 32;
  Letter* mail = warp.mail[warp.side[lane] ^= true];
  std::memcpy(&mail[lane], &value, sizeof value);
  warp.barrier.arrive_and_wait();
  return {mail};
}

inline void launch(unsigned blocks, unsigned threads, size_t shared_bytes, unsigned seed,
                   const std::function<void()>& body) {
  std::mt19937 random(seed);
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    block_barrier = std::make_unique<Barrier>(threads);
    block_warps = std::deque<Warp>(threads / 32);
    shared_memory = std::vector<char>(shared_bytes, char(random()));  // starts as garbage
    run_block(body, random);
  }
}

}  // namespace shim

#define threadIdx shim::thread_index

namespace pcaug {
inline char* dynamic_shared_memory() { return shim::shared_memory.data(); }
}

inline void __syncthreads() { shim::block_barrier->arrive_and_wait(); }
inline void __syncwarp() { shim::block_warps[threadIdx.x / 32].barrier.arrive_and_wait(); }

inline bool __syncthreads_or(bool flag) {
  static std::atomic<bool> any;
  if (threadIdx.x == 0) any = false;
  __syncthreads();
  if (flag) any = true;
  __syncthreads();
  flag = any;
  __syncthreads();
  return flag;
}

template <class T> T __shfl_sync(unsigned, T value, int lane) { return shim::exchange(value)[lane]; }
template <class T> T __shfl_xor_sync(unsigned, T value, int mask) { return shim::exchange(value)[threadIdx.x % 32 ^ mask]; }
template <class T> T __shfl_up_sync(unsigned, T value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return shim::exchange(value)[lane < distance ? lane : lane - distance];
}

inline unsigned __ballot_sync(unsigned, bool flag) {
  const auto flags = shim::exchange(flag);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(flags[lane]) << lane;
  return bits;
}

inline int __reduce_min_sync(unsigned, int value) {
  const auto values = shim::exchange(value);
  for (int lane = 0; lane < 32; ++lane) value = std::min(value, values[lane]);
  return value;
}

inline int __reduce_add_sync(unsigned, int value) {
  const auto values = shim::exchange(value);
  int sum = 0;
  for (int lane = 0; lane < 32; ++lane) sum += values[lane];
  return sum;
}

// A misaligned load ends a kernel.
template <class T> T __ldg(const T* from) {
  if (reinterpret_cast<uintptr_t>(from) % alignof(T)) std::fputs("shim: misaligned load\n", stderr), std::abort();
  return *from;
}

template <class T> T atomicAdd(T* to, T value) {
  return __atomic_fetch_add(to, value, __ATOMIC_RELAXED);
}

inline float atomicAdd(float* to, float value) {
  return std::atomic_ref(*to).fetch_add(value, std::memory_order_relaxed);
}

template <class T> T atomicMax(T* to, T value) {
  T old = __atomic_load_n(to, __ATOMIC_RELAXED);
  while (old < value &&
         !__atomic_compare_exchange_n(to, &old, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
  return old;
}

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __float_as_int(float x) { return std::bit_cast<int>(x); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t(high) << 32 | low) >> shift % 32;
}
