// Stands in for csrc/common/binding.h, so that the extension's own bindings and launchers run
// under the shim. Every array counts as being on a GPU.
#pragma once

#include <map>
#include <string>

#include "common/kernels.h"
#include "common/parallel.h"
#include "cuda_shim.h"

#define PCAUG_CUDA "shim"

namespace pcaug {

// An array or a number, laid out as in __init__.py.
struct Argument {
  void* data;
  int64_t itemsize, ndim, shape[6];
  double number;
};

template <class T = void> struct Array {
  Argument held;

  T* data() const { return static_cast<T*>(held.data); }
  size_t itemsize() const { return held.itemsize; }
  size_t ndim() const { return held.ndim; }
  size_t shape(size_t axis) const { return held.shape[axis]; }
  int64_t stride(int axis) const {
    return std::accumulate(held.shape + axis + 1, held.shape + held.ndim, int64_t(1), std::multiplies());
  }
  size_t size() const { return stride(-1); }
  int device_id() const { return 0; }

  explicit Array(const Argument& argument) : held(argument) {
    if constexpr (!std::is_void_v<T>)
      if (itemsize() != sizeof(T)) throw std::invalid_argument("an array has the wrong type");
  }
};

namespace nb {

struct module_ {
  std::map<std::string, std::function<void(const Argument*, size_t)>> functions;
  std::map<std::string, double> constants;

  double& attr(const char* name) { return constants[name]; }
  template <class Function> void def(const char* name, Function function) { add(name, std::function(function)); }

 private:
  template <class T> static T convert(const Argument& argument) {
    if constexpr (std::is_arithmetic_v<T>) return T(argument.number);
    else return T(argument);
  }
  template <class Result, class... T> void add(const char* name, std::function<Result(T...)> function) {
    functions[name] = [function](const Argument* next, size_t count) {
      if (count != sizeof...(T)) throw std::invalid_argument("the wrong number of arguments");
      std::apply(function, std::tuple<T...>{convert<T>(*next++)...});
    };
  }
};

}  // namespace nb

template <class A> bool on_gpu(const A&) { return true; }
inline float* or_null(const Array<float>& array) { return array.size() ? array.data() : nullptr; }
template <class Job> void run_on_cpu(int, const Job&) { throw std::invalid_argument("only for a CPU"); }
template <class Task> void run_ranges(int threads, int64_t, int64_t, const Task& task) { run_on_cpu(threads, task); }

}  // namespace pcaug
