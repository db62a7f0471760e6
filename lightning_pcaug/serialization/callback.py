"""Checkpoint metadata for a LightningModule that is not one of this package's."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_pcaug.data.contract import check_leakage, record_split, restore_training_state
from lightning_pcaug.data.metadata import get_metadata
from lightning_pcaug.serialization.fine_tuning import freeze_layers
from lightning_pcaug.serialization.metadata import (
    DATA_ARGUMENTS_KEY,
    DATA_ATTRIBUTES,
    METADATA_KEY,
    create_metadata,
    read_metadata,
    restore_networks,
)
from lightning_pcaug.serialization.specification import Serializable, summarize


class CheckpointMetadataWriter(Callback):
    """Makes the checkpoints of any LightningModule loadable by `load_module` and the commands.

    It does nothing for this package's modules, which write their own metadata.

    Args:
        config: The run's configuration as plain data, with the specification `config["model"]`.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config
        self._data_entries: dict[str, Any] = dict.fromkeys(DATA_ATTRIBUTES)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":  # `init_from` sets this
            self._data_entries["split_record"] = getattr(pl_module, "split_record", None)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, Serializable):
            return
        datamodule = trainer.datamodule  # type: ignore[attr-defined]
        earlier_record = self._data_entries["split_record"]
        if trainer.limit_val_batches:
            check_leakage(datamodule, earlier_record, ["validation"])
        data = get_metadata(datamodule)
        self._data_entries = {
            "class_names": summarize(data.class_names),
            "data_channels": summarize(data.channels),
            "preprocessing": data.preprocessing and dict(data.preprocessing),
            "split_record": record_split(datamodule, earlier_record),
        }

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if isinstance(pl_module, Serializable):
            return
        metadata = create_metadata(pl_module, trainer.datamodule)  # type: ignore[attr-defined]
        checkpoint[METADATA_KEY] = metadata | self._data_entries | {"run_config": self.config}
        model = self.config["model"]
        # As a LightningCLI stores them, so that Lightning's `load_from_checkpoint` works too.
        checkpoint["hyper_parameters"] = {
            **model.get("init_args", {}),
            **model.get("dict_kwargs", {}),
            "_class_path": metadata["module_class"],
            "_instantiator": "lightning.pytorch.cli.instantiate_module",
        }
        checkpoint[DATA_ARGUMENTS_KEY] = summarize(checkpoint.get(DATA_ARGUMENTS_KEY, {}))

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if isinstance(pl_module, Serializable) or METADATA_KEY not in checkpoint:
            return
        metadata = read_metadata(checkpoint)
        self._data_entries["split_record"] = metadata["split_record"]
        datamodule = trainer.datamodule  # type: ignore[attr-defined]
        restore_training_state(datamodule, metadata["preprocessing"], metadata["split_record"])
        restore_networks(pl_module, metadata)
        freeze_layers(pl_module, metadata["frozen_layers"])
