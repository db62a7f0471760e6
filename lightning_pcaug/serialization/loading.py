"""Rebuilds a module, or only its generator, from a checkpoint."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, Protocol, runtime_checkable

import torch
from lightning.pytorch import LightningModule
from torch import nn

from lightning_pcaug.serialization.classes import (
    PACKAGE,
    get_argument_type,
    get_class_path,
    get_signatures,
    is_library_class,
)
from lightning_pcaug.serialization.hooks import count_forward_hooks
from lightning_pcaug.serialization.instantiation import instantiate, resolve_path
from lightning_pcaug.serialization.io import adapt_state_dict, read_checkpoint
from lightning_pcaug.serialization.metadata import (
    DATA_ATTRIBUTES,
    TRAINING_ONLY_ARGUMENTS,
    CheckpointMetadata,
    is_required,
    read_metadata,
    restore_networks,
)
from lightning_pcaug.serialization.overrides import (
    exclude_paths,
    set_attributes,
)


@runtime_checkable
class _RecordsSpecifications(Protocol):
    """`SerializableModule`, which this file cannot import."""

    def set_argument_specifications(self, specifications: Mapping[str, Any]) -> None: ...


class MissingComponent(nn.Module):
    """A placeholder for a component that only training calls. Calling it raises `ValueError`."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(format_missing_arguments([self.name]))


def format_missing_arguments(names: Iterable[str]) -> str:
    """Return the error message for arguments that a checkpoint cannot instantiate."""
    names = list(names)
    return (
        f"Cannot instantiate {' or '.join(names)} from the checkpoint. Call "
        f"load_from_checkpoint(path, {', '.join(f'{name}=...' for name in names)}), or pass "
        f"{' and '.join(f'--model.{name}' for name in names)}; the saved weights will be loaded."
    )


def load_module(
    source: Any,
    base: type[LightningModule] = LightningModule,
    arguments: Mapping[str, Any] | None = None,
    *,
    trust: bool = False,
    for_inference: bool = False,
    map_location: Any = "cpu",
    strict: bool = True,
    weights_only: bool = True,
) -> Any:
    """Instantiate the module in a checkpoint, and load its weights.

    The checkpoint must have been saved by one of this package's modules, or by `pcaug fit`.

    Args:
        source: A path, an fsspec URL, a file object or a loaded checkpoint.
        base: The expected class. The saved class must be this one, a subclass or a base class of
            it.
        arguments: Constructor arguments that replace the saved ones.
        trust: Whether to import and instantiate any class that the checkpoint names. This can run
            arbitrary code.
        for_inference: Whether a component that only training uses, such as a transform, is replaced
            by a placeholder if it cannot be instantiated.
        map_location: The device of the result.
        strict: Whether the keys of the `state_dict` must match exactly.
        weights_only: Whether to refuse pickled objects, which could run code.
    """
    checkpoint = read_checkpoint(source, weights_only)
    metadata = read_metadata(checkpoint)
    module = _build_module(metadata, base, arguments or {}, trust, for_inference)
    if for_inference:
        omitted = [n for n in TRAINING_ONLY_ARGUMENTS if _is_missing(getattr(module, n, None))]
        checkpoint["state_dict"] = exclude_paths(checkpoint["state_dict"], omitted)
    if isinstance(module, _RecordsSpecifications):
        module.set_argument_specifications(exclude_paths(metadata["arguments"], arguments or {}))
    else:
        restore_data_attributes(module, metadata)
        checkpoint["state_dict"] = adapt_state_dict(module, checkpoint["state_dict"])
    module.on_load_checkpoint(checkpoint)
    try:
        module.load_state_dict(checkpoint["state_dict"], strict=strict)
    except RuntimeError as error:
        details = " ".join(str(error).split())
        raise ValueError(f"The checkpoint's weights do not fit its module: {details}") from error
    return module.to(map_location) if isinstance(map_location, str | torch.device) else module


def _is_missing(component: Any) -> bool:
    modules = component.modules() if isinstance(component, nn.Module) else ()
    return any(isinstance(module, MissingComponent) for module in modules)


def restore_data_attributes(module: nn.Module, metadata: CheckpointMetadata) -> None:
    """Give a user's own module the training data's metadata, where it has no such attribute."""
    restore_networks(module, metadata)
    for name in DATA_ATTRIBUTES:
        if getattr(module, name, None) is None:
            setattr(module, name, metadata[name])


def resolve_module_class(metadata: CheckpointMetadata, base: type, trust: bool) -> type:
    """Return `base` if it is the saved class or extends it, else the saved subclass of `base`."""
    path = metadata["module_class"]
    for parent in base.__mro__:
        # A user's class may have moved, for example from a script into a package.
        may_have_moved = LightningModule in parent.__mro__[1:] and not is_library_class(parent)
        has_saved_name = path.endswith(f".{parent.__name__}") and not path.startswith(f"{PACKAGE}.")
        if get_class_path(parent) == path or (may_have_moved and has_saved_name):
            return base
    cls = resolve_path(path, "module", trust)
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise ValueError(f"The checkpoint's module is a {path}, which is not a {base.__name__}")
    return cls


def _build_module(
    metadata: CheckpointMetadata,
    base: type,
    given: Mapping[str, Any],
    trust: bool,
    for_inference: bool,
) -> Any:
    """Return the saved module without its weights, with the `given` arguments or attributes."""
    cls = resolve_module_class(metadata, base, trust)
    optional_names = TRAINING_ONLY_ARGUMENTS if for_inference else ()
    unserializable = exclude_paths(metadata["unserializable_arguments"], given)
    required = [n for n in exclude_paths(unserializable, optional_names) if unserializable[n]]
    if required:
        raise ValueError(format_missing_arguments(required))
    arguments: dict[str, Any] = {name: MissingComponent(name) for name in unserializable}
    skipped = list(given)
    for name, value in exclude_paths(metadata["arguments"], given).items():
        try:
            arguments[name] = instantiate(value, get_argument_type(cls, name), name, trust)
        except ValueError:
            if name not in optional_names:
                raise
            arguments[name] = MissingComponent(name)
            skipped.append(name)

    # A replaced submodule that the class constructs itself is assigned after construction.
    overridden = {path.partition(".")[0] for path in metadata["attribute_overrides"]}
    overridden -= {*metadata["arguments"], *metadata["unserializable_arguments"]}
    assigned = {name: v for name, v in given.items() if name in overridden and callable(v)}
    arguments |= exclude_paths(given, assigned)
    for parameter in get_signatures(cls)[0]:
        if parameter.default is parameter.empty and parameter.name not in arguments:
            raise ValueError(
                f"The checkpoint lacks the argument {parameter.name}, which {cls.__name__} requires"
            )
    module = cls(**arguments)
    for name, value in assigned.items():
        setattr(module, name, value)
    apply_overrides(module, metadata, skipped, trust, for_inference)
    return module


def apply_overrides(
    module: nn.Module,
    metadata: CheckpointMetadata,
    skipped: Iterable[str] = (),
    trust: bool = False,
    for_inference: bool = False,
) -> None:
    """Apply a checkpoint's attribute overrides and frozen parameters to a newly built `module`.

    Args:
        module: The module, built from the checkpoint's arguments.
        metadata: The checkpoint's metadata.
        skipped: The dotted paths that the user has set, at and below which nothing is applied.
        trust: As for `load_module`.
        for_inference: As for `load_module`.
    """
    skipped = [*skipped, *metadata["unserializable_arguments"]]
    overrides = exclude_paths(metadata["attribute_overrides"], skipped)
    for name in dict.fromkeys(path.partition(".")[0] for path in overrides):
        is_optional = for_inference and name in TRAINING_ONLY_ARGUMENTS
        selected = {p: o for p, o in overrides.items() if p.partition(".")[0] == name}
        try:
            if set_attributes(module, selected, trust):
                continue
        except ValueError:
            if not is_optional:
                raise
        if not is_optional and is_required(name, getattr(module, name, None)):
            raise ValueError(format_missing_arguments([name]))
        setattr(module, name, MissingComponent(name))
    frozen_names = set(metadata["frozen_parameters"])
    for name, parameter in module.named_parameters():
        if name in frozen_names:
            parameter.requires_grad_(False)
    _warn_of_missing_hooks(module, exclude_paths(metadata["forward_hook_counts"], skipped))


def _warn_of_missing_hooks(module: nn.Module, saved_counts: Mapping[str, int]) -> None:
    counts = count_forward_hooks(module)
    if paths := [path for path, count in saved_counts.items() if counts.get(path, 0) < count]:
        warnings.warn(
            f"{len(paths)} module(s), such as {paths[0] or 'the root'}, had forward hooks, which a "
            "checkpoint does not store. Register a hook again if it changes an input or output.",
            stacklevel=2,
        )


def load_generator(source: Any, generator: nn.Module | None, trust: bool) -> nn.Module:
    """Return a checkpoint's trained generator, with its weights in `generator` if that is given."""
    checkpoint = read_checkpoint(source)
    metadata = read_metadata(checkpoint)
    weights = {n: v for n, v in checkpoint["state_dict"].items() if n.startswith("generator.")}
    if not weights:
        raise ValueError("This checkpoint holds no generator")
    if generator is None:
        generator = _build_generator(metadata, trust)
    holder = nn.ModuleDict({"generator": generator})
    holder.load_state_dict(adapt_state_dict(holder, weights))
    restore_networks(holder, metadata)
    return generator


def _build_generator(metadata: CheckpointMetadata, trust: bool) -> nn.Module:
    holder: nn.Module | None = None
    unserializable = metadata["unserializable_arguments"]
    if metadata["generator"] is not None:
        generator = instantiate(metadata["generator"], nn.Module, "generator", trust)
        holder = nn.ModuleDict({"generator": generator})
    elif "generator" not in unserializable:  # a config specified it, or the module constructs it
        placeholders = {name: MissingComponent(name) for name in unserializable}
        unchanged = metadata | {"attribute_overrides": {}, "forward_hook_counts": {}}
        holder = _build_module(unchanged, nn.Module, placeholders, trust, for_inference=False)
    if holder is None or not set_attributes(holder, metadata["generator_overrides"], trust):
        raise ValueError(
            "Cannot instantiate the generator from the checkpoint: pass generator=..., an "
            "nn.Module into which its weights will be loaded"
        )
    return holder.get_submodule("generator")
