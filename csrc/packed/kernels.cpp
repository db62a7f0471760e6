// Compiled once per instruction set, with PCAUG_ISA naming it.
#include "packed/lattice.h"
#include "packed/rows.h"

namespace pcaug::packed {

template <class T>
static constexpr TypedRoutines<T> kRoutines = {
    summarise<T>,   adjust<T>,        apply_affine<T>, transform_normals<T>, shift_hue<T>, get_squared_distances<T>,
    mask_in_box<T>, get_cell_keys<T>, displace<T>};

extern const Routines PCAUG_ISA = {kRoutines<float>, kRoutines<double>};

}  // namespace pcaug::packed
