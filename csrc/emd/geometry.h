// Costs and coarsened clouds, for the CPU and CUDA solvers. A point is any type whose operator[]
// takes an axis, and a cloud is any type whose operator[] takes a point's index.
#pragma once

#include <math.h>

#include "common/portable.h"
#include "emd/grid.h"

namespace pcaug::emd {

constexpr int kFamily = 4;  // points that merge into one of the next coarser cloud

// Unrounded and unbiased. Coordinates are halved for the Euclidean cost: see twice_root_plus.
template <class Real = float, class Point>
PCAUG_ANYWHERE Real cost_between(const Point& p, const Point& q, bool squared) {
  Real square = 0;
  for (int axis = 0; axis < 3; ++axis) square += (Real(p[axis]) - q[axis]) * (Real(p[axis]) - q[axis]);
  return squared ? square : 2 * sqrt(square);
}

// The factor from Frame::place to the coordinates that cost_between takes.
PCAUG_ANYWHERE float get_coordinate_scale(bool squared) { return squared ? 1.0f : 0.5f; }

// The mean of one family of a sorted cloud. The last point fills up an incomplete family.
template <class Point> PCAUG_ANYWHERE Point get_family_centre(const Point* cloud, int point_count, int family) {
  Point centre{};
  for (int i = family * kFamily; i < (family + 1) * kFamily; ++i)
    for (int axis = 0; axis < 3; ++axis) centre[axis] += cloud[lesser(i, point_count - 1)][axis] / kFamily;
  return centre;
}

}  // namespace pcaug::emd
