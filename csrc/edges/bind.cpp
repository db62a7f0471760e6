#include "common/binding.h"

namespace pcaug {

using Floats = Array<float>;

static edges::Graph graph(const Floats& source, const Array<int64_t>& index, const float* weight,
                          const Floats& own) {
  return {source.data(), index.data(), weight, or_null(own), int64_t(source.shape(0)),
          int(source.shape(1)), int(index.shape(1)), int(index.shape(2)), int(source.shape(2))};
}

static void bind_maxima(nb::module_& m) {
  m.def("edge_maximum", [](Floats source, Array<int64_t> index, Floats own, Floats weight, Floats best,
                           Array<int32_t> winner, int threads) {
    const edges::Maximum job{graph(source, index, nullptr, own), or_null(weight), best.data(), winner.data(),
                             int(best.shape(2))};
    const auto routine = job.weight ? kernels().maxima.product : kernels().maxima.difference;
    run_ranges(threads, job.graph.clouds * job.graph.centres, threads,
               [&](int64_t, int64_t begin, int64_t end) { routine(job, begin, end); });
  });
  m.def("edge_maximum_gradient", [](Floats source, Array<int64_t> index, Floats own, Floats weight, Floats upstream,
                                    Array<int32_t> winner, Floats to_source, Floats to_own, Floats to_weight,
                                    int threads) {
    const edges::Graph shared = graph(source, index, nullptr, own);
    const auto routine = weight.size() ? kernels().maxima.product_gradient : kernels().maxima.difference_gradient;
    // Whole clouds per task, since their centres add to the same sources. Each has its own `to_weight`.
    run_ranges(threads, shared.clouds, to_weight.shape(0), [&](int64_t part, int64_t begin, int64_t end) {
      routine({shared, weight.data(), upstream.data(), winner.data(), to_source.data(), to_own.data(),
               to_weight.data() + part * weight.size(), int(upstream.shape(2))},
              begin * shared.centres, end * shared.centres);
    });
  });
}

void bind_edges(nb::module_& m) {
  bind_maxima(m);
  m.attr("CENTRES_PER_BLOCK") = edges::kCentres;
  m.def("pool_edges", [](Floats source, Array<int64_t> index, Floats weight, Floats own, Floats sign,
                         Floats extreme, Floats sums, Floats mean, Floats variance, uintptr_t launch) {
    const norms::Moments moments{or_null(sums), or_null(mean), or_null(variance), int64_t(index.size()),
                                 int(sums.shape(0)), int(source.shape(2))};
    const edges::Pool job{graph(source, index, or_null(weight), own), sign.data(), extreme.data(), moments};
#ifdef PCAUG_CUDA
    if (on_gpu(source)) return edges::pool_cuda(job, source.device_id(), launch);
#endif
    run_ranges(launch, job.graph.clouds * job.graph.centres, moments.parts,
               [&](int64_t part, int64_t begin, int64_t end) { kernels().edges.pool(job, part, begin, end); });
    if (moments.sums) join_parts(moments);
  });
  m.def("pool_edges_gradient", [](Floats source, Array<int64_t> index, Floats weight, Floats own, Floats extreme,
                                  Floats upstream, Floats mean, Floats to_mean, Floats to_variance, Floats to_source,
                                  Floats to_weight, Floats to_own, uintptr_t launch) {
    const edges::PoolGradient job{graph(source, index, or_null(weight), own), extreme.data(), upstream.data(), mean.data(),
                                  to_mean.data(), to_variance.data(), 1.0f / index.size(), to_source.data(),
                                  or_null(to_weight), or_null(to_own)};
#ifdef PCAUG_CUDA
    if (on_gpu(source)) return edges::pool_gradient_cuda(job, source.device_id(), launch);
#endif
    // A whole cloud per task, since its centres add to the same sources.
    run_ranges(launch, job.graph.clouds * job.graph.centres, job.graph.clouds,
               [&](int64_t, int64_t begin, int64_t end) { kernels().edges.pool_gradient(job, begin, end); });
  });
}

}  // namespace pcaug
