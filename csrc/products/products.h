// Products of a tall matrix (one row per point) with what surrounds them fused in.
#pragma once

#include <stdint.h>

namespace pcaug::products {

// Read as (data - shift) * (gate > 0 ? 1 : slope); shift [columns] and gate may be null.
struct Tall {
  const float* data;
  int64_t rows;
  int columns;
  const float* shift = nullptr;
  const float* gate = nullptr;
  float slope = 0;
};

constexpr int kPanel = 64;   // a packed matrix is [columns / kPanel][depth][kPanel], zero padded
constexpr int kBlock = 128;  // rows that one task takes at a time

// y = leaky_relu(x W + bias, slope), W packed.
struct Affine {
  Tall x;
  const float *weight, *bias;
  int outputs;
  float slope;
  float* y;
};

// product += a^T b and sums += a's column sums, both padded to whole panels.
struct Gram {
  Tall a, b;
  float *product, *sums;
};

// Over each group of `size` rows, the greatest x W and the row that has it; W packed.
struct Argmax {
  Tall x;
  const float* weight;
  int outputs, size;
  float* best;
  int32_t* winner;
};

// The gradients of Argmax, for W as [outputs, columns]. Adds to to_weight.
struct ArgmaxGradient {
  Tall x;
  const float *weight, *upstream;
  const int32_t* winner;
  int outputs, size;
  float *to_x, *to_weight;
};

// Each routine does the rows, or the groups, from `begin` to `end`.
struct Routines {
  void (*affine)(const Affine&, int64_t begin, int64_t end);
  void (*gram)(const Gram&, int64_t begin, int64_t end);
  void (*argmax)(const Argmax&, int64_t begin, int64_t end);
  void (*argmax_gradient)(const ArgmaxGradient&, int64_t begin, int64_t end);
};

// An output's variance w cov w^T is lost to rounding if its terms nearly cancel. Under this share of
// the diagonal's terms, it is measured from the rows instead.
constexpr float kLeastVarianceShare = 1e-2f;

// On a GPU: over each group, the extreme of x W^T in every output, and the row that has it.
struct Pooled {
  const float* x;       // [groups, size, depth], with depth a multiple of 4
  const float* weight;  // [outputs, depth]
  int32_t* winner;      // [groups, outputs]
  // With batch statistics, x has had its mean taken off; both are null without them.
  const float* centre;  // [depth]: that mean
  float* spread;        // [outputs, depth]: W x^T x
  int64_t groups;
  int size, depth, outputs;
};

struct Pool {
  Pooled product;
  const float* gram;  // [depth, depth]: x^T x
  const float* sign;  // [outputs]: negative takes the least value, and otherwise the greatest
  int pieces;         // that a group is cut into
  float* piece_best;  // [groups, pieces, outputs], as is the next
  int32_t* piece_winner;
  float *extreme, *mean, *variance;
};

// to_x comes in with the gradient through the statistics, if there are any.
struct PoolGradient {
  Pooled product;
  const float *upstream, *to_mean, *to_variance;
  float *to_x, *to_weight;
};

void pool_cuda(const Pool& job, bool tf32, int device, uintptr_t stream);
void pool_gradient_cuda(const PoolGradient& job, int device, uintptr_t stream);

}  // namespace pcaug::products
