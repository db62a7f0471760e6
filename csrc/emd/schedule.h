// Decides how each stage of the auction runs, and when the duality gap ends it.
//
// For any prices p, mean_i min_j (c_ij + p_j) - mean_j p_j is a lower bound on the optimal mean
// cost. Each bidder keeps a lower bound on its own minimum, which stays one as prices only rise.
#pragma once

#include "emd/problem.h"

namespace pcaug::emd {

constexpr int32_t kFirstEps = kMaxCost / 14;

// A phase stops with a few bidders still free: placing the last ones can take longer than all
// the rest. After the last phase, shortest paths place as many of them as the proof needs.
struct Schedule {
  int32_t eps;   // the least amount by which a bid must leave its bidder worse off
  int leftover;  // stop at this many free bidders, and pair those greedily
  bool bidding;  // run a phase with every bidder free; otherwise go on by shortest paths
  bool done;
  double gap;

  PCAUG_ANYWHERE void begin(const Problem& problem, const Frame& frame) {
    points_ = problem.points;
    // Stays within the tolerance when the gap is rounded to float.
    tolerance_ = lesser(problem.tolerance, 1e6) * (1 - 1e-6);
    floor_ = frame.floor;
    squared_ = problem.squared;
    eps = kFirstEps;
    leftover = allowed_leftover(kMaxCost / 16);
    bidding = true;
    done = false;
  }

  // Eps takes most of the tolerance, and the greedy pairs the rest.
  PCAUG_ANYWHERE double final_eps(double cost) const { return greater(0.6 * tolerance_ * cost, 1.0); }

  // Large clouds can afford more greedy pairs, each of which may waste about kMaxCost.
  PCAUG_ANYWHERE int allowed_leftover(double cost) const {
    const double affordable = 2 * tolerance_ * points_ * cost / kMaxCost;
    return int(lesser(greater(affordable, 8.0), points_ / 32.0));
  }

  // Takes the sums over a complete matching of its biased costs and of the lower bound's terms.
  PCAUG_ANYWHERE void judge(int64_t cost_sum, int64_t bound_sum) {
    const double cost = double(cost_sum) / points_ - kCostBias;
    const double bound = double(bound_sum) / points_ - kCostBias;

    // How far a cost on the grid can be from the true one: half a unit from rounding it, the
    // rest from float coordinates and arithmetic. With eps = 1 and no leftover, cost - bound
    // is at most 1, and 1 + 2 * slip is under the floor, so the auction always ends.
    const double slip = squared_ ? 0.6 : 1.4, relative_slip = 4e-6;
    const double above = (cost + slip) * (1 + relative_slip) - floor_;
    const double below = (bound - slip) * (1 - relative_slip);
    gap = above <= 0 ? 0 : below <= 0 ? INFINITY : greater(above / below - 1, 0.0);
    done = gap <= tolerance_;

    const double target = final_eps(bound);
    bidding = leftover == 0 || eps > 1.1 * target;
    if (!bidding) {
      leftover -= 1 + leftover / 8;
      return;
    }
    // Equal steps of about 4 down to the target.
    const float distance = float(greater(eps / target, 2.0));
    const float steps = greater(ceilf(0.5f * log2f(distance) - 0.3f), 1.0f);
    eps = greater(int32_t(eps / greater(powf(distance, 1 / steps), 2.0f)), 1);
    leftover = allowed_leftover(cost);
  }

  // Skips the next phase, unless it is the last.
  PCAUG_ANYWHERE void hurry(double bound) { eps = lesser(eps, greater(eps / 4, int32_t(final_eps(bound)))); }

 private:
  int points_;
  bool squared_;
  double tolerance_, floor_;
};

// The value that a bid is measured against. The cap matters only when there is one object.
PCAUG_ANYWHERE int32_t capped_rival(int32_t chosen, int32_t rival) {
  return lesser(rival, chosen + kMaxCost);
}

}  // namespace pcaug::emd
