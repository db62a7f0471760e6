#include "common/binding.h"

NB_MODULE(_C, m) {
  using namespace pcaug;
#ifdef PCAUG_CUDA
  m.attr("CUDA_BUILD") = PCAUG_CUDA;
#else
  m.attr("CUDA_BUILD") = "";
#endif
  m.def("instruction_set", [] { return kernels().name; });
  for (auto bind : {bind_emd, bind_transport, bind_products, bind_neighbours, bind_sampling, bind_edges, bind_packed}) bind(m);
}
