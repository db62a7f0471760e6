"""DeLA (Chen et al., Decoupled Local Aggregation for Point Cloud Learning, 2023)."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from lightning_pcaug.models.classifier import Classifier, Encoder, Level, Stage, build_head
from lightning_pcaug.models.dela_layers import (
    NeighbourMaximum,
    NormalisedLinear,
    PositionEncoding,
    ResidualBlock,
    build_norm,
)
from lightning_pcaug.models.norms import cast_to_parameter, normalise
from lightning_pcaug.models.pointwise import PooledPointwise, linear
from lightning_pcaug.models.segmenter import Segmenter
from lightning_pcaug.models.set_abstraction import choose_centres
from lightning_pcaug.ops.checks import check_count, check_range, check_widths
from lightning_pcaug.ops.neighbours import find_nearest, gather_points


def subsample_level(level: Level, stride: int) -> tuple[Tensor, Tensor]:
    """Return the `[B, M]` indices and the xyz of one in `stride` of a level's points."""
    indices = choose_centres(level.xyz, max(level.xyz.shape[1] // stride, 1), level.ordered)
    return indices, gather_points(level.xyz, indices)


class _FirstStage(nn.Module):
    """Encodes the input around one in `stride` of its points, then applies `block`."""

    capture_safe = True

    def __init__(
        self, position: PositionEncoding, width: int, block: ResidualBlock, stride: int, k: int
    ) -> None:
        super().__init__()
        self.position, self.norm, self.block = position, build_norm(width, 0.8), block
        self.stride, self.k = stride, k

    def forward(self, level: Level) -> Level:
        is_subsampled = self.stride > 1
        xyz = subsample_level(level, self.stride)[1] if is_subsampled else level.xyz
        neighbours = find_nearest(xyz, self.k)
        input_neighbours = find_nearest(level.xyz, self.k, xyz) if is_subsampled else neighbours
        x = normalise(self.norm, self.position(level.features, xyz, input_neighbours), slope=1.0)
        return Level(xyz, self.block(x, neighbours), None, is_subsampled, neighbours)


class _LaterStage(nn.Module):
    """Pools features into one in `stride` of the points, adds their positions, applies `block`."""

    capture_safe = True

    def __init__(
        self,
        position: PositionEncoding,
        in_channels: int,
        width: int,
        block: ResidualBlock,
        stride: int,
        k: int,
    ) -> None:
        super().__init__()
        self.skip = NormalisedLinear(in_channels, width, gain=0.3)
        self.pooling = NeighbourMaximum(in_channels, width, gain=0.3)
        self.position = position
        self.projection = NormalisedLinear(position.output.out_features, width, gain=0.2)
        self.block, self.stride, self.k = block, stride, k

    def forward(self, level: Level) -> Level:
        indices, xyz = subsample_level(level, self.stride)
        if level.neighbours is None:  # as after mixing
            finer_neighbours = find_nearest(level.xyz, self.k, xyz)
        else:
            finer_neighbours = gather_points(level.neighbours, indices)
        neighbours = find_nearest(xyz, self.k)
        x = (
            self.skip(gather_points(level.features, indices))
            + self.pooling(level.features, finer_neighbours)
            + self.projection(self.position(xyz, xyz, neighbours))
        )
        return Level(xyz, self.block(x, neighbours), None, True, neighbours)


class _DeLAEncoder(Encoder):
    def build_stages(
        self,
        widths: Sequence[int],
        depths: Sequence[int],
        strides: Sequence[int],
        k: int,
        position_widths: Sequence[int],
        drop_path: float,
    ) -> None:
        check_widths(widths, "widths")
        check_widths(position_widths, "position_widths")
        if not len(widths) == len(depths) == len(strides):
            raise ValueError(
                "widths, depths and strides need one value for each stage, got "
                f"{list(widths)}, {list(depths)} and {list(strides)}"
            )
        check_range(min(depths), "each of depths", 0)
        check_count(min(strides), "each of strides")
        check_count(k, "k")
        check_range(drop_path, "drop_path", 0, 1)
        self.blocks = nn.ModuleList()
        for index, (width, depth, stride) in enumerate(zip(widths, depths, strides, strict=True)):
            block = ResidualBlock(width, depth, drop_path * (index + 1) / len(widths))
            if index == 0:
                position = PositionEncoding(
                    self.in_channels - 3, position_widths, width, height=True
                )
                self.blocks.append(_FirstStage(position, width, block, stride, k))
            else:
                position = PositionEncoding(0, position_widths, widths[0], height=False)
                self.blocks.append(
                    _LaterStage(position, widths[index - 1], width, block, stride, k)
                )

    def stages(self) -> Sequence[Stage]:
        return list(self.blocks)


class DeLA(_DeLAEncoder, Classifier):
    """The DeLA classifier, from `[B, N, in_channels]` points in any unit to class logits.

    Each stage encodes the positions of a point's neighbours once. Its later layers apply a linear
    map to each point, and take the maximum over the neighbours.

    Paper: Decoupled Local Aggregation, Chen et al., arXiv 2308.16532.

    Args:
        num_classes: The number of classes, which is the number of logits.
        in_channels: The number of channels of each point: 3 for xyz, 6 with normals.
        dropout: The dropout probability after each hidden layer of the head.
        widths: The feature width of each stage.
        depths: For each stage, the number of layers that take a maximum over neighbours.
        strides: For each stage, the factor by which it reduces the number of points.
        k: The number of nearest neighbours of each point. A stage with fewer points uses all.
        position_widths: The hidden widths of the MLP that encodes each neighbour's position.
        embedding: The width of the pooled features.
        head_widths: The widths of the head's hidden layers.
        drop_path: The probability of skipping a residual layer of the last stage in training.
            Earlier stages have proportionally less.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> classifier = pcaug.DeLA(10, widths=(32, 64), depths=(2, 2), strides=(1, 4))
        >>> classifier(torch.rand(2, 128, 3)).shape
        torch.Size([2, 10])
    """

    capture_safe = True

    def __init__(
        self,
        num_classes: int = 40,
        in_channels: int = 3,
        dropout: float = 0.5,
        widths: Sequence[int] = (96, 192, 384),
        depths: Sequence[int] = (4, 4, 4),
        strides: Sequence[int] = (1, 4, 4),
        k: int = 20,
        position_widths: Sequence[int] = (24, 48),
        embedding: int = 2048,
        head_widths: Sequence[int] = (512, 256),
        drop_path: float = 0.15,
    ) -> None:
        super().__init__(num_classes, in_channels)
        check_count(embedding, "embedding")
        check_widths(head_widths, "head_widths", min_count=0)
        self.build_stages(widths, depths, strides, k, position_widths, drop_path)
        self.embedding = PooledPointwise(widths[-1], embedding, bias=False)
        self.feature_width = embedding
        self.head = build_head(embedding, num_classes, dropout, 0, (False, False), head_widths)

    def pool(self, levels: Sequence[Level]) -> Tensor:
        return self.embedding(levels[-1].features)


class DeLASegmenter(_DeLAEncoder, Segmenter):
    """`DeLA` for parts and scenes, from points in any unit to `[B, N, num_parts]` logits.

    Args:
        num_parts: The number of part labels, which is the number of logits per point.
        num_categories: The number of object categories. Each cloud's category is the second
            argument of a call. 0 builds a network that takes only the points.
        in_channels: The number of channels of each point: 3 for xyz, 6 with normals.
        widths: The feature width of each stage.
        depths: For each stage, the number of layers that take a maximum over neighbours.
        stride: The factor by which each stage after the first reduces the number of points.
        k: The number of nearest neighbours of each point. A stage with fewer points uses all.
        position_widths: The hidden widths of the MLP that encodes each neighbour's position.
        head_width: The width to which each stage's features are projected before they are summed.
        drop_path: The probability of skipping a residual layer of the last stage in training.
            Earlier stages have proportionally less.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> segmenter = pcaug.DeLASegmenter(5, num_categories=0, widths=(32, 64), depths=(2, 2))
        >>> segmenter(torch.rand(2, 128, 3)).shape
        torch.Size([2, 128, 5])
    """

    capture_safe = True

    def __init__(
        self,
        num_parts: int = 50,
        num_categories: int = 16,
        in_channels: int = 3,
        widths: Sequence[int] = (96, 192, 320, 512),
        depths: Sequence[int] = (4, 4, 4, 4),
        stride: int = 3,
        k: int = 20,
        position_widths: Sequence[int] = (24, 48),
        head_width: int = 320,
        drop_path: float = 0.15,
    ) -> None:
        super().__init__(num_parts, num_categories, in_channels)
        check_count(stride, "stride")
        check_count(head_width, "head_width")
        strides = [1, *(stride for _ in widths[1:])]
        self.build_stages(widths, depths, strides, k, position_widths, drop_path)
        self.stage_norms = nn.ModuleList(
            build_norm(width, (widths[0] / width) ** 0.5) for width in widths
        )
        self.projections = nn.ModuleList(nn.Linear(w, head_width, bias=False) for w in widths)
        self.category = nn.Linear(num_categories, head_width, False) if num_categories else None
        self.norm = nn.BatchNorm1d(head_width)
        self.head = nn.Linear(head_width, num_parts)

    def decode(self, levels: Sequence[Level], category: Tensor) -> tuple[Tensor, Tensor]:
        stages = levels[1:]
        layers: Iterable[tuple[Any, Any]] = zip(self.stage_norms, self.projections, strict=True)
        projected = [
            linear(normalise(norm, stage.features, slope=1.0), projection.weight)
            for stage, (norm, projection) in zip(stages, layers, strict=True)
        ]
        x = projected.pop()
        if self.category is not None:
            x = x + self.category(cast_to_parameter(category, self.category.weight))[:, None]
        for coarse, fine in pairwise(reversed(stages)):
            x = projected.pop() + gather_points(x, find_nearest(coarse.xyz, 1, fine.xyz)[..., 0])
        return normalise(self.norm, x, slope=0.0), stages[-1].features.amax(1)
