"""Builds objects from `{class_path, init_args}` specifications, as their declared types permit."""

import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from enum import Enum
from pathlib import PurePath
from typing import Any, NoReturn

from torch import optim

from lightning_pcaug.serialization.classes import (
    PACKAGE,
    find_imported,
    get_argument_type,
    get_class_path,
)
from lightning_pcaug.serialization.declared_types import DeclaredType
from lightning_pcaug.serialization.paths import join_path

# A checkpoint may name the classes that these namespaces export.
_PUBLIC_NAMESPACES = (
    PACKAGE,
    "torch.nn",
    "torch.optim.lr_scheduler",
    "torch.optim",
    "lightning.pytorch.callbacks",
    "lightning.pytorch.cli",
)
# This package imports these itself, so their being imported does not mean that the user named them.
_DEPENDENCIES = sys.stdlib_module_names | {
    *("torch", "torchmetrics", "lightning", "lightning_fabric", "pytorch_lightning", "wandb"),
    *("numpy", "scipy", "h5py", "trimesh", "matplotlib", "jsonargparse", "fsspec", "yaml"),
}


def instantiate(value: Any, declared_type: Any = Any, name: str = "", trust: bool = False) -> Any:
    """Return the object that the plain data `value` specifies. Other objects are returned as is.

    A string stays a string wherever `declared_type` admits one, and is never parsed.

    Args:
        value: Plain data, with `{class_path, init_args}` specifications at any depth.
        declared_type: The annotation of the argument. `Callable[..., X]` gives a factory of `X`.
        name: The dotted name of the argument, for error messages.
        trust: Import and instantiate any class that `value` names.

    Raises:
        ValueError: `value` names a class that is not permitted, or that cannot be instantiated.
    """
    if not trust:
        validate_specification(value, declared_type, name)
    return _Instantiator(trust).convert(value, declared_type, name)


def validate_specification(value: Any, declared_type: Any, name: str) -> None:
    """Raise `ValueError` unless `instantiate` accepts `value` without `trust`. Builds nothing."""
    _Instantiator(trust=False, dry_run=True).convert(value, declared_type, name)


def resolve_path(path: str, name: str, trust: bool) -> Any:
    """Return the class or function at `path`. Only with `trust` is the user's code imported."""
    found = find_imported(path)
    # A class of this package is found by its name alone, so that its file may move.
    if path.startswith(f"{PACKAGE}.") or path.rpartition(".")[0] in _PUBLIC_NAMESPACES:
        found = _find_public_class(path) or found
    if found is None and trust:
        try:
            return pkgutil.resolve_name(path)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"Cannot import {path} for {name}: {error}") from error
    if trust:
        return found
    if not (inspect.isclass(found) or inspect.isfunction(found)):
        _raise_untrusted(
            name,
            f"names {path}, which is not imported. If it is yours, import its module first (on "
            "the command line, --import MODULE), or call load_from_checkpoint on that class",
        )
    # A user's module may merely have imported the object from a library.
    origin = get_class_path(found)  # type: ignore[arg-type]
    if origin.partition(".")[0] in _DEPENDENCIES and _find_public_class(origin) is not found:
        _raise_untrusted(
            name, f"names {origin}, which is not a layer, optimizer, scheduler or callback"
        )
    return found


def _find_public_class(path: str) -> type | None:
    """Look up the last component of `path` in the public namespace that it starts with."""
    for namespace in _PUBLIC_NAMESPACES:
        if path.startswith(f"{namespace}."):
            found = getattr(importlib.import_module(namespace), path.rpartition(".")[2], None)
            return found if isinstance(found, type) else None
    return None


def _raise_untrusted(name: str, reason: str) -> NoReturn:
    raise ValueError(
        f"The checkpoint's {name} {reason}. Instantiating it could run arbitrary code: if you "
        "trust the file, pass trust=True, or --trust_checkpoint true on the command line."
    )


@dataclass(frozen=True)
class _Instantiator:
    trust: bool
    dry_run: bool = False

    def convert(self, value: Any, annotation: Any, name: str) -> Any:
        declared = DeclaredType(annotation)
        if type(value) is str:
            return self._convert_string(value, declared, name)
        if type(value) in (list, tuple):
            items = [self.convert(item, declared.get_item_type(), name) for item in value]
            containers = [cls for cls in (type(value), tuple, set) if declared.admits(cls)]
            return containers[0](items) if containers else type(value)(items)
        if type(value) is not dict:
            return value
        if "class_path" in value and not declared.is_dict():
            return self._convert_specification(value, declared, name)
        for cls in declared.classes:
            if is_dataclass(cls):
                return self._call_constructor(cls, self._convert_arguments(cls, value, name), name)
        item_type = declared.get_item_type()
        return {k: self.convert(v, item_type, f"{name}.{k}") for k, v in value.items()}

    def _convert_string(self, text: str, declared: DeclaredType, name: str) -> Any:
        if declared.admits(str) or text in declared.get_literals():
            return text
        for cls in declared.classes:
            if issubclass(cls, Enum) and text in cls.__members__:
                return cls[text]
            if issubclass(cls, PurePath):
                return cls(text)
        # In a config file, a bare import path stands for a function or a class without arguments.
        if not declared.is_callable():
            return text
        found = resolve_path(text, name, self.trust)
        if isinstance(found, type):
            return self._convert_specification({"class_path": text}, declared, name)
        if not self.trust and Callable not in declared.classes:
            _raise_untrusted(
                name, f"names the function {text}, which its declared type does not admit"
            )
        return found

    def _convert_specification(
        self, value: dict[str, Any], declared: DeclaredType, name: str
    ) -> Any:
        cls = resolve_path(str(value["class_path"]), name, self.trust)
        sections = [value.get("init_args") or {}, value.get("dict_kwargs") or {}]
        if not isinstance(cls, type) or not all(isinstance(s, dict) for s in sections):
            raise ValueError(f"{name} must have a class as class_path, and a dict as init_args")
        is_factory = declared.admits_factory(cls)
        if not (self.trust or is_factory or declared.admits_component(cls)):
            _raise_untrusted(
                name, f"names {get_class_path(cls)}, which its declared type does not admit"
            )
        arguments = self._convert_arguments(cls, sections[0] | sections[1], name)
        # An optimizer or scheduler cannot exist before the parameters do, whatever its annotation.
        if is_factory or issubclass(cls, optim.Optimizer | optim.lr_scheduler.LRScheduler):
            return functools.partial(cls, **arguments) if arguments else cls
        return self._call_constructor(cls, arguments, name)

    def _convert_arguments(self, cls: type, values: dict[str, Any], name: str) -> dict[str, Any]:
        for key in getattr(cls, "trusted_only_arguments", ()):
            if values.get(key) and not self.trust:
                _raise_untrusted(join_path(name, key), "would open another file")
        return {
            key: self.convert(value, get_argument_type(cls, key), join_path(name, key))
            for key, value in values.items()
        }

    def _call_constructor(self, cls: type, arguments: dict[str, Any], name: str) -> Any:
        try:
            return object() if self.dry_run else cls(**arguments)
        except TypeError as error:
            raise ValueError(f"Cannot instantiate {cls.__name__} for {name}: {error}") from error
