// A batch of transport problems between clouds of any two sizes, each cloud of total mass one.
#pragma once

#include <stdint.h>

#include <algorithm>
#include <numeric>

#include "emd/problem.h"

namespace pcaug {
class Workers;
}

namespace pcaug::transport {

// One side of every pair, as the rows of a [T, 3] array.
struct Side {
  emd::Clouds clouds;
  const int64_t* offsets;  // [count + 1] first rows of packed clouds; null for dense ones
  int dense_size;          // points per cloud, if `offsets` is null

  int64_t get_first_row(int64_t pair) const { return get_offset(clouds.of(pair)); }
  int get_size(int64_t pair) const { return get_offset(clouds.of(pair) + 1) - get_first_row(pair); }

 private:
  int64_t get_offset(int64_t cloud) const { return offsets ? offsets[cloud] : cloud * dense_size; }
};

// The most flows in the plan between clouds of n and m points. A flow is the mass that moves
// between two points, and is a positive multiple of 1 / lcm(n, m).
inline int64_t get_max_flow_count(int64_t n, int64_t m) {
  return std::min(std::lcm(n, m), std::max(n, m) + 4 * std::min(n, m));
}

// The plans of all pairs in order, each in get_max_flow_count entries. Unused entries are not written.
struct Plans {
  int64_t *pair, *a_row, *b_row;
  void *mass, *distance;
};

struct Problem {
  Side a, b;
  int64_t pair_count;
  bool is_double;  // the type behind all void pointers; float otherwise
  bool squared;
  double tolerance;
  void* cost;   // [pair_count]; NaN for a pair with a non-finite coordinate
  Plans plans;  // null pointers to omit the plans
};

// Every cloud must have between 1 and emd::kMaxPoints points.
void solve_cpu(const Problem& problem, Workers& workers);

}  // namespace pcaug::transport
