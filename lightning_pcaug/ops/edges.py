"""Pooling and statistics over a graph's edges, without a tensor of edges."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightning_pcaug.ops import devices
from lightning_pcaug.ops.native import (
    extension,
    has_kernels,
    is_exporting,
    launch,
    register_operator,
)
from lightning_pcaug.ops.neighbours import gather_points

# The number of centres in one partial sum. A longer float32 sum would lose precision.
CPU_CENTRE_COUNT, GPU_CENTRE_COUNT = 256, extension.CENTRES_PER_BLOCK


class Edges(NamedTuple):
    """The values `(source[neighbours[i, slot]] + own[i]) * weight[i, slot]` on a graph's edges.

    Attributes:
        source: `[B, N, C]`.
        neighbours: `[B, M, k]` int64 indices, all below N.
        weight: `[B, M, k, C]`, or none.
        own: `[B, M, C]`, or none.
    """

    source: Tensor
    neighbours: Tensor
    weight: Tensor | None = None
    own: Tensor | None = None

    def values(self, bias: Tensor | None = None) -> Tensor:
        """Return every edge's value `[B, M, k, C]`, plus a bias that is `[C]` or `[B, 1, C]`."""
        values = gather_points(self.source, self.neighbours)
        if self.own is not None:
            values = values + self.own[:, :, None]
        if self.weight is not None:
            values = values * self.weight
        return values if bias is None else values + bias[..., None, :]

    def can_pool(self) -> bool:
        """Return whether `pool` has a kernel for these tensors."""
        # The CUDA gradient adds with atomics, in no fixed order.
        if self.source.is_cuda and torch.are_deterministic_algorithms_enabled():
            return False
        if is_exporting() or self.neighbours.numel() == 0:
            return False
        return self.source.dtype == torch.float32 and has_kernels(self.source.device)

    def maximum(self) -> Tensor:
        """Return each centre's maximum, `[B, M, C]`."""
        if not self.can_pool():
            return self.values().amax(2)
        return self.pool(self.source.new_ones(self.source.shape[2]), statistics=False)[0]

    def pool(self, sign: Tensor, statistics: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        """Return each centre's extreme value `[B, M, C]`, and all edges' mean and variance `[C]`.

        The extreme is the minimum in channels where `sign` is negative, and else the maximum.
        Without `statistics`, the mean and variance are empty.
        """
        return torch.ops.lightning_pcaug.pool_edges(*self, sign, statistics)


def _allocate_outputs(source: Tensor, index: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    channels = source.shape[2]
    extreme = source.new_empty(*index.shape[:2], channels)
    statistic_count = channels if others[-1] else 0
    return extreme, source.new_empty(statistic_count), source.new_empty(statistic_count)


def _pool_edges(source: Tensor, index: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    extreme, mean, variance = _allocate_outputs(source, index, *others)
    centres = GPU_CENTRE_COUNT if devices.on_gpu(source) else CPU_CENTRE_COUNT
    sums = source.new_empty(math.ceil(index.shape[0] * index.shape[1] / centres), 2, len(mean))
    launch(extension.pool_edges, source, index, *others[:-1], extreme, sums, mean, variance)
    return extreme, mean, variance


def _allocate_gradients(
    source: Tensor, _index: Tensor, weight: Tensor | None, own: Tensor | None, *_: Any
) -> tuple[Tensor, ...]:
    return tuple(source.new_empty(0 if x is None else x.shape) for x in (source, weight, own))


def _compute_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    gradients = _allocate_gradients(*arguments)
    gradients[0].zero_()
    launch(extension.pool_edges_gradient, *arguments, *gradients)
    return gradients


@once_differentiable
def _run_backward(
    ctx: Any, upstream: Tensor, to_mean: Tensor, to_variance: Tensor
) -> tuple[Tensor | None, ...]:
    source, index, weight, own, extreme, mean = ctx.saved_tensors
    if mean.numel() == 0:
        mean = to_mean = to_variance = source.new_zeros(source.shape[2])
    to_source, to_weight, to_own = torch.ops.lightning_pcaug.spread_to_edges(
        source, index, weight, own, extreme, upstream, mean, to_mean, to_variance
    )
    to_weight, to_own = None if weight is None else to_weight, None if own is None else to_own
    return to_source, None, to_weight, to_own, None, None


_GRAPH = "Tensor source, Tensor index, Tensor? weight, Tensor? own"
register_operator(
    f"spread_to_edges({_GRAPH}, Tensor extreme, Tensor upstream, Tensor mean, Tensor to_mean, "
    "Tensor to_variance) -> (Tensor, Tensor, Tensor)",
    _compute_gradients,
    _allocate_gradients,
)
register_operator(
    f"pool_edges({_GRAPH}, Tensor sign, bool statistics) -> (Tensor, Tensor, Tensor)",
    _pool_edges,
    _allocate_outputs,
    (lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:4], *output[:2]), _run_backward),
)
