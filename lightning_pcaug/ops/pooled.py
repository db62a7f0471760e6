"""A linear map pooled over points on a GPU, without storing its value for each point."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightning_pcaug.ops import devices
from lightning_pcaug.ops.checks import disable_autocast
from lightning_pcaug.ops.native import extension, launch, register_operator

ROWS_PER_WARP = 128

_ops = torch.ops.lightning_pcaug


def pool_products(
    x: Tensor, weight: Tensor, sign: Tensor, statistics: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `[..., O]` extreme over N of `linear(x, weight)`, and its mean and variance.

    The extreme is the minimum in outputs where `sign` is negative, and else the maximum. The
    statistics, `[O]`, run over all points; without `statistics` they are empty. All three are
    float32, through tensor cores under autocast, for 16-bit input, or if torch allows TF32.
    """
    if weight.device != x.device:
        raise ValueError(f"the points are on {x.device} and the weights on {weight.device}")
    x, weight = devices.pad_channels(x), devices.pad_channels(weight)
    allow_tensor_cores = x.dtype != torch.float32 or torch.is_autocast_enabled("cuda")
    pool = _ops.pool_products if torch.compiler.is_compiling() else _EagerPooling.apply
    return pool(x, weight.float(), sign, statistics, allow_tensor_cores)[:3]


class _EagerPooling(torch.autograd.Function):
    """The operator `pool_products`, without the cost of its dispatch."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        output = _run_pooling(*inputs)
        _save_for_backward(ctx, inputs, output)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return _run_backward(_compute_gradients, ctx, *upstream)


def _flatten_groups(x: Tensor) -> Tensor:
    return x.reshape(-1, *x.shape[-2:])


def _allocate_results(x: Tensor, weight: Tensor, statistics: bool) -> tuple[Tensor, ...]:
    extreme = weight.new_empty(*x.shape[:-2], weight.shape[0])
    statistic_count = weight.shape[0] if statistics else 0
    winner = torch.empty_like(extreme, dtype=torch.int32)
    return extreme, weight.new_empty(statistic_count), weight.new_empty(statistic_count), winner


def _allocate_outputs(x: Tensor, weight: Tensor, _: Tensor, statistics: bool, __: bool) -> Any:
    shapes = (x.shape, x.shape[-1], weight.shape) if statistics else (0, 0, 0)
    return *_allocate_results(x, weight, statistics), *(weight.new_empty(shape) for shape in shapes)


def _run_pooling(
    x: Tensor, weight: Tensor, sign: Tensor, statistics: bool, allow_tensor_cores: bool
) -> tuple[Tensor, ...]:
    """Return the extreme, mean, variance and argmax; then x centred, its mean, and W x^T x."""
    extreme, mean, variance, winner = _allocate_results(x, weight, statistics)
    if statistics:
        centre = x.mean(tuple(range(x.ndim - 1)), dtype=torch.float32)
        centred = x = (x - centre).contiguous()
        rows = centred.flatten(0, -2)
        # Autocast does not change a product that has an `out` argument.
        gram = torch.mm(rows.T, rows, out=rows.new_empty(x.shape[-1], x.shape[-1]))
        spread = weight.new_empty(weight.shape)
    else:
        gram, (centred, centre, spread) = None, (weight.new_empty(0) for _ in range(3))
    groups = _flatten_groups(devices.align_rows(x))
    partial_shape = groups.shape[0], math.ceil(groups.shape[1] / ROWS_PER_WARP), weight.shape[0]
    launch(
        extension.pool_products,
        *(groups, devices.align_rows(weight), winner, centre, spread, gram, sign),
        *(weight.new_empty(partial_shape), winner.new_empty(partial_shape)),
        *(extreme, mean, variance),
        allow_tensor_cores or devices.allows_tf32(),
    )
    return extreme, mean, variance, winner, centred, centre, spread


def _compute_gradients(
    x: Tensor,
    weight: Tensor,
    winner: Tensor,
    centre: Tensor,
    spread: Tensor,
    upstream: Tensor,
    to_mean: Tensor,
    to_variance: Tensor,
) -> tuple[Tensor, Tensor]:
    x, weight = devices.align_rows(x), devices.align_rows(weight)
    if centre.numel():
        rows = x.flatten(0, -2)
        with disable_autocast(x):
            base, slope = to_mean @ weight, weight.T @ (weight * to_variance[:, None])
            row_weight = 1 / rows.shape[0]
            to_rows = torch.addmm(base, rows, slope, beta=row_weight, alpha=2 * row_weight)
        to_x = to_rows.view(x.shape)
    else:
        to_x = torch.zeros_like(x)
    to_weight = torch.empty_like(weight)
    launch(
        extension.pool_products_gradient,
        *(_flatten_groups(x), weight, winner, centre, spread, upstream, to_mean, to_variance),
        *(to_x, to_weight),
    )
    return to_x, to_weight


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, _, statistics, _ = inputs
    winner, centred, centre, spread = output[3:]
    ctx.mark_non_differentiable(centred, centre, spread)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(centred if statistics else x, weight, winner, centre, spread)


def _run_backward(
    compute_gradients: Any, ctx: Any, *upstream: Tensor | None
) -> tuple[Tensor | None, ...]:
    _, weight, winner, _, spread = saved = ctx.saved_tensors
    shapes = winner.shape, spread.shape[0], spread.shape[0]
    present = (
        weight.new_zeros(shape) if gradient is None else gradient
        for gradient, shape in zip(upstream, shapes, strict=False)
    )
    return *compute_gradients(*saved, *present), None, None, None


register_operator(
    "spread_to_points(Tensor x, Tensor weight, Tensor winner, Tensor centre, Tensor spread, "
    "Tensor upstream, Tensor to_mean, Tensor to_variance) -> (Tensor, Tensor)",
    _compute_gradients,
    lambda x, weight, *_: (weight.new_empty(x.shape), weight.new_empty(weight.shape)),
)
register_operator(
    "pool_products(Tensor x, Tensor weight, Tensor sign, bool statistics, bool allow_tensor_cores) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run_pooling,
    _allocate_outputs,
    (_save_for_backward, once_differentiable(partial(_run_backward, _ops.spread_to_points))),
)
