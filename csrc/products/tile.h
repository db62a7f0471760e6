// The register tile behind every product, and the packing that feeds it.
#pragma once

#include "common/simd.h"
#include "products/products.h"

namespace pcaug {
namespace {

using products::kBlock;
using products::kPanel;

constexpr int kTileRows = 4;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;  // as many as the registers hold

template <int Vectors> struct Tile {
  static constexpr int kVectors = Vectors;
  Floats sum[kTileRows][Vectors];

  // sum[r] = the sum over d of a[r * row_step + d * depth_step] * panel[d]
  __attribute__((always_inline))
  Tile(const float* a, int row_step, int depth_step, const float* panel, int depth) {
    each([&](int r, int v) { sum[r][v] = Floats{}; });
    for (int d = 0; d < depth; ++d, a += depth_step, panel += kPanel)
      each([&](int r, int v) { sum[r][v] += a[r * row_step] * load<Floats>(panel + v * kLanes); });
  }

  template <class Visit> __attribute__((always_inline)) static void each(const Visit& visit) {
    PCAUG_UNROLL for (int r = 0; r < kTileRows; ++r)
      PCAUG_UNROLL for (int v = 0; v < Vectors; ++v) visit(r, v);
  }
};

template <int Vectors> struct Strip {
  using Tile = pcaug::Tile<Vectors>;
  static constexpr int kVectors = Vectors;
  int column;
  const float* panel;
};

// Cuts a packed matrix into strips as wide as a tile, and narrow ones for what is left.
template <class Visit> void for_strips(const float* packed, int depth, int columns, const Visit& visit) {
  auto panel = [&](int column) {
    return packed + int64_t(column / kPanel) * depth * kPanel + column % kPanel;
  };
  int column = 0;
  for (; column + (kTileVectors - 1) * kLanes < columns; column += kTileVectors * kLanes)
    visit(Strip<kTileVectors>{column, panel(column)});
  for (; column < columns; column += kLanes) visit(Strip<1>{column, panel(column)});
}

// Copies `count` rows to `to`, where one row's panels are `panel_step` apart.
inline void pack(const products::Tall& x, int64_t first, int count, float* to, int row_step,
                 int panel_step) {
  const auto [data, rows, columns, shift, gate, slope] = x;
  for (int r = 0; r < count; ++r) {
    const int64_t at = (first + r) * columns;
    for (int c = 0; c < columns; c += kLanes) {
      const int left = columns - c;
      Floats value = load_some(data + at + c, left);
      if (shift) value -= load_some(shift + c, left);
      if (gate) value = load_some(gate + at + c, left) > 0 ? value : value * slope;
      store(to + r * row_step + c / kPanel * panel_step + c % kPanel, value);
    }
  }
}

// A block of rows. They are spaced to fall in different cache sets.
struct Block {
  const int step;
  Scratch<float> rows;

  explicit Block(int columns) : step(padded(columns, kLanes) + kLanes), rows(kBlock * step) {}
  void read(const products::Tall& x, int64_t first, int count) { pack(x, first, count, rows, step, kPanel); }
  const float* row(int r) const { return rows + r * step; }
};

}  // namespace
}  // namespace pcaug
