// Edge pooling on a GPU. A block keeps to 32 channels of neighbouring centres, so that the rows
// that it gathers stay in its cache.
#pragma once

#include "edges/centre.h"
#include "norms/slab.cuh"

namespace pcaug::edges {

constexpr int kThreads = 256;

template <int N> struct ChannelPack {
  using Value = Pack<N>;
  int c;

  __device__ Value read(const float* row) const { return load_pack<N>(row + c); }
  __device__ void write(float* row, Value value) const { store_pack(row + c, value); }
  __device__ void add(float* row, Value value) const { add_pack(row + c, value); }
  static __device__ Value if_less(Value a, Value b, Value then, Value otherwise) {
    return Value::of([&](int n) { return a[n] < b[n] ? then[n] : otherwise[n]; });
  }
  static __device__ Value if_equal(Value a, Value b, Value then, Value otherwise) {
    return Value::of([&](int n) { return a[n] == b[n] ? then[n] : otherwise[n]; });
  }
};

// Knowing that there are no weights spares each edge a branch and two products.
template <bool Weighted> __device__ Graph specialised(Graph graph) {
  if (!Weighted) graph.weight = nullptr;
  return graph;
}

template <int N, bool Weighted> __global__ void __launch_bounds__(kThreads, 2) pool_kernel(Pool job) {
  const Graph graph = specialised<Weighted>(job.graph);
  const norms::Moments& moments = job.moments;
  const norms::Slab<N> slab(graph.clouds * graph.centres, graph.channels, moments.parts);
  const Pack<N> pivot = moments.sums ? Centre<ChannelPack<N>>(graph, {slab.c}, 0).value(0) : 0.0f;
  norms::Sums<N> sums{};
  for (int64_t i = slab.begin; i < slab.end; i += slab.step)
    Centre<ChannelPack<N>>(graph, {slab.c}, i).pool(job, pivot, sums.first, sums.second);
  if (!moments.sums) return;
  slab.write_part(moments.sums, sums);
  if (slab.part == 0 && slab.leads()) slab.write(moments.mean, 0, pivot);
}

template <int N, bool Weighted> __global__ void __launch_bounds__(kThreads, 2) pool_gradient_kernel(PoolGradient job, int parts) {
  const Graph graph = specialised<Weighted>(job.graph);
  if (!Weighted) job.to_weight = nullptr;
  const norms::Slab<N> slab(graph.clouds * graph.centres, graph.channels, parts);
  for (int64_t i = slab.begin; i < slab.end; i += slab.step) Centre<ChannelPack<N>>(graph, {slab.c}, i).pool_gradient(job);
}

}  // namespace pcaug::edges
