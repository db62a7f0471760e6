#include "common/queue.cuh"
#include "products/kernel.cuh"

namespace pcaug::products {

void pool_cuda(const Pool& job, bool tf32, int device, uintptr_t stream) {
  const Queue queue(device, stream);
  const Pooled& p = job.product;
  const auto lead = tf32 ? lead_pieces<kTf32> : queue.has_fast_tf32() ? lead_pieces<kSplitTf32> : lead_pieces<kFloat32>;
  queue.run(lead, divide_up(p.groups * job.pieces, 4) * divide_up(p.outputs, kOutputsPerTile), 4 * kWarp, 0, job);
  if (p.centre) {
    queue.run(project_gram, divide_up(p.outputs, kSpreadRows) * divide_up(p.depth, 4 * kWarp), 4 * kWarp, 0, job);
    queue.run(project_moments, p.outputs, kThreads, 0, job);
  }
  queue.run(join_pieces, divide_up(p.groups * p.outputs, kThreads), kThreads, 0, job);
}

void pool_gradient_cuda(const PoolGradient& job, int device, uintptr_t stream) {
  const Queue queue(device, stream);
  const Pooled& p = job.product;
  queue.run(gradient_to_rows, divide_up(p.groups * p.size, kWarps), kThreads, 0, job);
  queue.run(gradient_to_weight, p.outputs, kWarp * lesser<int64_t>(kWarp, 1 + p.groups / 8), 0, job);
}

}  // namespace pcaug::products
