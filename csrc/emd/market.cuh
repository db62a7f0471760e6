// One pair's state on a GPU, shared by the threads of a block.
#pragma once

#include "common/warp.cuh"
#include "emd/schedule.h"

// The test shim defines this to count distance evaluations.
#ifndef PCAUG_COUNT_DISTANCES
#define PCAUG_COUNT_DISTANCES(count)
#endif

namespace pcaug::emd {

// The largest block that leaves each thread enough registers not to spill; code for the newest
// chips takes more of them. A pair in global memory does spill a few words, yet needs every warp
// to hide its reads: with 768 threads and no spill, 16,384 points take half as long again.
PCAUG_ANYWHERE constexpr int max_threads(int generation) { return generation >= 11 ? 640 : 1024; }

#ifdef __CUDA_ARCH__
constexpr int kGeneration = __CUDA_ARCH__ / 100;
#else
constexpr int kGeneration = 0;
#endif

constexpr int kUnsold = -1;

// `money` is an object's price, or a bidder's term of the lower bound.
struct alignas(16) Point {
  float x, y, z;
  int32_t money;

  __device__ float& operator[](int axis) { return axis == 0 ? x : axis == 1 ? y : z; }
  __device__ const float& operator[](int axis) const { return axis == 0 ? x : axis == 1 ? y : z; }
};

struct alignas(16) Bid {
  int bidder, object;
  int32_t price;
  unsigned claim;
};

// Where a pair's state lies in its stretch of shared or global memory.
struct Layout {
  int points, rows;
  int seats;  // bidders per round: with more, too many bids collide
  size_t bidders, bids, owner, claim, queue, previous, bytes;

  Layout() = default;
  PCAUG_ANYWHERE explicit Layout(int n)
      : points(n), rows(round_up(n, kWarp) / kWarp), seats(round_up(greater(n / 8, 1), 2 * kWarp)) {
    const size_t ints = sizeof(int) * rows * kWarp;
    bidders = sizeof(Point) * rows * (kWarp + 1);
    bids = bidders + sizeof(Point) * n;
    owner = bids + sizeof(Bid) * seats;
    claim = owner + ints;
    queue = claim + ints;
    previous = queue + ints;
    bytes = previous + ints;
  }
};

struct Control {
  Extent extents[6];
  Frame frame;
  Schedule schedule;
  unsigned long long cost_sum, bound_sum;
  int head, free;  // of the ring of free bidders
  BlockArgmin nearest;
};

template <bool Squared> struct BlockMarket {
  const int n, rows, seats;
  Control& control;
  Point *const objects, *const bidders;
  Bid* const bids;
  int* const owner;
  unsigned* const claim;  // zero between rounds
  int* const queue;
  int* const previous;

  __device__ BlockMarket(const Layout& layout, char* memory, Control& control)
      : n(layout.points), rows(layout.rows), seats(layout.seats), control(control),
        objects(reinterpret_cast<Point*>(memory)),
        bidders(reinterpret_cast<Point*>(memory + layout.bidders)),
        bids(reinterpret_cast<Bid*>(memory + layout.bids)),
        owner(reinterpret_cast<int*>(memory + layout.owner)),
        claim(reinterpret_cast<unsigned*>(memory + layout.claim)),
        queue(reinterpret_cast<int*>(memory + layout.queue)),
        previous(reinterpret_cast<int*>(memory + layout.previous)) {}

  // Rows of 32 objects are 33 apart, so that rows and columns both read without bank conflicts.
  __device__ Point& object(int row, int column) { return objects[row * (kWarp + 1) + column]; }
  __device__ Point& object(int j) { return objects[j + j / kWarp]; }
  __device__ unsigned& get_claim(int j) { return claim[j]; }
  __device__ int& queued(int place) { return queue[place - (place < n ? 0 : n)]; }

  // A greedy pairing is stored below kUnsold, where the auction still sees an unsold object.
  static __device__ int greedy_mark(int i) { return kUnsold - 1 - i; }
  __device__ int holder(int j) { return owner[j] < 0 ? greedy_mark(owner[j]) : owner[j]; }

  static __device__ int32_t cost(const Point& a, const Point& b) {
    return __float_as_int(get_unrounded_cost(a, b) + kRounder);
  }

  static __device__ float get_unrounded_cost(const Point& a, const Point& b) {
    PCAUG_COUNT_DISTANCES(1);
    const float dx = a.x - b.x, dy = a.y - b.y, dz = a.z - b.z;
    // Spelled out, so that every call rounds alike.
    float result = fmaf(dz, dz, fmaf(dy, dy, dx * dx));
#ifdef __CUDA_ARCH__
    if (!Squared) asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(result));
#else
    if (!Squared) result = sqrtf(result);
#endif
    return result;
  }
};

}  // namespace pcaug::emd
