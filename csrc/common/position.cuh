#pragma once

#include <stdint.h>

namespace pcaug {

struct Position {
  float x, y, z;

  static __device__ Position of(const float* rows, int64_t row, int channels = 3) {
    const float* from = rows + row * channels;
    return {from[0], channels > 1 ? from[1] : 0, channels > 2 ? from[2] : 0};
  }
  __device__ float square_to(Position other) const {
    const float dx = x - other.x, dy = y - other.y, dz = z - other.z;
    return dx * dx + dy * dy + dz * dz;
  }
};

}  // namespace pcaug
