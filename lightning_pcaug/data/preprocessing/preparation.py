"""Filtering, sampling and normalising the geometry of one file."""

from dataclasses import dataclass, replace

import numpy as np

from lightning_pcaug.data.geometry import Geometry, check_finite
from lightning_pcaug.data.preprocessing.filtering import RemovedCounts, filter_points
from lightning_pcaug.data.preprocessing.sampling import (
    OVERSAMPLING,
    prefix_covers_shape,
    sample_surface,
    select_farthest_rows,
)
from lightning_pcaug.data.preprocessing.settings import Preprocessing
from lightning_pcaug.data.preprocessing.statistics import compute_radii
from lightning_pcaug.data.splitting.identity import compute_shape_id

# Rows are the new x, y and z. The first two are rotations, which preserve handedness.
_TO_Y_UP = {
    "x": np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]]),
    "z": np.array([[-1.0, 0, 0], [0, 0, 1], [0, 1, 0]]),
    # ModelNet's point distributions are its meshes with y and z swapped, which is a reflection.
    "modelnet": np.eye(3)[[0, 2, 1]],
}


@dataclass(frozen=True)
class Prepared:
    """The result of `prepare_cloud`.

    Attributes:
        cloud: ``[P, C]`` float32, before `Preprocessing.scale`.
        id: The shape's id, which no setting but ``features`` affects.
        chosen: The sampled points in the file's coordinates, with their parts.
        size: ``[2]``, the radius in file units and the number of usable points; NaN for a mesh.
        removed: The numbers of rows that were removed before sampling.
    """

    cloud: np.ndarray
    id: np.uint64
    chosen: Geometry
    size: np.ndarray
    removed: RemovedCounts


def prepare_cloud(
    settings: Preprocessing,
    geometry: Geometry,
    suffix: str = "",
    in_order: bool = False,
    overwrite: bool = False,
) -> Prepared:
    """Return the unscaled cloud of a file, with its id and size.

    Args:
        settings: How to prepare it.
        geometry: The file's contents.
        suffix: The file's lower-case suffix, which gives the default up axis.
        in_order: Whether the points are expected to be stored in farthest-point order.
        overwrite: Modify ``geometry`` in place, to avoid a copy.
    """
    if len(geometry.vertices) == 0:
        raise ValueError("holds no points")
    if settings.features and geometry.features is None:
        raise ValueError(f"has no {', '.join(settings.features)}")
    if settings.follows_content_up_axis and geometry.up_axis:
        settings = replace(settings, up=geometry.up_axis)
    is_farthest, is_mesh = settings.sampling == "farthest", geometry.faces is not None
    count = settings.kept_points
    if is_mesh:
        check_finite(geometry.vertices, "coordinates")
        surface_count = count * OVERSAMPLING if is_farthest else count
        points = sample_surface(
            geometry, surface_count, settings.seed, is_farthest, settings.normals
        )
        shape_id, removed = compute_shape_id(geometry), RemovedCounts()
    elif settings.normals and geometry.normals is None:
        raise ValueError(
            "has no normals (columns named nx, ny, nz, or unit vectors in columns 4 to 6)"
        )
    else:
        points, shape_id, removed = filter_points(geometry, settings.remove_outliers, overwrite)
    rows = _select_rows(settings, points.vertices, is_mesh, in_order)
    chosen = points.take(np.resize(rows, count))
    columns = (
        chosen.vertices,
        chosen.normals if settings.normals else None,
        chosen.features if settings.features else None,
    )
    cloud = np.hstack([each for each in columns if each is not None])
    cloud = orient_and_normalise(settings, cloud, suffix)
    size = np.full(2, np.nan)
    if not is_mesh:
        size[:] = compute_radii(chosen.vertices[: settings.num_points]), len(points.vertices)
    return Prepared(cloud, shape_id, chosen, size, removed)


def orient_and_normalise(
    settings: Preprocessing, clouds: np.ndarray, suffix: str = ""
) -> np.ndarray:
    """Return float32 ``[..., P, C]`` clouds with y up, centred and, if set, in the unit ball.

    The first ``num_points`` points determine the centre and the scale.
    """
    # Survey coordinates lose their detail in float32 until they are centred.
    planes = np.array(clouds.swapaxes(-1, -2), dtype=np.float64, order="C")
    check_finite(planes, "values")
    xyz, normals = planes[..., :3, :], planes[..., 3:6, :]
    if (rotation := _TO_Y_UP.get(settings.get_up_axis(suffix))) is not None:
        for vectors in (xyz, normals) if settings.normals else (xyz,):
            vectors[:] = rotation @ vectors
    prefix = xyz[..., : settings.num_points]
    if (prefix == prefix[..., :1]).all(axis=(-2, -1)).any():
        raise ValueError("has no extent: all points of a cloud coincide")
    xyz -= prefix.mean(axis=-1, keepdims=True)
    if settings.normalise:
        xyz /= np.sqrt(_compute_squared_norms(prefix).max(axis=-1, keepdims=True))
    if settings.normals:
        norms = np.sqrt(_compute_squared_norms(normals))
        np.divide(normals, norms, out=normals, where=norms > 0)
    return np.stack(list(np.moveaxis(planes, -2, 0)), axis=-1, dtype=np.float32)


def normalise(clouds: np.ndarray) -> np.ndarray:
    """Centre ``[..., N, 3]`` or ``[..., N, 6]`` clouds in the unit ball, with unit normals."""
    settings = Preprocessing(clouds.shape[-2], normals=clouds.shape[-1] == 6)
    return orient_and_normalise(settings, clouds)


def _select_rows(
    settings: Preprocessing, points: np.ndarray, is_mesh: bool, in_order: bool
) -> np.ndarray:
    """Return the indices of at most ``kept_points`` of ``[V, 3]`` points."""
    count = min(len(points), settings.kept_points)
    if settings.sampling == "farthest":
        if in_order and prefix_covers_shape(points, settings.num_points):
            return np.arange(count)
        return select_farthest_rows(points, settings.kept_points)
    if is_mesh:  # Its surface points are already random.
        return np.arange(count)
    # The draw is independent of the file's name, so a copy or another format gives the same cloud.
    return np.random.default_rng(settings.seed).choice(len(points), count, replace=False)


def _compute_squared_norms(vectors: np.ndarray) -> np.ndarray:
    """Return the ``[..., 1, N]`` squared norms of ``[..., 3, N]`` vectors."""
    return np.einsum("...ij,...ij->...j", vectors, vectors)[..., None, :]
