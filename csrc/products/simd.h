#pragma once

#include "products/tile.h"

namespace pcaug {
namespace {

void affine(const products::Affine& job, int64_t begin, int64_t end) {
  const int depth = job.x.columns, outputs = job.outputs;
  const float slope = job.slope;
  Block block(depth);
  for (int64_t first = begin; first < end; first += kBlock) {
    const int count = low<int64_t>(kBlock, end - first);
    block.read(job.x, first, count);
    for_strips(job.weight, depth, outputs, [&](auto strip) {
      const int left = outputs - strip.column;
      Floats bias[strip.kVectors];
      for (int v = 0; v < strip.kVectors; ++v)
        bias[v] = load_some(job.bias + strip.column + v * kLanes, left - v * kLanes);
      for (int row = 0; row < count; row += kTileRows) {
        const typename decltype(strip)::Tile tile(block.row(row), block.step, 1, strip.panel, depth);
        float* y = job.y + (first + row) * outputs + strip.column;
        tile.each([&](int r, int v) {
          const Floats value = tile.sum[r][v] + bias[v];
          if (row + r < count)
            store_some(y + r * outputs + v * kLanes, value > 0 ? value : value * slope, left - v * kLanes);
        });
      }
    });
  }
}

void gram(const products::Gram& job, int64_t begin, int64_t end) {
  const int height = padded(job.a.columns, kPanel), width = padded(job.b.columns, kPanel);
  const bool square = job.a.data == job.b.data && job.a.shift == job.b.shift && job.a.gate == job.b.gate;
  Scratch<float> a(kBlock * height), b(square ? 0 : kBlock * width);
  for (int64_t first = begin; first < end; first += kBlock) {
    const int count = low<int64_t>(kBlock, end - first);
    auto column = [&](int p) { return a + p / kPanel * count * kPanel + p % kPanel; };
    pack(job.a, first, count, a, kPanel, count * kPanel);
    if (!square) pack(job.b, first, count, b, kPanel, count * kPanel);
    for (int p = 0; p < job.a.columns; p += kLanes) {
      Floats sum{};
      for (int r = 0; r < count; ++r) sum += load<Floats>(column(p) + r * kPanel);
      store(job.sums + p, load<Floats>(job.sums + p) + sum);
    }
    for_strips(square ? a : b, count, job.b.columns, [&](auto strip) {
      for (int p = 0; p < job.a.columns; p += kTileRows) {
        const typename decltype(strip)::Tile tile(column(p), 1, kPanel, strip.panel, count);
        float* product = job.product + int64_t(p) * width + strip.column;
        tile.each([&](int r, int v) {
          float* to = product + r * width + v * kLanes;
          store(to, load<Floats>(to) + tile.sum[r][v]);
        });
      }
    });
  }
}

void argmax(const products::Argmax& job, int64_t begin, int64_t end) {
  const int depth = job.x.columns, outputs = job.outputs;
  Block block(depth);
  for (int64_t group = begin; group < end; ++group) {
    for (int first = 0; first < job.size; first += kBlock) {
      const int count = low(kBlock, job.size - first);
      block.read(job.x, group * job.size + first, count);
      for_strips(job.weight, depth, outputs, [&](auto strip) {
        const int64_t at = group * outputs + strip.column;
        const int left = outputs - strip.column;
        Floats best[strip.kVectors];
        Ints winner[strip.kVectors];
        PCAUG_UNROLL for (int v = 0; v < strip.kVectors; ++v) {
          best[v] = first ? load_some(job.best + at + v * kLanes, left - v * kLanes) : Floats{} - kInfinity;
          winner[v] = first ? (Ints)load_some(job.winner + at + v * kLanes, left - v * kLanes) : Ints{};
        }
        for (int row = 0; row < count; row += kTileRows) {
          const typename decltype(strip)::Tile tile(block.row(row), block.step, 1, strip.panel, depth);
          tile.each([&](int r, int v) {
            if (row + r >= count) return;
            winner[v] = tile.sum[r][v] > best[v] ? Ints{} + (first + row + r) : winner[v];
            best[v] = high_or_nan(tile.sum[r][v], best[v]);
          });
        }
        PCAUG_UNROLL for (int v = 0; v < strip.kVectors; ++v) {
          store_some(job.best + at + v * kLanes, best[v], left - v * kLanes);
          store_some(job.winner + at + v * kLanes, (Floats)winner[v], left - v * kLanes);
        }
      });
    }
  }
}

void argmax_gradient(const products::ArgmaxGradient& job, int64_t begin, int64_t end) {
  const int64_t depth = job.x.columns, cells = job.size * depth;
  for (int64_t group = begin; group < end; ++group) {
    __builtin_memset(job.to_x + group * cells, 0, cells * sizeof(float));
    for (int output = 0; output < job.outputs; ++output) {
      const float upstream = job.upstream[group * job.outputs + output];
      const int64_t row = group * cells + job.winner[group * job.outputs + output] * depth;
      add_scaled(job.to_x + row, job.weight + output * depth, upstream, depth);
      add_scaled(job.to_weight + output * depth, job.x.data + row, upstream, depth);
    }
  }
}

constexpr products::Routines kProducts{affine, gram, argmax, argmax_gradient};

}  // namespace
}  // namespace pcaug
