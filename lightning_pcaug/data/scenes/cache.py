"""One memory-mapped cache entry for all scans of a data set. Unchanged files are reused."""

import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from lightning_pcaug.data.cache import entries
from lightning_pcaug.data.errors import UnusableFilesError, describe_error, warn_removed_points
from lightning_pcaug.data.geometry import Geometry, compute_bounds, iterate_blocks
from lightning_pcaug.data.labels import LabelSource
from lightning_pcaug.data.readers import list_cloud_files
from lightning_pcaug.data.scenes.preparation import count_removed_points, prepare_scan, take_evenly
from lightning_pcaug.data.scenes.scan import Scan
from lightning_pcaug.data.scenes.settings import ScenePreprocessing
from lightning_pcaug.data.splitting.identity import compute_shape_id
from lightning_pcaug.structures.clouds import IGNORED

# Increment this whenever the same file and settings would give another scan.
_VERSION = 2

# The result of `_prepare_file`, and the file's "key".
type Item = dict[str, Any]


class LabelledScan(NamedTuple):
    """A cached scan.

    Attributes:
        file: The file that it was read from.
        scan: Its points.
        labels: ``[S]`` float32 indices into the labels of ``file_labels``.
        file_labels: The `FileLabels` of all the file's points, as JSON.
        id: A hash of the file's coordinates.
        surrounds_origin: Whether the file's origin is among its points, as a sweep's sensor is.
        flagged_count: The number of its points that were excluded as withheld or noise.
    """

    file: Path
    scan: Scan
    labels: np.ndarray
    file_labels: str
    id: int
    surrounds_origin: bool
    flagged_count: int


def load_scans(
    root: Path, files: Sequence[Path], settings: ScenePreprocessing, labels: LabelSource
) -> list[LabelledScan]:
    """Return the scans of ``files``, which are all the files of ``root``, from the cache.

    Raises:
        UnusableFilesError: Lists the files that cannot be prepared. The others stay cached.
    """
    unit = "header" if settings.column_selection.convert_feet else settings.unit_factors[0]
    cache_key = settings.get_cache_key([]) | {"num_points": None, "unit": unit}
    prefix = entries.compute_digest(["scans", _VERSION, str(root), cache_key, labels.source])
    keys = [_compute_file_key(file, labels) for file in files]
    with entries.lock_building(prefix):
        arrays = entries.read_entry(_get_entry_path(prefix, keys)) or _build_entry(
            prefix, dict(zip(keys, files, strict=True)), settings, labels
        )
    warn_removed_points(files, arrays)
    scans = []
    for file, item in zip(files, _split_entry(arrays), strict=True):
        points, summary = item["points"], item["file_labels"]
        scan = Scan(points[:, :-1], item["origin"])
        scalars = (item[name].item() for name in ("id", "surrounds_origin", "flagged"))
        scans.append(LabelledScan(file, scan, points[:, -1], str(summary), *scalars))
    return scans


def _compute_file_key(file: Path, labels: LabelSource) -> str:
    paths = [*list_cloud_files(file), labels.get_label_path(file) or file]
    return entries.compute_digest(list(map(entries.read_file_status, paths)))


def _split_entry(arrays: entries.Arrays) -> list[Item]:
    columns = arrays | {"points": np.split(arrays["points"], arrays["size"].cumsum()[:-1])}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _get_entry_path(prefix: str, keys: Iterable[str]) -> Path:
    return entries.get_entry_path(f"{prefix}-{entries.compute_digest(list(keys))}")


def _build_entry(
    prefix: str, files: dict[str, Path], settings: ScenePreprocessing, labels: LabelSource
) -> entries.Arrays:
    """Store the scans of ``files``, by key, in place of the earlier entries with ``prefix``."""
    previous_paths = entries.find_entries(prefix)
    items = {
        str(item["key"]): item
        for arrays in filter(None, map(entries.read_entry, previous_paths))
        for item in _split_entry(arrays)
    }
    new_files = {key: file for key, file in files.items() if key not in items}
    new_items, problems = _prepare_files(new_files, settings, labels)
    items |= new_items
    if keys := [key for key in files if key in items]:
        path = _get_entry_path(prefix, keys)
        arrays = _write_entry(path, [items[key] for key in keys])
        del items  # An entry stays locked while it is mapped.
        for previous_path in set(previous_paths) - {path}:
            entries.remove_entry(previous_path)
        entries.enforce_size_limit(path)
    if problems:
        raise UnusableFilesError(problems)
    return arrays


def _write_entry(path: Path, items: Sequence[Item]) -> entries.Arrays:
    def write_items(append: Callable[[np.ndarray], None]) -> entries.Arrays:
        for item in items:
            for block in iterate_blocks(item["size"]):
                append(item["points"][block])
        names = items[0].keys() - {"points"}
        return {name: np.array([item[name] for item in items]) for name in names}

    shape = sum(int(item["size"]) for item in items), items[0]["points"].shape[1]
    return entries.build_entry(path, shape, write_items)


def _prepare_files(
    files: dict[str, Path], settings: ScenePreprocessing, labels: LabelSource
) -> tuple[dict[str, Item], list[tuple[Path, str]]]:
    """Return the items by key, with points in a mapped temporary file, and each failure's cause."""
    items, problems, directory = {}, [], entries.get_cache_directory()
    # The system's temporary directory may be in memory.
    with tempfile.TemporaryFile(dir=directory if os.access(directory, os.W_OK) else None) as spool:
        for key, file in tqdm(files.items(), "Grid sampling", unit="file", disable=None):
            try:
                item = _prepare_file(file, settings, labels)
            except Exception as error:  # A damaged file can make a parser raise any exception.
                problems.append((file, describe_error(error)))
                continue
            spool.write(item.pop("points").data)
            items[key] = item | {"key": key}
        if items:
            points = np.memmap(spool, np.float32, "r").reshape(-1, len(settings.channels) + 1)
            for item in items.values():
                item["points"], points = points[: item["size"]], points[item["size"] :]
    return items, problems


def _prepare_file(file: Path, settings: ScenePreprocessing, labels: LabelSource) -> Item:
    geometry, file_labels = labels.read_labelled(file, settings.column_selection)
    assert geometry.parts is not None
    is_valid = geometry.parts[:, 0] != IGNORED
    scan, file_rows = prepare_scan(settings, geometry, is_valid)
    low, high = compute_bounds(take_evenly(scan.points)[:, :2] + scan.origin[:2])
    return {
        "points": np.hstack([scan.points, geometry.parts[file_rows]], dtype=np.float32),
        "size": len(file_rows),
        "origin": scan.origin,
        "file_labels": file_labels,
        "id": compute_shape_id(Geometry(geometry.vertices)),
        "surrounds_origin": (low < 0).all() and (high > 0).all(),
        **count_removed_points(geometry, is_valid),
    }
