// Limits the number of flows, which keeps memory linear in the number of points.
#pragma once

#include <utility>

#include "common/parallel.h"
#include "transport/flows.h"

namespace pcaug::transport {

// A forest whose nodes are the sources and then the targets, and whose edges are flows.
class FlowForest {
 public:
  FlowForest(int source_count, int target_count) : source_count_(source_count), links_(source_count + target_count) {}

  // If `flow` closes a cycle, moves mass around that cycle until one of its flows is empty.
  void insert(Flow& flow) {
    const int source = flow.source, target = source_count_ + flow.target;
    make_root(source);
    cycle_.assign(1, &flow);
    int node = target;
    for (; links_[node].flow; node = links_[node].parent) cycle_.push_back(links_[node].flow);
    if (node == source) {
      cancel_cycle();
      if (flow.mass == 0) return;
      for (node = target; links_[node].flow->mass > 0;) node = links_[node].parent;
      links_[node] = {};
    }
    links_[source] = {target, &flow};
  }

 private:
  struct Link {
    int parent = 0;
    Flow* flow = nullptr;  // null at a root
  };

  void make_root(int node) {
    for (Link reversed;;) {
      const Link link = std::exchange(links_[node], reversed);
      if (!link.flow) return;
      reversed = {node, link.flow};
      node = link.parent;
    }
  }

  // Alternate flows gain and lose the same mass, so each point's total is unchanged.
  // The costlier half loses, so the cost does not rise.
  void cancel_cycle() {
    int64_t costs[2] = {};
    Mass min_masses[2] = {UINT32_MAX, UINT32_MAX};
    for (size_t k = 0; k < cycle_.size(); ++k) {
      costs[k % 2] += cycle_[k]->cost;
      min_masses[k % 2] = std::min(min_masses[k % 2], cycle_[k]->mass);
    }
    const size_t costlier = costs[1] > costs[0];
    for (size_t k = 0; k < cycle_.size(); ++k) {
      if (k % 2 == costlier) cycle_[k]->mass -= min_masses[costlier];
      else cycle_[k]->mass += min_masses[costlier];
    }
  }

  const int source_count_;
  std::vector<Link> links_;
  std::vector<Flow*> cycle_;
};

// Leaves fewer than source_count + target_count flows, unless `workers` are stopped.
inline void cancel_cycles(std::vector<Flow>& flows, int source_count, int target_count, Workers& workers) {
  FlowForest forest(source_count, target_count);
  for (size_t k = 0; k < flows.size(); ++k) {
    if (k % 256 == 0 && workers.stopping()) return;
    forest.insert(flows[k]);
  }
  const auto is_empty = [](const Flow& flow) { return flow.mass == 0; };
  flows.erase(std::remove_if(flows.begin(), flows.end(), is_empty), flows.end());
}

}  // namespace pcaug::transport
