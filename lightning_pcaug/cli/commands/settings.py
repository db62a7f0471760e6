"""The flags that print settings and exit: `--print_config` and `--model.help CLASS`."""

import textwrap

import docstring_parser
import yaml
from lightning.pytorch import Trainer

from lightning_pcaug.config.classes import (
    NOT_PLAIN,
    Parameter,
    find_class,
    format_type,
    get_flag_parameters,
)
from lightning_pcaug.config.command_line import CommandLine
from lightning_pcaug.config.configuration import Configuration
from lightning_pcaug.config.errors import UsageError
from lightning_pcaug.config.options import WandbSettings


def print_config(command: str, command_line: CommandLine) -> None:
    config = Configuration(command, command_line, build=False).config
    print(yaml.safe_dump(config, sort_keys=False), end="")


def print_class_help(name: str, class_name: str) -> None:
    """Print the flags of the setting `name`, when its class is `class_name`."""
    cls = {"trainer": Trainer, "wandb": WandbSettings}.get(name)
    if not (cls or class_name):
        raise UsageError(f"--{name}.help needs a class, such as --model.help CutMixModule")
    try:
        cls = cls or find_class(class_name, (object,))
    except LookupError as error:
        raise UsageError(f"--{name}.help: {error}") from error
    descriptions = {
        parameter.arg_name: parameter.description
        for parent in reversed(cls.__mro__)
        for documented in (parent, vars(parent).get("__init__"))
        for parameter in docstring_parser.parse(documented.__doc__ or "").params
    }
    print(f"The flags of {cls.__name__}:")
    for key, parameter in get_flag_parameters(cls).items():
        print(f"\n  --{name}.{key}  {format_type(parameter.type)} {_format_default(parameter)}")
        if text := " ".join((descriptions.get(key) or "").split()):
            print(textwrap.indent(textwrap.fill(text, 92), " " * 6))


def _format_default(parameter: Parameter) -> str:
    default = parameter.default
    if parameter.is_required:
        return "(required)"
    if isinstance(default, dict):
        default = default.get("class_path", default)
    return "(optional)" if default is NOT_PLAIN else f"(default: {default})"
