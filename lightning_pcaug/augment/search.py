"""Matching, nearest-point search and farthest-point sampling on either layout.

The kernels take dense batches. Packed clouds are split into chunks of one size, so that a single
call serves the whole batch, in time and memory that are linear in the point count.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_pcaug.augment.geometry import compute_distances
from lightning_pcaug.ops import farthest_point_sample, knn, match
from lightning_pcaug.ops.packed import get_cloud_index
from lightning_pcaug.structures.layout import Layout, PackedLayout

# The most points that one matching of packed clouds, or one nearest-point search, compares.
CHUNK_SIZE = 2048


class _Chunks(NamedTuple):
    """Packed clouds as K chunks of M slots. Each chunk is a stratified sample of its cloud.

    A cloud with c chunks puts one of every c consecutive points in each.

    Attributes:
        rows: `[K, M]` rows of the packed batch. Padding repeats the chunk's first row.
        is_real: `[K, M]`, false for padding, which comes last.
        cloud_index: `[K]`, the cloud of each chunk.
    """

    rows: Tensor
    is_real: Tensor
    cloud_index: Tensor

    def scatter(self, values: Tensor, total: int) -> Tensor:
        """Return the `[K, M]` values of the real slots as `[total]` values."""
        return values.new_empty(total).index_put_((self.rows[self.is_real],), values[self.is_real])


def _split_into_chunks(layout: PackedLayout) -> _Chunks:
    size = min(int(layout.point_counts.max()), CHUNK_SIZE)
    chunk_layout = layout.resize((layout.point_counts + size - 1) // size)
    cloud_index = get_cloud_index(chunk_layout.offsets, chunk_layout.total)
    strides = chunk_layout.point_counts[cloud_index, None]
    # With every c-th point, a chunk of a scan whose beams alternate would miss most of the beams.
    rng = torch.Generator().manual_seed(0)
    rotations = torch.randint(2**30, (size,), generator=rng, device="cpu")
    phases = (chunk_layout.get_local_index()[:, None] + rotations.to(layout.device)) % strides
    slots = torch.arange(size, device=layout.device)
    rows = layout.offsets[cloud_index, None] + strides * slots + phases
    is_real = rows < layout.offsets[cloud_index + 1, None]
    return _Chunks(rows.where(is_real, rows[:, :1]), is_real, cloud_index)


def match_points(a: Tensor, b: Tensor, tolerance: float, layout: Layout) -> Tensor:
    """Return the index of each point's match, for points `a` and `b` in the same layout."""
    a, b = a.detach(), b.detach()
    if a.shape[-1] > 3:
        a, b = a[..., :3], b[..., :3]
    if not isinstance(layout, PackedLayout):
        return match(a, b, tolerance).index
    rows, is_real, _ = chunks = _split_into_chunks(layout)
    a, b = a[rows], b[rows]
    # Both sides get the same distinct, distant points as padding, which match at no cost.
    low, high = torch.cat([a, b], 1).aminmax(dim=1, keepdim=True)
    extent = (high - low).amax(2, keepdim=True)
    padding = high + extent * (1 + _build_lattice(rows.shape[1], a))
    a, b = (points.where(is_real[..., None], padding) for points in (a, b))
    slots = match(a, b, tolerance).index
    # A point that was matched with padding nonetheless takes a partner that padding took.
    has_real_match = is_real.gather(1, slots)
    slots[is_real & ~has_real_match] = slots[~is_real & has_real_match]
    return chunks.scatter(rows.gather(1, slots), layout.total) - layout.expand(layout.offsets[:-1])


def _build_lattice(count: int, like: Tensor) -> Tensor:
    """Return `[count, 3]` distinct points in the unit cube."""
    steps = torch.linspace(0, 1, math.ceil(count ** (1 / 3)) + 1, device=like.device)
    return torch.cartesian_prod(steps, steps, steps)[:count].to(like.dtype)


def find_nearest_points(
    xyz: Tensor, layout: Layout, queries: Tensor, query_layout: Layout
) -> Tensor:
    """Return the index of each query's nearest point, among `CHUNK_SIZE` or fewer of its cloud."""
    strides = (layout.point_counts + CHUNK_SIZE - 1) // CHUNK_SIZE
    if not isinstance(query_layout, PackedLayout):
        return strides * knn(xyz[:, ::strides], 1, queries)[..., 0]
    counts = torch.as_tensor(layout.point_counts)[:, None]
    slots = torch.arange(min(int(counts.max()), CHUNK_SIZE), device=xyz.device)
    candidates = (slots * torch.as_tensor(strides)[:, None]).minimum(counts - 1).clamp_min(0)
    rows, _, cloud_index = chunks = _split_into_chunks(query_layout)
    nearest = knn(layout.gather(xyz, candidates)[cloud_index], 1, queries[rows])[..., 0]
    return chunks.scatter(candidates[cloud_index].gather(1, nearest), query_layout.total)


def sample_farthest_points(xyz: Tensor, count: int, start: Tensor, layout: Layout) -> Tensor:
    """Return `[B, count]` indices by farthest-point sampling from the `[B]` indices `start`."""
    if not isinstance(layout, PackedLayout):
        return farthest_point_sample(xyz, count, start)
    indices, distances = [start], torch.full_like(xyz[:, 0], math.inf)
    for _ in range(count - 1):
        distances = distances.minimum(compute_distances(xyz, indices[-1], layout))
        indices.append(layout.argmax(distances))
    return torch.stack(indices, 1)
