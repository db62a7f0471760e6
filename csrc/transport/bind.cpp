#include "common/binding.h"
#include "transport/problem.h"

namespace pcaug {

// `points` is [B, N, 3] if `offsets` is empty, and otherwise [T, 3].
static transport::Side make_side(const Array<>& points, const Array<>& offsets) {
  if (offsets.size() == 0) return {{points.data(), uint32_t(points.shape(0))}, nullptr, int(points.shape(1))};
  return {{points.data(), uint32_t(offsets.size() - 1)}, static_cast<const int64_t*>(offsets.data()), 0};
}

void bind_transport(nb::module_& m) {
  m.def("get_max_flow_count", transport::get_max_flow_count);
  m.def("transport", [](Array<> a, Array<> b, Array<> a_offsets, Array<> b_offsets, Array<> cost,
                        Array<int64_t, nb::ndim<2>> index, Array<> mass, Array<> distance, double tolerance,
                        bool squared, bool crossed, int threads) {
    transport::Problem problem{make_side(a, a_offsets), make_side(b, b_offsets), int64_t(cost.size()),
                               a.dtype() == nb::dtype<double>(), squared, tolerance, cost.data(), {}};
    if (crossed) problem.a.clouds.run = problem.b.clouds.count;
    if (const size_t count = index.shape(1))
      problem.plans = {index.data(), index.data() + count, index.data() + 2 * count, mass.data(), distance.data()};
    run_on_cpu(threads, [&](Workers& workers) { transport::solve_cpu(problem, workers); });
  });
}

}  // namespace pcaug
