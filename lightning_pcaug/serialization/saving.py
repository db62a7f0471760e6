"""Serializes a module's arguments, and finds its attribute overrides, for a checkpoint."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from lightning_pcaug.internals import get_forward_hooks
from lightning_pcaug.serialization.classes import get_argument_type, is_library_class
from lightning_pcaug.serialization.instantiation import instantiate
from lightning_pcaug.serialization.overrides import OverrideFinder, exclude_paths
from lightning_pcaug.serialization.specification import SerializationError, serialize, try_serialize
from lightning_pcaug.serialization.structure import get_children


def serialize_arguments(
    arguments: Mapping[str, Any], specifications: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the `arguments` that can be serialized, or that have an entry in `specifications`."""
    serialized = {}
    for name, value in arguments.items():
        try:
            serialized[name] = serialize(value)
        except SerializationError:
            if name in specifications:
                serialized[name] = specifications[name]
    return serialized


def find_overrides(
    module: nn.Module,
    arguments: Mapping[str, Any],
    serialized: Mapping[str, Any],
    finder: OverrideFinder,
) -> dict[str, Any]:
    """Return the metadata entries that hold attribute overrides.

    Args:
        module: The module to save.
        arguments: Its constructor's arguments.
        serialized: The result of `serialize_arguments` for them.
        finder: The module's own, which keeps the references between calls.
    """
    cls, unserializable = type(module), exclude_paths(arguments, serialized)

    def build_reference() -> nn.Module:
        values = {
            name: instantiate(value, get_argument_type(cls, name), name, trust=True)
            for name, value in serialized.items()
        }
        for name, value in unserializable.items():
            # A user's constructor may modify the network that it is given.
            values[name] = value if is_library_class(cls) else _copy_modules(value)
        return cls(**values)

    reference = finder.get_reference([serialized, list(unserializable)], build_reference)
    overrides = exclude_paths(finder.compare(module, reference), unserializable)
    generator = get_children(module).get("generator")
    if generator is None or try_serialize(generator) is None:
        generator_overrides = {p: o for p, o in overrides.items() if p.split(".")[0] == "generator"}
    else:
        generator_overrides = finder.compare_child(generator, None, "generator")
        if "component" in generator_overrides["generator"]:  # the entry `generator` holds it
            del generator_overrides["generator"]
    return {"attribute_overrides": overrides, "generator_overrides": generator_overrides}


def _copy_modules(value: Any) -> Any:
    """Return `value` with a deep copy on the CPU in place of each module."""
    if type(value) in (list, tuple):
        return type(value)(map(_copy_modules, value))
    if not isinstance(value, nn.Module):
        return value
    # A hook may refer to the trainer, and a cached activation cannot be copied.
    memo: dict[int, Any] = {}
    for module in value.modules():
        memo |= {id(hook): hook for hook in get_forward_hooks(module)}
        memo |= {id(v): v.detach() for v in vars(module).values() if isinstance(v, Tensor)}
    return copy.deepcopy(value, memo).cpu()
