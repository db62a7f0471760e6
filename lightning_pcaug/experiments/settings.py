"""Reduces a config to the flat settings that affect results, and compares such settings."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from lightning_pcaug.config.names import Config, normalise_name
from lightning_pcaug.experiments.storage import Settings
from lightning_pcaug.serialization.paths import is_within

# Runs that differ only in these settings are replicates, and share a row of a comparison.
REPLICATE_SETTINGS = ("seed_everything", "data.seed", "data.fold_index")
# The data is identified by its digests, so these may change when it is moved.
LOCATION_SETTINGS = ("data.root", "data.annotations_file")
# These options of `robustness` change the protocol of its scores.
PROTOCOL_OPTIONS = ("root", "corruption_seed", "saliency_model")
# These do not affect the trained weights: they are options of a command, or control speed or logs.
_IGNORED_SETTINGS = (
    *PROTOCOL_OPTIONS,
    *("format_version", "name", "history", "ckpt_path", "weights_only", "trust_checkpoint"),
    *("monitor", "monitor_mode", "save_every_seconds", "then_test", "wandb", "verbose"),
    *("split", "baseline", "drop", "corruptions"),
    *("model.capture", "model.compile_networks", "data.num_workers", "data.allow_out_of_range"),
    *(
        f"trainer.{name}"
        for name in (
            *("accelerator", "strategy", "benchmark", "deterministic", "detect_anomaly"),
            *("logger", "log_every_n_steps", "default_root_dir", "profiler", "model_registry"),
            *("enable_checkpointing", "enable_progress_bar", "enable_model_summary", "barebones"),
            *("enable_autolog_hparams", "num_sanity_val_steps", "inference_mode"),
            "limit_predict_batches",
        )
    ),
)
# Callbacks of Lightning and of this package that do not affect training.
_IGNORED_CALLBACKS = (
    *("LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor", "WandbClouds"),
    *("TQDMProgressBar", "RichProgressBar", "ModelSummary", "RichModelSummary"),
    *("ModelCheckpoint", "BestCheckpoint", "LastCheckpoint", "RunRecorder"),
)
# These settings, and those below them, affect training but not the evaluation of given weights.
_TRAINING_ONLY_SETTINGS = (
    *("model.transforms", "model.mixer", "model.generator", "model.discriminator"),
    *("model.optimizer", "model.scheduler", "model.scheduler_interval"),
    *("data.batch_size", "data.train_fraction", "data.shots_per_class", "data.balance"),
    *("data.mixer", "data.steps_per_epoch", "data.balance_power"),
    *("optimizer", "lr_scheduler", "seed_everything", "init_from", "freeze_encoder"),
)
_PRECISION_ALIASES = {
    "None": "32-true",
    "32": "32-true",
    "64": "64-true",
    "16": "16-mixed",
    "bf16": "bf16-mixed",
}
_DEFAULT_POINT_COUNT = 1024
# These datamodules filter no points.
_UNFILTERED_DATAMODULES = (
    *("ModelNet40DataModule", "ScanObjectNNDataModule"),
    *("ShapeNetPartDataModule", "SyntheticShapesDataModule"),
)


def flatten_settings(config: Config) -> Settings:
    """Return the settings of `config` that affect results. Equivalent values are made equal."""
    trainer = _normalise_trainer(config.get("trainer") or {})
    settings = dict(_flatten_value("", {"model": {}, "data": {}} | config | {"trainer": trainer}))
    if "model.transforms" in settings:
        settings["model.transforms"] = settings["model.transforms"] or "[]"
    if "data.num_points" in settings:
        settings["data.num_points"] = settings["data.num_points"] or _DEFAULT_POINT_COUNT
    if settings.get("data.normalise", True) is None and not settings.get("data.target_column"):
        settings["data.normalise"] = True
    ignored = {*_IGNORED_SETTINGS, *_list_ineffective_settings(settings)}
    return {
        name: value
        for name, value in settings.items()
        if ignored.isdisjoint([name, *_list_parents(name)])
    }


def _normalise_trainer(trainer: Config) -> Config:
    trainer = dict(trainer)
    if "callbacks" in trainer:
        callbacks = trainer["callbacks"] or []
        trainer["callbacks"] = [
            callback
            for callback in (callbacks if isinstance(callbacks, list) else [callbacks])
            if _get_class_name(callback) not in _IGNORED_CALLBACKS
        ]
    if isinstance(trainer.get("devices"), list):
        trainer["devices"] = len(trainer["devices"])
    if "precision" in trainer:
        precision = trainer["precision"]
        trainer["precision"] = _PRECISION_ALIASES.get(str(precision), precision)
    return trainer


def _list_ineffective_settings(settings: Settings) -> list[str]:
    """Return the data settings that change nothing, given the datamodule and its other settings."""
    names = []
    if not settings.get("data.features") and settings.get("data.normalise"):
        names.append("data.standardise")
    if "data.num_folds" in settings and not settings["data.num_folds"]:
        names.append("data.fold_index")
    if settings.get("data") in _UNFILTERED_DATAMODULES:
        names += ["data.remove_outliers", "data.noise_classes"]
    return names


def _flatten_value(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten_value(normalise_name(f"{name}.{key}"), item)
    elif isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value):
        yield from _flatten_components(name, value)
    elif isinstance(value, list | tuple):
        yield name, f"[{','.join(map(str, value))}]"
    elif isinstance(value, float) and math.isnan(value):  # NaN would differ from itself
        yield name, "nan"
    else:
        yield name, _shorten_class_path(value)


def _flatten_components(name: str, components: Collection[Any]) -> Iterator[tuple[str, Any]]:
    """Yield the list of classes, then each one's arguments, as in `model.transforms.Jitter.p`."""
    class_names = [_get_class_name(component) for component in components]
    yield name, f"[{','.join(class_names)}]"
    counts = Counter[str]()
    for class_name, component in zip(class_names, components, strict=True):
        short_name = class_name.rpartition(".")[2]
        counts[short_name] += 1
        suffix = counts[short_name] if counts[short_name] > 1 else ""
        prefix = f"{name}.{short_name}{suffix}"
        yield from (
            (key, value) for key, value in _flatten_value(prefix, component) if key != prefix
        )


def _get_class_name(component: Any) -> str:
    class_path = component.get("class_path") if isinstance(component, Mapping) else component
    return str(_shorten_class_path(class_path))


def _shorten_class_path(value: Any) -> Any:
    """Drop the module of a library's class. A user's class keeps it, since the names may clash."""
    if isinstance(value, str) and value.startswith(("lightning_pcaug.", "lightning.", "torch.")):
        return value.rpartition(".")[2]
    return value


def _list_parents(name: str) -> list[str]:
    """Return `["model", "model.mixer"]` for `"model.mixer.p"`."""
    words = name.split(".")
    return [".".join(words[:end]) for end in range(1, len(words))]


def get_parent_classes(name: str, settings: Settings) -> tuple[Any, ...]:
    """Return the classes of the components, below the module, that hold the setting `name`."""
    return tuple(settings.get(parent) for parent in _list_parents(name)[1:])


def list_changed_settings(
    old: Settings, new: Settings, explicit_settings: Collection[str]
) -> list[str]:
    """Return the names whose values differ, except below a component whose class differs.

    A name that only `new` has may come from a later release, so it counts only if it is in
    `explicit_settings`.
    """
    return [
        name
        for name, value in new.items()
        if (name in old or name in explicit_settings) and old.get(name) != value
        if get_parent_classes(name, old) == get_parent_classes(name, new)
    ]


def affects_validation_data(name: str) -> bool:
    is_data_setting = is_within(name, "data") and name not in _TRAINING_ONLY_SETTINGS
    return is_data_setting or name == "trainer.limit_val_batches"


def affects_test(name: str) -> bool:
    if is_within(name, "trainer"):  # a test inherits none of the run's trainer settings
        return name == "trainer.limit_test_batches"
    return not any(is_within(name, setting) for setting in _TRAINING_ONLY_SETTINGS)
