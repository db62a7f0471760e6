"""Maxima over a graph's edges whose backward pass visits only the argmax edges.

The kernels take float32 on a CPU. `neighbours` is `[B, M, k]` int64, with every index below N.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightning_pcaug.ops.edges import Edges
from lightning_pcaug.ops.native import extension, launch, on_cpu_in_float32, register_operator
from lightning_pcaug.ops.neighbours import gather_points
from lightning_pcaug.ops.products import pack_weight

_ops = torch.ops.lightning_pcaug


def compute_max_difference(source: Tensor, neighbours: Tensor) -> Tensor:
    """Return `[B, M, C]`: each centre's maximum over its neighbours, minus its first one."""
    if on_cpu_in_float32(source):
        return _ops.edge_maximum(source, neighbours, None, None)[0]
    return Edges(source, neighbours).maximum() - gather_points(source, neighbours[..., 0])


def compute_max_activated_product(edges: Edges, weight: Tensor) -> Tensor:
    """Return `linear(relu(edges.values()), weight).amax(2)` for edges with `own` and no weight."""
    return _ops.edge_maximum(edges.source, edges.neighbours, edges.own, weight)[0]


def _allocate_maxima(
    source: Tensor, index: Tensor, _own: Tensor | None, weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    output_count = source.shape[2] if weight is None else weight.shape[0]
    best = source.new_empty(*index.shape[:2], output_count)
    return best, torch.empty_like(best, dtype=torch.int32)


def _compute_maxima(
    source: Tensor, index: Tensor, own: Tensor | None, weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    best, winner = _allocate_maxima(source, index, own, weight)
    packed = None if weight is None else pack_weight(weight)
    launch(extension.edge_maximum, source, index, own, packed, best, winner)
    return best, winner


def _allocate_gradients(
    source: Tensor, _index: Tensor, own: Tensor | None, weight: Tensor | None, *_: Any
) -> tuple[Tensor, ...]:
    return tuple(source.new_empty(0 if x is None else x.shape) for x in (source, own, weight))


def _compute_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    to_source, to_own, to_weight = _allocate_gradients(*arguments)
    per_thread = to_weight.new_zeros(torch.get_num_threads(), *to_weight.shape)
    launch(extension.edge_maximum_gradient, *arguments, to_source.zero_(), to_own, per_thread)
    return to_source, to_own, per_thread.sum(0)


@once_differentiable
def _run_backward(ctx: Any, upstream: Tensor, _winner: Tensor) -> tuple[Tensor | None, ...]:
    source, index, own, weight, winner = ctx.saved_tensors
    to_source, to_own, to_weight = _ops.edge_maximum_gradient(
        source, index, own, weight, upstream, winner
    )
    return (to_source, None, None, None) if weight is None else (to_source, None, to_own, to_weight)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs, output[1])


_INPUTS = "Tensor source, Tensor index, Tensor? own, Tensor? weight"
register_operator(
    f"edge_maximum_gradient({_INPUTS}, Tensor upstream, Tensor winner) -> (Tensor, Tensor, Tensor)",
    _compute_gradients,
    _allocate_gradients,
)
register_operator(
    f"edge_maximum({_INPUTS}) -> (Tensor, Tensor)",
    _compute_maxima,
    _allocate_maxima,
    (_save_for_backward, _run_backward),
)
