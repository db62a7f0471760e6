// The table of vectorised CPU routines; one exists per instruction set.
#pragma once

#include "edges/edges.h"
#include "edges/maxima.h"
#include "emd/scan.h"
#include "neighbours/neighbours.h"
#include "norms/norms.h"
#include "packed/packed.h"
#include "products/products.h"
#include "sampling/sampling.h"

namespace pcaug {

struct Kernels {
  const char* name;
  emd::Scans euclidean, squared;
  products::Routines products;
  neighbours::Routines neighbours;
  edges::Routines edges;
  edges::MaximumRoutines maxima;
  sampling::Routine* farthest;
  norms::Routines norms;
  const packed::Routines* packed;
};

// The widest set that this processor runs, capped by the variable PCAUG_MAX_ISA.
const Kernels& kernels();

}  // namespace pcaug
