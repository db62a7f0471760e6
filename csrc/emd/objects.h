// What the CPU auction sells: a cloud with prices and, if it is searched, bounds on its blocks.
#pragma once

#include <memory>

#include "common/portable.h"
#include "common/simd.h"
#include "emd/cloud.h"
#include "emd/scan.h"

namespace pcaug::emd {
namespace {

class Objects {
 public:
  Objects(const Cloud& cloud, bool searched)
      : cloud_(cloud), n_(cloud.size()), shift_(get_block_shift(n_, n_ <= 2048 ? 4 : 5)),
        padded_(round_up(n_, std::max(1 << shift_, kSweepStep))), axes_(3 * padded_),
        price_(padded_), tilt_(padded_), table_(searched ? new BlockTable : nullptr) {
    std::fill(price_ + n_, price_ + padded_, kPaddingPrice);
    for (int j = 0; j < n_; ++j)
      for (int axis = 0; axis < 3; ++axis) axes_[axis * padded_ + j] = cloud[j][axis];
    if (!table_) return;
    // Empty blocks fill the last vector.
    for (int block = 0; block < round_up(blocks(), kWidestVector); ++block)
      table_->fit_box(block, cloud.data(), block << shift_, std::min((block + 1) << shift_, n_));
  }

  int padded() const { return padded_; }
  int blocks() const { return padded_ >> shift_; }
  int block_of(int j) const { return j >> shift_; }
  int32_t* prices() const { return price_; }

  Market market(const Cloud& bidders) const {
    return {bidders[0].data(), axes_, axes_ + padded_, axes_ + 2 * padded_, price_, tilt_,
            table_.get(), blocks(), 1 << shift_};
  }

  // The floors must be lifted again afterwards.
  void fit_slopes(const Cloud& bidders, const std::vector<int>& holder, bool squared) {
    for (int block = 0; block <= block_of(n_ - 1); ++block) {
      const int begin = block << shift_, end = std::min(begin + (1 << shift_), n_);
      table_->fit_slope(block, cloud_.data(), begin, end, squared, [&](int j) { return bidders[holder[j]]; });
      for (int j = begin; j < end; ++j) tilt_[j] = table_->get_tilt(block, cloud_[j]);
    }
  }

 private:
  const Cloud& cloud_;
  const int n_, shift_, padded_;
  Scratch<float> axes_;
  Scratch<int32_t> price_, tilt_;
  const std::unique_ptr<BlockTable> table_;
};

}  // namespace
}  // namespace pcaug::emd
