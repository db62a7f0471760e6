"""Binds a module to its data's metadata, and rejects data that conflicts with its training."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader

from lightning_pcaug.callbacks.required import RequiredCallback
from lightning_pcaug.data import contract
from lightning_pcaug.data.metadata import DataMetadata, get_metadata
from lightning_pcaug.tasks import Regression, Segmentation


class DataValidation(RequiredCallback):
    """Records the classes, channels, preprocessing and split of a fit, and checks later data."""

    _bound_metadata = DataMetadata()

    # Lightning requests the loaders of a test after these two hooks, and before `on_test_start`.
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        # A new fit computes its own statistics; a resumed one restores them with the checkpoint.
        preprocessing = None if stage == "fit" else self.module.preprocessing
        datamodule = _get_datamodule(trainer)
        contract.restore_training_state(datamodule, preprocessing, self.module.split_record)

    def on_load_checkpoint(self, trainer: Trainer, *_: Any) -> None:
        module, datamodule = self.module, _get_datamodule(trainer)
        contract.restore_training_state(datamodule, module.preprocessing, module.split_record)

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        module, datamodule = self.module, _get_datamodule(trainer)
        metadata = get_metadata(datamodule)
        if trainer.ckpt_path is None:
            self._reset_training_metadata(metadata, has_datamodule=datamodule is not None)
        self._bind_metadata(metadata)
        if trainer.ckpt_path is not None:
            contract.check_preprocessing(metadata.preprocessing, module.preprocessing)
        elif isinstance(module.task, Regression):
            module.task.check_statistics()
        if trainer.limit_val_batches:
            contract.check_leakage(datamodule, module.split_record, ["validation"])
        module.split_record = contract.record_split(datamodule, module.split_record)
        if metadata.preprocessing is not None:
            module.preprocessing = dict(metadata.preprocessing)
        if metadata.class_names is not None:
            module.class_names = list(metadata.class_names)

    def on_validation_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.state.fn != "fit":
            self._check_evaluation_data(trainer, trainer.val_dataloaders)
        self._check_leakage(trainer.val_dataloaders)

    def on_test_start(self, trainer: Trainer, *_: Any) -> None:
        self._check_evaluation_data(trainer, trainer.test_dataloaders)
        self._check_leakage(trainer.test_dataloaders)

    def on_predict_start(self, trainer: Trainer, *_: Any) -> None:
        self._check_loader_preprocessing(trainer.predict_dataloaders)

    def _reset_training_metadata(self, metadata: DataMetadata, has_datamodule: bool) -> None:
        """Discard what an earlier fit recorded, since a new fit may have other data."""
        module = self.module
        module.class_names = None
        if metadata.channels is not None:
            module.data_channels = None
        if has_datamodule:
            module.task.label_metadata = {}
            if module.split_record:  # The preprocessing came from an earlier datamodule.
                module.preprocessing = None

    def _bind_metadata(self, metadata: DataMetadata) -> None:
        self.module.bind_data(metadata)
        self._bound_metadata = metadata

    def _check_evaluation_data(self, trainer: Trainer, loaders: Any) -> None:
        metadata = get_metadata(_get_datamodule(trainer))
        self._bind_metadata(metadata)
        if metadata.preprocessing is None:
            self._check_loader_preprocessing(loaders)
        else:
            contract.check_preprocessing(metadata.preprocessing, self.module.preprocessing)

    def _check_loader_preprocessing(self, loaders: Any) -> None:
        for loader in _flatten_loaders(loaders):
            preprocessing = contract.get_loader_metadata(loader).preprocessing
            contract.check_preprocessing(preprocessing, self.module.preprocessing)

    def _check_leakage(self, loaders: Any) -> None:
        for loader in _flatten_loaders(loaders):
            contract.check_loader_leakage(loader, self.module.split_record)


class SegmentationDataValidation(DataValidation):
    """Also binds a `Segmentation` task to each loader, and has a test score whole files.

    Part indices are relative to a datamodule, and its loader may be passed without it.
    """

    @property
    def _task(self) -> Segmentation:
        assert isinstance(self.module.task, Segmentation)
        return self.module.task

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        self._bind_loader(trainer.train_dataloader)
        self._task.store_category_parts()

    def on_validation_batch_start(
        self, trainer: Trainer, _module: Any, _batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == 0:
            self._bind_loader(_flatten_loaders(trainer.val_dataloaders)[dataloader_idx])

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        self._bind_loader(trainer.train_dataloader)  # Validation may interrupt a training epoch.

    def on_test_batch_start(
        self, trainer: Trainer, _module: Any, _batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == 0:
            loader = _flatten_loaders(trainer.test_dataloaders)[dataloader_idx]
            self._bind_loader(loader)
            self._task.set_test_shapes(contract.iterate_labelled_shapes(loader))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        self._task.set_test_shapes(None)

    def _bind_loader(self, loader: Any) -> None:
        metadata, bound = contract.get_loader_metadata(loader), self._bound_metadata
        # Binding replaces the task's tensors, after which a CUDA graph must be recorded again.
        is_bound = (
            metadata.part_layout == bound.part_layout
            and metadata.class_weights == bound.class_weights
        )
        if metadata.part_layout and not is_bound:
            self._task.bind(metadata)
            self._task.to(self.module.device)
            self._bound_metadata = metadata


def _get_datamodule(trainer: Trainer) -> object:
    return trainer.datamodule  # type: ignore[attr-defined]


def _flatten_loaders(loaders: Any) -> list[Any]:
    return (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened
