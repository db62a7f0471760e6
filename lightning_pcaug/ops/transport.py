"""Optimal transport between clouds of any two sizes, dense or packed, on the CPU."""

import math
import operator
from typing import Any

import torch
from torch import Tensor

from lightning_pcaug.ops import matching
from lightning_pcaug.ops.checks import convert_offsets
from lightning_pcaug.ops.native import extension, launch, register_operator


def compute_transport_cost(
    a: Tensor,
    b: Tensor,
    tolerance: float,
    squared: bool,
    *,
    a_offsets: Tensor | None = None,
    b_offsets: Tensor | None = None,
    crossed: bool = False,
) -> Tensor:
    """Return each pair's cost on the device of `a`, from checked xyz coordinates.

    A side is `[B, N, 3]`, or `[T, 3]` if it has offsets. `crossed` pairs each cloud of `a` with
    each of `b`, row by row.
    """
    keep_plans = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    options = float(tolerance), bool(squared), crossed, keep_plans
    solve = torch.ops.lightning_pcaug.transport.default
    return solve(a.cpu(), b.cpu(), a_offsets, b_offsets, *options)[0].to(a.device)


def _allocate_outputs(
    a: Tensor,
    b: Tensor,
    a_offsets: Tensor | None,
    b_offsets: Tensor | None,
    _tolerance: float,
    _squared: bool,
    crossed: bool,
    keep_plans: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return `(cost, index, mass, distance)`: each pair's cost, and the flows of all plans.

    A flow moves `mass` over `distance`. The three rows of `index` are its pair, and its points in
    the flattened `a` and `b`. Unused flows are all zeros.
    """
    pair_count = matching.count_clouds(a, a_offsets)
    if crossed:
        pair_count *= matching.count_clouds(b, b_offsets)
    if not keep_plans:
        flow_count = 0
    elif a_offsets is None and b_offsets is None:
        sizes = operator.index(a.shape[1]), operator.index(b.shape[1])
        flow_count = pair_count * extension.get_max_flow_count(*sizes)
    else:
        # get_max_flow_count(n, m) is at most 2.5 (n + m).
        flow_count = 5 * (a.numel() // 3 + b.numel() // 3) // 2
    index = a.new_zeros(3, flow_count, dtype=torch.int64)
    return a.new_empty(pair_count), index, a.new_zeros(flow_count), a.new_zeros(flow_count)


def _check_offsets(offsets: Tensor | None, points: Tensor, name: str) -> Tensor | None:
    """Return `offsets` as int64 on the CPU. The operator reads them, so no compiled graph does."""
    if offsets is None:
        return None
    offsets = convert_offsets(offsets, points, f"{name}_offsets")
    sizes = offsets.diff()
    if sizes.min() == 0:
        raise ValueError(
            f"cloud {int(sizes.argmin())} of {name} is empty, and has no distance to another: "
            "remove that pair from the batch"
        )
    matching.check_point_count(int(sizes.max()))
    return offsets


def _solve_transport(
    a: Tensor, b: Tensor, a_offsets: Tensor | None, b_offsets: Tensor | None, *options: Any
) -> tuple[Tensor, ...]:
    inputs = a, b, _check_offsets(a_offsets, a, "a"), _check_offsets(b_offsets, b, "b")
    outputs = _allocate_outputs(*inputs, *options)
    launch(extension.transport, *inputs, *outputs, *options[:-1])
    if any(map(math.isnan, outputs[0].tolist())):
        matching.check_finite(a, b)
    return outputs


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    a, b, _, _, _, ctx.squared, _, _ = inputs
    _, index, mass, distance = output
    ctx.mark_non_differentiable(mass)
    ctx.save_for_backward(a, b, index, mass, distance)


def _compute_gradients(
    ctx: Any, cost_gradient: Tensor, _index: Tensor, _mass: Tensor, distance_gradient: Tensor
) -> tuple[Any, ...]:
    """`distance_gradient` is zero, except in a second derivative."""
    a, b, (pair, a_row, b_row), mass, distance = ctx.saved_tensors
    offset = a.flatten(0, -2).index_select(0, a_row) - b.flatten(0, -2).index_select(0, b_row)
    weight = cost_gradient.index_select(0, pair) * mass + distance_gradient
    gradient = weight[:, None] * matching.compute_cost_gradient(offset, distance, ctx.squared)
    return _sum_rows(gradient, a_row, a), -_sum_rows(gradient, b_row, b), *[None] * 6


def _sum_rows(values: Tensor, rows: Tensor, points: Tensor) -> Tensor:
    """Return the sums of `[E, 3]` `values` by their row in `points`, in the shape of `points`."""
    sums = values.new_zeros(points.numel() // 3, 3)
    return sums.scatter_add(0, rows[:, None].expand(-1, 3), values).view(points.shape)


register_operator(
    "transport(Tensor a, Tensor b, Tensor? a_offsets, Tensor? b_offsets, float tolerance,"
    " bool squared, bool crossed, bool keep_plans) -> (Tensor, Tensor, Tensor, Tensor)",
    _solve_transport,
    _allocate_outputs,
    (_save_for_backward, _compute_gradients),
)
