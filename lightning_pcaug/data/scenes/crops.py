"""Overlapping crops that cover a scan, and the network's input for a crop."""

import math
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from lightning_pcaug.data.scenes.scan import Scan, get_max_radius
from lightning_pcaug.data.scenes.settings import ScenePreprocessing

# The largest fraction of a crop that is its core. Each point is in about 1 / this many crops.
_CORE_FRACTION = 1 / 3
# The number of points in a batch of prediction or evaluation.
_BATCH_POINT_COUNT = 1 << 14


class Crop(NamedTuple):
    """A core, which no other crop of the cover has, and the points around it.

    Attributes:
        rows: ``[M]`` distinct rows of the scan, for M up to ``num_points``.
        is_core: ``[M]`` bool.
        weights: ``[M]`` float32, which fall from 1 at the centre to nearly 0 at the edge.
    """

    rows: np.ndarray
    is_core: np.ndarray
    weights: np.ndarray


def iterate_crop_batches(scan: Scan, point_count: int, first_row: int = 0) -> Iterator[list[Crop]]:
    """Yield batches of crops whose cores partition the rows of ``scan`` from ``first_row`` on."""
    for cores in iterate_core_batches(scan, point_count, first_row):
        yield [_build_crop(scan, core, point_count) for core in cores]


def iterate_core_batches(
    scan: Scan, point_count: int, first_row: int
) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield the rows of the cores of each batch of `iterate_crop_batches`."""
    cores = _partition_rows(scan, np.arange(first_row, len(scan.points)), point_count)
    return batched(cores, math.ceil(_BATCH_POINT_COUNT / point_count))


def count_core_rows(crops: Sequence[Crop]) -> int:
    """Return the number of the scan's rows that ``crops`` complete."""
    return sum(int(np.count_nonzero(crop.is_core)) for crop in crops)


def convert_to_input(settings: ScenePreprocessing, points: np.ndarray) -> np.ndarray:
    """Return ``[..., C]`` rows of a scan in metres with y up, and with scaled features."""
    result = settings.scale(points).copy()
    result[..., :3] = points[..., [1, 2, 0]] * settings.grid_size
    return result


def gather_crops(
    settings: ScenePreprocessing, scan: Scan, crop_rows: list[np.ndarray]
) -> np.ndarray:
    """Return the centred ``[B, num_points, C]`` input. A crop of fewer rows repeats them."""
    points = scan.points[np.stack([np.resize(rows, settings.num_points) for rows in crop_rows])]
    for axis in range(3):
        points[..., axis] -= points[..., axis].mean(1, np.float64, keepdims=True)
    return convert_to_input(settings, points)


def _partition_rows(scan: Scan, rows: np.ndarray, point_count: int) -> Iterator[np.ndarray]:
    """Yield the leaves of a k-d tree over ``rows``: rectangles with nearly equal point counts."""
    leaf_count = math.ceil(len(rows) / math.ceil(_CORE_FRACTION * point_count))
    longer_axis = max((scan.points[:, axis][rows] for axis in (0, 1)), key=np.ptp)
    if leaf_count > 1:
        lower_count = len(rows) * (leaf_count // 2) // leaf_count
        is_lower = np.zeros(len(rows), bool)
        is_lower[longer_axis.argpartition(lower_count)[:lower_count]] = True
    elif np.ptp(longer_axis) > get_max_radius(point_count):
        is_lower = longer_axis < longer_axis.min() + np.float64(np.ptp(longer_axis)) / 2
    else:
        yield rows
        return
    yield from _partition_rows(scan, rows[is_lower], point_count)
    yield from _partition_rows(scan, rows[~is_lower], point_count)


def _build_crop(scan: Scan, core: np.ndarray, point_count: int) -> Crop:
    centre = np.array([scan.points[:, axis][core].mean(dtype=np.float64) for axis in (0, 1)])
    centre = centre.astype(np.float32)
    context = np.setdiff1d(scan.find_nearest(centre, point_count), core, assume_unique=True)
    # Where the density varies, some of the core is not among the nearest points.
    if len(context) > (count := point_count - len(core)):
        context = context[scan.get_squared_distances(context, centre).argpartition(count)[:count]]
    rows = np.concatenate([core, context])
    order = rows.argsort(kind="stable")
    squares = scan.get_squared_distances(rows[order], centre)
    weights = (1 - squares / (squares.max() + 1)) ** 2 + 0.01
    return Crop(rows[order], order < len(core), weights)
