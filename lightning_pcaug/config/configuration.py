"""The one way for a command to get its settings, module, datamodule and trainer arguments."""

import copy
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer, seed_everything

from lightning_pcaug.config import loading
from lightning_pcaug.config.checkpoint_settings import (
    check_unchanged_on_resuming,
    get_lightning_settings,
    get_saved_settings,
)
from lightning_pcaug.config.classes import get_flag_parameters
from lightning_pcaug.config.command_line import CommandLine, import_module
from lightning_pcaug.config.fine_tuning import Inheritance
from lightning_pcaug.config.links import LINKED_ARGUMENTS, get_linked_arguments
from lightning_pcaug.config.names import Config
from lightning_pcaug.config.options import TRAINING_OPTIONS, is_mixed_precision
from lightning_pcaug.config.process import suppress_lightning_advice
from lightning_pcaug.config.resolution import resolve_settings
from lightning_pcaug.data.contract import check_leakage, restore_training_state
from lightning_pcaug.data.metadata import get_metadata
from lightning_pcaug.internals import use_hyperparameters
from lightning_pcaug.modules import ClassificationModule
from lightning_pcaug.modules.base import SerializableModule
from lightning_pcaug.modules.validation import check_trained_names
from lightning_pcaug.serialization.fine_tuning import init_from
from lightning_pcaug.serialization.instantiation import instantiate
from lightning_pcaug.serialization.io import read_checkpoint
from lightning_pcaug.serialization.loading import apply_overrides, restore_data_attributes
from lightning_pcaug.serialization.metadata import METADATA_KEY, CheckpointMetadata, read_metadata
from lightning_pcaug.serialization.migrations import get_legacy_data_arguments
from lightning_pcaug.serialization.paths import is_within

# The settings that a run's checkpoints store.
RUN_SETTINGS = ("model", "data", "trainer", "seed_everything", "name", "wandb", *TRAINING_OPTIONS)


class Configuration:
    """The settings of one command, and the objects that they specify.

    Attributes:
        settings: The resolved layers, which give each setting's origin.
        config: All settings as plain data, as `config.yaml` holds them.
        run_config: The settings that the run's checkpoints store, with the linked arguments.
        explicit_settings: The names of the settings that presets, files and flags give.
        checkpoint: The content of `ckpt_path`, which is resumed or scored.
        pretrained_checkpoint: The content of `init_from`.
        saved_config: The `run_config` that `checkpoint` stores.
        trainer_arguments: The keyword arguments of `Trainer`, with callbacks and loggers built.
    """

    module: LightningModule
    datamodule: LightningDataModule

    def __init__(self, command: str, command_line: CommandLine, build: bool = True) -> None:
        """Resolve the settings and, if `build`, construct the objects."""
        self.command, self.command_line, self.trust = command, command_line, command_line.trust
        suppress_lightning_advice()
        for name in command_line.imports:
            import_module(name)
        self.checkpoint: Config | None = None
        self.pretrained_checkpoint: Config | None = None
        self.saved_config: Config | None = None
        self._metadata: CheckpointMetadata | None = None
        self._inheritance: Inheritance | None = None
        saved = self._read_saved_settings()

        layers = loading.list_layers(command_line, saved, self._get_legacy_data_arguments())
        self.settings = resolve_settings(layers)
        names = [name for layer in layers if layer.is_explicit for name in layer.values]
        self.explicit_settings = list(dict.fromkeys(names))
        deferred = [f"model.classifier.{name}" for name in LINKED_ARGUMENTS]
        self.config = loading.convert_settings(self.settings, command, self.trust, deferred)
        if self.config["freeze_encoder"] and not self.config["init_from"]:
            raise ValueError("--freeze_encoder needs trained weights to freeze: pass --init_from")
        if self.checkpoint and command == "fit":
            check_unchanged_on_resuming(saved, self.config)
        loading.report_overridden_presets(layers)
        if build:
            self._build_objects()

    def use_checkpoint(self, path: Path) -> None:
        """Use a checkpoint that this command line wrote, without taking any settings from it."""
        self.checkpoint = self._read_checkpoint(path)
        self.config["ckpt_path"] = str(path)
        if self.command != "fit" and is_mixed_precision(self.config["trainer"]["precision"]):
            self.config["trainer"]["precision"] = self.trainer_arguments["precision"] = None

    def load_weights(self) -> None:
        """Load the checkpoint into `module`, after checking that the data suits it."""
        if self.checkpoint is None:
            raise ValueError("--ckpt_path is needed, such as runs/<run>/checkpoints/best.ckpt")
        advice = " To fine-tune, pass --init_from in place of --ckpt_path."
        advice = advice if self.command == "fit" else ""
        if metadata := self._metadata:
            apply_overrides(self.module, metadata, self._list_explicit_arguments(), self.trust)
            if not isinstance(self.module, SerializableModule):
                restore_data_attributes(self.module, metadata)
        self.module.on_load_checkpoint(self.checkpoint)
        if metadata:
            restore_training_state(
                self.datamodule, metadata["preprocessing"], metadata["split_record"]
            )
            data = get_metadata(self.datamodule)
            try:
                check_trained_names("classes", metadata["class_names"], data.class_names)
                if isinstance(self.module, ClassificationModule):
                    self.module.bind_data(data)
            except ValueError as error:
                raise ValueError(f"{error}{advice}") from error
            check_leakage(self.datamodule, metadata["split_record"], self._list_scored_splits())
        try:
            self.module.load_state_dict(self.checkpoint["state_dict"])
        except RuntimeError as error:
            raise ValueError(
                f"the model settings given do not fit the checkpoint: {error}{advice}"
            ) from error

    def prepare_training(self) -> str | None:
        """Raise if `fit` cannot start. Load any weights, and return a report on `init_from`."""
        for name, default in ("gradient_clip_val", None), ("accumulate_grad_batches", 1):
            if not self.module.automatic_optimization and self.config["trainer"][name] != default:
                raise ValueError(f"this module optimizes manually: pass --model.{name} instead")
        if self.checkpoint:
            self.load_weights()  # for its errors; the trainer restores the other state
        elif self.pretrained_checkpoint:
            return self._load_pretrained_weights(self.pretrained_checkpoint)
        return None

    def _load_pretrained_weights(self, checkpoint: Config) -> str:
        module, datamodule, notes = self.module, self.datamodule, []
        if (metadata := self._metadata) and self._inheritance:
            skipped = self._inheritance.list_skipped_overrides(datamodule)
            skipped += self._list_explicit_arguments()
            apply_overrides(module, metadata | {"frozen_parameters": []}, skipped, self.trust)
            notes = self._inheritance.format_notes()
        report = init_from(module, checkpoint, datamodule, self.config["freeze_encoder"])
        if metadata:
            restore_training_state(datamodule, None, metadata["split_record"])
            check_leakage(datamodule, metadata["split_record"], self._list_scored_splits())
        return "\n".join([f"{self.config['init_from']}: {report}", *notes])

    def _read_checkpoint(self, path: str | Path) -> Config:
        checkpoint = read_checkpoint(path)
        self._metadata = read_metadata(checkpoint) if METADATA_KEY in checkpoint else None
        return checkpoint

    def _read_saved_settings(self) -> Config:
        line = self.command_line
        if path := line.values.get("ckpt_path"):
            self.checkpoint = self._read_checkpoint(path)
            if self._metadata:
                self.saved_config = self._metadata["run_config"]
                return get_saved_settings(self._metadata, line, self.command == "fit")
            return get_lightning_settings(self.checkpoint, line)
        if path := line.values.get("init_from"):
            self.pretrained_checkpoint = self._read_checkpoint(path)
            if self._metadata:
                self._inheritance = Inheritance(self._metadata, line)
                return self._inheritance.settings
        return {}

    def _get_legacy_data_arguments(self) -> Config:
        """Return the data arguments that keep the meaning of an earlier format's settings."""
        if self.checkpoint and self._metadata:
            return get_legacy_data_arguments(self._metadata["format_version"])
        arguments = get_legacy_data_arguments(self.command_line.format_version)
        if self._metadata and self._metadata["format_version"] < 3:
            preprocessing = self._metadata["preprocessing"] or {}
            # These pretrained weights expect the raw features or coordinates.
            if preprocessing.get("features") or preprocessing.get("normalise") is False:
                arguments["standardise"] = False
        return arguments

    def _build_objects(self) -> None:
        config = self.config
        presets = [name for name in self.command_line.presets if name != "wandb"]
        config["name"] = config["name"] or "+".join(presets) or "run"
        if (seed := config["seed_everything"]) is not False:
            config["seed_everything"] = seed_everything(
                None if seed is True else seed, workers=True
            )
        self.datamodule = instantiate(config["data"], LightningDataModule, "data", trust=True)
        classifier = config["model"]["init_args"].get("classifier")
        linked = get_linked_arguments(
            classifier, self.datamodule, self.command_line.values, is_restored=bool(self.checkpoint)
        )
        self.run_config = copy.deepcopy({name: config[name] for name in RUN_SETTINGS})
        if linked:
            self.run_config["model"]["init_args"]["classifier"]["init_args"] |= linked
        model = self.run_config["model"]
        with use_hyperparameters(model["init_args"] | model.get("dict_kwargs", {})):
            self.module = instantiate(model, LightningModule, "model", trust=True)
        self.trainer_arguments: dict[str, Any] = {
            name: instantiate(value, get_flag_parameters(Trainer)[name].type, name, trust=True)
            for name, value in config["trainer"].items()
        }
        # A checkpoint needs the linked values, but config.yaml must follow any data.
        for name in linked:
            classifier["init_args"].pop(name, None)
        self._reset_saved_defaults()
        if isinstance(self.module, SerializableModule):
            self.module.set_run_config(self.run_config)

    def _reset_saved_defaults(self) -> None:
        """Reset a model argument to None if the saved `run_config` had None and no layer gives it.

        A checkpoint specifies the component that the module created in place of that None.
        """
        saved = (self._metadata and self._metadata["run_config"]) or {"model": {}}
        for name, value in saved["model"].get("init_args", {}).items():
            is_explicit = any(is_within(n, f"model.{name}") for n in self.explicit_settings)
            for config in self.config, self.run_config:
                if value is None and not is_explicit and name in config["model"]["init_args"]:
                    config["model"]["init_args"][name] = None

    def _list_explicit_arguments(self) -> list[str]:
        return [n.removeprefix("model.") for n in self.explicit_settings if n.startswith("model.")]

    def _list_scored_splits(self) -> list[str]:
        if self.command in ("test", "robustness"):
            return [self.config.get("split", "test")]
        is_validated = (
            self.command != "preview" and self.config["trainer"]["limit_val_batches"] != 0
        )
        return ["validation"] if is_validated else []
