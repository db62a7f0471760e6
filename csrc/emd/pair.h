// Puts one pair on the CPU solver's grid, and detects the pairs that need less work.
#pragma once

#include "common/simd.h"
#include "emd/cloud.h"
#include "emd/multiscale.h"

namespace pcaug::emd {

// Takes `problem.points` points of a, and `b_count` of b.
inline Frame frame_of(const Problem& problem, int64_t pair, int b_count) {
  Extent a[3], b[3];
  for (int axis = 0; axis < 3; ++axis) a[axis] = b[axis] = Extent::empty();
  for (int i = 0; i < std::max(problem.points, b_count); ++i) {
    PCAUG_UNROLL for (int axis = 0; axis < 3; ++axis) {
      if (i < problem.points) a[axis].add(problem.coordinate(problem.a, pair, i, axis));
      if (i < b_count) b[axis].add(problem.coordinate(problem.b, pair, i, axis));
    }
  }
  Frame frame;
  frame.fit(a, b, problem.squared);
  return frame;
}

inline Cloud placed(const Problem& problem, Clouds side, int64_t pair, const Frame& frame) {
  const float unit = get_coordinate_scale(problem.squared);
  Cloud cloud(problem.points);
  for (int i = 0; i < problem.points; ++i)
    PCAUG_UNROLL for (int axis = 0; axis < 3; ++axis)
      cloud[i][axis] = unit * frame.place(problem.coordinate(side, pair, i, axis), axis);
  return cloud;
}

// No plan is cheaper than moving one centre of mass to the other, by the squared distance `shift_square`.
// Ends the schedule if that proves a plan with the mean squared distance `mean_square` good enough.
inline void judge_mean_square(double mean_square, double shift_square, int64_t n, bool squared, Schedule& schedule) {
  // The mean distance is at most the root of the mean square.
  const auto total = [&](double square) { return n * (kCostBias + (squared ? square : 2 * sqrt(square))); };
  Schedule trial = schedule;
  trial.judge(ceil(total(mean_square)), floor(total(shift_square)));
  if (trial.done) schedule = trial;
}

// Between clouds that are far apart for their size, the points' own order is good enough.
inline void judge_own_order(const Cloud& a, const Cloud& b, bool squared, Schedule& schedule) {
  const int64_t n = a.size();
  double squares = 0, shift[3] = {}, shift_square = 0;
  for (int i = 0; i < n; ++i) {
    squares += cost_between(a[i], b[i], true);
    PCAUG_UNROLL for (int axis = 0; axis < 3; ++axis) shift[axis] += double(a[i][axis]) - b[i][axis];
  }
  for (double sum : shift) shift_square += (sum / n) * (sum / n);
  judge_mean_square(squares / n, shift_square, n, squared, schedule);
}

inline bool is_near_copy(const Cloud& a, const Cloud& b, bool squared, const Frame& frame) {
  const auto any_in_b = [&](auto predicate) { return std::any_of(b.begin(), b.end(), predicate); };
  return is_near_copy(a.data(), a.size(), b.data(), b.size(), squared, frame, any_in_b);
}

}  // namespace pcaug::emd
