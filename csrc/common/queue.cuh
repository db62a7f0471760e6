// Where kernels are launched. The test shim stands in for this file.
#pragma once

#include <stdint.h>

#include "common/runtime.cuh"

namespace pcaug {

class Queue {
 public:
  Queue(int device, uintptr_t stream) : guard_(device), device_(device), stream_(cudaStream_t(stream)) {}

  template <class... Parameters, class... Arguments>
  void run(void (*kernel)(Parameters...), int64_t blocks, int threads, int shared_bytes,
           const Arguments&... arguments) const {
    if (blocks == 0) return;
    if (shared_bytes > 48 * 1024)
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
    kernel<<<blocks, threads, shared_bytes, stream_>>>(arguments...);
    check(cudaGetLastError());
  }

  int multiprocessors() const { return attribute(cudaDevAttrMultiProcessorCount); }

  // Whether three TF32 products take less time than one in float32, as on data-centre chips.
  bool has_fast_tf32() const {
    const int major = attribute(cudaDevAttrComputeCapabilityMajor);
    return major >= 8 && major <= 10 && attribute(cudaDevAttrComputeCapabilityMinor) == 0;
  }

 private:
  int attribute(cudaDeviceAttr name) const {
    int value;
    check(cudaDeviceGetAttribute(&value, name, device_));
    return value;
  }

  const DeviceGuard guard_;
  const int device_;
  const cudaStream_t stream_;
};

}  // namespace pcaug
