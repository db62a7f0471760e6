#pragma once

#include <type_traits>

#include "edges/maxima.h"
#include "products/tile.h"

namespace pcaug {
namespace {

// The offset of the first source of centre i's cloud.
inline int64_t get_cloud_offset(const edges::Graph& graph, int64_t i) {
  return i / graph.centres * graph.sources * graph.channels;
}

// The running maximum of one vector of outputs. `sum` carries a NaN, which comparisons skip.
struct RunningMaximum {
  Floats best = Floats{} - kInfinity, sum{};
  Ints winner{};

  void update(Floats value, Ints slot) {
    winner = high(winner, (value > best) & slot);  // slots arrive in increasing order
    best = high(value, best);
    sum += value;
  }
  void write(const edges::Maximum& job, int64_t at, int left, Floats subtracted) const {
    store_some(job.best + at, sum == sum ? best - subtracted : sum, left);
    store_some(job.winner + at, (Floats)winner, left);
  }
};

// Does `Vectors` vectors of channels from channel c. If not `Whole`, the only vector is partial.
template <int Vectors, bool Whole> void max_difference_at(const edges::Maximum& job, int64_t i, const float* cloud, int c) {
  const int channels = job.graph.channels, k = job.graph.k, left = Whole ? kLanes : channels - c;
  const int64_t* index = job.graph.index + i * k;
  RunningMaximum maxima[Vectors];
  Ints slots{};
  for (int slot = 0; slot < k; ++slot, slots += 1) {
    const float* row = cloud + index[slot] * channels + c;
    PCAUG_UNROLL for (int v = 0; v < Vectors; ++v) maxima[v].update(load_some(row + v * kLanes, left), slots);
  }
  const float* first = cloud + index[0] * channels + c;
  PCAUG_UNROLL for (int v = 0; v < Vectors; ++v)
    maxima[v].write(job, i * channels + c + v * kLanes, left, load_some(first + v * kLanes, left));
}

void max_difference(const edges::Maximum& shared, int64_t begin, int64_t end) {
  const edges::Maximum job = shared;  // a local copy cannot alias the outputs
  const int channels = job.graph.channels;
  for (int64_t i = begin; i < end; ++i) {
    const float* cloud = job.graph.source + get_cloud_offset(job.graph, i);
    int c = 0;
    for (; c + 4 * kLanes <= channels; c += 4 * kLanes) max_difference_at<4, true>(job, i, cloud, c);
    for (; c + kLanes <= channels; c += kLanes) max_difference_at<1, true>(job, i, cloud, c);
    if (c < channels) max_difference_at<1, false>(job, i, cloud, c);
  }
}

void max_difference_gradient(const edges::MaximumGradient& shared, int64_t begin, int64_t end) {
  const edges::MaximumGradient job = shared;
  const int channels = job.graph.channels, k = job.graph.k;
  Scratch<float*> rows(k);
  for (int64_t i = begin; i < end; ++i) {
    float* cloud = job.to_source + get_cloud_offset(job.graph, i);
    for (int slot = 0; slot < k; ++slot) rows[slot] = cloud + job.graph.index[i * k + slot] * channels;
    const float* upstream = job.upstream + i * channels;
    const int32_t* winner = job.winner + i * channels;
    add_scaled(rows[0], upstream, -1.0f, channels);
    for (int c = 0; c < channels; ++c) rows[winner[c]][c] += upstream[c];
  }
}

// relu(source + own) on the edges of one centre. Rows are padded with zeros to whole vectors, and the
// last row is repeated to fill a tile.
struct ActivatedEdges {
  const edges::Graph graph;
  const int step, row_count;
  Scratch<float> rows;

  explicit ActivatedEdges(const edges::Graph& graph)
      : graph(graph), step(padded(graph.channels, kLanes)), row_count(padded(graph.k, kTileRows)), rows(row_count * step) {}

  void read(int64_t i) {
    const int channels = graph.channels, k = graph.k;
    const float* cloud = graph.source + get_cloud_offset(graph, i);
    const int64_t* index = graph.index + i * k;
    for (int c = 0; c < channels; c += kLanes) {
      const Floats own = load_some(graph.own + i * channels + c, channels - c);
      for (int row = 0; row < row_count; ++row) {
        const Floats value = load_some(cloud + index[low(row, k - 1)] * channels + c, channels - c) + own;
        store(rows + row * step + c, high(Floats{}, value));  // keeps a NaN
      }
    }
  }
};

void max_product(const edges::Maximum& shared, int64_t begin, int64_t end) {
  const edges::Maximum job = shared;
  const int channels = job.graph.channels;
  ActivatedEdges hidden(job.graph);
  for (int64_t i = begin; i < end; ++i) {
    hidden.read(i);
    for_strips(job.weight, channels, job.outputs, [&](auto strip) {
      RunningMaximum maxima[strip.kVectors];
      for (int row = 0; row < hidden.row_count; row += kTileRows) {
        const typename decltype(strip)::Tile tile(hidden.rows + row * hidden.step, hidden.step, 1, strip.panel, channels);
        tile.each([&](int r, int v) { maxima[v].update(tile.sum[r][v], Ints{} + low(row + r, job.graph.k - 1)); });
      }
      PCAUG_UNROLL for (int v = 0; v < strip.kVectors; ++v) {
        const int column = strip.column + v * kLanes;
        maxima[v].write(job, i * job.outputs + column, job.outputs - column, Floats{});
      }
    });
  }
}

void max_product_gradient(const edges::MaximumGradient& shared, int64_t begin, int64_t end) {
  const edges::MaximumGradient job = shared;
  const int channels = job.graph.channels, k = job.graph.k;
  ActivatedEdges hidden(job.graph);
  Scratch<float> to_hidden(k * kLanes);
  for (int64_t i = begin; i < end; ++i) {
    hidden.read(i);
    float* to_cloud = job.to_source + get_cloud_offset(job.graph, i);
    const float* upstream = job.upstream + i * job.outputs;
    const int32_t* winner = job.winner + i * job.outputs;
    const auto propagate = [&](int c, auto left) {
      const float* rows = hidden.rows + c;
      for (int output = 0, step = hidden.step; output < job.outputs; ++output) {
        const float gradient = upstream[output];
        const int slot = winner[output], at = output * channels + c;
        float* to_row = to_hidden + slot * kLanes;
        store(to_row, load<Floats>(to_row) + gradient * load_some(job.weight + at, left));
        store_some(job.to_weight + at, load_some(job.to_weight + at, left) + gradient * load<Floats>(rows + slot * step), left);
      }
      Floats total{};
      for (int slot = 0; slot < k; ++slot) {
        const Floats gradient = load<Floats>(rows + slot * hidden.step) > 0 ? load<Floats>(to_hidden + slot * kLanes) : Floats{};
        float* to_row = to_cloud + job.graph.index[i * k + slot] * channels + c;
        store_some(to_row, load_some(to_row, left) + gradient, left);
        store(to_hidden + slot * kLanes, Floats{});
        total += gradient;
      }
      store_some(job.to_own + i * channels + c, total, left);
    };
    int c = 0;
    for (; c + kLanes <= channels; c += kLanes) propagate(c, std::integral_constant<int, kLanes>());
    if (c < channels) propagate(c, channels - c);
  }
}

constexpr edges::MaximumRoutines kMaxima{max_difference, max_difference_gradient, max_product, max_product_gradient};

}  // namespace
}  // namespace pcaug
