// Stands in for csrc/common/queue.cuh: a launch runs at once, under the shim.
#pragma once

#include "cuda_shim.h"

namespace pcaug {

extern "C" {
bool fast_tf32 = false;
}

struct Queue {
  Queue(int, uintptr_t) {}

  template <class... Parameters, class... Arguments>
  void run(void (*kernel)(Parameters...), int64_t blocks, int threads, int shared_bytes,
           const Arguments&... arguments) const {
    if (shared_bytes > 64 * 1024) std::fputs("shim: too much shared memory\n", stderr), std::abort();
    shim::launch(blocks, threads, shared_bytes, blocks, [&] { kernel(arguments...); });
  }

  // So few that small inputs meet the launch shapes of large ones too.
  int multiprocessors() const { return 2; }
  bool has_fast_tf32() const { return fast_tf32; }
};

}  // namespace pcaug
