// A phase of one level's auction on a GPU, in synchronous rounds. A warp makes each bid, and
// evaluates only the blocks of objects whose lower bounds are low enough.
#pragma once

#include "emd/bidding.cuh"
#include "emd/level.cuh"
#include "emd/multiscale.h"

namespace pcaug::emd {

// Per lane. A round of few bids lasts as long as one bid, so independent work hides its latencies.
constexpr int kBoundsInFlight = 2, kLoadsInFlight = 4;

// The arithmetic of BlockTable::get_lower_bound, on one block.
struct ScalarMath {
  template <class T> static __device__ T load_lanes(const T* from) { return *from; }
  static __device__ float get_magnitude(float x) { return fabsf(x); }
  static __device__ int32_t convert_to_int(float x) { return int32_t(x); }
  static __device__ float get_inverse_root(float x) { return rsqrtf(x); }  // kBoundSlip covers its two ulps
};

// The blocks that a bid evaluates, indexed as rows for `offer`.
struct Shortlist {
  const uint8_t* blocks;
  int block_count, row_shift;
  int count;  // of rows

  __device__ int operator[](int k) const { return blocks[k >> row_shift] << row_shift | (k & ((1 << row_shift) - 1)); }
};

// An upper bound on the bidder's second-lowest value: that of two objects in `block`.
template <bool Squared>
__device__ int32_t get_value_limit(LevelMarket<Squared>& m, const Point& bidder, int block) {
  int32_t column_min = INT32_MAX;
#pragma unroll 2
  for (int j = m.get_block_begin(block) + lane(); j < m.get_block_begin(block + 1); j += kWarp) {
    const Point target = m.object(j);
    column_min = lesser(column_min, m.cost(bidder, target) + target.money);
  }
  const bool is_best = lane() == first_lane(column_min == warp_min(column_min), 0);
  return warp_min(is_best ? INT32_MAX : column_min);
}

// Lists the blocks that may hold a value of at most `limit`. Each lane bounds every kWarp-th block.
template <bool Squared>
__device__ Shortlist build_shortlist(LevelMarket<Squared>& m, const Point& bidder, int32_t limit) {
  const int32_t max_bound = limit + (kBoundSlip - kCostBias);
  unsigned selected = 0;
#pragma unroll 1
  for (int first = 0; first * kWarp < m.get_block_count(); first += kBoundsInFlight) {
    PCAUG_COUNT_DISTANCES(kBoundsInFlight);
    PCAUG_UNROLL for (int k = 0; k < kBoundsInFlight; ++k) {
      const int block = (first + k) * kWarp + lane();
      const int32_t bound = m.search.table.template get_lower_bound<Squared, ScalarMath>(block, bidder);
      selected |= unsigned(bound <= max_bound) << (first + k);
    }
  }
  uint8_t* const blocks = m.search.shortlists[warp()];
  const int end = get_warp_prefix_sum(__popc(selected));
  for (int slot = end; selected; selected &= selected - 1) blocks[--slot] = (__ffs(selected) - 1) * kWarp + lane();
  const int block_count = __shfl_sync(kAllLanes, end, kWarp - 1), row_shift = m.block_shift - kMinBlockShift;
  __syncwarp();
  return {blocks, block_count, row_shift, block_count << row_shift};
}

template <bool Squared> __device__ void search_and_bid(LevelMarket<Squared>& m, int head, int slot, int32_t eps) {
  const int i = m.queued(head + slot);
  const Point bidder = m.bidders[i];
  const Shortlist shortlist = build_shortlist(m, bidder, get_value_limit(m, bidder, m.preferred_block[i]));
  int32_t column_min = INT32_MAX;
  for (int first = 0; first < shortlist.block_count; first += kLoadsInFlight) {
    // Repeating the last block costs less than loading the remainder one block at a time.
    int begin[kLoadsInFlight];
    PCAUG_UNROLL for (int k = 0; k < kLoadsInFlight; ++k)
      begin[k] = m.get_block_begin(shortlist.blocks[lesser(first + k, shortlist.block_count - 1)]);
#pragma unroll 1
    for (int offset = lane(); offset < 1 << m.block_shift; offset += kWarp) {
      Point targets[kLoadsInFlight];
      PCAUG_UNROLL for (int k = 0; k < kLoadsInFlight; ++k) targets[k] = m.object(begin[k] + offset);
      PCAUG_UNROLL for (const Point& target : targets)
        column_min = lesser(column_min, m.cost(bidder, target) + target.money);
    }
  }
  offer(m, head, slot, bidder, shortlist, column_min, eps);
  __syncwarp();  // the next bid overwrites the shortlist
}

// Raises a block's floor as far as its prices allow. Several warps may do so at once.
template <class Market> __device__ void raise_floor(Market& m, int block) {
  int32_t floor = INT32_MAX;
#pragma unroll 2
  for (int j = m.get_block_begin(block) + lane(); j < m.get_block_end(block); j += kWarp) {
    const Point target = m.object(j);
    floor = lesser(floor, target.money - m.search.table.get_tilt(block, target));
  }
  floor = warp_min(floor);
  if (lane() == 0) atomicMax(&m.search.table.floor[block], floor);
}

// One thread per bid accepts it if it has the highest claim. Each bid's `bidder` becomes the one
// to queue: the loser, the evicted owner, or none. A loser's `claim` becomes zero.
template <class Market> __device__ void resolve_bids(Market& m, int bid_count, int32_t eps) {
  for (int slot = threadIdx.x; slot < round_up(bid_count, kWarp); slot += blockDim.x) {
    int requeued = kUnsold;
    if (slot < bid_count) {
      const Bid bid = m.bids[slot];
      const bool won = m.get_claim(bid.object) == bid.claim;
      m.preferred_block[bid.bidder] = bid.object >> m.block_shift;
      requeued = won ? accept_bid(m, bid, eps) : bid.bidder;
      m.bids[slot] = {requeued, bid.object, bid.price, won ? bid.claim : 0};
    }
    const unsigned lanes = __ballot_sync(kAllLanes, requeued >= 0);
    if (lane() == 0) m.search.requeued_lanes[slot / kWarp] = lanes;
  }
}

// Appends the resolved bids' bidders to the queue at `tail`, in slot order, and clears the claims.
// Returns how many it appended.
template <class Market> __device__ int requeue_bidders(Market& m, int bid_count, int tail) {
  const int lane_count = lane() * kWarp < bid_count ? __popc(m.search.requeued_lanes[lane()]) : 0;
  for (int group = warp(); group * kWarp < bid_count; group += warps()) {
    const int slot = group * kWarp + lane();
    const int rank = warp_sum(lane() < group ? lane_count : 0) + flags_before(m.search.requeued_lanes[group]);
    if (slot < bid_count) {
      const Bid bid = m.bids[slot];
      if (bid.bidder >= 0) m.queued(tail + rank) = bid.bidder;
      if (bid.claim != 0) m.get_claim(bid.object) = 0;
    }
  }
  return warp_sum(lane_count);
}

// Takes bids until at most the schedule's leftover are free. Returns false if about `bid_budget` were too few.
template <class Market> __device__ bool run_search_rounds(Market m, int bid_budget) {
  const Schedule& schedule = m.control.schedule;
  const int max_bid_count = lesser(m.seats, kMaxBidsPerRound);
  int head = m.control.head, free_count = m.control.free;
  while (free_count > schedule.leftover && bid_budget > 0) {
    const int bid_count = lesser(free_count, max_bid_count);
    PCAUG_COUNT_ROUND(bid_count);
    for (int slot = warp(); slot < bid_count; slot += warps()) search_and_bid(m, head, slot, schedule.eps);
    __syncthreads();
    resolve_bids(m, bid_count, schedule.eps);
    __syncthreads();
    head += bid_count - (head + bid_count < m.n ? 0 : m.n);
    free_count -= bid_count;
    free_count += requeue_bidders(m, bid_count, head + free_count);
    for (int slot = warp(); slot < bid_count; slot += warps())
      if (m.bids[slot].claim != 0) raise_floor(m, m.bids[slot].object >> m.block_shift);
    __syncthreads();
    bid_budget -= bid_count;
  }
  __syncthreads();
  if (threadIdx.x == 0) m.control.head = head, m.control.free = free_count;
  __syncthreads();
  return free_count <= schedule.leftover;
}

// Fits the blocks' bounds to the prices and to the last complete matching, and frees every bidder.
template <bool Squared> __device__ void start_phase(LevelMarket<Squared> m) {
  BlockTable& table = m.search.table;
  // Empty blocks fill the last step of build_shortlist.
  for (int block = threadIdx.x; block < round_up(m.get_block_count(), kBoundsInFlight * kWarp); block += blockDim.x) {
    const int begin = m.get_block_begin(block), end = m.get_block_end(block);
    table.fit_box(block, m.objects, begin, end);
    if (begin >= end) continue;
    PCAUG_COUNT_DISTANCES(end - begin);
    table.fit_slope(block, m.objects, begin, end, Squared, [&](int j) { return m.bidders[m.holder(j)]; });
    table.floor[block] = INT32_MIN;
  }
  __syncthreads();
  for (int block = warp(); block < m.get_block_count(); block += warps()) raise_floor(m, block);
  free_everyone(m, get_queue_stride(m.n));
}

}  // namespace pcaug::emd
