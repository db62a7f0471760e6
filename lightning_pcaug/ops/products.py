"""Fused products over many points, for float32 tensors on the CPU.

Shifting, activation masks, column sums and pooling happen while a block of rows is in cache,
so none of them costs a pass over memory.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from lightning_pcaug.ops.checks import disable_autocast
from lightning_pcaug.ops.native import extension, launch, register_operator

_ops = torch.ops.lightning_pcaug


class WidthLimits(NamedTuple):
    """The widest input for which each use of these kernels is faster than torch's product."""

    plain: float
    with_bias: float
    folded: float
    folded_in_training: float
    pooled: float
    pooled_in_training: float


# With narrower vectors, fusing must save more to make up for a slower product.
WIDTH_LIMITS = {
    "avx512": WidthLimits(math.inf, math.inf, math.inf, 128, math.inf, math.inf),
    "avx2": WidthLimits(0, 256, 128, 16, math.inf, math.inf),
    "baseline": WidthLimits(0, 0, 16, 0, 16, 128),
}[extension.instruction_set()]


def apply_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, slope: float = 1.0
) -> Tensor:
    """Return `leaky_relu(linear(x, weight, bias), slope)` for `[M, C]` rows."""
    return _ops.affine(x, weight, weight.new_zeros(len(weight)) if bias is None else bias, slope)


def compute_moments(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and biased variance `[O]` of `linear(x, weight)`, for `[M, C]` rows."""
    return _ops.moments(x, weight)[:2]


def compute_max_product(x: Tensor, weight: Tensor) -> Tensor:
    """Return `linear(x, weight).amax(1)` for `[G, K, C]` groups, without storing the products."""
    return _ops.argmax(x, weight)[0]


def find_argmax(x: Tensor, weight: Tensor) -> Tensor:
    """Return `linear(x, weight).argmax(1)`, without storing the products."""
    return _ops.argmax(x, weight)[1].long()


def pool_products(
    x: Tensor, weight: Tensor, sign: Tensor, statistics: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """The CPU counterpart of `pooled.pool_products`."""
    groups = x.float().reshape(-1, *x.shape[-2:])
    sign = torch.ones_like(sign).copysign(sign)
    extreme = (compute_max_product(groups, weight * sign[:, None]) * sign).view(*x.shape[:-2], -1)
    if not statistics:
        return extreme, extreme.new_empty(0), extreme.new_empty(0)
    return extreme, *compute_moments(groups.flatten(0, 1), weight)


def _round_up_to_panels(count: int) -> int:
    return count + -count % extension.PANEL


def pack_weight(weight: Tensor) -> Tensor:
    """Return an `[O, C]` weight as the `[panels, C, PANEL]` that the kernels read."""
    if missing := -weight.shape[0] % extension.PANEL:
        weight = F.pad(weight, (0, 0, 0, missing))
    return weight.unflatten(0, (-1, extension.PANEL)).mT


def _allocate_rows(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _compute_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    slope: float,
    shift: Tensor | None = None,
    gate: Tensor | None = None,
    gate_slope: float = 1.0,
) -> Tensor:
    y = _allocate_rows(x, weight)
    launch(extension.affine, x, shift, gate, gate_slope, pack_weight(weight), bias, slope, y)
    return y


def _compute_gram(
    a: Tensor, b: Tensor, shift: Tensor | None, gate: Tensor | None, slope: float
) -> tuple[Tensor, Tensor]:
    """Return `a.T @ b` and `a.sum(0)`, with `shift` subtracted and `a` masked by `gate`."""
    height, width = a.shape[1], b.shape[1]
    thread_count = min(torch.get_num_threads(), 1 + len(a) // 256)
    product = a.new_zeros(thread_count, _round_up_to_panels(height), _round_up_to_panels(width))
    sums = a.new_zeros(thread_count, _round_up_to_panels(height))
    launch(extension.gram, a, b, shift, gate, slope, product, sums)
    return product[:, :height, :width].sum(0), sums[:, :height].sum(0)


register_operator(
    "product(Tensor x, Tensor weight, Tensor bias, float slope, Tensor? shift, Tensor? gate, "
    "float gate_slope) -> Tensor",
    _compute_product,
    _allocate_rows,
)
register_operator(
    "gram(Tensor a, Tensor b, Tensor? shift, Tensor? gate, float slope) -> (Tensor, Tensor)",
    _compute_gram,
    lambda a, b, *_: (a.new_empty(a.shape[1], b.shape[1]), a.new_empty(a.shape[1])),
)


def _save_affine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, ctx.slope = inputs
    ctx.save_for_backward(x, weight, None if ctx.slope == 1 else output)


@once_differentiable
def _run_affine_backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, gate = ctx.saved_tensors
    upstream = upstream.contiguous()
    to_x = to_weight = to_bias = None
    if ctx.needs_input_grad[0]:
        to_x = _ops.product(upstream, weight.T, x.new_zeros(x.shape[1]), 1.0, None, gate, ctx.slope)
    if ctx.needs_input_grad[1] or ctx.needs_input_grad[2]:
        to_weight, to_bias = _ops.gram(upstream, x, None, gate, ctx.slope)
    return to_x, to_weight, to_bias, None


register_operator(
    "affine(Tensor x, Tensor weight, Tensor bias, float slope) -> Tensor",
    _compute_product,
    _allocate_rows,
    (_save_affine, _run_affine_backward),
)


def _run_moments(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    """Return the mean and variance of the products, then the mean of x, and W cov(x)."""
    # Sums about a nearby centre lose no precision when the mean is large beside the spread.
    x = x.contiguous()
    centre = x[:: 1 + len(x) // 256].mean(0)
    product, sums = _compute_gram(x, x, centre, None, 1.0)
    offset = sums / len(x)
    mean, covariance = centre + offset, product / len(x) - offset[:, None] * offset
    with disable_autocast(x):
        spread = weight @ covariance
        variance = (spread * weight).sum(1)
        uncorrelated_variance = weight.square() @ covariance.diagonal()
        is_imprecise = variance < extension.LEAST_VARIANCE_SHARE * uncorrelated_variance
        if is_imprecise.any():
            bias = x.new_zeros(int(is_imprecise.sum()))
            values = _compute_product(x, weight[is_imprecise], bias, 1.0, mean)
            variance[is_imprecise] = values.square().mean(0)
            spread[is_imprecise] = values.T @ (x - mean) / len(x)
        return weight @ mean, variance, mean, spread


def _save_moments(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[2:])
    ctx.save_for_backward(*inputs, *output[2:])


@once_differentiable
def _run_moments_backward(
    ctx: Any, to_mean: Tensor, to_variance: Tensor, *_: Tensor
) -> tuple[Tensor | None, Tensor]:
    x, weight, mean, spread = ctx.saved_tensors
    to_x, to_squares = None, 2 * to_variance[:, None]
    if ctx.needs_input_grad[0]:
        with disable_autocast(x):
            base, slope = to_mean @ weight, weight.T @ (weight * to_squares)
        to_x = _ops.product(x, slope / x.shape[0], base / x.shape[0], 1.0, mean, None, 1.0)
    return to_x, torch.addcmul(to_mean[:, None] * mean, to_squares, spread)


register_operator(
    "moments(Tensor x, Tensor weight) -> (Tensor, Tensor, Tensor, Tensor)",
    _run_moments,
    lambda x, w: tuple(x.new_empty(size) for size in (w.shape[0], w.shape[0], x.shape[1], w.shape)),
    (_save_moments, _run_moments_backward),
)


def _allocate_maxima(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    best = _allocate_rows(x, weight)
    return best, torch.empty_like(best, dtype=torch.int32)


def _run_argmax(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    best, winner = _allocate_maxima(x, weight)
    launch(extension.argmax, x, pack_weight(weight), best, winner)
    return best, winner


def _allocate_gradients(x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape)


def _compute_argmax_gradients(
    x: Tensor, weight: Tensor, upstream: Tensor, winner: Tensor
) -> tuple[Tensor, Tensor]:
    to_x, to_weight = x.new_empty(x.shape), x.new_zeros(torch.get_num_threads(), *weight.shape)
    launch(extension.argmax_gradient, x, weight, upstream, winner, to_x, to_weight)
    return to_x, to_weight.sum(0)


@once_differentiable
def _run_argmax_backward(ctx: Any, upstream: Tensor, _winner: Tensor) -> tuple[Tensor, Tensor]:
    x, weight, winner = ctx.saved_tensors
    return _ops.to_winners(x, weight, upstream, winner)


register_operator(
    "to_winners(Tensor x, Tensor weight, Tensor upstream, Tensor winner) -> (Tensor, Tensor)",
    _compute_argmax_gradients,
    _allocate_gradients,
)
register_operator(
    "argmax(Tensor x, Tensor weight) -> (Tensor, Tensor)",
    _run_argmax,
    _allocate_maxima,
    (lambda ctx, inputs, output: ctx.save_for_backward(*inputs, output[1]), _run_argmax_backward),
)
