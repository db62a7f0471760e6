"""Restores a module that a user's own `LightningCLI` built from a checkpoint's arguments."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback, LightningModule

from lightning_pcaug.serialization.loading import apply_overrides
from lightning_pcaug.serialization.metadata import CheckpointMetadata

_STRUCTURAL_KEYS = ("class_path", "init_args", "dict_kwargs")


def complete_restoring(
    module: LightningModule, metadata: CheckpointMetadata, arguments: Mapping[str, Any]
) -> None:
    """Apply a checkpoint's attribute overrides, and warn of explicit settings that were replaced.

    Given `--ckpt_path`, a `LightningCLI` puts the checkpoint's hyperparameters above the flags.

    Args:
        module: The module that the `LightningCLI` built.
        metadata: The checkpoint's metadata.
        arguments: The arguments of `module` in the config.
    """
    saved, actual = _flatten_settings(metadata["arguments"]), _flatten_settings(arguments)
    apply_overrides(module, metadata, skipped=_find_changed_paths(saved, actual))
    callbacks = module.trainer.callbacks  # type: ignore[attr-defined]
    _warn_of_replaced_settings(_flatten_settings(arguments, "model"), callbacks)


def _flatten_settings(value: Any, path: str = "") -> dict[str, Any]:
    """Return the scalars in `value` by dotted path. A component's own path has its class name."""
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        names = [name for name in path.split(".") if name and name not in _STRUCTURAL_KEYS]
        return {".".join(names): value}
    flattened: dict[str, Any] = {}
    for key, item in value.items():
        flattened |= _flatten_settings(item, f"{path}.{key}")
    return flattened


def _find_changed_paths(settings: Mapping[str, Any], actual: Mapping[str, Any]) -> list[str]:
    """Return the paths that have different values in two results of `_flatten_settings`."""
    return [
        p
        for p in settings
        if p in actual and _normalise_value(settings[p]) != _normalise_value(actual[p])
    ]


def _normalise_value(value: Any) -> Any:
    """Equate `1e-3`, which YAML reads as text, with 0.001, and `SGD` with `torch.optim.SGD`."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return str(value).rpartition(".")[2]


def _warn_of_replaced_settings(actual: Mapping[str, Any], callbacks: Sequence[Callback]) -> None:
    from lightning.pytorch.cli import SaveConfigCallback

    parsers = [
        callback.parser for callback in callbacks if isinstance(callback, SaveConfigCallback)
    ]
    explicit = _read_settings(getattr(parsers[0], "args", []) if parsers else sys.argv)
    if paths := _find_changed_paths(explicit, actual):
        details = ", ".join(f"{p} is {actual[p]!r}, not {explicit[p]!r}" for p in paths)
        warnings.warn(
            f"LightningCLI replaced settings with those in --ckpt_path: {details}. For your "
            "settings to take priority, pass parser_class=lightning_pcaug.PresetParser to it.",
            stacklevel=2,
        )


def _read_settings(argv: Sequence[str]) -> dict[str, Any]:
    """Return the values of the `--model` flags and the config files in `argv`, by dotted path."""
    settings: dict[str, Any] = {}
    for argument, following in zip(argv, [*argv[1:], ""], strict=False):
        flag, separator, text = argument.partition("=")
        text = text if separator else following
        try:
            if flag in ("--config", "-c") and Path(text).is_file():
                settings |= _flatten_settings(yaml.safe_load(Path(text).read_text()))
            elif flag.startswith("--model."):
                settings |= _flatten_settings(yaml.safe_load(text), flag.removeprefix("--"))
        except (yaml.YAMLError, OSError):
            continue  # the parser took it as a string
    return settings
