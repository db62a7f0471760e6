// The pooled product on a GPU. Every sum has a fixed order.
#pragma once

#include <math.h>

#include "common/pack.cuh"
#include "common/tiles.cuh"
#include "products/products.h"

namespace pcaug::products {

constexpr int kThreads = 256, kWarps = kThreads / kWarp;

struct Leader {
  float value;
  int row;

  // Ties stay with the earlier, and NaN must show.
  __device__ void meet(Leader later) {
    if (later.value > value || later.value != later.value) *this = later;
  }
};

constexpr int kOutputsPerTile = 64, kSpreadRows = 16;

// The tile's rows are outputs. Each of its four warps walks down one piece of a group.
template <Arithmetic Kind> __global__ void __launch_bounds__(4 * kWarp, 3) lead_pieces(Pool job) {
  using Product = Tile<Kind, kOutputsPerTile>;
  __shared__ float4 shared[Product::kSharedFloats / 4];
  const Pooled& p = job.product;
  const int tiles = divide_up(p.outputs, Product::kHeight), first_output = blockIdx.x % tiles * Product::kHeight;
  const int first_piece = blockIdx.x / tiles * 4, pieces = p.groups * job.pieces;
  const int length = divide_up(p.size, job.pieces);
  auto output = [&](int r) { return lesser(first_output + r, p.outputs - 1); };
  auto row_in_group = [&](int piece, int offset) { return lesser(piece % job.pieces * length + offset, p.size - 1); };
  auto row_of = [&](int piece, int offset) { return int64_t(piece / job.pieces) * p.size + row_in_group(piece, offset); };
  const int64_t first_row = row_of(first_piece, 0);

  Leader leaders[Product::kOwnRows];
  unsigned negative = 0;
#pragma unroll
  for (int i = 0; i < Product::kOwnRows; ++i) {
    leaders[i] = {-INFINITY, 0};
    negative |= (job.sign[output(Product::row(i))] < 0) << i;
  }
  for (int start = 0; start < length; start += kWarp) {
    const Product tile(
        &shared->x, p.depth, p.weight + int64_t(first_output) * p.depth, [&](int r) { return output(r) - first_output; },
        p.x + first_row * p.depth, [&](int r) {
          const int piece = lesser(first_piece + r / kWarp, pieces - 1);
          return int(row_of(piece, start + r % kWarp) - first_row);
        });
#pragma unroll
    for (int i = 0; i < tile.kOwnRows; ++i) {
      const float sign = negative >> i & 1 ? -1 : 1;
#pragma unroll
      for (int j = 0; j < tile.kOwnColumns; ++j) leaders[i].meet({sign * tile.sum[i][j], start + tile.column(j) % kWarp});
    }
  }
  const int piece = first_piece + warp();
#pragma unroll
  for (int i = 0; i < Product::kOwnRows; ++i) {
    Leader& leader = leaders[i];
#pragma unroll
    for (int mate = 1; mate <= Product::kRowMate; mate *= Product::kRowMate)
      leader.meet({__shfl_xor_sync(kAllLanes, leader.value, mate), __shfl_xor_sync(kAllLanes, leader.row, mate)});
    if (Product::lane_column() == 0 && piece < pieces && first_output + Product::row(i) < p.outputs) {
      const int64_t at = int64_t(piece) * p.outputs + first_output + Product::row(i);
      job.piece_best[at] = leader.value;
      job.piece_winner[at] = row_in_group(piece, leader.row);
    }
  }
}

// spread = W gram. Torch might take this product in TF32, which the variances cannot bear.
__global__ void __launch_bounds__(4 * kWarp, 3) project_gram(Pool job) {
  using Product = Tile<kFloat32, kSpreadRows>;
  __shared__ float4 shared[Product::kSharedFloats / 4];
  const Pooled& p = job.product;
  const int tiles = divide_up(p.depth, Product::kWidth);
  const int64_t first_row = blockIdx.x / tiles * kSpreadRows, first_column = blockIdx.x % tiles * Product::kWidth;
  const int rows = p.outputs - first_row, columns = p.depth - first_column;
  const Product tile(&shared->x, p.depth, p.weight + first_row * p.depth, [&](int r) { return lesser(r, rows - 1); },
                     job.gram + first_column * p.depth, [&](int r) { return lesser(r, columns - 1); });
#pragma unroll
  for (int i = 0; i < tile.kOwnRows; ++i)
#pragma unroll
    for (int j = 0; j < tile.kOwnColumns; ++j)
      if (tile.row(i) < rows && tile.column(j) < columns)
        p.spread[(first_row + tile.row(i)) * p.depth + first_column + tile.column(j)] = tile.sum[i][j];
}

// One output's row of `spread`, and the sum of its squares, from every row of x.
__device__ inline float measure_spread(const Pooled& p, const float* weight, float* spread) {
  __shared__ float values[kThreads];
  const int64_t rows = p.groups * p.size;
  float squares = 0;
  for (int64_t first = 0; first < rows; first += kThreads) {
    const int count = lesser<int64_t>(kThreads, rows - first);
    const float* x = p.x + first * p.depth;
    for (int r = warp(); r < count; r += kWarps) {
      float value = 0;
      for (int d = lane(); d < p.depth; d += kWarp) value += weight[d] * x[r * p.depth + d];
      value = warp_sum(value);
      if (lane() == 0) values[r] = value;
    }
    __syncthreads();
    for (int r = lane(); r < count; r += kWarp) squares += values[r] * values[r];
    for (int d = threadIdx.x; d < p.depth; d += kThreads) {
      float sum = 0;
      for (int r = 0; r < count; ++r) sum += values[r] * x[r * p.depth + d];
      spread[d] = first ? spread[d] + sum : sum;
    }
    __syncthreads();
  }
  return warp_sum(squares);
}

// A block per output. All its warps find the same sums, and so decide alike.
__global__ void __launch_bounds__(kThreads, 4) project_moments(Pool job) {
  const Pooled& p = job.product;
  const float* weight = p.weight + int64_t(blockIdx.x) * p.depth;
  float* spread = p.spread + int64_t(blockIdx.x) * p.depth;
  float mean = 0, squares = 0, diagonal = 0;
  for (int d = lane(); d < p.depth; d += kWarp) {
    mean += weight[d] * p.centre[d];
    squares += weight[d] * spread[d];
    diagonal += weight[d] * weight[d] * job.gram[int64_t(d) * p.depth + d];
  }
  mean = warp_sum(mean), squares = warp_sum(squares);
  if (squares < kLeastVarianceShare * warp_sum(diagonal)) squares = measure_spread(p, weight, spread);
  if (threadIdx.x == 0) job.mean[blockIdx.x] = mean, job.variance[blockIdx.x] = squares / (p.groups * p.size);
}

// A thread per group and output.
__global__ void __launch_bounds__(kThreads) join_pieces(Pool job) {
  const Pooled& p = job.product;
  const int64_t at = int64_t(blockIdx.x) * kThreads + threadIdx.x, group = at / p.outputs;
  const int output = at % p.outputs;
  if (group >= p.groups) return;
  Leader leader{-INFINITY, 0};
#pragma unroll 4
  for (int piece = 0; piece < job.pieces; ++piece) {
    const int64_t from = (group * job.pieces + piece) * p.outputs + output;
    leader.meet({job.piece_best[from], job.piece_winner[from]});
  }
  job.extreme[at] = (job.sign[output] < 0 ? -leader.value : leader.value) + (p.centre ? job.mean[output] : 0);
  p.winner[at] = leader.row;
}

// A warp per row of x lists the outputs that the row has won, then adds up their weights.
__global__ void __launch_bounds__(kThreads, 4) gradient_to_rows(PoolGradient job) {
  constexpr int kListed = 1024;
  __shared__ uint16_t lists[kWarps][kListed];
  const Pooled& p = job.product;
  const int64_t row = grid_warp(), group = row / p.size;
  if (group >= p.groups) return;
  const int place = row - group * p.size;
  uint16_t* won = lists[warp()];
  for (int first = 0; first < p.outputs; first += kListed) {
    const int64_t at = group * p.outputs + first;
    const int outputs = lesser(+kListed, p.outputs - first);
    int count = 0;
#pragma unroll 8
    for (int start = 0; start < outputs; start += kWarp) {
      const int o = start + lane();
      const bool mine = o < outputs && __ldg(p.winner + at + o) == place;
      const unsigned flags = __ballot_sync(kAllLanes, mine);
      if (mine) won[count + flags_before(flags)] = o;
      count += __popc(flags);
    }
    __syncwarp();
    for (int d = 4 * lane(); count > 0 && d < p.depth; d += 4 * kWarp) {
      float4& to = *reinterpret_cast<float4*>(job.to_x + row * p.depth + d);
      const float4 before = to;
      Pack<4> sum{};
#pragma unroll 8
      for (int n = 0; n < count; ++n)
        sum += __ldg(job.upstream + at + won[n]) * load_pack<4>(p.weight + int64_t(first + won[n]) * p.depth + d);
      to = {before.x + sum[0], before.y + sum[1], before.z + sum[2], before.w + sum[3]};
    }
    __syncwarp();
  }
}

// A block per output, whose warps share out the groups.
__global__ void __launch_bounds__(1024) gradient_to_weight(PoolGradient job) {
  __shared__ Pack<4> partial[kWarp][kWarp];
  const Pooled& p = job.product;
  const int64_t output = blockIdx.x;
  for (int start = 0; start < p.depth; start += 4 * kWarp) {
    const int d = lesser(start + 4 * lane(), p.depth - 4);
    Pack<4> sum{};
    float total = 0;
#pragma unroll 4
    for (int64_t group = warp(); group < p.groups; group += warps()) {
      const int64_t at = group * p.outputs + output;
      sum += job.upstream[at] * load_pack<4>(p.x + (group * p.size + p.winner[at]) * p.depth + d);
      total += job.upstream[at];
    }
    // Under a batch norm the centre's terms cancel, so they are added up apart from the rest.
    partial[warp()][lane()] = total;
    __syncthreads();
    for (int other = 1; warp() == 0 && other < warps(); ++other) total += partial[other][lane()][0];
    __syncthreads();
    partial[warp()][lane()] = sum;
    __syncthreads();
    if (warp() == 0 && start + 4 * lane() < p.depth) {
      for (int other = 1; other < warps(); ++other) sum += partial[other][lane()];
      if (p.centre)
        sum += (total + job.to_mean[output]) * load_pack<4>(p.centre + d) +
               2 * job.to_variance[output] / (p.groups * p.size) * load_pack<4>(p.spread + output * p.depth + d);
      store_pack(job.to_weight + output * p.depth + d, sum);
    }
    __syncthreads();
  }
}

}  // namespace pcaug::products
