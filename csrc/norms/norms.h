// The statistics of columns, and batch norm with its activation.
#pragma once

#include <stdint.h>

#include "common/portable.h"

namespace pcaug::norms {

// Statistics are gathered in parts, as sums about a pivot: the very first value, which keeps them
// small. The pivot waits in `mean` until the parts are joined.
struct Moments {
  float* sums;  // [parts, 2, channels]: of value - pivot, and of its square
  float *mean, *variance;
  int64_t count;
  int parts, channels;
};

template <class T> PCAUG_ANYWHERE T variance_of(T mean_offset, T mean_square) {
  return greater(mean_square - mean_offset * mean_offset, T(0));
}

struct Totals {
  double first, second;
};

// Channel c's two sums, over `[parts, 2, channels]`.
inline Totals add_parts(const float* sums, int parts, int channels, int c) {
  Totals totals{};
  for (int64_t part = 0; part < parts; ++part) {
    totals.first += sums[2 * part * channels + c];
    totals.second += sums[(2 * part + 1) * channels + c];
  }
  return totals;
}

inline void join_parts(const Moments& job) {
  for (int c = 0; c < job.channels; ++c) {
    const auto [sum, squares] = add_parts(job.sums, job.parts, job.channels, c);
    job.mean[c] += sum / job.count;
    job.variance[c] = variance_of(sum / job.count, squares / job.count);
  }
}

// Each block has 32 channels of one part of the rows, and reads the sums of all parts.
inline int parts_for(int64_t rows, int channels) {
  return lesser<int64_t>(divide_up(rows, 256), lesser(256, divide_up(1024 * 32, channels)));
}

// y = leaky_relu((x - mean) / sqrt(variance + eps) * weight + bias, slope).
struct Layer {
  const void* x;  // [rows, channels], in the same type as y and both their gradients
  const float *weight, *bias;
  float* used;  // [2, channels]: the mean, and 1 / sqrt(variance + eps); null for a frozen norm
  float* sums;  // [parts, 2, channels], a workspace
  int64_t rows;
  int channels, parts;
  float slope;
  bool bfloat16;
  bool own_statistics;  // whether mean and variance are those of x itself
};

struct Running {
  float *mean, *variance;  // null if nothing is recorded
  int64_t* batches;
  float momentum, unbias;
};

struct Forward {
  Layer layer;
  const float *mean, *variance;
  // A bias on x, or null. Batch statistics cancel it, so it only moves the running mean.
  const float* offset;
  float eps;
  Running running;
  void* y;
};

struct Backward {
  Layer layer;
  const void* upstream;
  void* to_x;
  float* to_channels;  // [5, channels]: to weight, bias, mean, variance and offset
};

// On a CPU, once the statistics are known: y = leaky_relu((x - mean) * scale + bias, slope).
struct Rows {
  const float *x, *mean, *scale, *bias;
  int channels;
  float slope;
};

// Each routine does the rows from `begin` to `end`. With g the gradient before the activation,
// `sum_gradients` writes the sums of g and of g (x - mean), and `gradient` writes
// scale g + base + tilt (x - mean).
struct Routines {
  void (*sum_columns)(const float* rows, const Moments&, int64_t part, int64_t begin, int64_t end);
  void (*activate)(const Rows&, float* y, int64_t begin, int64_t end);
  void (*sum_gradients)(const Rows&, const float* upstream, float* sums, int64_t begin, int64_t end);
  void (*gradient)(const Rows&, const float* upstream, const float* base, const float* tilt, float* to_x,
                   int64_t begin, int64_t end);
};

void normalise_cuda(const Forward& job, int device, uintptr_t stream);
void normalise_gradient_cuda(const Backward& job, int device, uintptr_t stream);

}  // namespace pcaug::norms
