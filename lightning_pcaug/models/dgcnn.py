"""DGCNN (Wang et al., 2019)."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pcaug.models.classifier import (
    Classifier,
    Level,
    Stage,
    apply_to_features,
    build_head,
)
from lightning_pcaug.models.edgeconv import DeepEdgeConv, EdgeConv
from lightning_pcaug.models.pointnet import TNet, transform_xyz
from lightning_pcaug.models.pointwise import JoinedPointwise, Pointwise, PooledPointwise
from lightning_pcaug.models.segmenter import Segmenter
from lightning_pcaug.ops.checks import check_count, check_widths


class DGCNN(Classifier):
    """The Dynamic Graph CNN classifier, from `[B, N, in_channels]` points to class logits.

    Paper: Wang et al., 2019.

    Args:
        num_classes: The number of classes, which is the number of logits.
        in_channels: The number of channels of each point: 3 for xyz, 6 with normals.
        dropout: The dropout probability after each hidden layer of the head.
        k: The number of nearest neighbours of each point. A cloud with fewer points uses all.
        widths: The output width of each `EdgeConv` layer.
        embedding: The width to which their concatenated outputs are mapped before pooling.
        mean_pooling: Whether to pool by the mean as well as the maximum. The maximum alone is
            faster.
        head_widths: The widths of the head's hidden layers.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> classifier = pcaug.DGCNN(num_classes=10, k=10, widths=(32, 32, 64))
        >>> classifier(torch.rand(2, 128, 3)).shape
        torch.Size([2, 10])
    """

    capture_safe = True

    def __init__(
        self,
        num_classes: int = 40,
        in_channels: int = 3,
        dropout: float = 0.5,
        k: int = 20,
        widths: Sequence[int] = (64, 64, 128, 256),
        embedding: int = 1024,
        mean_pooling: bool = True,
        head_widths: Sequence[int] = (512, 256),
    ) -> None:
        super().__init__(num_classes, in_channels)
        check_widths(widths, "widths")
        check_widths(head_widths, "head_widths", min_count=0)
        check_count(embedding, "embedding")
        channel_pairs = pairwise([in_channels, *widths])
        self.edges = nn.ModuleList(EdgeConv(*channels, k=k) for channels in channel_pairs)
        layer = Pointwise if mean_pooling else PooledPointwise
        self.embedding = layer(sum(widths), embedding, slope=0.2, bias=False)
        self.feature_width = 2 * embedding if mean_pooling else embedding
        self.head = build_head(
            self.feature_width, num_classes, dropout, 0.2, (False, True), head_widths
        )

    def stages(self) -> Sequence[Stage]:
        return [partial(apply_to_features, layer) for layer in self.edges]

    def pool(self, levels: Sequence[Level]) -> Tensor:
        embedded = self.embedding(_concatenate_features(levels[1:], levels[0]))
        if isinstance(self.embedding, PooledPointwise):
            return embedded
        return torch.cat([embedded.max(1).values, embedded.mean(1)], 1)


class DGCNNSegmenter(Segmenter):
    """`DGCNN` for parts, from points and their category to `[B, N, num_parts]` logits.

    Args:
        num_parts: The number of part labels, which is the number of logits per point.
        num_categories: The number of object categories. Each cloud's category is the second
            argument of a call. 0 builds a network that takes only the points.
        in_channels: The number of channels of each point: 3 for xyz, 6 with normals.
        dropout: The dropout probability after each hidden layer of the head except the last.
        k: The number of nearest neighbours of each point. A cloud with fewer points uses all.
        width: The width of the three EdgeConv blocks, and of the category's embedding.
        embedding: The width to which the blocks' concatenated outputs are mapped before pooling.
        head_widths: The widths of the head's hidden layers.
        align: Whether the coordinates are first multiplied by a predicted 3x3 matrix.
    """

    capture_safe = True

    def __init__(
        self,
        num_parts: int = 50,
        num_categories: int = 16,
        in_channels: int = 3,
        dropout: float = 0.5,
        k: int = 40,
        width: int = 64,
        embedding: int = 1024,
        head_widths: Sequence[int] = (256, 256, 128),
        align: bool = True,
    ) -> None:
        super().__init__(num_parts, num_categories, in_channels)
        check_widths([width, embedding], "width and embedding")
        check_widths(head_widths, "head_widths")
        layer_options: dict[str, Any] = {"slope": 0.2, "bias": False}
        self.input_transform = _EdgeTNet(in_channels, k) if align else None
        first, second = (DeepEdgeConv(inputs, width, width, k) for inputs in (in_channels, width))
        self.edges = nn.ModuleList([first, second, EdgeConv(width, width, k)])
        self.embedding = PooledPointwise(3 * width, embedding, **layer_options)
        self.category = (
            Pointwise(num_categories, width, **layer_options) if num_categories else None
        )
        per_cloud = embedding + (width if num_categories else 0)
        self.joined = JoinedPointwise(3 * width + per_cloud, head_widths[0], **layer_options)
        layers: list[nn.Module] = []
        for channels in pairwise(head_widths):
            layers += [nn.Dropout(dropout), Pointwise(*channels, **layer_options)]
        self.head = nn.Sequential(*layers, nn.Linear(head_widths[-1], num_parts, bias=False))

    def stages(self) -> Sequence[Stage]:
        return [self._align_points, *(partial(apply_to_features, layer) for layer in self.edges)]

    def decode(self, levels: Sequence[Level], category: Tensor) -> tuple[Tensor, Tensor]:
        local = _concatenate_features(levels[2:], levels[0])
        per_cloud = pooled = self.embedding(local)
        if self.category is not None:
            per_cloud = torch.cat([pooled, self.category(category)], 1)
        return self.joined(local, per_cloud), pooled

    def _align_points(self, level: Level) -> Level:
        if self.input_transform is None:
            return level
        return Level(level.xyz, transform_xyz(level.features, self.input_transform(level.features)))


class _EdgeTNet(TNet):
    capture_safe = True

    def __init__(self, in_channels: int, k: int) -> None:
        encoder = nn.Sequential(
            DeepEdgeConv(in_channels, 64, 128, k), PooledPointwise(128, 1024, 0.2, bias=False)
        )
        hidden = (Pointwise(*channels, 0.2, bias=False) for channels in pairwise([1024, 512, 256]))
        super().__init__(encoder, nn.Sequential(*hidden), 3)


def _concatenate_features(levels: Sequence[Level], input_level: Level) -> Tensor:
    return torch.cat([level.features for level in levels], 2).to(input_level.features.dtype)
