"""ShapeNetPart (Yi et al., 2016): 16 categories of shapes, in 50 parts."""

import json
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from lightning_pcaug.data.cache.incremental import load_listed_files
from lightning_pcaug.data.datasets.built_in import BuiltInDataModule
from lightning_pcaug.data.datasets.download import download_archive
from lightning_pcaug.data.datasets.hdf5 import Hdf5Dataset
from lightning_pcaug.data.labels.mapping import encode_shapes
from lightning_pcaug.data.labels.sources import Label, LabelSource
from lightning_pcaug.data.loading.listing import (
    SPLITS,
    check_root,
    list_directory,
    select_present_files,
)
from lightning_pcaug.data.shapes import Shapes
from lightning_pcaug.names import format_names
from lightning_pcaug.structures.clouds import IGNORED

ARCHIVE = "shapenetcore_partanno_segmentation_benchmark_v0_normal"
SHA256 = "0e26411700bae2da38ee8ecc719ba4db2e6e0133486e258665952ad5dfced0fe"
URLS = (
    "https://huggingface.co/datasets/wangps/shapenet_segmentation/resolve/"
    f"dbde146b974e1fc8628b47b1b1c4e50d8bc1a2ef/{ARCHIVE}.zip",
    f"https://huggingface.co/datasets/cminst/ShapeNet/resolve/main/{ARCHIVE}.zip",
    f"https://shapenet.cs.stanford.edu/media/{ARCHIVE}.zip",
)
# Each category's directory and number of parts. Parts are numbered consecutively, in this order.
CATEGORIES = {
    "airplane": ("02691156", 4),
    "bag": ("02773838", 2),
    "cap": ("02954340", 2),
    "car": ("02958343", 4),
    "chair": ("03001627", 4),
    "earphone": ("03261776", 3),
    "guitar": ("03467517", 3),
    "knife": ("03624134", 2),
    "lamp": ("03636649", 4),
    "laptop": ("03642806", 2),
    "motorbike": ("03790512", 6),
    "mug": ("03797390", 2),
    "pistol": ("03948459", 3),
    "rocket": ("04099429", 3),
    "skateboard": ("04225987", 3),
    "table": ("04379243", 3),
}
_SYNSETS, _PART_COUNTS = zip(*CATEGORIES.values(), strict=True)
_PART_RANGES = [range(*bounds) for bounds in pairwise(accumulate(_PART_COUNTS, initial=0))]
_LIST_DIRECTORY = "train_test_split"
_TEXT_COLUMNS = ("x", "y", "z", "nx", "ny", "nz", "part")


class ShapeNetPartDataModule(BuiltInDataModule):
    """A datamodule for ShapeNetPart, a segmentation benchmark of 50 parts in 16 categories.

    A batch is `(points, category, parts)`, of shapes `[B, N, C]`, `[B]` and `[B, N]`. It reads the
    HDF5 distribution and both text ones. Validation uses the official split. With `val_fraction=0`
    that split is trained on, as in published work.

    Args:
        root: The data set's directory or its parent, which may be read-only. By default the text
            distribution with normals (707 MB) is downloaded to the user's cache directory.
        **kwargs: The arguments of `PointCloudDataModule`, such as `num_points` and `batch_size`.
    """

    keep_split_duplicates = True
    has_fixed_format = True

    def __init__(self, root: str | Path | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.root = None if root is None else Path(root).expanduser().resolve()

    @property
    def all_class_names(self) -> list[str]:
        """The name of each category."""
        return list(CATEGORIES)

    @property
    def part_names(self) -> list[str]:
        """Names such as "chair 1": the data set does not name its parts."""
        return [
            f"{name} {index + 1}"
            for name, (_, count) in CATEGORIES.items()
            for index in range(count)
        ]

    @property
    def category_parts(self) -> list[list[int]]:
        """The part numbers of each category."""
        ranges = dict(zip(CATEGORIES, _PART_RANGES, strict=True))
        return [list(ranges[name]) for name in self.class_names or ()]

    def _read_shapes(self) -> Shapes:
        """Return the official splits."""
        shapes = self._load_text() if _is_text_distribution(self._directory) else self._load_hdf5()
        if self.val_fraction == 0:
            shapes = shapes._replace(is_validation=None)
        return shapes

    @cached_property
    def _directory(self) -> Path:
        root = self.root or download_archive(ARCHIVE, URLS, SHA256)
        check_root(root)
        distributions = (
            [root]
            if _is_distribution(root)
            else list(filter(_is_distribution, list_directory(root)[0]))
        )
        if not distributions:
            raise FileNotFoundError(
                f"no ShapeNetPart in {root} or directly below it. Expected an unpacked "
                f"distribution: HDF5 (train_hdf5_file_list.txt) or text ({_LIST_DIRECTORY}/)."
            )
        if len(distributions) > 1:
            names = format_names(directory.name for directory in distributions)
            raise ValueError(f"{root} holds several copies; set root to one of: {names}")
        return distributions[0]

    def _load_hdf5(self) -> Shapes:
        files = Hdf5Dataset(self._directory, "{}_hdf5_file_list.txt", self.all_class_names)
        return _encode_parts(files.load(self.settings, labels=LabelSource("pid")))

    def _load_text(self) -> Shapes:
        directory = self._directory
        has_normals = not any(directory.glob("*/points_label"))
        listed = [
            (file, _SYNSETS.index(synset), SPLITS[word])
            for word in ("train", "val", "test")
            for synset, name in _read_shape_list(
                directory / _LIST_DIRECTORY / f"shuffled_{word}_file_list.json"
            )
            for file in [
                directory / synset / (f"{name}.txt" if has_normals else f"points/{name}.pts")
            ]
        ]
        present = select_present_files(listed, directory, "ShapeNetPart")
        settings = replace(self.settings, columns=_TEXT_COLUMNS[: 7 if has_normals else 3])
        source = LabelSource("part" if has_normals else "../points_label/*.seg")
        shapes = load_listed_files(present, settings, labels=source)
        return _encode_parts(shapes, is_per_category=not has_normals)


def _encode_parts(shapes: Shapes, is_per_category: bool = False) -> Shapes:
    """Number the parts across all categories. A .seg file counts from 1 in each category."""
    category_indices: list[dict[Label, int]] = [
        {part - parts.start + 1 if is_per_category else part: part for part in parts}
        for parts in _PART_RANGES
    ]
    return encode_shapes(shapes, [indices | {IGNORED: IGNORED} for indices in category_indices])


def _is_text_distribution(directory: Path) -> bool:
    return (directory / _LIST_DIRECTORY).is_dir()


def _is_distribution(directory: Path) -> bool:
    return _is_text_distribution(directory) or (directory / "train_hdf5_file_list.txt").is_file()


def _read_shape_list(path: Path) -> list[tuple[str, str]]:
    """Return each shape's synset and name, from entries like "shape_data/02691156/1a04e3ea"."""
    try:
        entries = [entry.split("/")[-2:] for entry in json.loads(path.read_bytes())]
        if unknown := {synset for synset, _ in entries} - set(_SYNSETS):
            raise ValueError(f"it names the directory {format_names(sorted(unknown))}")
    except (ValueError, AttributeError, TypeError) as error:
        raise ValueError(f"{path} is not one of ShapeNetPart's lists: {error}") from error
    return [(synset, name) for synset, name in entries]
