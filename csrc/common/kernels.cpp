// Compiled once per instruction set, with PCAUG_ISA naming it.
#include "common/kernels.h"

#include "edges/maxima_simd.h"
#include "edges/simd.h"
#include "emd/scan_simd.h"
#include "neighbours/simd.h"
#include "norms/simd.h"
#include "products/simd.h"
#include "sampling/simd.h"

#define PCAUG_QUOTE(name) #name
#define PCAUG_NAME(name) PCAUG_QUOTE(name)

namespace pcaug {

extern const Kernels PCAUG_ISA = {PCAUG_NAME(PCAUG_ISA), kScans<false>, kScans<true>,
                                  kProducts, kNeighbours, kEdges, kMaxima, farthest, kNorms, &packed::PCAUG_ISA};

}  // namespace pcaug
