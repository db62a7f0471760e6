// What each op's bindings share. Tensors arrive as DLPack arrays, outputs included, after
// lightning_pcaug.ops has validated and allocated them. The last argument of every op, `launch`,
// is the thread count on a CPU and the stream on a GPU.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "common/kernels.h"
#include "common/parallel.h"

namespace pcaug {

namespace nb = nanobind;

template <class... Traits> using Array = nb::ndarray<nb::c_contig, Traits...>;

template <class A> bool on_gpu(const A& array) { return array.device_type() == nb::device::cuda::value; }

// An empty array stands for an absent one.
inline float* or_null(const Array<float>& array) { return array.size() ? array.data() : nullptr; }

// Runs `job` without the GIL; Ctrl-C ends it.
template <class Job> void run_on_cpu(int threads, const Job& job) {
  Workers workers(threads, [] {
    nb::gil_scoped_acquire gil;
    return PyErr_CheckSignals() != 0;
  });
  {
    nb::gil_scoped_release released;
    job(workers);
  }
  if (workers.stopped()) throw nb::python_error();
}

// Cuts `count` items into `parts` even ranges, and calls task(part, begin, end) for each.
template <class Task> void run_ranges(int threads, int64_t count, int64_t parts, const Task& task) {
  run_on_cpu(threads, [&](Workers& workers) {
    workers.run(parts, [&](int64_t part) { task(part, count * part / parts, count * (part + 1) / parts); });
  });
}

void bind_emd(nb::module_&), bind_transport(nb::module_&), bind_products(nb::module_&), bind_neighbours(nb::module_&),
    bind_sampling(nb::module_&), bind_edges(nb::module_&), bind_packed(nb::module_&);

}  // namespace pcaug
