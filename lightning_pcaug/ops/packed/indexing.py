"""Conversions between offsets, masks and row indices."""

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_pcaug.ops.native import extension, launch
from lightning_pcaug.ops.packed.backend import can_use_kernel


def get_offsets(counts: Tensor) -> Tensor:
    """Return the `[B + 1]` offsets of clouds with `[B]` point `counts`."""
    return F.pad(counts.cumsum(0), (1, 0))


def get_cloud_index(offsets: Tensor, total: int) -> Tensor:
    """Return the cloud of each of the `total` rows, without synchronising the device."""
    if can_use_kernel(offsets):
        return torch.repeat_interleave(offsets.diff(), output_size=total)
    # On a GPU, repeat_interleave fills each cloud with a single warp.
    return torch.bucketize(torch.arange(total, device=offsets.device), offsets[1:], right=True)


def repeat_per_point(parameters: Tensor, offsets: Tensor, total: int) -> Tensor:
    """Expand `[B, ...]` per-cloud `parameters` to `[total, ...]`. The result may be a view."""
    if len(parameters) == 1:
        return parameters.expand(total, *parameters.shape[1:])
    cloud_index = get_cloud_index(offsets, total)
    if can_use_kernel(parameters):
        return gather_rows(parameters, cloud_index)
    # With points along the last axis, GPU accesses are coalesced whatever the parameters' width.
    return parameters.movedim(0, -1).contiguous()[..., cloud_index].movedim(-1, 0)


def gather_rows(values: Tensor, index: Tensor) -> Tensor:
    """Return `values[index]` for a one-dimensional int64 `index` without negative entries."""
    if not can_use_kernel(values):
        return values[index]
    result = values.new_empty((index.shape[0], *values.shape[1:]))
    launch(extension.gather_rows, values, index, result)
    return result


def select_masked(mask: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sorted index of the rows where `mask` is true, and the offsets of those rows."""
    if not can_use_kernel(mask):
        index = mask.nonzero()[:, 0]
        return index, torch.searchsorted(index, offsets)
    index, new_offsets = offsets.new_empty(mask.shape), offsets.new_empty(offsets.shape)
    launch(extension.select_masked, mask, offsets, index, new_offsets)
    return index[: new_offsets.tolist()[-1]], new_offsets


def expand_ranges(starts: Tensor, counts: Tensor) -> Tensor:
    """Return the concatenation of `arange(start, start + count)` over `starts` and `counts`."""
    offsets = get_offsets(counts)
    total = int(offsets[-1])
    if not can_use_kernel(starts):
        rows = torch.arange(total, device=starts.device)
        return rows + repeat_per_point(starts - offsets[:-1], offsets, total)
    index = offsets.new_empty(total)
    launch(extension.expand_ranges, starts, offsets, index)
    return index
