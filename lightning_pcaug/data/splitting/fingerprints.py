"""Detecting copies of a shape whose coordinates were rounded differently.

A shape id is exact, so the STL and the OBJ export of one mesh usually have different ids. A
fingerprint holds statistics of the coordinates that change by at most ``e`` if each coordinate
does, and the step to which the file rounds them. Two fingerprints match if their point or face
counts are equal, and rounding can account for the difference in every statistic.

Checkpoints store fingerprints, so their definition must not change.
"""

import base64
from collections.abc import Iterator

import numpy as np

from lightning_pcaug.data.geometry import Geometry, find_valid_returns, iterate_blocks
from lightning_pcaug.data.splitting.identity import count_vertex_uses

FINGERPRINT = np.dtype(
    [
        ("id", "<u8"),
        ("count", "<i4"),  # The number of points, or minus the number of faces.
        ("step", "<f4"),
        ("centre", "<f8", 3),
        # Along each direction, about the centre: maximum, minus minimum, mean absolute deviation.
        ("spread", "<f4", (3, 4)),
    ]
)

# No direction lies in a plane of symmetry of an axis-aligned shape. Each has an L1 norm of 1.
_DIRECTIONS = np.array([[53, 31, 16], [19, -58, 23], [-29, 12, 59], [-43, -36, 21]]) / 100
_POWERS_OF_TEN = 10.0 ** np.arange(1, 10)[:, None]
_SAMPLE_SIZE = 64
# Fractions of a shape's extent. Differences below the first are always attributed to rounding.
_MIN_TOLERANCE = 1e-6
# Coordinates on a coarser grid than this are exact values, not rounded ones. A shape with few
# distinct values, such as a box of 100.1 mm, is weak evidence of rounding and has a lower limit.
_MAX_STEP, _MAX_STEP_FOR_FEW_VALUES, _FEW_VALUES = 1e-2, 1e-4, 16
# Most exporters write six decimals, whatever the size of the shape.
_EXPORTER_STEP = 1e-6


def compute_fingerprint(geometry: Geometry) -> np.ndarray:
    """Return the 0-dimensional `FINGERPRINT` of a file's geometry, with ``id`` left at 0."""
    fingerprint, vertices = np.zeros((), FINGERPRINT), geometry.vertices
    if geometry.faces is None:
        weights = find_valid_returns(geometry)
        fingerprint["count"] = np.count_nonzero(weights)
    else:  # STL repeats each vertex for every face that uses it.
        weights = count_vertex_uses(geometry.faces, len(vertices))
        fingerprint["count"] = -len(geometry.faces)
    total_weight = weights.sum(dtype=np.float64)
    if total_weight == 0:
        return fingerprint

    def iterate_weighted_points() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for block in iterate_blocks(len(vertices)):
            points, block_weights = vertices[block], weights[block]
            if not block_weights.all():
                points, block_weights = points[block_weights > 0], block_weights[block_weights > 0]
            if len(points):
                yield points, block_weights / total_weight

    with np.errstate(all="ignore"):  # Preparing the file reports non-finite values.
        centre = np.sum(
            [fractions @ points for points, fractions in iterate_weighted_points()], axis=0
        )
        spread, max_value = np.zeros((3, len(_DIRECTIONS))), 0.0
        for points, block_weights in iterate_weighted_points():
            max_value = max(max_value, points.max(), -points.min())
            offsets = _DIRECTIONS @ points.T
            offsets -= (_DIRECTIONS @ centre)[:, None]
            spread[:2] = np.maximum(spread[:2], [offsets.max(axis=1), -offsets.min(axis=1)])
            spread[2] += np.abs(offsets, out=offsets) @ block_weights
        sample = vertices[:: 1 + len(vertices) // _SAMPLE_SIZE]
        fingerprint["step"] = _estimate_step(
            sample, max_value, extent=(spread[0] + spread[1]).max()
        )
        fingerprint["centre"], fingerprint["spread"] = centre, spread
    return fingerprint


def find_matches(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return a mask of the ``queries`` that match a fingerprint in ``references``.

    Takes O(n log n) time: the files of a data set have few distinct steps.
    """
    is_match = np.zeros(len(queries), dtype=bool)
    if len(queries) == 0 or len(references) == 0:
        return is_match
    from scipy.spatial import KDTree

    query_vectors, reference_vectors = _build_vectors(queries), _build_vectors(references)
    extents = np.nan_to_num(queries["spread"][:, :2].sum(axis=1).max(axis=1)).astype(np.float64)
    for step in np.unique(references["step"]):
        tree = KDTree(np.unique(reference_vectors[references["step"] == step], axis=0))
        # Copies that were rounded to the same step have the same rounding errors.
        rounding = np.where(queries["step"] == step, 0, (queries["step"] + step) / 2)
        tolerances = rounding + _MIN_TOLERANCE * extents
        upper_bound = np.nextafter(tolerances.max(), np.inf)
        distances, _ = tree.query(query_vectors, p=np.inf, distance_upper_bound=upper_bound)
        is_match |= distances <= tolerances
    return is_match


def pack_fingerprints(fingerprints: np.ndarray) -> str:
    """Return fingerprints as text, sorted by id and with one for each id."""
    _, indices = np.unique(fingerprints["id"], return_index=True)
    return base64.b64encode(fingerprints[indices].tobytes()).decode()


def unpack_fingerprints(text: str) -> np.ndarray:
    """Return the fingerprints that `pack_fingerprints` stored."""
    return np.frombuffer(base64.b64decode(text), FINGERPRINT)


def _build_vectors(fingerprints: np.ndarray) -> np.ndarray:
    """Return ``[S, 16]`` values, each of which moves no further than any coordinate does."""
    centres, spreads = fingerprints["centre"], fingerprints["spread"].astype(np.float64)
    projected_centres = centres @ _DIRECTIONS.T
    columns = [
        fingerprints["count"][:, None] * 1e40,  # Larger than any tolerance.
        centres,
        projected_centres + spreads[:, 0],
        projected_centres - spreads[:, 1],
        spreads[:, 2] / 2,  # Both a point and the centre can move.
    ]
    return np.nan_to_num(np.hstack(columns), posinf=0, neginf=0)


def _estimate_step(sample: np.ndarray, max_value: float, extent: float) -> float:
    """Return the spacing, at ``max_value``, of the float32 or decimal grid of ``sample``."""
    values = np.unique(np.abs(sample[np.isfinite(sample) & (sample != 0)]))
    if (values == np.rint(values)).all():  # Integers are exact.
        return 0
    is_float32 = (values.astype(np.float32) == values).all()
    errors = values * 1e-14 + (np.spacing(values.astype(np.float32)) / 2 if is_float32 else 0)

    def find_decimal_step(units: np.ndarray | float) -> float:
        factors = _POWERS_OF_TEN / units
        scaled = values * factors
        is_on_grid = (np.abs(scaled - np.rint(scaled)) <= errors * factors).all(axis=1)
        return 1 / _POWERS_OF_TEN[is_on_grid.argmax(), 0] if is_on_grid.any() else 0

    # Text has either a fixed number of decimals or a fixed number of significant digits.
    magnitudes = 10 ** np.floor(np.log10(np.append(values, max_value)))
    steps = [find_decimal_step(1), find_decimal_step(magnitudes[:-1]) * magnitudes[-1]]
    if is_float32:
        steps.append(float(np.spacing(np.float32(max_value))))
    limit = _MAX_STEP * extent
    if len(values) < _FEW_VALUES:
        limit = min(limit, max(_MAX_STEP_FOR_FEW_VALUES * extent, _EXPORTER_STEP))
    return max((step for step in steps if step <= limit), default=0)
