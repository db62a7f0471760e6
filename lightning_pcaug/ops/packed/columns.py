"""Reads and replaces channels of points. Torch copies a few columns slowly on a CPU."""

import torch
from torch import Tensor

from lightning_pcaug.ops.native import extension, launch
from lightning_pcaug.ops.packed.backend import can_use_kernel, match_dtype


def select_columns(points: Tensor, start: int, stop: int) -> Tensor:
    """Return `points[..., start:stop]`: a contiguous copy for packed CPU points, or else a view."""
    if stop - start == points.shape[-1]:
        return points
    if points.ndim != 2 or not can_use_kernel(points):
        return points[..., start:stop]
    result = points.new_empty(points.shape[0], stop - start)
    launch(extension.copy_columns, points, start, result, 0, stop - start)
    return result


def replace_columns(points: Tensor, start: int, values: Tensor) -> Tensor:
    """Return `points` with `values` in the channels from `start`, in the dtype of `points`."""
    values, width = match_dtype(values, points), values.shape[-1]
    if width == points.shape[-1]:
        return values
    if points.ndim != 2 or not can_use_kernel(points, values):
        return torch.cat([points[..., :start], values, points[..., start + width :]], -1)
    result = points.clone(memory_format=torch.contiguous_format)
    launch(extension.copy_columns, values, 0, result, start, width)
    return result
