"""Shape ids: hashes of a shape's contents, independent of its name, row order and format.

Checkpoints store these ids and splits are drawn from them, so they must never change.
"""

from typing import Any

import numpy as np

from lightning_pcaug.data.geometry import Geometry, check_faces, compute_bounds, iterate_blocks

_LOW_HALF = np.uint64(2**32 - 1)


def compute_shape_id(geometry: Geometry) -> np.uint64:
    """Return 64 bits: the upper half from the coordinates, the lower from the features too."""
    low, high = compute_bounds(geometry.vertices)
    # Rounding to float32 makes a text file equal to its binary copy, but would also make small
    # objects equal that are far from the origin along every axis.
    is_far = (np.abs(low) > 1e5 * (high - low)).all()
    precision = np.float64 if is_far else np.float32
    # A sum is independent of row order. A mesh's runs over corners, since STL repeats vertices.
    vertex_count = len(geometry.vertices)
    uses = None if geometry.faces is None else count_vertex_uses(geometry.faces, vertex_count)
    totals = np.zeros(2, dtype=np.uint64)
    for block in iterate_blocks(vertex_count):
        points = geometry.take(block)
        for index, hashes in enumerate(_hash_points(points.vertices, points.features, precision)):
            totals[index : index + 1] += (hashes if uses is None else hashes * uses[block]).sum()
    return _join_halves(totals[0], totals[1])


def compute_cloud_ids(clouds: np.ndarray, features: np.ndarray | None = None) -> np.ndarray:
    """Return the ``[S]`` ids of ``[S, N, 3]`` clouds with ``[S, N, K]`` features, all at once."""
    ids = np.empty(len(clouds), dtype=np.uint64)
    chunk_size = 1 + 2**15 // clouds.shape[1]
    for start in range(0, len(clouds), chunk_size):
        chunk = slice(start, start + chunk_size)
        chunk_features = None if features is None else features[chunk]
        hashes = _hash_points(clouds[chunk], chunk_features, np.float32)
        ids[chunk] = _join_halves(*(each.sum(axis=1) for each in hashes))
    return ids


def get_coordinate_hashes(ids: np.ndarray) -> np.ndarray:
    """Return the upper half of each id, which features do not affect."""
    return ids & ~_LOW_HALF


def scramble_bits(values: np.ndarray) -> np.ndarray:
    """Apply a pseudorandom bijection to uint64 values: SplitMix64's finaliser."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    return values ^ (values >> np.uint64(31))


def count_vertex_uses(faces: np.ndarray, vertex_count: int) -> np.ndarray:
    """Return, for each vertex, the number of face corners that refer to it."""
    check_faces(faces, vertex_count)
    uses = np.zeros(vertex_count, dtype=np.uint32)
    for block in iterate_blocks(len(faces)):
        np.add.at(uses, faces[block].ravel(), np.uint32(1))
    return uses


def _hash_rows(values: np.ndarray, precision: type[np.floating]) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = values.astype(precision) + precision(0)  # The sum turns -0 into 0.
    bits = rounded.view(f"u{rounded.itemsize}")
    hashes = np.zeros(values.shape[:-1], dtype=np.uint64)
    for column in range(values.shape[-1]):
        hashes ^= bits[..., column]
        hashes *= np.uint64(0xD6E8FEB86659FD93)
        hashes ^= hashes >> np.uint64(32)
    return scramble_bits(hashes)


def _hash_points(
    vertices: np.ndarray, features: np.ndarray | None, precision: type[np.floating]
) -> tuple[np.ndarray, np.ndarray]:
    """Return a hash of each point's coordinates, and one of its coordinates and features."""
    hashes = _hash_rows(vertices, precision)
    if features is None:
        return hashes, hashes
    return hashes, scramble_bits(hashes ^ _hash_rows(features, np.float32))


def _join_halves(upper: Any, lower: Any) -> Any:
    return (upper & ~_LOW_HALF) | (lower & _LOW_HALF)
