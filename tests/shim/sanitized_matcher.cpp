// Drives the CPU matcher, and the CUDA one on real threads, for the sanitizers to watch.
#define SHIM_REAL_THREADS
#include "matcher.cpp"

#define PCAUG_ISA baseline
#include "common/dispatch.cpp"
#include "common/kernels.cpp"
#include "emd/cpu.cpp"

// The matcher does not use these routines, so they are not compiled.
const pcaug::packed::Routines pcaug::packed::baseline{};

int main() {
  std::mt19937 random(0);
  std::normal_distribution<float> normal;
  int solved = 0;
  for (int points : {1, 2, 33, 70}) {
    constexpr int kPairs = 3;  // ordinary, mostly one repeated point, and non-finite
    std::vector<float> a(kPairs * points * 3), b(a.size()), distance(kPairs * points), gap(kPairs);
    std::vector<int64_t> index(distance.size());
    for (auto* cloud : {&a, &b}) std::generate(cloud->begin(), cloud->end(), [&] { return normal(random); });
    std::fill_n(&a[points * 3], points * 2, 0.5f);
    b.back() = NAN;
    auto tally = [&] { solved += gap[0] <= 0.01 && gap[1] <= 0.01 && std::isnan(gap[2]); };
    const bool squared = points % 2, in_shared = points != 33;

    Workers workers(2);
    emd::solve_cpu({{a.data()}, {b.data()}, index.data(), distance.data(), gap.data(), kPairs, points,
                    false, squared, 1e-3}, workers);
    tally();
    int64_t work[4];
    shim_match(a.data(), b.data(), index.data(), distance.data(), gap.data(), work, kPairs, kPairs,
               false, points, false, squared, 64, in_shared, false, 0, 1e-3);
    tally();
  }
  // Large enough for every rung, skipped blocks, and threads that share one pair.
  constexpr int kLarge = 4100;
  std::vector<float> a(3 * kLarge), b(a.size()), distance(kLarge);
  std::vector<int64_t> index(kLarge);
  for (auto* cloud : {&a, &b}) std::generate(cloud->begin(), cloud->end(), [&] { return normal(random); });
  for (int i = 0; i < kLarge; ++i) b[3 * i] += 2;
  float gap;
  Workers workers(2);
  emd::solve_cpu({{a.data()}, {b.data()}, index.data(), distance.data(), &gap, 1, kLarge, false, false, 0.1}, workers);
  solved += gap <= 0.1;
  // The multiscale kernel on the first points of those clouds: two levels, with incomplete blocks.
  constexpr int kSmall = 67;
  run_multiscale_kernel({{a.data()}, {b.data()}, index.data(), distance.data(), &gap, 1, kSmall, false, false, 0.1},
                        emd::MultiscaleLayout(kSmall, 32), 64, 0);
  solved += gap <= 0.1;
  std::printf("solved %d\n", solved);
}
