"""The assignment of a data set's shapes to training, validation and test."""

import hashlib
import json
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from lightning_pcaug.data.shapes import Shapes
from lightning_pcaug.data.splitting import checks
from lightning_pcaug.data.splitting.fingerprints import (
    FINGERPRINT,
    find_matches,
    pack_fingerprints,
    unpack_fingerprints,
)
from lightning_pcaug.data.splitting.identity import compute_cloud_ids, get_coordinate_hashes
from lightning_pcaug.data.splitting.rules import (
    SplitRecord,
    SplitRule,
    decode_ids,
    draw_held_out,
    draw_stratified_subset,
    encode_ids,
    hold_out_fold,
)

# Matches of 32-bit hashes count only if so many are less probable than this between unrelated sets.
_MAX_COLLISION_PROBABILITY = 1e-4


class Partition:
    """The ``rows`` of ``shapes`` in each split.

    Args:
        shapes: The data set, with its test split and perhaps its validation split.
        rule: How to draw the fold, and validation if the data set has none.
        record: An earlier run's record, whose shapes stay in their splits.
        train_fraction: The fraction of each training class that is used.
        shots_per_class: The number of training shapes of each class that are used, if not all.
        keep_split_duplicates: Whether a shape that is given for two splits stays in both.
    """

    def __init__(
        self,
        shapes: Shapes,
        rule: SplitRule,
        record: SplitRecord | None,
        train_fraction: float,
        shots_per_class: int | None,
        keep_split_duplicates: bool,
    ) -> None:
        has_own_validation = shapes.has_validation
        self.rule = rule
        self.ids = compute_cloud_ids(shapes.points) if shapes.ids is None else shapes.ids
        keeps_duplicates = keep_split_duplicates or shapes.ids is None or rule.by == "listing"
        self._assign_rows(shapes, record, keeps_duplicates)
        if shapes.ids is None and self._scores_training_shapes(record):
            # A draw by row index changes with the selection of shapes, as by `classes`. A draw by
            # id keeps the recorded shapes in their splits.
            self._assign_rows(shapes._replace(ids=self.ids), record, keeps_duplicates)
        shapes, training = self.shapes, self.rows["training"]
        checks.check_groups(shapes, list(self.rows.values()))
        if rule.num_folds:
            checks.warn_untrained_classes(shapes, training, rule.fold_index)
        if shots_per_class is not None:
            checks.check_shot_count(shapes, training, shots_per_class)
        if train_fraction < 1 or shots_per_class is not None:
            is_selected = draw_stratified_subset(
                shapes.strata[training],
                self.ids[training],
                lambda class_size: shots_per_class or max(1, round(train_fraction * class_size)),
                rule.seed,
            )
            self.rows["training"] = training[is_selected]
        if not keeps_duplicates:
            # These come after every draw, which they must not change.
            self._drop_rounded_copies("training", "test", record)
            self._drop_rounded_copies("training", "validation", record)
            if has_own_validation:
                self._drop_rounded_copies("validation", "test", record)
            checks.check_classes_remain(shapes, self.rows["training"])

    def get_training_ids(self) -> np.ndarray:
        """Return the ids of the training split, except those that this data set also scores."""
        return np.setdiff1d(self.ids[self.rows["training"]], self.ids[self._get_scored_rows()])

    def build_record(self, earlier_ids: np.ndarray, earlier_fingerprints: str) -> dict[str, Any]:
        """Return the rule and each split's ids as plain data.

        The arguments identify shapes that earlier runs trained on; they are added to training.
        """
        record = self._build_id_record(earlier_ids)
        rows = self.rows["training"]
        rows = rows[~self._find_rounded_copies(rows, self._get_scored_rows())]
        fingerprints = np.concatenate(
            [unpack_fingerprints(earlier_fingerprints), self._get_fingerprints(rows)]
        )
        if len(fingerprints):
            record["fingerprints"] = pack_fingerprints(fingerprints)
        return record

    def matches(self, record: SplitRecord) -> bool:
        """Return whether ``record`` is this partition's own, so that it would move no shape."""
        own_record = self._build_id_record(decode_ids(""))
        has_same_ids = all(own_record[name] == record[name] for name in self.rows)
        return has_same_ids and SplitRule.from_record(record) == self.rule

    def count_shapes(self, name: str, ids: np.ndarray) -> int:
        """Return the number of shapes in split ``name`` that have the coordinates of ``ids``."""
        return int(self._find_shapes(self.rows[name], ids).sum())

    def check_leakage(self, name: str, trained_ids: np.ndarray, record: SplitRecord) -> None:
        """Raise if split ``name`` holds one of ``trained_ids``, the training shapes of ``record``.

        A shape counts even if it now has other features, or its coordinates were rounded.
        """
        rows, rule = self.rows[name], SplitRule.from_record(record)
        fingerprints = unpack_fingerprints(record.get("fingerprints", ""))
        is_leaked = self._find_shapes(rows, trained_ids)
        is_leaked |= self._match_fingerprints(rows, fingerprints)
        if not is_leaked.any():
            return
        changed = [
            f"{'split_by' if field == 'by' else field}={before!r}"
            for field, before, now in zip(SplitRule._fields, rule, self.rule, strict=True)
            if before != now
        ]
        remedy = f"use {' and '.join(changed)} as in training" if changed else "remove them from it"
        raise ValueError(
            f"the {name} split holds {is_leaked.sum()} shape(s) that this checkpoint trained on "
            f"({self.shapes.format_sources(rows[is_leaked])}), so its score would be too high; "
            f"{remedy}. From Python, module.split_record = None disables this check."
        )

    def compute_digests(
        self,
        class_names: Sequence[str] | None,
        part_names: Sequence[str] | None,
        include_points: bool,
        include_parts: bool,
    ) -> dict[str, str]:
        """Return a digest of each split's shapes, labels and per-point labels.

        Row order, paths and sampling do not affect it. ``include_points`` and ``include_parts`` add
        the sampled values, for a data set whose ids or ``file_labels`` may not cover them.
        """
        shapes = self.shapes
        labels = shapes.labels.tolist()
        if shapes.has_classes and class_names is not None:
            labels = [str(class_names[label]) for label in labels]
        columns: list[Sequence[object]] = [get_coordinate_hashes(self.ids).tolist(), labels]
        if include_points:
            columns.append(compute_cloud_ids(shapes.points).tolist())
        if shapes.file_labels is not None:
            columns.append(list(map(str, shapes.file_labels)))
        if shapes.parts is not None and (include_parts or shapes.file_labels is None):
            parts = (row.astype("<i8").tobytes() for row in shapes.parts)
            columns.append([hashlib.sha256(row).hexdigest() for row in parts])
        entries = list(zip(*columns, strict=True))
        return {
            name: hashlib.sha256(
                json.dumps([part_names, sorted(entries[row] for row in rows)]).encode()
            ).hexdigest()[:16]
            for name, rows in self.rows.items()
        }

    def _assign_rows(
        self, shapes: Shapes, record: SplitRecord | None, keeps_duplicates: bool
    ) -> None:
        """Set ``shapes`` and ``rows``, with a draw for each split that the data set lacks."""
        rule = self.rule
        self.shapes = shapes = hold_out_fold(shapes, rule, record) if rule.num_folds else shapes
        rest, test = np.flatnonzero(~shapes.is_test), np.flatnonzero(shapes.is_test)
        if not keeps_duplicates:
            rest = self._drop_duplicates(rest, test, "test")
        if shapes.is_validation is not None and shapes.has_validation:
            is_held_out = shapes.is_validation[rest]
        else:
            ids, groups = (None if x is None else x[rest] for x in (shapes.ids, shapes.groups))
            labels = shapes.strata[rest]
            is_held_out = draw_held_out("validation", labels, ids, rule, record, groups)
        training, validation = rest[~is_held_out], rest[is_held_out]
        if not keeps_duplicates:
            training = self._drop_duplicates(training, validation, "validation")
        self.rows = {"training": training, "validation": validation, "test": test}

    def _scores_training_shapes(self, record: SplitRecord | None) -> bool:
        """Return whether ``record`` has this rule, and lists a scored shape under training."""
        if record is None or SplitRule.from_record(record) != self.rule:
            return False
        trained_ids = decode_ids(record["training"])
        return bool(self._find_shapes(self._get_scored_rows(), trained_ids).any())

    def _build_id_record(self, earlier_ids: np.ndarray) -> dict[str, Any]:
        return {
            **self.rule._asdict(),
            "training": encode_ids(np.concatenate([earlier_ids, self.get_training_ids()])),
            **{name: encode_ids(self.ids[self.rows[name]]) for name in ("validation", "test")},
        }

    def _get_scored_rows(self) -> np.ndarray:
        return np.concatenate([self.rows["validation"], self.rows["test"]])

    @cached_property
    def _is_identified_by_coordinates(self) -> np.ndarray:
        """``[S]``, false for shapes that share their coordinates and differ only in features."""
        hashes, counts = np.unique(get_coordinate_hashes(np.unique(self.ids)), return_counts=True)
        return ~np.isin(get_coordinate_hashes(self.ids), hashes[counts > 1])

    @cached_property
    def _has_fingerprint(self) -> np.ndarray:
        """``[S]``, true for shapes whose fingerprint identifies them."""
        if self.shapes.fingerprints is None:
            return np.zeros(len(self.ids), dtype=bool)
        # A subclass may have reordered or replaced the ids, but not the fingerprints.
        return (self.shapes.fingerprints["id"] == self.ids) & self._is_identified_by_coordinates

    def _get_fingerprints(self, rows: np.ndarray) -> np.ndarray:
        if self.shapes.fingerprints is None:
            return np.empty(0, FINGERPRINT)
        return self.shapes.fingerprints[rows[self._has_fingerprint[rows]]]

    def _match_fingerprints(self, rows: np.ndarray, references: np.ndarray) -> np.ndarray:
        is_match = np.zeros(len(rows), dtype=bool)
        is_match[self._has_fingerprint[rows]] = find_matches(
            self._get_fingerprints(rows), references
        )
        return is_match

    def _find_rounded_copies(self, rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
        return self._match_fingerprints(rows, self._get_fingerprints(other_rows))

    def _find_shapes(self, rows: np.ndarray, trained_ids: np.ndarray) -> np.ndarray:
        """Return a mask of the ``rows`` whose coordinates were trained on, with any features."""
        hashes = get_coordinate_hashes(self.ids[rows])
        is_match = np.isin(hashes, get_coordinate_hashes(trained_ids))
        is_match &= self._is_identified_by_coordinates[rows]
        if is_match.any():
            from scipy.special import pdtrc

            expected_count = len(rows) * len(trained_ids) / 2**32
            is_match &= pdtrc(is_match.sum() - 1, expected_count) < _MAX_COLLISION_PROBABILITY
        return is_match | np.isin(self.ids[rows], trained_ids)

    def _drop_duplicates(self, rows: np.ndarray, scored_rows: np.ndarray, name: str) -> np.ndarray:
        is_duplicate = np.isin(self.ids[rows], self.ids[scored_rows])
        self._warn_dropped(rows[is_duplicate], f"shape(s) that the {name} split holds too")
        return rows[~is_duplicate]

    def _drop_rounded_copies(self, name: str, scored_name: str, record: SplitRecord | None) -> None:
        """Remove copies of scored shapes from split ``name``, unless ``record`` pins them."""
        rows = self.rows[name]
        is_copy = self._find_rounded_copies(rows, self.rows[scored_name])
        is_pinned = np.isin(self.ids[rows], decode_ids(record[name] if record else ""))
        self.rows[name] = rows[~is_copy | is_pinned]
        description = f"shape(s) that the {scored_name} split holds too, up to rounding"
        self._warn_dropped(rows[is_copy & ~is_pinned], description)
        if len(pinned := rows[is_copy & is_pinned]):
            warnings.warn(
                f"this checkpoint's {name} split has {len(pinned)} {description} "
                f"({self.shapes.format_sources(pinned)}), so the {scored_name} score may be "
                "too high",
                stacklevel=2,
            )

    def _warn_dropped(self, rows: np.ndarray, description: str) -> None:
        if len(rows):
            message = f"left out {len(rows)} {description} ({self.shapes.format_sources(rows)})"
            warnings.warn(f"{message}; {checks.KEEP_DUPLICATES_HINT}", stacklevel=3)
