"""Converts other libraries' batches to `Clouds` and back, without importing those libraries."""

from collections.abc import Callable, MutableMapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_pcaug.structures.clouds import Clouds
from lightning_pcaug.structures.fields import convert_like, convert_to_tensor
from lightning_pcaug.structures.records import Graph, RecordAdapter
from lightning_pcaug.structures.validation import validate_sample

Batch = Tensor | np.ndarray | Clouds | MutableMapping[str, Any] | Graph


class Conversion(NamedTuple):
    """The result of `convert_to_clouds`.

    Attributes:
        clouds: The input as `Clouds`, which share its memory.
        restore: Converts augmented clouds to the type of the input.
        is_sample: Whether the input was a single cloud without a batch dimension.
    """

    clouds: Clouds
    restore: Callable[[Clouds], Any]
    is_sample: bool = False


def convert_to_clouds(data: Batch, channels: Sequence[str] | None = None) -> Conversion:
    """Return `data` as `Clouds`, with the function that converts results back.

    Args:
        data: `Clouds`; a `[B, N, C]` or `[N, C]` tensor or array; a jagged tensor; a Pointcept
            dict; or a PyG `Data` or `Batch`.
        channels: The channel names of an array or tensor, if it has that many channels.
    """
    if isinstance(data, Clouds):
        return Conversion(data, _restore_clouds)
    if isinstance(data, Tensor) and data.is_nested:
        return _convert_jagged(data, channels)
    if isinstance(data, (Tensor, np.ndarray)):
        return _convert_array(data, channels)
    if isinstance(data, (dict, MutableMapping, Graph)):
        adapter = RecordAdapter(data)
        return Conversion(adapter.clouds, adapter.restore, adapter.is_sample)
    raise TypeError(
        "points must be a tensor, a NumPy array, Clouds, a Pointcept dict, or a PyG Data or Batch, "
        f"not {type(data).__name__}"
    )


def _restore_clouds(clouds: Clouds) -> Clouds:
    return clouds


def _convert_array(data: Tensor | np.ndarray, channels: Sequence[str] | None) -> Conversion:
    if isinstance(data, np.ndarray) and data.dtype.names:
        raise TypeError(
            f"points must be a plain array, got the named fields {data.dtype.names}: use "
            "numpy.lib.recfunctions.structured_to_unstructured"
        )
    points = convert_to_tensor(data)
    channels = _match_channels(points, channels)
    if points.ndim != 2:
        return Conversion(Clouds(points, channels), partial(_restore_dense, data))
    validate_sample(points, "points", channels)
    clouds = Clouds.from_sample_unchecked(points, channels)
    return Conversion(clouds, lambda result: convert_like(result.points, data), is_sample=True)


def _restore_dense(data: Tensor | np.ndarray, clouds: Clouds) -> Tensor | np.ndarray:
    return convert_like(clouds.to_dense().points, data)


def _convert_jagged(data: Tensor, channels: Sequence[str] | None) -> Conversion:
    if data.layout != torch.jagged or data.ndim != 3 or not isinstance(data.shape[2], int):
        raise ValueError("a nested tensor must be [B, j, C] with layout=torch.jagged")
    nested: Any = data.contiguous()  # which removes any gaps between the clouds
    values, offsets = nested.values(), nested.offsets()
    clouds = Clouds(values, _match_channels(values, channels), offsets=offsets)

    def restore(result: Clouds) -> Tensor:
        # Jagged tensors can be combined only if they share one offsets tensor.
        is_unchanged = result.offsets is clouds.offsets
        # Without these limits, `to_padded_tensor` would pad each cloud to the total point count.
        lowest, highest = map(int, result.num_points_per_cloud.aminmax())
        return torch.nested.nested_tensor_from_jagged(
            result.points,
            offsets if is_unchanged else result.offsets,
            min_seqlen=lowest,
            max_seqlen=highest,
        )

    return Conversion(clouds, restore)


def _match_channels(points: Tensor, channels: Sequence[str] | None) -> Sequence[str] | None:
    return channels if channels is not None and points.shape[-1:] == (len(channels),) else None
