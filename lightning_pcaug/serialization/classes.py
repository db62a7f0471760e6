"""Import paths, constructor parameters and overridden methods of classes."""

import functools
import inspect
import sys
import typing
from collections.abc import Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import lightning_pcaug
from lightning_pcaug.annotations import quote_unresolved_annotations

PACKAGE = "lightning_pcaug"


def is_library_class(cls: type) -> bool:
    """Return whether `cls` is the class that this package exports under its name."""
    # Looking up an unknown name would import every subpackage, so try the imported ones first.
    imported = [value for value in vars(lightning_pcaug).values() if isinstance(value, ModuleType)]
    is_candidate = any(vars(module).get(cls.__name__) is cls for module in imported)
    return is_candidate and _find_export(cls.__name__) is cls


@functools.cache
def _find_export(name: str) -> Any:
    return getattr(lightning_pcaug, name, None)


def get_library_base(cls: type) -> type:
    """Return the first library class in the method resolution order of `cls`, else `object`."""
    return next(filter(is_library_class, cls.__mro__), object)


def is_overridden(subject: object, method_name: str, base: type) -> bool:
    """Return whether `subject`, a subclass or instance of `base`, replaces a method of `base`."""
    method = getattr(subject, method_name)
    return getattr(method, "__func__", method) is not getattr(base, method_name)


def get_class_path(cls: type) -> str:
    """Return the import path of a class or function. A library class has its public path."""
    module_name = PACKAGE if is_library_class(cls) else cls.__module__
    return f"{module_name}.{cls.__qualname__}"


def find_imported(path: str) -> Any:
    """Return the object at `path` if its module is already imported, else `None`."""
    module_name, _, name = path.rpartition(".")
    module = sys.modules.get(module_name)
    return None if module is None else vars(module).get(name)


@functools.cache
def get_signatures(cls: type) -> list[list[inspect.Parameter]]:
    """Return the parameters of `cls.__init__`, then of each parent that `**kwargs` reaches."""
    quote_unresolved_annotations(cls)
    signatures = []
    for parent in cls.__mro__:
        if "__init__" in vars(parent):
            _, *parameters = inspect.signature(vars(parent)["__init__"]).parameters.values()
            signatures.append(
                [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            )
            if not any(p.kind is p.VAR_KEYWORD for p in parameters):
                break
    return signatures


def get_parameters(cls: type) -> Mapping[str, inspect.Parameter]:
    """Return the named parameters of the constructor, including those that `**kwargs` reaches."""
    parameters: dict[str, inspect.Parameter] = {}
    for signature in get_signatures(cls):
        for parameter in signature:
            parameters.setdefault(parameter.name, parameter)
    return parameters


def get_argument_type(cls: type, name: str) -> Any:
    """Return the type that the nearest constructor declares for the argument `name`, else `Any`."""
    quote_unresolved_annotations(cls)
    for parent in cls.__mro__:
        if "__init__" not in vars(parent):
            continue
        constructor = inspect.unwrap(vars(parent)["__init__"])
        if name in getattr(constructor, "__annotations__", {}):
            # Evaluated alone, since another parameter's annotation may name an undefined type.
            holder = SimpleNamespace(__annotations__={name: constructor.__annotations__[name]})
            try:
                return typing.get_type_hints(holder, constructor.__globals__)[name]
            except (NameError, TypeError):
                continue
    return Any
