// Shared by the bindings of packed batches: dispatch on dtype, and loops over clouds.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "common/binding.h"

namespace pcaug::packed {

// These kernels dereference every argument on the host, so another device is a TypeError.
template <class... Traits> using Array = pcaug::Array<nb::device::cpu, Traits...>;
using Rows = Array<nb::ndim<2>>;
using Indices = Array<int64_t, nb::ndim<1>>;
using Offsets = Indices;

// Returns the data of `array` after checking that it holds `count` values of type T.
template <class T, class A> T* get_data(const A& array, int64_t count) {
  if (array.dtype() != nb::dtype<T>() || int64_t(array.size()) != count)
    throw std::invalid_argument("an argument's dtype or size does not match the values and offsets");
  return static_cast<T*>(array.data());
}

// Requests huge pages for a large output, as NumPy does and torch does not. Faulting in fresh 4 KiB
// pages takes longer than most of these kernels.
inline void advise_huge_pages([[maybe_unused]] const Array<>& output) {
#ifdef MADV_HUGEPAGE
  if (output.nbytes() < (4 << 20)) return;
  const uintptr_t page_size = sysconf(_SC_PAGESIZE), address = reinterpret_cast<uintptr_t>(output.data());
  const uintptr_t begin = (address + page_size - 1) / page_size * page_size, end = (address + output.nbytes()) / page_size * page_size;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // A failure only leaves the pages small.
#endif
}

// As `get_data`, for an array that the kernel is about to fill.
template <class T> T* get_output_data(const Array<>& output, int64_t count) {
  advise_huge_pages(output);
  return get_data<T>(output, count);
}

inline uint8_t* get_mask_data(const Array<>& mask, int64_t count) {
  return reinterpret_cast<uint8_t*>(get_data<bool>(mask, count));
}

// Calls body(T(), routines) for the dtype T of `values`.
template <class Body> void dispatch_dtype(const Rows& values, const Body& body) {
  if (values.dtype() == nb::dtype<double>()) body(double(), kernels().packed->float64);
  else body(float(), kernels().packed->float32);
}

// The row ranges of the clouds. The constructor validates them, so that kernels stay within bounds.
struct Batch {
  // Rows per task. Random streams restart at each chunk, so this must not depend on the thread count.
  static constexpr int64_t kChunkRows = 1 << 15;

  const int64_t* offsets;
  int64_t clouds, rows;

  Batch(const Offsets& array, int64_t rows) : offsets(array.data()), clouds(int64_t(array.size()) - 1), rows(rows) {
    if (clouds < 0 || offsets[0] != 0 || offsets[clouds] != rows || !std::is_sorted(offsets, offsets + clouds + 1))
      throw std::invalid_argument("offsets must be sorted, start at 0 and end at the number of rows");
    if (rows > INT32_MAX) throw std::invalid_argument("a packed batch holds at most 2^31 - 1 rows");
  }

  // Calls task(cloud, first row, row count) for each cloud.
  template <class Task> void for_each_cloud(int threads, const Task& task) const {
    run_on_cpu(rows > kChunkRows ? threads : 1, [&](Workers& workers) {
      workers.run(clouds, [&](int64_t cloud) { task(cloud, offsets[cloud], offsets[cloud + 1] - offsets[cloud]); });
    });
  }

  // The same for each chunk of each cloud.
  template <class Task> void for_each_chunk(int threads, const Task& task) const {
    std::vector<std::pair<int64_t, int64_t>> chunks;
    for (int64_t cloud = 0; cloud < clouds; ++cloud)
      for (int64_t begin = offsets[cloud]; begin < offsets[cloud + 1]; begin += kChunkRows) chunks.emplace_back(cloud, begin);
    run_on_cpu(rows > kChunkRows ? threads : 1, [&](Workers& workers) {
      workers.run(chunks.size(), [&](int64_t chunk) {
        const auto [cloud, begin] = chunks[chunk];
        task(cloud, begin, std::min(kChunkRows, offsets[cloud + 1] - begin));
      });
    });
  }
};

}  // namespace pcaug::packed
