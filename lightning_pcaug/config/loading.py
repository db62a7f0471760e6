"""From a command line and a checkpoint's settings to a validated config."""

import os
import re
from collections.abc import Collection, Sequence
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_pcaug.config.classes import Parameter, find_class, get_flag_parameters
from lightning_pcaug.config.command_line import CommandLine
from lightning_pcaug.config.conversion import Converter
from lightning_pcaug.config.errors import UsageError
from lightning_pcaug.config.names import Config, flatten_config, get_class_name
from lightning_pcaug.config.options import COMMAND_OPTIONS, WandbSettings
from lightning_pcaug.config.presets import (
    MODULE_CLASSES,
    PRESETS,
    get_preset_kind,
    read_preset_layers,
)
from lightning_pcaug.config.resolution import Layer, Setting, Source, resolve_settings
from lightning_pcaug.serialization.migrations import FORMAT_VERSION, VERSION_KEY
from lightning_pcaug.tasks import Task

DEFAULTS: Config = {
    "model": {
        "class_path": MODULE_CLASSES["classifier"],
        "init_args": {"classifier": {"class_path": "lightning_pcaug.PointNet"}},
    },
    "data": {"class_path": "lightning_pcaug.ModelNet40DataModule"},
    "trainer": {
        "devices": 1,
        "max_epochs": 250,
        "log_every_n_steps": 10,
        "default_root_dir": "runs",
    },
    "wandb": {},
}
# The names of the settings that can hold an input path.
_INPUT_PATH_NAME = re.compile(
    r"(?!class_path)(.*_)?(root|dir|directory|folder|path|file|checkpoint)|init_from"
)
_PRESET_KINDS_BEFORE_TASK = ("data", "classifier")
# A stock LightningCLI also saves these, and `pcaug` has no use for their defaults.
_LIGHTNING_CLI_DEFAULTS = {"optimizer": None, "lr_scheduler": None, "weights_only": None}


def list_layers(command_line: CommandLine, saved: Config, legacy_data: Config) -> list[Layer]:
    """Return a command's layers, from the lowest precedence to the highest.

    Args:
        command_line: The presets, files and flags.
        saved: The settings from a checkpoint, or an empty dict.
        legacy_data: The data arguments that an earlier format implies.
    """
    fallbacks, presets = read_preset_layers(command_line.presets)
    layers = [Layer(Source.DEFAULT, "defaults", c) for c in (DEFAULTS, {"data": legacy_data})]
    layers += [Layer(Source.CHECKPOINT, "checkpoint", saved)] if saved else fallbacks
    layers += presets
    if _selects_size_dependent_task(command_line, saved):
        # As the preset `regression` does. Later presets, files and flags can still give transforms.
        later_count = sum(get_preset_kind(x.name) not in _PRESET_KINDS_BEFORE_TASK for x in presets)
        layer = Layer(Source.DEFAULT, "defaults", {"model.transforms": []})
        layers.insert(len(layers) - later_count, layer)
    if saved_class := saved.get("model", {}).get("class_path"):  # no preset replaces it
        layers.append(Layer(Source.CHECKPOINT, "checkpoint", {"model": saved_class}))
    layers += command_line.layers
    return [*layers, *_select_module_class(resolve_settings(layers))]


def _selects_size_dependent_task(command_line: CommandLine, saved: Config) -> bool:
    """Return whether a file or flag changes the task to one that is not scale invariant."""
    class_path = command_line.values.get("model.task")
    saved_path = dict(flatten_config(saved)).get("model.task")
    if not isinstance(class_path, str) or get_class_name(class_path) == get_class_name(saved_path):
        return False
    try:
        task_class: Any = find_class(class_path, (Task,))
    except LookupError:  # `convert_settings` reports it, unless the module has its own kind of task
        return False
    return not task_class.is_scale_invariant


def _select_module_class(settings: Setting) -> list[Layer]:
    """Return a layer with the built-in module class that the user's components require, if any."""
    model, class_paths = settings.find("model"), list(MODULE_CLASSES.values())
    if model is None or model.origin.is_from_user or model.value not in class_paths:
        return []
    required = [
        class_path
        for name, class_path in MODULE_CLASSES.items()
        if (component := model.find(name)) and component.value and component.origin.is_from_user
    ]
    selected = max([model.value, *required], key=class_paths.index)
    return [Layer(Source.DEFAULT, "defaults", {"model": selected})] if required else []


def convert_settings(
    settings: Setting, command: str, trust: bool, deferred: Collection[str]
) -> Config:
    """Return `settings` as validated plain data, with every default. See `Converter`."""
    converter, sections = Converter(trust, deferred), dict(settings.arguments or {})
    config: Config = {VERSION_KEY: FORMAT_VERSION}
    for name, cls in ("trainer", Trainer), ("wandb", WandbSettings):
        if (section := sections.pop(name)).value is not None:
            raise UsageError(f"--{name} takes no value; --{name}.help lists its flags")
        config[name] = converter.convert_arguments(section, get_flag_parameters(cls), name)
    for name, base in ("model", LightningModule), ("data", LightningDataModule):
        if (section := sections.pop(name)).value is None:
            raise UsageError(f"--{name} must name a subclass of {base.__name__}, got null")
        config[name] = converter.convert(section, base, name)
    check_discarded(converter.discarded, config["model"]["class_path"])

    # Every command accepts a run's config.yaml, and therefore the options of `fit`.
    options = COMMAND_OPTIONS["fit"] | COMMAND_OPTIONS[command]
    parameters = {name: Parameter(option.type, option.default) for name, option in options.items()}
    given = {
        k: v for k, v in sections.items() if (k, v.value) not in _LIGHTNING_CLI_DEFAULTS.items()
    }
    config |= converter.convert_arguments(Setting(None, settings.origin, given), parameters, "")
    for name in "model", "data", "init_from", "root":
        if name in config:
            config[name] = _make_paths_absolute(config[name], name)
    return config


def check_discarded(discarded: dict[str, Setting], module_class: str) -> None:
    """Refuse to discard a component that was requested, and report a preset's other arguments."""
    ignored = []
    for name, setting in discarded.items():
        section, _, key = name.partition(".")
        origin = setting.origin
        if section != "model" or "." in key or not origin.is_explicit or not setting.value:
            continue
        is_transform_preset = origin.name in PRESETS and get_preset_kind(origin.name) == "transform"
        if key in MODULE_CLASSES or is_transform_preset:
            raise ValueError(
                f"{module_class} takes no {key}, so the one given would be lost. Add that "
                "parameter, or subclass the module that has it and pass on **kwargs."
            )
        ignored.append(key)
    if ignored:
        rank_zero_info(f"{module_class} takes no {', '.join(ignored)}; those settings are ignored.")


def report_overridden_presets(layers: Sequence[Layer]) -> None:
    """Print a line for each file that changes settings of the presets."""
    preset_values = resolve_settings(x for x in layers if x.source is Source.PRESET).to_plain()
    expected = Layer(Source.PRESET, "presets", preset_values).values
    for layer in (x for x in layers if x.source is Source.FILE):
        values = layer.values
        if names := [name for name, value in expected.items() if values.get(name, value) != value]:
            rank_zero_info(
                f"{layer.name} overrides these settings of the presets: {', '.join(names)}"
            )


def _make_paths_absolute(value: Any, name: str) -> Any:
    """Return the setting `name` with existing input paths that are valid in any directory."""
    if isinstance(value, dict):
        return {key: _make_paths_absolute(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_make_paths_absolute(item, name) for item in value]
    is_path = isinstance(value, str) and _INPUT_PATH_NAME.fullmatch(name) and os.path.exists(value)
    return os.path.abspath(value) if is_path else value
