// The auction runs on whole numbers, so that prices and the proof carry no rounding error.
#pragma once

#include <stdint.h>

namespace pcaug::emd {

constexpr int kMaxPoints = 1 << 16;

// Adding 2^23 to a float in [0, 2^23) rounds it to a whole number, and the sum's bits are that
// number plus kCostBias. Costs keep the bias: it cancels in every comparison.
constexpr float kRounder = 8388608.0f;
constexpr int32_t kCostBias = 0x4B000000;
constexpr int32_t kMaxCost = 8380000;

// A phase raises prices by under 2.2 kMaxCost and there are at most 21 phases, so real prices
// stay below this one, and a biased cost plus any price fits 31 bits.
constexpr int32_t kPaddingPrice = 1 << 29;

// More than float arithmetic can add to a block's lower bound, or take from a cost.
constexpr int32_t kBoundSlip = 64;

}  // namespace pcaug::emd
