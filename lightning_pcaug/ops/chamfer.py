"""The Chamfer distance between clouds of any two sizes, dense or packed."""

import math
from itertools import accumulate
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.linalg import vector_norm

from lightning_pcaug.modes import can_read_without_sync
from lightning_pcaug.ops.checks import check_clouds
from lightning_pcaug.ops.matching import check_finite, select_dtype
from lightning_pcaug.ops.neighbours import find_nearest


@runtime_checkable
class PointBatch(Protocol):
    """`[B, N, C]` points without offsets, or `[T, C]` points with `[B + 1]`, as in `Clouds`."""

    points: Tensor
    offsets: Tensor | None


def chamfer_distance(
    a: Tensor | PointBatch, b: Tensor | PointBatch, squared: bool = False
) -> Tensor:
    """Return the `[B]` Chamfer distances between corresponding clouds of two batches.

    Each is the mean distance from a point of `a` to its nearest point of `b`, plus the same from
    `b` to `a`. Gradients reach both clouds, and memory is linear in the point count.

    Args:
        a: A `[B, N, C]` tensor, a jagged tensor, or dense or packed `Clouds`. Only xyz, the first
            three channels, is used.
        b: The same number of clouds, of any sizes and in any of those forms, on the same device.
        squared: Whether to average squared distances. PyTorch3D's default is the batch mean of
            that.

    Raises:
        ValueError: If a shape is wrong, a cloud is empty, or a coordinate is not finite. On a GPU
            or under `torch.compile`, coordinates are not checked, and such a pair gets a non-finite
            distance.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> a = torch.tensor([[[0.0, 0.0, 0.0]]])
        >>> b = torch.tensor([[[1.0, 0.0, 0.0], [3.0, 0.0, 0.0]]])
        >>> pcaug.chamfer_distance(a, b)  # 1 from a to b, plus 2 from b to a.
        tensor([3.])
    """
    (a, a_sizes), (b, b_sizes) = _get_coordinates(a, "a"), _get_coordinates(b, "b")
    dtype = select_dtype(a, b)
    if len(a_sizes) != len(b_sizes):
        raise ValueError(
            f"a holds {len(a_sizes)} clouds and b {len(b_sizes)}: give both the same batch size"
        )
    a, b = a.to(dtype), b.to(dtype)
    if a.ndim == b.ndim == 3:
        distances = _compute_dense(a, b, squared) + _compute_dense(b, a, squared)
    else:
        distances = _compute_packed(a, a_sizes, b, b_sizes, squared)
        distances = distances + _compute_packed(b, b_sizes, a, a_sizes, squared)
    if can_read_without_sync(a) and not math.isfinite(distances.detach().sum()):
        check_finite(a, b)
    return distances


def _get_coordinates(batch: Tensor | PointBatch, name: str) -> tuple[Tensor, list[int]]:
    """Return xyz, as `[B, N, 3]` or packed `[T, 3]`, and the size of each cloud."""
    points: Any = batch
    offsets = None
    if isinstance(batch, Tensor):
        if batch.is_nested:
            jagged: Any = batch.contiguous()  # which removes any gaps between the clouds
            points, offsets = jagged.values(), jagged.offsets()
    elif isinstance(batch, PointBatch):
        points, offsets = batch.points, batch.offsets
    is_bare_tensor = points is batch
    if is_bare_tensor:
        check_clouds(points, name)
    elif points.shape[-1] < 3:
        raise ValueError(f"{name} needs three channels (xyz), got {points.shape[-1]}")
    sizes = [points.shape[1]] * len(points) if offsets is None else offsets.diff().tolist()
    if 0 in sizes:
        raise ValueError(f"cloud {sizes.index(0)} of {name} is empty, so it has no nearest point")
    return points if points.shape[-1] == 3 else points[..., :3], sizes


def _compute_dense(queries: Tensor, points: Tensor, squared: bool) -> Tensor:
    """Return the `[B]` mean distances from `queries` to their nearest `points`."""
    return _compute_distances(queries, points, _find_nearest(queries, points), squared).mean(1)


def _compute_packed(
    queries: Tensor, query_counts: list[int], points: Tensor, point_counts: list[int], squared: bool
) -> Tensor:
    """Return `_compute_dense` for clouds of unequal sizes. Only the search loops over clouds."""
    queries, points = queries.reshape(1, -1, 3), points.reshape(1, -1, 3)
    pairs = zip(queries.split(query_counts, 1), points.split(point_counts, 1), strict=True)
    starts = accumulate(point_counts[:-1], initial=0)
    indices = [_find_nearest(*pair) + start for pair, start in zip(pairs, starts, strict=True)]
    distances = _compute_distances(queries, points, torch.cat(indices, 1), squared)[0]
    lengths = torch.tensor(query_counts, device=distances.device)
    # A sequential float32 sum of millions of distances would lose most of its digits.
    return torch.segment_reduce(distances.double(), "mean", lengths=lengths).to(distances.dtype)


def _find_nearest(queries: Tensor, points: Tensor) -> Tensor:
    if points.dtype == torch.float64:  # The kernels take float32, which a large offset would round.
        centre = points.detach().median(1, keepdim=True).values
        queries, points = (queries - centre).float(), (points - centre).float()
    return find_nearest(points, 1, queries)


def _compute_distances(queries: Tensor, points: Tensor, index: Tensor, squared: bool) -> Tensor:
    differences = queries - points.gather(1, index.expand(-1, -1, 3))
    # The subgradient of the norm at 0 is 0, so coincident points give no NaN.
    return differences.square().sum(2) if squared else vector_norm(differences, dim=2)
