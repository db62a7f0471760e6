"""The loaded scans of a `SceneDataModule`, with their classes and statistics."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from lightning.pytorch.utilities import rank_zero_info

from lightning_pcaug.data.errors import UnusableFilesError, warn_unlike_training
from lightning_pcaug.data.labels import Label, LabelSource, PartMapping
from lightning_pcaug.data.labels.mapping import (
    PartNames,
    build_part_mapping,
    count_labels,
    encode_parts,
    find_file_parts,
    format_part_summary,
)
from lightning_pcaug.data.labels.sources import FileLabels
from lightning_pcaug.data.preprocessing import OutOfRangeError
from lightning_pcaug.data.preprocessing.statistics import Statistics, compute_statistics
from lightning_pcaug.data.readers.columns import canonicalise_name
from lightning_pcaug.data.scenes.cache import LabelledScan
from lightning_pcaug.data.scenes.preparation import check_scan_range, take_evenly
from lightning_pcaug.data.scenes.settings import ScenePreprocessing
from lightning_pcaug.data.scenes.splitting import Region, Splits

# A part with under this fraction of the training points is rare.
_RARE_FRACTION = 0.01
# Rarer parts get the weight of this fraction, so that a few points cannot dominate a batch's loss.
_MIN_WEIGHTED_FRACTION = 1e-3
# Statistics and range checks read at most this many scans of a split.
_MAX_INSPECTED_SCANS = 256
_EMPTY_SPLIT_REMEDIES = {
    "training": "all files are for validation or testing",
    "validation": "pass val_files, or a val_fraction above 0 for scans that can be divided; "
    "val_fraction=0 trains without validation",
    "test": "put them in a subdirectory named test, or pass test_files, such as '*' for all",
}


def check_noise_classes(
    scans: Sequence[LabelledScan], noise_classes: Sequence[int], labels: LabelSource
) -> None:
    """Raise if points were excluded as noise from files whose codes seem not to be the standard's.

    Data sets that number their own classes consecutively use 8 after 7, and 19 after 18.
    """
    flagged_count = sum(scan.flagged_count for scan in scans)
    counts = count_labels(scan.file_labels for scan in scans)
    next_codes = [code + 1 for code in noise_classes if code + 1 in counts]
    if flagged_count and next_codes and canonicalise_name(labels.source) == "classification":
        raise ValueError(
            f"the LAS codes {list(noise_classes)} mean noise, but the labels also have "
            f"{next_codes}, so they may be your own classes, of which {flagged_count:,} points "
            f"would be excluded. Pass noise_classes=[] to keep them, or noise_classes="
            f"{list(noise_classes)} to exclude them"
        )


def encode_scans(
    scans: Sequence[LabelledScan], part_names: PartNames | None, ignored: Sequence[Label]
) -> tuple[PartMapping, list[Region]]:
    """Print and return the parts of ``scans``, with a region for the whole of each scan."""
    counts = count_labels(scan.file_labels for scan in scans)
    mapping = build_part_mapping(counts, part_names, ignored)
    indices, regions, problems = mapping.build_index(), [], []
    for scan in scans:
        label_indices = np.arange(len(FileLabels.from_json(scan.file_labels).labels))
        try:
            part_indices = encode_parts(label_indices, scan.file_labels, indices)
            regions.append(Region(scan, part_indices, 0, len(scan.labels)))
        except ValueError as error:
            problems.append((scan.file, str(error)))
    if problems:
        raise UnusableFilesError(problems)
    rank_zero_info(format_part_summary(mapping, counts))
    return mapping, regions


class SceneDataset:
    """The regions of each split, and what follows from their labels and features.

    Attributes:
        splits: The "training", "validation" and "test" regions.
        mapping: The parts.
        file_parts: The indices of the parts that occur in the files.
    """

    def __init__(self, splits: Splits, mapping: PartMapping, settings: ScenePreprocessing) -> None:
        self.splits, self.mapping, self._settings = splits, mapping, settings
        regions = (region for split in splits.values() for region in split)
        self.file_parts = find_file_parts(_count_region_labels(regions), mapping)

    @cached_property
    def statistics(self) -> Statistics | None:
        """Those of the training split; None if it is empty."""
        if not (regions := _select_inspected(self.splits["training"])):
            return None
        samples = np.stack([take_evenly(region.scan.points) for region in regions])
        return compute_statistics(self._settings, samples, None, np.arange(len(samples)))

    @cached_property
    def part_fractions(self) -> np.ndarray:
        """``[parts]``, each part's fraction of the labelled points of the training files."""
        counts = _count_region_labels(self.splits["training"])
        totals = np.array([sum(counts[code] for code in codes) for codes in self.mapping.codes])
        return totals / max(int(totals.sum()), 1)

    def compute_part_weights(self, power: float) -> np.ndarray:
        """Return ``[parts]`` weights of ``fraction ** -power``, whose mean over points is 1."""
        weights = np.maximum(self.part_fractions, _MIN_WEIGHTED_FRACTION) ** -power
        return weights / (weights @ self.part_fractions or 1)

    def build_part_fields(self) -> dict[str, np.ndarray]:
        """Return the ``[parts]`` values of the fields that a mixer receives."""
        first_codes = [codes[0] for codes in self.mapping.codes]
        # A word has no code, so a mixer selects it by its part index.
        labels = [code if isinstance(code, int) else i for i, code in enumerate(first_codes)]
        is_rare = self.part_fractions < _RARE_FRACTION
        return {"segment": np.array(labels), "is_rare": is_rare.astype(np.int8)}

    def get_regions(self, name: str, settings: ScenePreprocessing) -> list[Region]:
        """Return a split for a loader, after checking it against the range of ``settings``."""
        if not (regions := self.splits[name]):
            raise ValueError(f"there are no {name} scans: {_EMPTY_SPLIT_REMEDIES[name]}")
        if name == "training" and np.count_nonzero(self.part_fractions) < 2:
            raise ValueError(
                "the training scans have fewer than two classes, so any model would score 100%: "
                f"check label_column, and ignore_label={self.mapping.ignored}"
            )
        messages, problems = [], []
        for region in _select_inspected(regions):
            try:
                if message := check_scan_range(settings, region.source.scan):
                    messages.append((region.source.file, message))
            except OutOfRangeError as error:
                problems.append((region.source.file, str(error)))
        # A few unusual scans belong in a split.
        if 2 * len(problems) > len(_select_inspected(regions)):
            raise UnusableFilesError(problems)
        warn_unlike_training([*problems, *messages])
        return regions


def _count_region_labels(regions: Iterable[Region]) -> Counter[Label]:
    """Return the label counts of the regions' whole files."""
    return count_labels(region.source.file_labels for region in regions)


def _select_inspected(regions: list[Region]) -> list[Region]:
    return regions[:: 1 + len(regions) // _MAX_INSPECTED_SCANS]
