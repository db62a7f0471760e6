// The matcher on a CPU: one thread leads each pair, and threads that have none help.
#include "emd/ladder.h"
#include "emd/pair.h"
#include "emd/solvers.h"

namespace pcaug::emd {
namespace {

// In points: below these, sorting the clouds takes longer than it saves.
constexpr int kMostWithoutLadder = 128, kMostUnsorted = 1024;

// Runs the schedule to its end, and returns each object's bidder.
std::vector<int> run_auction(Auction& auction, bool climb, const Setting& setting, Schedule& schedule) {
  if (climb) {
    Ladder::run_first_phase(auction, setting, schedule);
  } else {
    auction.open_phase();
    auction.bid(schedule.eps, schedule.leftover);
  }
  while (!setting.workers.stopped()) {
    const auto [cost, bound] = auction.settle();
    schedule.judge(cost, bound);
    if (schedule.done) break;
    if (schedule.bidding) {
      // Where hardly anybody was outbid, eps is still too large to matter.
      if (auction.was_uncontested()) schedule.hurry(double(bound) / auction.size() - kCostBias);
      auction.open_phase();
      auction.bid(schedule.eps, schedule.leftover);
    } else {
      auction.bid(schedule.eps, schedule.leftover, auction.bids_before_paths(schedule.eps));
      while (auction.free_bidders() > schedule.leftover && !setting.workers.stopped()) auction.augment();
    }
  }
  return auction.holders();
}

// Returns each point of b's partner in a.
std::vector<int> match_clouds(const Cloud& a, const Cloud& b, const Frame& frame, const Setting& setting,
                              Schedule& schedule) {
  const int n = a.size();
  const bool climb = n > kMostWithoutLadder && !is_near_copy(a, b, setting.squared, frame);
  if (!climb && n <= kMostUnsorted) {
    Auction auction(a, b, false, setting);
    return run_auction(auction, false, setting, schedule);
  }
  TreeOrder trees[] = {TreeOrder(a), TreeOrder(b)};
  setting.crew.share(2, [&](int side) { trees[side].build(); });
  const std::vector<int> &from_a = trees[0].order(), &from_b = trees[1].order();
  const Cloud sorted_a = reordered(a, from_a), sorted_b = reordered(b, from_b);
  Auction auction(sorted_a, sorted_b, true, setting);
  const std::vector<int> holder = run_auction(auction, climb, setting, schedule);
  std::vector<int> partner(n);
  for (int j = 0; j < n; ++j) partner[from_b[j]] = from_a[holder[j]];
  return partner;
}

void solve_pair(const Problem& problem, int64_t pair, const Setting& setting) {
  const Frame frame = frame_of(problem, pair, problem.points);
  std::vector<int> partner(problem.points);
  std::iota(partner.begin(), partner.end(), 0);
  Schedule schedule{};
  // A cloud and its copy are already matched.
  if (frame.finite && std::any_of(partner.begin(), partner.end(), [&](int i) { return problem.differs(pair, i); })) {
    const Cloud a = placed(problem, problem.a, pair, frame), b = placed(problem, problem.b, pair, frame);
    schedule.begin(problem, frame);
    judge_own_order(a, b, problem.squared, schedule);
    if (!schedule.done) partner = match_clouds(a, b, frame, setting, schedule);
  }
  for (int j = 0; j < problem.points; ++j) problem.write_match(pair, partner[j], j, frame.finite);
  problem.write(problem.gap, pair, frame.finite ? schedule.gap : NAN);
}

}  // namespace

void solve_cpu(const Problem& problem, Workers& workers) {
  Crews crews(workers.threads());
  const int helpers = problem.points >= kSharedFrom ? workers.threads() - 1 : 0;
  // Tasks start in order, so a thread turns helper only once every pair has been taken.
  workers.run(problem.pairs + helpers, [&](int64_t task) {
    if (task >= problem.pairs) return crews.help(problem.pairs, workers);
    const Crews::Lead lead(crews);
    solve_pair(problem, task, {problem.squared, workers, lead.crew()});
  });
}

}  // namespace pcaug::emd
