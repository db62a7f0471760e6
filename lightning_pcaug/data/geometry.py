"""The contents of a file, and which of its rows are valid."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

# The number of rows that are processed at once, which bounds the size of temporary arrays.
_BLOCK_ROWS = 1 << 14
# With fewer points than this, a single point at the origin is always valid.
_MIN_POINTS_FOR_ORIGIN_TEST = 16


class Geometry(NamedTuple):
    """The contents of a mesh or point file.

    Attributes:
        vertices: ``[V, 3]`` float64.
        faces: ``[F, 3]`` indices into the vertices; None for a point file.
        normals: ``[V, 3]``, if they were selected and the file has them.
        features: ``[V, K]``, the selected feature columns.
        parts: ``[V, 1]`` the selected part labels.
        excluded: ``[V, 1]`` bool, true for a point that the file flags as withheld or noise.
            None if the column selection excludes no point.
        up_axis: "z" if the contents imply it, as longitude and latitude do; otherwise None.
    """

    vertices: np.ndarray
    faces: np.ndarray | None = None
    normals: np.ndarray | None = None
    features: np.ndarray | None = None
    parts: np.ndarray | None = None
    excluded: np.ndarray | None = None
    up_axis: Literal["z"] | None = None

    def take(self, rows: np.ndarray | slice) -> "Geometry":
        """Return some rows of a point file."""
        arrays = {name: array[rows] for name, array in self._get_point_arrays().items()}
        return self._replace(faces=None, **arrays)

    def compact(self, mask: np.ndarray) -> "Geometry":
        """Return `take` of a ``[V]`` mask, overwriting this geometry's arrays."""
        arrays = self._get_point_arrays().values()
        end = 0
        for block in iterate_blocks(len(mask)):
            start, end = end, end + int(np.count_nonzero(mask[block]))
            for column in (column for array in arrays for column in array.T):
                column[start:end] = column[block][mask[block]]
        return self.take(slice(end))

    def _get_point_arrays(self) -> dict[str, Any]:
        names = "vertices", "normals", "features", "parts", "excluded"
        return {name: array for name in names if (array := getattr(self, name)) is not None}


def iterate_blocks(count: int) -> Iterator[slice]:
    """Yield slices of bounded length that cover ``count`` rows."""
    return (slice(start, start + _BLOCK_ROWS) for start in range(0, count, _BLOCK_ROWS))


def compute_bounds(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and highest ``[3]`` coordinates of ``[V, 3]`` points."""
    # NumPy reduces one column many times faster than the long axis of three.
    return np.array([axis.min() for axis in points.T]), np.array([axis.max() for axis in points.T])


def find_valid_returns(scan: Geometry) -> np.ndarray:
    """Return a ``[V]`` mask that is false where the scanner measured nothing.

    Scanners mark such a row with NaN or infinity, or put it at the origin. One row at the origin
    is valid unless it is far from the other points.
    """
    is_valid = np.ones(len(scan.vertices), dtype=bool)
    for array in (scan.vertices, scan.normals, scan.features):
        for column in () if array is None else array.T:
            is_valid &= np.isfinite(column)
    x, y, z = scan.vertices.T
    at_origin = (x == 0) & (y == 0) & (z == 0)
    count = np.count_nonzero(at_origin)
    others = is_valid & ~at_origin
    if count > 1 or (count == 1 and _is_far_from_origin(scan.vertices, others)):
        return others
    return is_valid


def _is_far_from_origin(points: np.ndarray, mask: np.ndarray) -> bool:
    if np.count_nonzero(mask) < _MIN_POINTS_FOR_ORIGIN_TEST:
        return False
    low, high = compute_bounds(points[mask])
    return bool(np.linalg.norm(np.clip(0, low, high)) > np.linalg.norm(high - low) / 4)


def check_faces(corners: np.ndarray, num_vertices: int) -> None:
    """Raise if an index in ``corners`` is out of range."""
    if corners.size and (corners.min() < 0 or corners.max() >= num_vertices):
        raise ValueError(f"a face names a vertex outside the {num_vertices} that it has")


def check_finite(values: np.ndarray, description: str) -> None:
    """Raise if ``values`` has NaN or infinity."""
    if not np.isfinite(values).all():
        raise ValueError(f"has non-finite {description} (NaN or infinity)")
