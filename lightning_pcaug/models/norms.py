"""Batch norm on rows and on pooled edges, or folded into a scale and a shift."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_pcaug.ops import devices, norms
from lightning_pcaug.ops.checks import to_full_precision
from lightning_pcaug.ops.edges import Edges
from lightning_pcaug.ops.native import on_cpu_in_float32

# With fewer rows, the overhead of a kernel exceeds its gain.
MIN_KERNEL_ROWS = 256

Pool = Callable[[Tensor, bool], tuple[Tensor, Tensor, Tensor]]


def can_fold(norm: nn.Module) -> bool:
    """Return False for a replaced norm, such as `SyncBatchNorm`, which must be called."""
    return type(norm) is nn.BatchNorm1d and norm.affine


def uses_batch_statistics(norm: nn.BatchNorm1d) -> bool:
    return norm.training or norm.running_mean is None


def compute_centre(norm: nn.BatchNorm1d, x: Tensor) -> Tensor:
    """Return a mean to subtract from `[B, N, C]`, so that differences keep their precision.

    It is the batch's, `[C]`, where `norm` uses batch statistics anyway; otherwise each cloud's own,
    `[B, 1, C]`, so that no cloud affects another.
    """
    if can_fold(norm) and uses_batch_statistics(norm):
        return x.detach().mean((0, 1))
    return x.detach().mean(1, keepdim=True)


def can_fuse(norm: nn.BatchNorm1d, x: Tensor, row_count: int | None = None) -> bool:
    """Return whether one kernel can apply `norm` and its activation to `x` or a linear map of it.

    `row_count` is the number of rows that `x` was pooled from. Under `torch.compile` the result is
    False, since the compiler fuses torch's own operations.
    """
    if not can_fold(norm) or norm.weight.dtype != torch.float32 or torch.compiler.is_compiling():
        return False
    if devices.on_gpu(x):
        is_half = (
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") == torch.float16
        )
        if is_half or x.dtype not in (torch.float32, torch.bfloat16):
            return False
    else:
        is_small = (row_count or x.numel() // x.shape[-1]) < MIN_KERNEL_ROWS
        if is_small or not on_cpu_in_float32(x) or torch.is_autocast_enabled("cpu"):
            return False
    if uses_batch_statistics(norm):
        return norm.momentum is not None and x.numel() > x.shape[-1]
    return x.numel() > 0 and not (torch.is_grad_enabled() or torch.jit.is_tracing())


def cast_to_parameter(x: Tensor, parameter: Tensor | None) -> Tensor:
    """Return `x` in the dtype of `parameter` if that has 16 bits, and otherwise unchanged."""
    return x.to(parameter.dtype) if parameter is not None and parameter.element_size() < 4 else x


def fold_norm(
    norm: nn.BatchNorm1d,
    statistics: tuple[Tensor, Tensor] | None,
    row_count: int,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return `scale` and `shift` such that `norm(y + bias) = y * scale + shift`.

    `statistics` are the mean and biased variance of the `row_count` rows of y; they update the
    running statistics just as calling `norm` would.
    """
    if statistics is not None and uses_batch_statistics(norm):
        if row_count < 2:
            raise ValueError("batch norm needs more than one value per channel when training")
        mean, variance = statistics
        mean = mean if bias is None else mean + bias
        _update_running_stats(norm, mean, variance, row_count)
    else:
        assert norm.running_mean is not None
        assert norm.running_var is not None
        mean, variance = to_full_precision(norm.running_mean), to_full_precision(norm.running_var)
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return scale, norm.bias.addcmul(mean if bias is None else mean - bias, scale, value=-1)


def _updates_running_stats(norm: nn.BatchNorm1d) -> bool:
    return norm.training and norm.track_running_stats


def _update_running_stats(
    norm: nn.BatchNorm1d, mean: Tensor, variance: Tensor, row_count: int
) -> None:
    if not _updates_running_stats(norm):
        return
    batch_count = norm.get_buffer("num_batches_tracked").add_(1)
    unbiased = variance.detach() * (row_count / (row_count - 1))
    for name, value in (("running_mean", mean.detach()), ("running_var", unbiased)):
        running = norm.get_buffer(name)
        momentum = (1 / batch_count).to(running.dtype) if norm.momentum is None else norm.momentum
        running.lerp_(value.to(running.dtype), momentum)


def normalise_fused(
    norm: nn.BatchNorm1d,
    x: Tensor,
    slope: float,
    bias: Tensor | None = None,
    pooled_from: tuple[Tensor, Tensor, int] | None = None,
) -> Tensor:
    """Return `normalise` of `x + bias` from one kernel. `can_fuse` must be true.

    `pooled_from` holds the mean, variance and number of the rows whose extremes x holds.
    """
    if not uses_batch_statistics(norm):
        return norms.normalise_frozen(norm, x, slope, bias)
    mean, variance, row_count = pooled_from or (None, None, x.numel() // x.shape[-1])
    running_stats = None
    if _updates_running_stats(norm):
        buffers: Any = norm.running_mean, norm.running_var, norm.num_batches_tracked
        running_stats = norms.RunningStats(buffers, norm.momentum, row_count)
    return norms.Normalise.apply(
        x, norm.weight, norm.bias, mean, variance, bias, norm.eps, slope, running_stats
    )


def activate(x: Tensor, slope: float) -> Tensor:
    """Apply LeakyReLU in place."""
    return F.leaky_relu_(x, slope) if slope else x.relu_()


def normalise(norm: nn.BatchNorm1d, x: Tensor, slope: float) -> Tensor:
    """Apply `norm` to `[..., C]`, then LeakyReLU."""
    if can_fuse(norm, x):
        return normalise_fused(norm, x, slope)
    if x.ndim != 2:
        return normalise(norm, x.reshape(-1, x.shape[-1]), slope).view(x.shape)
    return activate(norm(cast_to_parameter(x, getattr(norm, "weight", None))), slope)


def normalise_extremes(
    norm: nn.BatchNorm1d,
    pool: Pool,
    row_count: int,
    slope: float,
    bias: Tensor | None,
) -> Tensor:
    """Return the maxima of `leaky_relu(norm(values + bias))` without storing the values' rows.

    `pool(sign, statistics)` gives the values' extremes, mean and variance, as `Edges.pool` does.
    `bias` is `[C]`, or per cloud if `norm` uses running statistics.
    """
    extreme, mean, variance = pool(
        to_full_precision(norm.weight.detach()), uses_batch_statistics(norm)
    )
    if can_fuse(norm, extreme, row_count):
        if bias is not None and bias.ndim > 1:
            extreme, bias = extreme + bias, None
        return normalise_fused(norm, extreme, slope, bias, (mean, variance, row_count))
    scale, shift = fold_norm(norm, (mean, variance), row_count, bias)
    return cast_to_parameter(activate(shift.addcmul(extreme, scale), slope), norm.weight)


def activate_edges(
    edges: Edges, norm: nn.BatchNorm1d, slope: float, bias: Tensor | None = None
) -> Tensor:
    """Return `leaky_relu(norm(edges.values(bias)))`."""
    if not (can_fold(norm) and edges.can_pool()):
        return normalise(norm, edges.values(bias), slope)
    return activate(fold_into_edges(edges, norm, bias).values(), slope)


def fold_into_edges(edges: Edges, norm: nn.BatchNorm1d, bias: Tensor | None = None) -> Edges:
    """Return edges whose values are `norm(edges.values(bias))`. `can_fold` must be true."""
    assert edges.own is not None
    statistics = (
        edges.pool(norm.weight.detach().float())[1:] if uses_batch_statistics(norm) else None
    )
    scale, shift = fold_norm(norm, statistics, edges.neighbours.numel(), bias)
    return edges._replace(source=edges.source * scale, own=edges.own * scale + shift)


def compute_edge_maximum(
    edges: Edges, norm: nn.BatchNorm1d, slope: float, bias: Tensor | None = None
) -> Tensor:
    """Return `leaky_relu(norm(edges.values(bias))).amax(2)`, with the maximum taken first."""
    if not (can_fold(norm) and edges.can_pool()):
        return normalise(norm, edges.values(bias), slope).amax(2)
    return normalise_extremes(norm, edges.pool, edges.neighbours.numel(), slope, bias)
