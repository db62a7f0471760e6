"""The structure of a module: what decides its behaviour, apart from the values of its weights."""

import functools
import hashlib
import inspect
import json
from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch import nn

from lightning_pcaug.internals import (
    get_forward_hooks,
    get_submodules,
    is_converted_norm,
    unwrap_compiled,
)
from lightning_pcaug.serialization.specification import (
    SCALAR_TYPES,
    Serializable,
    find_modules,
    iterate_modules,
    summarize,
    try_serialize,
)

_MAX_LIST_LENGTH = 64


@dataclass(frozen=True)
class Structure:
    """A module's settings and submodules, without its weights."""

    class_name: str
    arguments: Any
    weight_shapes: list[tuple[Any, ...]]
    settings: dict[str, Any]
    hook_count: int
    children: dict[str, "Structure"]


def get_structure(module: nn.Module) -> Structure:
    """Return the structure of `module` as plain data, which does not keep `module` alive."""
    return Structure(
        type(module).__qualname__,
        _get_arguments(module),
        _get_weight_shapes(module),
        {name: _summarize_setting(value) for name, value in get_attributes(module).items()},
        len(get_forward_hooks(module)),
        {name: get_structure(child) for name, child in get_children(module).items()},
    )


def is_replaced(module: nn.Module, reference: Structure) -> bool:
    """Return whether `module` differs from `reference` by more than assignments can restore."""
    return (
        (type(module).__qualname__ != reference.class_name and not is_converted_norm(module))
        or _get_arguments(module) != reference.arguments
        or _get_weight_shapes(module) != reference.weight_shapes
        or not reference.children.keys() <= get_submodules(module).keys() | vars(module).keys()
    )


def is_changed(value: Any, expected: Any) -> bool:
    """Return whether an attribute's `value` differs from its entry in `Structure.settings`."""
    # This is how a LightningCLI passes the factory that the reference got from the same config.
    if isinstance(value, functools.partial) and value.args and isinstance(expected, dict):
        return False
    return repr(_summarize_setting(value)) != repr(expected)  # unlike `!=`, equates two NaNs


def _get_arguments(module: nn.Module) -> Any:
    return try_serialize(module) if isinstance(module, Serializable) else None


def _get_weight_shapes(module: nn.Module) -> list[tuple[Any, ...]]:
    return [(name, *weight.shape) for name, weight in module.named_parameters(recurse=False)]


def get_children(module: nn.Module) -> dict[str, nn.Module]:
    """Return the direct submodules by name, without `torch.compile` wrappers."""
    return {
        n: unwrap_compiled(child)
        for n, child in get_submodules(module).items()
        if child is not None
    }


def get_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the public attributes that hold scalars, callables or short lists of them."""
    classes = type(module).__mro__
    skipped = {name for cls in classes for name in vars(cls).get("run_time_attributes", ())}
    settings = {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("_") and name != "training" and name not in skipped
        if _is_setting(value) and not _is_wrapped_method(module, name)
    }
    return settings | {
        name: None for name, child in get_submodules(module).items() if child is None
    }


def _is_setting(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) <= _MAX_LIST_LENGTH and all(map(_is_setting, value))
    return value is None or isinstance(value, (*SCALAR_TYPES, Enum)) or callable(value)


def _is_wrapped_method(module: nn.Module, name: str) -> bool:
    """Return whether an attribute only wraps the method of its name, as DDP and compilers do."""
    value, method = vars(module)[name], getattr(type(module), name, None)
    if not (inspect.isroutine(value) and inspect.isroutine(method)):
        return False
    inner = inspect.unwrap(value)
    return getattr(inner, "__func__", inner) is inspect.unwrap(method)


def _summarize_setting(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_summarize_setting(item) for item in value]
    if isinstance(value, Enum):
        return str(value)
    # A module in a list is compared under the path at which it is registered.
    return type(unwrap_compiled(value)).__qualname__ if find_modules(value) else summarize(value)


def compute_digest(value: Any) -> str:
    """Hash the classes and settings of a module, or a function's name. Checkpoints store this."""
    layout = []
    for path, module in iterate_modules(value):
        settings = {n: v for n, v in get_attributes(module).items() if not isinstance(v, nn.Module)}
        settings |= {
            "_weights": _get_weight_shapes(module),
            "_hooks": len(get_forward_hooks(module)),
        }
        layout.append((path, type(module).__name__, summarize(settings)))
    text = json.dumps(layout or summarize(value), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
