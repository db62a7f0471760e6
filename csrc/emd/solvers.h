#pragma once

#include <stddef.h>

#include "emd/problem.h"

namespace pcaug {
class Workers;
}

namespace pcaug::emd {

// Both solvers give a pair with a non-finite coordinate the identity, NaN distances and a NaN gap.
void solve_cpu(const Problem& problem, Workers& workers);

// Bytes of device memory that solve_cuda needs per pair: none when shared memory holds a pair.
size_t cuda_workspace(int points, int device);
void solve_cuda(const Problem& problem, void* workspace, size_t workspace_bytes, int device, uintptr_t stream);

// Why the kernel cannot run on this device; empty if it can.
const char* cuda_obstacle(int device);

}  // namespace pcaug::emd
