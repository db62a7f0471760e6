"""Converts networks, transforms and optimizers to `{class_path, init_args}` specifications."""

import functools
import inspect
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, ClassVar, Self

from torch import nn

from lightning_pcaug.annotations import quote_unresolved_annotations
from lightning_pcaug.internals import get_submodules, unwrap_compiled
from lightning_pcaug.serialization.classes import (
    find_imported,
    get_class_path,
    get_parameters,
    get_signatures,
    is_library_class,
)
from lightning_pcaug.serialization.paths import join_path

SCALAR_TYPES = (bool, int, float, str)
# These store each constructor argument under its own name, except for the bias.
_TORCH_LAYERS = (nn.Linear, nn.Dropout, nn.Identity, nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU)


class SerializationError(Exception):
    """The value cannot be instantiated from plain data."""


class Serializable:
    """Records its constructor's arguments, so that a checkpoint can instantiate it again.

    Attributes:
        run_time_attributes: Attributes that a run sets, and that a checkpoint does not store as
            overrides. The names that base classes list also apply.
    """

    run_time_attributes: ClassVar[tuple[str, ...]] = ()
    _init_args: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        parameters = get_parameters(cls).values()
        names = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
        vars(instance)["_init_args"] = dict(zip(names, args, strict=False)) | kwargs
        return instance

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        quote_unresolved_annotations(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        old = get_submodules(self).get(name, vars(self).get(name))  # type: ignore[arg-type]
        super().__setattr__(name, value)
        # A wrapper keeps the old value in use, and may be the constructor's own work.
        if callable(old) and not any(old is module for _, module in iterate_modules(value)):
            candidates = [name] if name in self._init_args else list(self._init_args)
            for argument_name in candidates:
                if self._init_args[argument_name] is old:
                    self._replace_argument(argument_name, value)

    def _replace_argument(self, name: str, value: Any) -> None:
        """Record `value` as the argument `name`, so that the previous one can be freed."""
        self._init_args = self._init_args | {name: value}

    def get_init_args(self) -> dict[str, Any]:
        """Return the constructor's arguments, with its defaults, which a release might change."""
        cls: type = type(self)
        # A user's class may pass other values to its parent, so only its own defaults are certain.
        signature = (
            get_parameters(cls).values() if is_library_class(cls) else get_signatures(cls)[0]
        )
        return {p.name: p.default for p in signature if p.default is not p.empty} | self._init_args

    def get_settings(self) -> dict[str, Any]:
        """Return the arguments for display: a scalar attribute of the same name takes priority."""
        arguments, settings = self.get_init_args(), {}
        for name in [*get_parameters(type(self)), *arguments]:
            if isinstance(vars(self).get(name), SCALAR_TYPES):
                settings[name] = vars(self)[name]
            elif name in arguments:
                settings[name] = arguments[name]
        return settings

    def format_settings(self) -> str:
        """Return `name=value, ...` for `extra_repr`, without submodules, which torch prints."""
        settings = self.get_settings().items()
        return ", ".join(f"{n}={v!r}" for n, v in settings if v is not None and not find_modules(v))


def find_modules(value: Any) -> list[nn.Module]:
    """Return `value` if it is a module, or the modules in it if it is a list or tuple."""
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, nn.Module)]


def iterate_modules(root: Any, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield each module in `root` with its dotted path, without `torch.compile` wrappers."""
    if isinstance(root, nn.Module):
        root = unwrap_compiled(root)
        yield path, root
        for name, child in get_submodules(root).items():
            yield from iterate_modules(child, join_path(path, name))


def serialize(value: Any) -> Any:
    """Return `value` as plain data from which `instantiate` rebuilds it.

    Raises:
        SerializationError: `value` holds an object that has no specification.
    """
    return _convert_to_plain(value, strict=True)


def try_serialize(value: Any) -> Any:
    """Return the specification of `value`, or `None` if it has none."""
    try:
        return serialize(value)
    except SerializationError:
        return None


def summarize(value: Any) -> Any:
    """Return `value` as plain data for a log. An object without a specification gives its name."""
    return _convert_to_plain(value, strict=False)


def _convert_to_plain(value: Any, strict: bool) -> Any:
    value = unwrap_compiled(value)
    if value is None or type(value) in SCALAR_TYPES:
        return value
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, list | tuple):
        return [_convert_to_plain(item, strict) for item in value]
    if isinstance(value, dict):
        return {
            _convert_to_plain(key, strict): _convert_to_plain(item, strict)
            for key, item in value.items()
        }
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        return value.item()
    cls, arguments = _get_constructor_call(value, strict)
    if cls is not None and (not strict or _is_importable(cls)):
        return {
            "class_path": get_class_path(cls),
            "init_args": _convert_to_plain(arguments, strict),
        }
    name = get_class_path(value if hasattr(value, "__qualname__") else type(value))
    if strict:
        raise SerializationError(f"{name} cannot be instantiated from plain data")
    return name


def _get_constructor_call(value: Any, strict: bool) -> tuple[type | None, dict[str, Any]]:
    """Return the class and arguments of an instance or a factory; the class is None if unknown."""
    if isinstance(value, Serializable):
        return type(value), value.get_init_args() if strict else value.get_settings()
    if isinstance(value, functools.partial) and isinstance(value.func, type) and not value.args:
        return value.func, value.keywords
    if isinstance(value, type):
        return value, {}
    if type(value) in _TORCH_LAYERS:
        names = inspect.signature(type(value)).parameters.keys() & vars(value).keys()
        arguments = {name: getattr(value, name) for name in sorted(names)}
        if isinstance(value, nn.Linear):
            arguments["bias"] = value.bias is not None
        return type(value), arguments
    return None, {}


def _is_importable(cls: type) -> bool:
    """Return whether another process could import `cls`, which excludes a script's classes."""
    path = get_class_path(cls)
    is_in_script = path.startswith(("__main__.", "__mp_main__."))
    return is_library_class(cls) or (find_imported(path) is cls and not is_in_script)
