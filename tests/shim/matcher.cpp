// The matcher's kernel under the shim, behind a C interface.
#include "cuda_shim.h"

static int64_t rounds, bids, steps, distances;
#define PCAUG_COUNT_ROUND(count) if (threadIdx.x == 0) ++rounds, bids += count
#define PCAUG_COUNT_STEP() if (threadIdx.x == 0) ++steps
#ifndef SHIM_REAL_THREADS
#define PCAUG_COUNT_DISTANCES(count) distances += count
#endif

#include "emd/multiscale_kernel.cuh"

using namespace pcaug;

static void run_multiscale_kernel(const emd::Problem& problem, const emd::MultiscaleLayout& layout, int threads,
                                  int seed) {
  std::vector<char> workspace(problem.pairs * layout.pair_bytes, char(0xA5));
  shim::launch(problem.pairs, threads, 0, seed, [&] {
    emd::get_multiscale_kernel(problem.squared)(problem, layout, workspace.data());
  });
}

extern "C" void shim_match(const void* a, const void* b, int64_t* index, void* distance, void* gap,
                           int64_t* work, uint32_t a_count, uint32_t b_count, int crossed, int points,
                           int is_double, int squared, int threads, int in_shared, int multiscale, int seed,
                           double tolerance) {
  const int pairs = crossed ? a_count * b_count : a_count;
  const emd::Problem problem{{a, a_count, crossed ? b_count : 1}, {b, b_count}, index, distance, gap,
                             pairs, points, bool(is_double), bool(squared), tolerance};
  rounds = bids = steps = distances = 0;
  if (multiscale) {
    run_multiscale_kernel(problem, emd::MultiscaleLayout(points), threads, seed);
  } else {
    const emd::Layout layout(points);
    std::vector<char> workspace(in_shared ? 0 : pairs * layout.bytes, char(0xA5));
    shim::launch(pairs, threads, in_shared ? layout.bytes : 0, seed, [&] {
      emd::match_kernel_for(squared, in_shared)(problem, layout, workspace.data());
    });
  }
  work[0] = rounds;
  work[1] = bids;
  work[2] = steps;
  work[3] = distances;
}
