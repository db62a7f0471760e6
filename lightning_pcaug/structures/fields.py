"""Operations on one field of `Clouds`, whatever its type.

A per-cloud field is a tensor, `MixedLabels`, or a list, tuple or NumPy array with one item per
cloud. Any other value describes the whole batch, and is passed on unchanged.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pcaug.structures.labels import MixedLabels

_SIGNED_DTYPES = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def is_sequence(values: object) -> bool:
    """Return whether `values` is a per-cloud field on the host, such as a list of names."""
    return type(values) in (list, tuple) or (isinstance(values, np.ndarray) and values.ndim > 0)


def map_field(values: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Return a field with `function` applied to each of its tensors."""
    if isinstance(values, MixedLabels):
        return MixedLabels(*(map_field(item, function) for item in values))
    if type(values) in (list, tuple):
        return type(values)(map_field(item, function) for item in values)
    return function(values) if isinstance(values, Tensor) else values


def index_field(values: Any, index: Tensor) -> Any:
    """Return a per-cloud field for the clouds at `index`."""
    if isinstance(values, Tensor):
        return values[index if index.device == values.device else index.to(values.device)]
    if not is_sequence(values):
        return map_field(values, lambda tensor: index_field(tensor, index))
    if isinstance(values, np.ndarray):
        return values[index.tolist()]
    return type(values)(values[cloud] for cloud in index.tolist())


def concatenate_field(chunks: Sequence[Any]) -> Any:
    """Return the per-cloud field of several batches, joined in order."""
    first = chunks[0]
    if isinstance(first, MixedLabels):
        return MixedLabels(*map(concatenate_field, zip(*chunks, strict=True)))
    if isinstance(first, Tensor):
        return torch.cat(list(chunks))
    if not is_sequence(first):
        return first
    if isinstance(first, np.ndarray):
        return np.concatenate(chunks)
    return type(first)(item for chunk in chunks for item in chunk)


def apply_as_signed(function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """Apply a `function` that only copies values. Torch 2.11 cannot gather uint16 to uint64."""
    if (signed := _SIGNED_DTYPES.get(values.dtype)) is None:
        return function(values)
    return function(values.view(signed)).view(values.dtype)


def merge_field(mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """Return `torch.where(mask, chosen, other)`, which torch 2.11 lacks for uint16 to uint64."""
    if (signed := _SIGNED_DTYPES.get(chosen.dtype)) is None or other.dtype != chosen.dtype:
        return torch.where(mask, chosen, other)
    return torch.where(mask, chosen.view(signed), other.view(signed)).view(chosen.dtype)


def convert_to_tensor(values: Tensor | np.ndarray) -> Tensor:
    """Return `values` as a tensor, which shares an array's memory where torch can."""
    if isinstance(values, Tensor):
        return values
    if not (values.flags.carray and values.dtype.isnative):  # contiguous, aligned and writeable
        values = values.astype(values.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(values)


def convert_like(values: Any, original: object) -> Any:
    """Return tensor `values` as a NumPy array if `original` is one."""
    if isinstance(original, np.ndarray) and isinstance(values, Tensor):
        return values.numpy(force=True)
    return values
