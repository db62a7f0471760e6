// Elastic distortion: smooths a lattice of noise and adds its trilinear interpolant to the points.
#pragma once

#include "packed/rows.h"

namespace pcaug::packed {
namespace {

// x, y, z and an unused lane. Buffers that are accessed this way have one spare float at the end.
typedef float Vector3 __attribute__((vector_size(16)));

inline Vector3 rotate_lanes(Vector3 v) {
#ifdef __clang__
  return __builtin_shufflevector(v, v, 1, 2, 0, 3);
#else
  typedef int32_t Lanes __attribute__((vector_size(16)));
  return __builtin_shuffle(v, Lanes{1, 2, 0, 3});
#endif
}

inline Vector3 get_cross_product(Vector3 a, Vector3 b) { return rotate_lanes(a * rotate_lanes(b) - rotate_lanes(a) * b); }

// A zero-padded 3-tap sum, times `factor`, along the middle axis of [size / (length * stride), length, stride].
inline void blur_axis(const float* __restrict in, float* __restrict out, int64_t size, int64_t length, int64_t stride,
                      float factor) {
  for (int64_t begin = 0; begin < size; begin += length * stride) {
    const int64_t last = begin + (length - 1) * stride;
    for (int64_t i = begin; i < begin + stride; ++i) out[i] = (in[i] + in[i + stride]) * factor;
    for (int64_t i = begin + stride; i < last; ++i) out[i] = (in[i - stride] + in[i] + in[i + stride]) * factor;
    for (int64_t i = last; i < last + stride; ++i) out[i] = (in[i - stride] + in[i]) * factor;
  }
}

// For each of `count` points, given the index of its cell's first value in `field` and its position in
// that cell, writes the displacement and, if HasNormals, the unnormalised new normal.
template <bool HasNormals>
void interpolate(const float* field, const int32_t* strides, float inverse_spacing, int count, const int32_t* corners,
                 const float* fractions, const float* normals, float* __restrict displacements, float* __restrict directions) {
  const int64_t x_stride = strides[0], y_stride = strides[1];
  for (int i = 0; i < count; ++i) {
    const float *corner = field + corners[i], *fraction = fractions + 3 * i;
    Vector3 face[2], face_dy[2], face_dz[2];
    PCAUG_UNROLL
    for (int x = 0; x < 2; ++x) {
      const float *near = corner + x * x_stride, *far = near + y_stride;
      const Vector3 near_dz = load<Vector3>(near + 3) - load<Vector3>(near), far_dz = load<Vector3>(far + 3) - load<Vector3>(far);
      const Vector3 edge = load<Vector3>(near) + fraction[2] * near_dz;
      face_dy[x] = load<Vector3>(far) + fraction[2] * far_dz - edge;
      face_dz[x] = near_dz + fraction[1] * (far_dz - near_dz);
      face[x] = edge + fraction[1] * face_dy[x];
    }
    const Vector3 dx = face[1] - face[0];
    store(displacements + 3 * i, face[0] + fraction[0] * dx);
    if constexpr (HasNormals) {
      // The rows of the Jacobian, and the normal times its cofactor matrix.
      const Vector3 u = Vector3{1, 0, 0, 0} + inverse_spacing * dx;
      const Vector3 v = Vector3{0, 1, 0, 0} + inverse_spacing * (face_dy[0] + fraction[0] * (face_dy[1] - face_dy[0]));
      const Vector3 w = Vector3{0, 0, 1, 0} + inverse_spacing * (face_dz[0] + fraction[0] * (face_dz[1] - face_dz[0]));
      const float* normal = normals + 3 * i;
      store(directions + 3 * i, get_cross_product(v, normal[0] * w - normal[2] * u) + normal[1] * get_cross_product(w, u));
    }
  }
}

template <class T>
void displace(const T* __restrict in, T* __restrict out, const float* normals, float* normals_out, int64_t rows,
              const Lattice<T>& lattice) {
  const int32_t strides[] = {int32_t(3 * lattice.shape[1] * lattice.shape[2]), int32_t(3 * lattice.shape[2]), 3};
  const int64_t size = lattice.shape[0] * strides[0];
  const Scratch<float> field(size + 1), buffer(size);
  for (int axis = 0; axis < 3; ++axis) {
    blur_axis(axis ? field : lattice.noise, buffer, size, lattice.shape[axis], strides[axis], 1.f / 3);
    blur_axis(buffer, field, size, lattice.shape[axis], strides[axis], (axis ? 1 : lattice.magnitude) / 3);
  }

  alignas(64) T origin[kBlockValues];
  alignas(64) float last_cell[kBlockValues], fractions[kBlockValues];
  alignas(64) float displacements[kBlockValues + 1], directions[kBlockValues + 1];
  alignas(64) int32_t cells[kBlockValues], corners[kBlockRows];
  for (int i = 0; i < kBlockValues; ++i) origin[i] = lattice.origin[i % 3], last_cell[i] = lattice.shape[i % 3] - 2;
  const T inverse_spacing = 1 / lattice.spacing;
  const float identity[] = {1, 0, 0, 0, 1, 0, 0, 0, 1};
  for (int64_t begin = 0; begin < 3 * rows; begin += kBlockValues) {
    const int count = low<int64_t>(kBlockRows, rows - begin / 3);
    for (int i = 0; i < 3 * count; ++i) {
      const float position = (in[begin + i] - origin[i]) * inverse_spacing;
      cells[i] = low(high(position, 0.f), last_cell[i]);  // maps NaN to cell 0
      fractions[i] = position - cells[i];
    }
    for (int i = 0; i < count; ++i) corners[i] = cells[3 * i] * strides[0] + cells[3 * i + 1] * strides[1] + cells[3 * i + 2] * 3;
    if (normals) {
      interpolate<true>(field, strides, inverse_spacing, count, corners, fractions, normals + begin, displacements, directions);
      multiply_rows<true, float>(directions, normals_out + begin, count, identity, nullptr);
    } else {
      interpolate<false>(field, strides, inverse_spacing, count, corners, fractions, nullptr, displacements, nullptr);
    }
    for (int i = 0; i < 3 * count; ++i) out[begin + i] = in[begin + i] + displacements[i];
  }
}

}  // namespace
}  // namespace pcaug::packed
