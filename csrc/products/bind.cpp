#include <algorithm>

#include "common/binding.h"
#include "norms/bind.h"

namespace pcaug {

using namespace products;
using Floats = Array<float>;

static Tall tall(const Floats& x, const float* shift = nullptr, const float* gate = nullptr, float slope = 0) {
  const int columns = x.shape(x.ndim() - 1);
  return {x.data(), int64_t(x.size()) / columns, columns, shift, gate, slope};
}

// Several ranges a thread, so that a slow thread does not hold up the rest.
static int64_t ranges(int64_t most, int threads) { return std::min<int64_t>(most, 4 * threads); }

#ifdef PCAUG_CUDA
static Pooled pooled(const Floats& x, const Floats& weight, const Array<int32_t>& winner, const Floats& centre,
                     const Floats& spread) {
  return {x.data(), weight.data(), winner.data(), or_null(centre), or_null(spread),
          int64_t(x.shape(0)), int(x.shape(1)), int(x.shape(2)), int(weight.shape(0))};
}
#endif

void bind_products(nb::module_& m) {
  bind_norms(m);
#ifdef PCAUG_CUDA
  m.def("pool_products", [](Floats x, Floats weight, Array<int32_t> winner, Floats centre, Floats spread, Floats gram,
                            Floats sign, Floats piece_best, Array<int32_t> piece_winner, Floats extreme, Floats mean,
                            Floats variance, bool tf32, uintptr_t stream) {
    pool_cuda({pooled(x, weight, winner, centre, spread), gram.data(), sign.data(), int(piece_best.shape(1)), piece_best.data(),
               piece_winner.data(), extreme.data(), mean.data(), variance.data()}, tf32, x.device_id(), stream);
  });
  m.def("pool_products_gradient", [](Floats x, Floats weight, Array<int32_t> winner, Floats centre, Floats spread,
                                     Floats upstream, Floats to_mean, Floats to_variance, Floats to_x,
                                     Floats to_weight, uintptr_t stream) {
    pool_gradient_cuda({pooled(x, weight, winner, centre, spread), upstream.data(), to_mean.data(),
                        to_variance.data(), to_x.data(), to_weight.data()}, x.device_id(), stream);
  });
#endif
  m.attr("LEAST_VARIANCE_SHARE") = kLeastVarianceShare;
  m.attr("PANEL") = kPanel;
  m.def("affine", [](Floats x, Floats shift, Floats gate, float gate_slope, Floats weight, Floats bias,
                     float slope, Floats y, int threads) {
    const Affine job{tall(x, or_null(shift), or_null(gate), gate_slope), weight.data(), bias.data(),
                     int(bias.size()), slope, y.data()};
    run_ranges(threads, job.x.rows, ranges(1 + job.x.rows / kBlock, threads),
               [&](int64_t, int64_t begin, int64_t end) { kernels().products.affine(job, begin, end); });
  });
  m.def("gram", [](Floats a, Floats b, Floats shift, Floats gate, float slope, Floats product, Floats sums,
                   int threads) {
    const Tall left = tall(a, or_null(shift), or_null(gate), slope);
    run_ranges(threads, left.rows, product.shape(0), [&](int64_t part, int64_t begin, int64_t end) {
      kernels().products.gram({left, tall(b, or_null(shift)), product.data() + part * product.stride(0),
                               sums.data() + part * sums.stride(0)}, begin, end);
    });
  });
  m.def("argmax", [](Floats x, Floats weight, Floats best, Array<int32_t> winner, int threads) {
    const Argmax job{tall(x), weight.data(), int(best.shape(1)), int(x.shape(1)), best.data(), winner.data()};
    run_ranges(threads, x.shape(0), ranges(x.shape(0), threads),
               [&](int64_t, int64_t begin, int64_t end) { kernels().products.argmax(job, begin, end); });
  });
  m.def("argmax_gradient", [](Floats x, Floats weight, Floats upstream, Array<int32_t> winner, Floats to_x,
                              Floats to_weight, int threads) {
    run_ranges(threads, x.shape(0), threads, [&](int64_t part, int64_t begin, int64_t end) {
      float* own = to_weight.data() + part * weight.size();
      kernels().products.argmax_gradient({tall(x), weight.data(), upstream.data(), winner.data(),
                                          int(weight.shape(0)), int(x.shape(1)), to_x.data(), own},
                                         begin, end);
    });
  });
}

}  // namespace pcaug
