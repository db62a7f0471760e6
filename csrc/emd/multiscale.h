// The rules of the coarse-to-fine start, for the CPU and CUDA solvers. A level is the auction
// between both clouds coarsened equally often, and starts at the prices of the next coarser level.
// The rules only save bids: the proof holds at any prices.
#pragma once

#include "emd/geometry.h"
#include "emd/schedule.h"

namespace pcaug::emd {

// Chooses each level's eps and leftover, from the coarsest level to the finest.
class LevelSchedule {
 public:
  int32_t eps;

  // Not a constructor, which a variable in a GPU's shared memory cannot have.
  PCAUG_ANYWHERE void begin(const Schedule& schedule, int point_count) {
    eps = kFirstEps;
    schedule_ = &schedule;
    point_count_ = point_count;
    cost_ = 0;
  }

  // An eps below the error of the inherited prices would lengthen the phase. That error goes by
  // `spread`: the mean cost from a point to its family's centre, summed over both clouds.
  static PCAUG_ANYWHERE double get_fitting_eps(double spread, bool squared) { return spread * (squared ? 0.5 : 0.08); }

  // Bids after which misleading prices are assumed: at the level's first eps, and at each later one.
  static PCAUG_ANYWHERE int get_bid_budget(int level_size, bool is_first) { return (is_first ? 12 : 2) * level_size; }

  // Takes the sum of the biased costs of a level's complete matching.
  PCAUG_ANYWHERE void record_cost(int64_t cost_sum, int level_size) {
    cost_ = double(cost_sum) / level_size - kCostBias;
  }

  // After each phase of the coarsest level. Returns false, and keeps eps, if that phase was the last.
  PCAUG_ANYWHERE bool reduce_eps(double fitting_eps) {
    if (eps <= 2 * greater(greater(fitting_eps, get_final_eps()), kFirstEps / 128.0)) return false;
    eps /= 4;
    return true;
  }

  // Before the one phase of any other level.
  PCAUG_ANYWHERE void start_level(int level_size, double fitting_eps) {
    double next = greater(greater(fitting_eps, get_final_eps()), eps / 4.0);
    // One longer phase is cheaper than two.
    if (level_size == point_count_ && next < 2.5 * get_final_eps()) next = get_final_eps();
    eps = int32_t(lesser<double>(next, kFirstEps));
  }

  // After a phase has exceeded its bid budget.
  PCAUG_ANYWHERE void increase_eps() { eps = lesser(4 * eps, kFirstEps); }

  // The same fraction at every level: mass that one leaves unassigned, the next must move in small steps.
  PCAUG_ANYWHERE int get_leftover(int level_size) const {
    return schedule_->allowed_leftover(cost_) * level_size / point_count_;
  }

 private:
  // The schedule goes by the lower bound, which lies a little under the cost.
  PCAUG_ANYWHERE double get_final_eps() const { return schedule_->final_eps(0.95 * cost_); }

  const Schedule* schedule_;
  int point_count_;
  double cost_;  // the mean, at the last level recorded
};

// The initial price of object j: the most that the holders of its own and nearby families would pay.
// get_offer(family) is that amount for one holder: its term of the bound minus its cost for object j.
template <class GetOffer> PCAUG_ANYWHERE int32_t get_inherited_price(int j, int family_count, GetOffer get_offer) {
  constexpr int kNearFamilies = 16;
  const int first = j / kFamily / kNearFamilies * kNearFamilies;
  int32_t price = INT32_MIN;
  for (int family = first; family < lesser(first + kNearFamilies, family_count); ++family)
    price = greater(price, get_offer(family));
  return price;
}

// Brings inherited prices into the range that kPaddingPrice assumes.
PCAUG_ANYWHERE int32_t normalize_price(int32_t price, int32_t min_price) { return lesser(price - min_price, kMaxCost); }

// A likely bidder for object j, whose family the coarse bidder `family_holder` holds.
PCAUG_ANYWHERE int get_inherited_holder(int j, int family_holder, int level_size) {
  return lesser(family_holder * kFamily + j % kFamily, level_size - 1);
}

// A stride that visits every bidder once and separates neighbours, who bid for the same objects.
PCAUG_ANYWHERE int get_queue_stride(int bidder_count) {
  for (int stride = int(0.618 * bidder_count);; ++stride) {
    int divisor = bidder_count;
    for (int remainder = stride; remainder != 0;) {
      const int next = divisor % remainder;
      divisor = remainder;
      remainder = next;
    }
    if (divisor == 1) return stride;
  }
}

// More bids often assign a bidder for less than a shortest path costs: where eps is large, and in
// large clouds if bids skip blocks, since each step of a path evaluates every object.
PCAUG_ANYWHERE int get_bids_before_paths(int point_count, int32_t eps, bool skips_blocks) {
  const double for_eps = lesser(500.0 * eps / kMaxCost, 0.5);
  const double for_size = skips_blocks ? lesser(0x1p-25 * point_count * point_count, 32.0) : 0;
  return int(point_count * greater(for_eps, for_size));
}

// Whether a few points of the unsorted cloud `a` all have one of `b` far nearer than chance, or at a
// cost too small to count. Then prices of zero are about right, and better than inherited ones.
// any_in_b(predicate) returns whether a point of `b` satisfies the predicate.
template <class Point, class AnyInB>
PCAUG_ANYWHERE bool is_near_copy(const Point* a, int a_count, const Point* b, int b_count, bool squared,
                                 const Frame& frame, AnyInB any_in_b) {
  constexpr int kSamples = 8;
  const int common_count = lesser(a_count, b_count);
  float max_square = 0;
  for (int i = 1; i < common_count; i += common_count / 32 | 1)
    max_square = greater(max_square, cost_between(a[i], b[i], true));
  const double negligible = 16 * frame.floor;
  const float near_square =
      greater(0.01f * max_square / b_count, float(squared ? negligible : negligible * negligible));
  const float radius = sqrtf(near_square);
  for (int k = 0; k < kSamples; ++k) {
    const Point sample = a[(2 * k + 1) * a_count / (2 * kSamples + 1)];
    const auto is_near = [&](const Point& point) {
      return fabsf(sample[0] - point[0]) <= radius && cost_between(sample, point, true) <= near_square;
    };
    if (!any_in_b(is_near)) return false;
  }
  return true;
}

}  // namespace pcaug::emd
