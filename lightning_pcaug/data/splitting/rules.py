"""Drawing held-out shapes, and encoding their ids for a checkpoint's split record."""

import base64
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from lightning_pcaug.data.shapes import Shapes
from lightning_pcaug.data.splitting.groups import assign_folds, select_groups
from lightning_pcaug.data.splitting.identity import get_coordinate_hashes, scramble_bits

SplitBy = Literal["shape", "listing"]
SplitRecord = Mapping[str, Any]

# The key of the split record in the `state_dict` of a datamodule whose shapes have no labels.
UNLABELLED_RECORD_KEY = "unlabelled_split_record"
# Each draw has its own random stream, so that the draws are independent.
_STREAMS = {"test": 1, "validation": 2, "training": 3}


class SplitRule(NamedTuple):
    """The settings that determine a drawn split."""

    by: SplitBy
    seed: int
    val_fraction: float
    test_fraction: float
    num_folds: int | None = None
    fold_index: int = 0
    group_column: str | None = None

    @classmethod
    def from_record(cls, record: SplitRecord) -> "SplitRule":
        """Return the rule under which ``record`` was made."""
        return cls(**{field: record[field] for field in cls._fields if field in record})


def draw_held_out(
    name: str,
    labels: np.ndarray,
    ids: np.ndarray | None,
    rule: SplitRule,
    record: SplitRecord | None,
    groups: np.ndarray | None = None,
) -> np.ndarray:
    """Return a ``[S]`` mask of the shapes drawn for the ``"test"`` or ``"validation"`` split.

    Without ``groups``, a shape's split depends only on its id, except that one shape is moved in a
    class that would otherwise be all on one side. A ``record`` with the same rule pins the shapes
    that it lists.
    """
    fraction = rule.test_fraction if name == "test" else rule.val_fraction
    if fraction == 0 or len(labels) == 0:
        return np.zeros(len(labels), dtype=bool)
    if groups is None and (ids is None or rule.by == "listing"):
        return _draw_by_listing(labels, fraction, rule.seed)
    draw = _GroupDraw(name, labels, ids, groups, rule, record)
    group_indices, uniform, is_unpinned = draw.group_indices, draw.uniform, draw.is_unpinned
    classes = [np.unique(group_indices[labels == label]) for label in np.unique(labels)]
    if groups is None:
        is_held_out = draw.apply_pins(uniform < fraction)
        for members in classes:
            if len(members) > 1 and not is_held_out[members].any() and is_unpinned[members].any():
                is_held_out[min(members[is_unpinned[members]], key=uniform.__getitem__)] = True
    else:
        is_held_out = draw.apply_pins(select_groups(draw.count_classes(), uniform, fraction))
    for members in classes:
        if is_held_out[members].all() and is_unpinned[members].any():
            is_held_out[max(members[is_unpinned[members]], key=uniform.__getitem__)] = False
    if groups is not None and not is_held_out.any():
        raise ValueError(
            f"none of the {len(uniform)} group(s) can form the {name} split, since training needs "
            f"every class. Use more groups, or {'test' if name == 'test' else 'val'}_fraction=0"
        )
    return is_held_out[group_indices]


def hold_out_fold(shapes: Shapes, rule: SplitRule, record: SplitRecord | None) -> Shapes:
    """Return ``shapes`` with the fold as their test split, or as validation if they have a test."""
    assert rule.num_folds is not None
    name = "validation" if shapes.is_test.any() else "test"
    if name == "validation" and (rule.val_fraction == 0 or shapes.has_validation):
        raise ValueError(
            "this data has its own test split, so num_folds divides its training shapes and the "
            "fold is the validation split. That needs val_fraction above 0, and no given "
            "validation split"
        )
    rows = np.flatnonzero(shapes.is_training)
    ids, groups = (None if x is None else x[rows] for x in (shapes.ids, shapes.groups))
    draw = _GroupDraw(name, shapes.strata[rows], ids, groups, rule, record)
    folds = assign_folds(draw.count_classes(), draw.uniform, rule.num_folds)
    is_in_fold = np.zeros_like(shapes.is_test)
    is_in_fold[rows] = draw.apply_pins(folds == rule.fold_index)[draw.group_indices]
    if name == "test":
        return shapes._replace(is_test=is_in_fold)
    return shapes._replace(is_validation=is_in_fold)


class _GroupDraw:
    """The G groups whose shapes stay together in the draw of the split ``name``.

    Without ``groups``, the copies of a shape form a group, even if their classes differ.

    Attributes:
        group_indices: ``[S]``, the group of each shape.
        uniform: ``[G]`` pseudorandom numbers in [0, 1), independent of the groups' names.
        is_unpinned: ``[G]``, false for a group with a shape that ``record`` lists.
    """

    def __init__(
        self,
        name: str,
        labels: np.ndarray,
        ids: np.ndarray | None,
        groups: np.ndarray | None,
        rule: SplitRule,
        record: SplitRecord | None,
    ) -> None:
        self._labels = labels
        keys = (
            np.arange(len(labels), dtype=np.uint64) if ids is None else get_coordinate_hashes(ids)
        )
        names, self.group_indices = np.unique(
            keys if groups is None else groups, return_inverse=True
        )
        group_keys = np.full(len(names), 2**64 - 1, dtype=np.uint64)
        np.minimum.at(group_keys, self.group_indices, keys)
        self.uniform = _hash_to_uniform(group_keys, rule.seed, name)
        self.is_unpinned = np.ones(len(names), dtype=bool)
        self._is_pinned_to_split = np.zeros(len(names), dtype=bool)
        if record is not None and ids is not None and SplitRule.from_record(record) == rule:
            for split_name in ("test", "validation", "training"):
                is_listed = np.isin(keys, get_coordinate_hashes(decode_ids(record[split_name])))
                pinned_groups = self.group_indices[is_listed]
                self._is_pinned_to_split[pinned_groups] = split_name == name
                self.is_unpinned[pinned_groups] = False

    def count_classes(self) -> np.ndarray:
        """Return ``[G, classes]`` shape counts, for the classes that occur."""
        classes, class_indices = np.unique(self._labels, return_inverse=True)
        counts = np.zeros((len(self.uniform), len(classes)), dtype=np.int32)
        np.add.at(counts, (self.group_indices, class_indices), 1)
        return counts

    def apply_pins(self, is_drawn: np.ndarray) -> np.ndarray:
        """Return the ``[G]`` mask ``is_drawn``, with each pinned group in its recorded split."""
        return np.where(self.is_unpinned, is_drawn, self._is_pinned_to_split)


def draw_stratified_subset(
    labels: np.ndarray, ids: np.ndarray, get_count: Callable[[int], int], seed: int
) -> np.ndarray:
    """Return a ``[S]`` mask of ``get_count(class_size)`` shapes of each class.

    The subset for a smaller count is contained in that for a larger one.
    """
    is_selected = np.zeros(len(labels), dtype=bool)
    order = _hash_to_uniform(get_coordinate_hashes(ids), seed, "training").argsort(kind="stable")
    for label in np.unique(labels):
        members = order[labels[order] == label]
        is_selected[members[: get_count(len(members))]] = True
    return is_selected


def encode_ids(ids: np.ndarray) -> str:
    """Return a set of ids as text, at under eleven characters each."""
    return base64.b64encode(np.unique(ids).astype("<u8").tobytes()).decode()


def decode_ids(text: str) -> np.ndarray:
    """Return the ids that `encode_ids` encoded."""
    return np.frombuffer(base64.b64decode(text), "<u8")


def _hash_to_uniform(keys: np.ndarray, seed: int, name: str) -> np.ndarray:
    """Return a pseudorandom number in [0, 1) for each key, independent of the other keys."""
    salt = scramble_bits(
        scramble_bits(np.array([seed % 2**64], np.uint64)) + np.uint64(_STREAMS[name])
    )
    return (scramble_bits(keys ^ salt) >> np.uint64(11)) / 2.0**53


def _draw_by_listing(labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Draw ``fraction`` of each class; a class of two or more has a shape on each side."""
    is_held_out = np.zeros(len(labels), dtype=bool)
    rng = np.random.default_rng(seed)
    for label in np.unique(labels):
        members = rng.permutation(np.flatnonzero(labels == label))
        count = min(max(1, round(fraction * len(members))), len(members) - 1)
        is_held_out[members[:count]] = True
    return is_held_out
