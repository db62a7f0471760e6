"""The three distributions of ModelNet, and their detection in a directory."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lightning_pcaug.data.cache.incremental import load_listed_files
from lightning_pcaug.data.datasets.class_directories import ClassDirectories
from lightning_pcaug.data.datasets.hdf5 import Hdf5Dataset
from lightning_pcaug.data.loading.listing import (
    check_root,
    list_directory,
    read_names,
    select_present_files,
    warn_incomplete,
)
from lightning_pcaug.data.preprocessing import Preprocessing
from lightning_pcaug.data.shapes import Shapes
from lightning_pcaug.names import format_names

# fmt: off
MODELNET10_CLASSES = (
    "bathtub", "bed", "chair", "desk", "dresser", "monitor", "night_stand", "sofa", "table",
    "toilet",
)
MODELNET40_CLASSES = (
    "airplane", "bathtub", "bed", "bench", "bookshelf", "bottle", "bowl", "car", "chair", "cone",
    "cup", "curtain", "desk", "door", "dresser", "flower_pot", "glass_box", "guitar", "keyboard",
    "lamp", "laptop", "mantel", "monitor", "night_stand", "person", "piano", "plant", "radio",
    "range_hood", "sink", "sofa", "stairs", "stool", "table", "tent", "toilet", "tv_stand", "vase",
    "wardrobe", "xbox",
)
# fmt: on


class Distribution(NamedTuple):
    """One copy of ModelNet40 or ModelNet10: where it is, its classes, and how to load it."""

    directory: Path
    class_names: list[str]
    load: Callable[[Preprocessing], Shapes]


def find_distribution(root: Path, modelnet10: bool) -> Distribution:
    """Return the copy in ``root`` or directly below; prefer ModelNet40 unless ``modelnet10``."""
    check_root(root)
    distributions = _find_distributions_in(root) or [
        copy
        for directory in list_directory(root)[0]
        if os.access(directory, os.R_OK | os.X_OK)
        for copy in _find_distributions_in(directory)
    ]
    modelnet10_copies = [
        copy for copy in distributions if tuple(copy.class_names) == MODELNET10_CLASSES
    ]
    modelnet40_copies = [copy for copy in distributions if copy not in modelnet10_copies]
    candidates = modelnet10_copies if modelnet10 else modelnet40_copies or modelnet10_copies
    if not candidates:
        raise FileNotFoundError(
            f"no {'ModelNet10' if modelnet10 else 'ModelNet'} in {root} or directly below it. "
            "Expected an unpacked distribution: HDF5 (train_files.txt and shape_names.txt), "
            "resampled text (modelnet40_train.txt) or meshes (chair/train/*.off). "
            "For class directories or another HDF5 set, use FolderDataModule "
            "(--data FolderDataModule)."
        )
    if len(candidates) > 1:
        names = format_names(copy.directory.name for copy in candidates)
        raise ValueError(f"{root} holds several copies of ModelNet; set root to one of: {names}")
    return candidates[0]


def _find_distributions_in(directory: Path) -> list[Distribution]:
    if (directory / "train_files.txt").is_file() and (directory / "shape_names.txt").is_file():
        names = read_names(directory / "shape_names.txt")
        return [Distribution(directory, names, partial(_load_hdf5, directory, names))]
    resampled = []
    for prefix in ("modelnet40", "modelnet10"):
        if (directory / f"{prefix}_train.txt").is_file():
            names = read_names(directory / f"{prefix}_shape_names.txt")
            load = partial(_load_resampled, directory, prefix, names)
            resampled.append(Distribution(directory, names, load))
    if resampled:
        return resampled
    if any(any(directory.glob(f"{name}/*/*.[oO][fF][fF]")) for name in MODELNET40_CLASSES):
        meshes = ClassDirectories(directory)
        return [
            Distribution(directory, meshes.class_names, partial(_load_meshes, directory, meshes))
        ]
    return []


def _load_hdf5(directory: Path, class_names: list[str], settings: Preprocessing) -> Shapes:
    is_modelnet = tuple(class_names) in (MODELNET10_CLASSES, MODELNET40_CLASSES)
    return Hdf5Dataset(directory).load(settings, is_modelnet)


def _load_meshes(directory: Path, meshes: ClassDirectories, settings: Preprocessing) -> Shapes:
    if tuple(meshes.class_names) not in (MODELNET10_CLASSES, MODELNET40_CLASSES):
        warn_incomplete(directory, "ModelNet", f"it has {len(meshes.class_names)} classes")
    return meshes.load(settings)


def _load_resampled(
    directory: Path, prefix: str, class_names: list[str], settings: Preprocessing
) -> Shapes:
    label_by_name = {name: label for label, name in enumerate(class_names)}
    listed = []
    for split in ("train", "test"):
        listing = directory / f"{prefix}_{split}.txt"
        for shape in read_names(listing):
            class_name = shape.rpartition("_")[0]
            if class_name not in label_by_name:
                raise ValueError(f"{listing} names {shape!r}, which is in none of the classes")
            listed.append(
                (directory / class_name / f"{shape}.txt", label_by_name[class_name], split)
            )
    present = select_present_files(listed, directory, "ModelNet")
    return load_listed_files(present, settings, in_order=True)
