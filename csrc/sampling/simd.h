#pragma once

#include "common/planes.h"
#include "sampling/sampling.h"

namespace pcaug {
namespace {

void farthest(const sampling::Farthest& job, int64_t cloud, Interrupt interrupt) {
  const float* points = job.points + cloud * job.count * 3;
  int64_t* index = job.index + cloud * job.samples;
  const Planes planes(points, job.count);
  const int width = padded(job.count, kLanes);
  Scratch<int32_t> nearness(width);
  for (int j = 0; j < width; ++j) nearness[j] = j < job.count ? sampling::kUnseen : sampling::kChosen;
  index[0] = job.first(cloud);
  for (int sample = 1; sample < job.samples && (sample % 64 || !interrupt()); ++sample) {
    const int64_t last = index[sample - 1];
    const float point[] = {points[3 * last], points[3 * last + 1], points[3 * last + 2]};
    nearness[last] = sampling::kChosen;
    Ints best = Ints{} + INT32_MAX, where{};
    for (int j = 0; j < width; j += kLanes) {
      const Ints value = high(load<Ints>(nearness + j), -((Ints)planes.squares(j, point) & INT32_MAX));
      store(nearness + j, value);
      where = value < best ? Ints{} + j : where;
      best = low(best, value);
    }
    index[sample] = first_lowest(best, where);
  }
}

}  // namespace
}  // namespace pcaug
