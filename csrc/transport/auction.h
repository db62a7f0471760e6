// The auction for divisible mass. A source offers all its unassigned mass, its excess, to the target
// of the lowest value (cost plus price). A target over its capacity returns the mass with the lowest
// bids, and once it is full its price is the lowest bid that it holds.
//
// A bid exceeds by eps the price at which the source's second choice is as good. Prices only rise
// during a phase, so every flow's value stays within eps of its source's lowest value.
#pragma once

#include <optional>

#include "common/kernels.h"
#include "emd/multiscale.h"
#include "emd/objects.h"
#include "transport/cycles.h"

namespace pcaug::transport {
namespace {

class Auction {
 public:
  // There must be at least as many sources as targets. Over kMaxSweptTargets must be in tree order.
  Auction(const WeightedCloud& sources, const WeightedCloud& targets, bool squared, Workers& workers)
      : sources_(sources), targets_(targets), n_(sources.size()), m_(targets.size()), squared_(squared),
        workers_(workers), scans_(squared ? kernels().squared : kernels().euclidean),
        objects_(targets.points, m_ > kMaxSweptTargets && !fits_cost_table()), market_(objects_.market(sources.points)),
        prices_(objects_.prices()), flows_(m_, n_ / m_ + 3), last_targets_(n_), farthest_sources_(m_),
        queue_(n_ + 1), queue_stride_(emd::get_queue_stride(n_)) {
    if (!fits_cost_table()) return;
    cost_table_.emplace(n_ * objects_.padded());
    scans_.tabulate(market_, n_, *cost_table_);
    market_.costs = *cost_table_;
  }

  const WeightedCloud& sources() const { return sources_; }
  const WeightedCloud& targets() const { return targets_; }
  const std::vector<Mass>& excesses() const { return excesses_; }
  const std::vector<Mass>& capacities() const { return capacities_; }
  int64_t unassigned_mass() const { return unassigned_mass_; }

  // Takes the prices of the auction between the coarsened sources, and the same or coarsened targets.
  void start_from(Auction& coarse) {
    coarse.update_farthest_sources();
    const auto get_cost = [&](int coarse_target, const emd::Position& point) {
      const emd::Position& source = coarse.sources_.points[coarse.farthest_sources_[coarse_target]];
      return int32_t(emd::cost_between(source, point, squared_));
    };
    std::vector<int32_t> values(coarse.m_);
    for (int j = 0; j < coarse.m_; ++j) values[j] = coarse.prices_[j] + get_cost(j, coarse.targets_.points[j]);

    const int family_size = coarse.m_ == m_ ? 1 : emd::kFamily;
    for (int j = 0; j < m_; ++j) {
      const auto get_offer = [&](int family) { return values[family] - get_cost(family, targets_.points[j]); };
      prices_[j] = family_size == 1 ? coarse.prices_[j] : emd::get_inherited_price(j, coarse.m_, get_offer);
      farthest_sources_[j] = emd::get_inherited_holder(j, coarse.farthest_sources_[j / family_size], n_);
    }
    for (int i = 0; i < n_; ++i) last_targets_[i] = coarse.last_targets_[i / emd::kFamily] * family_size;
  }

  // Removes all flows. Prices then start at most kMaxCost and, since the last target to fill keeps
  // its price until the phase ends, stay far below kPaddingPrice.
  void open_phase() {
    const int32_t min_price = *std::min_element(prices_, prices_ + m_);
    for (int j = 0; j < m_; ++j) prices_[j] = emd::normalize_price(prices_[j], min_price);
    is_searching_ = market_.table;
    if (is_searching_) fit_block_bounds();
    flows_.clear();
    excesses_ = sources_.masses;
    capacities_ = targets_.masses;
    unassigned_mass_ = std::accumulate(excesses_.begin(), excesses_.end(), int64_t(0));
    fill_queue(excesses_[0] / 2);
  }

  // Takes bids until at most `leftover` mass is unassigned; false if about `budget` bids were too few.
  bool bid(int32_t eps, int64_t leftover, int64_t budget = INT64_MAX) {
    for (int64_t round = 1; unassigned_mass_ > leftover; ++round) {
      if (budget <= 0) return false;
      if (round % kRoundsPerPoll == 0 && workers_.stopping()) break;
      if (flows_.get_storage_size() > kMaxStoredPerPoint * (n_ + m_)) compact_flows();
      while (min_excess_ > 1 && (queued_count_ < 2 || bids_since_fill_ > kMaxBidsPerFill * n_))
        fill_queue(min_excess_ / 4);
      budget -= run_round(eps);
    }
    return true;
  }

  // Totals over all mass. `slack` is that of each flow's value above its source's lowest value.
  struct Dual {
    int64_t bound, slack;
  };

  // Evaluates the lower bound of solver.h at the current prices.
  Dual evaluate_prices() const {
    Dual dual{};
    for (int first = 0; first < n_; first += emd::kTogether) {
      if (first % (kRoundsPerPoll * emd::kTogether) == 0 && workers_.stopping()) return {};
      const int count = std::min(emd::kTogether, n_ - first);
      emd::Choice choices[emd::kTogether];
      for (int k = 0; k < count; ++k) choices[k] = {first + k, last_targets_[first + k]};
      choose_targets(choices, count);
      for (int k = 0; k < count; ++k) {
        const int64_t min_value = get_value(choices[k]) - emd::kCostBias;
        dual.bound += min_value * sources_.masses[first + k];
        dual.slack -= min_value * (sources_.masses[first + k] - excesses_[first + k]);
      }
    }
    for (int j = 0; j < m_; ++j) dual.bound -= int64_t(prices_[j]) * targets_.masses[j];
    flows_.for_each([&](const Flow& flow) { dual.slack += int64_t(flow.cost + prices_[flow.target]) * flow.mass; });
    return dual;
  }

  int64_t get_assigned_cost() const {
    int64_t cost = 0;
    flows_.for_each([&](const Flow& flow) { cost += int64_t(flow.cost) * flow.mass; });
    return cost;
  }

  std::vector<Flow> get_flows() const {
    std::vector<Flow> flows;
    flows.reserve(n_ + 2 * m_);
    flows_.for_each([&](const Flow& flow) { flows.push_back(flow); });
    return flows;
  }

 private:
  static constexpr int kMaxTableSize = 384 * 384;  // costs; a table this small beats a search
  static constexpr int kMaxSweptTargets = 128;     // up to here, bounds on blocks save no time
  static constexpr int kRoundsPerPoll = 128;
  static constexpr int kMaxBidsPerFill = 8;  // per source; a large excess may have no target in reach
  static constexpr int kMaxStoredPerPoint = 16;

  bool fits_cost_table() const { return int64_t(n_) * round_up(m_, emd::kSweepStep) <= kMaxTableSize; }

  // Small excesses wait: a bid takes the same time for any mass, and evictions add to them meanwhile.
  void fill_queue(Mass min_excess) {
    min_excess_ = std::max<Mass>(min_excess, 1);
    queue_head_ = queued_count_ = bids_since_fill_ = 0;
    for (int k = 0, i = 0; k < n_; ++k, i += queue_stride_ - (i + queue_stride_ < n_ ? 0 : n_)) {
      queue_[queued_count_] = i;
      queued_count_ += excesses_[i] >= min_excess_;
    }
  }

  int get_queue_index(int position) const {
    const int index = queue_head_ + position;
    return index <= n_ ? index : index - (n_ + 1);
  }

  // Sources choose together at the same prices, and then bid in turn. Returns their number.
  int run_round(int32_t eps) {
    const int count = std::min(emd::kTogether, queued_count_);
    emd::Choice choices[emd::kTogether];
    for (int k = 0; k < count; ++k) {
      const int source = queue_[get_queue_index(k)];
      choices[k] = {source, last_targets_[source]};
    }
    queue_head_ = get_queue_index(count);
    queued_count_ -= count;
    bids_since_fill_ += count;
    const int scanned_count = choose_targets(choices, count);

    int blocks[emd::kTogether];
    for (int k = 0; k < count; ++k) __builtin_prefetch(&flows_.get_lowest(choices[k].object));
    for (int k = 0; k < count; ++k) {
      if (get_value(choices[k]) > choices[k].rival) choose_targets(&choices[k], 1);
      assign_excess(choices[k], eps);
      blocks[k] = objects_.block_of(choices[k].object);
    }
    if (is_searching_) {
      scans_.lift(market_, blocks, count);
      // A sweep takes as long as a search that scans about half of the blocks.
      const int saved_count = count * objects_.blocks() / 2 - scanned_count;
      search_credit_ = std::min(search_credit_ + saved_count, get_max_search_credit());
      is_searching_ = search_credit_ >= 0;
    }
    return count;
  }

  // Returns the number of blocks that a search scanned.
  int choose_targets(emd::Choice* choices, int count) const {
    if (is_searching_) return scans_.search(market_, choices, count);
    scans_.sweep(market_, choices, count);
    return 0;
  }

  int32_t get_value(const emd::Choice& choice) const { return choice.cost + prices_[choice.object]; }

  void assign_excess(const emd::Choice& choice, int32_t eps) {
    const int source = choice.bidder, target = choice.object;
    const int32_t bid = emd::capped_rival(get_value(choice), choice.rival) - choice.cost + eps;
    const Flow flow{source, target, std::exchange(excesses_[source], 0), choice.cost - emd::kCostBias, bid};
    last_targets_[source] = target;
    if (flow.mass == sources_.masses[source]) flows_.push(flow);
    else flows_.merge(flow);

    const Mass accepted = std::min(flow.mass, capacities_[target]);
    capacities_[target] -= accepted;
    unassigned_mass_ -= accepted;
    evict_mass(target, flow.mass - accepted);
    prices_[target] = capacities_[target] ? prices_[target] : flows_.get_lowest(target).bid;
  }

  void evict_mass(int target, Mass mass) {
    while (mass > 0) {
      Flow& lowest = flows_.get_lowest(target);
      const Mass evicted = std::min(mass, lowest.mass), excess = excesses_[lowest.source];
      // Written even if the source is not queued: that branch could not be predicted.
      queue_[get_queue_index(queued_count_)] = lowest.source;
      queued_count_ += (excess < min_excess_) & (excess + evicted >= min_excess_);
      excesses_[lowest.source] += evicted;
      mass -= evicted;
      lowest.mass -= evicted;
      if (lowest.mass == 0) flows_.pop_lowest(target);
    }
  }

  void compact_flows() {
    std::vector<Flow> flows = get_flows();
    cancel_cycles(flows, n_, m_, workers_);
    if (workers_.stopped()) return;
    flows_.clear();
    for (const Flow& flow : flows) flows_.push(flow);
  }

  // A target's farthest source gives the most reliable direction in which prices rise.
  void update_farthest_sources() {
    std::vector<int32_t> max_costs(m_, -1);
    flows_.for_each([&](const Flow& flow) {
      int& farthest = farthest_sources_[flow.target];
      farthest = flow.cost > max_costs[flow.target] ? flow.source : farthest;
      max_costs[flow.target] = std::max(max_costs[flow.target], flow.cost);
    });
  }

  void fit_block_bounds() {
    update_farthest_sources();
    objects_.fit_slopes(sources_.points, farthest_sources_, squared_);
    for (int block = 0; block < objects_.blocks(); ++block) scans_.lift(market_, &block, 1);
    search_credit_ = get_max_search_credit();
  }

  int get_max_search_credit() const { return 64 * objects_.blocks(); }

  const WeightedCloud &sources_, &targets_;
  const int n_, m_;
  const bool squared_;
  Workers& workers_;
  const emd::Scans scans_;
  emd::Objects objects_;
  emd::Market market_;
  int32_t* const prices_;
  std::optional<Scratch<int32_t>> cost_table_;
  FlowHeaps flows_;
  std::vector<Mass> excesses_, capacities_;  // unassigned mass per source, and per target
  int64_t unassigned_mass_ = 0;
  std::vector<int> last_targets_, farthest_sources_;

  std::vector<int> queue_;  // a ring of the sources with at least min_excess_
  const int queue_stride_;
  int queue_head_ = 0, queued_count_ = 0;
  int64_t bids_since_fill_ = 0;
  Mass min_excess_ = 1;

  bool is_searching_ = false;  // until a phase finds that sweeps would be faster
  int search_credit_ = 0;      // blocks' worth of time that recent searches saved
};

}  // namespace
}  // namespace pcaug::transport
