// Runs auctions until the duality gap proves a plan to be within the tolerance.
//
// The bound. A plan x moves the masses a_i of the sources to the masses b_j of the targets. For any
// prices p, let u_i = min_j (c_ij + p_j). Then c_ij >= u_i - p_j, so every plan has
//     sum_ij x_ij c_ij >= sum_i a_i u_i - sum_j b_j p_j.
// Auction::evaluate_prices computes the right side from the prices alone, and `certify_plan` the left
// side from a complete plan, both exactly in integers. emd::Schedule::judge compares the two, and
// allows for the grid's error in each cost, which a mean with any weights shares. A plan is returned
// only if it passes, so no heuristic here can break the bound, and the prices may be of any phase.
//
// Termination. In a phase, each bid replaces mass at a target's price by mass at a higher bid, and
// bids are bounded. Phases reduce eps until it is 1. It rises again only together with a reduction of
// `leftover_`, which reaches 0. With no leftover and eps = 1, the mean gap is at most 1, or 1.5 after
// the rounding in `certify_plan`, and `judge` accepts that.
#pragma once

#include "transport/plans.h"

namespace pcaug::transport {
namespace {

class Solver {
 public:
  static constexpr int kMaxUnsorted = 128;

  // `problem.points` is the number of sources.
  Solver(const emd::Problem& problem, const emd::Frame& frame, int64_t total_mass, Workers& workers)
      : squared_(problem.squared), tolerance_(problem.tolerance), source_count_(problem.points),
        total_mass_(total_mass), workers_(workers) {
    schedule_.begin(problem, frame);
    // Most flows outbid their target's price, so a given eps leaves about half a matching's gap.
    emd::Problem relaxed = problem;
    relaxed.tolerance *= 2.2;
    level_schedule_.begin(relaxed, frame);
    levels_.begin(level_schedule_, source_count_);
  }

  // Both clouds must be in tree order if there are over kMaxUnsorted sources.
  // The result is invalid if `workers` are stopped.
  std::vector<Flow> solve(const WeightedCloud& sources, const WeightedCloud& targets) {
    Auction auction(sources, targets, squared_, workers_);
    solve_level(auction, source_count_ <= kMaxUnsorted);
    // A phase without a budget must leave at least the previous leftover, which these prices can reach.
    leftover_ = get_leftover(kLeftoverFactor);
    int32_t& eps = levels_.eps;
    while (!workers_.stopped()) {
      const auto [bound, slack] = auction.evaluate_prices();
      bound_ = std::max(bound_, bound);
      if (slack <= get_allowed_gap() && certify_plan(auction)) break;

      // The assigned mass may take half of the allowed gap, and the leftover the rest.
      if (auction.unassigned_mass() == 0 || (slack > 0.5 * get_allowed_gap() && eps > 1)) {
        const double ratio = slack / (0.3 * get_allowed_gap());
        eps = std::max<int32_t>(eps / (ratio > 6 ? 4 : std::max(ratio, 1.5)), 1);
        auction.open_phase();
        auction.bid(eps, leftover_);
        continue;
      }
      if (assign_leftover(auction)) break;
      // The prices ignore mass that matters, such as a small imbalance between distant clusters.
      leftover_ *= std::min(0.25, get_allowed_gap() / std::max<int64_t>(cost_ - bound_, 1));
      eps = std::max(eps / 4, 1);
      run_phase_with_budget(auction, leftover_);
    }
    return std::move(plan_);
  }

 private:
  static constexpr int kMaxCoarsestSize = 64;  // sources
  static constexpr double kLeftoverFactor = 0.025, kMaxLeftoverFraction = 1.0 / 32;

  // Runs the first phase of `auction`, from the prices of ever coarser auctions: see emd/multiscale.h.
  void solve_level(Auction& auction, bool is_coarsest) {
    const WeightedCloud &sources = auction.sources(), &targets = auction.targets();
    if (is_coarsest) return solve_coarsest_level(auction);

    const WeightedCloud coarse_sources = coarsen_cloud(sources);
    const bool keeps_targets = coarse_sources.size() >= targets.size();
    const WeightedCloud coarse_targets = keeps_targets ? targets : coarsen_cloud(targets);
    Auction coarse(coarse_sources, coarse_targets, squared_, workers_);
    solve_level(coarse, coarse_sources.size() <= kMaxCoarsestSize);
    if (workers_.stopped()) return;
    record_cost(coarse);
    auction.start_from(coarse);

    const double source_spread = emd::get_spread(sources.points, coarse_sources.points, squared_);
    const double target_spread =
        keeps_targets ? source_spread : emd::get_spread(targets.points, coarse_targets.points, squared_);
    const double fitting_eps = emd::LevelSchedule::get_fitting_eps(source_spread + target_spread, squared_);
    levels_.start_level(sources.size(), 2 * fitting_eps);
    // While eps is large, it takes few bids to price a small imbalance between distant parts.
    run_phase_with_budget(auction, get_leftover(kLeftoverFactor / 4));
  }

  void solve_coarsest_level(Auction& auction) {
    const int64_t leftover = get_leftover(kLeftoverFactor);
    do {
      auction.open_phase();
      auction.bid(levels_.eps, leftover);
      record_cost(auction);
    } while (levels_.reduce_eps(0));
  }

  static WeightedCloud coarsen_cloud(const WeightedCloud& cloud) {
    WeightedCloud coarse{emd::coarsened(cloud.points), {}};
    coarse.masses.resize(coarse.size());
    for (int i = 0; i < cloud.size(); ++i) coarse.masses[i / emd::kFamily] += cloud.masses[i];
    return coarse;
  }

  void record_cost(const Auction& auction) {
    mean_cost_ = auction.get_assigned_cost() / total_mass_;
    levels_.record_cost(mean_cost_ + emd::kCostBias, 1);
  }

  // The mass that a greedy completion can afford, or more: prices that ignore a fraction f of the mass
  // lower the bound by about f^2, so the fraction is at least `factor` times the root of the tolerance.
  int64_t get_leftover(double factor) const {
    const double fraction = std::max(4 * tolerance_ * mean_cost_ / emd::kMaxCost, factor * std::sqrt(tolerance_));
    return total_mass_ * std::min(fraction, kMaxLeftoverFraction);
  }

  // Increases eps while the bids exceed their budget, which shows that prices are far from right.
  void run_phase_with_budget(Auction& auction, int64_t leftover) {
    auction.open_phase();
    for (bool is_first = true;; is_first = false) {
      // Split masses take about three times as many bids as whole ones.
      const int budget = 3 * emd::LevelSchedule::get_bid_budget(auction.sources().size(), is_first);
      if (auction.bid(levels_.eps, leftover, budget)) return;
      levels_.increase_eps();
    }
  }

  // The last mass to be assigned takes the most bids, because it must cross the whole cloud. A larger
  // eps moves it in far fewer and, as the mass is small, adds little cost. That spoils the prices,
  // but `bound_` is kept. Returns whether a plan was certified.
  bool assign_leftover(Auction& auction) {
    levels_.increase_eps();
    do {
      const int64_t leftover = auction.unassigned_mass() / 2;
      while (!auction.bid(levels_.eps, leftover, 4 * source_count_))
        levels_.eps = std::min(2 * levels_.eps, emd::kFirstEps);
      if (workers_.stopped()) return false;
      if (certify_plan(auction)) return true;
    } while (auction.unassigned_mass() > 0 && auction.get_assigned_cost() < bound_ + get_allowed_gap());
    return false;
  }

  // Completes the auction's flows into `plan_`, and returns whether `bound_` proves it good enough.
  bool certify_plan(const Auction& auction) {
    plan_ = complete_plan(auction, squared_, workers_);
    cost_ = 0;
    for (const Flow& flow : plan_) cost_ += int64_t(flow.cost) * flow.mass;
    // `judge` takes biased sums over the sources. The cost is rounded up, and the bound down.
    const int64_t source_mass = total_mass_ / source_count_, bias = int64_t(source_count_) * emd::kCostBias;
    schedule_.judge(bias + divide_up(cost_, source_mass), bias + bound_ / source_mass);
    return schedule_.done;
  }

  // About the most by which `judge` lets the total cost exceed `bound_`.
  double get_allowed_gap() const { return tolerance_ * bound_ + total_mass_; }

  const bool squared_;
  const double tolerance_;
  const int source_count_;
  const int64_t total_mass_;
  Workers& workers_;
  emd::Schedule schedule_{}, level_schedule_{};
  emd::LevelSchedule levels_;
  int64_t mean_cost_ = 0;  // of the coarser level's flows
  int64_t leftover_ = 0;   // the unassigned mass at which a phase ends
  int64_t bound_ = 0;      // the highest lower bound so far on the total cost
  int64_t cost_ = 0;       // the total of plan_
  std::vector<Flow> plan_;
};

}  // namespace
}  // namespace pcaug::transport
