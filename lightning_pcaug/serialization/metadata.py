"""The entry that this package adds to a Lightning checkpoint."""

from collections.abc import Mapping
from typing import Any, Final, TypedDict, cast

from torch import nn

from lightning_pcaug.internals import remove_compiled_prefixes
from lightning_pcaug.models.radii import BallNetwork
from lightning_pcaug.serialization.classes import get_class_path
from lightning_pcaug.serialization.migrations import (
    FORMAT_VERSION,
    VERSION_KEY,
    check_format_version,
    migrate_metadata,
    migrate_networks,
)
from lightning_pcaug.serialization.overrides import Overrides
from lightning_pcaug.serialization.specification import find_modules, iterate_modules

METADATA_KEY = "lightning_pcaug"
DATA_ARGUMENTS_KEY = "datamodule_hyper_parameters"
# The entries that describe the training data. A module holds them as attributes.
DATA_ATTRIBUTES: Final = ("class_names", "data_channels", "preprocessing", "split_record")
# Testing and prediction do not call these.
TRAINING_ONLY_ARGUMENTS = (
    *("transforms", "mixer", "generator", "discriminator"),
    *("optimizer", "scheduler", "generator_optimizer", "generator_scheduler"),
)


class CheckpointMetadata(TypedDict):
    """What rebuilds a module, as plain data. It also holds the module's `persistent_attributes`.

    Attributes:
        arguments: The constructor's arguments, stored as Lightning's `hyper_parameters`.
        data_arguments: The datamodule's, stored as Lightning's `datamodule_hyper_parameters`.
        unserializable_arguments: Those that `arguments` lacks, and whether loading requires each.
        attribute_overrides: The differences from a module that is built from `arguments`.
        forward_hook_counts: By path, the number of forward hooks, which are not stored.
        generator: The generator's specification, to build it without the module's class.
        generator_overrides: The differences from a generator that is built from that.
        training_point_counts: By path, the point count that a network's radii are scaled for.
        seed: The module's `run_seed`.
    """

    format_version: int
    module_class: str
    arguments: dict[str, Any]
    data_class: str | None
    data_arguments: dict[str, Any]
    unserializable_arguments: dict[str, bool]
    attribute_overrides: Overrides
    forward_hook_counts: dict[str, int]
    frozen_parameters: list[str]
    frozen_layers: list[str]
    generator: dict[str, Any] | None
    generator_overrides: Overrides
    training_point_counts: dict[str, int | None]
    seed: int | None
    run_config: dict[str, Any] | None
    class_names: list[str] | None
    data_channels: list[str] | None
    preprocessing: dict[str, Any] | None
    split_record: dict[str, Any] | None


def create_metadata(module: nn.Module, datamodule: object) -> dict[str, Any]:
    """Return the stored entries for any module that its arguments alone rebuild."""
    parameters = module.named_parameters()
    return {
        VERSION_KEY: FORMAT_VERSION,
        "module_class": get_class_path(type(module)),
        "data_class": None if datamodule is None else get_class_path(type(datamodule)),
        "unserializable_arguments": {},
        "attribute_overrides": {},
        "frozen_parameters": [
            remove_compiled_prefixes(n) for n, p in parameters if not p.requires_grad
        ],
        "frozen_layers": getattr(module, "frozen_layers", []),
        "generator": None,
        "generator_overrides": {},
        "training_point_counts": {
            path: network.training_point_count
            for path, network in iterate_modules(module)
            if isinstance(network, BallNetwork)
        },
        "seed": None,
    }


def read_metadata(checkpoint: Mapping[str, Any]) -> CheckpointMetadata:
    """Return the validated metadata of `checkpoint`, migrated to the current format."""
    if not isinstance(checkpoint, Mapping) or METADATA_KEY not in checkpoint:
        raise ValueError(
            "This checkpoint was not written by a lightning_pcaug module or by pcaug fit. To use "
            "its weights, call init_from(module, checkpoint)."
        )
    check_format_version(checkpoint[METADATA_KEY], "This checkpoint")
    optional: dict[str, Any] = {
        "forward_hook_counts": {},
        "frozen_parameters": [],
        "frozen_layers": [],
    }
    try:
        stored = {
            "arguments": _drop_lightning_keys(checkpoint["hyper_parameters"]),
            "data_arguments": _drop_lightning_keys(checkpoint.get(DATA_ARGUMENTS_KEY, {})),
        }
        metadata = optional | migrate_metadata(checkpoint[METADATA_KEY] | stored)
    except KeyError as error:
        raise ValueError(f"This checkpoint is incomplete: it lacks {error.args[0]}") from error
    missing_keys = {"state_dict"} - checkpoint.keys()
    missing_keys |= CheckpointMetadata.__required_keys__ - metadata.keys()
    if missing_keys:
        raise ValueError(
            f"This checkpoint is incomplete: it lacks {', '.join(sorted(missing_keys))}"
        )
    return cast(CheckpointMetadata, metadata)


def _drop_lightning_keys(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {n: v for n, v in arguments.items() if n not in ("_class_path", "_instantiator")}


def is_required(name: str, value: Any) -> bool:
    """Return whether a checkpoint's weights cannot be loaded and tested without this argument."""
    has_weights = any(module.state_dict() for module in find_modules(value))
    return has_weights or name not in TRAINING_ONLY_ARGUMENTS


def restore_networks(root: nn.Module, metadata: CheckpointMetadata) -> None:
    """Give the networks in `root` the saved state that is neither an argument nor a weight."""
    migrate_networks(root, metadata)
    for path, module in iterate_modules(root):
        if isinstance(module, BallNetwork) and path in metadata["training_point_counts"]:
            module.training_point_count = metadata["training_point_counts"][path]
