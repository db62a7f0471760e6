// Feasible plans that are built without bids.
#pragma once

#include "transport/auction.h"

namespace pcaug::transport {
namespace {

// Returns the auction's flows, and further ones that move each excess to the nearest free capacity.
inline std::vector<Flow> complete_plan(const Auction& auction, bool squared, Workers& workers) {
  std::vector<Flow> flows = auction.get_flows();
  if (auction.unassigned_mass() == 0) return flows;

  std::vector<int> open_targets;
  WeightedCloud open;
  for (int j = 0; j < auction.targets().size(); ++j) {
    if (auction.capacities()[j] == 0) continue;
    open_targets.push_back(j);
    open.points.push_back(auction.targets().points[j]);
    open.masses.push_back(auction.capacities()[j]);
  }
  const emd::Objects objects(open.points, false);
  const emd::Market market = objects.market(auction.sources().points);
  const emd::Scans& scans = squared ? kernels().squared : kernels().euclidean;
  for (int i = 0; i < auction.sources().size(); ++i) {
    for (Mass excess = auction.excesses()[i]; excess > 0;) {
      if (flows.size() % 1024 == 0 && workers.stopping()) return flows;
      emd::Choice nearest{i};
      scans.sweep(market, &nearest, 1);
      Mass& capacity = open.masses[nearest.object];
      const Mass mass = std::min(excess, capacity);
      flows.push_back({i, open_targets[nearest.object], mass, nearest.cost - emd::kCostBias});
      excess -= mass;
      capacity -= mass;
      if (capacity == 0) objects.prices()[nearest.object] = emd::kPaddingPrice;
    }
  }
  return flows;
}

// Fills the targets from the sources in index order: the north-west corner rule. Sets no costs.
inline std::vector<Flow> build_sequential_plan(int source_count, int target_count) {
  const int64_t total_mass = std::lcm<int64_t>(source_count, target_count);
  const int64_t source_mass = total_mass / source_count, target_mass = total_mass / target_count;
  std::vector<Flow> flows;
  flows.reserve(source_count + target_count);
  int i = 0, j = 0;
  for (int64_t moved = 0; moved < total_mass;) {
    const int64_t source_end = (i + 1) * source_mass, target_end = (j + 1) * target_mass;
    const int64_t end = std::min(source_end, target_end);
    flows.push_back({i, j, Mass(end - moved)});
    moved = end;
    i += end == source_end;
    j += end == target_end;
  }
  return flows;
}

}  // namespace
}  // namespace pcaug::transport
