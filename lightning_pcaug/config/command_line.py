"""A command line as data: its presets, and a layer for each file and flag."""

import importlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from lightning_pcaug.config.errors import UsageError
from lightning_pcaug.config.names import Config
from lightning_pcaug.config.options import SECTIONS
from lightning_pcaug.config.presets import PRESETS, format_preset_listing, sort_presets
from lightning_pcaug.config.resolution import Layer, Source
from lightning_pcaug.serialization import migrations

# A flag's name and text, such as ("data.root", "scans") or ("config", "cutmix-k").
Argument = tuple[str, str]


class CommandLine:
    """The arguments of a command that takes settings. Reading them does not import torch.

    Attributes:
        arguments: All of them, in the order given.
        presets: The presets' names, in stacking order.
        layers: A layer for each file and flag, in the order given, but with the checkpoint last.
        values: The settings of `layers` by dotted name, before any type conversion.
        format_version: The earliest format among the files.
        imports: The modules that `--import` names.
        trust: Whether `--trust_checkpoint` is true. A file cannot set it, since the file may
            have come with the checkpoint.
    """

    def __init__(self, arguments: Iterable[Argument]) -> None:
        self.arguments = list(arguments)
        self.layers: list[Layer] = []
        self.format_version = migrations.FORMAT_VERSION
        self.imports: list[str] = []
        self.trust = False
        presets = []
        for name, text in self.arguments:
            if name == "trust_checkpoint":
                if text.lower() not in ("true", "false"):
                    raise UsageError(f"--trust_checkpoint must be true or false, got {text!r}")
                self.trust = text.lower() == "true"
            elif name == "import":
                self.imports.append(text)
            elif name == "print_config":
                continue
            elif name != "config":
                self.layers.append(Layer(Source.FLAG, name, {name: _read_flag(name, text)}))
            elif text in PRESETS:  # before paths, since W&B creates a directory named wandb
                presets.append(text)
            else:
                self._add_file(text)
        # A run's config.yaml has these settings too, and must not select another checkpoint.
        self.layers.sort(key=lambda layer: layer.name in ("ckpt_path", "init_from"))
        self.presets = sort_presets(presets)
        self.values = {name: value for layer in self.layers for name, value in layer.values.items()}

    def extend(self, flags: Mapping[str, object]) -> "CommandLine":
        """Return a copy of this command line with `flags` appended."""
        return CommandLine([*self.arguments, *((name, str(v)) for name, v in flags.items())])

    def _add_file(self, path: str) -> None:
        config = migrations.migrate_config(_read_config_file(path), path)
        self.format_version = min(self.format_version, migrations.get_config_version(config))
        ignored = (migrations.VERSION_KEY, "trust_checkpoint")
        settings = {key: value for key, value in config.items() if key not in ignored}
        for name in SECTIONS:  # as in `model: model.yaml`, which is relative to this file
            if isinstance(text := settings.get(name), str):
                settings[name] = _read_section_file(name, Path(path).parent / text) or text
        self.layers.append(Layer(Source.FILE, path, settings))


def import_module(name: str) -> None:
    """Import the module of an `--import` flag, so that a checkpoint may name its classes."""
    try:
        importlib.import_module(name)
    except ImportError as error:
        raise UsageError(f"--import {name}: {error}") from error


def _read_config_file(path: str) -> Config:
    if not Path(path).is_file():
        raise ValueError(f"{path!r} is neither a file nor a preset:\n{format_preset_listing()}")
    try:
        config = yaml.safe_load(Path(path).read_bytes()) or {}
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold a mapping of settings, got {type(config).__name__}")
    return config


def _read_section_file(name: str, path: Path) -> Any:
    """Return the settings in `path`, or None unless it is a config file for the setting `name`.

    A nested setting can also be a path, so its file must hold a component or a list of them.
    """
    if path.suffix not in (".yaml", ".yml", ".json"):
        return None
    if name in SECTIONS:
        return _read_config_file(str(path)) or {"init_args": {}}
    try:
        content = yaml.safe_load(path.read_bytes()) if path.suffix != ".json" else None
    except (OSError, yaml.YAMLError):
        return None
    components = content if isinstance(content, list) else [content]
    return content if all(isinstance(c, dict) and "class_path" in c for c in components) else None


def _read_flag(name: str, text: str) -> Any:
    """Return a flag's list, mapping or None, also from a file. Other text is converted later."""
    if text == "null":
        return None
    if name.partition(".")[0] not in SECTIONS:
        return text
    if text.startswith(("[", "{")):
        with suppress(yaml.YAMLError):  # a glob pattern can also start with a bracket
            return yaml.safe_load(text)
    return _read_section_file(name, Path(text)) or text
