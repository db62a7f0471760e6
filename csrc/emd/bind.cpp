#include "common/binding.h"
#include "emd/solvers.h"

namespace pcaug {

void bind_emd(nb::module_& m) {
  m.attr("MAX_POINTS") = emd::kMaxPoints;
  m.def("match", [](Array<nb::ndim<3>> a, Array<nb::ndim<3>> b, Array<int64_t> index, Array<> distance,
                    Array<> gap, double tolerance, bool squared, bool crossed, Array<> workspace,
                    uintptr_t launch) {
    const emd::Problem problem{{a.data(), uint32_t(a.shape(0)), crossed ? uint32_t(b.shape(0)) : 1},
                               {b.data(), uint32_t(b.shape(0))},
                               index.data(), distance.data(), gap.data(),
                               int64_t(gap.shape(0)), int(a.shape(1)),
                               a.dtype() == nb::dtype<double>(), squared, tolerance};
#ifdef PCAUG_CUDA
    if (on_gpu(a)) return emd::solve_cuda(problem, workspace.data(), workspace.size(), a.device_id(), launch);
#endif
    run_on_cpu(launch, [&](Workers& workers) { emd::solve_cpu(problem, workers); });
  });
#ifdef PCAUG_CUDA
  m.def("cuda_obstacle", emd::cuda_obstacle);
  m.def("match_workspace", emd::cuda_workspace);
#endif
}

}  // namespace pcaug
