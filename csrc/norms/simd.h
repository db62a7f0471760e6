#pragma once

#include <type_traits>

#include "common/simd.h"
#include "norms/norms.h"

namespace pcaug {
namespace {

// Visits each vector of channels for a few rows at a time, which stay in cache and sum precisely.
template <class Visit> void for_patches(int channels, int64_t begin, int64_t end, const Visit& visit) {
  constexpr int kAtOnce = 16;
  for (int64_t first = begin; first < end; first += kAtOnce) {
    const int64_t last = low(first + kAtOnce, end);
    int c = 0;
    for (; c + kLanes <= channels; c += kLanes) visit(c, std::integral_constant<int, kLanes>(), first, last);
    if (c < channels) visit(c, channels - c, first, last);
  }
}

inline void add_some(float* to, Floats value, int count) { store_some(to, load_some(to, count) + value, count); }

void sum_columns(const float* rows, const norms::Moments& job, int64_t part, int64_t begin, int64_t end) {
  const int channels = job.channels;
  float* sums = job.sums + 2 * part * channels;
  __builtin_memset(sums, 0, 2 * channels * sizeof(float));
  if (part == 0) __builtin_memcpy(job.mean, rows, channels * sizeof(float));
  for_patches(channels, begin, end, [=](int c, auto left, int64_t first, int64_t last) {
    const Floats pivot = load_some(rows + c, left);
    Floats sum{}, square{};
    for (int64_t row = first; row < last; ++row) {
      const Floats offset = load_some(rows + row * channels + c, left) - pivot;
      sum += offset;
      square += offset * offset;
    }
    add_some(sums + c, sum, left);
    add_some(sums + channels + c, square, left);
  });
}

struct Activation {
  const Floats mean, scale, bias;
  const float slope;

  Activation(const norms::Rows& job, int c, int left)
      : mean(load_some(job.mean + c, left)), scale(load_some(job.scale + c, left)),
        bias(load_some(job.bias + c, left)), slope(job.slope) {}

  Floats normalised(Floats offset) const { return offset * scale + bias; }
  Floats gated(Floats offset, Floats value) const { return normalised(offset) > 0 ? value : value * slope; }
};

void activate(const norms::Rows& shared, float* y, int64_t begin, int64_t end) {
  for_patches(shared.channels, begin, end, [=, job = shared](int c, auto left, int64_t first, int64_t last) {
    const Activation activation(job, c, left);
    for (int64_t at = first * job.channels + c; at < last * job.channels; at += job.channels) {
      const Floats offset = load_some(job.x + at, left) - activation.mean;
      store_some(y + at, activation.gated(offset, activation.normalised(offset)), left);
    }
  });
}

void sum_gradients(const norms::Rows& shared, const float* upstream, float* sums, int64_t begin, int64_t end) {
  __builtin_memset(sums, 0, 2 * shared.channels * sizeof(float));
  for_patches(shared.channels, begin, end, [=, job = shared](int c, auto left, int64_t first, int64_t last) {
    const Activation activation(job, c, left);
    Floats sum{}, weighted{};
    for (int64_t at = first * job.channels + c; at < last * job.channels; at += job.channels) {
      const Floats offset = load_some(job.x + at, left) - activation.mean;
      const Floats gradient = activation.gated(offset, load_some(upstream + at, left));
      sum += gradient;
      weighted += gradient * offset;
    }
    add_some(sums + c, sum, left);
    add_some(sums + job.channels + c, weighted, left);
  });
}

void norm_gradient(const norms::Rows& shared, const float* upstream, const float* bases, const float* tilts,
                   float* to_x, int64_t begin, int64_t end) {
  for_patches(shared.channels, begin, end, [=, job = shared](int c, auto left, int64_t first, int64_t last) {
    const Activation activation(job, c, left);
    const Floats base = load_some(bases + c, left), tilt = load_some(tilts + c, left);
    for (int64_t at = first * job.channels + c; at < last * job.channels; at += job.channels) {
      const Floats offset = load_some(job.x + at, left) - activation.mean;
      const Floats gradient = activation.gated(offset, load_some(upstream + at, left));
      store_some(to_x + at, activation.scale * gradient + base + tilt * offset, left);
    }
  });
}

constexpr norms::Routines kNorms{sum_columns, activate, sum_gradients, norm_gradient};

}  // namespace
}  // namespace pcaug
