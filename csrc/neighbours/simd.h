#pragma once

#include <optional>

#include "common/planes.h"
#include "neighbours/neighbours.h"
#include "neighbours/packet.h"
#include "neighbours/selector.h"
#include "products/tile.h"

namespace pcaug {
namespace {

// Searches by plain differences, which no offset disturbs.
class DirectSearch {
 public:
  explicit DirectSearch(const neighbours::Search& job)
      : job_(job), selector_(job.count, job.k), packed_(int64_t(selector_.width()) * job.channels),
        squares_(selector_.width()) {
    for (int64_t j = 0; j < selector_.width(); ++j)
      for (int d = 0; d < job.channels; ++d)
        packed_[(j / kPanel * job.channels + d) * kPanel + j % kPanel] =
            j < job.count ? job.points[j * job.channels + d] : kInfinity;
  }

  void answer(int64_t query) {
    constexpr int kVectors = 4;
    const int depth = job_.channels;
    for (int64_t j = 0; j < selector_.width(); j += kVectors * kLanes) {
      const float* panel = packed_ + j / kPanel * depth * kPanel + j % kPanel;
      Floats sums[kVectors] = {};
      for (int d = 0; d < depth; ++d)
        PCAUG_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Floats difference = load<Floats>(panel + d * kPanel + v * kLanes) - job_.queries[query * depth + d];
          sums[v] = add_square(sums[v], difference);
        }
      PCAUG_UNROLL for (int v = 0; v < kVectors; ++v) store(squares_ + j + v * kLanes, sums[v]);
    }
    selector_.select(squares_, job_.index + query * job_.k);
  }

 private:
  const neighbours::Search job_;
  Selector selector_;
  Scratch<float> packed_, squares_;
};

// Whether scores settled a query. `centred` is the query, taken about the same mean.
bool is_settled(const neighbours::Search& job, int64_t query, const float* centred, const float* scores) {
  const int64_t* index = job.index + query * job.k;
  Floats squares{};
  for (int d = 0; d < job.channels; d += kLanes) squares += load<Floats>(centred + d) * load<Floats>(centred + d);
  const float length = total(squares)[0];
  if (neighbours::products_resolve(length, scores[index[job.k - 1]] + length)) return true;
  // Nothing is nearer than a copy, and augmentations make many.
  for (int slot = 0; slot < job.k; ++slot)
    if (__builtin_memcmp(job.points + index[slot] * job.channels, job.queries + query * job.channels, 4 * job.channels))
      return false;
  return length == length;
}

// Scores are |p|^2 - 2 p.q, taken about the cloud's mean so that an offset costs no precision.
void nearest_by_products(const neighbours::Search& job, int begin, int end, Interrupt interrupt) {
  const int count = job.count, depth = job.channels;
  Selector selector(count, job.k);
  const int width = selector.width();
  Scratch<float> mean(depth), packed(int64_t(width) * depth), lengths(width);
  for (int j = 0; j < count; ++j) add_scaled(mean, job.points + int64_t(j) * depth, 1.0f / count, depth);
  for (int first = 0; first < width; first += kLanes) {
    float* panel = packed + int64_t(first / kPanel) * depth * kPanel + first % kPanel;
    const Ints rows = lane_numbers() + first;
    const Ints starts = (low(rows, Ints{} + (count - 1)) - low(first, count - 1)) * depth;
    const float* points = job.points + int64_t(low(first, count - 1)) * depth;
    Floats length{};
    for (int d = 0; d < depth; ++d) {
      Floats x;
      PCAUG_UNROLL for (int lane = 0; lane < kLanes; ++lane) x[lane] = points[starts[lane] + d];
      x = rows < count ? x - mean[d] : Floats{};
      store(panel + d * kPanel, -2 * x);
      length += x * x;
    }
    store(lengths + first, rows < count ? length : Floats{} + kInfinity);
  }
  constexpr int kRows = 16;
  const int step = width + kLanes;
  Block block(depth);
  Scratch<float> scores(int64_t(kRows) * step);
  std::optional<DirectSearch> direct;
  for (int first = begin; first < end && !interrupt(); first += kRows) {
    const int rows = low(kRows, end - first);
    block.read({job.queries, end, depth, mean}, first, rows);
    for_strips(packed, depth, width, [&](auto strip) {
      for (int row = 0; row < rows; row += kTileRows) {
        const typename decltype(strip)::Tile tile(block.row(row), block.step, 1, strip.panel, depth);
        tile.each([&](int r, int v) {
          const int j = strip.column + v * kLanes;
          store(scores + (row + r) * step + j, tile.sum[r][v] + load<Floats>(lengths + j));
        });
      }
    });
    for (int row = 0; row < rows; ++row) {
      selector.select(scores + row * step, job.index + int64_t(first + row) * job.k);
      if (is_settled(job, first + row, block.row(row), scores + row * step)) continue;
      if (!direct) direct.emplace(job);
      direct->answer(first + row);
    }
  }
}

constexpr int kQueriesPerPoll = 64;

// For k = 1 and three channels: each lane holds a query and its nearest point so far.
void scan_for_nearest(const neighbours::Search& job, int begin, int end, Interrupt interrupt) {
  typedef uint32_t Unsigneds __attribute__((vector_size(4 * kLanes)));
  constexpr int kVectors = 2, kStep = kVectors * kLanes;
  for (int first = begin; first < end && ((first - begin) % kQueriesPerPoll || !interrupt()); first += kStep) {
    Floats xyz[kVectors][3], least[kVectors];
    Ints nearest[kVectors] = {};
    for (int v = 0; v < kVectors; ++v) {
      least[v] = Floats{} + kInfinity;
      for (int lane = 0; lane < kLanes; ++lane)
        for (int axis = 0; axis < 3; ++axis)
          xyz[v][axis][lane] = job.queries[int64_t(low(first + v * kLanes + lane, end - 1)) * 3 + axis];
    }
    Ints index{};
    for (const float* point = job.points; point < job.points + int64_t(job.count) * 3; point += 3, index += 1)
      PCAUG_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats squares = sum_squares(point[0] - xyz[v][0], point[1] - xyz[v][1], point[2] - xyz[v][2]);
        nearest[v] = high(nearest[v], index & (squares < least[v]));
        least[v] = (Floats)low((Unsigneds)squares, (Unsigneds)least[v]);  // NaN has the highest bit patterns.
      }
    int32_t indices[kStep];
    for (int v = 0; v < kVectors; ++v) store(indices + v * kLanes, nearest[v]);
    for (int query = first; query < low(first + kStep, end); ++query) job.index[query] = indices[query - first];
  }
}

void nearest(const neighbours::Search& job, int begin, int end, Interrupt interrupt) {
  if (job.channels > 3) return nearest_by_products(job, begin, end, interrupt);
  if (job.channels == 3 && job.k == 1) return scan_for_nearest(job, begin, end, interrupt);
  DirectSearch direct(job);
  for (int query = begin; query < end && (query % kQueriesPerPoll || !interrupt()); ++query) direct.answer(query);
}

void ball(const neighbours::Search& job, float radius, int begin, int end, Interrupt interrupt) {
  const Planes cloud(job.points, job.count);
  Scratch<int> inside(job.k + kLanes);
  for (int query = begin; query < end && (query % kQueriesPerPoll || !interrupt()); ++query) {
    const float* centre = job.queries + 3 * query;
    int found = 0;
    for (int j = 0; j < job.count && found < job.k; j += kLanes) {
      const Ints within = cloud.squares(j, centre) <= radius * radius;
      found += store_places(inside + found, within & (lane_numbers() < job.count - j), j);
    }
    if (found == 0) {
      float least = kInfinity;
      inside[found++] = 0;
      for (int j = 0; j < job.count; ++j) {
        const float square = cloud.squares(j - j % kLanes, centre)[j % kLanes];
        if (square < least) least = square, inside[0] = j;
      }
    }
    for (int f = 0; f < job.k; ++f) job.index[int64_t(query) * job.k + f] = inside[f < found ? f : 0];
  }
}

constexpr neighbours::Routines kNeighbours{nearest, ball, split_node, search_tree<false>, search_tree<true>};

}  // namespace
}  // namespace pcaug
