"""Farthest-point sampling."""

import torch
from torch import Tensor

from lightning_pcaug.ops.checks import check_clouds, check_count
from lightning_pcaug.ops.native import (
    extension,
    is_exporting,
    launch,
    register_operator,
    select_kernel_device,
)


def farthest_point_sample(points: Tensor, count: int, start: Tensor | None = None) -> Tensor:
    """Return the indices of evenly spread points: each is the farthest from all earlier ones.

    Args:
        points: `[B, N, C]` clouds. Distances are computed from xyz in float32, after centring
            float64 coordinates.
        count: The number of points to select. A value above N is reduced to N.
        start: The `[B]` index of each cloud's first selected point, modulo N. By default 0.

    Returns:
        `[B, count]` distinct int64 indices.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> line = torch.tensor([[[float(x), 0.0, 0.0] for x in range(9)]])
        >>> pcaug.farthest_point_sample(line, count=3)
        tensor([[0, 8, 4]])
    """
    check_clouds(points)
    check_count(count, "count")
    batch, size, _ = points.shape
    if start is not None and start.shape != (batch,):
        raise ValueError(f"start must be [{batch}], one index per cloud, got {list(start.shape)}")
    if points.dtype == torch.float64:
        points = _subtract_median(points.detach())
    xyz = points.detach()[..., :3].float()
    sample = _sample_in_while_loop if is_exporting() else torch.ops.lightning_pcaug.farthest
    return sample(xyz, start, min(count, size))


def _sample_in_while_loop(points: Tensor, start: Tensor | None, count: int) -> Tensor:
    """Return the kernel's result from a `torch.while_loop`, which an export does not unroll."""
    planes = points.mT.contiguous()

    def select_next(
        step: Tensor, last: Tensor, distances: Tensor, index: Tensor
    ) -> tuple[Tensor, ...]:
        offsets = planes - planes.gather(2, last[:, None].expand(-1, 3, -1))
        # -1 is below any distance, so a selected point is not selected again, even in a tie.
        distances = distances.minimum((offsets * offsets).sum(1)).scatter(1, last, -1.0)
        index = last.where(slots == step, index)
        return step + 1, distances.argmax(1, keepdim=True), distances, index

    slots = torch.arange(count, device=points.device)
    index = slots.new_zeros(points.shape[0], count)
    first = index[:, :1].clone() if start is None else start[:, None].long() % points.shape[1]
    state = slots.new_zeros(()), first, torch.full_like(planes[:, 0], torch.inf), index
    return torch.while_loop(lambda step, *_: step < count, select_next, state)[-1]


def _subtract_median(points: Tensor) -> Tensor:
    """Centre each cloud on the median of about 32 of its points, which outliers do not move."""
    subsample = points[:, :: 1 + points.shape[1] // 32].sort(1).values
    return points - subsample[:, None, subsample.shape[1] // 2]


def _run_sampling(points: Tensor, start: Tensor | None, count: int) -> Tensor:
    device = select_kernel_device(points.device)
    start = None if start is None else start.to(device, torch.int64)
    index = torch.empty(len(points), count, dtype=torch.int64, device=device)
    workspace = index.new_empty(points.shape[:2], dtype=torch.int32)
    launch(extension.farthest, points.to(device), start, index, workspace)
    return index.to(points.device)


register_operator(
    "farthest(Tensor points, Tensor? start, SymInt count) -> Tensor",
    _run_sampling,
    lambda points, _, count: points.new_empty(points.shape[0], count, dtype=torch.int64),
)
