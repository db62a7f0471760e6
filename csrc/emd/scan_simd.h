#pragma once

#include "common/simd.h"
#include "emd/grid.h"
#include "emd/scan.h"

namespace pcaug {
namespace {

// Each sum has one product, so that every caller fuses and rounds alike.
template <bool Squared> Ints costs_at(Floats dx, Floats dy, Floats dz) {
  const Floats square = dx * dx + 1e-12f + dy * dy + dz * dz;
  return (Ints)(Squared ? square + emd::kRounder : twice_root_plus(square, emd::kRounder));
}

// Bit k is set where lane k of `values` is at most `limit`.
inline uint64_t lanes_within(Ints values, Ints limit) {
#if defined(__AVX512F__)
  return _mm512_cmple_epi32_mask((__m512i)values, (__m512i)limit);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)(values > limit)) ^ 0xff;
#else
  const Ints bits = (values <= limit) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

// The arithmetic of BlockTable::get_lower_bound, on a vector of blocks.
struct VectorMath {
  static Floats load_lanes(const float* from) { return load<Floats>(from); }
  static Ints load_lanes(const int32_t* from) { return load<Ints>(from); }
  static Floats get_magnitude(Floats x) { return (Floats)((Ints)x & INT32_MAX); }
  static Ints convert_to_int(Floats x) { return __builtin_convertvector(x, Ints); }

  // Just under 1 / sqrt(x), for x > 0.
  static Floats get_inverse_root(Floats x) {
#if defined(__AVX512F__)
    return _mm512_maskz_rsqrt14_ps(0xffff, x) * (1 - 0x1p-13f);
#elif defined(__AVX2__)
    return _mm256_rsqrt_ps(x) * (1 - 0x1p-11f);
#else
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
    return (1 - 0x1p-20f) / x;
#endif
  }
};

// The market as one bidder sees it.
template <bool Squared> class View {
 public:
  View(const emd::Market& market, int bidder)
      : market_(market), at_{market.bidders[3 * bidder], market.bidders[3 * bidder + 1],
                             market.bidders[3 * bidder + 2]} {}

  // Of the vector of objects that starts at j.
  Ints costs(int j) const {
    return costs_at<Squared>(load<Floats>(market_.x + j) - at_[0], load<Floats>(market_.y + j) - at_[1],
                             load<Floats>(market_.z + j) - at_[2]);
  }
  Ints values(int j) const { return costs(j) + load<Ints>(market_.price + j); }

  // Lower bounds on the values in a vector of blocks.
  Ints bounds(int block) const { return market_.table->get_lower_bound<Squared, VectorMath>(block, at_); }

 private:
  const emd::Market& market_;
  const float at_[3];
};

// The same, with the costs looked up.
class TableView {
 public:
  TableView(const emd::Market& market, int bidder)
      : costs_(market.costs + bidder * market.blocks * market.block_size), price_(market.price) {}
  Ints values(int j) const { return load<Ints>(costs_ + j) + load<Ints>(price_ + j); }

 private:
  const int32_t *costs_, *price_;
};

// In every lane, the higher of the even lanes' lowest and the odd lanes' lowest.
template <int Apart = kLanes / 2> Ints at_least_second_lowest(Ints v) {
  const Ints other = swapped<Apart>(v, std::make_integer_sequence<int, kLanes>());
  if constexpr (Apart > 1) return at_least_second_lowest<Apart / 2>(low(v, other));
  else return high(v, other);
}

constexpr int kWordBits = 64;
using BlockSet = uint64_t[emd::kMostBlocks / kWordBits];

// The blocks that may hold a value as low as two in the block of the object `liked`.
template <bool Squared, int Size>
void shortlist(const emd::Market& market, const View<Squared>& view, unsigned liked, BlockSet& blocks) {
  const int start = liked / Size * Size;
  Ints least = view.values(start);
  PCAUG_UNROLL for (int j = kLanes; j < Size; j += kLanes) least = low(least, view.values(start + j));
  const Ints limit = at_least_second_lowest(least) + (emd::kBoundSlip - emd::kCostBias);
  for (int first = 0; first < market.blocks; first += kWordBits) {
    const int count = low(market.blocks - first, kWordBits);
    uint64_t word = 0;
    for (int k = 0; k < count; k += kLanes) word |= lanes_within(view.bounds(first + k), limit) << k;
    blocks[first / kWordBits] = word;
  }
}

// Returns the number of blocks.
template <bool Squared, int Size>
int choose(const emd::Market& market, const BlockSet& blocks, emd::Choice& choice) {
  const View<Squared> view(market, choice.bidder);
  Ints best = Ints{} + INT32_MAX, rival = best, where{};
  int looked_at = 0;
  for (int first = 0; first < market.blocks; first += kWordBits) {
    for (uint64_t word = blocks[first / kWordBits]; word; word &= word - 1, ++looked_at) {
      const int start = (first + __builtin_ctzll(word)) * Size;
      PCAUG_UNROLL for (int member = 0; member < Size; member += kLanes) {
        const Ints value = view.values(start + member);
        where = value < best ? Ints{} + (start + member) : where;
        rival = low(rival, high(best, value));
        best = low(best, value);
      }
    }
  }
  const Ints objects = where + lane_numbers(), top = lowest(best);
  const Ints winner = lowest(best == top ? objects : Ints{} + INT32_MAX);
  choice.object = winner[0];
  choice.cost = top[0] - market.price[choice.object];
  choice.rival = lowest(objects == winner ? rival : best)[0];
  return looked_at;
}

// All shortlists come first, so that their long chains of dependent steps overlap.
template <bool Squared, int Size = emd::kWidestVector>
__attribute__((flatten)) int search(const emd::Market& shared, emd::Choice* choices, int count) {
  if constexpr (Size < emd::kMaxPoints / emd::kMostBlocks)
    if (shared.block_size > Size) return search<Squared, 2 * Size>(shared, choices, count);
  const emd::Market market = shared;  // a copy, which no store can alias
  BlockSet blocks[emd::kTogether];
  for (int k = 0; k < count; ++k)
    shortlist<Squared, Size>(market, {market, choices[k].bidder}, choices[k].object, blocks[k]);
  int looked_at = 0;
  for (int k = 0; k < count; ++k) looked_at += choose<Squared, Size>(market, blocks[k], choices[k]);
  return looked_at;
}

constexpr int kStretch = 2048;  // objects whose values a sweep keeps on the stack

// Tracks the two lowest minima of groups of four, then looks inside the winning group:
// a third of the work of tracking every value.
template <class Sight, int... Seat>
void sweep_stretch(const emd::Market& market, int begin, int end, emd::Choice* choices) {
  constexpr int kGroup = 4, Count = sizeof...(Seat);
  const Sight views[] = {{market, choices[Seat].bidder}...};
  alignas(64) int32_t seen[Count * kStretch];
  Ints best[Count], rival[Count], where[Count];
  PCAUG_UNROLL for (int k = 0; k < Count; ++k) best[k] = rival[k] = where[k] = Ints{} + INT32_MAX;
  for (int start = begin; start < end; start += kGroup * kLanes) {
    Ints least[Count];
    PCAUG_UNROLL for (int member = 0; member < kGroup; ++member) {
      const int j = start + member * kLanes;
      PCAUG_UNROLL for (int k = 0; k < Count; ++k) {
        const Ints value = views[k].values(j);
        store(seen + (j - begin) * Count + k * kLanes, value);
        least[k] = member ? low(least[k], value) : value;
      }
    }
    PCAUG_UNROLL for (int k = 0; k < Count; ++k) {
      where[k] = least[k] < best[k] ? Ints{} + start : where[k];
      rival[k] = low(rival[k], high(best[k], least[k]));
      best[k] = low(best[k], least[k]);
    }
  }
  PCAUG_UNROLL for (int k = 0; k < Count; ++k) {
    // Each bidder breaks ties in favour of other lanes, so that not all choose the same repeated point.
    const Ints turn = (lane_numbers() + k * kLanes / Count) & (kLanes - 1);
    const Ints ranks = where[k] + (turn * emd::kMaxPoints + lane_numbers());
    const Ints winner = lowest(best[k] == lowest(best[k]) ? ranks : Ints{} + INT32_MAX);
    const unsigned first = unsigned(winner[0]) % emd::kMaxPoints, lane = first % kLanes;
    const int32_t* values = seen + (first - lane - begin) * Count + k * kLanes + lane;
    int32_t value = values[0], next = lowest(ranks == winner ? rival[k] : best[k])[0];
    int object = first;
    PCAUG_UNROLL for (int member = 1; member < kGroup; ++member) {
      const int32_t other = values[member * kLanes * Count];
      object += (other < value) * (first + member * kLanes - object);
      next = low(next, high(value, other));
      value = low(value, other);
    }
    emd::Choice& choice = choices[k];
    if (begin > 0) {
      const int32_t earlier = choice.cost + market.price[choice.object];
      next = low(low(next, choice.rival), high(value, earlier));
      if (earlier <= value) object = choice.object, value = earlier;
    }
    choice = {choice.bidder, object, value - market.price[object], next};
  }
}

template <class Sight>
__attribute__((flatten)) void sweep_with(const emd::Market& shared, emd::Choice* choices, int count) {
  static_assert(emd::kSweptTogether == 4);
  const emd::Market market = shared;
  for (int begin = 0, objects = market.blocks * market.block_size; begin < objects; begin += kStretch) {
    const int end = low(begin + kStretch, objects);
    int k = 0;
    for (; k + 4 <= count; k += 4) sweep_stretch<Sight, 0, 1, 2, 3>(market, begin, end, choices + k);
    for (; k < count; ++k) sweep_stretch<Sight, 0>(market, begin, end, choices + k);
  }
}

template <bool Squared> void sweep(const emd::Market& market, emd::Choice* choices, int count) {
  (market.costs ? sweep_with<TableView> : sweep_with<View<Squared>>)(market, choices, count);
}

template <bool Squared> void tabulate(const emd::Market& shared, int bidders, int32_t* costs) {
  const emd::Market market = shared;
  for (int i = 0; i < bidders; ++i) {
    const View<Squared> view(market, i);
    for (int j = 0; j < market.blocks * market.block_size; j += kLanes, costs += kLanes) store(costs, view.costs(j));
  }
}

inline void lift(const emd::Market& market, const int* blocks, int count) {
  for (int k = 0; k < count; ++k) {
    const int start = blocks[k] * market.block_size;
    Ints least = Ints{} + INT32_MAX;
    for (int j = start; j < start + market.block_size; j += kLanes)
      least = low(least, load<Ints>(market.price + j) - load<Ints>(market.tilt + j));
    market.table->floor[blocks[k]] = lowest(least)[0];
  }
}

template <bool Squared>
int relax(const emd::Market& shared, int bidder, int via, int32_t offset, int32_t* length,
          int* previous) {
  const emd::Market market = shared;
  const View<Squared> view(market, bidder);
  Ints best = Ints{} + INT32_MAX, where{};
  for (int j = 0; j < market.blocks * market.block_size; j += kLanes) {
    const Ints offered = view.values(j) + offset, known = load<Ints>(length + j);
    const Ints shortest = low(offered, known);
    store(previous + j, offered < known ? Ints{} + via : load<Ints>(previous + j));
    store(length + j, shortest);
    where = shortest < best ? Ints{} + j : where;
    best = low(best, shortest);
  }
  return first_lowest(best, where);
}

template <bool Squared>
constexpr emd::Scans kScans{search<Squared>, sweep<Squared>, tabulate<Squared>, lift, relax<Squared>};

}  // namespace
}  // namespace pcaug
