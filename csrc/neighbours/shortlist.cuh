// Keeps the nearest points that a query has been offered, in a warp's part of shared memory.
//
// A point joins an unordered list if it is under a bar. When the list is full, a search over the
// bar's bits lowers it until little more than k points remain. Only the last ones are ranked.
#pragma once

#include <math.h>

#include "common/warp.cuh"

namespace pcaug::neighbours {

constexpr int kOffered = 4;  // candidates per lane in one offer

struct alignas(8) Candidate {
  static constexpr int32_t kAbsent = INT32_MAX;
  int index;
  int32_t key;  // orders like the distance; NaN counts as infinite

  static __device__ Candidate at(int index, int count, float square) {
    return {index, index < count ? greater(__float_as_int(fminf(square, INFINITY)), 0) : kAbsent};
  }
  __device__ uint64_t order() const { return uint64_t(unsigned(key)) << 32 | unsigned(index); }
};

// One query's list, which holds `Slots` candidates per lane: at least 2 k in all.
template <int Slots> struct Shortlist {
  static constexpr int kCapacity = Slots * kWarp;
  Candidate* const entries;
  const int k;
  int fill;
  int32_t bar;

  __device__ void offer(const Candidate (&fresh)[kOffered]) {
    const int passing = count_under(fresh, bar);
    if (fill + passing > kCapacity) tighten(fresh);
    else if (passing) append(fresh, kCapacity, [&](int32_t key) { return key < bar; });
  }

  // Nearest first; ties go to the lowest index. One lane returns the k-th squared distance, and
  // the others infinity.
  __device__ float write(int64_t* index) {
    const Candidate none[] = {{0, Candidate::kAbsent}};
    if (fill > enough()) tighten(none);
    __syncwarp();
    float farthest = INFINITY;
    for (int slot = lane(); slot < fill; slot += kWarp) {
      const Candidate mine = entries[slot];
      int rank = 0;
      for (int other = 0; other < fill; ++other) rank += entries[other].order() < mine.order();
      if (rank < k) index[rank] = mine.index;
      if (rank == k - 1) farthest = __uint_as_float(mine.key);
    }
    return farthest;
  }

 private:
  __device__ int enough() const { return k + k / 2 + 2; }

  template <int N> static __device__ int count_under(const Candidate (&some)[N], int32_t limit) {
    int count = 0;
#pragma unroll
    for (int n = 0; n < N; ++n) count += some[n].key < limit;
    return warp_sum(count);
  }

  template <int N, class Wanted> __device__ void append(const Candidate (&some)[N], int most, const Wanted& wanted) {
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const unsigned flags = __ballot_sync(kAllLanes, wanted(some[n].key));
      const int slot = fill + flags_before(flags);
      if (wanted(some[n].key) && slot < most) entries[slot] = some[n];
      fill += __popc(flags);
    }
    fill = lesser(fill, most);
  }

  // The list and the fresh candidates under the bar must together be more than enough.
  template <int N> __device__ void tighten(const Candidate (&fresh)[N]) {
    Candidate all[Slots + N];
    int32_t greatest = 0;
    __syncwarp();
#pragma unroll
    for (int n = 0; n < Slots + N; ++n) {
      const bool counts = n < Slots ? n * kWarp + lane() < fill : fresh[n < Slots ? 0 : n - Slots].key < bar;
      all[n] = !counts ? Candidate{0, Candidate::kAbsent} : n < Slots ? entries[n * kWarp + lane()] : fresh[n < Slots ? 0 : n - Slots];
      if (counts) greatest = greater(greatest, all[n].key);
    }
    __syncwarp();
    // Fewer than k are under `low`, and at least k under `high`. The first step halves the square.
    int32_t low = 0, high = 1 - warp_min(-greatest);
    int kept = INT32_MAX;
    for (int32_t step = 1 << 23; kept > enough() && high - low > 1; step = 2 * lesser(step, 1 << 29)) {
      const int32_t middle = high - lesser((high - low) / 2, step);
      const int under = count_under(all, middle);
      if (under < k) low = middle;
      else high = middle, kept = under;
    }
    bar = kept > enough() ? low : high;
    fill = 0;
    append(all, kCapacity, [&](int32_t key) { return key < bar; });
    if (fill < k) append(all, k, [&](int32_t key) { return key == bar; });
  }
};

// The lists of a warp's queries, at most 32. Lane q remembers the state of query q.
template <int Slots> struct Shortlists {
  Candidate* const entries;
  const int k;
  int fill = 0;
  int32_t bar = Candidate::kAbsent;

  __device__ Shortlist<Slots> operator[](int query) const {
    return {entries + query * Slots * kWarp, k, __shfl_sync(kAllLanes, fill, query), __shfl_sync(kAllLanes, bar, query)};
  }

  __device__ void offer(int query, const Candidate (&fresh)[kOffered]) {
    Shortlist<Slots> list = (*this)[query];
    list.offer(fresh);
    if (lane() == query) fill = list.fill, bar = list.bar;
  }
};

}  // namespace pcaug::neighbours
