// Pools the values on a graph's edges without storing them. Edge (i, slot) has the value
// (source[index[i, slot]] + own[i]) * weight[i, slot], where weight and own may be null.
#pragma once

#include <stdint.h>

#include "norms/norms.h"

namespace pcaug::edges {

struct Graph {
  const float* source;   // [clouds, sources, channels]
  const int64_t* index;  // [clouds, centres, k]
  const float* weight;   // [clouds, centres, k, channels]
  const float* own;      // [clouds, centres, channels]
  int64_t clouds;
  int sources, centres, k, channels;
};

struct Pool {
  Graph graph;
  const float* sign;  // [channels]: negative takes the least value, and otherwise the greatest
  float* extreme;     // [clouds, centres, channels]
  norms::Moments moments;  // of all edges, unless its sums are null; the centres are cut into its parts
};

struct PoolGradient {
  Graph graph;
  const float *extreme, *upstream, *mean, *to_mean, *to_variance;
  float share;                            // one over the number of edges
  float *to_source, *to_weight, *to_own;  // adds to to_source
};

// Each routine does the centres from `begin` to `end`, counted through the whole batch.
struct Routines {
  void (*pool)(const Pool&, int64_t part, int64_t begin, int64_t end);
  void (*pool_gradient)(const PoolGradient&, int64_t begin, int64_t end);
};

constexpr int kCentres = 128;  // of one block on a GPU

void pool_cuda(const Pool& job, int device, uintptr_t stream);
void pool_gradient_cuda(const PoolGradient& job, int device, uintptr_t stream);

}  // namespace pcaug::edges
