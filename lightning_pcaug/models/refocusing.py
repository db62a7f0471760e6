"""Refocusing (Levi and Gilboa, 2023): classify again without the most influential points."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_pcaug.models.classifier import Encoder, Level
from lightning_pcaug.models.outputs import get_logits
from lightning_pcaug.models.pointwise import PooledPointwise
from lightning_pcaug.modes import use_evaluation_mode
from lightning_pcaug.ops.checks import check_clouds
from lightning_pcaug.ops.neighbours import find_nearest, gather_points

# The number of pooled points, each channel's `[B, F]` maximum, and its point index.
Maximum = tuple[int, Tensor, Tensor]


def refocused(network: nn.Module, points: Tensor) -> Tensor:
    """Classify each cloud without the points that influence the network most.

    This improves robustness to outliers. A cloud of N points keeps the `floor(H * N)` points of
    least `influence`, where `H` is the entropy of the normalised influence divided by `log(N)`.

    Paper: Refocusing, Levi and Gilboa, 2023.

    Args:
        network: A classifier in evaluation mode that takes a maximum over the points.
        points: The `[B, N, C]` clouds.

    Returns:
        The `[B, num_classes]` logits.
    """
    counts = influence(network, points)
    point_count = points.shape[1]
    if point_count == 1 or len(points) == 0:
        return get_logits(network(points))
    probabilities = counts / counts.sum(1, keepdim=True)
    entropy = torch.special.entr(probabilities).sum(1) / math.log(point_count)
    # Uniform influence keeps all points despite rounding, and so does zero influence.
    retained_count = (entropy.nan_to_num(1) * point_count + 1e-3).long().clamp(1, point_count)
    # Padding would change the points' neighbours, so clouds are batched by their size.
    groups = {
        count: (retained_count == count).nonzero()[:, 0]
        for count in retained_count.unique().tolist()
    }
    batches = [
        gather_points(points[rows], select_least_influential(counts[rows], count))
        for count, rows in groups.items()
    ]
    logits = [get_logits(network(batch)) for batch in batches]
    return torch.cat(logits)[torch.cat(list(groups.values())).argsort()]


def sample_retained_indices(network: nn.Module, points: Tensor, max_fraction: float) -> Tensor:
    """Return the indices left after dropping a random fraction of the most influential points."""
    point_count = points.shape[1]
    with use_evaluation_mode(network):
        counts = influence(network, points)
    dropped_count = int(torch.rand(()) * max_fraction * point_count)
    return select_least_influential(counts, point_count - dropped_count)


def select_least_influential(counts: Tensor, retained_count: int) -> Tensor:
    """Return the sorted indices of each row's lowest `counts`. Ties keep the lower index."""
    return counts.argsort(dim=1, stable=True)[:, :retained_count].sort().values


@torch.no_grad()
def influence(network: nn.Module, points: Tensor) -> Tensor:
    """Count, for each point, the channels of the network's last max pooling that it determines.

    A channel whose maximum is exactly 0, as after an inactive ReLU, is not counted.

    Args:
        network: A classifier that takes a maximum over the points.
        points: The `[B, N, C]` clouds.

    Returns:
        The `[B, N]` counts, as floats.
    """
    check_clouds(points)
    with _record_maxima(network, len(points)) as recorder, torch.compiler.set_stance("force_eager"):
        network(points)
    point_count, values, point_indices = recorder.last() if recorder.last else (0, points, points)
    if recorder.levels and point_count == recorder.levels[-1].xyz.shape[1]:
        first, last = recorder.levels[0].xyz, recorder.levels[-1].xyz
        if last is not first:  # the indices refer to centres, each of which is one of the points
            point_count = first.shape[1]
            point_indices = find_nearest(first, 1, last)[..., 0].gather(1, point_indices)
    if point_count != points.shape[1]:
        found = f"its last is over {point_count}" if point_count else "it takes none"
        raise ValueError(
            f"refocusing needs a network that ends in a maximum over the {points.shape[1]} points, "
            f"but {found}"
        )
    counts = torch.zeros(points.shape[:2], device=points.device)
    return counts.scatter_add_(1, point_indices, (values != 0).float())


class _MaximumRecorder(TorchFunctionMode):
    """Records the latest maximum over one axis of a batch of matrices, for lazy evaluation."""

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self.batch_size = batch_size
        self.last: Callable[[], Maximum] | None = None
        self.levels: list[Level] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        if name in ("max", "amax") or "max_pool" in name:
            x = args[0] if args else kwargs["input"]
            pooled = result[0] if isinstance(result, tuple) else result
            axis = (kwargs or {}).get("dim", args[1] if len(args) > 1 else None)
            if "max_pool" in name:
                x, axis = x.flatten(2), 2
            self._record_maximum(x, axis[0] if isinstance(axis, list | tuple) else axis, pooled)
        return result

    def _record_maximum(self, x: Tensor, axis: Any, pooled: Tensor) -> None:
        if not isinstance(axis, int) or x.ndim < 3 or len(x) != self.batch_size:
            return
        rows = x.movedim(axis, -1)
        is_global = pooled.numel() * rows.shape[-1] == x.numel()
        if is_global and sum(length > 1 for length in rows.shape[1:-1]) <= 1:
            self.last = lambda: (rows.shape[-1], *rows.flatten(1, -2).max(2))

    def record_layer(self, layer: Any, inputs: tuple[Tensor, ...], pooled: Tensor) -> None:
        if (x := inputs[0]).ndim == 3:
            self.last = lambda: (x.shape[1], pooled, layer.winners(x))

    def record_levels(self, levels: list[Level]) -> list[Level]:
        self.levels = levels
        return levels


@contextmanager
def _record_maxima(network: nn.Module, batch_size: int) -> Iterator[_MaximumRecorder]:
    with ExitStack() as stack:
        recorder = _MaximumRecorder(batch_size)
        for submodule in network.modules():
            if isinstance(submodule, PooledPointwise):
                stack.enter_context(submodule.register_forward_hook(recorder.record_layer))
            if isinstance(submodule, Encoder):
                stack.enter_context(submodule.after_each_stage(recorder.record_levels))
        with recorder:
            yield recorder
