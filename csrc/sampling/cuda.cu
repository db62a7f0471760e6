#include "common/queue.cuh"
#include "sampling/kernel.cuh"

namespace pcaug::sampling {

void farthest_cuda(const Farthest& job, int64_t clouds, int32_t* workspace, int device, uintptr_t stream) {
  const int held = job.count <= 2048 ? 4 : 8;
  const int threads = lesser(1024, round_up(divide_up(job.count, held), kWarp));
  Queue(device, stream).run(held == 4 ? farthest_kernel<4> : farthest_kernel<8>, clouds, threads, 0, job, workspace);
}

}  // namespace pcaug::sampling
