"""The commands' argument parsers. They import no torch, so that help is instant."""

import argparse
import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, get_origin

from lightning_pcaug.config.command_line import CommandLine, import_module
from lightning_pcaug.config.errors import UsageError, create_unknown_flag_error
from lightning_pcaug.config.names import parse_list
from lightning_pcaug.config.options import COMMAND_OPTIONS, SECTIONS, Option
from lightning_pcaug.config.presets import format_preset_listing

# The help shows these. The other nested settings depend on the classes that are chosen.
FREQUENT_SETTINGS = {
    "model": "the LightningModule's class; --model.help CLASS lists its flags",
    "model.classifier": "the network's class; a component has flags too: --model.mixer.p 1",
    "model.optimizer.lr": "the learning rate",
    "data": "the datamodule's class; --data.help CLASS lists its flags",
    "data.root": "the data set's directory",
    "data.num_points": "the number of points in a cloud",
    "data.batch_size": "the number of clouds in a batch",
    "trainer.max_epochs": "the length of the run; --trainer.help lists the trainer's flags",
    "wandb.project": "the W&B project; --wandb.help lists the other flags",
}
_IMPORT_HELP = "a module of yours whose classes the checkpoint names; can be repeated"
_TRUST_HELP = "import and construct whatever classes the checkpoint names"
_OPTIONAL_TRUE = {"nargs": "?", "const": "true"}


def _parse_bool(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"must be true or false, got {text!r}")
    return text.lower() == "true"


class _StoreList(argparse.Action):
    """The action of `CommandParser.add_list_flag`."""

    def __init__(self, item_type: type, is_free_text: bool, **options: Any) -> None:
        super().__init__(nargs="+", metavar="N" if item_type is int else "X", **options)
        self.item_type, self.is_free_text = item_type, is_free_text

    def __call__(self, parser: Any, namespace: Any, words: Any, flag: Any = None) -> None:
        try:
            items = [self.item_type(item) for item in parse_list(words, self.is_free_text)]
        except ValueError as error:
            message = f"expected a list of {self.item_type.__name__}, got {' '.join(words)!r}"
            raise argparse.ArgumentError(self, message) from error
        if not items and self.default != []:
            raise argparse.ArgumentError(self, "expected at least one item")
        previous = getattr(namespace, self.dest) if self.is_free_text else None
        setattr(namespace, self.dest, [*(previous or ()), *items])


class CommandParser(argparse.ArgumentParser):
    """Accepts no abbreviations, raises `UsageError`, and suggests a flag for an unknown one.

    Attributes:
        flag_names: The flags that the help lists, without their dashes.
    """

    def __init__(self, command: str, **options: Any) -> None:
        self.flag_names: list[str] = []
        self._is_free_text: dict[str, bool] = {}  # by list flag
        super().__init__(f"pcaug {command}", allow_abbrev=False, **options)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        if options.get("help") != argparse.SUPPRESS:
            self.flag_names += [name[2:] for name in names if name.startswith("--")]
        return super().add_argument(*names, **options)

    def add_boolean_flag(self, name: str, help_text: str, default: bool = False) -> None:
        """Add the flag `--name`, which takes true or false. Without a value it means true."""
        self.add_argument(
            f"--{name}",
            type=_parse_bool,
            nargs="?",
            const=True,
            default=default,
            metavar="X",
            help=f"{help_text} ({str(default).lower()})",
        )

    def add_list_flag(
        self, name: str, item_type: type = str, is_free_text: bool = False, **options: Any
    ) -> None:
        """Add the flag `--name`, which takes a list in any form of `parse_list`.

        Repeating the flag extends a list of free text, and replaces any other. The list may be
        empty only if its default is.
        """
        action = partial(_StoreList, item_type=item_type, is_free_text=is_free_text)
        self.add_argument(f"--{name}", action=action, **options)
        self._is_free_text[f"--{name}"] = is_free_text

    def add_checkpoint_flags(self) -> None:
        """Add the flags that decide which classes a checkpoint may name."""
        self.add_argument("--import", type=import_module, metavar="X", help=_IMPORT_HELP)
        self.add_boolean_flag("trust_checkpoint", _TRUST_HELP)

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        words: list[str] = []
        for word in argv:
            is_free_text = self._is_free_text.get(words[-1]) if words else None
            if is_free_text is not None and len(parse_list([word], is_free_text)) > 1:
                words[-1] += f"={word}"  # The list is complete, so a path may follow.
            else:
                words.append(word)
        options, unknown = self.parse_known_intermixed_args(words)
        if unknown and unknown[0].startswith("-"):
            name = unknown[0].lstrip("-").partition("=")[0]
            raise create_unknown_flag_error(name, self.flag_names)
        if unknown:
            raise UsageError(f"{unknown[0]!r} follows no flag; --help lists the flags")
        return options

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


class _AppendArgument(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, text: Any, flag: Any = None) -> None:
        if isinstance(text, list):  # `Converter` decides whether a single word is a list.
            text = text[0] if len(text) == 1 else json.dumps(text, ensure_ascii=False)
        namespace.arguments = [*namespace.arguments, (self.dest, text)]


class _AppendItems(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, words: Any, flag: Any = None) -> None:
        if not (items := parse_list(words, is_free_text=True)):
            raise argparse.ArgumentError(self, "expected at least one item")
        namespace.arguments = [*namespace.arguments, *((f"{self.dest}+", item) for item in items)]


class SettingsParser(CommandParser):
    """Collects presets, files and settings as `arguments`, beside the flags that a command adds."""

    def __init__(self, command: str, options: Mapping[str, Option], summary: str) -> None:
        super().__init__(
            command,
            usage=f"pcaug {command} [--config PRESET_OR_FILE ...] [--FLAG VALUE ...]",
            description=f"{summary}\n\npresets:\n{format_preset_listing()}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self.set_defaults(arguments=[])
        self.add_setting("config", "-c", help="a preset or a YAML file; can be repeated")
        for name, option in options.items():
            is_list = option.is_appended or get_origin(option.type) is list
            text = " ".join(map(str, option.default or ())) if is_list else str(option.default)
            default = "" if option.default is None else f" ({text.lower()})"
            if option.type is bool:
                self.add_setting(name, help=option.help + default, **_OPTIONAL_TRUE)
            else:
                action = _AppendItems if option.is_appended else _AppendArgument
                nargs = "+" if is_list else None
                self.add_setting(name, help=option.help + default, action=action, nargs=nargs)
        self.add_setting("import", help=_IMPORT_HELP)
        self.add_setting("trust_checkpoint", help=f"{_TRUST_HELP} (false)", **_OPTIONAL_TRUE)
        for name, text in FREQUENT_SETTINGS.items():
            self.add_setting(name, help=text)

    def add_setting(self, name: str, *aliases: str, **options: Any) -> None:
        """Add a flag whose text is appended to `arguments`."""
        options.setdefault("action", _AppendArgument)
        self.add_argument(*aliases, f"--{name}", dest=name, metavar="X", **options)

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        # Nested names are validated later, against the classes that are chosen.
        names = {word[2:].partition("=")[0] for word in argv if word.startswith("--")}
        for name in names.difference(self.flag_names):
            if name.partition(".")[0] in SECTIONS:
                arity = {"nargs": "?", "const": ""} if name.endswith(".help") else {"nargs": "+"}
                self.add_setting(name, help=argparse.SUPPRESS, **arity)
        return super().parse(argv)


def parse_command_line(command: str, argv: Sequence[str], summary: str = "") -> CommandLine:
    """Return the `CommandLine` of one of the commands in `COMMAND_OPTIONS`."""
    parser = SettingsParser(command, COMMAND_OPTIONS[command], summary)
    parser.add_setting("print_config", nargs="?", const="", help="print the settings, and exit")
    arguments = parser.parse(argv).arguments
    if {"ckpt_path", "init_from"} <= {name for name, text in arguments if text != "null"}:
        raise UsageError("--ckpt_path resumes a run and --init_from starts a new one: give one")
    return CommandLine(arguments)
