"""Per-cloud operations on dense and packed batches, so that each method is written once.

Per-point values have the shape `[*layout.shape, ...]`: `[B, N, ...]` if dense, `[T, ...]` if
packed. Scores have one value per point. Per-cloud values are `[B, ...]`. Point indices are local:
they start at 0 in each cloud.
"""

from functools import cached_property

import torch
from torch import Tensor

from lightning_pcaug.ops import gather_points
from lightning_pcaug.ops.packed import (
    gather_rows,
    get_cloud_index,
    get_means,
    get_offsets,
    mask_lowest,
    repeat_per_point,
)
from lightning_pcaug.structures.fields import apply_as_signed


class DenseLayout:
    """`batch_size` clouds of `point_counts` points each. No method reads from the device."""

    offsets = None

    def __init__(self, batch_size: int, point_count: int, device: torch.device) -> None:
        self.batch_size, self.point_counts, self.device = batch_size, point_count, device
        self.shape: tuple[int, ...] = (batch_size, point_count)

    def resize(self, point_counts: Tensor) -> "DenseLayout":
        """Return the layout with `point_counts` points per cloud, given as a scalar."""
        return DenseLayout(self.batch_size, int(point_counts), self.device)

    def get_local_index(self) -> Tensor:
        """Return each point's index in its cloud."""
        return torch.arange(self.point_counts, device=self.device).expand(self.shape)

    def expand(self, per_cloud: Tensor) -> Tensor:
        """Return per-cloud values in a shape that broadcasts against per-point values."""
        return per_cloud[:, None]

    def sum(self, scores: Tensor) -> Tensor:
        return scores.sum(1)

    def mean(self, values: Tensor) -> Tensor:
        """Return the `[B]` means of scores, or the `[B, 3]` means of coordinates."""
        return values.mean(1)

    def std(self, xyz: Tensor) -> Tensor:
        """Return the `[B]` standard deviations of all three coordinates together."""
        return xyz.std((1, 2))

    def amax(self, scores: Tensor) -> Tensor:
        return scores.amax(1)

    def argmax(self, scores: Tensor) -> Tensor:
        return scores.argmax(1)

    def argsort(self, scores: Tensor) -> Tensor:
        return scores.argsort(dim=1, stable=True)

    def cumsum(self, mask: Tensor) -> Tensor:
        return mask.cumsum(1)

    def find_ranked(self, scores: Tensor, rank: Tensor, limit: int | Tensor) -> Tensor:
        """Return the `[B]` points with the `rank`-th highest score, for ranks below `limit`."""
        return scores.topk(max(int(limit), 1)).indices.gather(1, rank[:, None])[:, 0]

    def mask_lowest(self, scores: Tensor, counts: Tensor) -> Tensor:
        """Return a mask of the `counts` `[B]` lowest scores in each cloud."""
        is_selected = self.get_local_index() < counts[:, None]
        return torch.empty_like(is_selected).scatter_(1, self.argsort(scores), is_selected)

    def gather(self, values: Tensor, index: Tensor) -> Tensor:
        """Return the values at `[B, *shape]` indices, as `[B, *shape, ...]`."""
        if index.ndim == 1:
            return values[torch.arange(self.batch_size, device=self.device), index]
        return apply_as_signed(lambda x: gather_points(x, index), values)

    def take(self, values: Tensor, index: Tensor, target: "Layout | None" = None) -> Tensor:
        """Return the values at a per-point `index`, which has the layout `target`, or this one."""
        if values.ndim == 2:
            return apply_as_signed(lambda x: x.gather(1, index), values)
        return self.gather(values, index)

    def take_from(self, values: Tensor, partner: Tensor, index: Tensor | None) -> Tensor:
        """Return the values of each cloud's `[B]` `partner`, at a per-point `index` if given."""
        values = apply_as_signed(lambda x: x.index_select(0, partner), values)
        return values if index is None else self.gather(values, index)

    def concatenate(self, values: Tensor, appended: Tensor, target: "Layout") -> Tensor:
        """Return each cloud's `values` followed by its `appended` ones, in the layout `target`."""
        return torch.cat([values, appended], 1)


class PackedLayout:
    """`total` points, split into clouds by `offsets`. The methods are those of `DenseLayout`.

    A reduction over an empty cloud, and a value gathered from one, are finite but arbitrary.
    """

    def __init__(self, offsets: Tensor, total: int) -> None:
        self.offsets, self.total, self.device = offsets, total, offsets.device
        self.batch_size = offsets.shape[0] - 1
        self.shape: tuple[int, ...] = (total,)

    @cached_property
    def point_counts(self) -> Tensor:
        return self.offsets.diff()

    def resize(self, point_counts: Tensor) -> "PackedLayout":
        offsets = get_offsets(point_counts.long())
        return PackedLayout(offsets, int(offsets[-1]))

    def get_local_index(self) -> Tensor:
        return torch.arange(self.total, device=self.device) - self.expand(self.offsets[:-1])

    def expand(self, per_cloud: Tensor) -> Tensor:
        return repeat_per_point(per_cloud, self.offsets, self.total)

    def sum(self, scores: Tensor) -> Tensor:
        return self._reduce_scores(scores, "sum")

    def mean(self, values: Tensor) -> Tensor:
        if values.ndim == 1:
            return self._reduce_scores(values, "mean")
        return get_means(values, self.offsets)

    def std(self, xyz: Tensor) -> Tensor:
        deviations = xyz - self.expand(self.mean(xyz).mean(1, keepdim=True))
        degrees_of_freedom = (3 * self.point_counts - 1).clamp_min(1)
        return (self.sum(deviations.square().sum(1)) / degrees_of_freedom).sqrt()

    def amax(self, scores: Tensor) -> Tensor:
        return self._reduce_scores(scores, "max")

    def _reduce_scores(self, scores: Tensor, reduction: str) -> Tensor:
        # A sequential float32 sum of millions of points would lose most of its digits.
        result = torch.segment_reduce(scores.double(), reduction, offsets=self.offsets, unsafe=True)
        dtype = scores.dtype if scores.is_floating_point() else torch.int64
        return result.where(self.point_counts > 0, 0).to(dtype)

    def argmax(self, scores: Tensor) -> Tensor:
        is_maximum = scores == self.expand(self.amax(scores))
        return self.amax(self.get_local_index() * is_maximum)

    def argsort(self, scores: Tensor) -> Tensor:
        rows = scores.argsort(stable=True)
        rows = rows[get_cloud_index(self.offsets, self.total)[rows].argsort(stable=True)]
        return rows - self.expand(self.offsets[:-1])

    def cumsum(self, mask: Tensor) -> Tensor:
        totals = get_offsets(mask.long())
        return totals[1:] - self.expand(totals[self.offsets[:-1]])

    def find_ranked(self, scores: Tensor, rank: Tensor, limit: int | Tensor) -> Tensor:
        return self.gather(self.argsort(-scores), rank)

    def mask_lowest(self, scores: Tensor, counts: Tensor) -> Tensor:
        return mask_lowest(scores, self.offsets, counts.long().minimum(self.point_counts))

    def gather(self, values: Tensor, index: Tensor) -> Tensor:
        if self.total == 0:
            return values.new_zeros(*index.shape, *values.shape[1:])
        rows = index + self.offsets[:-1].view(-1, *[1] * (index.ndim - 1))
        # An empty cloud at the end of the batch starts after the last row.
        return values[rows.clamp_max(self.total - 1)]

    def take(self, values: Tensor, index: Tensor, target: "Layout | None" = None) -> Tensor:
        return gather_rows(values, (target or self).expand(self.offsets[:-1]) + index)

    def take_from(self, values: Tensor, partner: Tensor, index: Tensor | None) -> Tensor:
        assert index is not None, "clouds of unequal sizes have no default correspondence"
        return gather_rows(values, self.expand(self.offsets[partner]) + index)

    def concatenate(self, values: Tensor, appended: Tensor, target: "Layout") -> Tensor:
        is_appended = target.get_local_index() >= target.expand(self.point_counts)
        rows = torch.where(
            is_appended, self.total + is_appended.cumsum(0), (~is_appended).cumsum(0)
        )
        return gather_rows(torch.cat([values, appended]), rows - 1)


Layout = DenseLayout | PackedLayout


def get_layout(values: Tensor, offsets: Tensor | None = None) -> Layout:
    """Return the layout of `[B, N, ...]` values, or of `[T, ...]` values with `offsets`."""
    if offsets is None:
        return DenseLayout(values.shape[0], values.shape[1], values.device)
    return PackedLayout(offsets, values.shape[0])
