// Batch norm and its activation on a GPU. Each way, one launch sums the parts and a second
// applies the result; a single part needs only the second.
#pragma once

#include "norms/slab.cuh"

namespace pcaug::norms {

constexpr int kThreads = 256;

template <class T, int N> struct Columns : Slab<N> {
  using Value = Pack<N>;
  using Slab<N>::begin, Slab<N>::end, Slab<N>::step, Slab<N>::read;
  const Layer& layer;

  explicit __device__ Columns(const Layer& layer) : Slab<N>(layer.rows, layer.channels, layer.parts), layer(layer) {}

  __device__ Value x(int64_t row) const { return read(static_cast<const T*>(layer.x), row); }

  // Visits this thread's rows with what `fetch` reads for them, several reads ahead.
  template <class Fetch, class Visit> __device__ void walk(const Fetch& fetch, const Visit& visit) const {
    constexpr int kAhead = 4;
    for (int64_t first = begin; first < end; first += kAhead * step) {
      decltype(fetch(0)) fetched[kAhead];
#pragma unroll
      for (int n = 0; n < kAhead; ++n) fetched[n] = fetch(lesser(first + n * step, end - 1));
#pragma unroll
      for (int n = 0; n < kAhead; ++n)
        if (first + n * step < end) visit(first + n * step, fetched[n]);
    }
  }

  __device__ Sums<N> sum_about(Value pivot) const {
    Sums<N> sums{};
    walk([&](int64_t row) { return x(row); }, [&](int64_t, Value value) {
      sums.first += value - pivot;
      sums.second += (value - pivot) * (value - pivot);
    });
    return sums;
  }
};

template <int N> struct Activation {
  Pack<N> mean, scale, bias;
  float slope;

  // Spelled out, so that both passes round alike.
  __device__ float normalised(Pack<N> x, int n) const { return fmaf(x[n] - mean[n], scale[n], bias[n]); }
  __device__ Pack<N> gated(Pack<N> x, Pack<N> value) const {
    return Pack<N>::of([&](int n) { return normalised(x, n) > 0 ? value[n] : value[n] * slope; });
  }
  __device__ Pack<N> of(Pack<N> x) const { return gated(x, Pack<N>::of([&](int n) { return normalised(x, n); })); }
};

template <class T, int N> __global__ void __launch_bounds__(kThreads) sum_parts(Layer layer) {
  const Columns<T, N> columns(layer);
  columns.write_part(layer.sums, columns.sum_about(columns.x(0)));
}

template <int N> __device__ void record(const Running& running, const Slab<N>& slab, Statistics<N> batch) {
  const Pack<N> mean = slab.read(running.mean), variance = slab.read(running.variance);
  slab.write(running.mean, 0, mean + running.momentum * (batch.mean - mean));
  slab.write(running.variance, 0, variance + running.momentum * (batch.variance * running.unbias - variance));
  if (slab.c == 0) ++*running.batches;
}

template <class T, int N> __global__ void __launch_bounds__(kThreads) normalise_kernel(Forward job) {
  const Layer& layer = job.layer;
  const Columns<T, N> columns(layer);
  Statistics<N> statistics;
  if (layer.own_statistics) {
    const Pack<N> pivot = columns.x(0);
    const Sums<N> mine = layer.parts == 1 ? columns.sum_about(pivot) : columns.read_parts(layer.sums, layer.parts);
    statistics = Statistics<N>::about(pivot, columns.total(mine), layer.rows);
  } else {
    statistics = {columns.read(job.mean), columns.read(job.variance)};
  }
  const Pack<N> inverse = Pack<N>::of([&](int n) { return rsqrtf(statistics.variance[n] + job.eps); });
  const Pack<N> offset = job.offset ? columns.read(job.offset) : 0.0f;
  if (!layer.used) {
    statistics.mean = statistics.mean - offset;
  } else if (columns.part == 0 && columns.leads()) {
    columns.write(layer.used, 0, statistics.mean);
    columns.write(layer.used, 1, inverse);
    if (job.running.mean) record<N>(job.running, columns, {statistics.mean + offset, statistics.variance});
  }
  const Activation<N> activation{statistics.mean, inverse * columns.read(layer.weight), columns.read(layer.bias), layer.slope};
  columns.walk([&](int64_t row) { return columns.x(row); },
               [&](int64_t row, Pack<N> x) { columns.write(static_cast<T*>(job.y), row, activation.of(x)); });
}

template <class T, int N> struct Gradients {
  const Backward& job;
  const Columns<T, N> columns;
  const Pack<N> inverse;
  const Activation<N> activation;

  explicit __device__ Gradients(const Backward& job)
      : job(job), columns(job.layer), inverse(columns.read(job.layer.used, 1)),
        activation{columns.read(job.layer.used), inverse * columns.read(job.layer.weight),
                   columns.read(job.layer.bias), job.layer.slope} {}

  // Visits each row with x - mean, and the gradient before the activation.
  template <class Visit> __device__ void walk(const Visit& visit) const {
    struct Row { Pack<N> x, upstream; };
    columns.walk([&](int64_t row) { return Row{columns.x(row), columns.read(static_cast<const T*>(job.upstream), row)}; },
                 [&](int64_t row, Row read) { visit(row, read.x - activation.mean, activation.gated(read.x, read.upstream)); });
  }

  __device__ Sums<N> sum() const {
    Sums<N> sums{};
    walk([&](int64_t, Pack<N> offset, Pack<N> gradient) { sums.first += gradient, sums.second += gradient * offset; });
    return sums;
  }
};

template <class T, int N> __global__ void __launch_bounds__(kThreads, 2) sum_gradient_parts(Backward job) {
  const Gradients<T, N> gradients(job);
  gradients.columns.write_part(job.layer.sums, gradients.sum());
}

template <class T, int N> __global__ void __launch_bounds__(kThreads) normalise_gradient_kernel(Backward job) {
  const Layer& layer = job.layer;
  const Gradients<T, N> gradients(job);
  const Columns<T, N>& columns = gradients.columns;
  const Sums<N> sums = columns.total(layer.parts == 1 ? gradients.sum() : columns.read_parts(layer.sums, layer.parts));
  const Pack<N> scale = gradients.activation.scale, to_weight = sums.second * gradients.inverse;
  const Pack<N> to_mean = -1.0f * scale * sums.first, to_variance = -0.5f * scale * gradients.inverse * to_weight;
  if (columns.part == 0 && columns.leads()) {
    const Pack<N> results[] = {to_weight, sums.first, to_mean, to_variance, 0.0f};
#pragma unroll
    for (int n = 0; n < 5; ++n) columns.write(job.to_channels, n, results[n]);
  }
  const Pack<N> base = layer.own_statistics ? to_mean * (1.0f / layer.rows) : 0.0f;
  const Pack<N> slope = layer.own_statistics ? to_variance * (2.0f / layer.rows) : 0.0f;
  gradients.walk([&](int64_t row, Pack<N> offset, Pack<N> gradient) {
    columns.write(static_cast<T*>(job.to_x), row, scale * gradient + base + slope * offset);
  });
}

}  // namespace pcaug::norms
