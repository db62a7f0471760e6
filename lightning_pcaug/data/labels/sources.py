"""Locating and reading the part labels of a file."""

import glob
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from lightning_pcaug.data.geometry import Geometry, find_valid_returns, iterate_blocks
from lightning_pcaug.data.readers import ColumnSelection, read_geometry, read_label_file
from lightning_pcaug.data.readers.columns import canonicalise_name
from lightning_pcaug.data.splitting.identity import compute_shape_id
from lightning_pcaug.structures.clouds import IGNORED

# A label as files store it: an integer code or a word.
Label = int | str

MAX_PARTS = 1024
# NaN and empty cells. Unlike the float NaN, this compares equal to itself.
MISSING_LABEL = "nan"


class FileLabels(NamedTuple):
    """A summary of the labels of all points of one file.

    Attributes:
        labels: The distinct labels. The file's ``Geometry.parts`` are indices into this list.
        counts: The number of points that have each label.
        checksum: Changes if the label of any point changes.
    """

    labels: list[Label]
    counts: list[int]
    checksum: int

    @classmethod
    def from_json(cls, text: str) -> "FileLabels":
        """Return the summary that `index_labels` serialized."""
        return cls(*json.loads(text))


class LabelledShape(NamedTuple):
    """All points of a shape and the sample that a network sees, in the file's coordinates.

    Attributes:
        points: ``[V, 3]``.
        parts: ``[V]`` part indices, or `IGNORED`.
        sample: ``[N, 3]``.
        sample_parts: ``[N]`` part indices, or `IGNORED`.
    """

    points: np.ndarray
    parts: np.ndarray
    sample: np.ndarray
    sample_parts: np.ndarray


class LabelSource(NamedTuple):
    """The location of the labels of each cloud.

    Attributes:
        source: A column name, or a relative path in which ``*`` stands for the cloud's stem.
    """

    source: str

    @property
    def directory_name(self) -> str | None:
        """The name of the directory that holds the label files, if ``source`` names one."""
        return self._pattern.parent.name or None if "*" in self.source else None

    @property
    def _pattern(self) -> PurePath:
        return PurePath(*(name for name in PurePath(self.source).parts if name != os.pardir))

    def get_label_path(self, cloud: Path) -> Path | None:
        """Return the path of this cloud's label file; None if a column holds the labels."""
        return cloud.parent / self.source.replace("*", cloud.stem) if "*" in self.source else None

    def exclude_label_files(self, files: Sequence[Path]) -> list[Path]:
        """Return ``files`` without those that hold labels."""
        if "*" not in self.source:
            return list(files)
        pattern = self._pattern
        if str(pattern) != f"*{pattern.suffix}":
            escaped = "*".join(map(glob.escape, str(pattern).split("*")))
            return [file for file in files if not file.match(escaped)]
        # A pattern such as *.txt also matches clouds, so only the cloud's partner is excluded.
        label_paths = {
            label_path
            for file in files
            if (label_path := os.path.abspath(self.get_label_path(file) or file))
            != os.path.abspath(file)
        }
        return [file for file in files if os.path.abspath(file) not in label_paths]

    def read_labelled(self, path: Path, selection: ColumnSelection) -> tuple[Geometry, str]:
        """Return `index_labels` of a file's geometry and labels."""
        if label_path := self.get_label_path(path):
            geometry, values = read_geometry(path, selection), _read_labels_of(label_path, path)
            if len(values) != len(geometry.vertices):
                raise ValueError(
                    f"has {len(geometry.vertices)} points, but {label_path.name} has "
                    f"{len(values)} labels"
                )
            return index_labels(geometry, values)
        if canonicalise_name(self.source) in map(canonicalise_name, selection.features):
            raise ValueError(f"would leak its labels: {self.source!r} is among the features")
        geometry = read_geometry(path, selection._replace(label=self.source))
        if geometry.parts is None:
            raise ValueError(f"has no column {self.source!r}")
        return index_labels(geometry, geometry.parts[:, 0])


def index_labels(geometry: Geometry, values: np.ndarray) -> tuple[Geometry, str]:
    """Attach ``[V]`` stored labels to ``geometry``, and summarize them.

    Returns:
        The geometry, whose int16 ``parts`` are indices into the file's distinct labels, or
        `IGNORED` outside `find_valid_points`; and the `FileLabels` as JSON.
    """
    is_valid = find_valid_points(geometry)
    distinct, counts = np.unique(values[is_valid], return_counts=True)
    labels = [normalise_label(value) for value in distinct[: MAX_PARTS + 1].tolist()]
    if len(distinct) > MAX_PARTS:
        raise ValueError(f"has {len(distinct)} distinct part labels; the limit is {MAX_PARTS}")
    parts = np.empty((len(values), 1), np.int16)
    for block in iterate_blocks(len(values)):
        parts[block, 0] = np.where(is_valid[block], distinct.searchsorted(values[block]), IGNORED)
    checksum = int(compute_shape_id(Geometry(geometry.vertices, features=parts)))
    return geometry._replace(parts=parts), json.dumps([labels, counts.tolist(), checksum])


def find_valid_points(geometry: Geometry) -> np.ndarray:
    """Return a ``[V]`` mask that is false for rows with no return, and for withheld or noise."""
    if geometry.faces is not None:
        return np.ones(len(geometry.vertices), bool)
    is_valid = find_valid_returns(geometry)
    return is_valid if geometry.excluded is None else is_valid & ~geometry.excluded[:, 0]


def normalise_label(value: Any) -> Label:
    """Return the one form in which a label is compared: ``2``, ``2.0`` and ``"2"`` are all 2."""
    if isinstance(value, bytes):
        value = value.decode()
    try:
        number = float(value)
    except ValueError:
        return str(value).strip() or MISSING_LABEL
    if math.isnan(number):
        return MISSING_LABEL
    if not number.is_integer() or abs(number) >= 2**31 - 1:
        raise ValueError(f"has the part label {value}, which is neither an int32 nor a word")
    return int(number)


def _read_labels_of(path: Path, cloud: Path) -> np.ndarray:
    if not path.is_file():
        raise ValueError(f"has no label file {path}")
    if path.samefile(cloud):
        raise ValueError("is its own label file under part_labels; rename the label files")
    try:
        return read_label_file(path)
    except (ValueError, EOFError) as error:
        raise ValueError(f"has a label file, {path.name}, that {error}") from error
