"""Batched geometry that transforms, mixers and corruptions share.

Functions with an optional `layout` take dense `[B, N, C]` points by default. Their per-cloud
results broadcast against the points.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from lightning_pcaug.ops.checks import disable_autocast, to_full_precision
from lightning_pcaug.structures.layout import Layout, get_layout


def multiply(rows: Tensor, matrix: Tensor) -> Tensor:
    """Return `rows @ matrix` in the dtype of `rows`, even under autocast."""
    matrix = matrix.to(rows.dtype)
    if not torch.is_autocast_enabled(rows.device.type):  # The context costs more than the product.
        return rows @ matrix
    with disable_autocast(rows):
        return rows @ matrix


def build_rotation_matrix(angles: Tensor) -> Tensor:
    """Return `Rz Ry Rx` as `[..., 3, 3]`, from `[..., 3]` angles about x, y and z in radians."""
    (cx, cy, cz), (sx, sy, sz) = angles.cos().unbind(-1), angles.sin().unbind(-1)
    entries = [
        *(cz * cy, cz * sy * sx - sz * cx, cz * sy * cx + sz * sx),
        *(sz * cy, sz * sy * sx + cz * cx, sz * sy * cx - cz * sx),
        *(-sy, cy * sx, cy * cx),
    ]
    return torch.stack(entries, -1).unflatten(-1, (3, 3))


def compute_radius(xyz: Tensor, layout: Layout | None = None) -> Tensor:
    """Return each cloud's greatest distance from the origin. It is never zero."""
    layout = layout or get_layout(xyz)
    return layout.expand(layout.amax(vector_norm(xyz, dim=-1)).clamp_min(1e-12)[:, None])


def compute_bounding_ball(points: Tensor, layout: Layout | None = None) -> tuple[Tensor, Tensor]:
    """Return each cloud's mean, and its radius about that mean."""
    layout = layout or get_layout(points)
    xyz = to_full_precision(points[..., :3])
    centre = layout.expand(layout.mean(xyz))
    return centre, compute_radius(xyz - centre, layout)


class UnitBall(NamedTuple):
    """Coordinates in the unit ball, and the `centre` and `radius` that normalised them."""

    xyz: Tensor
    centre: Tensor
    radius: Tensor


def fit_unit_ball(points: Tensor, layout: Layout | None = None) -> UnitBall:
    centre, radius = compute_bounding_ball(points, layout)
    return UnitBall((points[..., :3] - centre) / radius, centre, radius)


def to_unit_ball(points: Tensor, layout: Layout | None = None) -> Tensor:
    return fit_unit_ball(points, layout).xyz


def compute_distances(points: Tensor, centre_index: Tensor, layout: Layout) -> Tensor:
    """Return each point's distance from the point of its cloud at `[B]` `centre_index`."""
    xyz = to_full_precision(points.detach()[..., :3])
    return vector_norm(xyz - layout.expand(layout.gather(xyz, centre_index)), dim=-1)


def compute_relative_distances(points: Tensor, centre_index: Tensor, layout: Layout) -> Tensor:
    """Return `compute_distances` in units of each cloud's radius."""
    _, radius = compute_bounding_ball(points.detach(), layout)
    return compute_distances(points, centre_index, layout) / radius[..., 0]
