// Searches a batch with a k-d tree for each cloud: memory, threads, and when that is faster.
#pragma once

#include <algorithm>
#include <memory>

#include "common/kernels.h"
#include "common/parallel.h"

namespace pcaug::neighbours {

struct Rows {
  const float* data;  // [cloud_count, count, channels]
  int64_t cloud_count;
  int count, channels;

  const float* get_cloud(int64_t cloud) const { return data + cloud * count * channels; }
};

struct BatchSearch {
  Rows points, queries;
  int k;
  float radius;    // of a ball query
  int64_t* index;  // [cloud_count, queries.count, k]

  bool is_self_search() const { return points.data == queries.data && points.count == queries.count; }
};

// The trees of the clouds of a batch.
class Forest {
 public:
  Forest(const Rows& rows, Workers& workers)
      : rows_(rows),
        // The extra leaf keeps the planes of a power-of-two count in different cache sets.
        stride_(round_up(rows.count, Tree::kMaxLeafSize) + Tree::kMaxLeafSize),
        tree_size_(2 * Tree::kPlaneCount * stride_),
        node_count_(count_nodes(rows.count)),
        planes_(new float[rows.cloud_count * tree_size_]),
        boxes_(new Box[rows.cloud_count * node_count_]) {
    // The top levels are split one at a time, until every thread has subtrees to build.
    constexpr int kMinSubtreeSize = 2048;
    for (int width = 1;; width *= 2) {
      const int64_t task_count = rows.cloud_count * width;
      const bool is_recursive =
          task_count >= kTasksPerThread * workers.threads() || rows.count / width < kMinSubtreeSize;
      workers.run(task_count, [&](int64_t task) {
        const int node_id = width + task % width;
        kernels().neighbours.split_node(get_tree(task / width), node_id, is_recursive, Interrupt::of(workers));
      });
      if (is_recursive) break;
    }
  }

  Tree get_tree(int64_t cloud) const {
    float* planes = planes_.get() + cloud * tree_size_;
    return {rows_.get_cloud(cloud), rows_.count, rows_.channels, planes, planes + tree_size_ / 2, stride_,
            boxes_.get() + cloud * node_count_};
  }

 private:
  static constexpr int kTasksPerThread = 4;

  static int64_t count_nodes(int point_count) {
    int64_t leaf_count = 1;
    while (leaf_count * Tree::kMinLeafSize < point_count) leaf_count *= 2;
    return 2 * leaf_count;
  }

  const Rows rows_;
  const int64_t stride_, tree_size_, node_count_;
  const std::unique_ptr<float[]> planes_;
  const std::unique_ptr<Box[]> boxes_;
};

// After an interrupt `workers` start no task, so an incomplete tree is never read.
inline void search_trees(const BatchSearch& job, decltype(Routines::nearest_in_tree) routine, Workers& workers) {
  constexpr int kQueriesPerTask = 256;  // whole packets
  const Forest points(job.points, workers);
  const auto separate_queries = job.is_self_search() ? nullptr : std::make_unique<Forest>(job.queries, workers);
  const Forest& queries = separate_queries ? *separate_queries : points;
  const int64_t query_count = job.queries.count, tasks_per_cloud = divide_up(query_count, kQueriesPerTask);
  workers.run(job.points.cloud_count * tasks_per_cloud, [&](int64_t task) {
    const int64_t cloud = task / tasks_per_cloud, begin = task % tasks_per_cloud * kQueriesPerTask;
    int64_t* index = job.index + cloud * query_count * job.k;
    const TreeSearch search{points.get_tree(cloud), queries.get_tree(cloud), job.k, job.radius, index};
    routine(search, begin, std::min(begin + kQueriesPerTask, query_count));
  });
}

// Building a tree costs about as much as comparing this many queries with every point.
constexpr int kMinQueryCount = 128;

// The limits are measured break-even sizes. Separate queries pay for a tree of their own.
inline bool is_tree_faster_for_knn(const BatchSearch& job) {
  const int point_count = job.points.count, query_count = job.queries.count;
  if (job.points.channels > 3 || query_count < kMinQueryCount) return false;
  if (job.k == 1) return point_count > 1024 && query_count >= 4 * kMinQueryCount;
  return job.is_self_search() || job.k >= 16 || point_count >= 512;
}

// A scan stops at the k-th point inside the ball, so its cost is estimated from a few queries.
inline bool is_tree_faster_for_ball(const BatchSearch& job) {
  constexpr int kSampleCount = 16, kMaxK = 256;
  if (job.k > kMaxK || job.queries.count < 4 * kMinQueryCount || job.points.cloud_count == 0) return false;
  const int break_even_length = 2048 + 128 * job.k;
  if (job.points.count <= break_even_length) return false;
  int64_t total_length = 0;
  for (int64_t sample = 0; sample < kSampleCount; ++sample) {
    const int64_t cloud = sample * job.points.cloud_count / kSampleCount;
    const float* centre = job.queries.get_cloud(cloud) + 3 * (sample * job.queries.count / kSampleCount);
    const float* point = job.points.get_cloud(cloud);
    for (int j = 0, inside_count = 0; j < job.points.count && inside_count < job.k; ++j, point += 3) {
      const float x = point[0] - centre[0], y = point[1] - centre[1], z = point[2] - centre[2];
      inside_count += x * x + y * y + z * z <= job.radius * job.radius;
      if (++total_length > kSampleCount * break_even_length) return true;
    }
  }
  return false;
}

}  // namespace pcaug::neighbours
