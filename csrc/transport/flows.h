// Weighted clouds, and the flows of mass between them.
#pragma once

#include <algorithm>
#include <vector>

#include "emd/cloud.h"

namespace pcaug::transport {

// In units of 1 / lcm(n, m), for clouds of n and m points. The total, lcm(n, m), is below 2^32.
using Mass = uint32_t;

struct WeightedCloud {
  emd::Cloud points;
  std::vector<Mass> masses;

  int size() const { return points.size(); }
};

struct Flow {
  int source, target;
  Mass mass;
  int32_t cost;  // per unit of mass, on the grid and without kCostBias
  int32_t bid;   // the highest price of the target at which the source keeps this flow
};

// For each target, a binary min-heap of its flows by bid. All heaps share one array.
class FlowHeaps {
 public:
  FlowHeaps(int target_count, int initial_capacity) : heaps_(target_count), initial_capacity_(initial_capacity) {}

  void clear() {
    storage_.resize(heaps_.size() * initial_capacity_);
    for (int j = 0; j < int(heaps_.size()); ++j) heaps_[j] = {j * initial_capacity_, 0, initial_capacity_};
  }

  int64_t get_storage_size() const { return storage_.size(); }
  Flow& get_lowest(int target) { return storage_[heaps_[target].start]; }

  template <class Visit> void for_each(const Visit& visit) const {
    for (const Heap& heap : heaps_)
      for (int k = 0; k < heap.size; ++k) visit(storage_[heap.start + k]);
  }

  void push(const Flow& flow) {
    Heap& heap = heaps_[flow.target];
    if (heap.size == heap.capacity) grow(heap);
    Flow* const flows = &storage_[heap.start];
    int k = heap.size++;
    for (; k > 0 && flows[(k - 1) / 2].bid > flow.bid; k = (k - 1) / 2) flows[k] = flows[(k - 1) / 2];
    flows[k] = flow;
  }

  // Adds `flow` to an earlier one from its source, or else pushes it. Only the heap's first entries
  // are searched: a source bids again after losing mass from a flow that was the lowest.
  void merge(Flow flow) {
    constexpr int kSearchedCount = 16;
    const Heap& heap = heaps_[flow.target];
    Flow* const flows = &storage_[heap.start];
    for (int k = 0; k < std::min(heap.size, kSearchedCount); ++k) {
      if (flows[k].source != flow.source) continue;
      flow.mass += flows[k].mass;
      flow.bid = std::max(flow.bid, flows[k].bid);
      return sift_down(heap, k, flow);
    }
    push(flow);
  }

  void pop_lowest(int target) {
    Heap& heap = heaps_[target];
    --heap.size;
    sift_down(heap, 0, storage_[heap.start + heap.size]);
  }

 private:
  struct Heap {
    int start, size, capacity;
  };

  void grow(Heap& heap) {
    const int start = storage_.size();
    heap.capacity *= 2;
    storage_.resize(start + heap.capacity);
    std::copy_n(&storage_[heap.start], heap.size, &storage_[start]);
    heap.start = start;
  }

  // Stores `flow` at index k or below it.
  void sift_down(const Heap heap, int k, const Flow flow) {
    Flow* const flows = &storage_[heap.start];
    for (int child = 2 * k + 1; child < heap.size; child = 2 * k + 1) {
      child += flows[std::min(child + 1, heap.size - 1)].bid < flows[child].bid;
      if (flows[child].bid > flow.bid) break;
      flows[k] = flows[child];
      k = child;
    }
    flows[k] = flow;
  }

  std::vector<Heap> heaps_;
  const int initial_capacity_;
  std::vector<Flow> storage_;
};

}  // namespace pcaug::transport
