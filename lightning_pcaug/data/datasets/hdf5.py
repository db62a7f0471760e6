"""HDF5 sets: a few files of many clouds each, in ``data`` and ``label``."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from lightning_pcaug.data.cache.entries import load_or_build_entry
from lightning_pcaug.data.datasets.hdf5_clouds import (
    count_clouds,
    prepare_clouds,
    read_labelled_cloud,
)
from lightning_pcaug.data.errors import UnusableFilesError, warn_removed_points
from lightning_pcaug.data.geometry import Geometry
from lightning_pcaug.data.labels.sources import LabelSource
from lightning_pcaug.data.loading.listing import SPLITS, list_directory, read_names
from lightning_pcaug.data.preprocessing import Preprocessing
from lightning_pcaug.data.shapes import Shapes
from lightning_pcaug.names import format_names

_SUFFIXES = (".h5", ".hdf5")
# Deflate packs at most 1032 bytes into one.
_MAX_COMPRESSION = 1100


def is_hdf5_dataset(root: Path) -> bool:
    """Return whether ``root`` is an HDF5 file, or a directory of them that is flat or has lists."""
    if not root.is_dir():
        return root.is_file() and _is_hdf5(root)
    directories, files = list_directory(root)
    return any(map(_is_hdf5, files)) and (not directories or (root / "train_files.txt").is_file())


class Hdf5Dataset:
    """The files that lists such as ``train_files.txt`` name; or else all, split by their names.

    Args:
        root: Their directory, a single file, or each file with its split.
        list_pattern: The name of the lists, with ``{}`` for "train", "val" or "test".
        class_names: The name of each label, instead of ``shape_names.txt``.

    Attributes:
        class_names: Those given, the lines of ``shape_names.txt``, or else the labels' numbers.
        is_split: Whether the files say which shapes are for training.
    """

    def __init__(
        self,
        root: Path | Mapping[Path, str],
        list_pattern: str = "{}_files.txt",
        class_names: list[str] | None = None,
    ) -> None:
        if isinstance(root, Path):
            self._files = _read_file_lists(root, list_pattern) or _infer_splits_from_names(root)
        else:
            self._files = list(root.items())
        self.is_split = self._files[0][1] is not None
        self._names_file = self._files[0][0].with_name("shape_names.txt")
        if class_names or self._names_file.is_file():
            self.class_names = class_names or read_names(self._names_file)
            self._stored_labels = np.arange(len(self.class_names))
        else:
            self._stored_labels = np.unique(np.concatenate(self._map_files(_read_labels)))
            self.class_names = list(map(str, self._stored_labels))

    def load(
        self,
        settings: Preprocessing,
        is_modelnet: bool = False,
        labels: LabelSource | None = None,
    ) -> Shapes:
        """Return every shape. ModelNet's own files give their first points, as published.

        ``labels`` names an ``[S, V]`` array of part labels.
        """

        def get_shape() -> tuple[int, ...]:
            counts = self._map_files(lambda stored: count_clouds(stored, settings))
            return sum(counts), *settings.cloud_shape

        def build(append_cloud: Callable[[np.ndarray], None]) -> dict[str, np.ndarray]:
            def prepare_file(stored: Any) -> dict[str, np.ndarray]:
                in_order = is_modelnet and has_official_format(stored)
                arrays = prepare_clouds(stored, settings, in_order, labels, append_cloud)
                return arrays | {"labels": _read_labels(stored)}

            results = self._map_files(prepare_file)
            joined = {
                key: np.concatenate([result[key] for result in results]) for key in results[0]
            }
            return joined | {
                "shape_counts": np.array([len(result["labels"]) for result in results])
            }

        files = [file for file, _ in self._files]
        key = [settings.get_cache_key(_SUFFIXES), is_modelnet, labels and labels.source]
        arrays = load_or_build_entry(files, key, get_shape, build)
        warn_removed_points(files, arrays)
        if not np.isin(arrays["labels"], self._stored_labels).all():
            raise ValueError(
                f"{self._names_file if self._names_file.is_file() else 'the data set'} "
                f"names labels 0 to {len(self.class_names) - 1}, but the files "
                f"have {arrays['labels'].min()} to {arrays['labels'].max()}"
            )
        splits = np.repeat([split or "" for _, split in self._files], arrays["shape_counts"])
        sizes = zip((file.name for file in files), arrays["shape_counts"], strict=True)
        sources = [f"{name}[{index}]" for name, size in sizes for index in range(size)]
        classes = self._stored_labels.searchsorted(arrays["labels"]).astype(np.int64)
        is_test, is_validation = splits == "test", splits == "validation"
        return Shapes(
            arrays["points"],
            classes,
            is_test,
            is_validation,
            arrays["ids"],
            sources,
            arrays.get("parts"),
            file_labels=arrays["file_labels"].tolist() if labels else None,
            sizes=arrays["sizes"],
        )

    def read_shape(
        self, source: str, settings: Preprocessing, labels: LabelSource
    ) -> tuple[Geometry, Geometry, str]:
        """Return `read_labelled_cloud` of the shape that `load` calls ``source``."""
        name, _, index = source.removesuffix("]").rpartition("[")
        with _open_file(next(file for file, _ in self._files if file.name == name)) as stored:
            return read_labelled_cloud(stored, int(index), settings, labels)

    def _map_files[Result](self, read: Callable[[Any], Result]) -> list[Result]:
        results, problems = [], []
        for file, _ in self._files:
            try:
                with _open_file(file) as stored:
                    results.append(read(stored))
            except (OSError, ValueError) as error:
                problems.append((file, str(error)))
        if problems:
            raise UnusableFilesError(problems)
        return results


@contextmanager
def _open_file(file: Path) -> Iterator[Any]:
    """Open a file for reading, and check that it stores the clouds that it claims."""
    import h5py

    # Locking fails on some read-only and network mounts.
    with h5py.File(file, "r", locking=False) as stored:
        if not all(isinstance(stored.get(key), h5py.Dataset) for key in ("data", "label")):
            raise ValueError(f"has no arrays called data and label, only {format_names(stored)}")
        data, labels = stored["data"], stored["label"]
        if data.ndim != 3 or data.shape[2] < 3 or labels.size != len(data):
            raise ValueError(f"has data {data.shape} and label {labels.shape}, not [S, N, 3+], [S]")
        if data.nbytes > _MAX_COMPRESSION * data.id.get_storage_size() and not data.is_virtual:
            raise ValueError(
                f"its header is wrong: it claims data {data.shape} that it never wrote"
            )
        yield stored


def read_raw_clouds(file: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return one file's float32 ``[S, N, 3]`` coordinates, unprepared, and its ``[S]`` labels."""
    with _open_file(file) as stored:
        points, labels = stored["data"][..., :3].astype(np.float32), _read_labels(stored)
    if points.size == 0 or not np.isfinite(points).all():
        raise ValueError("has no points, or some that are not finite")
    return points, labels


def has_official_format(stored: Any) -> bool:
    """Return whether an open file has the shape and dtype of ModelNet's HDF5 distribution."""
    return bool(stored["data"].shape[1:] == (2048, 3) and stored["data"].dtype == "float32")


def _is_hdf5(file: Path) -> bool:
    return file.suffix.lower() in _SUFFIXES


def _read_file_lists(root: Path, list_pattern: str) -> list[tuple[Path, str | None]]:
    files_with_splits: list[tuple[Path, str | None]] = []
    if not (root / list_pattern.format("train")).is_file():
        return files_with_splits
    for word in ("train", "val", "test"):
        listing = root / list_pattern.format(word)
        lines = read_names(listing) if listing.is_file() else []
        # The lines start with the authors' own directory.
        files = [root / PureWindowsPath(line).name for line in lines]
        if missing := [file.name for file in files if not file.is_file()]:
            raise FileNotFoundError(f"{listing} names files that are absent: {', '.join(missing)}")
        files_with_splits += [(file, SPLITS[word]) for file in files]
    if not files_with_splits:
        raise ValueError(f"{root / list_pattern.format('train')} names no files")
    return files_with_splits


def _infer_splits_from_names(root: Path) -> list[tuple[Path, str | None]]:
    files = list(filter(_is_hdf5, list_directory(root)[1])) if root.is_dir() else [root]
    words = [re.findall("[a-z]+", file.stem.lower()) for file in files]
    splits = [{SPLITS[word] for word in name if word in SPLITS} for name in words]
    if {len(split_names) for split_names in splits} not in ({0}, {1}):
        raise ValueError(
            f"{root} has {format_names(file.name for file in files)}; either every name says "
            "one of train, val and test, or none does, or train_files.txt and test_files.txt "
            "list them"
        )
    return [
        (file, min(split_names, default=None))
        for file, split_names in zip(files, splits, strict=True)
    ]


def _read_labels(stored: Any) -> np.ndarray:
    labels = stored["label"][...].reshape(-1)
    if labels.dtype.kind not in "fiub" or (labels % 1 != 0).any():
        raise ValueError(f"has labels of {labels.dtype} that are not whole numbers")
    return labels.astype(np.int64)
