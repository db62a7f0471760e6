#include "common/binding.h"

namespace pcaug {

void bind_sampling(nb::module_& m) {
  m.def("farthest", [](Array<float> points, Array<> start, Array<int64_t> index, Array<int32_t> workspace,
                       uintptr_t launch) {
    const sampling::Farthest job{points.data(), start.size() ? static_cast<int64_t*>(start.data()) : nullptr,
                                 index.data(), int(points.shape(1)), int(index.shape(1))};
#ifdef PCAUG_CUDA
    if (on_gpu(points))
      return sampling::farthest_cuda(job, points.shape(0), workspace.data(), points.device_id(), launch);
#endif
    run_on_cpu(launch, [&](Workers& workers) {
      workers.run(points.shape(0), [&](int64_t cloud) { kernels().farthest(job, cloud, Interrupt::of(workers)); });
    });
  });
}

}  // namespace pcaug
