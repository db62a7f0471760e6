#include "common/queue.cuh"
#include "neighbours/kernel.cuh"

namespace pcaug::neighbours {

static int64_t blocks_of_runs(const Batch& job, int rows) { return divide_up(job.clouds * divide_up(rows, kRun), kWarps); }

template <int Slots>
static void search_features(const Queue& queue, const Batch& job, const Centred& points, const Centred& queries) {
  const auto kernel = queue.has_fast_tf32() ? nearest_in_features<Slots, kSplitTf32> : nearest_in_features<Slots, kFloat32>;
  queue.run(kernel, job.clouds * divide_up(job.queries, rows_for(Slots)), kThreads, 2 * kHalfBytes, job, points, queries);
}

void nearest_cuda(const Batch& job, float* centred, float* lengths, int device, uintptr_t stream) {
  const Queue queue(device, stream);
  const Search& search = job.first;
  const int slots = divide_up(2 * search.k, kWarp);
  if (search.channels <= 3) {
    const auto kernel = slots <= 2 ? nearest_in_space<2> : slots <= 4 ? nearest_in_space<4> : nearest_in_space<8>;
    return queue.run(kernel, blocks_of_runs(job, job.queries), kThreads, 0, job);
  }
  const Centred points{centred, lengths, search.count};
  Centred queries = points;
  queue.run(centre_rows, blocks_of_runs(job, points.count), kThreads, 0, job, search.points, points);
  if (search.queries != search.points || job.queries != search.count) {
    const int64_t rows = job.clouds * points.count;
    queries = {centred + rows * search.channels, lengths + rows, job.queries};
    queue.run(centre_rows, blocks_of_runs(job, queries.count), kThreads, 0, job, search.queries, queries);
  }
  // Longer lists mean fewer queries a block, which also spreads a small batch over the chip.
  const int64_t share = job.clouds * job.queries / queue.multiprocessors();
  if (slots <= 2 && share >= rows_for(2)) search_features<2>(queue, job, points, queries);
  else if (slots <= 4 && share >= rows_for(4)) search_features<4>(queue, job, points, queries);
  else search_features<8>(queue, job, points, queries);
}

void ball_cuda(const Batch& job, float radius, int device, uintptr_t stream) {
  Queue(device, stream).run(ball_kernel, divide_up(job.clouds * job.queries, kWarps), kThreads, 0, job, radius);
}

}  // namespace pcaug::neighbours
