// The matcher on a GPU: one block solves one pair, from its coordinates to its proof.
// The result depends on neither the block size nor the order in which threads run.
#pragma once

#include "emd/bidding.cuh"
#include "emd/paths.cuh"

namespace pcaug::emd {

constexpr int kTrialRounds = 64;

__device__ inline void measure(Control& control, const Problem& problem, int64_t pair) {
  for (int task = warp(); task < 6; task += warps()) {
    Extent extent = Extent::empty();
    for (int i = lane(); i < problem.points; i += kWarp)
      extent.add(problem.coordinate(task < 3 ? problem.a : problem.b, pair, i, task % 3));
    extent = {warp_reduce(extent.low, lesser<double>), warp_reduce(extent.high, greater<double>)};
    if (lane() == 0) control.extents[task] = extent;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    control.frame.fit(control.extents, control.extents + 3, problem.squared);
    control.schedule.begin(problem, control.frame);
    control.cost_sum = control.bound_sum = 0;
  }
  __syncthreads();
}

template <class Market>
__device__ void place(Market& m, const Problem& problem, int64_t pair) {
  auto point = [&](Clouds cloud, int i, int32_t money) {
    auto along = [&](int axis) {
      return m.control.frame.place(problem.coordinate(cloud, pair, i, axis), axis);
    };
    return Point{along(0), along(1), along(2), money};
  };
  for (int i = threadIdx.x; i < m.rows * kWarp; i += blockDim.x) {
    m.object(i) = i < m.n ? point(problem.b, i, 0) : Point{0, 0, 0, kPaddingPrice};
    if (i < m.n) m.bidders[i] = point(problem.a, i, kCostBias);
    m.claim[i] = 0;
  }
}

// Gives each free bidder in turn the nearest unsold object. Runs on one warp.
template <class Market>
__device__ void pair_greedily(Market& m) {
  int* unsold = reinterpret_cast<int*>(m.bids);
  int count = 0;
  for (int row = 0; row < m.rows; ++row) {
    const int j = row * kWarp + lane();
    const bool open = j < m.n && m.owner[j] < 0;
    const unsigned opens = __ballot_sync(kAllLanes, open);
    if (open) unsold[count + flags_before(opens)] = j;
    count += __popc(opens);
  }
  __syncwarp();
  for (int k = 0; k < count; ++k) {
    const int i = m.queued(m.control.head + k);
    int32_t least = INT32_MAX;
    int nearest = 0;
    for (int slot = lane(); slot < count; slot += kWarp) {
      const int32_t offered = unsold[slot] < 0 ? INT32_MAX : m.cost(m.bidders[i], m.object(unsold[slot]));
      if (offered < least) nearest = slot;
      least = lesser(least, offered);
    }
    if (lane() == first_lane(least == warp_min(least), 0)) {
      m.owner[unsold[nearest]] = m.greedy_mark(i);
      unsold[nearest] = kUnsold;
    }
  }
}

// Completes the matching, without disturbing the auction, and has it judged.
template <class Market>
__device__ void settle(Market& m) {
  if (warp() == 0 && m.control.free > 0) pair_greedily(m);
  __syncthreads();
  long long cost_sum = 0, bound_sum = 0;
  for (int j = threadIdx.x; j < m.n; j += blockDim.x) {
    const Point bidder = m.bidders[m.holder(j)];
    cost_sum += m.cost(bidder, m.object(j));
    bound_sum += bidder.money - m.object(j).money;
  }
  auto add = [](long long a, long long b) { return a + b; };
  cost_sum = warp_reduce(cost_sum, add);
  bound_sum = warp_reduce(bound_sum, add);
  if (lane() == 0) {
    atomicAdd(&m.control.cost_sum, static_cast<unsigned long long>(cost_sum));
    atomicAdd(&m.control.bound_sum, static_cast<unsigned long long>(bound_sum));
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    m.control.schedule.judge(m.control.cost_sum, m.control.bound_sum);
    m.control.cost_sum = m.control.bound_sum = 0;
  }
  __syncthreads();
}

// Matches a finite cloud and its copy point by point; false for any other pair.
__device__ inline bool match_copy(const Problem& problem, int64_t pair) {
  bool differs = false;
  for (int i = threadIdx.x; i < problem.points; i += blockDim.x) differs |= problem.differs(pair, i);
  if (__syncthreads_or(differs)) return false;
  for (int i = threadIdx.x; i < problem.points; i += blockDim.x) problem.write_match(pair, i, i, true);
  if (threadIdx.x == 0) problem.write(problem.gap, pair, 0);
  return true;
}

// `workspace` holds every pair's state unless it is in shared memory.
template <bool Squared, bool InShared>
__global__ void __launch_bounds__(max_threads(kGeneration))
match_kernel(Problem problem, Layout layout, char* workspace) {
  __shared__ Control control;
  const int64_t pair = blockIdx.x;
  if (match_copy(problem, pair)) return;
  char* memory = InShared ? dynamic_shared_memory() : workspace + pair * layout.bytes;
  BlockMarket<Squared> m(layout, memory, control);
  measure(control, problem, pair);
  const bool finite = control.frame.finite;
  if (finite) {
    place(m, problem, pair);
    do {
      if (control.schedule.bidding) free_everyone(m);
      // A few more rounds often place a bidder for far less than a path search costs.
      run_rounds(m, control.schedule.bidding ? INT32_MAX : kTrialRounds);
      while (control.free > control.schedule.leftover) augment(m);
      settle(m);
    } while (!control.schedule.done);
  }
  for (int j = threadIdx.x; j < m.n; j += blockDim.x)
    problem.write_match(pair, finite ? m.holder(j) : j, j, finite);
  if (threadIdx.x == 0) problem.write(problem.gap, pair, finite ? control.schedule.gap : NAN);
}

using MatchKernel = void (*)(Problem, Layout, char*);

inline MatchKernel match_kernel_for(bool squared, bool in_shared) {
  if (in_shared) return squared ? match_kernel<true, true> : match_kernel<false, true>;
  return squared ? match_kernel<true, false> : match_kernel<false, false>;
}

}  // namespace pcaug::emd
