// Transport between clouds of any two sizes, with one thread for each pair.
#include "transport/problem.h"
#include "transport/shortcuts.h"
#include "transport/solver.h"

namespace pcaug::transport {
namespace {

// What the steps of one pair share. `problem` has that pair alone, and `points` is the size of its `a`.
struct Context {
  emd::Problem problem;
  emd::Frame frame;
  Workers& workers;
};

emd::Problem resize_problem(emd::Problem problem, int point_count) {
  problem.points = point_count;
  return problem;
}

std::vector<Flow> reverse_flows(std::vector<Flow> flows) {
  for (Flow& flow : flows) std::swap(flow.source, flow.target);
  return flows;
}

std::vector<int> get_tree_order(const emd::Cloud& cloud) {
  emd::TreeOrder tree(cloud);
  tree.build();
  return tree.order();
}

std::vector<Flow> find_plan_by_auction(const emd::Cloud& a, const emd::Cloud& b, const Context& context) {
  const int n = a.size(), m = b.size();
  // The larger cloud holds the sources, so that bids choose among the fewer points.
  if (n < m) return reverse_flows(find_plan_by_auction(b, a, context));
  const emd::Problem problem = resize_problem(context.problem, n);
  if (m == 1 || accepts_any_plan(a, b, problem, context.frame)) return build_sequential_plan(n, m);

  const bool needs_sorting = n > Solver::kMaxUnsorted;
  const std::vector<int> a_order = needs_sorting ? get_tree_order(a) : list_indices(n);
  const std::vector<int> b_order = needs_sorting ? get_tree_order(b) : list_indices(m);
  const int64_t total_mass = std::lcm<int64_t>(n, m);
  const WeightedCloud sources{emd::reordered(a, a_order), std::vector<Mass>(n, total_mass / n)};
  const WeightedCloud targets{emd::reordered(b, b_order), std::vector<Mass>(m, total_mass / m)};
  std::vector<Flow> plan = Solver(problem, context.frame, total_mass, context.workers).solve(sources, targets);
  for (Flow& flow : plan) {
    flow.source = a_order[flow.source];
    flow.target = b_order[flow.target];
  }
  return plan;
}

// By the triangle inequality, an optimal plan for distances leaves shared mass where it is. If b is a
// subset of a, what remains is the transport of a's other points to b, which keeps the bound. Its unit
// of mass is the same, because gcd(n - m, m) = gcd(n, m).
std::vector<Flow> find_plan(const emd::Cloud& a, const emd::Cloud& b, const Context& context) {
  const int n = a.size(), m = b.size();
  if (n < m) return reverse_flows(find_plan(b, a, context));
  const std::optional<Subset> subset = context.problem.squared ? std::nullopt : find_subset(a, b);
  if (!subset) return find_plan_by_auction(a, b, context);

  emd::Cloud others;
  for (int i : subset->others) others.push_back(a[i]);
  std::vector<Flow> plan;
  if (n > m) plan = find_plan_by_auction(others, b, context);
  for (Flow& flow : plan) flow.source = subset->others[flow.source];
  for (int j = 0; j < m; ++j) plan.push_back({subset->copies[j], j, Mass(m / std::gcd(n, m))});
  return plan;
}

emd::Problem select_pair(const Problem& problem, int64_t pair_index) {
  const size_t row_bytes = 3 * (problem.is_double ? sizeof(double) : sizeof(float));
  emd::Problem pair{};
  pair.a.data = static_cast<const char*>(problem.a.clouds.data) + problem.a.get_first_row(pair_index) * row_bytes;
  pair.b.data = static_cast<const char*>(problem.b.clouds.data) + problem.b.get_first_row(pair_index) * row_bytes;
  pair.points = problem.a.get_size(pair_index);
  pair.is_double = problem.is_double;
  pair.squared = problem.squared;
  pair.tolerance = std::min(problem.tolerance, 1e6);
  return pair;
}

void solve_pair(const Problem& problem, int64_t pair_index, int64_t first_flow, Workers& workers) {
  const emd::Problem pair = select_pair(problem, pair_index);
  const int n = pair.points, m = problem.b.get_size(pair_index);
  const emd::Frame frame = emd::frame_of(pair, 0, m);
  if (!frame.finite) return pair.write(problem.cost, pair_index, NAN);

  const emd::Cloud a = emd::placed(pair, pair.a, 0, frame), b = emd::placed(resize_problem(pair, m), pair.b, 0, frame);
  std::vector<Flow> plan = find_plan(a, b, {pair, frame, workers});
  if (int64_t(plan.size()) > get_max_flow_count(n, m)) cancel_cycles(plan, n, m, workers);
  if (workers.stopped()) return;

  const Plans& plans = problem.plans;
  const int64_t a_row = problem.a.get_first_row(pair_index), b_row = problem.b.get_first_row(pair_index);
  const double unit_mass = 1.0 / std::lcm<int64_t>(n, m);
  double cost = 0;
  for (size_t k = 0; k < plan.size(); ++k) {
    const double mass = plan[k].mass * unit_mass, distance = pair.get_cost(0, plan[k].source, plan[k].target);
    cost += mass * distance;
    if (!plans.pair) continue;
    const int64_t index = first_flow + k;
    plans.pair[index] = pair_index;
    plans.a_row[index] = a_row + plan[k].source;
    plans.b_row[index] = b_row + plan[k].target;
    pair.write(plans.mass, index, mass);
    pair.write(plans.distance, index, distance);
  }
  pair.write(problem.cost, pair_index, cost);
}

}  // namespace

void solve_cpu(const Problem& problem, Workers& workers) {
  std::vector<int64_t> first_flows(problem.pair_count + 1);
  for (int64_t k = 0; k < problem.pair_count; ++k)
    first_flows[k + 1] = first_flows[k] + get_max_flow_count(problem.a.get_size(k), problem.b.get_size(k));
  workers.run(problem.pair_count, [&](int64_t k) { solve_pair(problem, k, first_flows[k], workers); });
}

}  // namespace pcaug::transport
