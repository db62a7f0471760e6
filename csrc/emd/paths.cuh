// Dijkstra's search on a GPU: the whole block takes each step together.
#pragma once

#include "emd/market.cuh"

#ifndef PCAUG_COUNT_STEP
#define PCAUG_COUNT_STEP()
#endif

namespace pcaug::emd {

// Places the next free bidder along the shortest path to an unsold object.
template <class Market> __device__ void augment(Market& m) {
  // One thread looks after each object's length, and flips its bits once the object is reached.
  int32_t* length = reinterpret_cast<int32_t*>(m.claim);
  for (int j = threadIdx.x; j < m.n; j += blockDim.x) length[j] = INT32_MAX;
  const int root = m.queue[m.control.head];
  int last = kUnsold;
  int32_t distance = 0;
  for (int i = root, step = 0; i >= 0; i = m.owner[last], ++step) {
    PCAUG_COUNT_STEP();
    const Point bidder = m.bidders[i];
    Lowest nearest;
    for (int j = threadIdx.x; j < m.n; j += blockDim.x) {
      const Point target = m.object(j);
      const int32_t offered = m.cost(bidder, target) - bidder.money + target.money + distance;
      const int32_t known = j == last ? ~distance : length[j];
      if (offered < known) m.previous[j] = last;
      const int32_t shortest = length[j] = lesser(offered, known);
      if (shortest >= 0 && shortest < nearest.value) nearest = {shortest, j};
    }
    nearest = m.control.nearest.reduce(nearest, step);
    distance = nearest.value;
    last = nearest.index;
  }
  for (int j = threadIdx.x; j < m.n; j += blockDim.x) {
    if (length[j] < 0) {
      m.object(j).money += distance - ~length[j];
      m.bidders[m.owner[j]].money += distance - ~length[j];
    }
    length[j] = 0;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    m.bidders[root].money += distance;
    for (int j = last; j != kUnsold; j = m.previous[j])
      m.owner[j] = m.previous[j] == kUnsold ? root : m.owner[m.previous[j]];
    m.control.head = m.control.head + 1 < m.n ? m.control.head + 1 : 0;
    --m.control.free;
  }
  __syncthreads();
}

}  // namespace pcaug::emd
