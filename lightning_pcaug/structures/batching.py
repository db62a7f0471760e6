"""Builds batches of `Clouds` from samples and from padded tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data._utils.collate import default_collate_fn_map

from lightning_pcaug.ops.packed import get_offsets, select_masked
from lightning_pcaug.structures.clouds import Clouds, Selection
from lightning_pcaug.structures.fields import concatenate_field


def concatenate_clouds(batches: Sequence[Clouds]) -> Clouds:
    """Join batches in order. The result is dense if all are dense with the same point count.

    A `DataLoader` calls this by default for a dataset whose samples are `Clouds`.

    Args:
        batches: One or more `Clouds` with the same channels, field names and up axis.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> samples = [pcaug.Clouds(torch.rand(1, size, 3)) for size in (10, 20)]
        >>> pcaug.concatenate_clouds(samples).offsets
        tensor([ 0, 10, 30])
    """
    if not batches:
        raise ValueError("batches must hold at least one Clouds")
    first = batches[0]
    for other in batches[1:]:
        if (actual := _get_schema(other)) != (expected := _get_schema(first)):
            raise ValueError(f"cannot concatenate Clouds with {expected} and with {actual}")
    offsets = None
    if any(x.is_packed or x.points.shape[1:] != first.points.shape[1:] for x in batches):
        offsets = get_offsets(torch.cat([x.num_points_per_cloud for x in batches]))
        batches = [x.to_packed() for x in batches]
    return first.replace(
        points=torch.cat([x.points for x in batches]),
        per_cloud={
            k: concatenate_field([x.per_cloud[k] for x in batches]) for k in first.per_cloud
        },
        per_point={k: torch.cat([x.per_point[k] for x in batches]) for k in first.per_point},
        offsets=offsets,
    )


def _get_schema(clouds: Clouds) -> dict[str, object]:
    return {
        "channels": list(clouds.channels) if clouds.channels else clouds.points.shape[-1],
        "per_cloud": sorted(clouds.per_cloud),
        "per_point": sorted(clouds.per_point),
        "up_axis": clouds.up_axis,
    }


def _collate_clouds(batch: Sequence[Clouds], **_options: Any) -> Clouds:
    return concatenate_clouds(batch)


# The extension point that the documentation of `default_collate` describes.
default_collate_fn_map[Clouds] = _collate_clouds


def pack_padded(padded: Tensor | Clouds, lengths: Tensor | Sequence[int]) -> Clouds:
    """Convert a padded batch to packed `Clouds`, without the padding.

    Augmentations would treat padding as points, so call this before them.

    Args:
        padded: A `[B, N, C]` tensor, or dense `Clouds`, whose fields are kept.
        lengths: The `[B]` counts of real points, which precede the padding; or a boolean `[B, N]`
            mask that is true for real points.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> clouds = pcaug.pack_padded(torch.rand(2, 20, 3), lengths=[10, 20])
        >>> clouds.points.shape, clouds.offsets
        (torch.Size([30, 3]), tensor([ 0, 10, 30]))
    """
    clouds = padded if isinstance(padded, Clouds) else Clouds(padded)
    if clouds.is_packed:
        raise ValueError("padded must be a dense [B, N, C] batch, but it is already packed")
    batch_size, size, _ = clouds.points.shape
    mask = torch.as_tensor(lengths, device=clouds.points.device)
    if mask.shape == (batch_size,) and mask.dtype != torch.bool:
        if mask.is_floating_point() or ((mask < 0) | (mask > size)).any():
            raise ValueError(f"lengths must be integers from 0 to {size}, got {lengths}")
        mask = clouds.layout.get_local_index() < mask[:, None]
    if mask.shape != (batch_size, size) or mask.dtype != torch.bool:
        raise ValueError(
            f"lengths must be [{batch_size}] integers or a [{batch_size}, {size}] boolean mask, "
            f"got {mask.dtype} {list(mask.shape)}"
        )
    return clouds.select(Selection(*select_masked(mask.flatten(), clouds.get_offsets())))


def pad_packed(clouds: Clouds, value: float = 0) -> tuple[Clouds, Tensor]:
    """Convert packed `Clouds` to dense ones, by padding each cloud to the size of the largest.

    Args:
        clouds: The batch.
        value: The value of the padding, in the points and in every per-point field.

    Returns:
        The dense clouds, and the `[B, N]` mask that is true for real points.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> clouds = pcaug.Clouds(torch.rand(3, 3), offsets=[0, 1, 3])
        >>> padded, mask = pcaug.pad_packed(clouds)
        >>> padded.points.shape, mask.tolist()
        (torch.Size([2, 2, 3]), [[True, False], [True, True]])
    """
    clouds = clouds.to_packed()
    counts = clouds.num_points_per_cloud
    mask = torch.arange(max(int(counts.max()), 1), device=counts.device) < counts[:, None]

    def pad(values: Tensor) -> Tensor:
        return values.new_full((*mask.shape, *values.shape[1:]), value).index_put((mask,), values)

    per_point = {name: pad(values) for name, values in clouds.per_point.items()}
    return clouds.replace(points=pad(clouds.points), per_point=per_point, offsets=None), mask
