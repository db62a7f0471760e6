"""Finds the classes that settings name, and the parameters that those classes accept."""

import functools
import inspect
import pkgutil
import sys
import typing
import warnings
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from datetime import timedelta
from enum import Enum
from os import PathLike
from pathlib import PurePath
from typing import Any, NamedTuple, get_args, get_origin

import yaml
from jsonargparse import ArgumentParser, Namespace

import lightning_pcaug
from lightning_pcaug.annotations import quote_unresolved_annotations
from lightning_pcaug.serialization import classes as signatures
from lightning_pcaug.serialization.declared_types import DeclaredType
from lightning_pcaug.serialization.instantiation import instantiate

# A setting of one of these types holds a value, and not a class name.
_VALUE_TYPES = (
    *(int, float, str, bytes, type(None), list, tuple, set, dict),
    *(PurePath, PathLike, Enum, timedelta),
)
# In place of a default that `config.yaml` cannot state, such as a lambda or an instance.
NOT_PLAIN = object()


class Parameter(NamedTuple):
    """A constructor parameter, with its default as plain data."""

    type: Any
    default: Any
    is_required: bool = False


@functools.cache
def get_flag_parameters(cls: type, skipped_count: int = 0) -> dict[str, Parameter]:
    """Return the parameters that LightningCLI would offer for `cls`, also through `**kwargs`.

    Args:
        cls: The class.
        skipped_count: The number of leading parameters that the caller passes, such as `params`.
    """
    quote_unresolved_annotations(cls)
    parser = ArgumentParser(exit_on_error=False)
    skip: set[str | int] | None = {skipped_count} if skipped_count else None
    names = parser.add_class_arguments(cls, fail_untyped=False, skip=skip)
    defaults = parser.get_defaults()
    declared, parameters = signatures.get_parameters(cls), {}
    for name in (name.partition(".")[0] for name in names):
        declared_type = signatures.get_argument_type(cls, name)
        default = _dump_default(parser, name, defaults.get(name))
        if type(default) is int and declared_type is float:  # as a config.yaml is read back
            default = float(default)
        if isinstance(default, str) and not _is_instantiated_as(
            default, declared_type, defaults[name]
        ):
            default = NOT_PLAIN
        is_required = name in declared and declared[name].default is inspect.Parameter.empty
        parameters[name] = Parameter(declared_type, default, is_required)
    return parameters


def _dump_default(parser: ArgumentParser, name: str, default: object) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # about a default that is not plain
            return dump_namespace(parser, Namespace({name: default})).get(name)
    except yaml.YAMLError:  # not of the declared type, such as an enum member for `str`
        return NOT_PLAIN


def _is_instantiated_as(text: str, declared_type: Any, value: object) -> bool:
    """Return whether `text`, such as an enum member's name, is instantiated as `value`."""
    try:
        return instantiate(text, declared_type, trust=True) == value
    except ValueError:
        return False


def dump_namespace(parser: ArgumentParser, namespace: Any) -> dict[str, Any]:
    """Return what `parser` parsed as plain data."""
    return yaml.safe_load(parser.dump(namespace, skip_unset=False, skip_validation=True)) or {}


def get_base_classes(declared_type: Any) -> dict[type, int]:
    """Return the base classes of the components that `declared_type` accepts.

    Each maps to the number of arguments that the caller supplies later, which is 1 for the
    optimizer of a `Callable[[Iterable], Optimizer]`.
    """
    bases: dict[type, int] = {}
    for member in DeclaredType(declared_type).members:
        if Callable in (member, get_origin(member)):
            inputs, output = get_args(member) or (..., Any)
            input_count = len(inputs) if isinstance(inputs, list) else 0
            bases |= dict.fromkeys(get_base_classes(output), input_count)
            bases[Callable] = 0  # type: ignore[index]
        elif isinstance(member, type) and not _is_value_type(member):
            bases[object if typing.Protocol in member.__bases__ else member] = 0
    return bases


def _is_value_type(cls: type) -> bool:
    return cls is Any or issubclass(cls, _VALUE_TYPES) or is_dataclass(cls)


def find_class(name: str, bases: tuple[type, ...]) -> type:
    """Return the subclass of `bases` that the user calls `name`. Raises `LookupError` if none.

    A short name is that of one of this package's classes, or else of an imported subclass.
    """
    if "." in name:
        try:
            candidates = {pkgutil.resolve_name(name)}
        except (ImportError, AttributeError, ValueError) as error:
            raise LookupError(f"cannot import {name}: {error}") from error
    elif name[:1].isupper() and hasattr(lightning_pcaug, name):
        candidates = {getattr(lightning_pcaug, name)}
    else:
        searched = [base for base in bases if base not in (object, Callable)]
        candidates = {c for base in searched for c in _list_subclasses(base) if c.__name__ == name}
    classes = {c for c in candidates if isinstance(c, type) and issubclass(c, bases)}
    # A subclass that has its parent's name does not make the name ambiguous.
    classes = {cls for cls in classes if classes.isdisjoint(cls.__mro__[1:])}
    if len(classes) > 1:
        raise LookupError(
            f"{name} can mean {' or '.join(sorted(map(get_shortest_import_path, classes)))}"
        )
    if not classes:
        expected = " or ".join(base.__name__ for base in bases)
        raise LookupError(f"{name} is not the name or import path of a subclass of {expected}")
    return classes.pop()


def _list_subclasses(cls: type) -> Iterator[type]:
    yield cls
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield from _list_subclasses(subclass)


def get_shortest_import_path(cls: type) -> str:
    """Return the shortest import path of `cls`, such as `torch.optim.Adam`."""
    segments = cls.__module__.split(".")
    for end in range(1, len(segments)):
        package = ".".join(segments[:end])
        if getattr(sys.modules.get(package), cls.__name__, None) is cls:
            return f"{package}.{cls.__name__}"
    return f"{cls.__module__}.{cls.__qualname__}"


def format_type(declared_type: Any) -> str:
    """Return `declared_type` as it would be written in a signature, without module names."""
    members = DeclaredType(declared_type).members
    if len(members) > 1:
        return " | ".join(map(format_type, members))
    if declared_type is type(None):
        return "null"
    if isinstance(declared_type, list):
        return f"[{', '.join(map(format_type, declared_type))}]"
    name = getattr(declared_type, "__name__", repr(declared_type))
    arguments = list(get_args(declared_type))
    return f"{name}{format_type(arguments)}" if arguments else name
