"""Transforms that drop or reorder points. Except for `ShufflePoints`, they keep the order."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_pcaug.augment.draws import Rng
from lightning_pcaug.augment.scenes.parameters import sample_mask, sample_points
from lightning_pcaug.augment.selection import SelectionTransform
from lightning_pcaug.ops import packed
from lightning_pcaug.ops.checks import check_choice, check_count, check_positive, check_range
from lightning_pcaug.structures import Clouds, Selection
from lightning_pcaug.structures.adapters import Batch
from lightning_pcaug.structures.fields import convert_like

GRID_COORD = "grid_coord"


def _scale_counts(counts: Tensor, fraction: float) -> Tensor:
    """Return `floor(fraction * counts)`, but at least 1 for a cloud that has points."""
    if fraction == 1:
        return counts
    return counts.double().mul_(fraction).long().clamp_min_(1).minimum(counts)


def _scale_dense_count(clouds: Clouds, fraction: float) -> int:
    """Return `_scale_counts` for the size that the clouds have if they come from a dense batch."""
    return max(int(clouds.points.shape[0] // clouds.batch_size * fraction), 1)


class GridSample(SelectionTransform):
    """Subsamples each cloud to one point per cell of a regular grid (voxel sampling).

    A point's cell is `floor(xyz / grid_size)`. The kept points are not moved, and keep their order.
    The clouds end with unequal sizes, so pass one cloud, `Clouds` or another packed type, and not a
    `[B, N, C]` tensor.

    Args:
        grid_size: The edge length of a cell, in the unit of the coordinates; above 0.
        random: Whether each cell keeps a uniformly random point. Otherwise it keeps its first.
        return_grid_coord: Whether to add the per-point field "grid_coord": int64 cell coordinates,
            which start at 0 in each cloud. Later transforms do not update it.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> points = torch.tensor([[0.25, 0, 0], [0.75, 0, 0], [1.5, 0, 0]])
        >>> sampler = pcaug.GridSample(grid_size=1.0, random=False)
        >>> sampler(points)[:, 0]
        tensor([0.2500, 1.5000])
        >>> sampled, inverse = sampler.sample_with_inverse(points)
        >>> inverse  # The sampled point that represents each input point.
        tensor([0, 0, 1])
    """

    applies_separately = True
    reads_fields = False

    def __init__(
        self, grid_size: float, random: bool = True, return_grid_coord: bool = False
    ) -> None:
        super().__init__()
        check_positive(grid_size, "grid_size")
        self.grid_size, self.random, self.return_grid_coord = grid_size, random, return_grid_coord

    def select(self, clouds: Clouds, rng: Rng) -> Selection:
        return self._select_cells(clouds, rng)

    def sample_with_inverse[Data: Batch](self, data: Data, rng: Rng = None) -> tuple[Data, Any]:
        """Return `(sampled, inverse)`, where `inverse` is each input point's row in `sampled`.

        That row holds the point kept for its cell. Given predictions for the sampled points,
        `predictions[inverse]` labels all input points. `inverse` is a NumPy array if the
        coordinates are one. A Pointcept dict also stores it under "inverse", where Pointcept's
        evaluator reads it.

        Args:
            data: One cloud or a batch, of any type that a `Transform` takes.
            rng: The `torch.Generator` to draw from. By default, torch's global one.
        """
        clouds, restore = self.convert_input(data)
        representatives = clouds.points.new_empty(
            clouds.points.shape[:-1].numel(), dtype=torch.int64
        )
        selection = self._select_cells(clouds.to_packed(), rng, representatives)
        assert selection.index is not None
        output_rows = torch.empty_like(representatives)
        output_rows[selection.index] = torch.arange(len(selection.index), device=output_rows.device)
        inverse = packed.gather_rows(output_rows, representatives).view(clouds.points.shape[:-1])
        result = restore(clouds.select(selection))
        coordinates = data.get("coord", data.get("pos")) if isinstance(data, Mapping) else data
        inverse = convert_like(inverse, coordinates)
        if isinstance(data, Mapping) and "coord" in data:
            result["inverse"] = inverse
        return result, inverse

    def _select_cells(
        self, clouds: Clouds, rng: Rng, representatives: Tensor | None = None
    ) -> Selection:
        offsets = clouds.get_offsets()
        cells = packed.get_cell_keys(clouds.xyz, offsets, self.grid_size)
        mask = packed.choose_per_cell(cells, offsets, self.random, rng, representatives)
        index, new_offsets = packed.select_masked(mask, offsets)
        fields = {}
        if self.return_grid_coord:
            keys = packed.gather_rows(cells.keys, index)
            fields[GRID_COORD] = packed.unpack_cell_keys(keys, cells.bits)
        return Selection(index, new_offsets, fields)


class SphereCrop(SelectionTransform):
    """Keeps the points of each cloud that are nearest to a centre, in their order.

    Pass `max_points`, `fraction` or both; the smaller count applies. A dense batch stays dense.

    Args:
        max_points: The largest number of points to keep, at least 1. None sets no limit.
        fraction: The largest fraction of the points to keep, from 0 to 1. At least one point is
            kept.
        centre: "random" for a uniformly chosen point of the cloud, or "box" for the centre of its
            bounding box.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> line = torch.tensor([[float(x), 0.0, 0.0] for x in range(9)])
        >>> pcaug.SphereCrop(max_points=3, centre="box")(line)[:, 0]
        tensor([3., 4., 5.])
    """

    reads_fields = False

    def __init__(
        self,
        max_points: int | None = None,
        fraction: float = 1.0,
        centre: Literal["random", "box"] = "random",
    ) -> None:
        super().__init__()
        if max_points is not None:
            check_count(max_points, "max_points")
        elif fraction == 1:
            raise ValueError("SphereCrop needs max_points, or a fraction below 1")
        check_range(fraction, "fraction", 0, 1)
        check_choice(centre, "centre", ("random", "box"))
        self.max_points, self.fraction, self.centre = max_points, fraction, centre

    def select(self, clouds: Clouds, rng: Rng) -> Selection:
        xyz, offsets = clouds.xyz, clouds.get_offsets()
        if self.centre == "random":
            centres = sample_points(clouds, rng)
        else:
            low, high = packed.get_bounds(xyz, offsets)
            centres = low.lerp(high, 0.5)
        sizes, limit = offsets.diff(), self.max_points or xyz.shape[0]
        counts = _scale_counts(sizes, self.fraction).clamp_max(limit)
        point_count = min(_scale_dense_count(clouds, self.fraction), limit)
        if torch.equal(counts, sizes):
            return Selection(None, offsets, point_count=point_count)
        distances = packed.get_squared_distances(xyz, offsets, centres)
        mask = packed.mask_lowest(distances, offsets, counts)
        return Selection(*packed.select_masked(mask, offsets), point_count=point_count)


class BoxCrop(SelectionTransform):
    """Keeps the points inside a fixed axis-aligned box, including those on its faces.

    A cloud may become empty. The clouds end with unequal sizes, so pass one cloud, `Clouds` or
    another packed type, and not a `[B, N, C]` tensor.

    Args:
        low: The smallest x, y and z to keep, in the unit of the coordinates. `-math.inf` sets no
            limit.
        high: The largest x, y and z to keep. `math.inf` sets no limit.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> line = torch.tensor([[float(x), 0.0, 0.0] for x in range(9)])
        >>> pcaug.BoxCrop(low=[2, -1, -1], high=[4, 1, 1])(line)[:, 0]
        tensor([2., 3., 4.])
    """

    reads_fields = False

    def __init__(self, low: Sequence[float], high: Sequence[float]) -> None:
        super().__init__()
        if not (len(low) == len(high) == 3 and all(a <= b for a, b in zip(low, high, strict=True))):
            raise ValueError(f"low and high must be x, y, z with low <= high, got {low} and {high}")
        self.low, self.high = low, high

    def select(self, clouds: Clouds, rng: Rng) -> Selection:
        xyz, offsets = clouds.xyz, clouds.get_offsets()
        corners = torch.tensor([self.low, self.high], dtype=xyz.dtype)
        corners = corners.to(xyz.device, non_blocking=True)
        low, high = corners[:, None].expand(2, clouds.batch_size, 3)
        mask = packed.mask_in_box(xyz, offsets, low, high)
        return Selection(*packed.select_masked(mask, offsets))


class BlockCrop(SelectionTransform):
    """Keeps a vertical square column of each cloud, centred on a uniformly random point.

    The clouds end with unequal sizes, so pass one cloud, `Clouds` or another packed type, and not a
    `[B, N, C]` tensor.

    Args:
        size: The edge length of the square, in the unit of the coordinates; above 0.

    Examples:
        The block is at most 2 wide and deep, and has the room's full height:

        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> room = {"coord": torch.rand(10_000, 3) * 10}  # z is up.
        >>> block = pcaug.BlockCrop(size=2.0)(room)["coord"]
        >>> (block.amax(dim=0) - block.amin(dim=0) <= 2).tolist()
        [True, True, False]
    """

    reads_fields = False

    def __init__(self, size: float) -> None:
        super().__init__()
        check_positive(size, "size")
        self.size = size

    def select(self, clouds: Clouds, rng: Rng) -> Selection:
        xyz, offsets = clouds.xyz, clouds.get_offsets()
        centres = sample_points(clouds, rng)
        half_size = xyz.new_full((3,), self.size / 2)
        half_size[clouds.up_index].fill_(math.inf)
        mask = packed.mask_in_box(xyz, offsets, centres - half_size, centres + half_size)
        return Selection(*packed.select_masked(mask, offsets))


class RandomDropout(SelectionTransform):
    """Removes a fraction of each cloud's points, chosen uniformly. The rest keep their order.

    With `p` below 1 the clouds end with unequal sizes, so pass one cloud, `Clouds` or another
    packed type, and not a `[B, N, C]` tensor. `PointDropout` keeps the point count instead.

    Args:
        fraction: The fraction to remove, from 0 to 1. A cloud of N points keeps
            `floor((1 - fraction) * N)`, and at least one.
        p: The probability of changing each cloud, from 0 to 1.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> clouds = pcaug.Clouds(torch.rand(300, 3), offsets=[0, 100, 300])
        >>> pcaug.RandomDropout(fraction=0.25)(clouds).num_points_per_cloud
        tensor([ 75, 150])
    """

    applies_separately = True
    reads_fields = False

    def __init__(self, fraction: float = 0.2, p: float = 1.0) -> None:
        super().__init__()
        check_range(fraction, "fraction", 0, 1)
        check_range(p, "p", 0, 1)
        self.fraction, self.p = fraction, p

    def select(self, clouds: Clouds, rng: Rng) -> Selection:
        offsets = clouds.get_offsets()
        sizes = offsets.diff()
        is_applied = sample_mask(clouds, self.p, rng)
        counts = _scale_counts(sizes, 1 - self.fraction).where(is_applied, sizes)
        point_count = _scale_dense_count(clouds, 1 - self.fraction) if self.p == 1 else None
        mask = packed.mask_random(offsets, clouds.points.shape[0], counts, rng)
        if torch.equal(counts, sizes):
            return Selection(None, offsets, point_count=point_count)
        return Selection(*packed.select_masked(mask, offsets), point_count=point_count)


class ShufflePoints(SelectionTransform):
    """Puts the points of each cloud in a uniformly random order, with their per-point fields.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> points = torch.rand(100, 3)
        >>> result = pcaug.ShufflePoints()({"coord": points, "row": torch.arange(100)})
        >>> torch.equal(result["coord"], points)
        False
        >>> torch.equal(result["coord"], points[result["row"]])
        True
    """

    applies_separately = True
    reads_fields = False

    def __init__(self) -> None:
        super().__init__()

    def select(self, clouds: Clouds, rng: Rng) -> Selection:
        offsets = clouds.get_offsets()
        index = packed.shuffle_rows(offsets, clouds.points.shape[0], rng)
        return Selection(index, offsets, point_count=_scale_dense_count(clouds, 1))
