#pragma once

#include "common/simd.h"
#include "edges/centre.h"

namespace pcaug {
namespace {

template <bool Whole> struct ChannelVector {
  using Value = Floats;
  int first, left;

  Floats read(const float* row) const { return load_some(row + first, Whole ? kLanes : left); }
  void write(float* row, Floats value) const { store_some(row + first, value, Whole ? kLanes : left); }
  void add(float* row, Floats value) const { write(row, read(row) + value); }
  static Floats if_less(Floats a, Floats b, Floats then, Floats otherwise) { return a < b ? then : otherwise; }
  static Floats if_equal(Floats a, Floats b, Floats then, Floats otherwise) { return a == b ? then : otherwise; }
};

template <class Visit> void for_channels(const edges::Graph& graph, int64_t i, const Visit& visit) {
  int c = 0;
  for (; c + kLanes <= graph.channels; c += kLanes)
    visit(edges::Centre<ChannelVector<true>>(graph, {c, kLanes}, i));
  if (c < graph.channels) visit(edges::Centre<ChannelVector<false>>(graph, {c, graph.channels - c}, i));
}

void pool(const edges::Pool& shared, int64_t part, int64_t begin, int64_t end) {
  const edges::Pool job = shared;  // a local copy cannot alias the outputs
  if (!job.moments.sums) {
    for (int64_t i = begin; i < end; ++i)
      for_channels(job.graph, i, [&](const auto& centre) {
        Floats unused{};
        centre.pool(job, Floats{}, unused, unused);
      });
    return;
  }
  Scratch<float> own_pivot(job.graph.channels);
  float *pivot = part == 0 ? job.moments.mean : own_pivot, *sums = job.moments.sums + 2 * part * job.graph.channels;
  __builtin_memset(sums, 0, 2 * job.graph.channels * sizeof(float));
  for_channels(job.graph, 0, [&](const auto& centre) { centre.write(pivot, 0, centre.value(0)); });
  for (int64_t i = begin; i < end; ++i)
    for_channels(job.graph, i, [&](const auto& centre) {
      Floats sum = centre.read(sums), squares = centre.read(sums, 1);
      centre.pool(job, centre.read(pivot), sum, squares);
      centre.write(sums, 0, sum);
      centre.write(sums, 1, squares);
    });
}

void pool_gradient(const edges::PoolGradient& shared, int64_t begin, int64_t end) {
  const edges::PoolGradient job = shared;
  for (int64_t i = begin; i < end; ++i)
    for_channels(job.graph, i, [&](const auto& centre) { centre.pool_gradient(job); });
}

constexpr edges::Routines kEdges{pool, pool_gradient};

}  // namespace
}  // namespace pcaug
