// Drives the transport solver for the sanitizers to watch, and checks each plan's marginals.
#include <cstdio>
#include <random>

#include "common/dispatch.cpp"
#include "emd/scan_simd.h"
#include "transport/cpu.cpp"

// The solver uses only the scans, so the other routines are not compiled.
const pcaug::Kernels pcaug::baseline{"baseline", kScans<false>, kScans<true>};

using namespace pcaug;

enum Family { kOrdinary, kMostlyOnePoint, kLattice, kSharedOutlier, kDistant, kSubset, kNonFinite, kFamilyCount };

// Returns one cloud of each family.
std::vector<float> make_clouds(int point_count, bool is_second, std::mt19937& rng) {
  std::normal_distribution<float> normal;
  std::vector<float> coordinates;
  for (int family = 0; family < kFamilyCount; ++family) {
    for (int k = 0; k < 3 * point_count; ++k) {
      float x = normal(rng);
      if (family == kMostlyOnePoint && k / 3 % 8 != 0) x = is_second;
      if (family == kLattice) x = std::round(x);
      if (family == kSharedOutlier && k < 3) x += 1000;
      if (family == kDistant && is_second) x += 1000;
      if (family == kSubset) x = std::sin(k);
      if (family == kNonFinite && k == 2) x = NAN;
      coordinates.push_back(x);
    }
  }
  return coordinates;
}

// `rows` holds each flow's point. The last cloud is not finite, so it has no plan.
bool has_uniform_marginal(const std::vector<int64_t>& rows, const std::vector<float>& masses, int point_count) {
  std::vector<double> totals(kNonFinite * point_count);
  for (size_t k = 0; k < rows.size(); ++k) totals[rows[k]] += masses[k];
  const auto is_uniform = [&](double total) { return std::abs(total * point_count - 1) < 1e-6; };
  return std::all_of(totals.begin(), totals.end(), is_uniform);
}

bool check_solver(int n, int m, double tolerance, bool squared, std::mt19937& rng) {
  const std::vector<float> a = make_clouds(n, false, rng), b = make_clouds(m, true, rng);
  std::vector<int64_t> b_offsets;
  for (int k = 0; k <= kFamilyCount; ++k) b_offsets.push_back(k * m);
  const size_t flow_count = kFamilyCount * transport::get_max_flow_count(n, m);
  std::vector<int64_t> pairs(flow_count), a_rows(flow_count), b_rows(flow_count);
  std::vector<float> costs(kFamilyCount), masses(flow_count), distances(flow_count);
  const transport::Plans plans{pairs.data(), a_rows.data(), b_rows.data(), masses.data(), distances.data()};
  Workers workers(2);
  transport::solve_cpu({{{a.data()}, nullptr, n}, {{b.data()}, b_offsets.data(), 0}, kFamilyCount, false, squared,
                        tolerance, costs.data(), plans}, workers);
  return has_uniform_marginal(a_rows, masses, n) && has_uniform_marginal(b_rows, masses, m) &&
         std::isnan(costs[kNonFinite]);
}

// The solver seldom has enough flows to cancel cycles, so this starts from a complete graph.
bool check_cycle_cancellation(std::mt19937& rng) {
  constexpr int kSources = 23, kTargets = 17;
  std::vector<transport::Flow> flows;
  for (int k = 0; k < kSources * kTargets; ++k)
    flows.push_back({k / kTargets, k % kTargets, transport::Mass(1 + rng() % 4), int32_t(rng() % 100)});
  const auto sum_flows = [&] {
    std::vector<int64_t> marginals(kSources + kTargets);
    int64_t cost = 0;
    for (const transport::Flow& flow : flows) {
      marginals[flow.source] += flow.mass;
      marginals[kSources + flow.target] += flow.mass;
      cost += flow.mass * flow.cost;
    }
    return std::pair(marginals, cost);
  };
  const auto before = sum_flows();
  Workers workers(1);
  transport::cancel_cycles(flows, kSources, kTargets, workers);
  const auto after = sum_flows();
  return flows.size() < kSources + kTargets && after.first == before.first && after.second < before.second;
}

int main() {
  std::mt19937 rng(0);
  int failure_count = !check_cycle_cancellation(rng);
  // The last sizes have coarser levels and skipped blocks.
  for (const auto& [n, m] : {std::pair(1, 2), {2, 2}, {3, 700}, {33, 32}, {130, 260}, {523, 301}})
    failure_count += !check_solver(n, m, n < 100 ? 1e-4 : 0.02, m % 2, rng);
  std::printf("%d failures\n", failure_count);
}
