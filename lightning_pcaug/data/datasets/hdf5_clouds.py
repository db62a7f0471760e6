"""Preparing the clouds of an open HDF5 file, many at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lightning_pcaug.data.geometry import Geometry
from lightning_pcaug.data.labels.sources import LabelSource, index_labels
from lightning_pcaug.data.preprocessing import Preprocessing, prepare_cloud
from lightning_pcaug.data.preprocessing.filtering import find_outliers
from lightning_pcaug.data.preprocessing.preparation import orient_and_normalise
from lightning_pcaug.data.preprocessing.sampling import select_farthest_rows_batched
from lightning_pcaug.data.preprocessing.statistics import compute_radii
from lightning_pcaug.data.readers.columns import build_geometry
from lightning_pcaug.data.readers.unnamed import SAMPLE_ROWS, name_columns
from lightning_pcaug.data.splitting.identity import compute_cloud_ids
from lightning_pcaug.names import format_names
from lightning_pcaug.structures.channels import NORMAL_CHANNELS

_POINTS_PER_CHUNK = 1 << 16


def count_clouds(stored: Any, settings: Preprocessing) -> int:
    """Return the number of shapes in a file, and check that they have enough points."""
    shape_count, point_count = stored["data"].shape[:2]
    if point_count < settings.kept_points:
        name = "num_points" if settings.pool_points is None else "pool_points"
        raise ValueError(
            f"has {point_count} points per shape, fewer than {name}={settings.kept_points}"
        )
    return shape_count


def prepare_clouds(
    stored: Any,
    settings: Preprocessing,
    in_order: bool,
    labels: LabelSource | None,
    append_cloud: Callable[[np.ndarray], None],
) -> dict[str, np.ndarray]:
    """Return the arrays of `Shapes` by name, and the file's "dropped" and "outliers" counts.

    The points are not returned, but passed to ``append_cloud``. With ``in_order``, the clouds are
    stored in farthest-point order.
    """
    data = stored["data"]
    shape_count, point_count = data.shape[:2]
    arrays = {
        "ids": np.empty(shape_count, np.uint64),
        "sizes": np.empty((shape_count, 2)),
        "dropped": np.zeros(1, np.int64),
        "outliers": np.zeros(1, np.int64),
    }
    parts, file_labels = [], []
    # HDF5 decompresses a whole chunk for any part of it.
    step = max(1 + _POINTS_PER_CHUNK // point_count, data.chunks[0] if data.chunks else 1)
    for start in range(0, shape_count, step):
        chunk = slice(start, start + step)
        clouds = _read_clouds(stored, chunk, settings)
        features = clouds[..., settings.feature_slice] if settings.features else None
        arrays["ids"][chunk] = compute_cloud_ids(clouds[..., :3], features)
        sampled_rows, removed = _select_rows(clouds, settings, in_order)
        sampled = _take_rows(clouds, sampled_rows)
        for cloud in orient_and_normalise(settings, sampled):
            append_cloud(cloud)
        arrays["sizes"][chunk, 0] = compute_radii(sampled[:, : settings.num_points])
        arrays["sizes"][chunk, 1] = point_count - removed.sum(axis=0)
        arrays["dropped"] += removed[0].sum()
        arrays["outliers"] += removed[1].sum()
        if labels:
            values = _read_label_array(stored, chunk, labels)
            for cloud, cloud_values, rows in zip(clouds, values, sampled_rows, strict=True):
                geometry, summary = index_labels(_build_geometry(cloud, settings), cloud_values)
                assert geometry.parts is not None
                parts.append(geometry.parts[rows, 0])
                file_labels.append(summary)
    if labels:
        arrays["parts"] = np.array(parts, np.int16).reshape(shape_count, settings.kept_points)
        arrays["file_labels"] = np.array(file_labels, str)
    return arrays


def read_labelled_cloud(
    stored: Any, index: int, settings: Preprocessing, labels: LabelSource
) -> tuple[Geometry, Geometry, str]:
    """Return all points of one shape, its sample, and its `FileLabels` as JSON."""
    chunk = slice(index, index + 1)
    clouds, values = _read_clouds(stored, chunk, settings), _read_label_array(stored, chunk, labels)
    geometry, summary = index_labels(_build_geometry(clouds[0], settings), values[0])
    return geometry, geometry.take(_select_rows(clouds, settings, False)[0][0]), summary


def _read_label_array(stored: Any, chunk: slice, labels: LabelSource) -> np.ndarray:
    shape = stored["data"].shape[:2]
    actual_shape = getattr(stored.get(labels.source), "shape", None)
    if actual_shape not in (shape, (*shape, 1)):
        found = actual_shape or f"only {format_names(stored)}"
        raise ValueError(
            f"needs part labels {shape} in an array called {labels.source}, but has {found}"
        )
    return stored[labels.source][chunk].reshape(-1, shape[1])


def _read_clouds(stored: Any, chunk: slice, settings: Preprocessing) -> np.ndarray:
    """Return a chunk of shapes as ``[S, V, C]``, with the channels of the settings."""
    data = stored["data"]
    names = name_columns(data[0, :SAMPLE_ROWS].astype(np.float64), settings.column_selection)
    arrays = [data]
    if settings.normals and not set(names).issuperset(NORMAL_CHANNELS):
        if "normal" not in stored or stored["normal"].shape != (*data.shape[:2], 3):
            raise ValueError("has no normals; ModelNet's meshes and resampled text have them")
        names, arrays = [*names, *NORMAL_CHANNELS], [data, stored["normal"]]
    tables = [array[chunk].reshape(-1, array.shape[2]) for array in arrays]
    geometry = build_geometry(
        names, [column for table in tables for column in table.T], settings.column_selection
    )
    groups = geometry.vertices, geometry.normals, geometry.features
    planes = np.concatenate([group.T for group in groups if group is not None])
    return planes.reshape(len(planes), -1, data.shape[1]).transpose(1, 2, 0)


def _build_geometry(cloud: np.ndarray, settings: Preprocessing) -> Geometry:
    vertices, normals, features = np.split(cloud, [3, settings.feature_slice.start], axis=1)
    return Geometry(vertices, None, normals, features)


def _select_rows(
    clouds: np.ndarray, settings: Preprocessing, in_order: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ``[S, P]`` sampled rows, and the ``[2, S]`` counts of dropped and isolated rows.

    The clouds from which no row is removed are sampled all at once, and the others one by one.
    """
    (shape_count, point_count, _), count = clouds.shape, settings.kept_points
    rows, removed = np.tile(np.arange(count), (shape_count, 1)), np.zeros((2, shape_count), int)
    if settings.sampling == "format-1" or (settings.sampling == "farthest" and in_order):
        return rows, removed
    is_complete = np.zeros(shape_count, bool)
    if settings.sampling == "farthest":
        is_complete = np.isfinite(clouds).all(axis=(1, 2)) & clouds[..., :3].any(axis=2).all(axis=1)
    for index in np.flatnonzero(is_complete) if settings.remove_outliers else ():
        is_complete[index] = find_outliers(clouds[index, :, :3]).size == 0
    if point_count > settings.num_points and is_complete.any():
        rows[is_complete] = select_farthest_rows_batched(clouds[is_complete, :, :3], count)
    for index in np.flatnonzero(~is_complete):
        # With row indices for parts, the chosen points say which rows they were.
        geometry = _build_geometry(clouds[index], settings)
        prepared = prepare_cloud(settings, geometry._replace(parts=np.arange(point_count)[:, None]))
        assert prepared.chosen.parts is not None
        rows[index] = prepared.chosen.parts[:, 0]
        removed[:, index] = prepared.removed.dropped, prepared.removed.outliers
    return rows, removed


def _take_rows(clouds: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the ``rows [S, P]`` of channel-major clouds; `take` is faster than indexing."""
    if (rows == np.arange(rows.shape[1])).all():
        return clouds[:, : rows.shape[1]]
    planes = clouds.transpose(2, 0, 1).reshape(clouds.shape[2], -1)
    return planes.take(rows + clouds.shape[1] * np.arange(len(rows))[:, None], 1).transpose(1, 2, 0)
