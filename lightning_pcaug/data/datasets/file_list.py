"""A data set's files with their labels, and the listing of a root that has no class directories."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lightning_pcaug.data.cache.incremental import load_listed_files
from lightning_pcaug.data.labels.sources import LabelSource
from lightning_pcaug.data.loading.listing import (
    SPLITS,
    ListedFile,
    check_root,
    find_shape_files,
    is_shape_file,
    list_directory,
)
from lightning_pcaug.data.preprocessing import Preprocessing
from lightning_pcaug.data.shapes import Shapes
from lightning_pcaug.names import format_names


class FileList(NamedTuple):
    """S shape files, and what is known of them without reading any.

    Attributes:
        files: Their paths.
        labels: As in `Shapes`.
        splits: ``[S]`` values of `SPLITS`, or ``""`` where no split is given.
        class_names: The name of each class or numeric target; None without labels.
        groups: As in `Shapes`.
    """

    files: Sequence[Path]
    labels: np.ndarray
    splits: np.ndarray
    class_names: list[str] | None = None
    groups: np.ndarray | None = None

    @classmethod
    def from_listed(cls, listed: Sequence[ListedFile], class_names: list[str]) -> "FileList":
        """Return the files of class directories."""
        files, labels, splits = zip(*listed, strict=True)
        return cls(files, np.array(labels), np.array([x or "" for x in splits]), class_names)

    @property
    def is_split(self) -> bool:
        """Whether the splits are given."""
        return bool((self.splits != "").any())

    def take(self, rows: np.ndarray) -> "FileList":
        """Return the files at ``rows [R]``."""
        files, groups = [self.files[row] for row in rows], self.groups
        groups = None if groups is None else groups[rows]
        return FileList(files, self.labels[rows], self.splits[rows], self.class_names, groups)

    def load(
        self, settings: Preprocessing, classes: Sequence[str] | None, labels: LabelSource | None
    ) -> Shapes:
        """Return the shapes of all files, or of ``classes``, with the part ``labels``."""
        listing = self
        if classes and self.class_names and self.labels.ndim == 1:
            is_selected = np.isin(self.class_names, classes)[self.labels]
            listing = self.take(np.flatnonzero(is_selected))
        listed = [(file, 0, x) for file, x in zip(listing.files, listing.splits, strict=True)]
        if self.is_split and (unsplit := [file for file, _, split in listed if not split]):
            raise ValueError(
                f"{len(unsplit)} file(s) are outside the split directories that hold the others: "
                f"{format_names(unsplit)}"
            )
        shapes = load_listed_files(listed, settings, labels=labels)
        return shapes._replace(labels=listing.labels, groups=listing.groups)


def has_only_loose_files(root: Path) -> bool:
    """Return whether ``root`` has shape files, and no directories that could be classes."""
    if not root.is_dir():
        return False
    directories, files = list_directory(root)
    for directory in directories:
        children, split_files = list_directory(directory)
        if children or directory.name.lower() not in SPLITS:
            return False
        files += split_files
    return any(map(is_shape_file, files))


def list_unlabelled_files(root: Path) -> FileList:
    """Return the shape files at any depth under ``root``, in the splits that directories name."""
    check_root(root)
    if not (files := find_shape_files(root)):
        raise ValueError(f"no mesh or point files in {root}")
    splits = [_find_split(file.parts[len(root.parts) : -1]) for file in files]
    if set(splits) == {"train", ""}:  # A single "train" among other directories is the vehicle.
        splits = [""] * len(files)
    return FileList(files, np.empty((len(files), 0), np.float32), np.array(splits))


def _find_split(directory_names: Sequence[str]) -> str:
    splits = {SPLITS.get(name.lower()) for name in directory_names}
    # In train/test/ and test/train/, "train" is the class.
    return next((split for split in ("test", "validation", "train") if split in splits), "")
