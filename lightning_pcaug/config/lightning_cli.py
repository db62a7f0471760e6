"""Presets in the user's own `LightningCLI`."""

import argparse
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningArgumentParser

from lightning_pcaug.config.classes import find_class, get_flag_parameters, get_shortest_import_path
from lightning_pcaug.config.command_line import CommandLine, import_module
from lightning_pcaug.config.loading import check_discarded
from lightning_pcaug.config.names import Config
from lightning_pcaug.config.presets import MODULE_CLASSES, PRESETS, read_preset_layers
from lightning_pcaug.config.resolution import Setting, resolve_settings
from lightning_pcaug.serialization.classes import get_argument_type
from lightning_pcaug.serialization.instantiation import validate_specification

__all__ = ["PresetParser"]


class PresetParser(LightningArgumentParser):
    """A parser that lets your own `LightningCLI` take presets, as in `--config cutmix-k`.

    Pass it as `LightningCLI(..., parser_class=PresetParser)`. Settings apply in the same order as
    in `pcaug`, with later ones taking precedence: a checkpoint's hyperparameters, presets, then
    files and flags. A preset never replaces your classes, and sets only the arguments that they
    accept.

    A checkpoint may name only classes that are already imported, unless `--import MODULE` or
    `--trust_checkpoint true` is given.

    Args:
        *args: The positional arguments of Lightning's `LightningArgumentParser`.
        **kwargs: Its keyword arguments.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._section_classes: dict[str, tuple[Any, bool]] = {}
        self._last_argv: list[str] | None = None
        self._module_class: Any = LightningModule
        self._trust = False

    def add_lightning_class_args(
        self,
        lightning_class: Any,
        nested_key: str,
        subclass_mode: bool = False,
        required: bool = True,
    ) -> list[str]:
        self._section_classes[nested_key] = lightning_class, subclass_mode
        return super().add_lightning_class_args(
            lightning_class, nested_key, subclass_mode, required
        )

    def parse_args(self, args: Sequence[str] | None = None, *rest: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        try:
            argv = self._last_argv = self._read_checkpoint_flags(args)
            if "model" in self._section_classes:
                # The parser of the whole command line receives the checkpoint's hyperparameters.
                root = getattr(self, "parent_parser", self)
                root._module_class, _ = self._section_classes["model"]
                argv = self._expand_presets(argv, kwargs.get("namespace") or Namespace())
        except (ValueError, LookupError) as error:
            self.error(str(error))
        return super().parse_args(argv, *rest, **kwargs)

    def parse_object(self, obj: Any, namespace: Any = None, *rest: Any, **kwargs: Any) -> Any:
        if self._last_argv is None or not (namespace and namespace.get("subcommand")):
            return super().parse_object(obj, namespace, *rest, **kwargs)
        # LightningCLI is putting a checkpoint's hyperparameters on top of the parsed command line.
        command = namespace.subcommand
        if not self._trust:
            self._validate_hyperparameters(
                obj[command]["model"], namespace[command].get("model.class_path")
            )
        restored = super().parse_object(obj, namespace, *rest, **kwargs)[f"{command}.model"]
        return self.parse_args(self._last_argv, Namespace({f"{command}.model": restored}))

    def dump(self, namespace: Namespace, *rest: Any, **kwargs: Any) -> str:
        """Omit the defaults that are lambdas, which a saved config or checkpoint cannot name."""
        namespace = namespace.clone()
        for key, value in list(namespace.items()):
            if isinstance(value, FunctionType) and value.__name__ == "<lambda>":
                del namespace[key]
        return super().dump(namespace, *rest, **kwargs)

    def _read_checkpoint_flags(self, args: Sequence[str] | None) -> list[str]:
        """Apply `--import` and `--trust_checkpoint`, and return the other arguments."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--import", type=import_module)
        parser.add_argument("--trust_checkpoint", choices=["true", "false"])
        flags, remaining = parser.parse_known_args(args)
        self._trust |= flags.trust_checkpoint == "true"
        return remaining

    def _validate_hyperparameters(self, hyperparameters: Config, class_path: str | None) -> None:
        """Refuse a checkpoint's arguments for the module `class_path` if they need trust."""
        try:
            if "class_path" in hyperparameters:
                return validate_specification(hyperparameters, LightningModule, "model")
            cls = find_class(class_path, (object,)) if class_path else self._module_class
            for key, value in hyperparameters.items():
                validate_specification(value, get_argument_type(cls, key), f"model.{key}")
        except ValueError as error:
            self.error(str(error))

    def _expand_presets(self, argv: list[str], earlier: Namespace) -> list[str]:
        """Return `argv` with its presets replaced by one leading config.

        `earlier` holds the settings below `argv`, such as a checkpoint's.
        """
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("-c", "--config", action="append", default=[])
        for name in "model", "data":
            parser.add_argument(f"--{name}", f"--{name}.class_path")
        given, _ = parser.parse_known_args(argv)
        if not PRESETS.keys() & given.config:
            return argv
        line = CommandLine(
            [("config", text) for text in given.config if text in PRESETS or os.path.isfile(text)]
            + [(name, text) for name in ("model", "data") if (text := getattr(given, name))]
        )
        fallbacks, presets = read_preset_layers(line.presets)
        settings, config = resolve_settings([*fallbacks, *presets]), {}
        if settings.find("wandb"):
            raise ValueError("the wandb preset is for pcaug: give --trainer.logger a WandbLogger")
        for name in self._section_classes:
            if section := settings.find(name):
                key = f"{name}.class_path"
                chosen = line.values.get(name) or earlier.get(key) or self.get_defaults().get(key)
                config[name] = self._adapt_section(name, section, chosen)
        return [f"--config={json.dumps(config)}", *_remove_presets(argv)]

    def _adapt_section(self, name: str, section: Setting, chosen_class: str | None) -> Config:
        """Return the presets' `section`, with the arguments that its class in this CLI accepts."""
        cls, is_subclass_mode = self._section_classes[name]
        if is_subclass_mode and chosen_class:
            cls = find_class(chosen_class, (cls,))
        elif is_subclass_mode and (section.value or name == "model"):
            preset_class = find_class(section.value or MODULE_CLASSES["classifier"], (object,))
            cls = preset_class if issubclass(preset_class, cls) else cls
        arguments, parameters = section.arguments or {}, get_flag_parameters(cls)
        accepted = {key: child for key, child in arguments.items() if key in parameters}
        discarded = {f"{name}.{key}": arguments[key] for key in arguments if key not in accepted}
        check_discarded(discarded, get_shortest_import_path(cls))
        class_path = get_shortest_import_path(cls) if is_subclass_mode else None
        return replace(section, value=class_path, arguments=accepted).to_plain()


def _remove_presets(argv: Sequence[str]) -> list[str]:
    remaining: list[str] = []
    for word in argv:
        if word in PRESETS and remaining[-1:] in (["--config"], ["-c"]):
            remaining.pop()
        elif word not in (f"--config={name}" for name in PRESETS):
            remaining.append(word)
    return remaining
