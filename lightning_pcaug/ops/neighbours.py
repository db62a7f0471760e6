"""Neighbour searches, and gathering by the indices that they return."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_pcaug.ops import devices
from lightning_pcaug.ops.checks import (
    check_clouds,
    check_count,
    check_range,
    disable_autocast,
    to_full_precision,
)
from lightning_pcaug.ops.native import extension, is_exporting, launch, register_operator

# The kernels rank by counting, which is quadratic in k.
MAX_K_ON_CPU, MAX_K_ON_GPU = 256, extension.MOST_NEIGHBOURS_ON_GPU
# Without a kernel, queries are processed in chunks of about this many distances.
MAX_DISTANCE_COUNT = 2**26


def knn(points: Tensor, k: int, queries: Tensor | None = None) -> Tensor:
    """Return the indices of each query's `k` nearest points, nearest first.

    The search is exact, by Euclidean distance over all channels. On a CPU, float32 points of up to
    three channels are searched with a k-d tree where that is faster, and equal distances are
    ordered by index.

    Args:
        points: `[B, N, C]` coordinates or features.
        k: The number of neighbours per query. A value above N is reduced to N.
        queries: `[B, M, C]` positions to search from. By default the points themselves, so that
            each is its own first neighbour.

    Returns:
        `[B, M, k]` int64 indices into `points`.

    Raises:
        ValueError: If a value is not finite. On a GPU or under `torch.compile`, values are not
            checked, and such a point counts as the farthest from every query.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> points = torch.tensor([[[0.0, 0, 0], [1, 0, 0], [5, 0, 0]]])
        >>> pcaug.knn(points, k=2).tolist()
        [[[0, 1], [1, 0], [2, 1]]]
    """
    index = find_nearest(points, k, queries)
    if points.is_cpu and not torch.compiler.is_compiling():
        for name, rows in (("points", points), ("queries", queries)):
            # A sum is the faster check, but can overflow.
            if rows is not None and not (rows.sum().isfinite() or rows.isfinite().all()):
                position = (~rows.isfinite()).nonzero()[0].tolist()
                raise ValueError(
                    f"{name} must be finite, but {name}{position} is {rows[*position]}"
                )
    return index


def find_nearest(points: Tensor, k: int, queries: Tensor | None = None) -> Tensor:
    """As `knn`, without its check: a cloud that is not finite affects only its own results."""
    is_self_query = queries is None
    points, queries = _prepare_inputs(points, points if queries is None else queries, k)
    k = min(k, points.shape[1])
    if _has_kernel(points):
        if k <= (MAX_K_ON_GPU if devices.on_gpu(points) else MAX_K_ON_CPU):
            return torch.ops.lightning_pcaug.knn(points, None if is_self_query else queries, k)
        if points.shape[2] > 3:
            points, queries = points.double(), queries.double()
    chunks: Sequence[Tensor] = [queries]
    if not torch.compiler.is_compiling():
        chunks = queries.split(max(MAX_DISTANCE_COUNT // max(points.shape[:2].numel(), 1), 1), 1)
    indices = [_compute_distance_scores(points, x).topk(k, largest=False).indices for x in chunks]
    return torch.cat(indices, 1)


def _compute_distance_scores(points: Tensor, queries: Tensor) -> Tensor:
    """Return `[B, M, N]` scores that sort along N as the distances do."""
    if points.shape[2] <= 3:
        axes = zip(queries[:, :, None].unbind(3), points[:, None].unbind(3), strict=True)
        return functools.reduce(torch.add, ((a - b).square() for a, b in axes))
    with disable_autocast(points):
        mean = points.mean(1, keepdim=True)
        points, queries = points - mean, queries - mean
        return torch.baddbmm(points.square().sum(2)[:, None], queries, points.mT, alpha=-2)


def ball_query(points: Tensor, centres: Tensor, radius: float, k: int) -> Tensor:
    """Return the indices of the first `k` points, in index order, within `radius` of each centre.

    If a ball has fewer than `k` points, its first index fills the remaining entries. If it has
    none, the index of the nearest point fills all.

    Args:
        points: `[B, N, C]` clouds. Only xyz, the first three channels, is used.
        centres: The `[B, M, C]` centres of the balls.
        radius: The radius, in the unit of the coordinates. A point at exactly this distance is
            inside.
        k: The number of indices per centre. A value above N is reduced to N.

    Returns:
        `[B, M, k]` int64 indices into `points`.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> points = torch.tensor([[[0.0, 0, 0], [1, 0, 0], [5, 0, 0]]])
        >>> pcaug.ball_query(points, points[:, :1], radius=2.0, k=3).tolist()
        [[[0, 1, 0]]]
    """
    check_clouds(points)
    check_range(radius, "radius", 0)
    points, centres = _prepare_inputs(points[..., :3], centres[..., :3], k)
    size = points.shape[1]
    k = min(k, size)
    if _has_kernel(points):
        return torch.ops.lightning_pcaug.ball_query(points, centres, k, radius)
    squares = (centres[:, :, None] - points[:, None]).square().sum(3)
    # Rounded before it is squared, as the distances are, or a point at the radius would be outside.
    limit = points.new_full((), radius).square()
    inside = torch.arange(size, device=points.device).where(squares <= limit, size)
    index = inside.topk(k, largest=False).values
    first = torch.where(index[..., :1] < size, index[..., :1], squares.argmin(2, keepdim=True))
    return torch.where(index < size, index, first)


def gather_points(values: Tensor, index: Tensor) -> Tensor:
    """Return the values of each cloud's points at the given indices.

    Args:
        values: `[B, N, ...]` coordinates or features.
        index: `[B, *shape]` integers from 0 to N - 1, as from `knn`. Any other value is an error,
            which on a GPU is a device-side assertion.

    Returns:
        The `[B, *shape, ...]` values.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> points = torch.rand(2, 100, 3)
        >>> pcaug.gather_points(points, pcaug.knn(points, k=8)).shape
        torch.Size([2, 100, 8, 3])
    """
    batch, size = values.shape[:2]
    if index.ndim < 1 or index.shape[0] != batch or index.is_floating_point():
        raise ValueError(
            f"index must be [{batch}, ...] integers, got {index.dtype} {list(index.shape)}"
        )
    # `gather` checks each index against its own cloud's size.
    all_rows = torch.arange(batch * size, device=index.device).view(batch, size)
    rows = all_rows.gather(1, index[..., None].flatten(1).long())
    gathered = values.flatten(0, 1).index_select(0, rows.flatten())
    return gathered.view(*index.shape, *values.shape[2:])


def _has_kernel(points: Tensor) -> bool:
    if is_exporting():
        return False
    return points.dtype == torch.float32 and (points.is_cpu or devices.on_gpu(points))


def _prepare_inputs(points: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    check_count(k, "k")
    if (
        (points.ndim, queries.ndim) != (3, 3)
        or points.shape[::2] != queries.shape[::2]
        or 0 in points.shape[1:]
    ):
        raise ValueError(
            f"expected points [B, N, C] and queries [B, M, C] with N and C at least 1, "
            f"got {list(points.shape)} and {list(queries.shape)}"
        )
    if points.device != queries.device:
        raise ValueError(f"points are on {points.device} and queries on {queries.device}")
    converted = to_full_precision(points.detach())
    return converted, converted if queries is points else queries.detach().to(converted.dtype)


def _allocate_index(points: Tensor, queries: Tensor | None, k: int, *_: Any) -> Tensor:
    shape = (points if queries is None else queries).shape[:2]
    return points.new_empty(*shape, k, dtype=torch.int64)


def _run_knn(points: Tensor, queries: Tensor | None, k: int) -> Tensor:
    points, index = points.contiguous(), _allocate_index(points, queries, k)
    batch, size, channels = points.shape
    centred = lengths = None
    if devices.on_gpu(points) and channels > 3:
        points = devices.align_rows(devices.pad_channels(points))
        queries = None if queries is None else devices.align_rows(devices.pad_channels(queries))
        rows = batch * (size + (0 if queries is None else queries.shape[1]))
        centred, lengths = points.new_empty(rows, points.shape[2]), points.new_empty(rows)
    launch(extension.knn, points, points if queries is None else queries, index, centred, lengths)
    return index


def _run_ball_query(points: Tensor, centres: Tensor, k: int, radius: float) -> Tensor:
    index = _allocate_index(points, centres, k)
    launch(extension.ball_query, points, centres, radius, index)
    return index


register_operator(
    "knn(Tensor points, Tensor? queries, SymInt k) -> Tensor", _run_knn, _allocate_index
)
register_operator(
    "ball_query(Tensor points, Tensor centres, SymInt k, float radius) -> Tensor",
    _run_ball_query,
    _allocate_index,
)
