// Maxima over each centre's edges on a CPU. They record the winning slot, so that the backward pass
// visits one edge for each output.
#pragma once

#include "edges/edges.h"

namespace pcaug::edges {

// best[i] = the maximum over slots of source[index[i, slot]] - source[index[i, 0]], or of
// weight relu(source[index[i, slot]] + own[i]) where there is a weight.
struct Maximum {
  Graph graph;
  const float* weight;  // packed as for products::Argmax
  float* best;          // [clouds, centres, outputs]
  int32_t* winner;      // the slot of each value in `best`
  int outputs;
};

struct MaximumGradient {
  Graph graph;
  const float* weight;  // [outputs, channels]
  const float* upstream;
  const int32_t* winner;
  float *to_source, *to_own, *to_weight;  // adds to to_source and to_weight
  int outputs;
};

// Each routine does the centres from `begin` to `end`, counted through the whole batch.
struct MaximumRoutines {
  void (*difference)(const Maximum&, int64_t begin, int64_t end);
  void (*difference_gradient)(const MaximumGradient&, int64_t begin, int64_t end);
  void (*product)(const Maximum&, int64_t begin, int64_t end);
  void (*product_gradient)(const MaximumGradient&, int64_t begin, int64_t end);
};

}  // namespace pcaug::edges
