"""Removal of the rows of a point file that are not part of its shape."""

from typing import NamedTuple

import numpy as np

from lightning_pcaug.data.geometry import Geometry, find_valid_returns, iterate_blocks
from lightning_pcaug.data.splitting.identity import compute_shape_id

# The candidates are the outermost points: one point in 50, and at most 64. The rest is the core.
_POINTS_PER_CANDIDATE, _MAX_CANDIDATES = 50, 64
# Points closer than this fraction of the core's radius are connected.
_CONNECTION_DISTANCE = 0.5
# A connected component with more points than this is a detached part of the shape.
_MAX_COMPONENT_SIZE = 8
_SUBSAMPLE_SIZE = 4096


class RemovedCounts(NamedTuple):
    """The numbers of rows with no return, marked as withheld or noise, and isolated."""

    dropped: int = 0
    flagged: int = 0
    outliers: int = 0


def filter_points(
    scan: Geometry, remove_outliers: bool, overwrite: bool
) -> tuple[Geometry, np.uint64, RemovedCounts]:
    """Return the usable points, the shape's id, and how many rows were removed for each cause.

    With ``overwrite``, the result reuses the memory of ``scan``.
    """
    is_valid = find_valid_returns(scan)
    if not is_valid.any():
        raise ValueError(
            f"has no point with a return: all {len(is_valid)} rows are 0 0 0 or non-finite"
        )
    scan, dropped_count = _keep_rows(scan, is_valid, overwrite)
    # Splits follow the id, so it includes the rows whose removal depends on a setting.
    shape_id, flagged_count, outlier_count = compute_shape_id(scan), 0, 0
    if (excluded := scan.excluded) is not None:
        if excluded.all():
            raise ValueError("has only points that are withheld, or whose code is in noise_classes")
        scan, flagged_count = _keep_rows(scan, ~excluded[:, 0], overwrite)
    if remove_outliers and len(outliers := find_outliers(scan.vertices)):
        mask = np.ones(len(scan.vertices), dtype=bool)
        mask[outliers] = False
        scan, outlier_count = _keep_rows(scan, mask, overwrite)
    return scan, shape_id, RemovedCounts(dropped_count, flagged_count, outlier_count)


def find_outliers(points: np.ndarray) -> np.ndarray:
    """Return the sorted row indices of the outliers among finite ``[V, 3]`` points.

    An outlier lies beyond 1.5 times the core's radius, in a small component that no chain of
    points connects to the core. Thin parts are such chains, so they are kept.
    """
    candidate_count = min(len(points) // _POINTS_PER_CANDIDATE, _MAX_CANDIDATES)
    if candidate_count == 0:
        return np.empty(0, dtype=np.int64)
    rows, radii = _find_outermost(points, candidate_count + 1)
    core_radius = radii.min()
    max_gap = _CONNECTION_DISTANCE * core_radius
    is_near_core = radii <= core_radius + max_gap
    if is_near_core.all() or core_radius == 0:
        return np.empty(0, dtype=np.int64)
    candidates = points[rows].astype(np.float64)
    connected = np.linalg.norm(candidates[:, None] - candidates, axis=2) <= max_gap
    connected = np.linalg.matrix_power(connected, len(rows))  # the transitive closure
    is_detached = ~connected[:, is_near_core].any(axis=1)
    return np.sort(rows[is_detached & (connected.sum(axis=1) <= _MAX_COMPONENT_SIZE)])


def _find_outermost(points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of the ``count`` points farthest from the centre, and their distances."""
    # The centre of a trimmed bounding box is insensitive to outliers and to uneven density.
    axes = np.sort(points[:: 1 + len(points) // _SUBSAMPLE_SIZE].T, axis=1).astype(np.float64)
    trim = min(count - 1, axes.shape[1] // 4)
    centre = (axes[:, trim] + axes[:, -1 - trim]) / 2
    rows, squares = np.empty(0, dtype=np.int64), np.empty(0)
    for block in iterate_blocks(len(points)):
        x, y, z = (axis - mean for axis, mean in zip(points[block].T, centre, strict=True))
        block_squares = x * x + y * y + z * z
        farther = np.flatnonzero(block_squares > (squares.min() if len(squares) else -1))
        rows = np.concatenate([rows, block.start + farther])
        squares = np.concatenate([squares, block_squares[farther]])
        outermost = squares.argpartition(-count)[-count:]
        rows, squares = rows[outermost], squares[outermost]
    return rows, np.sqrt(squares)


def _keep_rows(scan: Geometry, mask: np.ndarray, overwrite: bool) -> tuple[Geometry, int]:
    """Return the rows in a ``[V]`` mask, and the number of the others."""
    if mask.all():
        return scan, 0
    removed_count = len(mask) - int(np.count_nonzero(mask))
    return scan.compact(mask) if overwrite else scan.take(mask), removed_count
