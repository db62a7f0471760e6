#include "common/binding.h"
#include "neighbours/forest.h"

namespace pcaug {

using neighbours::Search;

// Each range packs its cloud anew, so clouds are split only as far as the threads need.
template <class Routine>
static void search(const Array<float>& points, const Array<float>& queries, const Array<int64_t>& index,
                   int threads, const Routine& routine) {
  const int64_t clouds = points.shape(0), count = queries.shape(1);
  if (clouds == 0) return;
  const int64_t pieces = (threads + clouds - 1) / clouds;
  const int64_t size = points.shape(1), channels = points.shape(2), k = index.shape(2);
  run_on_cpu(threads, [&](Workers& workers) {
    workers.run(clouds * pieces, [&](int64_t part) {
      const int64_t cloud = part / pieces, piece = part % pieces;
      routine(Search{points.data() + cloud * size * channels, queries.data() + cloud * count * channels,
                     int(size), int(channels), int(k), index.data() + cloud * count * k},
              count * piece / pieces, count * (piece + 1) / pieces, Interrupt::of(workers));
    });
  });
}

static neighbours::Rows get_rows(const Array<float>& array) {
  return {array.data(), int64_t(array.shape(0)), int(array.shape(1)), int(array.shape(2))};
}

#ifdef PCAUG_CUDA
static neighbours::Batch batch(const Array<float>& points, const Array<float>& queries, const Array<int64_t>& index) {
  return {{points.data(), queries.data(), int(points.shape(1)), int(points.shape(2)), int(index.shape(2)), index.data()},
          int64_t(points.shape(0)), int(queries.shape(1))};
}
#endif

void bind_neighbours(nb::module_& m) {
  m.attr("MOST_NEIGHBOURS_ON_GPU") = neighbours::kMostOnGpu;
  m.def("knn", [](Array<float> points, Array<float> queries, Array<int64_t> index, Array<float> centred,
                  Array<float> lengths, uintptr_t launch) {
#ifdef PCAUG_CUDA
    if (on_gpu(points))
      return nearest_cuda(batch(points, queries, index), centred.data(), lengths.data(), points.device_id(), launch);
#endif
    const neighbours::BatchSearch job{get_rows(points), get_rows(queries), int(index.shape(2)), 0, index.data()};
    if (!is_tree_faster_for_knn(job)) return search(points, queries, index, launch, kernels().neighbours.nearest);
    run_on_cpu(launch, [&](Workers& workers) { search_trees(job, kernels().neighbours.nearest_in_tree, workers); });
  });
  m.def("ball_query", [](Array<float> points, Array<float> queries, float radius, Array<int64_t> index,
                         uintptr_t launch) {
#ifdef PCAUG_CUDA
    if (on_gpu(points)) return ball_cuda(batch(points, queries, index), radius, points.device_id(), launch);
#endif
    const neighbours::BatchSearch job{get_rows(points), get_rows(queries), int(index.shape(2)), radius, index.data()};
    const neighbours::Routines& routines = kernels().neighbours;
    if (is_tree_faster_for_ball(job))
      return run_on_cpu(launch, [&](Workers& workers) { search_trees(job, routines.ball_in_tree, workers); });
    search(points, queries, index, launch, [&](const Search& cloud, int begin, int end, Interrupt interrupt) {
      routines.ball(cloud, radius, begin, end, interrupt);
    });
  });
}

}  // namespace pcaug
