"""Per-cloud geometry on float32 or float64 `[T, 3]` rows, with parameters of the same dtype."""

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_pcaug.ops.native import extension, launch
from lightning_pcaug.ops.packed.backend import can_use_kernel, match_dtype
from lightning_pcaug.ops.packed.indexing import repeat_per_point


def apply_affine(
    xyz: Tensor, offsets: Tensor, matrix: Tensor, translation: Tensor | None = None
) -> Tensor:
    """Return `xyz @ matrix + translation`, for `[B, 3, 3]` and `[B, 3]` per-cloud parameters."""
    matrix, translation = match_dtype(matrix, xyz), match_dtype(translation, xyz)
    if can_use_kernel(xyz, matrix, translation):
        result = xyz.new_empty(xyz.shape)
        launch(extension.apply_affine, xyz, offsets, matrix, translation, result)
        return result
    # Elementwise products keep their precision under autocast and TF32.
    rows = matrix if translation is None else torch.cat([matrix, translation[:, None]], 1)
    rows = repeat_per_point(rows, offsets, len(xyz))
    x, y, z = xyz.split(1, 1)
    result = x * rows[:, 0] if translation is None else rows[:, 3].addcmul(x, rows[:, 0])
    return result.addcmul(y, rows[:, 1]).addcmul(z, rows[:, 2]).contiguous()


def transform_normals(normals: Tensor, offsets: Tensor, matrix: Tensor) -> Tensor:
    """Return the unit normals of surfaces whose points are multiplied by `[B, 3, 3]` `matrix`.

    Normals follow the inverse transpose. A zero normal stays zero.
    """
    matrix = match_dtype(matrix, normals)
    if can_use_kernel(normals, matrix):
        result = normals.new_empty(normals.shape)
        launch(extension.transform_normals, normals, offsets, matrix, result)
        return result
    # Cofactors are the inverse transpose times the determinant, and exist for any matrix.
    cofactors = torch.linalg.cross(matrix.roll(-1, 1), matrix.roll(-2, 1))
    determinant = (cofactors * matrix).sum(2, keepdim=True)
    cofactors = cofactors.where(determinant >= 0, -cofactors)
    return F.normalize(apply_affine(normals, offsets, cofactors), dim=1)


def get_squared_distances(xyz: Tensor, offsets: Tensor, centres: Tensor) -> Tensor:
    """Return float32 `[T]` squared distances from each cloud's row of `[B, 3]` `centres`."""
    if can_use_kernel(xyz, centres):
        result = xyz.new_empty(xyz.shape[0], dtype=torch.float32)
        launch(extension.get_squared_distances, xyz, offsets, centres, result)
        return result
    return (xyz - repeat_per_point(centres, offsets, len(xyz))).square().sum(1).float()


def mask_in_box(xyz: Tensor, offsets: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Return the `[T]` mask of points from `[B, 3]` `low` to `high`, both inclusive."""
    if can_use_kernel(xyz, low, high):
        mask = xyz.new_empty(xyz.shape[0], dtype=torch.bool)
        launch(extension.mask_in_box, xyz, offsets, low, high, mask)
        return mask
    low, high = repeat_per_point(torch.stack([low, high], 1), offsets, len(xyz)).unbind(1)
    return ((xyz >= low) & (xyz <= high)).all(1)
