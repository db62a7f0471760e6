"""Naming the columns of a file without a header: by ``columns``, or else with xyz first."""

import numpy as np

from lightning_pcaug.data.geometry import Geometry, compute_bounds, find_valid_returns
from lightning_pcaug.data.readers.columns import NAME_COLUMNS_HINT, XYZ, ColumnSelection
from lightning_pcaug.structures.channels import NORMAL_CHANNELS

# The number of rows from which a column's meaning is estimated.
SAMPLE_ROWS = 8192
# No coordinate in metres is this large; seconds since 1970, and GPS time, are.
_MIN_TIMESTAMP = 1e8


def check_column_names(width: int, columns: tuple[str, ...]) -> list[str]:
    """Return ``columns`` as a list, or raise unless it has ``width`` names."""
    if len(columns) != width:
        raise ValueError(f"has {width} columns, but columns=[...] names {len(columns)}")
    return list(columns)


def name_columns(sample: np.ndarray, selection: ColumnSelection) -> list[str]:
    """Name the columns of which ``sample [R, C]`` holds some rows; an unknown one is ``""``.

    Unless the user has named them, xyz come first, and normals are the next three columns or the
    last three, whichever are unit vectors.
    """
    width = sample.shape[1]
    if selection.columns:
        return check_column_names(width, selection.columns)
    names = [*XYZ, *[""] * (width - 3)]
    for start in (3, width - 3) if width >= 6 else ():
        if _are_unit_vectors(
            sample[find_valid_returns(Geometry(sample[:, :3])), start : start + 3]
        ):
            names[start : start + 3] = NORMAL_CHANNELS
            break
    if tuple(names[3:6]) != NORMAL_CHANNELS and _starts_with_colours(sample):
        raise ValueError(
            "is ambiguous: its first three columns are whole numbers from 0 to 255 and later ones "
            f"are not, so they may be colours or x, y, z; {NAME_COLUMNS_HINT}"
        )
    return names


def check_assumed_coordinates(vertices: np.ndarray, names: list[str]) -> None:
    """Raise if the first ``[V, 3]`` columns may be something other than xyz."""
    sample = _sample_valid_points(vertices)
    if len(sample) < 3:
        return
    # Normals in columns 4 to 6 imply that no other column precedes xyz.
    if (
        len(names) > 3
        and tuple(names[3:6]) != NORMAL_CHANNELS
        and (other := _guess_first_column(sample))
    ):
        raise ValueError(f"is ambiguous: its first column may be {other} or x; {NAME_COLUMNS_HINT}")
    if resemble_degrees(sample):
        raise ValueError(
            "is ambiguous: its first columns may be degrees or lengths; name them in a header "
            "or with columns=[...], as lon, lat, alt (in their order) or as x, y, z"
        )


def resemble_degrees(vertices: np.ndarray) -> bool:
    """Return whether x and y are tiny ranges beside z, off the origin and within 360."""
    sample = _sample_valid_points(vertices)
    if len(sample) < 3:
        return False
    low, high = compute_bounds(sample)
    width, height = (high - low)[:2].max(), high[2] - low[2]
    return bool(0 < width < height / 100 and 10 * width < np.abs(high[:2]).max() <= 360)


def _starts_with_colours(sample: np.ndarray) -> bool:
    """Return whether ``sample [R, C]`` starts with three byte columns, and xyz could follow."""
    if sample.shape[1] < 6:
        return False
    is_byte = (np.isnan(sample) | (sample == sample.round().clip(0, 255))).all(axis=0)
    # Voxel coordinates with colours and one other column, such as an intensity, are not ambiguous.
    return bool(is_byte[:3].all() and np.count_nonzero(~is_byte[3:]) >= 2)


def _sample_valid_points(vertices: np.ndarray) -> np.ndarray:
    sample = vertices[:: 1 + len(vertices) // SAMPLE_ROWS]
    return sample[find_valid_returns(Geometry(sample))]


def _guess_first_column(sample: np.ndarray) -> str | None:
    first = sample[:, 0]
    is_integer = (sample == sample.round()).all(axis=0)
    is_increasing = np.diff(first) >= 0
    if is_integer[0]:
        is_distinct = len(np.unique(first)) == len(first)
        if not is_integer[1:].any() or (
            is_distinct and (is_increasing.all() or _is_consecutive(first))
        ):
            return "an index"
    if np.abs(first).min() > _MIN_TIMESTAMP > np.abs(sample[:, 1]).max():
        return "a time"
    # x also increases along each line of a scan, but not from line to line.
    if len(first) >= 5 and (
        is_increasing.all() or (is_increasing.mean() > 0.9 and _correlate_with_index(first) > 0.9)
    ):
        return "a time"
    return None


def _is_consecutive(values: np.ndarray) -> bool:
    return bool(np.ptp(values) == len(values) - 1)


def _correlate_with_index(values: np.ndarray) -> float:
    return float(np.corrcoef(values, np.arange(len(values)))[0, 1])


def _are_unit_vectors(vectors: np.ndarray) -> bool:
    # Scanners write a zero or NaN where they could not estimate a normal.
    is_unit = np.abs(np.linalg.norm(vectors, axis=1) - 1) < 0.02
    return bool(is_unit.sum() > 0.8 * len(vectors))
