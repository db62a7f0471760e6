"""From the contents of a file to a `Scan`: grid sampling, heights and intensity ranks."""

from collections.abc import Iterator

import numpy as np
import torch

from lightning_pcaug.data.geometry import Geometry, iterate_blocks
from lightning_pcaug.data.preprocessing import OutOfRangeError, check_cloud_range
from lightning_pcaug.data.readers.columns import canonicalise_name
from lightning_pcaug.data.scenes.scan import STRIP_WIDTH, Scan, get_max_radius, iterate_slabs
from lightning_pcaug.data.scenes.settings import ScenePreprocessing
from lightning_pcaug.ops import knn, packed

# The number of points that are processed at once, which bounds the size of temporary arrays.
_SLAB_SIZE = 1 << 18
# For each of `HEIGHT_CHANNELS`: the width of a column in cells, and the columns in a window.
_HEIGHT_WINDOWS = ((2, 21), (16, 45))
# A scan whose crops hold under this fraction of `num_points` is too sparse for the grid.
_MIN_CROP_FILL = 1 / 16
_SUMMARY_SIZE = 1024


def prepare_scan(
    settings: ScenePreprocessing, geometry: Geometry, is_valid: np.ndarray
) -> tuple[Scan, np.ndarray]:
    """Return the scan of a file's ``[V]`` valid points, and the file's row of each of its rows."""
    if not is_valid.any():
        raise ValueError("has no point with a return that is neither withheld nor noise")
    if settings.features and geometry.features is None:
        raise ValueError(f"has no {', '.join(settings.features)}")
    # Stray points do not move the median, so float32 keeps the precision of all others.
    summary = geometry.vertices[take_evenly(np.flatnonzero(is_valid))]
    origin = np.median(_convert_to_cells(settings, summary), axis=0)
    origin -= origin % _HEIGHT_WINDOWS[-1][0]  # Cells, columns and strips do not depend on it.

    rng, slab_rows = torch.Generator().manual_seed(0), []
    for rows, xyz in iterate_file_slabs(settings, geometry.vertices, is_valid, origin):
        # The first point of a cell would depend on the file's order, which may follow the labels.
        kept = np.flatnonzero(_choose_per_cell(xyz, rng)[0])
        strips = xyz[kept, 0] // STRIP_WIDTH
        slab_rows.append(rows[kept[np.lexsort((xyz[kept, 1], strips))]])

    file_rows = np.concatenate(slab_rows)
    scan = Scan(np.empty((len(file_rows), len(settings.channels)), np.float32), origin)
    for block in iterate_blocks(len(file_rows)):
        points = geometry.take(file_rows[block])
        scan.points[block, :3] = _convert_to_cells(settings, points.vertices) - origin
        if settings.features:
            scan.points[block, 3 : -len(_HEIGHT_WINDOWS)] = points.features
    for channel, name in enumerate(settings.features, 3):
        if canonicalise_name(name) == "intensity":
            _convert_to_ranks(scan.points[:, channel])
    for channel, window in enumerate(_HEIGHT_WINDOWS, -len(_HEIGHT_WINDOWS)):
        _fill_heights(scan, scan.points[:, channel], *window)
    return scan, file_rows


def iterate_file_slabs(
    settings: ScenePreprocessing, vertices: np.ndarray, is_valid: np.ndarray, origin: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows of a file's valid points by slab, with their coordinates in a `Scan`."""
    x = np.empty(len(vertices), np.float32)
    for block in iterate_blocks(len(x)):
        x[block] = _convert_to_cells(settings, vertices[block])[:, 0] - origin[0]
    x[~is_valid] = np.inf
    order = x.argsort()[: np.count_nonzero(is_valid)]
    x = x[order]
    for slab in iterate_slabs(x, _SLAB_SIZE):
        rows = np.sort(order[slab])
        xyz = _convert_to_cells(settings, vertices[rows]) - origin
        yield rows, np.ascontiguousarray(xyz, np.float32)


def check_scan_range(settings: ScenePreprocessing, scan: Scan) -> str | None:
    """As `check_cloud_range`, for a scan's features, its density and its size."""
    point_count, grid = settings.num_points, f"grid_size={settings.grid_size:g}"
    message = check_cloud_range(settings, take_evenly(scan.points))
    centres = take_evenly(scan.points, 9)[:, :2]
    crop_size = np.median([len(scan.find_nearest(centre, point_count)) for centre in centres])
    if crop_size < _MIN_CROP_FILL * min(point_count, len(scan.points)):
        radius = get_max_radius(point_count) * settings.grid_size
        message = (
            f"is too sparse for {grid}: a typical point has {crop_size:.0f} point(s) within "
            f"{radius:.3g} m. If it is not in metres, pass input_scale={{'xyz': FACTOR}}, which "
            "multiplies its coordinates; or else train with a larger grid_size"
        )
        if not settings.allow_out_of_range:
            raise OutOfRangeError(message)
    elif 2 * len(scan.points) < point_count:
        message = (
            f"has {len(scan.points)} point(s) at {grid}, so they are repeated to fill a crop of "
            f"num_points={point_count}"
        )
    return message


def count_removed_points(geometry: Geometry, is_valid: np.ndarray) -> dict[str, int]:
    """Return the counts that `warn_removed_points` reports."""
    flagged_count = 0 if geometry.excluded is None else int(np.count_nonzero(geometry.excluded))
    invalid_count = len(is_valid) - int(np.count_nonzero(is_valid))
    return {"dropped": invalid_count - flagged_count, "flagged": flagged_count}


def take_evenly(values: np.ndarray, count: int = _SUMMARY_SIZE) -> np.ndarray:
    """Return ``count`` evenly spaced rows of ``values``, with repeats if it has fewer."""
    return values[(2 * np.arange(count) + 1) * len(values) // (2 * count)]


def _convert_to_cells(settings: ScenePreprocessing, vertices: np.ndarray) -> np.ndarray:
    """Return float64 coordinates in cells, rotated so that z is up."""
    up_index = "xyz".index(settings.get_up_axis(""))
    return np.roll(vertices, 2 - up_index, 1) * (settings.unit_factors[0] / settings.grid_size)


def _choose_per_cell(xyz: np.ndarray, rng: torch.Generator | None) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of one point in each unit cell, and the row chosen for each point's cell.

    The choice is random, or without ``rng`` the first.
    """
    offsets, chosen_rows = torch.tensor([0, len(xyz)]), torch.empty(len(xyz), dtype=torch.int64)
    cells = packed.get_cell_keys(torch.from_numpy(xyz), offsets, 1.0)
    mask = packed.choose_per_cell(cells, offsets, rng is not None, rng, chosen_rows)
    return mask.numpy(), chosen_rows.numpy()


def _convert_to_ranks(values: np.ndarray) -> None:
    """Replace each value by its quantile in the scan, which no sensor's gain or unit changes."""
    quantiles = np.sort(take_evenly(values))
    for block in iterate_blocks(len(values)):
        bounds = (quantiles.searchsorted(values[block], side) for side in ("left", "right"))
        values[block] = sum(bounds) / (2 * len(quantiles))


def _fill_heights(scan: Scan, heights: np.ndarray, column_width: int, window_size: int) -> None:
    """Store each point's height above the morphological opening of the columns' lowest points.

    An opening, a minimum and then a maximum over a window, removes what is narrower than the
    window and keeps slopes. The logarithm resolves both grass and roofs.
    """
    margin = 2 * column_width * (np.sqrt(window_size / np.pi) + 1)
    for slab in iterate_slabs(scan.points[:, 0], 4 * _SLAB_SIZE):
        x = scan.points[slab, 0]
        context = scan.find_strips(x.min() - margin, x.max() + margin)
        columns = np.floor(scan.points[context, :3] / np.float32(column_width))
        columns[:, 2] = 0
        is_first, first_rows = _choose_per_cell(columns, None)
        z = np.ascontiguousarray(scan.points[context, 2])
        floor = z.copy()
        np.minimum.at(floor, first_rows, z)
        windows = knn(torch.from_numpy(columns[is_first])[None], window_size)[0].numpy()
        floor[is_first] = floor[is_first][windows].min(1)[windows].max(1)
        own = slice(slab.start - context.start, slab.stop - context.start)
        heights[slab] = np.log1p(4 * np.maximum(z[own] - floor[first_rows[own]], 0))
