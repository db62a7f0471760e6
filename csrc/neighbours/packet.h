// Searches a k-d tree for a packet of nearby queries, one in each vector lane.
#pragma once

#include "neighbours/tree.h"

namespace pcaug {
namespace {

// A (squared distance, index) pair for each lane, as the high and low words of a double. One
// minimum or maximum instruction then orders pairs by distance, and ties by index.
struct Keys {
  typedef double Doubles __attribute__((vector_size(4 * kLanes)));
  typedef uint64_t Words __attribute__((vector_size(4 * kLanes)));
  // The bias keeps a key from being subnormal, which a flush-to-zero mode would read as 0.
  static constexpr uint64_t kBias = uint64_t(1) << 52, kLowWord = UINT32_MAX;

  Doubles even, odd;  // lanes

  static Keys pack(Ints squares, int32_t index) {
    const uint64_t low_word = kBias + index;
    return {(Doubles)(((Words)squares << 32) + low_word), (Doubles)(((Words)squares & ~kLowWord) + low_word)};
  }
  Ints get_squares() const { return (Ints)(((Words)even - kBias) >> 32 | (((Words)odd - kBias) & ~kLowWord)); }
  Ints get_indices() const { return (Ints)(((Words)even & kLowWord) | (Words)odd << 32); }
};

inline Keys low(Keys a, Keys b) { return {low(a.even, b.even), low(a.odd, b.odd)}; }
inline Keys high(Keys a, Keys b) { return {high(a.even, b.even), high(a.odd, b.odd)}; }

// Keeps each query's k lowest keys in order. Squared distances are held as their bit patterns,
// which order as the non-negative floats do. In a ball query, any distance within the radius counts
// as 0, so the lowest keys are the first points inside, followed by the nearest outside.
template <bool IsBall> class PacketSearch {
 public:
  PacketSearch(const neighbours::TreeSearch& job) : job_(job), best_(job.k) {}

  // Answers the queries from position `first` of the query tree.
  void answer_packet(int first) {
    const int k = job_.k, query_count = low(kLanes, job_.queries.count - first);
    // Unused lanes repeat the last query.
    for (int axis = 0; axis < 3; ++axis) {
      xyz_[axis] = load<Floats>(get_plane(job_.queries, axis) + first);
      xyz_[axis] = lane_numbers() < query_count ? xyz_[axis] : Floats{} + xyz_[axis][query_count - 1];
      // Non-finite points are at +inf, and inf - inf would be NaN.
      xyz_[axis] = xyz_[axis] == kInfinity ? -xyz_[axis] : xyz_[axis];
    }
    for (int slot = 0; slot < k; ++slot) best_[slot] = Keys::pack((Ints)(Floats{} + kInfinity), INT32_MAX);
    update_worst();
    visit_node(find_node(job_.points, 1));

    int64_t* rows[kLanes];
    for (int lane = 0; lane < kLanes; ++lane)
      rows[lane] = job_.index + int64_t(get_row_index(job_.queries, first + low(lane, query_count - 1))) * k;
    for (int slot = 0; slot < k; ++slot) {
      Ints indices = best_[slot].get_indices();
      if (IsBall) indices = best_[slot].get_squares() == 0 ? indices : best_[0].get_indices();
      PCAUG_UNROLL for (int lane = 0; lane < kLanes; ++lane) rows[lane][slot] = indices[lane];
    }
  }

 private:
  static constexpr int kScanSize = 16;  // Scanning this many points is cheaper than testing their boxes.
  static_assert(kScanSize >= kLeafSize);

  Ints compute_squares(Floats x, Floats y, Floats z) const {
    const Floats squares = sum_squares(x, y, z);
    return IsBall ? (Ints)squares & (squares > job_.radius * job_.radius) : (Ints)squares;
  }

  // Rounding is monotone, so no point in `box` has a lower computed distance.
  Ints compute_squares(const neighbours::Box& box) const {
    const auto get_gap = [&](int axis) {
      // The first difference is NaN for an empty box and a query at -inf; `high` then takes the second.
      return high(high(xyz_[axis] - box.high[axis], box.low[axis] - xyz_[axis]), Floats{});
    };
    return compute_squares(get_gap(0), get_gap(1), get_gap(2));
  }

  // Returns the lanes in which (squares, index) is below the k-th key. A true comparison is -1.
  unsigned get_improved_lanes(Ints squares, int32_t index) const {
    return get_lane_bits(squares + (index < worst_indices_) < worst_squares_);
  }

  void update_worst() {
    worst_squares_ = best_[job_.k - 1].get_squares();
    worst_indices_ = best_[job_.k - 1].get_indices();
  }

  // A box is pruned by its lowest index as well as its distance, so duplicates are not all visited.
  void visit_node(Node node) {
    if (node.size() <= kScanSize) return job_.k == 1 ? scan_for_nearest(node) : scan_and_insert(node);
    const neighbours::Box* boxes = job_.points.boxes + 2 * node.id;
    const Ints squares[] = {compute_squares(boxes[0]), compute_squares(boxes[1])};
    const auto get_active_lanes = [&](int side) { return get_improved_lanes(squares[side], boxes[side].lowest_index); };
    // The child that has the lower key for most of the active queries goes first.
    const unsigned active = get_active_lanes(0) | get_active_lanes(1);
    const int32_t tie_break = boxes[1].lowest_index < boxes[0].lowest_index;
    const unsigned prefers_second = active & get_lane_bits(squares[1] - tie_break < squares[0]);
    const int first = 2 * count_lanes(prefers_second) > count_lanes(active);
    if (get_active_lanes(first)) visit_node(node.get_child(first));
    if (get_active_lanes(1 - first)) visit_node(node.get_child(1 - first));
  }

  // Calls consume(squares, index) for each point of `node`.
  template <class Consumer> void scan_points(Node node, const Consumer& consume) const {
    const Tree tree = job_.points;
    const float *xs = get_plane(tree, 0), *ys = get_plane(tree, 1), *zs = get_plane(tree, 2);
    const Floats x = xyz_[0], y = xyz_[1], z = xyz_[2];
    for (int j = node.begin; j < node.end; ++j)
      consume(compute_squares(xs[j] - x, ys[j] - y, zs[j] - z), get_row_index(tree, j));
  }

  void scan_for_nearest(Node node) {
    Keys nearest = best_[0];
    scan_points(node, [&](Ints squares, int32_t index) { nearest = low(nearest, Keys::pack(squares, index)); });
    best_[0] = nearest;
    update_worst();
  }

  void scan_and_insert(Node node) {
    Keys candidates[kScanSize];
    int candidate_count = 0;
    scan_points(node, [&](Ints squares, int32_t index) {
      candidates[candidate_count] = Keys::pack(squares, index);
      candidate_count += get_improved_lanes(squares, index) != 0;
    });
    // Sorted insertion without branches: a slot takes the median of its key, the previous and the new.
    const int k = job_.k;
    Keys* const best = best_;
    for (int c = 0; c < candidate_count; ++c) {
      const Keys key = candidates[c];
      Keys previous{};
      _Pragma("GCC unroll 4") for (int slot = 0; slot < k; ++slot) {
        const Keys current = best[slot];
        best[slot] = low(current, high(previous, key));
        previous = current;
      }
    }
    update_worst();
  }

  const neighbours::TreeSearch job_;
  Scratch<Keys> best_;
  Floats xyz_[3];
  Ints worst_squares_, worst_indices_;
};

template <bool IsBall> void search_tree(const neighbours::TreeSearch& job, int begin, int end) {
  PacketSearch<IsBall> search(job);
  for (int first = begin; first < end; first += kLanes) search.answer_packet(first);
}

}  // namespace
}  // namespace pcaug
