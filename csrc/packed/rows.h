// Row-wise routines, written as plain loops that the compiler vectorises.
#pragma once

#include "common/simd.h"
#include "packed/packed.h"
#include "packed/random.h"

namespace pcaug::packed {
namespace {

constexpr int kBlockRows = 256, kBlockValues = 3 * kBlockRows;

inline float get_floor(float x) { return __builtin_floorf(x); }
inline double get_floor(double x) { return __builtin_floor(x); }
inline float get_sqrt(float x) { return __builtin_sqrtf(x); }
inline double get_sqrt(double x) { return __builtin_sqrt(x); }

// Keeps NaN.
template <class T> T clamp(T x, T minimum, T maximum) { return low(maximum, high(minimum, x)); }

template <class T> void summarise(const T* in, int64_t rows, T* statistics) {
  typedef T Vector __attribute__((vector_size(sizeof(Floats))));
  constexpr int kWidth = sizeof(Vector) / sizeof(T);
  T minimum[3] = {kInfinity, kInfinity, kInfinity}, maximum[3] = {-kInfinity, -kInfinity, -kInfinity};
  double sum[3] = {};
  int64_t row = 0;
  while (rows - row >= kWidth) {
    // Three vectors hold kWidth rows. Sums move to double after each block, to bound the rounding.
    Vector minima[3], maxima[3], sums[3] = {};
    for (int v = 0; v < 3; ++v) minima[v] = maxima[v] = load<Vector>(in + 3 * row + v * kWidth);
    for (const int64_t end = low(rows, row + 8 * kBlockRows); end - row >= kWidth; row += kWidth) {
      PCAUG_UNROLL
      for (int v = 0; v < 3; ++v) {
        const Vector x = load<Vector>(in + 3 * row + v * kWidth);
        minima[v] = low(minima[v], x), maxima[v] = high(maxima[v], x), sums[v] += x;
      }
    }
    T lanes[3][3 * kWidth];
    for (int v = 0; v < 3; ++v)
      store(lanes[0] + v * kWidth, minima[v]), store(lanes[1] + v * kWidth, maxima[v]), store(lanes[2] + v * kWidth, sums[v]);
    for (int i = 0; i < 3 * kWidth; ++i) {
      const int c = i % 3;
      minimum[c] = low(minimum[c], lanes[0][i]), maximum[c] = high(maximum[c], lanes[1][i]), sum[c] += lanes[2][i];
    }
  }
  for (int64_t i = 3 * row; i < 3 * rows; ++i) {
    const int c = i % 3;
    minimum[c] = low(minimum[c], in[i]), maximum[c] = high(maximum[c], in[i]), sum[c] += in[i];
  }
  for (int c = 0; c < 3; ++c) {
    const bool is_defined = rows && sum[c] == sum[c];
    statistics[c] = is_defined ? minimum[c] : sum[c];
    statistics[3 + c] = is_defined ? maximum[c] : sum[c];
    statistics[6 + c] = rows ? sum[c] / rows : 0;
  }
}

template <class T>
void adjust(const T* __restrict in, T* __restrict out, int64_t value_count, const Adjustment<T>& adjustment) {
  alignas(64) T scale[kBlockValues], shift[kBlockValues];
  alignas(64) float noise[kBlockValues];
  for (int i = 0; i < kBlockValues; i += 3)
    for (int c = 0; c < 3; ++c) scale[i + c] = adjustment.scale[c], shift[i + c] = adjustment.shift[c];
  const T minimum = adjustment.low, maximum = adjustment.high;
  const float sigma = adjustment.sigma, clip = adjustment.clip;
  for (int64_t begin = 0; begin < value_count; begin += kBlockValues) {
    const int count = low<int64_t>(kBlockValues, value_count - begin);
    if (sigma == 0) {
      for (int i = 0; i < count; ++i) out[begin + i] = clamp(in[begin + i] * scale[i] + shift[i], minimum, maximum);
      continue;
    }
    sample_normal<kBlockValues>(hash64(adjustment.seed, begin), noise);
    for (int i = 0; i < count; ++i)
      out[begin + i] = clamp(in[begin + i] * scale[i] + shift[i] + clamp(sigma * noise[i], -clip, clip), minimum, maximum);
  }
}

// out = in @ matrix + translation, or its direction if Normalise. A zero row then stays zero.
template <bool Normalise, class T>
void multiply_rows(const T* __restrict in, T* __restrict out, int64_t rows, const T* __restrict matrix,
                   const T* __restrict translation) {
  for (int64_t i = 0; i < rows; ++i) {
    const T x = in[3 * i], y = in[3 * i + 1], z = in[3 * i + 2];
    T u = x * matrix[0] + y * matrix[3] + z * matrix[6];
    T v = x * matrix[1] + y * matrix[4] + z * matrix[7];
    T w = x * matrix[2] + y * matrix[5] + z * matrix[8];
    if constexpr (Normalise) {
      const T factor = 1 / high<T>(1e-12, get_sqrt(u * u + v * v + w * w));
      u *= factor, v *= factor, w *= factor;
    } else {
      u += translation[0], v += translation[1], w += translation[2];
    }
    out[3 * i] = u, out[3 * i + 1] = v, out[3 * i + 2] = w;
  }
}

template <class T> void apply_affine(const T* in, T* out, int64_t rows, const T* matrix, const T* translation) {
  if (matrix[1] || matrix[2] || matrix[3] || matrix[5] || matrix[6] || matrix[7])
    return multiply_rows<false>(in, out, rows, matrix, translation);
  Adjustment<T> diagonal;
  for (int c = 0; c < 3; ++c) diagonal.scale[c] = matrix[4 * c], diagonal.shift[c] = translation[c];
  adjust(in, out, 3 * rows, diagonal);
}

// Cofactors are the inverse transpose times the determinant, and exist for any matrix.
template <class T> void transform_normals(const T* in, T* out, int64_t rows, const T* matrix) {
  const auto get_entry = [&](int row, int column) { return matrix[row % 3 * 3 + column % 3]; };
  T cofactors[9];
  for (int r = 0; r < 3; ++r)
    for (int c = 0; c < 3; ++c)
      cofactors[3 * r + c] = get_entry(r + 1, c + 1) * get_entry(r + 2, c + 2) - get_entry(r + 1, c + 2) * get_entry(r + 2, c + 1);
  if (matrix[0] * cofactors[0] + matrix[1] * cofactors[1] + matrix[2] * cofactors[2] < 0)
    for (T& cofactor : cofactors) cofactor = -cofactor;
  multiply_rows<true, T>(in, out, rows, cofactors, nullptr);
}

// Hue is measured in sixths of a circle here, and `hue_shift` in whole circles.
template <class T>
void shift_hue(const T* __restrict in, T* __restrict out, int64_t rows, T hue_shift, T saturation_scale) {
  for (int64_t i = 0; i < rows; ++i) {
    const T r = in[3 * i], g = in[3 * i + 1], b = in[3 * i + 2];
    const T value = high(r, high(g, b)), chroma = value - low(r, low(g, b));
    const T difference = r == value ? g - b : g == value ? b - r : r - g;
    const T sector = r == value ? 0 : g == value ? 2 : 4;
    const T hue = sector + difference / high<T>(chroma, 1e-12) + 6 * hue_shift;
    const T new_chroma = low(chroma * saturation_scale, value);
    const auto get_channel = [&](T phase) {
      const T k = phase + hue - 6 * get_floor((phase + hue) * T(1. / 6));
      return value - new_chroma * clamp<T>(low(k, 4 - k), 0, 1);
    };
    out[3 * i] = get_channel(5), out[3 * i + 1] = get_channel(3), out[3 * i + 2] = get_channel(1);
  }
}

template <class T>
void get_squared_distances(const T* __restrict in, float* __restrict out, int64_t rows, const T* __restrict centre) {
  for (int64_t i = 0; i < rows; ++i) {
    const T x = in[3 * i] - centre[0], y = in[3 * i + 1] - centre[1], z = in[3 * i + 2] - centre[2];
    out[i] = x * x + y * y + z * z;
  }
}

template <class T>
void mask_in_box(const T* __restrict in, uint8_t* __restrict out, int64_t rows, const T* __restrict minimum,
                 const T* __restrict maximum) {
  for (int64_t i = 0; i < rows; ++i) {
    const auto is_inside = [&](int c) { return (in[3 * i + c] >= minimum[c]) & (in[3 * i + c] <= maximum[c]); };
    out[i] = is_inside(0) & is_inside(1) & is_inside(2);
  }
}

// Divides in double, so that a point's cell does not depend on the dtype that stores it.
template <class T> void get_cell_keys(const T* __restrict in, int64_t* __restrict out, int64_t rows, const Grid& grid) {
  alignas(64) double first_cell[kBlockValues];
  alignas(64) int32_t cells[kBlockValues];
  for (int i = 0; i < kBlockValues; ++i) first_cell[i] = grid.first_cell[i % 3];
  const double size = grid.size;
  const int y_shift = grid.z_bits, x_shift = grid.y_bits + grid.z_bits;
  for (int64_t begin = 0; begin < rows; begin += kBlockRows) {
    const int count = low<int64_t>(kBlockRows, rows - begin);
    for (int i = 0; i < 3 * count; ++i) cells[i] = get_floor(in[3 * begin + i] / size) - first_cell[i];
    for (int i = 0; i < count; ++i)
      out[begin + i] = int64_t(cells[3 * i]) << x_shift | int64_t(cells[3 * i + 1]) << y_shift | cells[3 * i + 2];
  }
}

}  // namespace
}  // namespace pcaug::packed
