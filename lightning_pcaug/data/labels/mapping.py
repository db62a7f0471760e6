"""The mapping from the labels in files to dense part indices."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_pcaug.data.arguments import parse_names
from lightning_pcaug.data.errors import UnusableFilesError
from lightning_pcaug.data.labels.sources import (
    MAX_PARTS,
    MISSING_LABEL,
    FileLabels,
    Label,
    normalise_label,
)
from lightning_pcaug.data.readers.columns import canonicalise_name
from lightning_pcaug.data.shapes import Shapes
from lightning_pcaug.names import format_names
from lightning_pcaug.structures.clouds import IGNORED

PartNames = list[str] | dict[Label, str]


class PartMapping(NamedTuple):
    """The parts of a data set, in the order of their indices.

    Attributes:
        names: The name of each part.
        codes: The labels in the files that stand for each part, in ascending order.
        ignored: The labels of points that have no part.
    """

    names: list[str]
    codes: list[list[Label]]
    ignored: list[Label]

    def build_index(self) -> dict[Label, int]:
        """Return the part index of each label, or `IGNORED`."""
        indices = {code: index for index, codes in enumerate(self.codes) for code in codes}
        return indices | dict.fromkeys(self.ignored, IGNORED)


def parse_ignored_labels(ignore_label: Any) -> list[Label]:
    """Return ``ignore_label``, which is one label, several or None, as a list."""
    if ignore_label is None:
        return []
    is_single = isinstance(ignore_label, str) or not isinstance(ignore_label, Iterable)
    return _parse_labels("ignore_label", [ignore_label] if is_single else ignore_label)


def parse_part_names(part_names: Any) -> PartNames | None:
    """Return ``part_names`` as a list of names, or as a dict from normalised label to name."""
    if not isinstance(part_names, Mapping):
        return None if part_names is None else list(parse_names("part_names", part_names)) or None
    names = parse_names("the values of part_names", list(part_names.values()))
    return dict(zip(_parse_labels("part_names", part_names), names, strict=True))


def keep_named_noise_classes(
    noise_classes: Sequence[int], source: str, names: PartNames, ignored: Sequence[Label]
) -> list[int]:
    """Return ``noise_classes`` without the LAS codes that ``names`` declares as parts."""
    if canonicalise_name(source) != "classification":
        return list(noise_classes)
    named = set(names if isinstance(names, dict) else range(len(names))) - set(ignored)
    return [code for code in noise_classes if code not in named]


def build_part_mapping(
    counts: Counter[Label], part_names: PartNames | None, ignored: Sequence[Label]
) -> PartMapping:
    """Return the parts that ``part_names`` declares and those in ``counts``, from `count_labels`.

    Labels with the same name form one part. A dict adds to the labels found. A list is complete:
    it names the codes from 0, or lists the words that the files use.
    """
    found = counts.keys() - {MISSING_LABEL, *ignored}
    names: dict[Label, str]
    if not isinstance(part_names, list):
        declared = part_names or {}
        labels = sorted({*found, *declared}, key=lambda label: (isinstance(label, str), label))
        names = {label: declared.get(label, str(label)) for label in labels}
    elif found and all(isinstance(label, str) for label in found):
        names = {name: name for name in part_names}
    else:
        names = dict(enumerate(part_names))
    codes: dict[str, list[Label]] = {}
    for label, name in names.items():
        if label not in ignored:
            codes.setdefault(name, []).append(label)
    if len(codes) > MAX_PARTS:
        raise ValueError(f"the files have {len(codes)} parts; the limit is {MAX_PARTS}")
    return PartMapping(list(codes), list(codes.values()), list(ignored))


def count_labels(file_labels: Iterable[str] | None) -> Counter[Label]:
    """Return the number of points with each label, from each file's `FileLabels` as JSON."""
    totals: Counter[Label] = Counter()
    for text in file_labels or ():
        labels, counts, _ = FileLabels.from_json(text)
        for label, count in zip(labels, counts, strict=True):
            totals[label] += count
    return totals


def encode_parts(parts: np.ndarray, file_labels: str, indices: Mapping[Label, int]) -> np.ndarray:
    """Convert indices into one file's distinct labels to the part ``indices`` of those labels."""
    labels = FileLabels.from_json(file_labels).labels
    if unknown := [label for label in labels if label not in indices]:
        if MISSING_LABEL in unknown:
            raise ValueError("has part labels that are NaN or empty; add nan to ignore_label")
        expected = [label for label, index in indices.items() if index != IGNORED]
        raise ValueError(
            f"has the part label {unknown[0]!r}, which is neither ignored nor one of "
            f"{format_names(expected, 20)}"
        )
    # IGNORED is -1, so it selects the last entry.
    return np.array([*(indices[label] for label in labels), IGNORED], np.int16)[parts]


def encode_shapes(shapes: Shapes, category_indices: Sequence[Mapping[Label, int]]) -> Shapes:
    """Apply `encode_parts` to each shape, with the indices of its category."""
    assert shapes.parts is not None
    assert shapes.file_labels is not None
    assert shapes.sources is not None
    parts, problems = np.empty(shapes.parts.shape, np.int16), []
    for row, category in enumerate(shapes.labels):
        try:
            indices = category_indices[category]
            parts[row] = encode_parts(shapes.parts[row], shapes.file_labels[row], indices)
        except ValueError as error:
            problems.append((Path(str(shapes.sources[row])), str(error)))
    if problems:
        raise UnusableFilesError(problems)
    return shapes._replace(parts=parts)


def find_file_parts(counts: Counter[Label], mapping: PartMapping) -> list[int]:
    """Return the indices of the parts that occur at any point of the files, sampled or not."""
    indices = mapping.build_index()
    return sorted({indices[label] for label in counts} - {IGNORED})


def format_part_summary(mapping: PartMapping, counts: Counter[Label]) -> str:
    """Return a line with the fraction of all points that each part has, and that is ignored."""

    def format_fraction(labels: Iterable[Label]) -> str:
        return f"{100 * sum(counts[label] for label in labels) / max(1, counts.total()):.3g}%"

    entries = []
    for name, codes in zip(mapping.names, mapping.codes, strict=True):
        code_text = "+".join(map(str, codes))
        title = name if name == code_text else f"{name} [{code_text}]"
        entries.append(f"{title} ({format_fraction(codes)})")
    return (
        f"{len(entries)} part(s) in {counts.total():,} points: {format_names(entries, 50)}. "
        f"Ignored: {format_fraction(set(mapping.ignored))} (ignore_label={mapping.ignored})."
    )


def _parse_labels(argument: str, values: Iterable[Any]) -> list[Label]:
    try:
        return [normalise_label(value) for value in values]
    except (TypeError, ValueError):
        raise ValueError(f"{argument} takes integers, words or NaN, got {values!r}") from None
