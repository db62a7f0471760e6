// A phase of the auction on a GPU: one warp per bidder, in synchronous rounds.
#pragma once

#include "emd/market.cuh"

#ifndef PCAUG_COUNT_ROUND
#define PCAUG_COUNT_ROUND(bids)
#endif

namespace pcaug::emd {

// The rows of objects that a bid evaluates: here, all of them.
struct AllRows {
  int count;

  __device__ int operator[](int k) const { return k; }
};

// Submits a bid, given in each lane the lowest value of its column within `rows`.
template <class Market, class Rows>
__device__ void offer(Market& m, int head, int seat, const Point& bidder, const Rows& rows, int32_t column_least,
                      int32_t eps) {
  const int i = m.queued(head + seat);
  // Any object nearly as good as the best will do. Choosing among them by a hash keeps alike
  // bidders, such as repeated points, from all bidding for the same one.
  const int32_t acceptable = warp_min(column_least) + eps / 4;
  const unsigned hash = unsigned(i + head) * 2654435761u;
  const int column = first_lane(column_least <= acceptable, hash >> 27);

  int32_t value = INT32_MAX, rival = lane() == column ? INT32_MAX : column_least;
  int row = 0;
  for (int k = lane(); k < rows.count; k += kWarp) {
    const int candidate = rows[k];
    const Point target = m.object(candidate, column);
    const int32_t offered = m.cost(bidder, target) + target.money;
    rival = lesser(rival, greater(value, offered));
    if (offered < value) row = candidate;
    value = lesser(value, offered);
  }
  const bool chosen = lane() == first_lane(value <= acceptable, hash >> 22);
  rival = warp_min(chosen ? rival : lesser(rival, value));
  if (chosen) {
    const int j = row * kWarp + column;
    const int32_t rise = capped_rival(value, rival) - value + eps;
    // The highest bid wins, to the precision that fits above the seat number.
    const unsigned claim = (__float_as_uint(float(rise)) & 0xffff0000u) | seat;
    m.bids[seat] = {i, j, m.object(j).money + rise, claim};
    atomicMax(&m.get_claim(j), claim);
  }
}

// Each lane finds only the lowest value in its column; `offer` then looks inside one column.
template <int Count, class Market>
__device__ void bid(Market& m, int head, int seat, int32_t eps) {
  Point bidder[Count];
  int32_t least[Count];
#pragma unroll
  for (int k = 0; k < Count; ++k) {
    bidder[k] = m.bidders[m.queued(head + seat + k * warps())];
    least[k] = INT32_MAX;
  }
#pragma unroll(8 / Count)
  for (int row = 0; row < m.rows; ++row) {
    const Point target = m.object(row, lane());
#pragma unroll
    for (int k = 0; k < Count; ++k) least[k] = lesser(least[k], m.cost(bidder[k], target) + target.money);
  }
  __syncwarp();
#pragma unroll
  for (int k = 0; k < Count; ++k) offer(m, head, seat + k * warps(), bidder[k], AllRows{m.rows}, least[k], eps);
}

// Returns the object's previous owner, which is negative if it was unsold.
template <class Market>
__device__ int accept_bid(Market& m, const Bid& bid, int32_t eps) {
  const int evicted = m.owner[bid.object];
  m.owner[bid.object] = bid.bidder;
  Point& target = m.object(bid.object);
  target.money = bid.price;
  m.bidders[bid.bidder].money = m.cost(m.bidders[bid.bidder], target) + bid.price - eps;
  return evicted;
}

// One warp sells to the winners, and queues the losers and the evicted in seat order.
template <class Market>
__device__ void sell(Market& m, int head, int free, int count) {
  PCAUG_COUNT_ROUND(count);
  const int32_t eps = m.control.schedule.eps;
  head += count - (head + count < m.n ? 0 : m.n);
  free -= count;
  for (int first = 0; first < count; first += kWarp) {
    const bool seated = first + lane() < count;
    const Bid bid = m.bids[seated ? first + lane() : first];
    const bool won = seated && m.claim[bid.object] == bid.claim;
    int next = seated ? bid.bidder : kUnsold;
    __syncwarp();
    if (won) {
      m.claim[bid.object] = 0;
      next = accept_bid(m, bid, eps);
    }
    const unsigned waiting = __ballot_sync(kAllLanes, next >= 0);
    if (next >= 0) m.queued(head + free + flags_before(waiting)) = next;
    free += __popc(waiting);
    __syncwarp();
  }
  if (lane() == 0) {
    m.control.head = head;
    m.control.free = free;
  }
}

// Queues the bidders in steps of `stride`, which must be coprime to their count.
template <class Market>
__device__ void free_everyone(Market& m, unsigned stride = 1) {
  for (int i = threadIdx.x; i < m.n; i += blockDim.x) {
    m.owner[i] = kUnsold;
    m.queue[i] = stride == 1 ? i : i * stride % m.n;
  }
  if (threadIdx.x == 0) {
    m.control.head = 0;
    m.control.free = m.n;
  }
  __syncthreads();
}

template <class Market>
__device__ void run_rounds(Market& m, int most) {
  const int32_t eps = m.control.schedule.eps;
  const int leftover = m.control.schedule.leftover;
  for (int free; most-- > 0 && (free = m.control.free) > leftover;) {
    const int head = m.control.head, count = lesser(free, m.seats);
    // Bidders that share a warp share its reads of the objects.
    int seat = warp();
    for (; seat + 3 * warps() < count; seat += 4 * warps()) bid<4>(m, head, seat, eps);
    for (; seat + warps() < count; seat += 2 * warps()) bid<2>(m, head, seat, eps);
    if (seat < count) bid<1>(m, head, seat, eps);
    __syncthreads();
    if (warp() == 0) sell(m, head, free, count);
    __syncthreads();
  }
}

}  // namespace pcaug::emd
