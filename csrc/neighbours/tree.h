// Builds a k-d tree. Splits are at the median, which bounds the depth on any input, and stable, so
// each node's points are in index order.
#pragma once

#include "neighbours/lanes.h"
#include "neighbours/neighbours.h"

namespace pcaug {
namespace {

using neighbours::Tree;

constexpr int kLeafSize = kLanes > Tree::kMinLeafSize ? kLanes : Tree::kMinLeafSize;
static_assert(kLeafSize <= Tree::kMaxLeafSize);

// A node and the positions of its points, which are whole leaves.
struct Node {
  int id, begin, end;

  int size() const { return end - begin; }
  int get_middle() const { return begin + (size() / kLeafSize + 1) / 2 * kLeafSize; }
  Node get_child(int side) const { return {2 * id + side, side ? get_middle() : begin, side ? end : get_middle()}; }
};

Node find_node(const Tree& tree, int id) {
  return id == 1 ? Node{1, 0, padded(tree.count, kLeafSize)} : find_node(tree, id / 2).get_child(id % 2);
}

inline float* get_plane(const Tree& tree, int plane) { return tree.planes + plane * tree.stride; }
inline int32_t get_row_index(const Tree& tree, int position) {
  return load<int32_t>(get_plane(tree, Tree::kIndexPlane) + position);
}

// Padding and non-finite points become (inf, inf, inf), so that no comparison involves NaN.
// Padding has the highest indices, so it stays last and is never among the nearest.
void copy_rows(const Tree tree) {
  const int padded_count = padded(tree.count, kLeafSize);
  for (int row = 0; row < padded_count; ++row) {
    float xyz[3] = {};
    bool is_finite = row < tree.count;
    for (int axis = 0; axis < 3 && axis < tree.channels && row < tree.count; ++axis) {
      xyz[axis] = tree.rows[int64_t(row) * tree.channels + axis];
      is_finite &= __builtin_isfinite(xyz[axis]);
    }
    for (int axis = 0; axis < 3; ++axis) get_plane(tree, axis)[row] = is_finite ? xyz[axis] : kInfinity;
    store(get_plane(tree, Tree::kIndexPlane) + row, row);
  }
}

// Returns the bounds of the finite points of `node`.
neighbours::Box compute_box(const Tree& tree, Node node) {
  const Floats infinity = Floats{} + kInfinity;
  Floats lows[] = {infinity, infinity, infinity}, highs[] = {-infinity, -infinity, -infinity};
  for (int j = node.begin; j < node.end; j += kLanes)
    PCAUG_UNROLL for (int axis = 0; axis < 3; ++axis) {
      const Floats values = load<Floats>(get_plane(tree, axis) + j);
      lows[axis] = low(lows[axis], values);
      highs[axis] = high(highs[axis], values < infinity ? values : -infinity);
    }
  neighbours::Box box;
  PCAUG_UNROLL for (int axis = 0; axis < 3; ++axis) {
    box.low[axis] = -highest(-lows[axis])[0];
    box.high[axis] = highest(highs[axis])[0];
  }
  box.lowest_index = get_row_index(tree, node.begin);
  return box;
}

int get_longest_axis(const neighbours::Box& box) {
  const auto get_extent = [&](int axis) { return box.high[axis] - box.low[axis]; };
  const int axis = get_extent(1) > get_extent(0);
  return get_extent(2) > get_extent(axis) ? 2 : axis;
}

// Returns the value with `rank` others before it in sorted order, by quickselect. `values` and
// the buffers `lower` and `higher` have room for `count` values, rounded up to whole vectors.
float select_value(const float* values, int count, int rank, float* lower, float* higher) {
  constexpr int kMaxRankedCount = 32;
  for (uint32_t random = count; count > kMaxRankedCount;) {
    float samples[3];
    for (float& sample : samples) {
      random = random * 1664525 + 1013904223;
      sample = values[uint64_t(random) * count >> 32];
    }
    const float pivot = high(low(samples[0], samples[1]), low(high(samples[0], samples[1]), samples[2]));
    int lower_count = 0, higher_count = 0;
    for (int j = 0; j < count; j += kLanes) {
      const Floats vector = lane_numbers() < count - j ? load<Floats>(values + j) : Floats{} + pivot;
      lower_count += store_lanes(lower + lower_count, vector, get_lane_bits(vector < pivot));
      higher_count += store_lanes(higher + higher_count, vector, get_lane_bits(vector > pivot));
    }
    if (rank < lower_count) {
      values = lower, count = lower_count;
    } else if (rank >= count - higher_count) {
      rank -= count - higher_count;
      values = higher, count = higher_count;
    } else {
      return pivot;
    }
  }
  // The few that remain are ranked by counting.
  Floats selected = Floats{} - kInfinity;
  for (int j = 0; j < count; j += kLanes) {
    const Floats vector = load<Floats>(values + j);
    Ints lower_counts{};
    for (int other = 0; other < count; ++other) lower_counts -= values[other] < vector;
    selected = (lower_counts <= rank) & (lane_numbers() < count - j) ? high(selected, vector) : selected;
  }
  return highest(selected)[0];
}

// Moves the points that are lowest along `axis` to the first child of `node`.
void partition_points(const Tree tree, Node node, int axis) {
  const int count = node.size(), first_count = node.get_middle() - node.begin;
  const int64_t stride = tree.stride;
  float *const planes = tree.planes + node.begin, *const scratch = tree.scratch + node.begin;
  const float* const coordinates = planes + axis * stride;
  const float median = select_value(coordinates, count, first_count - 1, scratch, scratch + stride);
  int remaining_ties = first_count;
  for (int j = 0; j < count; j += kLanes)
    remaining_ties -= count_lanes(get_lane_bits(load<Floats>(coordinates + j) < median));

  // The first child's points move in place, and the second's through `scratch`.
  for (int j = 0, moved_count = 0; j < count; j += kLanes) {
    const Floats values = load<Floats>(coordinates + j);
    unsigned ties = get_lane_bits((values == median) & (remaining_ties > 0 ? -1 : 0));
    while (count_lanes(ties) > remaining_ties) ties ^= 1u << (31 - __builtin_clz(ties));
    remaining_ties -= count_lanes(ties);
    const unsigned is_first = get_lane_bits(values < median) | ties, is_second = is_first ^ ((1u << kLanes) - 1);
    PCAUG_UNROLL for (int plane = 0; plane < Tree::kPlaneCount; ++plane) {
      const Floats vector = load<Floats>(planes + plane * stride + j);
      store_lanes(planes + plane * stride + moved_count, vector, is_first);
      store_lanes(scratch + plane * stride + j - moved_count, vector, is_second);
    }
    moved_count += count_lanes(is_first);
  }
  for (int j = 0; j < count - first_count; j += kLanes)
    PCAUG_UNROLL for (int plane = 0; plane < Tree::kPlaneCount; ++plane)
      store(planes + plane * stride + first_count + j, load<Floats>(scratch + plane * stride + j));
}

void build_subtree(const Tree& tree, Node node, bool is_recursive, Interrupt interrupt) {
  constexpr int kPointsPerPoll = 1 << 16;
  if (node.size() > kPointsPerPoll && interrupt()) return;
  tree.boxes[node.id] = compute_box(tree, node);
  if (node.size() <= kLeafSize) return;
  partition_points(tree, node, get_longest_axis(tree.boxes[node.id]));
  for (int side = 0; is_recursive && side < 2; ++side) build_subtree(tree, node.get_child(side), true, interrupt);
}

void split_node(const Tree& tree, int node_id, bool is_recursive, Interrupt interrupt) {
  if (node_id == 1) copy_rows(tree);
  build_subtree(tree, find_node(tree, node_id), is_recursive, interrupt);
}

}  // namespace
}  // namespace pcaug
