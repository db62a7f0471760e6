// The auction between two clouds on a CPU. Between sorted clouds its bids skip blocks of objects.
#pragma once

#include <optional>

#include "common/kernels.h"
#include "common/parallel.h"
#include "emd/crew.h"
#include "emd/multiscale.h"
#include "emd/objects.h"

namespace pcaug::emd {
namespace {

constexpr int kSharedFrom = 4096;  // points; below, waking threads costs about what it saves

// What all auctions of one pair share.
struct Setting {
  bool squared;
  Workers& workers;
  Crew& crew;
};

class Auction {
 public:
  Auction(const Cloud& a, const Cloud& b, bool sorted, const Setting& setting)
      : a_(a), b_(b), n_(a.size()), squared_(setting.squared), workers_(setting.workers), crew_(setting.crew),
        scans_(squared_ ? kernels().squared : kernels().euclidean), objects_(b, sorted && n_ > kMostTabulated),
        market_(objects_.market(a)), price_(objects_.prices()), owner_(n_), holder_(n_), queue_(n_),
        liked_(n_), cost_(n_), least_(n_, kCostBias), round_(most_seats(n_)),
        touched_(std::max<int>(round_.size(), objects_.blocks())), paths_(2 * objects_.padded()) {
    std::iota(holder_.begin(), holder_.end(), 0);
  }

  // Takes over the prices and the matching of the settled auction between the coarsened clouds.
  void start_from(const Auction& coarse) {
    for (int j = 0; j < n_; ++j) {
      price_[j] = get_inherited_price(j, coarse.n_, [&](int family) {
        const int i = coarse.holder_[family];
        return coarse.least_[i] - int32_t(cost_between(coarse.a_[i], b_[j], squared_));
      });
      holder_[j] = get_inherited_holder(j, coarse.holder_[j / kFamily], n_);
    }
    warm_ = true;
    const int32_t cheapest = *std::min_element(price_, price_ + n_);
    for (int j = 0; j < n_; ++j) price_[j] = normalize_price(price_[j], cheapest);
  }

  // Frees every bidder.
  void open_phase() {
    std::fill(owner_.begin(), owner_.end(), kNobody);
    const int stride = get_queue_stride(n_);
    for (int k = 0, i = 0; k < n_; ++k, i += stride - (i + stride < n_ ? 0 : n_)) queue_[k] = i;
    head_ = 0;
    free_ = n_;
    bids_ = 0;
    // A first phase from prices of zero may be the only one, and too short to repay a table.
    if (warm_ && n_ <= kMostTabulated && !market_.costs) tabulate();
    warm_ = true;
    searching_ = market_.table;
    saved_ = most_saved();
    if (!searching_) return;
    for (int j = 0; j < n_; ++j) liked_[holder_[j]] = j;
    objects_.fit_slopes(a_, holder_, squared_);
    std::iota(touched_.begin(), touched_.end(), 0);
    scans_.lift(market_, touched_.data(), objects_.blocks());
  }

  // Takes bids until at most `leftover` bidders are free; false if about `budget` were too few.
  bool bid(int32_t eps, int leftover, int64_t budget = INT64_MAX) {
    for (int unpolled = 0; free_ > leftover;) {
      if (budget <= 0) return false;
      const int count = searching_ || n_ >= kSharedFrom ? run_large_round(eps) : run_small_round(eps);
      budget -= count;
      bids_ += count;
      if ((unpolled += count) < kBidsPerPoll) continue;
      if (workers_.stopping()) break;
      unpolled = 0;
    }
    return true;
  }

  int64_t bids_before_paths(int32_t eps) const { return get_bids_before_paths(n_, eps, searching_); }

  // Places the next free bidder along the shortest path to an unsold object.
  void augment() {
    int32_t *const length = paths_, *const previous = length + objects_.padded();
    std::fill_n(length, objects_.padded(), INT32_MAX);
    struct Reached { int object, previous; int32_t distance; };
    std::vector<Reached> reached;
    reached.reserve(n_);
    const int root = queue_[head_];
    int j = kNobody;
    int32_t distance = 0;
    for (int i = root;; i = owner_[j]) {
      if (reached.size() % 1024 == 0 && workers_.stopping()) return;
      j = scans_.relax(market_, i, j, distance - least_[i], length, previous);
      distance = length[j];
      if (owner_[j] == kNobody) break;
      // Priced out of the search until it ends.
      reached.push_back({j, previous[j], distance});
      price_[j] += kPaddingPrice;
      length[j] = INT32_MAX;
    }
    least_[root] += distance;
    for (const Reached& step : reached) {
      price_[step.object] += distance - step.distance - kPaddingPrice;
      least_[owner_[step.object]] += distance - step.distance;
      previous[step.object] = step.previous;
    }
    for (; j != kNobody; j = previous[j]) {
      owner_[j] = previous[j] == kNobody ? root : owner_[previous[j]];
      cost_[owner_[j]] = least_[owner_[j]] - price_[j];
    }
    head_ = queued(1);
    --free_;
  }

  int size() const { return n_; }
  const Cloud& bidders() const { return a_; }
  const Cloud& objects() const { return b_; }
  bool was_uncontested() const { return bids_ <= 1.4 * n_; }
  int free_bidders() const { return free_; }

  struct Sums { int64_t cost, bound; };  // biased, as Schedule::judge takes them

  // Completes the matching greedily, without disturbing the auction.
  Sums settle() {
    holder_ = owner_;
    std::vector<int> unsold;
    for (int j = 0; j < n_; ++j)
      if (owner_[j] == kNobody) unsold.push_back(j);
    for (int k = 0; k < free_; ++k) {
      const int i = queue_[queued(k)];
      int nearest = 0;
      float least = INFINITY;
      for (size_t slot = 0; slot < unsold.size(); ++slot) {
        const float square = cost_between(a_[i], b_[unsold[slot]], true);
        nearest = square < least ? slot : nearest;
        least = std::min(least, square);
      }
      holder_[unsold[nearest]] = i;
      cost_[i] = kCostBias + int32_t(0.5 + cost_between<double>(a_[i], b_[unsold[nearest]], squared_));
      unsold.erase(unsold.begin() + nearest);
    }
    Sums sums{};
    for (int i = 0; i < n_; ++i) {
      sums.cost += cost_[i];
      sums.bound += least_[i] - price_[i];
    }
    return sums;
  }

  // Each object's bidder, when last settled.
  const std::vector<int>& holders() const { return holder_; }

 private:
  static constexpr int kNobody = -1;
  static constexpr int kBidsPerPoll = 1024;
  static constexpr int kMostTabulated = 384;  // points; up to here a table of costs beats a search
  static constexpr int kFewestShared = 128;   // bids; fewer take less time than their data takes between cores

  // In larger rounds more choices collide, which is worth it only to keep other threads busy.
  static int most_seats(int n) { return std::max(n / (n >= kSharedFrom ? 16 : 64), kTogether); }

  // In a round all choose at the same prices, and then buy in turn. Both kinds return their size.
  int run_small_round(int32_t eps) {
    const int count = free_ >= kSweptTogether ? kSweptTogether : 1;
    Choice choices[kSweptTogether];
    for (int k = 0; k < count; ++k) choices[k].bidder = queue_[queued(k)];
    scans_.sweep(market_, choices, count);
    for (int k = 0; k < count; ++k) {
      if (outbid(choices[k])) scans_.sweep(market_, choices + k, 1);
      sell(choices[k], eps);
    }
    return count;
  }

  // Its size depends on the auction alone, so any number of threads gives the same result.
  int run_large_round(int32_t eps) {
    const int count = std::min(free_, seats_), parts = divide_up(count, kTogether);
    for (int k = 0; k < count; ++k) {
      round_[k].bidder = queue_[queued(k)];
      round_[k].object = liked_[round_[k].bidder];
    }
    int looked_at = 0;  // by the first part, which stands for all
    const auto choose_part = [&](int part) {
      const int blocks = choose(&round_[part * kTogether], std::min(kTogether, count - part * kTogether));
      if (part == 0) looked_at = blocks;
    };
    if (count >= kFewestShared) crew_.share(parts, std::ref(choose_part));
    else for (int part = 0; part < parts; ++part) choose_part(part);

    // Alike bidders spoil each other's choices, and are better served in small rounds.
    const bool crowded = 4 * sell_all(count, eps) > count;
    seats_ = std::clamp<int>(crowded ? count / 2 : seats_ + seats_ / 4, kSweptTogether, round_.size());
    if (searching_) {
      scans_.lift(market_, touched_.data(), count);
      // A sweep takes as long as a search that looks at just under half of the blocks.
      const int break_even = std::min(count, kTogether) * (objects_.blocks() / 2 - 4);
      saved_ = std::min(saved_ + break_even - looked_at, most_saved());
      searching_ = saved_ >= 0;
    }
    return count;
  }

  void tabulate() {
    costs_.emplace(n_ * objects_.padded());
    scans_.tabulate(market_, n_, *costs_);
    market_.costs = *costs_;
  }

  int most_saved() const { return 64 * objects_.blocks(); }

  // Returns the number of blocks looked at.
  int choose(Choice* choices, int count) const {
    if (searching_) return scans_.search(market_, choices, count);
    scans_.sweep(market_, choices, count);
    return count * objects_.blocks();
  }

  // Returns how many had to choose again.
  int sell_all(int count, int32_t eps) {
    int repeats = 0;
    for (int k = 0; k < count; ++k) {
      if (outbid(round_[k])) {
        choose(&round_[k], 1);
        ++repeats;
      }
      sell(round_[k], eps);
      liked_[round_[k].bidder] = round_[k].object;
      touched_[k] = objects_.block_of(round_[k].object);
    }
    return repeats;
  }

  int queued(int place) const { return head_ + place - (head_ + place < n_ ? 0 : n_); }

  int32_t value(const Choice& choice) const { return choice.cost + price_[choice.object]; }

  // Whether an earlier bidder of the round has made this choice too dear.
  bool outbid(const Choice& choice) const { return value(choice) > choice.rival; }

  void sell(const Choice& choice, int32_t eps) {
    const int i = choice.bidder, j = choice.object;
    cost_[i] = choice.cost;
    least_[i] = capped_rival(value(choice), choice.rival);
    price_[j] = least_[i] - choice.cost + eps;
    head_ = queued(1);
    // Written even when nobody is evicted: that branch could not be predicted.
    queue_[queued(free_ - 1)] = owner_[j];
    free_ -= owner_[j] == kNobody;
    owner_[j] = i;
  }

  const Cloud &a_, &b_;
  const int n_;
  const bool squared_;
  Workers& workers_;
  Crew& crew_;
  const Scans scans_;
  Objects objects_;
  Market market_;
  int32_t* const price_;
  std::vector<int> owner_, holder_;    // per object: in the running phase, and when last settled
  std::vector<int> queue_;             // a ring of free bidders
  std::vector<int> liked_;             // per bidder: its last choice
  std::vector<int32_t> cost_, least_;  // per bidder: its match's cost, its term of the bound
  std::vector<Choice> round_;
  std::vector<int> touched_;           // blocks whose prices have risen
  Scratch<int32_t> paths_;
  std::optional<Scratch<int32_t>> costs_;
  int head_ = 0, free_ = 0, seats_ = kTogether;
  int64_t bids_ = 0;        // in this phase
  bool searching_ = false;  // until a phase finds that sweeps would be faster
  bool warm_ = false;       // the prices are no longer all zero
  int saved_ = 0;           // blocks' worth of time, lately, by searching
};

}  // namespace
}  // namespace pcaug::emd
