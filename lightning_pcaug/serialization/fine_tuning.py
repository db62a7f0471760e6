"""Initializes a module from pretrained weights, for other classes, channels or methods."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pcaug.data.metadata import get_metadata
from lightning_pcaug.data.splitting.rules import UNLABELLED_RECORD_KEY
from lightning_pcaug.internals import remove_compiled_prefixes
from lightning_pcaug.serialization.io import adapt_state_dict, read_checkpoint
from lightning_pcaug.serialization.metadata import METADATA_KEY, read_metadata
from lightning_pcaug.serialization.paths import is_within, join_path
from lightning_pcaug.serialization.specification import Serializable, iterate_modules

# By the path of each layer, its entries of a state_dict by their last name, such as "weight".
type Layers = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class TransferReport:
    """The layers that `init_from` loaded, skipped and froze. `str(report)` gives a summary.

    Layers are named by their dotted paths, such as "classifier.head.4".

    Attributes:
        loaded: Layers that have the checkpoint's weights.
        reinitialized: Layers that keep their own initial weights.
        unused: The checkpoint's layers that the module does not have.
        frozen: Layers that will not be trained.
        shared_classes: The classes in both the old and the new data, whose rows of weights were
            copied into an otherwise reinitialized last layer.
    """

    loaded: list[str]
    reinitialized: list[str]
    unused: list[str]
    frozen: list[str]
    shared_classes: list[str]

    def __str__(self) -> str:
        layers = self.loaded + self.reinitialized
        sentences = [f"Loaded {len(self.loaded)} of {len(layers)} layers."]
        if self.reinitialized:
            sentences.append(f"Reinitialized: {_format_layers(self.reinitialized, layers)}.")
        if self.shared_classes:
            sentences.append(f"Kept the outputs of {len(self.shared_classes)} shared class(es).")
        if self.unused:
            sentences.append(f"Unused: {_format_layers(self.unused, layers)}.")
        if self.frozen:
            sentences.append(f"Frozen: {_format_layers(self.frozen, layers)}.")
        return " ".join(sentences)


def init_from(
    module: nn.Module, checkpoint: Any, data: object = None, freeze_encoder: bool = False
) -> TransferReport:
    """Load pretrained weights for fine-tuning: every layer whose name and shape match.

    The attribute that holds the network may have another name than in the checkpoint, and either
    side may be the bare network. Nothing that the checkpoint names is imported or instantiated.

    Args:
        module: The `nn.Module` or LightningModule that receives the weights.
        checkpoint: A checkpoint of this package or of Lightning, or a `state_dict`: as a path, an
            fsspec URL, a file object or a dictionary.
        data: The datamodule to fine-tune on. In the last layer, only the classes that it shares
            with the checkpoint keep their weights.
        freeze_encoder: Whether to freeze the loaded layers, except the submodule `head`, or the
            last linear layer if there is no `head`.

    Raises:
        ValueError: If the checkpoint holds another network. `module` is then unchanged.

    Examples:
        >>> import lightning_pcaug as pcaug
        >>> pretrained = pcaug.DGCNN(num_classes=40).state_dict()
        >>> report = pcaug.init_from(pcaug.DGCNN(num_classes=5), pretrained)
        >>> report.reinitialized  # The last layer, which has another number of outputs.
        ['head.4']
    """
    checkpoint = read_checkpoint(checkpoint)
    metadata: Mapping[str, Any] = read_metadata(checkpoint) if METADATA_KEY in checkpoint else {}
    current = _group_by_layer(module.state_dict())
    # This package's modules also hold a generator, which is neither encoder nor head.
    network = (
        "classifier" if isinstance(module, Serializable) and hasattr(module, "classifier") else ""
    )
    saved, prefix = _align_layers(current, _group_by_layer(_get_state_dict(checkpoint)), network)
    loaded = _find_matches(current, saved)

    old_names, new_names = get_output_names(metadata, data)
    output = _find_output_layer(module, network, len(new_names or ()))
    has_other_outputs = bool(old_names and new_names and old_names != new_names)
    if has_other_outputs and output in loaded:
        loaded.remove(output)
    modules = dict(iterate_modules(module))
    heads = [
        path for path in (join_path(network, "head"), join_path(prefix, "head")) if path in modules
    ]
    head = heads[0] if heads else output
    network_layers = [path for path in current if is_within(path, network)]
    encoder = [path for path in network_layers if head is None or not is_within(path, head)]
    loaded_encoder = [path for path in encoder if path in loaded]
    expected_size = min(_count_values(current, encoder), _count_values(saved, saved))
    if (
        not _find_matches(current, saved)
        or 2 * _count_values(current, loaded_encoder) < expected_size
    ):
        raise ValueError(
            f"The checkpoint holds another network: only {len(loaded_encoder)} of this module's "
            f"{len(encoder)} encoder layers have weights of their name and shape in it"
        )

    weights = {join_path(p, n): value for p in loaded for n, value in saved[p].items()}
    module.load_state_dict(module.state_dict() | adapt_state_dict(module, weights))
    shared_classes, unloaded = [], set(network_layers) - set(loaded)
    # The old outputs are meaningless above reinitialized hidden layers.
    if old_names and new_names and output is not None and unloaded == {output}:
        shared_classes = _copy_outputs(current[output], saved.get(output, {}), old_names, new_names)
    # The new run must not be scored on shapes whose labels these weights were trained on.
    split_record = metadata["split_record"] if metadata else _find_unlabelled_record(checkpoint)
    if metadata or split_record:
        module.split_record = split_record
    frozen = loaded_encoder if freeze_encoder else []
    freeze_layers(module, [*getattr(module, "frozen_layers", ()), *frozen])
    reinitialized = [path for path in current if path not in loaded]
    unused = [path for path in saved if path not in current]
    return TransferReport(loaded, reinitialized, unused, frozen, shared_classes)


def get_output_names(metadata: Mapping[str, Any], data: object) -> tuple[Any, list[str] | None]:
    """Return the names, of parts or classes, of a checkpoint's logits and of the data's labels."""
    label_metadata, declared = metadata.get("label_metadata") or {}, get_metadata(data)
    old_names = label_metadata.get("part_names") or metadata.get("class_names")
    new_names = declared.part_names or declared.class_names
    return old_names, None if new_names is None else list(new_names)


def freeze_layers(module: Any, paths: Sequence[str]) -> None:
    """Stop the parameters and running statistics of the layers at `paths` from changing."""
    module.frozen_layers = list(paths)
    if not paths:
        return
    for path, layer in iterate_modules(module):
        if path in paths:
            layer.training = False
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)


def _find_unlabelled_record(checkpoint: Mapping[str, Any]) -> Any:
    """Return the split record in a datamodule's state, which Lightning stores by class name."""
    states = (value for value in checkpoint.values() if isinstance(value, dict))
    return next((x[UNLABELLED_RECORD_KEY] for x in states if UNLABELLED_RECORD_KEY in x), None)


def _get_state_dict(checkpoint: Any) -> Mapping[str, Any]:
    state_dict = checkpoint.get("state_dict", checkpoint) if isinstance(checkpoint, dict) else {}
    if not any(isinstance(value, Tensor) for value in state_dict.values()):
        raise ValueError("The checkpoint must be a state_dict, or have one under 'state_dict'")
    return state_dict


def _group_by_layer(state_dict: Mapping[str, Any]) -> Layers:
    layers: Layers = {}
    for key, value in state_dict.items():
        path, _, name = remove_compiled_prefixes(key).rpartition(".")
        layers.setdefault(path, {})[name] = value
    return layers


def _align_layers(current: Layers, saved: Layers, network: str) -> tuple[Layers, str]:
    """Return `saved` with the prefix under which most of it matches `current`, and that prefix."""
    candidates = []
    for old_prefix, prefix in product(_get_prefixes(saved), _get_prefixes(current)):
        moved = {
            join_path(prefix, path.removeprefix(old_prefix).lstrip(".")).rstrip("."): weights
            for path, weights in saved.items()
            if is_within(path, old_prefix)
        }
        matches = [path for path in _find_matches(current, moved) if is_within(path, network)]
        others = {
            p: w for p, w in saved.items() if p not in current and not is_within(p, old_prefix)
        }
        candidates.append((_count_values(current, matches), others | moved, prefix))
    # Of equal candidates the first is taken: unchanged names, else the first registered submodule.
    _, layers, prefix = max(candidates, key=lambda candidate: candidate[0])
    return layers, prefix


def _get_prefixes(layers: Layers) -> list[str]:
    """Return the empty path, and the paths of the submodules up to two levels deep."""
    prefixes = (".".join(path.split(".")[:depth]) for depth in (1, 2) for path in layers)
    return list(dict.fromkeys(["", *prefixes]))


def _find_matches(current: Layers, saved: Layers) -> list[str]:
    return [p for p in current if p in saved and _get_shapes(current[p]) == _get_shapes(saved[p])]


def _get_shapes(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in weights.items()}


def _count_values(layers: Layers, paths: Iterable[str]) -> int:
    values = (value for path in paths for value in layers[path].values())
    return sum(value.numel() for value in values if isinstance(value, Tensor))


def _find_output_layer(module: nn.Module, network: str, output_count: int) -> str | None:
    """Return the network's last linear layer, among those with `output_count` outputs if any."""
    widths = {
        path: len(layer.weight)
        for path, layer in iterate_modules(module)
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d) and is_within(path, network)
    }
    paths = [path for path, width in widths.items() if width == output_count] or list(widths)
    return paths[-1] if paths else None


@torch.no_grad()
def _copy_outputs(
    current: Mapping[str, Tensor], saved: Mapping[str, Tensor], old: list[str], new: list[str]
) -> list[str]:
    """Copy the rows of the classes in both `old` and `new` into `current`; return their names."""
    expected = {name: (len(old), *value.shape[1:]) for name, value in current.items()}
    if _get_shapes(saved) != expected or any(len(value) != len(new) for value in current.values()):
        return []
    shared = [label for label in new if label in old]
    for name, value in current.items():
        for label in shared:
            value[new.index(label)] = saved[name][old.index(label)]
    return shared


def _format_layers(paths: Sequence[str], all_paths: Sequence[str]) -> str:
    """List `paths` by the largest submodules that hold no other layer of `all_paths`."""
    others = [path for path in all_paths if path not in paths]
    names = []
    for path in paths:
        words = path.split(".")
        prefixes = [".".join(words[:end]) for end in range(1, len(words) + 1)]
        exclusive = [p for p in prefixes if not any(is_within(other, p) for other in others)]
        names.append(exclusive[0] if exclusive else path)
    return ", ".join(dict.fromkeys(names))
