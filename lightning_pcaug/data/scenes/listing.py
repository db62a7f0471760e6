"""The files of a directory of scans, with the split and the defaults that its layout gives."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from lightning_pcaug.data.labels import Label, LabelSource
from lightning_pcaug.data.loading.listing import SPLITS, find_shape_files
from lightning_pcaug.names import format_names
from lightning_pcaug.structures.clouds import IGNORED


class LayoutDefaults(NamedTuple):
    """The values of `SceneDataModule`'s arguments of these names, where they are None."""

    label_column: str = "classification"
    ignore_label: Sequence[Label] = (IGNORED,)
    part_names: dict[Label, str] | None = None
    columns: Sequence[str] | None = None
    features: Sequence[str] = ()


# The raw labels that form each class of the SemanticKITTI benchmark. Those from 252 on are moving.
_KITTI_CLASSES = {
    "car": (10, 252),
    "bicycle": (11,),
    "motorcycle": (15,),
    "truck": (18, 258),
    "other-vehicle": (13, 16, 20, 256, 257, 259),
    "person": (30, 254),
    "bicyclist": (31, 253),
    "motorcyclist": (32, 255),
    "road": (40, 60),
    "parking": (44,),
    "sidewalk": (48,),
    "other-ground": (49,),
    "building": (50,),
    "fence": (51,),
    "vegetation": (70,),
    "trunk": (71,),
    "terrain": (72,),
    "pole": (80,),
    "traffic-sign": (81,),
}
_KITTI_DEFAULTS = LayoutDefaults(
    label_column="../labels/*.label",
    ignore_label=(0, 1, 52, 99),
    part_names={code: name for name, codes in _KITTI_CLASSES.items() for code in codes},
    columns=("x", "y", "z", "intensity"),
    features=("intensity",),
)
_KITTI_VALIDATION_SEQUENCE = "08"


def get_layout_defaults(root: Path) -> LayoutDefaults:
    """Return SemanticKITTI's defaults if ``root`` has its layout, and otherwise those for LAS."""
    return _KITTI_DEFAULTS if _find_kitti_sequences(root) else LayoutDefaults()


def list_scan_files(root: Path, labels: LabelSource) -> dict[Path, str]:
    """Return each scan's file with the split that the layout gives it, as a value of `SPLITS`."""
    if not root.is_dir():
        raise FileNotFoundError(f"root must be a directory of labelled scans, got {root}")
    if sequences := _find_kitti_sequences(root):
        splits = {
            file: "validation" if sequence.name == _KITTI_VALIDATION_SEQUENCE else "train"
            for sequence in sequences
            if (sequence / "labels").is_dir()
            for file in find_shape_files(sequence / "velodyne")
        }
    else:
        splits = {
            file: SPLITS.get(file.relative_to(root).as_posix().split("/")[0].lower(), "train")
            for file in find_shape_files(root, labels)
        }
    if not splits:
        raise ValueError(f"no labelled scans in {root}")
    return splits


def assign_matching_files(
    root: Path, splits: dict[Path, str], split: str, patterns: str | Sequence[str]
) -> dict[Path, str]:
    """Return ``splits`` in which ``split`` is exactly the files that match one of ``patterns``.

    A pattern is matched against the end of a file's path from ``root``. The split's other files
    become "unused". Only the test split can take test files.
    """
    paths = {
        file: f"/{file.relative_to(root).as_posix()}"
        for file, name in splits.items()
        if name != "test" or split == "test"
    }
    result = {file: "unused" if name == split else name for file, name in splits.items()}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (matches := [f for f, path in paths.items() if fnmatchcase(path, f"*/{pattern}")]):
            names = format_names(path[1:] for path in paths.values())
            raise ValueError(f"the pattern {pattern!r} for {split} files matches none of {names}")
        result |= dict.fromkeys(matches, split)
    return result


def _find_kitti_sequences(root: Path) -> list[Path]:
    patterns = "sequences/*/velodyne", "dataset/sequences/*/velodyne"
    return sorted(path.parent for pattern in patterns for path in root.glob(pattern))
