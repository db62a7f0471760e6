"""Applies consecutive affine maps and selections to a packed batch with few passes over it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightning_pcaug.augment.affine import AffineMap, AffineTransform, call_sample_affine
from lightning_pcaug.augment.draws import Rng
from lightning_pcaug.augment.normals import move_points
from lightning_pcaug.augment.selection import SelectionTransform, call_select
from lightning_pcaug.internals import get_forward_hooks
from lightning_pcaug.ops.packed import gather_rows
from lightning_pcaug.serialization.classes import is_overridden
from lightning_pcaug.structures import Clouds


def is_fusable(step: Any) -> bool:
    """Return whether `sample_affine` or `select` describes all that a call of `step` does."""
    if isinstance(step, AffineTransform):
        base, methods = AffineTransform, ("forward", "transform", "move", "compute_coordinates")
    elif isinstance(step, SelectionTransform) and not step.reads_fields:
        base, methods = SelectionTransform, ("forward", "transform")  # type: ignore[assignment]
    else:
        return False
    if any(is_overridden(step, name, base) for name in methods):
        return False
    return step.normals is None and not get_forward_hooks(step)


def apply_fused(
    steps: Sequence[AffineTransform | SelectionTransform], clouds: Clouds, rng: Rng
) -> Clouds:
    """Apply `steps` to packed `clouds`, gathering each field and updating normals once."""
    # Until the end, only the coordinates and the fields that selections add are processed.
    geometry = clouds.replace(points=clouds.xyz, channels=None, per_point={})
    dtype = geometry.points.dtype
    pending: AffineMap | None = None
    applied = AffineMap()
    rows: Tensor | None = None

    def apply_pending() -> None:
        nonlocal geometry, pending, applied
        if pending is not None:
            geometry = geometry.with_points(pending.apply(geometry))
            if (matrix := pending.get_normal_matrix()) is not None:
                applied = applied.append(AffineMap(matrix), dtype)
            pending = None

    for step in steps:
        if isinstance(step, SelectionTransform):
            apply_pending()
            selection = call_select(step, geometry, rng)
            geometry = geometry.select(selection)
            if selection.index is not None:
                rows = selection.index if rows is None else gather_rows(rows, selection.index)
            continue
        if step.reads_coordinates:
            apply_pending()
        affine = call_sample_affine(step, geometry, rng)
        pending = affine if pending is None else pending.append(affine, dtype)
    apply_pending()

    if rows is not None:
        clouds = _gather_fields(clouds, rows, geometry)
    elif geometry.per_point:
        clouds = clouds.with_fields(**geometry.per_point)
    return move_points(clouds, geometry.points, applied.matrix)


def _gather_fields(clouds: Clouds, rows: Tensor, geometry: Clouds) -> Clouds:
    """Return `clouds` at `rows`, with the offsets and new fields of `geometry`."""
    has_channels = clouds.points.shape[1] > 3
    points = gather_rows(clouds.points, rows) if has_channels else geometry.points
    per_point = {
        name: gather_rows(values, rows)
        for name, values in clouds.per_point.items()
        if name not in geometry.per_point
    }
    return clouds.replace(
        points=points.to(clouds.points.dtype),
        per_point={**per_point, **geometry.per_point},
        offsets=geometry.offsets,
    )
