#pragma once

#include "common/simd.h"

namespace pcaug {
namespace {

// A cloud with each axis in its own array, padded to whole vectors.
class Planes {
 public:
  Planes(const float* xyz, int count) : width_(padded(count, kLanes)), axes_(3 * int64_t(width_)) {
    for (int64_t j = 0; j < count; ++j)
      for (int axis = 0; axis < 3; ++axis) axes_[axis * width_ + j] = xyz[3 * j + axis];
  }

  // Squared distances to `point` from the vector of points that starts at j.
  Floats squares(int j, const float* point) const {
    const Floats dx = load<Floats>(axes_ + j) - point[0];
    const Floats dy = load<Floats>(axes_ + width_ + j) - point[1];
    const Floats dz = load<Floats>(axes_ + 2 * width_ + j) - point[2];
    return dx * dx + dy * dy + dz * dz;
  }

 private:
  const int64_t width_;
  Scratch<float> axes_;
};

}  // namespace
}  // namespace pcaug
