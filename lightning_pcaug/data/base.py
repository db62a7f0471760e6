"""`PointCloudDataModule`: the arguments, metadata and loaders that all datamodules share."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_pcaug.annotations import quote_unresolved_annotations
from lightning_pcaug.data.arguments import parse_names
from lightning_pcaug.data.batching import (
    Batch,
    BatchLoader,
    SplitDataset,
    select_storage_device,
)
from lightning_pcaug.data.labels import LabelledShape
from lightning_pcaug.data.metadata import PartLayout, TargetStatistics
from lightning_pcaug.data.preprocessing import UNLIKE_FILES, Sampling, Up
from lightning_pcaug.data.preprocessing.ranges import check_split_range
from lightning_pcaug.data.preprocessing.state import PreprocessingState
from lightning_pcaug.data.samplers import EvaluationSampler, PassCounter, TrainingSampler
from lightning_pcaug.data.shapes import (
    Shapes,
    compute_class_weights,
    find_category_parts,
    validate_shapes,
)
from lightning_pcaug.data.splitting.datamodule import SplitDataModule
from lightning_pcaug.data.splitting.rules import SplitBy
from lightning_pcaug.names import format_names
from lightning_pcaug.ops.checks import check_choice, check_count, check_range
from lightning_pcaug.removed import reject_removed_names

Balance = Literal["sampling", "loss"]

_REMOVED_NAMES = {
    "published": "use keep_split_duplicates",
    "follow_split": "override restore_training_state",
}


class PointCloudDataModule(SplitDataModule):
    """The base class of datamodules for shapes: objects that are each sampled to N points.

    A batch is `(points, labels)`. The points are float32 `[B, N, C]`, with xyz first and y up. Each
    cloud is centred on its mean, and by default scaled to radius 1. The labels are `[B]` int64
    class indices, or `[B, K]` floats. For segmentation, a batch has a third item, the `[B, N]` part
    labels.

    A subclass defines `load_shapes`, which returns `Shapes`, and `class_names`; or
    `all_class_names`, to support the argument `classes`. With `[S, K]` float labels, `class_names`
    is optional and names their columns. For segmentation it also defines `part_names`.

    A default "as in the checkpoint" below applies when a trained module is resumed or evaluated.

    Args:
        batch_size: The number of shapes in a batch, per process.
        num_points: The number of points in each cloud. By default as in the checkpoint, or else
            1024.
        val_fraction: The fraction of the training shapes that is held out for validation. 0
            disables validation.
        num_workers: The number of threads that gather batches in advance. 0 is fastest for data in
            memory.
        seed: The seed of the splits and of the points sampled from each shape.
        normals: Whether to add unit normals as channels 3 to 5.
        normalise: Whether each cloud is scaled to radius 1. Otherwise the clouds keep their
            relative sizes.
        sampling: How each shape's points are chosen: "farthest" spreads them evenly, and "random"
            does not. By default as in the checkpoint, or else "farthest".
        pool_points: The number of points stored for each shape, at least `num_points`. Each epoch
            then trains on a new random subset of them, in a new order.
        train_fraction: The fraction of each class's training shapes to use. Validation and test are
            not reduced.
        classes: The names of the classes to use, in the order of their labels. By default, all.
        balance: How to compensate for unequal class sizes: "sampling" draws each class equally
            often, and "loss" weights the loss. By default, neither.
        split_by: What decides a shape's split, if the data does not. With "shape" it is the shape's
            content, so adding files moves no others. With "listing" it is its index in the list of
            files. By default as in the checkpoint, or else "shape".
        up: The axis that points up in the files: "x", "y" or "z"; or "modelnet", which swaps y and
            z in OFF files. By default as in the checkpoint, or else z in LAS and E57 files, cloud
            directories and files of longitude and latitude, and y in others.
        features: The names of file columns to keep as further channels, such as "intensity" or
            "colour".
        columns: The names of all columns, in order, for files that name none.
        remove_outliers: Whether to remove a few isolated points from each point file. By default as
            in the checkpoint, or else true.
        noise_classes: The LAS classification codes whose points are excluded. By default as in the
            checkpoint, or else 7 and 18.
        standardise: Whether statistics of the training split scale the features, and the
            coordinates if `normalise` is false. Otherwise they keep the files' values.
        input_scale: Factors that convert the files' units, by feature name or "xyz", such as
            `{"xyz": 0.001}`.
        allow_out_of_range: Whether test data far outside the training range gives a warning instead
            of an error.
        num_folds: The number of folds for cross-validation. One fold is the test split or, if the
            data has its own test split, the validation split.
        fold_index: The index of the fold that is held out, from 0.
        shots_per_class: The number of training shapes to use of each class. Validation and test are
            not reduced.
        labelled: Whether batches have labels. False, for pretraining, makes them `[B, 0]`. The
            weights may later be scored on these shapes, with a warning that counts them.

    Examples:
        >>> import numpy as np
        >>> import lightning_pcaug as pcaug
        >>> class MyData(pcaug.PointCloudDataModule):
        ...     class_names = ["cat", "dog"]
        ...
        ...     def load_shapes(self):
        ...         points = np.random.default_rng(0).random((40, 64, 3), np.float32)
        ...         rows = np.arange(40)
        ...         return pcaug.Shapes(points, labels=rows % 2, is_test=rows >= 30)
        >>> points, labels = next(iter(MyData(batch_size=8, num_points=64).train_dataloader()))
        >>> points.shape, labels.shape
        (torch.Size([8, 64, 3]), torch.Size([8]))
    """

    # Where files store their part labels, for data that is read from a user's files.
    part_labels: str | None = None
    # Whether the data set defines its own axes and columns, and its clouds are never filtered.
    has_fixed_format = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        quote_unresolved_annotations(cls)
        reject_removed_names(cls, _REMOVED_NAMES)

    def __init__(
        self,
        batch_size: int = 32,
        num_points: int | None = None,
        val_fraction: float = 0.1,
        num_workers: int = 0,
        seed: int = 0,
        normals: bool = False,
        *,
        normalise: bool = True,
        sampling: Sampling | None = None,
        pool_points: int | None = None,
        train_fraction: float = 1.0,
        classes: list[str] | None = None,
        balance: Balance | None = None,
        split_by: SplitBy | None = None,
        up: Up | None = None,
        features: list[str] | None = None,
        columns: list[str] | None = None,
        remove_outliers: bool | None = None,
        noise_classes: list[int] | None = None,
        standardise: bool = True,
        input_scale: dict[str, float] | None = None,
        allow_out_of_range: bool = False,
        num_folds: int | None = None,
        fold_index: int = 0,
        shots_per_class: int | None = None,
        labelled: bool = True,
    ) -> None:
        check_count(batch_size, "batch_size")
        check_range(num_workers, "num_workers", 0)
        if classes is not None:
            self._check_classes_argument(classes)
        if balance is not None:
            check_choice(balance, "balance", get_args(Balance))
        preprocessing_arguments = {
            "num_points": num_points,
            "normals": normals,
            "seed": seed,
            "up": up,
            "sampling": sampling,
            "features": features,
            "normalise": normalise,
            "columns": columns,
            "pool_points": pool_points,
            "remove_outliers": remove_outliers,
            "noise_classes": noise_classes,
            "standardise": standardise,
            "input_scale": input_scale,
            "allow_out_of_range": allow_out_of_range,
        }
        state = PreprocessingState(preprocessing_arguments, self.has_fixed_format)
        super().__init__(
            state, val_fraction, train_fraction, split_by, num_folds, fold_index, shots_per_class
        )
        self.save_hyperparameters(logger=False)
        for name, value in self.hparams.items():
            if isinstance(value, os.PathLike):  # A Path does not load under weights_only.
                self.hparams[name] = os.fspath(value)
        if isinstance(root := self.hparams.get("root"), str) and os.path.exists(root):
            self.hparams["root"] = os.path.abspath(root)  # Checkpoints are opened from anywhere.
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.labelled = labelled
        self._classes = classes
        self._balance = balance
        self._training_passes = PassCounter()

    @property
    def num_points(self) -> int:
        """N, the number of points in each cloud of a batch."""
        return int(vars(self).get("num_points") or self.settings.num_points)

    @num_points.setter
    def num_points(self, value: int) -> None:
        vars(self)["num_points"] = value  # A subclass may store its own argument under this name.

    @property
    def all_class_names(self) -> list[str] | None:
        """The name of each label in `load_shapes`, known without reading any shape."""
        return None

    @property
    def class_names(self) -> list[str] | None:
        """The name of each label in a batch; None for data without classes."""
        if not self.labelled:
            return None
        names = self.all_class_names
        if self._classes is None:
            return None if names is None else list(names)
        if unknown := [name for name in self._classes if name not in (names or ())]:
            known = format_names(names or ["no all_class_names"], 50)
            raise ValueError(f"classes names {format_names(unknown)}; the data has {known}")
        return list(self._classes)

    @property
    def num_classes(self) -> int | None:
        """The number of classes; None for data without classes."""
        return None if self.class_names is None else len(self.class_names)

    @property
    def part_names(self) -> list[str] | None:
        """The name of each part label; None for data that has none."""
        return None

    @property
    def category_parts(self) -> list[list[int]]:
        """The part indices that occur in the shapes of each class."""
        shapes = self._get_partition().shapes
        if shapes.parts is None:
            raise ValueError(f"{type(self).__name__}.load_shapes gives no parts")
        return find_category_parts(shapes, self.class_names, self.part_names)

    @property
    def num_parts(self) -> int:
        """The number of part labels; 0 for data without parts."""
        return len(self.part_names or ())

    @property
    def num_categories(self) -> int:
        """The number of classes that a segmenter is conditioned on; 0 if there is only one."""
        class_count = self.num_classes or 0
        return class_count if class_count > 1 else 0

    @property
    def part_layout(self) -> PartLayout | None:
        """The parts' names and categories, as plain data for checkpoints; None without parts."""
        if not self.labelled or (part_names := self.part_names) is None:
            return None
        return PartLayout(
            part_names=part_names, category_parts=self.category_parts, part_labels=self.part_labels
        )

    @property
    def channels(self) -> tuple[str, ...]:
        """The name of each channel: x, y, z, then nx, ny, nz with normals, then the features."""
        return self.settings.channels

    @property
    def num_channels(self) -> int:
        """C, the number of channels."""
        return len(self.channels)

    @property
    def class_weights(self) -> list[float] | None:
        """With `balance="loss"`, weights that give each class an equal fraction of the loss."""
        if self._balance != "loss":
            return None
        partition = self._get_partition()
        class_count = self.num_classes if partition.shapes.parts is None else self.num_parts
        return compute_class_weights(partition.shapes, partition.rows["training"], class_count or 0)

    @property
    def target_statistics(self) -> TargetStatistics | None:
        """For `[S, K]` labels, the mean and standard deviation of each in the training split.

        It is None until a trainer is attached or the shapes are loaded.
        """
        if not self._has_shapes or (self.trainer is None and self._loaded_partition is None):
            return None
        partition = self._get_partition()
        targets = partition.shapes.labels[partition.rows["training"]].astype(np.float64)
        if partition.shapes.has_classes or targets.size == 0:
            return None
        return TargetStatistics(mean=targets.mean(0).tolist(), std=targets.std(0).tolist())

    def compute_split_digests(self) -> dict[str, str]:
        """Return a digest of the shapes, class names and per-point labels of each split."""
        if not self._has_shapes:
            return {}
        return self._get_partition().compute_digests(
            self.class_names,
            self.part_names,
            include_points=UNLIKE_FILES in self.preprocessing,
            include_parts=self._has_custom_shapes,
        )

    def read_labelled_shapes(self, rows: Sequence[int]) -> Iterator[LabelledShape | None] | None:
        """Return an iterator over all points and part labels of some shapes' files, or None.

        Args:
            rows: The indices of the shapes.
        """
        return None

    def train_dataloader(self) -> DataLoader[Batch]:
        """Return a loader of full batches, shuffled by the run's seed and the epoch.

        A split smaller than `batch_size` is one batch.
        """
        return self._build_loader("training")

    def val_dataloader(self) -> DataLoader[Batch] | list[DataLoader[Batch]]:
        """Return a loader of the validation shapes, or an empty list if `val_fraction` is 0."""
        if self.val_fraction > 0:
            return self._build_loader("validation")
        if self.trainer is not None and self.trainer.state.fn == "validate":
            raise ValueError("there is nothing to validate on: val_fraction is 0")
        return []

    def test_dataloader(self) -> DataLoader[Batch]:
        """Return a loader that yields each test shape once."""
        return self._build_loader("test")

    def predict_dataloader(self) -> DataLoader[Batch]:
        """Return a loader of the test shapes, for `trainer.predict`."""
        return self.test_dataloader()

    @property
    def _has_custom_shapes(self) -> bool:
        """Whether a user's `load_shapes` provides the shapes."""
        return True

    def _check_classes_argument(self, classes: list[str]) -> None:
        if len(set(parse_names("classes", classes))) != len(classes) or not classes:
            raise ValueError(f"classes must name one or more classes, each once, got {classes}")
        if type(self).class_names is not PointCloudDataModule.class_names:
            raise ValueError(
                f"classes needs {type(self).__name__} to define all_class_names, not class_names"
            )

    def _load_selected_shapes(self) -> Shapes:
        method_name = f"{type(self).__name__}.load_shapes"
        shapes, class_names = self.load_shapes(), self.class_names
        all_names = class_names if self._classes is None else self.all_class_names
        shapes = validate_shapes(shapes, all_names, method_name)
        if not self.labelled:
            no_labels = np.empty((len(shapes.labels), 0), np.float32)
            shapes = shapes._replace(labels=no_labels, parts=None, file_labels=None)
        if not shapes.has_classes and (self._classes or self._balance or self.shots_per_class):
            raise ValueError(
                "shots_per_class, classes and balance need [S] class indices, but "
                f"{method_name} returns {list(shapes.labels.shape)} labels"
            )
        if self._classes is None or all_names is None:
            return shapes
        new_labels = {name: label for label, name in enumerate(self._classes)}
        labels = np.array([new_labels.get(name, -1) for name in all_names])[shapes.labels]
        return shapes._replace(labels=labels).take(np.flatnonzero(labels >= 0))

    def _build_loader(self, name: str) -> DataLoader[Batch]:
        self.setup()
        partition, settings, trainer = self._get_partition(), self.settings, self.trainer
        rows, is_training = partition.rows[name], name == "training"
        dataset = SplitDataset(partition.shapes, rows, settings, is_training)
        dataset.preprocessing = self.preprocessing
        sampler: TrainingSampler | EvaluationSampler
        if is_training:
            balanced, passes = self._balance == "sampling", self._training_passes
            sampler = TrainingSampler(dataset, trainer, settings.seed, balanced, passes)
        else:
            sampler = EvaluationSampler(dataset, name, trainer)
            check_split_range(settings, partition.shapes, rows, name)
        device = torch.device("cpu") if trainer is None else trainer.strategy.root_device
        storage_device = select_storage_device(dataset, device, self.num_workers)
        return BatchLoader(
            dataset,
            storage_device,
            datamodule=self,
            check_split=None if is_training else partial(self._check_partition, partition, name),
            batch_size=min(self.batch_size, len(sampler)) if is_training else self.batch_size,
            sampler=sampler,
            drop_last=is_training,
            num_workers=self.num_workers,
            persistent_workers=self.num_workers > 0,  # Otherwise Lightning recommends it.
            pin_memory=device.type == "cuda" and storage_device != device,
        )
