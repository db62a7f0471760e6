#include "common/queue.cuh"
#include "norms/kernel.cuh"

namespace pcaug::norms {

// Calls launch(T, Pack) with the layer's type, and the widest pack that all arrays allow.
template <class Launch, class... Others> static void dispatch(const Layer& layer, const Launch& launch, const Others*... others) {
  if (packs_by_four(layer.channels, layer.x, layer.weight, layer.bias, layer.used, layer.sums, others...))
    layer.bfloat16 ? launch(Bfloat16{}, Pack<4>{}) : launch(float{}, Pack<4>{});
  else
    layer.bfloat16 ? launch(Bfloat16{}, Pack<1>{}) : launch(float{}, Pack<1>{});
}

void normalise_cuda(const Forward& job, int device, uintptr_t stream) {
  const Queue queue(device, stream);
  const Layer& layer = job.layer;
  const int64_t blocks = slabs(layer.channels, layer.parts);
  dispatch(layer, [&](auto type, auto pack) {
    using T = decltype(type);
    constexpr int N = sizeof pack / sizeof(float);
    if (layer.own_statistics && layer.parts > 1) queue.run(sum_parts<T, N>, blocks, kThreads, 0, layer);
    queue.run(normalise_kernel<T, N>, blocks, kThreads, 0, job);
  }, job.mean, job.variance, job.running.mean, job.running.variance, job.offset, job.y);
}

void normalise_gradient_cuda(const Backward& job, int device, uintptr_t stream) {
  const Queue queue(device, stream);
  const int64_t blocks = slabs(job.layer.channels, job.layer.parts);
  dispatch(job.layer, [&](auto type, auto pack) {
    using T = decltype(type);
    constexpr int N = sizeof pack / sizeof(float);
    if (job.layer.parts > 1) queue.run(sum_gradient_parts<T, N>, blocks, kThreads, 0, job);
    queue.run(normalise_gradient_kernel<T, N>, blocks, kThreads, 0, job);
  }, job.upstream, job.to_x, job.to_channels);
}

}  // namespace pcaug::norms
