// The matcher for large clouds on a GPU: kernel.cuh's auction and proof, with the CPU solver's
// coarse-to-fine start (multiscale.h) and block skipping (blocks.h). One block solves one pair.
// The result depends on neither the block size nor the order in which threads run.
#pragma once

#include "emd/kernel.cuh"
#include "emd/search.cuh"
#include "emd/sorting.cuh"

namespace pcaug::emd {

// With 1024 threads and so 64 registers, the kernel spills and a bid's loads are issued one at a time.
PCAUG_ANYWHERE constexpr int get_multiscale_threads(int generation) { return generation >= 11 ? 640 : 768; }

// One pair's levels.
template <bool Squared> struct Pyramid {
  const MultiscaleLayout& layout;
  char* workspace;
  Control& control;
  SearchState& search;

  __device__ int get_point_count() const { return layout.levels[0].layout.points; }

  // `side` is 0 for the bidders and 1 for the objects.
  __device__ unsigned* get_keys(int side) const {
    return reinterpret_cast<unsigned*>(workspace + layout.keys_offset) + side * get_point_count();
  }

  __device__ LevelMarket<Squared> get_level(int level) const {
    return {layout.levels[level], workspace, control, search};
  }
};

// Gives every thread the sum of get_term(k) over k < count.
template <class GetTerm> __device__ int64_t sum_over_block(Control& control, int count, GetTerm get_term) {
  long long sum = 0;
  for (int k = threadIdx.x; k < count; k += blockDim.x) sum += get_term(k);
  sum = warp_reduce(sum, [](long long a, long long b) { return a + b; });
  if (lane() == 0) atomicAdd(&control.cost_sum, static_cast<unsigned long long>(sum));
  __syncthreads();
  sum = control.cost_sum;
  __syncthreads();
  if (threadIdx.x == 0) control.cost_sum = 0;
  __syncthreads();
  return sum;
}

// Sets a level's clouds, at prices of zero, and matches the points of equal index.
// get_point(side, k) returns a bidder's coordinates for side 0, and an object's for side 1.
template <class Market, class GetPoint> __device__ void initialize_level(Market m, GetPoint get_point) {
  for (int k = threadIdx.x; k < m.n; k += blockDim.x) {
    const Point bidder = get_point(0, k), object = get_point(1, k);
    m.bidders[k] = {bidder.x, bidder.y, bidder.z, kCostBias};
    m.object(k) = {object.x, object.y, object.z, 0};
    m.owner[k] = k;
    m.preferred_block[k] = k >> m.block_shift;
  }
  for (int j = m.n + threadIdx.x; j < m.rows * kWarp; j += blockDim.x) m.object(j) = {0, 0, 0, kPaddingPrice};
  __syncthreads();
}

// Initializes the finest level from the input, in the order of the keys.
template <bool Squared>
__device__ void load_clouds(const Pyramid<Squared>& pyramid, const Problem& problem, int64_t pair) {
  LevelMarket<Squared> m = pyramid.get_level(0);
  initialize_level(m, [&](int side, int k) {
    const int index = get_point_index(pyramid.get_keys(side)[k]);
    Point point{};
    for (int axis = 0; axis < 3; ++axis) {
      const double coordinate = problem.coordinate(side == 0 ? problem.a : problem.b, pair, index, axis);
      point[axis] = get_coordinate_scale(Squared) * m.control.frame.place(coordinate, axis);
    }
    return point;
  });
}

template <bool Squared> __device__ bool is_near_copy(LevelMarket<Squared> m) {
  return is_near_copy(m.bidders, m.n, m.objects, m.n, Squared, m.control.frame, [&](auto predicate) {
    bool found = false;
    for (int j = threadIdx.x; j < m.n; j += blockDim.x) {
      PCAUG_COUNT_DISTANCES(1);
      found |= predicate(m.object(j));
    }
    return __syncthreads_or(found);
  });
}

// See LevelSchedule::get_fitting_eps.
template <class Market> __device__ double get_spread(Market m) {
  const int family_count = divide_up(m.n, kFamily);
  const int64_t sum = sum_over_block(m.control, 2 * family_count, [&](int k) {
    const Point* const cloud = k % 2 == 0 ? m.bidders : m.objects;
    return m.cost(cloud[k / 2 * kFamily], get_family_centre(cloud, m.n, k / 2)) - kCostBias;
  });
  return double(sum) / family_count;
}

// Sets the prices and the matching of `m` from those of the next coarser level.
template <class Market> __device__ void inherit_prices(Market m, Market coarse) {
  Lowest min_price;
  for (int j = threadIdx.x; j < m.n; j += blockDim.x) {
    const Point object = m.object(j);
    const int32_t price = get_inherited_price(j, coarse.n, [&](int family) {
      const Point holder = coarse.bidders[coarse.holder(family)];
      return holder.money - m.cost(holder, object);
    });
    m.object(j).money = price;
    m.owner[j] = get_inherited_holder(j, coarse.holder(j / kFamily), m.n);
    min_price.value = lesser(min_price.value, price);
  }
  for (int family = threadIdx.x; family < coarse.n; family += blockDim.x) {
    const int first = coarse.holder(family) * kFamily;
    for (int i = first; i < lesser(first + kFamily, m.n); ++i) m.preferred_block[i] = family * kFamily >> m.block_shift;
  }
  min_price = m.control.nearest.reduce(min_price, 0);
  for (int j = threadIdx.x; j < m.n; j += blockDim.x)
    m.object(j).money = normalize_price(m.object(j).money, min_price.value);
  __syncthreads();
}

// Runs one phase of a level, completes its matching greedily, and records the cost.
// Only thread 0 uses `levels`.
template <bool Squared>
__device__ void run_level_phase(const Pyramid<Squared>& pyramid, int level, LevelSchedule& levels) {
  // The last few bidders of a small level would take most of its rounds.
  constexpr int kMinLeftover = 4;
  Schedule& schedule = pyramid.control.schedule;
  const int size = pyramid.get_level(level).n;
  if (threadIdx.x == 0) {
    schedule.eps = levels.eps;
    schedule.leftover = greater(levels.get_leftover(size), lesser(kMinLeftover, size / 32));
  }
  start_phase(pyramid.get_level(level));
  int bid_budget = level == pyramid.layout.coarsest_level ? INT32_MAX : LevelSchedule::get_bid_budget(size, true);
  while (!run_search_rounds(pyramid.get_level(level), bid_budget)) {
    if (threadIdx.x == 0) {
      levels.increase_eps();
      schedule.eps = levels.eps;
    }
    __syncthreads();
    bid_budget = LevelSchedule::get_bid_budget(pyramid.get_level(level).n, false);
  }
  LevelMarket<Squared> m = pyramid.get_level(level);
  if (warp() == 0 && m.control.free > 0) pair_greedily(m);
  __syncthreads();
  const auto get_cost = [&](int j) { return m.cost(m.bidders[m.holder(j)], m.object(j)); };
  const int64_t cost_sum = sum_over_block(m.control, m.n, get_cost);
  if (threadIdx.x == 0) levels.record_cost(cost_sum, m.n);
}

// Solves each level from the coarsest, then evaluates the duality gap of the finest level's first phase.
template <bool Squared> __device__ void solve_levels(const Pyramid<Squared>& pyramid) {
  const int coarsest = pyramid.layout.coarsest_level;
  for (int level = 1; level <= coarsest; ++level) {
    const LevelMarket<Squared> fine = pyramid.get_level(level - 1);
    initialize_level(pyramid.get_level(level), [&](int side, int k) {
      return get_family_centre(side == 0 ? fine.bidders : fine.objects, fine.n, k);
    });
  }
  // In shared memory to save registers; only thread 0 uses them.
  __shared__ LevelSchedule levels;
  __shared__ double fitting_eps;
  if (threadIdx.x == 0) levels.begin(pyramid.control.schedule, pyramid.get_point_count());
  for (int level = coarsest; level >= 0; --level) {
    const double spread = get_spread(pyramid.get_level(level));
    // Above the CPU's eps, since here a round with a single bid takes nearly as long as one bid per warp.
    if (threadIdx.x == 0) fitting_eps = 1.5 * LevelSchedule::get_fitting_eps(spread, Squared);
    if (level < coarsest) {
      if (threadIdx.x == 0) levels.start_level(pyramid.get_level(level).n, fitting_eps);
      inherit_prices(pyramid.get_level(level), pyramid.get_level(level + 1));
    }
    do run_level_phase(pyramid, level, levels);
    while (level == coarsest && __syncthreads_or(threadIdx.x == 0 && levels.reduce_eps(fitting_eps)));
  }
  LevelMarket<Squared> finest = pyramid.get_level(0);
  settle(finest);
}

// Runs the schedule's next stage on the finest level, then evaluates the duality gap.
template <bool Squared> __device__ void run_stage(const Pyramid<Squared>& pyramid) {
  const Schedule& schedule = pyramid.control.schedule;
  if (schedule.bidding) start_phase(pyramid.get_level(0));
  const int trial_bids = greater(get_bids_before_paths(pyramid.get_point_count(), schedule.eps, true),
                                 kTrialRounds * pyramid.control.free);
  run_search_rounds(pyramid.get_level(0), schedule.bidding ? INT32_MAX : trial_bids);
  LevelMarket<Squared> m = pyramid.get_level(0);
  while (m.control.free > schedule.leftover) augment(m);
  settle(m);
}

template <bool Squared>
__device__ void solve_pair(const Pyramid<Squared>& pyramid, const Problem& problem, int64_t pair) {
  const int point_count = pyramid.get_point_count();
  for (int slot = threadIdx.x; slot < kClaimSlots; slot += blockDim.x) pyramid.search.claims[slot] = 0;
  for (int k = threadIdx.x; k < point_count; k += blockDim.x) pyramid.get_keys(0)[k] = pyramid.get_keys(1)[k] = k;
  load_clouds(pyramid, problem, pair);
  const bool starts_at_zero = is_near_copy(pyramid.get_level(0));
  for (int side = 0; side < 2; ++side) {
    const LevelMarket<Squared> m = pyramid.get_level(0);
    sort_by_tree(side == 0 ? m.bidders : m.objects, pyramid.get_keys(side), point_count);
  }
  load_clouds(pyramid, problem, pair);
  if (!starts_at_zero) solve_levels(pyramid);
  while (!pyramid.control.schedule.done) run_stage(pyramid);
}

// `workspace` holds first_layout.pair_bytes for every pair.
template <bool Squared>
__global__ void __launch_bounds__(get_multiscale_threads(kGeneration), 1)
multiscale_kernel(Problem problem, MultiscaleLayout first_layout, char* workspace) {
  __shared__ Control control;
  __shared__ SearchState search;
  // Each stage reads its sizes and offsets anew from shared memory. From a parameter, the compiler
  // would compute all stages' addresses ahead of the loops, and spill them.
  __shared__ MultiscaleLayout layout;
  const int64_t pair = blockIdx.x;
  if (threadIdx.x == 0) {
    layout = first_layout;
    layout.advance_to_pair(pair);
  }
  if (match_copy(problem, pair)) return;
  const Pyramid<Squared> pyramid{layout, workspace, control, search};
  measure(control, problem, pair);
  if (control.frame.finite) solve_pair(pyramid, problem, pair);
  const bool finite = control.frame.finite;
  LevelMarket<Squared> m = pyramid.get_level(0);
  for (int j = threadIdx.x; j < m.n; j += blockDim.x) {
    const int a_index = finite ? get_point_index(pyramid.get_keys(0)[m.holder(j)]) : j;
    const int b_index = finite ? get_point_index(pyramid.get_keys(1)[j]) : j;
    problem.write_match(pair, a_index, b_index, finite);
  }
  if (threadIdx.x == 0) problem.write(problem.gap, pair, finite ? control.schedule.gap : NAN);
}

using MultiscaleKernel = void (*)(Problem, MultiscaleLayout, char*);

inline MultiscaleKernel get_multiscale_kernel(bool squared) {
  return squared ? multiscale_kernel<true> : multiscale_kernel<false>;
}

}  // namespace pcaug::emd
