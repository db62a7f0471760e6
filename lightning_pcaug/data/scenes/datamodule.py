"""`SceneDataModule`: crops of labelled scans of any size."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

from lightning.pytorch import LightningDataModule
from torch import nn

from lightning_pcaug.data.arguments import check_fraction
from lightning_pcaug.data.labels import LabelSource, parse_ignored_labels
from lightning_pcaug.data.labels.mapping import keep_named_noise_classes, parse_part_names
from lightning_pcaug.data.metadata import DataMetadata, PartLayout
from lightning_pcaug.data.preprocessing.statistics import Statistics
from lightning_pcaug.data.readers import LAS_NOISE_CLASSES
from lightning_pcaug.data.readers.las import LAS_SUFFIXES
from lightning_pcaug.data.scenes import listing, splitting
from lightning_pcaug.data.scenes.cache import load_scans
from lightning_pcaug.data.scenes.dataset import SceneDataset, check_noise_classes, encode_scans
from lightning_pcaug.data.scenes.evaluation_crops import EvaluationCrops
from lightning_pcaug.data.scenes.settings import (
    DEFAULT_GRID_SIZE,
    ScenePreprocessing,
    is_scene_preprocessing,
)
from lightning_pcaug.data.scenes.training_crops import TrainingCrops, mix_and_crop
from lightning_pcaug.data.splitting.rules import SplitRecord
from lightning_pcaug.ops.checks import check_choice, check_count, check_range
from lightning_pcaug.serialization.instantiation import instantiate
from lightning_pcaug.serialization.specification import summarize
from lightning_pcaug.structures.clouds import Axis, Clouds

_LAS_FEATURES = ("return_number", "number_of_returns", "intensity")


class SceneDataModule(LightningDataModule):
    """A datamodule for semantic segmentation of large labelled scans, such as LiDAR surveys.

    Each scan is subsampled on a grid once, into a memory-mapped cache. Batches consist of crops:
    the `num_points` points horizontally nearest to a centre, in metres, centred, with y up. A batch
    is `(points, parts)`, with `[B, N, C]` points and `[B, N]` class indices. The channels are xyz,
    the features, and two heights above the ground.

    Args:
        root: A directory of scans, in which any `train`, `val` and `test` subdirectories are the
            splits; or the SemanticKITTI directory that holds `sequences`.
        label_column: The name of the column of labels, by default `classification`; or a pattern
            for a label file beside each scan, such as `*.labels`.
        features: The names of columns to keep as channels. By default, the return numbers and
            intensity of LAS files. Each intensity is replaced by its rank within the scan.
        grid_size: The edge length of the grid's cells, in metres. One point of each cell is kept.
        num_points: The number of points in a crop.
        ignore_label: The label, or labels, of points that the loss and the metrics exclude.
        part_names: A dict from label to class name. Labels with the same name form one class.
        batch_size: The number of training crops in a batch, per process.
        steps_per_epoch: The number of training batches in an epoch, per process.
        mixer: `Mix3D`, `PolarMix`, `LaserMix` or a `Compose` of them, applied on the device before
            the final crop. It receives two per-point fields: `segment`, the label, and `is_rare`,
            which is 1 for classes with under a hundredth of the training points.
        balance_power: From 0 to 1. A class with the fraction `f` of the points has the weight
            `f ** -balance_power`, in the loss and in drawing a crop's centre. 0 treats all points
            alike.
        val_files: Patterns, such as `north_*`, for the files that are the validation split.
        test_files: Patterns for the files that are the test split.
        val_fraction: The fraction of the training data that is held out for validation, if no files
            are assigned to it. 0 disables validation.
        split_by: How that fraction is chosen: "area" holds out one side of each scan, and "file"
            the last sequences of files. By default "file" for LiDAR sweeps, whose points surround
            their origin, and otherwise "area".
        up: The axis that points up in the files.
        columns: The names of all columns, in order, for files that name none.
        noise_classes: The LAS classification codes whose points are excluded. By default 7 and 18,
            unless `part_names` names them. It must be passed if the labels also have code 8 or 19.
        input_scale: Factors that convert the files' units, by feature name or "xyz".
        allow_out_of_range: Whether a scan far outside the training range gives a warning instead of
            an error.
        num_workers: The number of threads that prepare training batches in advance.
    """

    num_categories = 0

    def __init__(
        self,
        root: str | Path,
        label_column: str | None = None,
        features: list[str] | None = None,
        grid_size: float = DEFAULT_GRID_SIZE,
        num_points: int = 4096,
        ignore_label: int | float | str | list[int | float | str] | None = None,
        *,
        part_names: list[str] | dict[int | str, str] | None = None,
        batch_size: int = 4,
        steps_per_epoch: int = 100,
        mixer: nn.Module | None = None,
        balance_power: float = 0.25,
        val_files: str | list[str] | None = None,
        test_files: str | list[str] | None = None,
        val_fraction: float = 0.1,
        split_by: splitting.SceneSplitBy | None = None,
        up: Axis = "z",
        columns: list[str] | None = None,
        noise_classes: list[int] | None = None,
        input_scale: dict[str, float] | None = None,
        allow_out_of_range: bool = False,
        num_workers: int = 0,
    ) -> None:
        super().__init__()
        check_count(batch_size, "batch_size")
        check_count(steps_per_epoch, "steps_per_epoch")
        check_range(balance_power, "balance_power", 0, 1)
        check_range(num_workers, "num_workers", 0)
        check_fraction("val_fraction", val_fraction)
        if split_by is not None:
            check_choice(split_by, "split_by", get_args(splitting.SceneSplitBy))
        self.root = Path(root).expanduser().resolve()
        self.save_hyperparameters(logger=False, ignore="mixer")
        # Checkpoints hold plain data, and are opened from any directory.
        self.hparams.update(summarize({**self.hparams, "mixer": mixer}))
        if "root" in self.hparams:
            self.hparams["root"] = str(self.root)
        self.mixer = instantiate(mixer, nn.Module, "mixer") if isinstance(mixer, dict) else mixer
        self.batch_size, self.steps_per_epoch = batch_size, steps_per_epoch
        self.balance_power, self.num_workers = balance_power, num_workers
        self.val_fraction, self.split_by = val_fraction, split_by

        defaults = listing.get_layout_defaults(self.root)
        self._labels = LabelSource(label_column or defaults.label_column)
        self._part_names = parse_part_names(part_names or defaults.part_names)
        self._ignored = parse_ignored_labels(
            defaults.ignore_label if ignore_label is None else ignore_label
        )
        splits = listing.list_scan_files(self.root, self._labels)
        for name, patterns in ("test", test_files), ("validation", val_files):
            if patterns:
                splits = listing.assign_matching_files(self.root, splits, name, patterns)
        self._file_splits = splits
        if features is None:
            is_las = all(file.suffix.lower() in LAS_SUFFIXES for file in splits)
            features = list(_LAS_FEATURES if is_las else defaults.features)
        self._has_default_noise_classes = noise_classes is None
        if noise_classes is None:
            noise_classes = keep_named_noise_classes(
                LAS_NOISE_CLASSES, self._labels.source, self._part_names or {}, self._ignored
            )
        self._settings = ScenePreprocessing(
            num_points,
            up=up,
            features=features,
            columns=columns or defaults.columns,
            noise_classes=noise_classes,
            input_scale=input_scale,
            allow_out_of_range=allow_out_of_range,
            grid_size=grid_size,
        )
        self._trained_statistics: Statistics | None = None

    @property
    def settings(self) -> ScenePreprocessing:
        """The preprocessing settings, with the statistics of the training split or module."""
        statistics = self._trained_statistics or self._dataset.statistics
        return replace(self._settings, statistics=statistics)

    @property
    def num_channels(self) -> int:
        """C, the number of channels."""
        return len(self._settings.channels)

    @property
    def num_parts(self) -> int:
        """The number of classes."""
        return len(self._dataset.mapping.names)

    @property
    def data_metadata(self) -> DataMetadata:
        """The channels, classes, class weights and preprocessing."""
        mapping, settings = self._dataset.mapping, self.settings
        layout = PartLayout(
            part_names=mapping.names,
            category_parts=[self._dataset.file_parts],
            part_labels=self._labels.source,
            part_codes=mapping.codes,
            ignore_label=mapping.ignored,
        )
        return DataMetadata(
            channels=settings.channels,
            num_points=settings.num_points,
            class_weights=tuple(self._dataset.compute_part_weights(self.balance_power)),
            part_layout=layout,
            preprocessing=settings.as_dict(),
            up_axis="y",
        )

    def prepare_data(self) -> None:
        """Fill the cache."""
        _ = self._dataset

    def train_dataloader(self) -> TrainingCrops:
        """Return a loader of random crops. `on_after_batch_transfer` applies any `mixer`."""
        dataset = self._dataset
        return TrainingCrops(
            dataset.get_regions("training", self.settings),
            self.data_metadata,
            self.settings,
            dataset.compute_part_weights(self.balance_power),
            dataset.build_part_fields(),
            self.mixer,
            self.batch_size,
            self.steps_per_epoch,
            self.trainer.global_rank if self.trainer else 0,
            self.num_workers,
        )

    def val_dataloader(self) -> EvaluationCrops | list[EvaluationCrops]:
        """Return crops that cover each sampled point once; no loader if `val_fraction` is 0."""
        if self.val_fraction == 0 and not (self.trainer and self.trainer.state.fn == "validate"):
            return []
        return self._build_evaluation_loader("validation")

    def test_dataloader(self) -> EvaluationCrops:
        """Return crops of the test split, from which `Segmentation` scores all its points."""
        return self._build_evaluation_loader("test")

    def predict_dataloader(self) -> EvaluationCrops:
        """Return the crops of the test split, for `trainer.predict`."""
        return self.test_dataloader()

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Mix and crop a packed training batch, on its device."""
        if not isinstance(batch, Clouds):
            return batch
        module = self.trainer.lightning_module if self.trainer else None
        mixer = self.mixer if getattr(module, "augmenting", True) else None
        return mix_and_crop(batch, mixer, self.batch_size, self._settings.num_points)

    def restore_training_state(
        self, preprocessing: Mapping[str, Any] | None, split_record: SplitRecord | None
    ) -> None:
        """Scale the features with a trained module's statistics.

        Args:
            preprocessing: The module's `preprocessing`. None selects this data's own statistics.
            split_record: Unused, since the splits of scans are not drawn at random.
        """
        self._trained_statistics = None
        if preprocessing and is_scene_preprocessing(preprocessing):
            trained, own = ScenePreprocessing.from_dict(preprocessing), self._settings
            if (trained.grid_size, trained.features) != (own.grid_size, own.features):
                raise ValueError(
                    f"the model was trained with grid_size={trained.grid_size} and features="
                    f"{list(trained.features)}, but this data has {own.grid_size} and "
                    f"{list(own.features)}, so a score would be wrong"
                )
            self._trained_statistics = trained.statistics

    def split_record(self, earlier: SplitRecord | None = None) -> SplitRecord:
        """Return plain data that identifies the training regions, for checkpoints.

        Args:
            earlier: The record of the initial weights, whose training regions are included.
        """
        return splitting.build_record(self._dataset.splits["training"], earlier)

    def check_split(self, record: SplitRecord, names: Sequence[str]) -> None:
        """Raise `ValueError` if a split has points that a run was trained on.

        Args:
            record: That run's `split_record`.
            names: The splits to check: "validation", "test" or both.
        """
        for name in names:
            splitting.check_regions(name, self._dataset.splits[name], record)

    def compute_split_digests(self) -> dict[str, str]:
        """Return a digest of the points and labels of each split."""
        return splitting.compute_digests(self._dataset.splits, self._dataset.mapping)

    @cached_property
    def _dataset(self) -> SceneDataset:
        scans = load_scans(self.root, list(self._file_splits), self._settings, self._labels)
        if self._has_default_noise_classes:
            check_noise_classes(scans, self._settings.noise_classes, self._labels)
        mapping, regions = encode_scans(scans, self._part_names, self._ignored)
        splits = splitting.split_regions(
            regions, self._file_splits, self.split_by, self.val_fraction
        )
        return SceneDataset(splits, mapping, self._settings)

    def _build_evaluation_loader(self, name: str) -> EvaluationCrops:
        trainer, settings = self.trainer, self.settings
        shard = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        regions = self._dataset.get_regions(name, settings)
        return EvaluationCrops(name, regions, self.data_metadata, settings, self._labels, *shard)
