"""PointNet++ (Qi et al., 2017)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_pcaug.models.classifier import Classifier, Level, TwoLevelEncoder, build_head
from lightning_pcaug.models.pointwise import JoinedPointwise, build_pointwise_mlp
from lightning_pcaug.models.segmenter import Segmenter
from lightning_pcaug.models.set_abstraction import SetAbstraction, interpolate_features

Scales = Sequence[tuple[float, int, Sequence[int]]]

PUBLISHED_RADIUS = 0.2
SINGLE_SCALE = [(0.2, 32, [64, 64, 128])], [(0.4, 64, [128, 128, 256])]
MULTI_SCALE = (
    [(0.1, 16, [32, 32, 64]), (0.2, 32, [64, 64, 128]), (0.4, 128, [64, 96, 128])],
    [(0.2, 32, [64, 64, 128]), (0.4, 64, [128, 128, 256]), (0.8, 128, [128, 128, 256])],
)
MULTI_SCALE_FOR_PARTS = (
    [(0.1, 32, [32, 32, 64]), (0.2, 64, [64, 64, 128]), (0.4, 128, [64, 96, 128])],
    [(0.4, 64, [128, 128, 256]), (0.8, 128, [128, 196, 256])],
)


def _scale_radii(levels: Sequence[Scales], factor: float) -> list[Scales]:
    return [[(radius * factor, k, widths) for radius, k, widths in scales] for scales in levels]


class PointNet2(TwoLevelEncoder, Classifier):
    """The PointNet++ classifier, from `[B, N, in_channels]` points to class logits.

    Each of two `SetAbstraction` stages samples centres, and pools the points in a ball around each.
    The default radii suit clouds of radius 1.

    Paper: Qi et al., 2017.

    Args:
        num_classes: The number of classes, which is the number of logits.
        in_channels: The number of channels of each point: 3 for xyz, 6 with normals.
        dropout: The dropout probability after both hidden layers of the head.
        multi_scale: Whether each stage pools balls of three radii, instead of one.
        centres: The number of points that each stage keeps, or all if it receives fewer.
        radius: The ball radius of the first stage (the middle one with `multi_scale`), in the unit
            of the coordinates. The other radii are proportional. By default 0.2, increased for
            fewer than 1024 points.
    """

    capture_safe = True

    def __init__(
        self,
        num_classes: int = 40,
        in_channels: int = 3,
        dropout: float = 0.5,
        multi_scale: bool = False,
        centres: tuple[int, int] = (512, 128),
        radius: float | None = None,
    ) -> None:
        super().__init__(num_classes, in_channels)
        factor = self.resolve_radius(radius, PUBLISHED_RADIUS) / PUBLISHED_RADIUS
        fine, coarse = _scale_radii(MULTI_SCALE if multi_scale else SINGLE_SCALE, factor)
        self.fine = SetAbstraction(centres[0], fine, in_channels - 3)
        self.coarse = SetAbstraction(centres[1], coarse, self.fine.out_channels)
        self.encoder = build_pointwise_mlp(
            3 + self.coarse.out_channels, 256, 512, 1024, pooled=True
        )
        self.feature_width = 1024
        self.head = build_head(self.feature_width, num_classes, dropout)


class PointNet2Segmenter(TwoLevelEncoder, Segmenter):
    """`PointNet2` for parts, from points and their category to `[B, N, num_parts]` logits.

    Args:
        num_parts: The number of part labels, which is the number of logits per point.
        num_categories: The number of object categories. Each cloud's category is the second
            argument of a call. 0 builds a network that takes only the points.
        in_channels: The number of channels of each point: 3 for xyz, 6 with normals.
        dropout: The dropout probability before the last layer.
        multi_scale: Whether each stage pools balls of several radii, instead of one.
        centres: The number of points that each stage keeps, or all if it receives fewer.
        radius: The ball radius of the first stage (the middle one with `multi_scale`), in the unit
            of the coordinates. The other radii are proportional. By default 0.2, increased for
            fewer than 1024 points.
    """

    capture_safe = True
    first_feature = 0

    def __init__(
        self,
        num_parts: int = 50,
        num_categories: int = 16,
        in_channels: int = 3,
        dropout: float = 0.5,
        multi_scale: bool = False,
        centres: tuple[int, int] = (512, 128),
        radius: float | None = None,
    ) -> None:
        super().__init__(num_parts, num_categories, in_channels)
        factor = self.resolve_radius(radius, PUBLISHED_RADIUS) / PUBLISHED_RADIUS
        fine, coarse = _scale_radii(MULTI_SCALE_FOR_PARTS if multi_scale else SINGLE_SCALE, factor)
        self.fine = SetAbstraction(centres[0], fine, in_channels)
        self.coarse = SetAbstraction(centres[1], coarse, self.fine.out_channels)
        self.encoder = build_pointwise_mlp(
            3 + self.coarse.out_channels, 256, 512, 1024, pooled=True
        )
        self.coarse_joined = JoinedPointwise(self.coarse.out_channels + 1024, 256)
        self.to_coarse = build_pointwise_mlp(256, 256)
        self.to_fine = build_pointwise_mlp(self.fine.out_channels + 256, 256, 128)
        self.points_joined = JoinedPointwise(3 + in_channels + 128 + num_categories, 128)
        self.to_points = build_pointwise_mlp(*[128] * (2 if multi_scale else 3))
        self.head = nn.Sequential(
            *build_pointwise_mlp(128, 128), nn.Dropout(dropout), nn.Linear(128, num_parts)
        )

    def decode(self, levels: Sequence[Level], category: Tensor) -> tuple[Tensor, Tensor]:
        points, fine, coarse = levels
        pooled = self.pool(levels)
        x = self.to_coarse(self.coarse_joined(coarse.features, pooled))
        x = self.to_fine(
            torch.cat([fine.features, interpolate_features(coarse.xyz, x, fine.xyz)], 2)
        )
        x = torch.cat(
            [points.xyz, points.features, interpolate_features(fine.xyz, x, points.xyz)], 2
        )
        return self.to_points(self.points_joined(x, category)), pooled
