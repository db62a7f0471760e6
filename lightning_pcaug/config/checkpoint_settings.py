"""The settings that a checkpoint contributes. None of them decides where output goes."""

from typing import Any

from lightning_pcaug.config.command_line import CommandLine
from lightning_pcaug.config.names import (
    Config,
    flatten_config,
    get_class_name,
)
from lightning_pcaug.config.options import TRAINING_OPTIONS
from lightning_pcaug.config.presets import stack_presets
from lightning_pcaug.serialization.loading import format_missing_arguments
from lightning_pcaug.serialization.metadata import DATA_ARGUMENTS_KEY, CheckpointMetadata
from lightning_pcaug.serialization.paths import is_within

# The trainer settings that resuming restores: not its loggers, plugins, profiler or directory.
TRAINER_SETTINGS = (
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "max_time", "overfit_batches"),
    *("limit_train_batches", "limit_val_batches", "limit_test_batches", "num_sanity_val_steps"),
    *("val_check_interval", "check_val_every_n_epoch", "reload_dataloaders_every_n_epochs"),
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "precision"),
    *("accelerator", "strategy", "devices", "num_nodes", "sync_batchnorm", "inference_mode"),
    *("deterministic", "benchmark", "detect_anomaly", "use_distributed_sampler", "callbacks"),
    *("log_every_n_steps", "enable_progress_bar", "enable_model_summary"),
)
# Resuming loads the state of these, so a new value would have no effect.
FIXED_ON_RESUMING = (
    *("seed_everything", "init_from", "freeze_encoder", "model.optimizer", "model.scheduler"),
    *("model.generator_optimizer", "model.generator_scheduler"),
)
# These arguments of a saved callback are reset. `Converter` checks the callback's other text.
_OUTPUT_ARGUMENTS = ("dirpath", "filename", "output_dir")


def get_saved_settings(
    metadata: CheckpointMetadata, command_line: CommandLine, is_resuming: bool
) -> Config:
    """Return the settings of a checkpoint that is resumed or scored."""
    run_config = metadata["run_config"] or {}
    names = ["seed_everything", "name", *(TRAINING_OPTIONS if is_resuming else ())]
    saved = {n: run_config[n] for n in names if isinstance(run_config.get(n), int | float | str)}
    saved["model"] = get_model_settings(metadata, command_line, is_resuming)
    if not command_line.values.get("root"):  # scoring ModelNet-C's files needs no other data
        saved["data"] = get_data_settings(metadata, command_line)
    if is_resuming:
        trainer = run_config.get("trainer", {})
        saved["trainer"] = {name: trainer[name] for name in TRAINER_SETTINGS if name in trainer}
        if callbacks := trainer.get("callbacks"):
            saved["trainer"]["callbacks"] = _remove_paths(callbacks)
    return saved


def get_lightning_settings(checkpoint: Config, command_line: CommandLine) -> Config:
    """Return the arguments that `save_hyperparameters` stored in a checkpoint without metadata.

    Raises `ValueError` if neither the checkpoint nor `command_line` names the two classes.
    """
    saved: Config = {}
    for name, key in ("model", "hyper_parameters"), ("data", DATA_ARGUMENTS_KEY):
        stored = checkpoint.get(key, {})
        arguments = {k: v for k, v in stored.items() if not k.startswith("_")}
        # A LightningCLI stores the class unless its main.py fixes it.
        if class_path := stored.get("_class_path"):
            saved[name] = {"class_path": class_path, "init_args": arguments}
        elif name in command_line.values:
            saved[name] = {"init_args": arguments}
    if command_line.values.get("root"):  # scoring ModelNet-C's files needs no other data
        saved.pop("data", None)
    names = {*command_line.values, *saved}
    preset_names = dict(flatten_config(stack_presets(command_line.presets)))
    if "model" not in names or names.union(preset_names).isdisjoint(("data", "data.root", "root")):
        raise ValueError(
            f"{command_line.values['ckpt_path']} was not written by a lightning_pcaug module or by "
            "pcaug fit: pass --config with its run's config.yaml, and --model CLASS and --data "
            "CLASS unless that file names them"
        )
    return saved


def get_model_settings(
    metadata: CheckpointMetadata, command_line: CommandLine, is_resuming: bool
) -> Config:
    """Return the saved module. Raises if an argument that could not be saved is not given."""
    missing = [
        name
        for name, is_required in metadata["unserializable_arguments"].items()
        if (is_required or is_resuming) and f"model.{name}" not in command_line.values
    ]
    if missing:
        raise ValueError(format_missing_arguments(missing))
    return {"class_path": metadata["module_class"], "init_args": metadata["arguments"]}


def get_data_settings(metadata: CheckpointMetadata, command_line: CommandLine) -> Config:
    """Return the saved datamodule. Raises if there is none and the user gives none."""
    if data := (metadata["run_config"] or {}).get("data"):
        return data
    if metadata["data_class"]:
        arguments = {k: v for k, v in metadata["data_arguments"].items() if not k.startswith("_")}
        return {"class_path": metadata["data_class"], "init_args": arguments}
    if not any(is_within(name, "data") for name in command_line.values):
        raise ValueError("this checkpoint does not name its data: pass --data or --data.root")
    return {}


def check_unchanged_on_resuming(saved: Config, config: Config) -> None:
    """Raise `ValueError` if `config` changes a setting whose state the checkpoint restores."""
    before = {"init_from": None, "freeze_encoder": False} | dict(flatten_config(saved))
    for name, value in flatten_config(config):
        is_fixed = name in before and any(is_within(name, fixed) for fixed in FIXED_ON_RESUMING)
        if is_fixed and _normalise_value(before[name]) != _normalise_value(value):
            raise ValueError(
                f"--{name} cannot change on resuming, since the checkpoint restores it: it was "
                f"{before[name]}, and is now given as {value}. --init_from starts a new run."
            )


def _normalise_value(value: object) -> object:
    return get_class_name(value) if isinstance(value, str) else value


def _remove_paths(value: Any) -> Any:
    """Return `value` without `_OUTPUT_ARGUMENTS`, at any depth."""
    if isinstance(value, list):
        return [_remove_paths(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {key: _remove_paths(item) for key, item in value.items() if key not in _OUTPUT_ARGUMENTS}
