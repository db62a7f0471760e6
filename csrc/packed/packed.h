// Vectorised routines on consecutive rows of one cloud of a packed batch. Rows hold three values,
// inputs and outputs do not overlap, and T is float or double.
#pragma once

#include <stdint.h>

namespace pcaug::packed {

// out = clamp(in * scale + shift + clamp(sigma * noise, -clip, clip), low, high), with `scale` and
// `shift` repeating every three values.
template <class T> struct Adjustment {
  T scale[3] = {1, 1, 1}, shift[3] = {0, 0, 0};
  float sigma = 0, clip = 0;
  T low = -__builtin_inf(), high = __builtin_inf();
  uint64_t seed = 0;
};

// Cells are floor(xyz / size) - first_cell. A key holds x, y and z from its high bits down.
struct Grid {
  double size, first_cell[3];
  int y_bits, z_bits;
};

template <class T> struct Lattice {
  const float* noise;    // [shape[0], shape[1], shape[2], 3], before smoothing
  const int64_t* shape;  // each at least 2
  const T* origin;       // the position of node (0, 0, 0)
  T spacing;
  float magnitude;
};

template <class T> struct TypedRoutines {
  // `statistics` is [3, 3]: each column's minimum, maximum and mean. A NaN reaches all three.
  void (*summarise)(const T* in, int64_t rows, T* statistics);
  void (*adjust)(const T* in, T* out, int64_t value_count, const Adjustment<T>&);
  void (*apply_affine)(const T* in, T* out, int64_t rows, const T* matrix, const T* translation);
  void (*transform_normals)(const T* in, T* out, int64_t rows, const T* matrix);
  void (*shift_hue)(const T* in, T* out, int64_t rows, T hue_shift, T saturation_scale);
  void (*get_squared_distances)(const T* in, float* out, int64_t rows, const T* centre);
  void (*mask_in_box)(const T* in, uint8_t* out, int64_t rows, const T* low, const T* high);
  void (*get_cell_keys)(const T* in, int64_t* out, int64_t rows, const Grid&);
  // `normals` and `normals_out` may both be null.
  void (*displace)(const T* in, T* out, const float* normals, float* normals_out, int64_t rows, const Lattice<T>&);
};

struct Routines {
  TypedRoutines<float> float32;
  TypedRoutines<double> float64;
};

extern const Routines baseline, avx2, avx512;

}  // namespace pcaug::packed
