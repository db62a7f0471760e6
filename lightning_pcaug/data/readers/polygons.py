"""Triangles from polygons, strips and fans."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_pcaug.data.geometry import check_faces, check_finite, iterate_blocks


class Ragged(NamedTuple):
    """Lists of ``sizes [F]``, whose ``values`` are concatenated."""

    sizes: np.ndarray
    values: np.ndarray

    @classmethod
    def from_table(cls, table: np.ndarray) -> "Ragged":
        """Return the rows of an ``[F, size]`` table."""
        return cls(np.broadcast_to(np.int32(table.shape[1]), len(table)), table.reshape(-1))

    @classmethod
    def join(cls, chunks: Sequence["Ragged"]) -> "Ragged":
        """Return the lists of all ``chunks``, in order."""
        return cls(*(np.concatenate(arrays) for arrays in zip(*chunks, strict=True)))


def triangulate(vertices: np.ndarray, polygons: Ragged) -> np.ndarray:
    """Return ``[F, 3]`` triangles that cover each polygon exactly, and keep its winding."""
    sizes, corners = polygons
    if (sizes == 3).all():
        return corners.reshape(-1, 3)
    check_faces(corners, len(vertices))
    check_finite(vertices, "coordinates")
    starts = np.cumsum(sizes, dtype=np.int64) - sizes
    triangles = [np.empty((0, 3), corners.dtype)]
    for size in np.unique(sizes[sizes >= 3]).tolist():
        rings = corners[starts[sizes == size, None] + np.arange(size)]
        is_folded = np.concatenate(
            [_find_folded_fans(vertices[rings[block]]) for block in iterate_blocks(len(rings))]
        )
        fans = rings[~is_folded]
        if size == 4:  # In this order a quad mesh keeps the points that stored runs drew from it.
            triangles += [fans[:, [0, 1, 2]], fans[:, [2, 3, 0]]]
        else:
            triangles.append(triangulate_fans(fans))
        triangles += [ring[_clip_ears(vertices[ring])] for ring in rings[is_folded]]
    return np.concatenate(triangles)


def triangulate_fans(rings: np.ndarray) -> np.ndarray:
    """Return the triangles around the first corner of each of ``[..., size]`` rings."""
    first_corner = np.broadcast_to(rings[..., :1], rings[..., 2:].shape)
    return np.stack([first_corner, rings[..., 1:-1], rings[..., 2:]], axis=-1).reshape(-1, 3)


def triangulate_strips(strips: np.ndarray) -> np.ndarray:
    """Return the triangles of concatenated strips, with -1 between them."""
    triangles = np.stack([strips[:-2], strips[1:-1], strips[2:]], axis=1)
    indices = np.arange(len(triangles))
    last_break = np.maximum.accumulate(np.where(triangles[:, 0] == -1, indices, -1))
    is_reversed = (indices - last_break) % 2 == 0
    triangles[is_reversed] = triangles[is_reversed][:, [1, 0, 2]]
    return triangles[(triangles != -1).all(axis=1)]


def _compute_fan_normals(rings: np.ndarray) -> np.ndarray:
    edges = rings[..., 1:, :] - rings[..., :1, :]
    return np.cross(edges[..., :-1, :], edges[..., 1:, :])


def _find_folded_fans(rings: np.ndarray) -> np.ndarray:
    """Return a mask of the ``[P, size, 3]`` polygons whose fan has a reversed triangle."""
    normals = _compute_fan_normals(rings)
    total = normals.sum(axis=1, keepdims=True)
    return ((normals * total).sum(axis=2) < -1e-9 * (total * total).sum(axis=2)).any(axis=1)


def _clip_ears(ring: np.ndarray) -> np.ndarray:
    """Return the ``[T, 3]`` corner indices that triangulate a concave ``[size, 3]`` polygon."""
    from mapbox_earcut import triangulate_float64

    normal = _compute_fan_normals(ring).sum(axis=0)
    projected = np.ascontiguousarray(np.delete(ring - ring[0], np.abs(normal).argmax(), axis=1))
    triangles = triangulate_float64(projected, np.array([len(ring)], np.uint32)).reshape(-1, 3)
    is_reversed = _compute_fan_normals(ring[triangles]).sum(axis=(0, 1)) @ normal < 0
    return triangles[:, ::-1] if is_reversed else triangles
