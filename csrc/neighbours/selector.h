// Finds the k lowest scores in order, without branching on them.
#pragma once

#include "common/simd.h"
#include "products/products.h"

namespace pcaug {
namespace {

// With the scores laid out in 1.5k columns or more, the k-th lowest column minimum is a threshold
// that about 1.5k of them pass. Those are ranked by counting. Of equal scores, the earlier wins.
class Selector {
 public:
  Selector(int count, int k)
      : k_(k), count_(count), width_(padded(count, products::kPanel)),
        columns_(low(padded(k + k / 2, kLanes), width_)), minima_(columns_), passed_(width_ + kLanes),
        who_(width_ + kLanes), rank_(width_ + kLanes) {}

  int width() const { return width_; }  // scores are padded to this with infinity

  void select(const float* scores, int64_t* index) {
    const int k = k_, found = shortlist(scores, threshold(scores));
    float* const passed = passed_;
    int *const who = who_, *const ranks = rank_;
    for (int f = 0; f < found; ++f) passed[f] = scores[who[f]];
    for (int f = 0; f < found; f += kLanes) {
      const Floats mine = load<Floats>(passed + f);
      const Ints place = lane_numbers() + f;
      Ints rank{};
      for (int other = 0; other < found; ++other)
        rank -= (passed[other] < mine) | ((passed[other] == mine) & (other < place));
      store(ranks + f, rank);
    }
    for (int f = found; f < k; ++f) index[f] = 0;  // only NaN leaves too few
    int64_t discarded;
    for (int f = 0; f < found; ++f) *(ranks[f] < k ? index + ranks[f] : &discarded) = who[f];
  }

 private:
  float threshold(const float* scores) {
    const int columns = columns_, width = width_;
    float* const minima = minima_;
    for (int c = 0; c < columns; c += kLanes) {
      Floats least = Floats{} + kInfinity;
      for (int j = c; j < width; j += columns) least = low(load<Floats>(scores + j), least);
      store(minima + c, least);
    }
    Floats kth = Floats{} - kInfinity;
    for (int c = 0; c < columns; c += kLanes) {
      const Floats mine = load<Floats>(minima + c);
      Ints below{};
      for (int other = 0; other < columns; ++other) below -= minima[other] < mine;
      kth = below < k_ ? high(kth, mine) : kth;
    }
    return highest(kth)[0];
  }

  // Lists the places of the scores that pass, and gives their number.
  int shortlist(const float* scores, float threshold) {
    const int width = width_;
    int *const who = who_, found = 0;
    if (threshold < kInfinity) {  // or the padding would pass
      for (int j = 0; j < width; j += kLanes)
        found += store_places(who + found, load<Floats>(scores + j) <= threshold, j);
      if (found <= 4 * columns_) return found;
    }
    // Ranking is quadratic, so of many copies only those that are needed pass.
    found = 0;
    for (int j = 0; j < width; j += kLanes)
      found += store_places(who + found, load<Floats>(scores + j) < threshold, j);
    for (int j = 0; found < k_ && j < count_; ++j) who[found] = j, found += scores[j] == threshold;
    return found;
  }

  const int k_, count_, width_, columns_;
  Scratch<float> minima_, passed_;
  Scratch<int> who_, rank_;
};

}  // namespace
}  // namespace pcaug
