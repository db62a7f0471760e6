// A cloud on the auction's grid, sorted so that neighbours in memory are neighbours in space.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "emd/geometry.h"

namespace pcaug::emd {

using Position = std::array<float, 3>;
using Cloud = std::vector<Position>;

// The order of a k-d tree's leaves, in which every aligned run of 2^k points is one cell.
// Splitting lists that are already sorted takes no branch that depends on the data.
class TreeOrder {
 public:
  explicit TreeOrder(const Cloud& cloud) : cloud_(cloud), spare_(cloud.size()), keys_(cloud.size()) {
    for (std::vector<int>& order : along_) order.resize(cloud.size());
  }

  // Allocates nothing, so it cannot throw.
  void build() {
    for (int axis = 0; axis < 3; ++axis) sort_along(axis);
    split(0, cloud_.size());
  }

  const std::vector<int>& order() const { return along_[0]; }

 private:
  static constexpr int kMostBits = 11;

  // A radix sort on two digits, which tell apart about n^2 places.
  void sort_along(int axis) {
    const int n = cloud_.size(), bits = std::clamp(floor_log2(n) - 1, 6, kMostBits), digits = 1 << bits;
    const auto [least, most] = extent(axis);
    const float scale = (digits * digits - 2) / std::max(most - least, 1e-3f);
    int low[1 << kMostBits], high[1 << kMostBits];
    for (int* counts : {low, high}) std::fill_n(counts, digits, 0);
    for (int i = 0; i < n; ++i) {
      const int key = keys_[i] = int((cloud_[i][axis] - least) * scale);
      ++low[key & (digits - 1)];
      ++high[key >> bits];
    }
    for (int* counts : {low, high}) std::exclusive_scan(counts, counts + digits, counts, 0);
    for (int i = 0; i < n; ++i) spare_[low[keys_[i] & (digits - 1)]++] = i;
    for (int i : spare_) along_[axis][high[keys_[i] >> bits]++] = i;
  }

  std::pair<float, float> extent(int axis) const {
    float least = INFINITY, most = -INFINITY;
    for (const Position& point : cloud_) least = std::min(least, point[axis]), most = std::max(most, point[axis]);
    return {least, most};
  }

  static int floor_log2(int n) { return 31 - __builtin_clz(n); }

  void split(int begin, int end) {
    if (end - begin <= kFamily) return;
    int widest = 0;
    float width = 0;
    for (int axis = 0; axis < 3; ++axis) {
      const float extent = cloud_[along_[axis][end - 1]][axis] - cloud_[along_[axis][begin]][axis];
      widest = extent > width ? axis : widest;
      width = std::max(width, extent);
    }
    const int middle = begin + (1 << floor_log2(end - begin - 1));
    if (end - begin <= 2 * kFamily) {
      std::memmove(&along_[0][begin], &along_[widest][begin], sizeof(int) * (end - begin));
      return;
    }
    std::vector<int>& goes_right = keys_;
    for (int k = begin; k < end; ++k) goes_right[along_[widest][k]] = k >= middle;
    for (int other : {(widest + 1) % 3, (widest + 2) % 3}) {
      int* order = along_[other].data();
      for (int k = begin, left = begin, right = 0; k < end; ++k) {
        const int i = order[k], side = goes_right[i];
        order[left] = spare_[right] = i;
        left += 1 - side;
        right += side;
      }
      std::copy_n(spare_.begin(), end - middle, order + middle);
    }
    split(begin, middle);
    split(middle, end);
  }

  const Cloud& cloud_;
  std::vector<int> along_[3], spare_, keys_;
};

inline Cloud reordered(const Cloud& cloud, const std::vector<int>& order) {
  Cloud result(cloud.size());
  for (size_t k = 0; k < cloud.size(); ++k) result[k] = cloud[order[k]];
  return result;
}

// The centre of each family of a sorted cloud.
inline Cloud coarsened(const Cloud& cloud) {
  Cloud centres((cloud.size() + kFamily - 1) / kFamily);
  for (size_t k = 0; k < centres.size(); ++k) centres[k] = get_family_centre(cloud.data(), cloud.size(), k);
  return centres;
}

// About the mean cost from a point to its family's centre.
inline double get_spread(const Cloud& fine, const Cloud& coarse, bool squared) {
  double sum = 0;
  for (size_t k = 0; k < coarse.size(); ++k) sum += cost_between(fine[k * kFamily], coarse[k], squared);
  return sum / coarse.size();
}

}  // namespace pcaug::emd
