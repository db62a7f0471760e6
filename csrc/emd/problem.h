// A batch of matching problems, and the frame that puts each pair on the integer grid.
#pragma once

#include <math.h>
#include <stdint.h>

#include "common/portable.h"
#include "emd/grid.h"

namespace pcaug::emd {

// One side of every pair. Each cloud serves `run` pairs in a row, and after the last comes the first.
struct Clouds {
  const void* data;  // [count, points, 3]
  uint32_t count = UINT32_MAX, run = 1;

  PCAUG_ANYWHERE int64_t of(int64_t pair) const {
#ifndef __CUDA_ARCH__
    if (run == 1 && pair < count) return pair;  // on a GPU this branch would cost registers
#endif
    return uint32_t(pair) / run % count;
  }
};

struct Problem {
  Clouds a, b;
  int64_t* index;  // [pairs, points]
  void* distance;  // [pairs, points]
  void* gap;       // [pairs]
  int64_t pairs;
  int points;
  bool is_double;  // the type behind all void pointers; float otherwise
  bool squared;
  double tolerance;

  PCAUG_ANYWHERE double coordinate(Clouds side, int64_t pair, int point, int axis) const {
    const int64_t at = (side.of(pair) * points + point) * 3 + axis;
    return is_double ? static_cast<const double*>(side.data)[at] : static_cast<const float*>(side.data)[at];
  }

  // A point that is not finite differs even from itself.
  PCAUG_ANYWHERE bool differs(int64_t pair, int i) const {
    bool any = false;
    for (int axis = 0; axis < 3; ++axis) any |= coordinate(a, pair, i, axis) - coordinate(b, pair, i, axis) != 0;
    return any;
  }

  PCAUG_ANYWHERE void write(void* to, int64_t at, double value) const {
    if (is_double) static_cast<double*>(to)[at] = value;
    else static_cast<float*>(to)[at] = float(value);
  }

  // The cost comes from the caller's own coordinates, not from the grid.
  PCAUG_ANYWHERE double get_cost(int64_t pair, int i, int j) const {
    double d[3];
    for (int axis = 0; axis < 3; ++axis)
      d[axis] = coordinate(a, pair, i, axis) - coordinate(b, pair, j, axis);
    // Squares of floats cannot leave the range of a double, so they can skip the slow hypot.
    const double length = is_double ? hypot(hypot(d[0], d[1]), d[2])
                                    : sqrt(d[0] * d[0] + d[1] * d[1] + d[2] * d[2]);
    return squared ? length * length : length;
  }

  PCAUG_ANYWHERE void write_match(int64_t pair, int i, int j, bool finite) const {
    const double cost = get_cost(pair, i, j);
    index[pair * points + i] = j;
    write(distance, pair * points + i, finite ? cost : NAN);
  }
};

// The range of one cloud along one axis. A non-finite coordinate makes `high` infinite.
struct Extent {
  double low, high;

  static PCAUG_ANYWHERE Extent empty() { return {INFINITY, -INFINITY}; }
  PCAUG_ANYWHERE void add(Extent other) {
    low = lesser(low, other.low);
    high = greater(high, other.high);
  }
  PCAUG_ANYWHERE void add(double x) { add(Extent{x, fabs(x) < INFINITY ? x : INFINITY}); }
};

// Centres and scales a pair so that no cost exceeds kMaxCost.
struct Frame {
  bool finite;
  double shrink;  // keeps differences of huge doubles finite
  double centre[3];
  double root_scale;  // applied twice, because its square can overflow
  double floor;  // at most a millionth of the largest cost, in grid units

  PCAUG_ANYWHERE void fit(const Extent* a, const Extent* b, bool squared) {
    double magnitude = 0;
    for (int axis = 0; axis < 3; ++axis) {
      magnitude = greater(magnitude, greater(a[axis].high, -a[axis].low));
      magnitude = greater(magnitude, greater(b[axis].high, -b[axis].low));
    }
    finite = magnitude < INFINITY;
    shrink = magnitude > 1e300 ? 0.25 : 1.0;
    double gaps[3];
    double reach = 0;  // the widest gap along one axis: some two points are this far apart
    for (int axis = 0; axis < 3; ++axis) {
      // No coordinate of either cloud is farther than the gap from this centre.
      centre[axis] = shrink * greater(a[axis].low, b[axis].low);
      gaps[axis] = greater(shrink * a[axis].high - shrink * b[axis].low,
                           shrink * b[axis].high - shrink * a[axis].low);
      reach = greater(reach, gaps[axis]);
    }
    if (reach == 0) reach = gaps[0] = 1;
    double stretch = 0;  // the largest cost is between 1 and `stretch` times that of `reach`
    for (double gap : gaps) stretch += (gap / reach) * (gap / reach);
    if (!squared) stretch = sqrt(stretch);
    root_scale = sqrt(squared ? sqrt(kMaxCost / stretch) : kMaxCost / stretch) / sqrt(reach);
    floor = 1e-6 * kMaxCost / stretch;
  }

  PCAUG_ANYWHERE float place(double x, int axis) const {
    return float((shrink * x - centre[axis]) * root_scale * root_scale);
  }
};

}  // namespace pcaug::emd
