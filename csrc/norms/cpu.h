// Batch norm and its activation on a CPU: the work for each channel, around the passes over the rows.
#pragma once

#include <cmath>
#include <vector>

#include "common/binding.h"

namespace pcaug::norms {

// Small inputs are not worth waking a thread for.
inline int threads_for(const Layer& layer, int threads) { return layer.rows * layer.channels < 1 << 15 ? 1 : threads; }

inline void normalise_cpu(const Forward& job, int threads) {
  const Layer& layer = job.layer;
  const int channels = layer.channels;
  const float* x = static_cast<const float*>(layer.x);
  threads = threads_for(layer, threads);
  std::vector<float> mean(channels), variance(channels), scale(channels);
  if (layer.own_statistics) {
    const Moments moments{layer.sums, mean.data(), variance.data(), layer.rows, layer.parts, channels};
    run_ranges(threads, layer.rows, layer.parts, [&](int64_t part, int64_t begin, int64_t end) {
      kernels().norms.sum_columns(x, moments, part, begin, end);
    });
    join_parts(moments);
  } else {
    mean.assign(job.mean, job.mean + channels);
    variance.assign(job.variance, job.variance + channels);
  }
  const Running& running = job.running;
  for (int c = 0; c < channels; ++c) {
    const float inverse = 1 / std::sqrt(variance[c] + job.eps), offset = job.offset ? job.offset[c] : 0;
    scale[c] = inverse * layer.weight[c];
    if (layer.used) layer.used[c] = mean[c], layer.used[channels + c] = inverse;
    else mean[c] -= offset;
    if (!running.mean) continue;
    running.mean[c] += running.momentum * (mean[c] + offset - running.mean[c]);
    running.variance[c] += running.momentum * (variance[c] * running.unbias - running.variance[c]);
  }
  if (running.mean) ++*running.batches;
  const Rows rows{x, mean.data(), scale.data(), layer.bias, channels, layer.slope};
  run_ranges(threads, layer.rows, threads, [&](int64_t, int64_t begin, int64_t end) {
    kernels().norms.activate(rows, static_cast<float*>(job.y), begin, end);
  });
}

inline void normalise_gradient_cpu(const Backward& job, int threads) {
  const Layer& layer = job.layer;
  const int channels = layer.channels;
  const float *upstream = static_cast<const float*>(job.upstream), *inverse = layer.used + channels;
  threads = threads_for(layer, threads);
  std::vector<float> scale(channels), base(channels), tilt(channels);
  for (int c = 0; c < channels; ++c) scale[c] = inverse[c] * layer.weight[c];
  const Rows rows{static_cast<const float*>(layer.x), layer.used, scale.data(), layer.bias, channels, layer.slope};
  run_ranges(threads, layer.rows, layer.parts, [&](int64_t part, int64_t begin, int64_t end) {
    kernels().norms.sum_gradients(rows, upstream, layer.sums + 2 * part * channels, begin, end);
  });
  for (int c = 0; c < channels; ++c) {
    const auto [to_bias, weighted] = add_parts(layer.sums, layer.parts, channels, c);
    const double to_weight = weighted * inverse[c], to_mean = -scale[c] * to_bias;
    const double to_variance = -0.5 * scale[c] * inverse[c] * to_weight;
    const double results[] = {to_weight, to_bias, to_mean, to_variance, 0};
    for (int n = 0; n < 5; ++n) job.to_channels[n * channels + c] = results[n];
    if (layer.own_statistics) base[c] = to_mean / layer.rows, tilt[c] = 2 * to_variance / layer.rows;
  }
  run_ranges(threads, layer.rows, threads, [&](int64_t, int64_t begin, int64_t end) {
    kernels().norms.gradient(rows, upstream, base.data(), tilt.data(), static_cast<float*>(job.to_x), begin, end);
  });
}

}  // namespace pcaug::norms
