// Farthest-point sampling. Ties go to the lowest index, and no point is chosen twice.
#pragma once

#include <stdint.h>

#include "common/interrupt.h"
#include "common/portable.h"

namespace pcaug::sampling {

struct Farthest {
  const float* points;   // [clouds, count, 3]
  const int64_t* start;  // [clouds], taken modulo count; null for point 0
  int64_t* index;        // [clouds, samples]
  int count, samples;

  PCAUG_KERNEL_CODE int first(int64_t cloud) const { return start ? (start[cloud] % count + count) % count : 0; }
};

// Squared distances are compared by their bits, negated so that the farthest is the lowest.
constexpr int32_t kUnseen = INT32_MIN, kChosen = 1;

using Routine = void(const Farthest&, int64_t cloud, Interrupt);

// `workspace` holds one integer per point.
void farthest_cuda(const Farthest& job, int64_t clouds, int32_t* workspace, int device, uintptr_t stream);

}  // namespace pcaug::sampling
