"""Migrations of stored checkpoints, configs and run results. Importable without torch.

| Format | Change |
|---|---|
| 2 | Attribute overrides, split records, and new defaults for sampling and splitting |
| 3 | Scaled ball radii, AdaptPoint's resampling, scaled features, valid Unicode class names |
| 4 | Renamed metadata keys and `keep_split_duplicates`; results store their run's identity |
"""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_pcaug.names import decode_name

VERSION_KEY = "format_version"
FORMAT_VERSION = 4

# By class name, the arguments that select its behaviour in formats 1 and 2. PointNeXt's `radius`
# is always stored.
_FORMAT_2_NETWORK_ARGUMENTS: dict[str, dict[str, Any]] = {
    "PointNet2": {"radius": 0.2},
    "PointNet2Segmenter": {"radius": 0.2},
    "RSCNN": {"radius": 0.23},
    "AdaptPointGenerator": {"radius": 0.1, "resample": False},
}
# For each format, the data arguments that reproduce the behaviour of all earlier formats.
_DATA_ARGUMENTS_BEFORE: dict[int, dict[str, Any]] = {
    2: {"sampling": "format-1", "split_by": "listing"},
    3: {"remove_outliers": False, "noise_classes": [], "standardise": False},
}
_FORMAT_3_METADATA_KEYS = {
    "absent": "unserializable_arguments",
    "edits": "attribute_overrides",
    "frozen": "frozen_parameters",
    "task_facts": "label_metadata",
}
_FORMAT_3_OVERRIDE_KEYS = {"part": "component", "unknown": "digest"}
# The defaults of the settings that formats 2 and 3 added. A run that lacks one used this value.
_ADDED_SETTINGS = {
    "model.lr_warmup": 0,
    "model.clean_finish": 0,
    "model.within_class": False,
    "model.mix_depth": 0,
    "model.refocus": False,
    "model.refocus_drop": 0,
    "model.classifier.widths": "[64,64,128,256]",
    "model.classifier.embedding": 1024,
    "model.classifier.mean_pooling": True,
    "model.classifier.head_widths": "[512,256]",
    "model.classifier.normalise": False,
    "model.generator.widths": "[64,128,1024]",
    "model.decay_norms_and_biases": True,
    "data.parts": False,
    "data.ignore_label": -1,
}


def check_format_version(content: Mapping[str, Any], path: object) -> None:
    """Raise `ValueError` if `content` states a format that this release cannot read."""
    if (version := content.get(VERSION_KEY, FORMAT_VERSION)) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has {VERSION_KEY} {version!r}, and this release reads 1 to {FORMAT_VERSION}: "
            "upgrade lightning_pcaug"
        )


# Checkpoints


def migrate_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's metadata in the current format, with `format_version` unchanged."""
    version = metadata[VERSION_KEY]
    if version < 2:
        metadata = _migrate_format_1(metadata)
    if version < 3:
        metadata = _migrate_network_arguments(metadata) | {"training_point_counts": {}}
        if metadata["class_names"]:  # the datamodules' names are decoded, and must match
            metadata["class_names"] = list(map(decode_name, metadata["class_names"]))
    if version < 4:
        metadata = _migrate_format_3(metadata)
    return metadata


def _migrate_format_1(metadata: dict[str, Any]) -> dict[str, Any]:
    arguments = dict(metadata["arguments"])
    if isinstance(arguments.get("transforms"), dict):
        arguments["transforms"] = [arguments["transforms"]]
    channels = None
    if metadata["preprocessing"]:
        normals = ["nx", "ny", "nz"] if metadata["preprocessing"]["normals"] else []
        channels = ["x", "y", "z", *normals]
    # A subclass may use another generator than the argument of that name.
    uses_argument = metadata["module_class"] == "lightning_pcaug.AdversarialModule"
    return metadata | {
        "arguments": arguments,
        "edits": {},
        "data_channels": channels,
        "generator": arguments.get("generator") if uses_argument else None,
        "split_record": get_format_1_split(metadata["data_arguments"]),
    }


def _migrate_format_3(metadata: dict[str, Any]) -> dict[str, Any]:
    metadata = _rename_keys(metadata, _FORMAT_3_METADATA_KEYS)
    overrides = {
        path: _rename_keys(override, _FORMAT_3_OVERRIDE_KEYS)
        for path, override in metadata["attribute_overrides"].items()
    }
    return metadata | {
        "attribute_overrides": overrides,
        "generator_overrides": {
            p: o for p, o in overrides.items() if p.split(".")[0] == "generator"
        },
        "data_arguments": migrate_data_arguments(metadata["data_arguments"]),
        "run_config": metadata["run_config"] and _migrate_data_section(metadata["run_config"]),
    }


def _rename_keys(entries: Mapping[str, Any], new_keys: Mapping[str, str]) -> dict[str, Any]:
    return {new_keys.get(key, key): value for key, value in entries.items()}


def _migrate_network_arguments(config: Any) -> Any:
    """Return a copy of plain data in which each built-in network behaves as in formats 1 and 2."""
    if isinstance(config, list):
        return [_migrate_network_arguments(item) for item in config]
    if not isinstance(config, dict):
        return config
    config = {key: _migrate_network_arguments(value) for key, value in config.items()}
    class_path = str(config.get("class_path"))
    defaults = _FORMAT_2_NETWORK_ARGUMENTS.get(class_path.rpartition(".")[2])
    if defaults and class_path.startswith("lightning_pcaug."):
        config["init_args"] = defaults | (config.get("init_args") or {})
    return config


def migrate_networks(root: Any, metadata: Mapping[str, Any]) -> None:
    """Give the networks in the module `root` their behaviour of formats 1 and 2.

    This covers those without a specification: subclasses, and networks that user code constructs.
    """
    if metadata[VERSION_KEY] >= 3:
        return
    from lightning_pcaug.models import AdaptPointGenerator
    from lightning_pcaug.models.radii import PUBLISHED_POINT_COUNT, fix_radii

    fix_radii(root, PUBLISHED_POINT_COUNT)
    # Where the specification has the argument, a flag may have overridden it.
    has_argument = "resample" in (metadata["generator"] or {}).get("init_args", {})
    for path, module in root.named_modules():
        if isinstance(module, AdaptPointGenerator) and not (has_argument and path == "generator"):
            module.resample = False


# Data


def get_format_1_split(data_arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the split record of a run that listed no shapes, from its datamodule's arguments."""
    defaults = {"seed": 0, "val_fraction": 0.1, "test_fraction": 0.2, "root": None}
    settings = {name: data_arguments.get(name, default) for name, default in defaults.items()}
    return settings | {"by": "listing", "sampling": "format-1"}


def get_legacy_data_arguments(version: int) -> dict[str, Any]:
    """Return the data arguments that a config of this format implies without stating them."""
    return {
        name: value
        for introduced_in, arguments in _DATA_ARGUMENTS_BEFORE.items()
        if version < introduced_in
        for name, value in arguments.items()
    }


def migrate_data_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a datamodule's stored arguments, with `FolderDataModule`'s `published` renamed."""
    # A subclass cannot be imported here, but it stored these arguments too.
    if arguments.keys() >= {"up", "test_fraction", "published"}:
        return _rename_keys(arguments, {"published": "keep_split_duplicates"})
    return dict(arguments)


def migrate_preprocessing(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored preprocessing settings with those that formats 1 and 2 imply."""
    if "version" in stored:
        return dict(stored)
    implied = {"version": 0, "remove_outliers": False, "noise_classes": (), "standardise": False}
    if stored.keys() == {"num_points", "normals", "seed", "up"}:
        return implied | {"sampling": "format-1"} | dict(stored)
    return implied | dict(stored)


# Configs


def get_config_version(config: Mapping[str, Any]) -> int:
    """Return the format of a config file. A partial config without `VERSION_KEY` is current."""
    if VERSION_KEY in config:
        return config[VERSION_KEY]
    # Formats 1 and 2 have no version key. A config that either of them saved has all of these.
    always_saved = {"wandb": {"entity"}, "trainer": {"enable_model_summary", "barebones"}}
    is_saved = "then_test" in config and all(
        isinstance(config.get(section), dict) and config[section].keys() >= names
        for section, names in always_saved.items()
    )
    if not is_saved:
        return FORMAT_VERSION
    return 2 if "monitor" in config else 1


def migrate_config(config: dict[str, Any], path: object) -> dict[str, Any]:
    """Return the config read from `path` with current arguments, and its `VERSION_KEY` unchanged.

    The caller adds `get_legacy_data_arguments`, since that depends on the datamodule's class.
    """
    check_format_version(config, path)
    version = get_config_version(config)
    if version < 3:
        config = _migrate_network_arguments(config)
    return _migrate_data_section(config) if version < 4 else config


def _migrate_data_section(config: dict[str, Any]) -> dict[str, Any]:
    data = config.get("data")
    if not isinstance(data, dict) or not data.get("init_args"):
        return config
    return config | {"data": data | {"init_args": migrate_data_arguments(data["init_args"])}}


# Run directories


def migrate_run_config(config: dict[str, Any], path: object) -> dict[str, Any]:
    """Return a run's `config.yaml` with every setting that its format implies, for comparing."""
    version = get_config_version(config)
    config = {"freeze_encoder": False} | migrate_config(config, path)
    arguments = config["data"].get("init_args", {})
    if arguments.keys() >= {"num_workers", "normals", "seed"}:  # a `PointCloudDataModule`
        implied = get_legacy_data_arguments(version)
        if version == 1:
            implied |= {"normalise": True, "train_fraction": 1.0}
        config["data"] = config["data"] | {"init_args": implied | arguments}
    return config


def is_legacy_run_file(content: Mapping[str, Any], path: Path) -> bool:
    """Return whether a summary or a file of scores needs migrating. Raise if it is too new."""
    check_format_version(content, path)
    return content.get(VERSION_KEY, 1) < 4


def migrate_run_summary(
    summary: dict[str, Any],
    config: Mapping[str, Any],
    settings: Mapping[str, Any],
    corrected_name: str,
    metrics_path: Path,
) -> dict[str, Any] | None:
    """Return a `summary.json` of formats 1 to 3 with the identity that format 4 stores.

    Args:
        summary: The file's content.
        config: The run's migrated `config.yaml`.
        settings: `experiments.settings.flatten_settings(config)`.
        corrected_name: The name without overridden presets, which format 1 did not remove.
        metrics_path: The run's `metrics.csv`, since format 1 did not store the best metrics.

    Returns:
        None for the summary without metrics that format 1 wrote on resuming a finished run.
    """
    if not any("/" in name for name in summary):
        return None
    if "monitor" not in summary:  # format 1
        best = {} if config.get("ckpt_path") else _read_best_validation(metrics_path)
        summary = summary | {"name": corrected_name, "best": best}
    settings = dict(settings)
    replicate = {n: settings.pop(n) for n in ("seed_everything", "data.seed") if n in settings}
    monitor = summary.get("monitor", ["val/accuracy", "max"])
    is_segmentation = "val/instance_miou" in (*summary, monitor[0])
    code = summary.get("code_digests", {"package": "unknown"})
    return {
        "presets": [],
        "history": [],
        "shapes": {},
        "split_digests": {},
        "validation_size": None,
        "checkpoint": "best.ckpt" if "val/accuracy" in summary else "last.ckpt",
        "weights": None,
        "best": {},
        **summary,
        "settings": settings,
        "default_settings": [n for n, v in _ADDED_SETTINGS.items() if settings.get(n) == v],
        "replicate": replicate,
        "monitor": monitor,
        "primary_metric": ["val/instance_miou" if is_segmentation else "val/accuracy", "max"],
        "code_digests": {{"package": "lightning_pcaug"}.get(n, n): v for n, v in code.items()},
    }


def _read_best_validation(metrics_path: Path) -> dict[str, float]:
    lines = metrics_path.read_text().splitlines() if metrics_path.is_file() else []
    rows = [row for row in csv.DictReader(lines) if row.get("val/accuracy")]
    best = max(rows, key=lambda row: float(row["val/accuracy"]), default={})
    return {name: float(value) for name, value in best.items() if value}


def migrate_evaluation_result(
    result: dict[str, Any], config: Mapping[str, Any], settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a `test.json` or `robustness.json` of formats 1 to 3 with the identity of format 4."""
    option_names = ("root", "corruption_seed", "saliency_model")
    return {
        "weights": None,
        "split": "test",
        "shapes": {},
        "split_digests": {},
        **result,
        "settings": dict(settings),
        "explicit_settings": result.get("asked", []),
        "options": {name: config[name] for name in option_names if config.get(name)},
    }
