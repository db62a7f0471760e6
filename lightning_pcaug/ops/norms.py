"""Batch norm and its activation, in one kernel for each of the forward and backward passes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lightning_pcaug.ops.native import extension, launch


def _get_channel_count(x: Tensor, weight: Tensor) -> int:
    if weight.shape != x.shape[-1:] or weight.device != x.device:
        raise ValueError(
            f"a norm of {weight.numel()} channels on {weight.device} "
            f"was given {list(x.shape)} on {x.device}"
        )
    return x.shape[-1]


def normalise_frozen(
    norm: nn.BatchNorm1d, x: Tensor, slope: float, offset: Tensor | None
) -> Tensor:
    """Return `leaky_relu(norm(x + offset), slope)` by the running statistics, without gradient."""
    weight = norm.weight
    _get_channel_count(x, weight)
    y = x.new_empty(x.shape)
    frozen = weight, norm.bias, norm.running_mean, norm.running_var
    launch(extension.normalise_frozen, x, *frozen, offset, norm.eps, slope, y)
    return y


class RunningStats(NamedTuple):
    """A norm's mean, variance and batch count, and the momentum and size of their update."""

    buffers: tuple[Tensor, Tensor, Tensor]
    momentum: float | None
    row_count: int


class Normalise(torch.autograd.Function):
    """`leaky_relu(batch_norm(x), slope)` for `[..., C]` in float32, or on a GPU in bfloat16.

    `mean` and `variance` are those of x itself if they are None. `offset` is a bias that the
    statistics would cancel: it only moves the running mean, and its gradient is zero.

    The compiler cannot trace this; a registered operator would cost more to call than it saves.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor | None,
        variance: Tensor | None,
        offset: Tensor | None,
        eps: float,
        slope: float,
        running: RunningStats | None,
    ) -> Tensor:
        channels = _get_channel_count(x, weight)
        x = x.contiguous()
        y, statistics = torch.empty_like(x), weight.new_empty(2, channels)
        ctx.sums = extension.norm_parts(x.numel() // channels, channels), 2, channels
        ctx.settings = slope, mean is None
        ctx.save_for_backward(x, weight, bias, statistics)
        update: tuple[Any, ...] = None, None, None, None, 0.0, 0.0
        if running is not None:
            bessel_factor = running.row_count / (running.row_count - 1)
            update = *running.buffers, offset, running.momentum, bessel_factor
        layer = x, weight, bias, statistics, weight.new_empty(ctx.sums), slope
        launch(extension.normalise, *layer, mean, variance, eps, *update, y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, statistics = ctx.saved_tensors
        to_x, to_channels = torch.empty_like(x), weight.new_empty(5, x.shape[-1])
        layer = x, weight, bias, statistics, weight.new_empty(ctx.sums), *ctx.settings
        launch(extension.normalise_gradient, *layer, upstream, to_x, to_channels)
        gradients = zip((to_x, *to_channels.unbind()), ctx.needs_input_grad, strict=False)
        return *(gradient if needed else None for gradient, needed in gradients), None, None, None
