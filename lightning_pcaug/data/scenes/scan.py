"""A grid-sampled scan, whose row order is its spatial index."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

# In cells. A power of two, so that a float32 coordinate's strip is exact.
STRIP_WIDTH = 8
# The search radii for N points, in units of sqrt(N) cells. A fully sampled plane needs 0.56.
_SEARCH_RADII = (0.75, 1.2, 2.4)


class Scan(NamedTuple):
    """One point of each occupied grid cell.

    Rows are sorted by strip, ``floor(x / STRIP_WIDTH)``, and within a strip by y. A region is
    therefore found by binary search, which reads only a few pages of a memory-mapped scan.

    Attributes:
        points: ``[S, C]`` float32: xyz in cells from ``origin`` with z up, then the unscaled
            features and heights.
        origin: ``[3]`` float64, in cells from the file's origin.
    """

    points: np.ndarray
    origin: np.ndarray

    def find_strip_start(self, x: float) -> int:
        """Return the first row of the strip that holds ``x``, or of the next one with points."""
        return int(self.points[:, 0].searchsorted(np.float32(x // STRIP_WIDTH * STRIP_WIDTH)))

    def find_strips(self, low: float, high: float) -> slice:
        """Return the rows of the strips that hold x from ``low`` to ``high``."""
        return slice(self.find_strip_start(low), self.find_strip_start(high + STRIP_WIDTH))

    def find_nearest(self, centre: np.ndarray, count: int) -> np.ndarray:
        """Return the sorted rows of the ``count`` points horizontally nearest to a ``[2]`` centre.

        There are fewer if `get_max_radius` does not hold that many.
        """
        for factor in _SEARCH_RADII:
            radius = factor * math.sqrt(count)
            rows = self._find_square(centre, radius)
            squares = self.get_squared_distances(rows, centre)
            is_inside = squares <= radius**2
            if np.count_nonzero(is_inside) >= count:
                return rows[np.sort(squares.argpartition(count - 1)[:count])]
        return rows[is_inside]

    def get_squared_distances(self, rows: np.ndarray, centre: np.ndarray) -> np.ndarray:
        """Return the squared horizontal distance of each of ``rows`` from a ``[2]`` centre."""
        x, y = (self.points[:, axis][rows] - centre[axis] for axis in (0, 1))
        return x * x + y * y

    def _find_square(self, centre: np.ndarray, radius: float) -> np.ndarray:
        """Return rows that include all points within ``radius`` of ``centre`` along x and y."""
        x, y = map(float, centre)
        strips = np.arange((x - radius) // STRIP_WIDTH, (x + radius) // STRIP_WIDTH + 2)
        # Keys of another dtype would make NumPy convert the whole column.
        starts = self.points[:, 0].searchsorted((strips * STRIP_WIDTH).astype(np.float32))
        limits = np.array([y - radius, y + radius], np.float32)
        ranges = [
            start + self.points[start:stop, 1].searchsorted(limits)
            for start, stop in pairwise(starts)
        ]
        return np.concatenate([np.arange(*bounds) for bounds in ranges])


def get_max_radius(point_count: int) -> float:
    """Return the largest radius, in cells, of a crop of ``point_count`` points."""
    return _SEARCH_RADII[-1] * math.sqrt(point_count)


def iterate_slabs(x: np.ndarray, min_size: int) -> Iterator[slice]:
    """Divide rows that are sorted by strip into slabs: runs of whole strips.

    Each slab but the last has at least ``min_size`` rows. ``x`` is their float32 coordinate.
    """
    start = 0
    while start < len(x):
        last_row = min(start + min_size, len(x)) - 1
        limit = (x[last_row] // STRIP_WIDTH + 1) * STRIP_WIDTH
        # At 2**27 cells from the origin, adding a strip no longer changes a float32.
        stop = max(int(x.searchsorted(limit)), last_row + 1)
        yield slice(start, stop)
        start = stop
