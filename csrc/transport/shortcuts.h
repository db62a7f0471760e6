// Detects the pairs of clouds that need no auction, or a smaller one.
#pragma once

#include <optional>

#include "emd/pair.h"

namespace pcaug::transport {

struct Moments {
  double mean[3] = {}, deviation = 0;  // `deviation` is the root mean square distance from `mean`
};

inline Moments compute_moments(const emd::Cloud& cloud) {
  Moments moments;
  for (const emd::Position& point : cloud)
    PCAUG_UNROLL for (int axis = 0; axis < 3; ++axis) moments.mean[axis] += point[axis];
  for (double& mean : moments.mean) mean /= cloud.size();
  double squares[3] = {};
  for (const emd::Position& point : cloud)
    PCAUG_UNROLL for (int axis = 0; axis < 3; ++axis) squares[axis] += std::pow(point[axis] - moments.mean[axis], 2);
  moments.deviation = std::sqrt((squares[0] + squares[1] + squares[2]) / cloud.size());
  return moments;
}

// Whether the clouds are so far apart for their size that every plan meets the bound. By Minkowski's
// inequality, a plan's mean squared distance is at most that of the means plus (sum of deviations)^2.
inline bool accepts_any_plan(const emd::Cloud& a, const emd::Cloud& b, const emd::Problem& problem,
                             const emd::Frame& frame) {
  const Moments of_a = compute_moments(a), of_b = compute_moments(b);
  double shift_square = 0;
  for (int axis = 0; axis < 3; ++axis) shift_square += std::pow(of_a.mean[axis] - of_b.mean[axis], 2);
  const double max_mean_square = shift_square + std::pow(of_a.deviation + of_b.deviation, 2);
  emd::Schedule schedule;
  schedule.begin(problem, frame);
  emd::judge_mean_square(max_mean_square, shift_square, problem.points, problem.squared, schedule);
  return schedule.done;
}

inline std::vector<int> list_indices(int count) {
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

inline std::vector<int> get_lexicographic_order(const emd::Cloud& cloud) {
  std::vector<int> order = list_indices(cloud.size());
  std::stable_sort(order.begin(), order.end(), [&](int i, int j) { return cloud[i] < cloud[j]; });
  return order;
}

// Indices into a cloud: the copy of each point of its subset, and all other points.
struct Subset {
  std::vector<int> copies, others;
};

// Returns nothing unless each point of `subset` has its own copy in `cloud`.
inline std::optional<Subset> find_subset(const emd::Cloud& cloud, const emd::Cloud& subset) {
  // Nearly all pairs end here, without sorting.
  for (const emd::Position& point : {subset.front(), subset[subset.size() / 2], subset.back()})
    if (std::find(cloud.begin(), cloud.end(), point) == cloud.end()) return std::nullopt;

  const std::vector<int> subset_order = get_lexicographic_order(subset);
  Subset result{std::vector<int>(subset.size()), {}};
  auto next = subset_order.begin();
  for (int i : get_lexicographic_order(cloud)) {
    if (next != subset_order.end() && cloud[i] == subset[*next]) result.copies[*next++] = i;
    else result.others.push_back(i);
  }
  if (next != subset_order.end()) return std::nullopt;
  return result;
}

}  // namespace pcaug::transport
