// Lower bounds on the values in blocks of neighbouring objects, with which a bid skips most blocks.
// The CPU and CUDA solvers share them. Coordinates are those of cost_between.
#pragma once

#include "emd/geometry.h"

namespace pcaug::emd {

constexpr int kMostBlocks = 256;

// Log2 of the objects per block. Blocks grow once bounding them all would take longer than
// scanning the few that remain.
PCAUG_ANYWHERE int get_block_shift(int object_count, int min_shift) {
  int shift = min_shift;
  while (object_count > (kMostBlocks << shift)) ++shift;
  return shift;
}

// For every object j of a block, at the position y, price[j] >= floor + 2 slope . (y - centre),
// and y is within width / 2 of the centre.
struct BlockTable {
  alignas(64) float centre[3][kMostBlocks], width[3][kMostBlocks], slope[3][kMostBlocks];
  alignas(64) int32_t floor[kMostBlocks];

  // Sets the bounding box of objects[begin, end). An empty block's floor exceeds any object's value.
  template <class Point> PCAUG_ANYWHERE void fit_box(int block, const Point* objects, int begin, int end) {
    Point low = begin < end ? objects[begin] : Point{}, high = low;
    for (int j = begin; j < end; ++j) {
      for (int axis = 0; axis < 3; ++axis) {
        low[axis] = lesser(low[axis], objects[j][axis]);
        high[axis] = greater(high[axis], objects[j][axis]);
      }
    }
    for (int axis = 0; axis < 3; ++axis) {
      centre[axis][block] = (low[axis] + high[axis]) / 2;
      width[axis][block] = high[axis] - low[axis];
      slope[axis][block] = 0;
    }
    floor[block] = begin < end ? 0 : 2 * kPaddingPrice;
  }

  // Prices rise towards the bidders as fast as costs fall, so a matching gives their slope:
  // get_bidder(j) is the point matched to objects[j]. Any slope is valid once the floor is
  // recomputed; a good one makes the bound tight.
  template <class Point, class GetBidder>
  PCAUG_ANYWHERE void fit_slope(int block, const Point* objects, int begin, int end, bool squared,
                                GetBidder get_bidder) {
    Point sum{};
    float weight = 1e-6f;
    for (int j = begin; j < end; ++j) {
      const Point bidder = get_bidder(j), object = objects[j];
      for (int axis = 0; axis < 3; ++axis) sum[axis] += bidder[axis] - object[axis];
      weight += squared ? 1 : cost_between(bidder, object, false) / 2;
    }
    for (int axis = 0; axis < 3; ++axis) slope[axis][block] = sum[axis] / weight;
  }

  // The term that the block's slope adds to its floor at `object`.
  template <class Point> PCAUG_ANYWHERE int32_t get_tilt(int block, const Point& object) const {
    float rise = 0;
    for (int axis = 0; axis < 3; ++axis) rise += slope[axis][block] * (object[axis] - centre[axis][block]);
    return int32_t(2 * rise);
  }

  // An unbiased lower bound on the bidder's values in a block, up to kBoundSlip. The cost is convex,
  // so it lies above its tangent plane at the block's centre. Near a bidder's best choice that
  // plane's slope cancels the prices', which makes this far tighter than the box's distance plus
  // its least price. `Math` has the arithmetic: scalar, or on a vector of consecutive blocks.
  template <bool Squared, class Math, class Point>
  PCAUG_KERNEL_CODE auto get_lower_bound(int block, const Point& bidder) const {
    using Real = decltype(Math::load_lanes(centre[0]));
    Real offset[3], square = Real{} + 1e-12f;
    PCAUG_UNROLL for (int axis = 0; axis < 3; ++axis) {
      offset[axis] = Math::load_lanes(centre[axis] + block) - bidder[axis];
      square += offset[axis] * offset[axis];
    }
    const Real scale = Squared ? Real{} + 1 : Math::get_inverse_root(square);
    Real bound = Squared ? square : (square + square) * scale;
    PCAUG_UNROLL for (int axis = 0; axis < 3; ++axis) {
      const Real net_slope = offset[axis] * scale + Math::load_lanes(slope[axis] + block);
      bound -= Math::get_magnitude(net_slope) * Math::load_lanes(width[axis] + block);
    }
    return Math::convert_to_int(bound) + Math::load_lanes(floor + block);
  }
};

}  // namespace pcaug::emd
