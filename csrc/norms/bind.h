#pragma once

#include "common/binding.h"
#include "norms/cpu.h"

namespace pcaug {

inline norms::Layer norm_layer(const Array<>& x, const Array<float>& weight, const Array<float>& bias,
                               const Array<float>& used, const Array<float>& sums, float slope, bool own_statistics) {
  return {x.data(), weight.data(), bias.data(), used.data(), sums.data(), int64_t(x.size() / weight.size()),
          int(weight.size()), int(sums.shape(0)), slope, x.itemsize() == 2, own_statistics};
}

inline void normalise(const norms::Forward& job, [[maybe_unused]] const Array<>& x, uintptr_t launch) {
#ifdef PCAUG_CUDA
  if (on_gpu(x)) return norms::normalise_cuda(job, x.device_id(), launch);
#endif
  norms::normalise_cpu(job, launch);
}

inline void bind_norms(nb::module_& m) {
  using Floats = Array<float>;
  m.def("norm_parts", [](int64_t rows, int channels) { return norms::parts_for(rows, channels); });
  m.def("normalise", [](Array<> x, Floats weight, Floats bias, Floats used, Floats sums, float slope, Floats mean,
                        Floats variance, float eps, Floats running_mean, Floats running_variance, Array<> batches,
                        Floats offset, float momentum, float unbias, Array<> y, uintptr_t launch) {
    const norms::Running running{or_null(running_mean), or_null(running_variance),
                                 static_cast<int64_t*>(batches.data()), momentum, unbias};
    normalise({norm_layer(x, weight, bias, used, sums, slope, mean.size() == 0), or_null(mean), or_null(variance),
               or_null(offset), eps, running, y.data()}, x, launch);
  });
  m.def("normalise_frozen", [](Array<> x, Floats weight, Floats bias, Floats mean, Floats variance, Floats offset,
                               float eps, float slope, Array<> y, uintptr_t launch) {
    const int channels = weight.size();
    const int64_t rows = x.size() / channels;
    const norms::Layer layer{x.data(), weight.data(), bias.data(), nullptr, nullptr, rows, channels,
                             norms::parts_for(rows, channels), slope, x.itemsize() == 2, false};
    normalise({layer, mean.data(), variance.data(), or_null(offset), eps, {}, y.data()}, x, launch);
  });
  m.def("normalise_gradient", [](Array<> x, Floats weight, Floats bias, Floats used, Floats sums, float slope,
                                 bool own_statistics, Array<> upstream, Array<> to_x, Floats to_channels,
                                 uintptr_t launch) {
    const norms::Backward job{norm_layer(x, weight, bias, used, sums, slope, own_statistics), upstream.data(),
                              to_x.data(), to_channels.data()};
#ifdef PCAUG_CUDA
    if (on_gpu(x)) return norms::normalise_gradient_cuda(job, x.device_id(), launch);
#endif
    norms::normalise_gradient_cpu(job, launch);
  });
}

}  // namespace pcaug
