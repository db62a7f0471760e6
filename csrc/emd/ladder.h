// Starting prices for a CPU auction, from auctions between ever coarser clouds: see multiscale.h.
#pragma once

#include "emd/auction.h"

namespace pcaug::emd {
namespace {

class Ladder {
 public:
  // Runs the first phase of `auction`, and tells the schedule how. Its clouds must be sorted.
  static void run_first_phase(Auction& auction, const Setting& setting, Schedule& schedule) {
    Ladder ladder(setting);
    ladder.levels_.begin(schedule, auction.size());
    ladder.solve_level(auction);
    schedule.eps = ladder.levels_.eps;
    schedule.leftover = ladder.levels_.get_leftover(auction.size());
  }

 private:
  static constexpr int kMaxCoarsestSize = 64;  // points

  explicit Ladder(const Setting& setting) : setting_(setting) {}

  void solve_level(Auction& auction) {
    const int n = auction.size();
    const Cloud a = coarsened(auction.bidders()), b = coarsened(auction.objects());
    const double spread =
        get_spread(auction.bidders(), a, setting_.squared) + get_spread(auction.objects(), b, setting_.squared);
    const double fitting_eps = LevelSchedule::get_fitting_eps(spread, setting_.squared);
    if (n <= kMaxCoarsestSize) return solve_coarsest_level(auction, fitting_eps);

    Auction coarse(a, b, true, setting_);
    solve_level(coarse);
    if (setting_.workers.stopped()) return;
    levels_.record_cost(coarse.settle().cost, coarse.size());
    auction.start_from(coarse);
    levels_.start_level(n, fitting_eps);
    auction.open_phase();
    for (bool is_first = true;; is_first = false) {
      if (auction.bid(levels_.eps, levels_.get_leftover(n), LevelSchedule::get_bid_budget(n, is_first))) return;
      levels_.increase_eps();
    }
  }

  void solve_coarsest_level(Auction& auction, double fitting_eps) {
    do {
      auction.open_phase();
      auction.bid(levels_.eps, 0);
      levels_.record_cost(auction.settle().cost, auction.size());
    } while (levels_.reduce_eps(fitting_eps));
  }

  const Setting& setting_;
  LevelSchedule levels_;
};

}  // namespace
}  // namespace pcaug::emd
