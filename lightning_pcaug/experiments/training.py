"""Trains any LightningModule into a run directory, with checkpoints and a summary."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_pcaug import internals
from lightning_pcaug.callbacks import BestCheckpoint, LastCheckpoint, WandbClouds
from lightning_pcaug.callbacks.checkpoints import BEST, LAST, NamedCheckpoint
from lightning_pcaug.config.configuration import Configuration
from lightning_pcaug.config.names import Config
from lightning_pcaug.config.options import is_mixed_precision
from lightning_pcaug.data.contract import compute_split_digests
from lightning_pcaug.evaluation import evaluate_split
from lightning_pcaug.experiments import slurm, storage
from lightning_pcaug.experiments.checkpoint_throttling import CheckpointThrottling
from lightning_pcaug.experiments.identity import (
    compute_code_digests,
    find_user_modules,
    get_primary_metric,
    identify_run,
)
from lightning_pcaug.experiments.recorder import PROGRESS_KEY, ProgressTracker
from lightning_pcaug.experiments.reports.metrics import is_fraction
from lightning_pcaug.experiments.results.scores import prefix_test_metrics
from lightning_pcaug.experiments.runs import list_callbacks, open_run
from lightning_pcaug.experiments.settings import (
    LOCATION_SETTINGS,
    affects_validation_data,
    flatten_settings,
    list_changed_settings,
)
from lightning_pcaug.experiments.storage import CHECKPOINT_DIRECTORY, SUMMARY_FILE, Monitor
from lightning_pcaug.serialization.callback import CheckpointMetadataWriter


class TrainingResult(NamedTuple):
    directory: Path
    checkpoint_path: Path | None
    test_metrics: dict[str, float]


def train(configuration: Configuration) -> TrainingResult | None:
    """Train the module in a new run directory.

    Returns None if the resumed run had finished, and in every process but that of rank zero.
    """
    config, checkpoint = configuration.config, configuration.checkpoint
    module, datamodule = configuration.module, configuration.datamodule
    trainer_arguments = configuration.trainer_arguments
    tracker, inherit_best = ProgressTracker(configuration.command_line.presets), True
    is_complete = checkpoint is not None and not _has_steps_left(checkpoint, config["trainer"])
    if checkpoint:
        if is_complete and not _lacks_summary(checkpoint, config["ckpt_path"]):
            rank_zero_info(
                f"{config['ckpt_path']} is of a run that has finished, so nothing was done. "
                "To train it further, raise --trainer.max_epochs or --trainer.max_steps."
            )
            return None
        tracker.history = list((configuration.saved_config or {}).get("history", ()))
        tracker.restore(checkpoint)
        changes = _find_setting_changes(configuration)
        changes |= _find_data_changes(tracker.split_digests, datamodule)
        tracker.history += [f"{name}={old_value}" for name, old_value in changes.items()]
        has_new_validation_settings = any(map(affects_validation_data, changes))
        inherit_best = not has_new_validation_settings and "validation_data" not in changes
    monitor = select_monitor(module, config, list_callbacks(trainer_arguments))
    settings = flatten_settings(config)
    code_digests = compute_code_digests(settings)

    def build_callbacks(directory: Path) -> list[Callback]:
        directory /= CHECKPOINT_DIRECTORY
        throttling = CheckpointThrottling(directory, config["save_every_seconds"])
        built = [throttling, *_complete_callbacks(config, trainer_arguments), tracker]
        built.append(CheckpointMetadataWriter(configuration.run_config))
        if config["trainer"]["enable_checkpointing"] is False:
            return built
        if not monitor.name.startswith("val") or _has_validation(module, datamodule, config):
            built.append(BestCheckpoint(directory, *monitor, inherit_best))
        return [*built, LastCheckpoint(directory)]

    with open_run(configuration, build_callbacks) as run:
        slurm.write_marker(configuration, run)
        _fit_module(configuration, run.trainer, monitor)
        if is_complete and run.is_writer:  # with no step left, Lightning calls no training hook
            for saver in run.trainer.checkpoint_callbacks:
                if isinstance(saver, BestCheckpoint | LastCheckpoint):
                    saver.bring_along(Path(config["ckpt_path"]))
        slurm.write_marker(configuration, run, slurm.TRAINING_ENDED)
        if run.is_writer:
            slurm.remove_signal_checkpoints(configuration)

        paths = [run.directory / CHECKPOINT_DIRECTORY / name for name in (BEST, LAST)]
        path = run.trainer.strategy.broadcast(next(filter(Path.is_file, paths), None))
        summary, test_metrics = {}, {}
        if run.is_writer:
            modules = find_user_modules(settings)
            late_imports = {name: str(modules[name]) for name in modules.keys() - code_digests}
            code_digests = compute_code_digests(settings) | code_digests
            identity = identify_run(
                config, module, datamodule, monitor, code_digests, tracker.presets, tracker.history
            )
            summary = tracker.build_summary(run.trainer, identity, path, is_best=path == paths[0])
            summary["late_imports"] = dict(sorted(late_imports.items()))
        if config["then_test"]:
            if is_mixed_precision(run.trainer.precision):  # `pcaug test` uses full precision
                run.trainer.strategy.precision_plugin = Precision()
            scores = evaluate_split(module, run.trainer, datamodule, "test", ckpt_path=path)
            test_metrics = prefix_test_metrics(scores.metrics)
        if run.is_writer:
            storage.write_json(run.directory / SUMMARY_FILE, summary | test_metrics)
            slurm.remove_signal_checkpoints(configuration)
    return TrainingResult(run.directory, path, test_metrics) if run.is_writer else None


def _fit_module(configuration: Configuration, trainer: Trainer, monitor: Monitor) -> None:
    module, path = configuration.module, configuration.config["ckpt_path"]
    try:
        trainer.fit(module, datamodule=configuration.datamodule, ckpt_path=path, weights_only=True)
    except MisconfigurationException as error:
        if not trainer.callback_metrics or monitor.name in trainer.callback_metrics:
            raise
        raise ValueError(f"{error} --monitor names the metric that selects {BEST}.") from error


def select_monitor(
    module: LightningModule, config: Config, callbacks: Sequence[Callback]
) -> Monitor:
    """Return the metric that selects `best.ckpt`.

    Its name and its mode each come from the first of these that gives them: `config`, a
    `ModelCheckpoint` that monitors a validation metric, and the module's task.
    """
    primary = get_primary_metric(module)
    declared = [
        Monitor(callback.monitor, callback.mode)  # type: ignore[arg-type]
        for callback in callbacks
        if isinstance(callback, ModelCheckpoint) and (callback.monitor or "").startswith("val")
    ]
    declared.append(primary or Monitor("val/accuracy", "max"))
    name = config["monitor"] or declared[0].name
    modes = [config["monitor_mode"], *(each.mode for each in declared if each.name == name)]
    if mode := next(filter(None, modes), None):
        return Monitor(name, mode)
    if name.endswith("loss"):
        return Monitor(name, "min")
    if primary is None and not is_fraction(name):
        raise ValueError(f"--monitor {name} needs --monitor_mode min or --monitor_mode max")
    return Monitor(name, "max")


def _has_steps_left(checkpoint: dict[str, Any], trainer_config: Config) -> bool:
    if "loops" not in checkpoint or "optimizer_states" not in checkpoint:
        raise ValueError("this checkpoint holds weights alone: pass it as --init_from")
    epoch_count, _ = internals.get_training_position(checkpoint)
    counts = {"max_epochs": epoch_count, "max_steps": checkpoint["global_step"]}
    limits = {name: trainer_config[name] for name in counts if trainer_config[name] is not None}
    return not any(0 <= limit <= counts[name] for name, limit in limits.items())


def _lacks_summary(checkpoint: dict[str, Any], path: str) -> bool:
    """Return whether the checkpoint's run was killed before it wrote its summary."""
    directory = storage.find_run_directory(path)
    if directory is None or PROGRESS_KEY not in checkpoint:
        return False
    return not (directory / SUMMARY_FILE).exists()


def _find_setting_changes(configuration: Configuration) -> dict[str, Any]:
    """Return the previous value of each changed setting. Moving the data is no change."""
    previous = flatten_settings(configuration.saved_config or configuration.config)
    current = flatten_settings(configuration.config)
    names = list_changed_settings(previous, current, configuration.explicit_settings)
    return {name: previous.get(name) for name in names if name not in LOCATION_SETTINGS}


def _find_data_changes(previous: dict[str, str], datamodule: LightningDataModule) -> dict[str, str]:
    """Return the previous digest of each split whose shapes or labels have changed."""
    current = compute_split_digests(datamodule) if previous else {}
    splits = [split for split in ("training", "validation") if split in previous]
    return {f"{s}_data": previous[s] for s in splits if previous[s] != current.get(s)}


def _has_validation(
    module: LightningModule, datamodule: LightningDataModule, config: Config
) -> bool:
    return (
        is_overridden("validation_step", module)
        and is_overridden("val_dataloader", datamodule)
        and getattr(datamodule, "val_fraction", None) != 0
        and config["trainer"]["limit_val_batches"] != 0
    )


def _complete_callbacks(config: Config, trainer_arguments: Mapping[str, Any]) -> list[Callback]:
    """Return the user's callbacks, with the default ones that they lack."""
    callbacks = []
    for callback in list_callbacks(trainer_arguments):
        if isinstance(callback, NamedCheckpoint):
            if not callback.dirpath:  # the run's own replaces it
                continue
            callback.state_key_suffix = "[user]"
        callbacks.append(callback)
    if config["wandb"]["enabled"] and not any(isinstance(c, WandbClouds) for c in callbacks):
        callbacks.append(WandbClouds())
    return callbacks
