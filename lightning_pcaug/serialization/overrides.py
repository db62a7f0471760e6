"""Attribute overrides: the differences between a module and a newly instantiated reference."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from typing import Any, TypedDict

import numpy as np
import torch
from torch import nn

from lightning_pcaug.internals import get_submodules
from lightning_pcaug.serialization.instantiation import instantiate
from lightning_pcaug.serialization.paths import join_path
from lightning_pcaug.serialization.specification import (
    iterate_modules,
    summarize,
    try_serialize,
)
from lightning_pcaug.serialization.structure import (
    Structure,
    compute_digest,
    get_attributes,
    get_children,
    get_structure,
    is_changed,
    is_replaced,
)


class AttributeOverride(TypedDict, total=False):
    """One changed attribute. Exactly one key is present.

    Attributes:
        value: The new value, as plain data.
        component: The specification of the new submodule.
        digest: A hash of a value that has no specification, and so cannot be restored.
    """

    value: Any
    component: dict[str, Any]
    digest: str


type Overrides = dict[str, AttributeOverride]


class OverrideFinder:
    """Compares a module with reference instances, each built once and kept as its `Structure`.

    Attributes:
        hook_counts: By path, the number of forward hooks that are part of the network.
    """

    def __init__(self) -> None:
        self.hook_counts: dict[str, int] = {}
        self._references: dict[str, Structure] = {}

    def get_reference(self, specification: Any, build: Callable[[], nn.Module]) -> Structure:
        """Return the structure of `build()`, which is called once for each `specification`."""
        key = repr(specification)
        if key not in self._references:
            with _fork_rng():
                self._references[key] = get_structure(build())
        return self._references[key]

    def compare(self, module: nn.Module, reference: Structure, path: str = "") -> Overrides:
        """Return the overrides that turn `reference` into `module`, which is at `path`."""
        overrides: Overrides = {}
        deleted_children = reference.children.keys() - get_submodules(module).keys()
        for name, value in (dict.fromkeys(deleted_children) | get_attributes(module)).items():
            if name not in reference.settings or is_changed(value, reference.settings[name]):
                overrides[join_path(path, name)] = _override_value(value)
        for name, child in get_children(module).items():
            expected = reference.children.get(name)
            overrides |= self.compare_child(child, expected, join_path(path, name))
        return overrides

    def compare_child(self, module: nn.Module, reference: Structure | None, path: str) -> Overrides:
        """As `compare`, for a submodule that may be new (`reference=None`) or a replacement."""
        overrides: Overrides = {}
        if reference is None or is_replaced(module, reference):
            if (specification := try_serialize(module)) is None:
                return {path: {"digest": compute_digest(module)}}
            overrides[path] = {"component": specification}
            build = functools.partial(instantiate, specification, nn.Module, path, trust=True)
            reference = self.get_reference(specification, build)
        if is_replaced(module, reference) or self.hook_counts.get(path, 0) > reference.hook_count:
            return {path: {"digest": compute_digest(module)}}
        return overrides | self.compare(module, reference, path)


@contextlib.contextmanager
def _fork_rng() -> Iterator[None]:
    """Restore the global random state of torch, NumPy and Python, also after an exception."""
    numpy_state, python_state = np.random.get_state(), random.getstate()  # noqa: NPY002
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        np.random.set_state(numpy_state)  # noqa: NPY002
        random.setstate(python_state)


def _override_value(value: Any) -> AttributeOverride:
    items = value if isinstance(value, list | tuple) else [value]
    if any(callable(item) or isinstance(item, Enum) for item in items):
        return {"digest": compute_digest(value)}
    return {"value": summarize(value)}


def set_attributes(root: nn.Module, overrides: Overrides, trust: bool) -> bool:
    """Apply `overrides` to `root`, and return whether all of them could be restored."""
    # A parent precedes its children, and digests are compared after all assignments.
    for path in sorted(overrides, key=lambda path: ("digest" in overrides[path], path)):
        override = overrides[path]
        owner_path, _, name = path.rpartition(".")
        owner = dict(iterate_modules(root)).get(owner_path)
        if owner is None or name.startswith("_") or callable(getattr(type(owner), name, None)):
            return False
        current = getattr(owner, name, None)
        if "component" in override:
            setattr(owner, name, instantiate(override["component"], nn.Module, path, trust))
        elif "value" in override:
            is_tuple = isinstance(current, tuple) and isinstance(override["value"], list)
            setattr(owner, name, tuple(override["value"]) if is_tuple else override["value"])
        elif compute_digest(current) != override["digest"]:
            return False
    return True


def exclude_paths[T](entries: Mapping[str, T], paths: Iterable[str]) -> dict[str, T]:
    """Return the `entries` whose dotted key is not at or below one of `paths`."""
    prefixes = tuple(f"{path}." for path in paths)
    return {key: value for key, value in entries.items() if not f"{key}.".startswith(prefixes)}
