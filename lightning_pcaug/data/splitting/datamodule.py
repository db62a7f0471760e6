"""The part of a datamodule that loads, splits and scales its shapes, as a trained module's were."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, get_args, runtime_checkable

import numpy as np
from lightning.pytorch import LightningDataModule

from lightning_pcaug.data.arguments import check_fraction
from lightning_pcaug.data.preprocessing import UNLIKE_FILES, Preprocessing
from lightning_pcaug.data.preprocessing.state import PreprocessingState
from lightning_pcaug.data.shapes import Shapes, describe_preprocessing_mismatch
from lightning_pcaug.data.splitting.checks import check_fold_arguments, check_subset_arguments
from lightning_pcaug.data.splitting.partition import Partition
from lightning_pcaug.data.splitting.rules import (
    UNLABELLED_RECORD_KEY,
    SplitBy,
    SplitRecord,
    SplitRule,
    decode_ids,
    encode_ids,
)
from lightning_pcaug.ops.checks import check_choice
from lightning_pcaug.serialization.classes import is_overridden


@runtime_checkable
class TrainedModule(Protocol):
    """A module that stores how its training data was prepared and split."""

    preprocessing: Mapping[str, Any] | None
    split_record: SplitRecord | None


class SplitDataModule(LightningDataModule):
    """The base of `PointCloudDataModule`, which documents the constructor's arguments.

    Attributes:
        root: The data set's directory, if it has one.
        test_fraction: The fraction of shapes drawn for testing, if the data has no test split.
        keep_split_duplicates: Whether a shape that is given for two splits stays in both.
        group_column: The source of the shapes' groups, if a table gives them.
    """

    root: Path | None = None
    test_fraction = 0.2
    keep_split_duplicates = False
    group_column: str | None = None

    def __init__(
        self,
        preprocessing_state: PreprocessingState,
        val_fraction: float,
        train_fraction: float,
        split_by: SplitBy | None,
        num_folds: int | None,
        fold_index: int,
        shots_per_class: int | None,
    ) -> None:
        super().__init__()
        check_fraction("val_fraction", val_fraction)
        check_subset_arguments(train_fraction, shots_per_class)
        check_fold_arguments(num_folds, fold_index)
        if split_by is not None:
            check_choice(split_by, "split_by", get_args(SplitBy))
        self.num_folds = num_folds
        self.fold_index = fold_index
        self.shots_per_class = shots_per_class
        self.val_fraction = val_fraction
        self.train_fraction = train_fraction
        self._preprocessing_state = preprocessing_state
        self._split_by = split_by
        self._restored_record: SplitRecord | None = None
        self._reported_unlabelled_counts: dict[str, int] = {}
        self._rule_override: SplitRule | None = None
        self._loaded_partition: Partition | None = None

    @property
    def settings(self) -> Preprocessing:
        """The `Preprocessing` of this data. It has `statistics` once the shapes are loaded."""
        return self._preprocessing_state.settings

    @settings.setter
    def settings(self, settings: Preprocessing) -> None:
        self._preprocessing_state.assign_settings(settings)

    @property
    def preprocessing(self) -> dict[str, Any]:
        """`settings` as plain data, with which `load_clouds` prepares new files in the same way.

        Reading it loads the shapes, if the training split's statistics scale any channel. If
        `load_shapes` itself passes it to `load_clouds`, the clouds are returned unscaled, and the
        `up` and `columns` of that call become this datamodule's settings.
        """
        if not self._has_shapes:
            reason = f"{type(self).__name__} has no load_shapes"
            return self.settings.as_dict() | {UNLIKE_FILES: reason}
        if self._preprocessing_state.requires_shapes:
            try:
                self._get_partition()
            except Exception as error:  # A subclass may not be ready to load; `setup` raises it.
                warnings.warn(f"preprocessing has no statistics to scale by: {error}", stacklevel=2)
        return self._preprocessing_state.as_dict()

    def load_shapes(self) -> Shapes:
        """Return all shapes of all splits, before standardisation. A subclass overrides this."""
        raise NotImplementedError(
            f"{type(self).__name__} must define load_shapes(), which returns a Shapes"
        )

    def prepare_data(self) -> None:
        """Fill the cache. Lightning calls this in one process per machine, while the rest wait."""
        self._restore_from_evaluated_module()
        self.setup()

    def setup(self, stage: str | None = None) -> None:
        """Load and split the shapes, once for all stages.

        Args:
            stage: Lightning's stage, such as "fit", or None outside a trainer.
        """
        if stage is not None:
            self._restore_from_evaluated_module()
        self._get_partition()

    def restore_training_state(
        self, preprocessing: Mapping[str, Any] | None, split_record: SplitRecord | None
    ) -> None:
        """Prepare and split the shapes as for a trained module, except for explicit arguments.

        The modules call this when they are resumed, validated, tested or used to predict.

        Args:
            preprocessing: The module's `preprocessing`. None selects this datamodule's own
                statistics.
            split_record: The module's `split_record`. The shapes that it lists stay in their
                splits.
        """
        previous_record = self._pinning_record
        self._restored_record = split_record
        sampling = split_record["sampling"] if split_record else None
        self._preprocessing_state.restore(preprocessing, sampling)
        if (partition := self._loaded_partition) is not None:
            record = self._pinning_record
            has_same_rows = record == previous_record or (record and partition.matches(record))
            if partition.rule != self._split_rule or not has_same_rows:
                self._loaded_partition = None

    def follow_preprocessing(self, preprocessing: Mapping[str, Any] | None) -> None:
        """Use a trained module's statistics, and its settings for the arguments not passed.

        Call it before creating a loader that is passed to a trainer without this datamodule. It
        also applies to a new fit.

        Args:
            preprocessing: The module's `preprocessing`, or None to undo an earlier call.
        """
        self._preprocessing_state.pin(preprocessing)

    def split_record(self, earlier: SplitRecord | None = None) -> SplitRecord | None:
        """Return plain data that identifies the shapes of each split, for checkpoints.

        Args:
            earlier: The record of the initial weights, whose training shapes are included.
        """
        if not self._has_shapes:
            return earlier
        partition, unlabelled_ids = self._get_partition(), _get_unlabelled_ids(earlier)
        if partition.shapes.has_labels:
            earlier_ids = decode_ids("") if earlier is None else self._find_training_ids(earlier)
            record = partition.build_record(earlier_ids, (earlier or {}).get("fingerprints", ""))
        else:  # These shapes leak no label, and must not decide a later run's splits.
            record = dict(earlier or partition.rule._asdict() | dict.fromkeys(partition.rows, ""))
            unlabelled_ids = np.append(unlabelled_ids, partition.ids[partition.rows["training"]])
        if len(unlabelled_ids):
            record["unlabelled"] = encode_ids(unlabelled_ids)
            record["unlabelled_counts"] = {
                name: partition.count_shapes(name, unlabelled_ids) for name in partition.rows
            }
        return record | {"sampling": self.settings.sampling}

    def state_dict(self) -> dict[str, Any]:
        """Return the split record of shapes without labels, for any module's checkpoints.

        Lightning stores it under this class's name, and `init_from` reads it.
        """
        if self._loaded_partition is None or self._loaded_partition.shapes.has_labels:
            return {}
        module = self.trainer and self.trainer.lightning_module
        return {UNLABELLED_RECORD_KEY: self.split_record(getattr(module, "split_record", None))}

    def check_split(
        self, record: SplitRecord, names: Sequence[str] = ("validation", "test")
    ) -> None:
        """Raise `ValueError` if a split has shapes that a run was trained on.

        Args:
            record: That run's `split_record`.
            names: The splits to check.
        """
        for name in names:
            if self._has_shapes and (name == "test" or self.val_fraction > 0):
                self._check_partition(self._get_partition(), name, record)

    @property
    def _has_shapes(self) -> bool:
        """False for a subclass that builds its loaders without `load_shapes`."""
        return is_overridden(type(self), "load_shapes", SplitDataModule)

    @property
    def _split_rule(self) -> SplitRule:
        if self._rule_override is not None:
            return self._rule_override
        split_by = self._split_by or (self._restored_record or {}).get("by", "shape")
        return SplitRule(
            split_by,
            self.settings.seed,
            self.val_fraction,
            self.test_fraction,
            self.num_folds,
            self.fold_index,
            self.group_column,
        )

    @property
    def _pinning_record(self) -> SplitRecord | None:
        """The restored record, unless it is of format 1 and lists no shapes."""
        record = self._restored_record
        return record if record and "training" in record else None

    def _load_selected_shapes(self) -> Shapes:
        """Return the validated result of `load_shapes`, reduced to the shapes that are used."""
        raise NotImplementedError

    def _describe_preprocessing_mismatch(self, shapes: Shapes) -> str | None:
        """Return how `shapes` differ from files that are prepared by `settings`, if they do."""
        return describe_preprocessing_mismatch(shapes.points, self.settings)

    def _get_partition(self) -> Partition:
        state = self._preprocessing_state
        if self._loaded_partition is None or not state.matches_loaded_shapes:
            self._loaded_partition = None
            with state.enter_loading():
                shapes = self._load_selected_shapes()
            mismatch = self._describe_preprocessing_mismatch(shapes)
            state.record_load(shapes, mismatch and f"{type(self).__name__}.load_shapes {mismatch}")
            self._loaded_partition = Partition(
                shapes,
                self._split_rule,
                self._pinning_record,
                self.train_fraction,
                self.shots_per_class,
                self.keep_split_duplicates,
            )
        partition = self._loaded_partition
        state.ensure_statistics(partition.shapes, partition.rows["training"])
        return partition

    def _restore_from_evaluated_module(self) -> None:
        """Lightning loads the data before any callback can call `restore_training_state`."""
        if self.trainer is not None and self.trainer.state.fn != "fit":
            module = self.trainer.lightning_module
            if isinstance(module, TrainedModule):
                self.restore_training_state(module.preprocessing, module.split_record)

    def _check_partition(self, partition: Partition, name: str, record: SplitRecord) -> None:
        if not partition.shapes.has_labels:
            return
        partition.check_leakage(name, self._find_training_ids(record), record)
        count = partition.count_shapes(name, _get_unlabelled_ids(record))
        if count and count != self._reported_unlabelled_counts.get(name):  # Each epoch checks.
            self._reported_unlabelled_counts[name] = count
            warnings.warn(
                f"these weights were pretrained, without labels, on {count} of the "
                f"{len(partition.rows[name])} {name} shape(s); state that with the score",
                stacklevel=2,
            )

    def _find_training_ids(self, record: SplitRecord) -> np.ndarray:
        if "training" in record:
            return decode_ids(record["training"])
        # A format-1 record lists no shapes, but its rule reproduces them from the same data.
        roots = {root and Path(root).expanduser().resolve() for root in (record["root"], self.root)}
        rule = SplitRule.from_record(record)
        if len(roots) > 1 or rule == self._split_rule:
            return decode_ids("")
        clone = copy.copy(self)
        clone._preprocessing_state = copy.copy(self._preprocessing_state)
        clone._rule_override, clone._loaded_partition, clone.train_fraction = rule, None, 1.0
        clone.shots_per_class = None
        return clone._get_partition().get_training_ids()


def _get_unlabelled_ids(record: SplitRecord | None) -> np.ndarray:
    """Return the ids of the shapes that the run with `record` trained on without labels."""
    return decode_ids((record or {}).get("unlabelled", ""))
