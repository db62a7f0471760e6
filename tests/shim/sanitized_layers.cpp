// Drives the layers' kernels on real threads, at sizes that fill no tile, for the sanitizers to
// watch. Prints how many results differ from plain loops.
#define SHIM_REAL_THREADS
#include "cuda_shim.h"

#include "edges/cuda.cu"
#include "neighbours/cuda.cu"
#include "norms/cuda.cu"
#include "products/cuda.cu"
#include "sampling/cuda.cu"

using namespace pcaug;

// Starts as small whole numbers, whose products are exact in any precision.
template <class T = float> struct Buffer : std::vector<T> {
  explicit Buffer(size_t count, int low = -8, int high = 8) : std::vector<T>(count) {
    static std::mt19937 random(0);
    for (T& x : *this) x = std::uniform_int_distribution(low, high)(random);
  }
  operator T*() { return this->data(); }
};

static int checked, wrong;
static void expect(double got, double expected) { ++checked, wrong += !(std::abs(got - expected) < 1e-3); }
static double total(const std::vector<float>& values) { return std::accumulate(values.begin(), values.end(), 0.0); }

static void search(int channels, int k) {
  constexpr int kCount = 150, kQueries = 17;
  Buffer points(kCount * channels), queries(kQueries * channels);
  // Too far out for products to tell its neighbours apart.
  if (k == 1) points.at(0) = 1e6;
  Buffer centred((kCount + kQueries) * channels), lengths(kCount + kQueries);
  Buffer<int64_t> nearest(kQueries * k), ball(kQueries * k);
  neighbours::nearest_cuda({{points, queries, kCount, channels, k, nearest}, 1, kQueries}, centred, lengths, 0, 0);
  if (channels == 3) neighbours::ball_cuda({{points, queries, kCount, 3, k, ball}, 1, kQueries}, 9, 0, 0);
  for (int q = 0; q < kQueries; ++q) {
    std::vector<float> squares(kCount);
    for (int j = 0; j < kCount; ++j)
      for (int c = 0; c < channels; ++c) squares[j] += std::pow(points.at(j * channels + c) - queries.at(q * channels + c), 2);
    std::vector<float> sorted = squares;
    std::ranges::sort(sorted);
    for (int slot = 0; slot < k; ++slot) {
      expect(squares.at(nearest.at(q * k + slot)), sorted[slot]);
      if (channels == 3) expect(squares.at(ball.at(q * k + slot)) <= 81, true);
    }
  }
}

// Two warps, which leaves the larger cloud partly in memory.
static void sample(int count) {
  Buffer points(count * 3);
  constexpr int kSamples = 20;
  Buffer<int64_t> index(kSamples);
  Buffer<int32_t> workspace(count);
  Queue(0, 0).run(sampling::farthest_kernel<2>, 1, 64, 0, sampling::Farthest{points, nullptr, index, count, kSamples}, workspace.data());
  std::vector<float> nearest(count, INFINITY);
  for (int s = 1; s < kSamples; ++s) {
    for (int j = 0; j < count; ++j)
      nearest[j] = std::min(nearest[j], Position::of(points, j).square_to(Position::of(points, index.at(s - 1))));
    expect(nearest.at(index.at(s)), std::ranges::max(nearest));
  }
}

static void pool_products(bool tf32) {
  constexpr int kGroups = 9, kSize = 3, kDepth = 52, kOutputs = 9, kCells = kGroups * kOutputs;
  Buffer x(kGroups * kSize * kDepth), weight(kOutputs * kDepth), centre(kDepth, 0, 0), spread(weight.size());
  // A negative variance, which has the first output measured from the rows.
  Buffer gram(kDepth * kDepth, 0, 0);
  gram.at(1) = gram.at(kDepth) = -1;
  for (int o = 0; o < kOutputs; ++o) weight.at(o * kDepth) = weight.at(o * kDepth + 1) = o == 0;
  Buffer sign(kOutputs), best(kCells), extreme(kCells), mean(kOutputs), variance(kOutputs);
  Buffer<int32_t> winner(kCells), piece_winner(kCells);
  const products::Pooled product{x, weight, winner, centre, spread, kGroups, kSize, kDepth, kOutputs};
  products::pool_cuda({product, gram, sign, 1, best, piece_winner, extreme, mean, variance}, tf32, 0, 0);
  Buffer upstream(kCells), to_x(x.size(), 0, 0), to_weight(weight.size());
  products::pool_gradient_cuda({product, upstream, mean, mean, to_x, to_weight}, 0, 0);
  double loss = 0;
  for (int cell = 0; cell < kCells; ++cell) {
    std::vector<float> values(kSize);
    for (int row = 0; row < kSize; ++row)
      values[row] = std::inner_product(x.data() + (cell / kOutputs * kSize + row) * kDepth,
                                       x.data() + (cell / kOutputs * kSize + row + 1) * kDepth,
                                       weight.data() + cell % kOutputs * kDepth, 0.0f);
    expect(extreme.at(cell), sign.at(cell % kOutputs) < 0 ? std::ranges::min(values) : std::ranges::max(values));
    loss += upstream.at(cell) * extreme.at(cell);
  }
  // The loss is linear in either input.
  expect(std::inner_product(x.begin(), x.end(), to_x.begin(), 0.0), loss);
  expect(std::inner_product(weight.begin(), weight.end(), to_weight.begin(), 0.0), loss);
}

static void pool_edges(int channels) {
  constexpr int kSources = 7, kCentres = 41, kK = 3, kParts = 2;
  Buffer source(kSources * channels), own(kCentres * channels), sign(channels, 1, 1), zeros(channels, 0, 0);
  Buffer extreme(own.size()), sums(kParts * 2 * channels), mean(channels), variance(channels);
  Buffer<int64_t> index(kCentres * kK, 0, kSources - 1);
  const edges::Graph graph{source, index, nullptr, own, 1, kSources, kCentres, kK, channels};
  edges::pool_cuda({graph, sign, extreme, {sums, mean, variance, kCentres * kK, kParts, channels}}, 0, 0);
  Buffer upstream(own.size()), to_source(source.size(), 0, 0), to_own(own.size());
  edges::pool_gradient_cuda({graph, extreme, upstream, mean, zeros, zeros, 1, to_source, nullptr, to_own}, 0, 0);
  for (size_t at = 0; at < own.size(); ++at) {
    float best = -INFINITY;
    for (int slot = 0; slot < kK; ++slot)
      best = std::max(best, source.at(index.at(at / channels * kK + slot) * channels + at % channels));
    expect(extreme.at(at), best + own.at(at));
  }
  expect(total(to_source), total(upstream));
}

static void normalise(int channels, int parts) {
  constexpr int kRows = 45;
  Buffer x(kRows * channels), y(x.size()), upstream(x.size()), to_x(x.size()), weight(channels), bias(channels);
  Buffer used(2 * channels), sums(parts * 2 * channels), mean(channels), variance(channels), to_channels(5 * channels);
  int64_t batches = 0;
  const norms::Layer layer{x.data(), weight, bias, used, sums, kRows, channels, parts, 1, false, true};
  norms::normalise_cuda({layer, nullptr, nullptr, nullptr, 1e-5, {mean, variance, &batches, 1, 1}, y.data()}, 0, 0);
  norms::normalise_gradient_cuda({layer, upstream.data(), to_x.data(), to_channels}, 0, 0);
  expect(batches, 1);
  expect(total(mean), total(x) / kRows);
  expect(total(y) / kRows, total(bias));
  expect(total(to_x), 0);
}

int main() {
  search(3, 20), search(3, 33), search(36, 20), search(4, 1);
  sample(33), sample(140);
  pool_products(false), pool_products(true);
  pool_edges(3), pool_edges(8);
  normalise(3, 2), normalise(8, 1), normalise(8, 2);
  std::printf("%d of %d wrong\n", wrong, checked);
}
