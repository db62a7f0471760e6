#include "common/queue.cuh"
#include "edges/kernel.cuh"

namespace pcaug::edges {

template <class... T> static bool packs(const Graph& graph, const T*... others) {
  return packs_by_four(graph.channels, graph.source, graph.weight, graph.own, others...);
}

void pool_cuda(const Pool& job, int device, uintptr_t stream) {
  const Queue queue(device, stream);
  const norms::Moments& moments = job.moments;
  const auto kernel = packs(job.graph, job.sign, job.extreme, moments.sums, moments.mean)
                          ? job.graph.weight ? pool_kernel<4, true> : pool_kernel<4, false>
                          : job.graph.weight ? pool_kernel<1, true> : pool_kernel<1, false>;
  queue.run(kernel, norms::slabs(moments.channels, moments.parts), kThreads, 0, job);
  if (moments.sums) queue.run(norms::join_parts_kernel<1>, norms::slabs(moments.channels, 1), kThreads, 0, moments);
}

void pool_gradient_cuda(const PoolGradient& job, int device, uintptr_t stream) {
  const auto kernel = packs(job.graph, job.extreme, job.upstream, job.mean, job.to_mean, job.to_variance, job.to_source,
                            job.to_weight, job.to_own)
                          ? job.graph.weight ? pool_gradient_kernel<4, true> : pool_gradient_kernel<4, false>
                          : job.graph.weight ? pool_gradient_kernel<1, true> : pool_gradient_kernel<1, false>;
  const int parts = divide_up(job.graph.clouds * job.graph.centres, kCentres);
  Queue(device, stream).run(kernel, norms::slabs(job.graph.channels, parts), kThreads, 0, job, parts);
}

}  // namespace pcaug::edges
