#include <cstdlib>
#include <string_view>

#include "common/runtime.cuh"
#include "emd/multiscale_kernel.cuh"
#include "emd/solvers.h"

namespace pcaug::emd {

static int shared_memory_limit(int device) {
  int bytes;
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  return bytes - round_up(sizeof(Control), 1024);
}

// Opt-in until `make gpu-check` has passed with the multiscale kernel.
static bool uses_multiscale_kernel(int points) {
  constexpr int kMinPoints = 2048;
  const char* const setting = std::getenv("PCAUG_CUDA_MULTISCALE");
  return points >= kMinPoints && setting && std::string_view(setting) == "1";
}

size_t cuda_workspace(int points, int device) {
  if (uses_multiscale_kernel(points)) return MultiscaleLayout(points).pair_bytes;
  const size_t bytes = Layout(points).bytes;
  return bytes <= size_t(shared_memory_limit(device)) ? 0 : bytes;
}

static int get_generation(int device) {
  int generation;
  check(cudaDeviceGetAttribute(&generation, cudaDevAttrComputeCapabilityMajor, device));
  return generation;
}

static void launch_exhaustive(const Problem& problem, char* workspace, int device, cudaStream_t stream) {
  const Layout layout(problem.points);
  const bool in_shared = cuda_workspace(problem.points, device) == 0;
  const MatchKernel kernel = match_kernel_for(problem.squared, in_shared);
  if (in_shared)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shared_memory_limit(device)));
  const int threads = lesser(max_threads(get_generation(device)), round_up(4 * problem.points, kWarp));
  kernel<<<problem.pairs, threads, in_shared ? layout.bytes : 0, stream>>>(problem, layout, workspace);
}

static void launch_multiscale(const Problem& problem, char* workspace, int device, cudaStream_t stream) {
  const MultiscaleKernel kernel = get_multiscale_kernel(problem.squared);
  // Bids read the objects through the L1 cache, which gets what shared memory does not reserve.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxL1));
  const int threads = get_multiscale_threads(get_generation(device));
  kernel<<<problem.pairs, threads, 0, stream>>>(problem, MultiscaleLayout(problem.points), workspace);
}

void solve_cuda(const Problem& problem, void* workspace, size_t workspace_bytes, int device, uintptr_t stream) {
  if (problem.pairs == 0) return;
  if (workspace_bytes < problem.pairs * cuda_workspace(problem.points, device))
    throw std::runtime_error("the matcher's workspace is too small: did PCAUG_CUDA_MULTISCALE change during the call?");
  const DeviceGuard guard(device);
  const auto launch = uses_multiscale_kernel(problem.points) ? launch_multiscale : launch_exhaustive;
  launch(problem, static_cast<char*>(workspace), device, cudaStream_t(stream));
  check(cudaGetLastError());
}

const char* cuda_obstacle(int device) {
  int count;
  cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) {
    const DeviceGuard guard(device);
    cudaFuncAttributes attributes;
    status = cudaFuncGetAttributes(&attributes, match_kernel_for(false, true));
  }
  cudaGetLastError();
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace pcaug::emd
