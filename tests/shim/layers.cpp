// The layers' CUDA kernels under the shim, called by name as the extension's are.
#include "cuda_shim.h"

#include "edges/bind.cpp"
#include "edges/cuda.cu"
#include "neighbours/bind.cpp"
#include "neighbours/cuda.cu"
#include "norms/cuda.cu"
#include "products/bind.cpp"
#include "products/cuda.cu"
#include "sampling/bind.cpp"
#include "sampling/cuda.cu"

using namespace pcaug;

const Kernels& pcaug::kernels() { throw std::invalid_argument("only for a CPU"); }

// Returns what went wrong, or null.
extern "C" const char* shim_call(const char* name, const Argument* arguments, size_t count) {
  static const nb::module_ module = [] {
    nb::module_ m;
    for (auto bind : {bind_edges, bind_neighbours, bind_products, bind_sampling}) bind(m);
    return m;
  }();
  static std::string message;
  try {
    module.functions.at(name)(arguments, count);
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}
