#include <cstdlib>
#include <stdexcept>
#include <string>

#include "common/kernels.h"

namespace pcaug {

extern const Kernels baseline, avx2, avx512;

static const Kernels& choose() {
  const char* variable = std::getenv("PCAUG_MAX_ISA");
  const std::string cap = variable && *variable ? variable : "avx512";
  if (cap != "avx512" && cap != "avx2" && cap != "baseline")
    throw std::invalid_argument("PCAUG_MAX_ISA must be avx512, avx2 or baseline, not " + cap);
#ifdef PCAUG_X86
  if (cap == "avx512" && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    return avx512;
  if (cap != "baseline" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return avx2;
#endif
  return baseline;
}

const Kernels& kernels() {
  static const Kernels& chosen = choose();
  return chosen;
}

}  // namespace pcaug
