// The work at one centre, for the channels that `Channels` reaches from channel c: a vector of
// them on a CPU, a pack on a GPU.
#pragma once

#include <math.h>

#include "common/portable.h"
#include "edges/edges.h"

namespace pcaug::edges {

template <class Channels> struct Centre {
  using Value = typename Channels::Value;
  const Graph& graph;
  const Channels channels;
  const int64_t i, first_source;
  const Value own;

  PCAUG_KERNEL_CODE Centre(const Graph& graph, Channels channels, int64_t i)
      : graph(graph), channels(channels), i(i), first_source(i / graph.centres * graph.sources),
        own(graph.own ? read(graph.own, i) : Value{}) {}

  PCAUG_KERNEL_CODE Value read(const float* from, int64_t row = 0) const {
    return channels.read(from + row * graph.channels);
  }
  PCAUG_KERNEL_CODE void write(float* to, int64_t row, Value value) const {
    channels.write(to + row * graph.channels, value);
  }
  PCAUG_KERNEL_CODE int64_t source(int slot) const { return first_source + graph.index[i * graph.k + slot]; }
  PCAUG_KERNEL_CODE Value weight(int slot) const {
    return graph.weight ? read(graph.weight, i * graph.k + slot) : Value{} + 1.0f;
  }
  PCAUG_KERNEL_CODE Value unweighted(int slot) const { return read(graph.source, source(slot)) + own; }
  PCAUG_KERNEL_CODE Value value(int slot) const { return unweighted(slot) * weight(slot); }

  // Writes the extreme. Adds the edges' offsets from the pivot to `sums`, and their squares to `squares`.
  PCAUG_KERNEL_CODE void pool(const Pool& job, Value pivot, Value& sums, Value& squares) const {
    const Value one = Value{} + 1.0f, sign = Channels::if_less(read(job.sign), Value{}, Value{} - one, one);
    Value best = Value{} - INFINITY, sum{}, square{};
    PCAUG_UNROLL_ON_GPU
    for (int slot = 0; slot < graph.k; ++slot) {
      const Value edge = value(slot);
      best = Channels::if_less(best, sign * edge, sign * edge, best);
      sum += edge - pivot;
      square += (edge - pivot) * (edge - pivot);
    }
    write(job.extreme, i, Channels::if_equal(sum, sum, sign * best, sum));  // NaN must show
    sums += sum;
    squares += square;
  }

  PCAUG_KERNEL_CODE void pool_gradient(const PoolGradient& job) const {
    const Value extreme = read(job.extreme, i), mean = read(job.mean);
    const Value base = read(job.to_mean) * job.share, slope = read(job.to_variance) * (2 * job.share);
    Value upstream = read(job.upstream, i), total{};
    PCAUG_UNROLL_ON_GPU
    for (int slot = 0; slot < graph.k; ++slot) {
      const Value edge = value(slot), claimed = Channels::if_equal(edge, extreme, upstream, Value{});
      const Value gradient = base + slope * (edge - mean) + claimed;
      upstream = upstream - claimed;
      const Value to_end = gradient * weight(slot);
      total += to_end;
      if (job.to_weight) write(job.to_weight, i * graph.k + slot, gradient * unweighted(slot));
      channels.add(job.to_source + source(slot) * graph.channels, to_end);
    }
    if (job.to_own) write(job.to_own, i, total);
  }
};

}  // namespace pcaug::edges
