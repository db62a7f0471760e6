"""Updates normals when their points move."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_pcaug.augment.geometry import multiply
from lightning_pcaug.ops.checks import to_full_precision
from lightning_pcaug.ops.packed import replace_columns, select_columns, transform_normals
from lightning_pcaug.ops.packed.backend import match_dtype
from lightning_pcaug.structures import Clouds
from lightning_pcaug.structures.channels import FIELD_NAMES, find_channels


def find_normal_channels(clouds: Clouds, normals: bool | None = None) -> slice | None:
    """Return the channels that hold normals. `normals` is the argument of `Transform`."""
    shape = list(clouds.points.shape)
    if normals and shape[-1] < 6:
        raise ValueError(f"normals need channels 3 to 5, but the points are {shape}")
    if normals is not None or shape[-1] < 6:
        return slice(3, 6) if normals else None
    if clouds.channels is None:
        raise ValueError(
            f"the points are {shape}, and may include normals, which must be rotated with the "
            "surface. Name the channels, as in channels=['x', 'y', 'z', 'nx', 'ny', 'nz']: on the "
            "module, in Clouds(points, channels), or as the augmentation's attribute. Or pass "
            "normals=True or normals=False, if the transform or generator has that argument"
        )
    return find_channels(clouds.channels, "normal")


def has_normals(clouds: Clouds, normals: bool | None = None) -> bool:
    has_field = any(name in clouds.per_point for name in FIELD_NAMES["normal"])
    return find_normal_channels(clouds, normals) is not None or has_field


def map_normals(
    clouds: Clouds, function: Callable[[Tensor], Tensor], normals: bool | None = None
) -> Clouds:
    """Return `clouds` with `function` applied to the normals in their channels and fields."""
    if (channels := find_normal_channels(clouds, normals)) is not None:
        columns = to_full_precision(select_columns(clouds.points, channels.start, channels.stop))
        clouds = clouds.with_points(
            replace_columns(clouds.points, channels.start, function(columns))
        )
    for name in FIELD_NAMES["normal"]:
        if (values := clouds.per_point.get(name)) is None:
            continue
        if values.shape[clouds.points.ndim - 1 :] != (3,) or not values.is_floating_point():
            raise ValueError(
                f"{name} must hold three floats per point, got {values.dtype} {list(values.shape)}"
            )
        clouds = clouds.with_fields(
            **{name: match_dtype(function(to_full_precision(values)), values)}
        )
    return clouds


def move_points(
    clouds: Clouds, xyz: Tensor, matrix: Tensor | None = None, normals: bool | None = None
) -> Clouds:
    """Return `clouds` with the coordinates `xyz`, and with their normals updated.

    Args:
        clouds: Dense or packed.
        xyz: The new coordinates.
        matrix: The linear part of the map, for row vectors: `[B, 3, 3]`, or per point
            `[B, N, 3, 3]` if dense and `[1, T, 3, 3]` if packed. None leaves normals unchanged.
        normals: Whether channels 3 to 5 are normals. By default the channel names decide.
    """
    is_complete = clouds.points.shape[-1] == 3 and xyz.dtype == clouds.points.dtype
    points = xyz if is_complete else replace_columns(clouds.points, 0, xyz)
    clouds = clouds.with_points(points)
    if matrix is None or not (normals or points.shape[-1] >= 6 or clouds.per_point):
        return clouds
    return map_normals(clouds, lambda x: _transform_normals(x, matrix, clouds.offsets), normals)


def _transform_normals(normals: Tensor, matrix: Tensor, offsets: Tensor | None) -> Tensor:
    """Return `normals` multiplied by the inverse transpose of `matrix`, at unit length."""
    if offsets is not None and matrix.ndim == 3:
        return transform_normals(normals, offsets, matrix)
    # Cofactors are the inverse transpose times the determinant, and exist for any matrix.
    cofactors = torch.linalg.cross(matrix.roll(-1, -2), matrix.roll(-2, -2))
    determinant = (cofactors * matrix).sum(-1, keepdim=True)
    cofactors = cofactors.where(determinant >= 0, -cofactors)
    if matrix.ndim == 3:
        return F.normalize(multiply(normals, cofactors), dim=-1)
    return F.normalize((normals[..., None] * cofactors).sum(-2), dim=-1).view(normals.shape)
