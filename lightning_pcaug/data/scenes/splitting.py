"""The training, validation and test regions of a data set's scans, and their record."""

import hashlib
import json
import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from lightning_pcaug.data.labels import PartMapping
from lightning_pcaug.data.scenes.cache import LabelledScan
from lightning_pcaug.data.scenes.scan import Scan
from lightning_pcaug.data.splitting.rules import SplitRecord, SplitRule
from lightning_pcaug.names import format_names

SceneSplitBy = Literal["area", "file"]
# Run directories store the digests of splits, so this value must not change.
_DIGEST_SALT = 3
# A record that lists no shapes, for a datamodule of shapes that fine-tunes these weights.
_EMPTY_RECORD = {
    **SplitRule("shape", 0, 0.0, 0.0)._asdict(),
    **dict.fromkeys(["training", "validation", "test"], ""),
    "sampling": None,
}


class Region(NamedTuple):
    """The rows of a scan from ``start`` to ``stop``, which are whole strips.

    Attributes:
        source: The scan.
        part_indices: The part index of each of the scan's labels, or `IGNORED`.
        val_fraction: The fraction of the scan that is held out by area; 0 if it is not divided.
    """

    source: LabelledScan
    part_indices: np.ndarray
    start: int
    stop: int
    val_fraction: float = 0.0

    @property
    def scan(self) -> Scan:
        """The scan up to ``stop``. The rows before ``start`` are context, and are not scored."""
        return self.source.scan._replace(points=self.source.scan.points[: self.stop])

    def get_parts(self, rows: np.ndarray) -> np.ndarray:
        """Return the int64 part index, or `IGNORED`, of each of the scan's ``rows``."""
        return self.part_indices[self.source.labels[rows].astype(np.intp)].astype(np.int64)


type Splits = dict[str, list[Region]]


def split_regions(
    regions: Sequence[Region],
    file_splits: Mapping[Path, str],
    split_by: SceneSplitBy | None,
    val_fraction: float,
) -> Splits:
    """Return the "training", "validation" and "test" regions, from those of whole files."""
    training, validation, test = (
        [region for region in regions if file_splits[region.source.file] == name]
        for name in ("train", "validation", "test")
    )
    training_files = {region.source.id: region.source.file for region in training}
    for region in (*validation, *test):
        if (copy := training_files.get(region.source.id)) is not None:
            raise ValueError(
                f"{region.source.file} is held out, but the training scan {copy} has the same "
                "points: remove one of them"
            )
    if val_fraction == 0:
        validation = []
    elif training and not validation:
        # One sweep's far end is the next sweep's centre, so areas would not separate them.
        are_sweeps = len(training) > 1 and all(r.source.surrounds_origin for r in training)
        if (split_by or ("file" if are_sweeps else "area")) == "file":
            training, validation = _split_by_file(training, val_fraction)
        else:
            training, validation = _split_by_area(training, val_fraction)
    return {"training": training, "validation": validation, "test": test}


def build_record(training: Sequence[Region], earlier: SplitRecord | None) -> dict[str, Any]:
    """Return ``earlier`` with "scans": by id, the fraction of a training scan that was held out."""
    scans = dict((earlier or {}).get("scans", {}))
    for region in training:
        key = str(region.source.id)
        scans[key] = min(scans.get(key, 1.0), region.val_fraction)
    return {**(earlier or _EMPTY_RECORD), "scans": scans}


def check_regions(name: str, regions: Sequence[Region], record: SplitRecord) -> None:
    """Raise if the ``regions`` of the split ``name`` overlap the training regions of ``record``."""
    held_out = record.get("scans", {})
    leaked = [
        region.source.file
        for region in regions
        if held_out.get(str(region.source.id), 1.0) < (region.val_fraction or 1.0)
    ]
    if leaked:
        raise ValueError(
            f"the {name} split holds points of {len(leaked)} scan(s) that this checkpoint trained "
            f"on ({format_names(leaked)}), so its score would be too high; split the data as in "
            "training. From Python, module.split_record = None disables this check."
        )


def compute_digests(splits: Splits, mapping: PartMapping) -> dict[str, str]:
    """Return a digest of the points and labels of each split that has any."""
    digests = {}
    for name, regions in splits.items():
        if regions:
            contents = sorted((r.source.file_labels, r.val_fraction) for r in regions)
            text = json.dumps([_DIGEST_SALT, [mapping.codes, contents]])
            digests[name] = hashlib.sha256(text.encode()).hexdigest()[:24]
    return digests


def _split_by_file(regions: list[Region], fraction: float) -> tuple[list[Region], list[Region]]:
    """Hold out the last sequences, or the last files of the only one: neighbours may overlap.

    A sequence is the files of a directory whose names differ only in a final number.
    """
    sequences: dict[tuple[Path, str], list[Region]] = {}
    # By length first, so that frame 9 precedes frame 10.
    for region in sorted(regions, key=lambda r: (len(r.source.file.stem), r.source.file.stem)):
        file = region.source.file
        sequences.setdefault((file.parent, file.stem.rstrip(string.digits)), []).append(region)
    groups = [sequences[key] for key in sorted(sequences)]
    if len(groups) == 1:
        groups = [[region] for region in groups[0]]
    validation: list[Region] = []
    while len(groups) > 1 and len(validation) < fraction * len(regions):
        validation += groups.pop()
    return [region for group in groups for region in group], validation


def _split_by_area(regions: list[Region], fraction: float) -> tuple[list[Region], list[Region]]:
    """Hold out the strips with the highest x of each scan that has several."""
    training, validation = [], []
    for region in regions:
        scan = region.scan
        boundary = scan.find_strip_start(scan.points[int((1 - fraction) * (region.stop - 1)), 0])
        if boundary == 0:
            training.append(region)
        else:
            training.append(region._replace(stop=boundary, val_fraction=fraction))
            validation.append(region._replace(start=boundary, val_fraction=fraction))
    return training, validation
