"""Operations on packed batches: `[T, ...]` values with int64 `[B + 1]` offsets on the same device.

Each operation has a CPU kernel, and a torch implementation for other devices, for tensors that
require gradients and for `torch.compile`. None modifies its input or loops over clouds in Python.
"""

from lightning_pcaug.ops.packed.columns import replace_columns, select_columns
from lightning_pcaug.ops.packed.elastic import displace_points, sample_lattices
from lightning_pcaug.ops.packed.geometry import (
    apply_affine,
    get_squared_distances,
    mask_in_box,
    transform_normals,
)
from lightning_pcaug.ops.packed.grid import choose_per_cell, get_cell_keys, unpack_cell_keys
from lightning_pcaug.ops.packed.indexing import (
    expand_ranges,
    gather_rows,
    get_cloud_index,
    get_offsets,
    repeat_per_point,
    select_masked,
)
from lightning_pcaug.ops.packed.selection import (
    mask_lowest,
    mask_random,
    select_lowest,
    shuffle_rows,
)
from lightning_pcaug.ops.packed.values import (
    add_noise,
    get_bounds,
    get_means,
    scale_and_shift,
    shift_hue,
    zero_rows,
)

__all__ = [
    "add_noise",
    "apply_affine",
    "choose_per_cell",
    "displace_points",
    "expand_ranges",
    "gather_rows",
    "get_bounds",
    "get_cell_keys",
    "get_cloud_index",
    "get_means",
    "get_offsets",
    "get_squared_distances",
    "mask_in_box",
    "mask_lowest",
    "mask_random",
    "repeat_per_point",
    "replace_columns",
    "sample_lattices",
    "scale_and_shift",
    "select_columns",
    "select_lowest",
    "select_masked",
    "shift_hue",
    "shuffle_rows",
    "transform_normals",
    "unpack_cell_keys",
    "zero_rows",
]
