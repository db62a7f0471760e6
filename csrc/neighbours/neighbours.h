// Neighbour searches within one cloud.
#pragma once

#include <stdint.h>

#include "common/interrupt.h"
#include "common/portable.h"

namespace pcaug::neighbours {

struct Search {
  const float *points, *queries;  // [count, channels] and [queries, channels]
  int count, channels, k;
  int64_t* index;  // [queries, k]
};

// A squared distance taken as |p|^2 - 2 p.q + |q|^2 is off by up to a millionth of |q|^2. Unless that
// is slight beside the k-th neighbour's, the query is searched again by plain differences.
PCAUG_ANYWHERE bool products_resolve(float query_square, float kth_square) { return query_square < 4096 * kth_square; }

struct Box {
  float low[3], high[3];
  int32_t lowest_index;
};

// A balanced k-d tree, in memory that the caller owns. The root is node 1, and the children of
// node n are 2n and 2n + 1.
struct Tree {
  static constexpr int kMinLeafSize = 8, kMaxLeafSize = 16;  // by instruction set
  static constexpr int kIndexPlane = 3, kPlaneCount = 4;

  const float* rows;  // [count, channels], with at most three channels
  int count, channels;
  // [kPlaneCount, stride] each. `planes` holds x, y, z and the bits of the row index, in tree order.
  float *planes, *scratch;
  int64_t stride;  // at least `count`, rounded up to whole leaves
  Box* boxes;      // by node
};

// Queries are in a tree too, so that consecutive ones are near each other.
struct TreeSearch {
  Tree points, queries;
  int k;
  float radius;    // of a ball query
  int64_t* index;  // [queries, k]
};

// Each routine does the queries from `begin` to `end`.
struct Routines {
  void (*nearest)(const Search&, int begin, int end, Interrupt);
  void (*ball)(const Search&, float radius, int begin, int end, Interrupt);
  // Splits a node whose parent has been split, and its descendants too if `is_recursive`.
  void (*split_node)(const Tree&, int node_id, bool is_recursive, Interrupt);
  void (*nearest_in_tree)(const TreeSearch&, int begin, int end);
  void (*ball_in_tree)(const TreeSearch&, int begin, int end);
};

// On a GPU, a search covers a whole batch.
struct Batch {
  Search first;
  int64_t clouds;
  int queries;
};

constexpr int kMostOnGpu = 128;  // neighbours that `nearest_cuda` can find

// Rows of over three channels must be aligned to four floats. `centred` and `lengths` then need a
// row for each point, and for each query unless they are the points.
void nearest_cuda(const Batch& job, float* centred, float* lengths, int device, uintptr_t stream);
void ball_cuda(const Batch& job, float radius, int device, uintptr_t stream);

}  // namespace pcaug::neighbours
