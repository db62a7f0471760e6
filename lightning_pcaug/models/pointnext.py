"""PointNeXt-S (Qian et al., 2022)."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from lightning_pcaug.augment.geometry import to_unit_ball
from lightning_pcaug.models.classifier import Classifier, Encoder, Level, Stage, build_head
from lightning_pcaug.models.norms import cast_to_parameter
from lightning_pcaug.models.pointwise import (
    JoinedPointwise,
    Pointwise,
    PooledPointwise,
    apply_pooled_linear,
    linear,
)
from lightning_pcaug.models.radii import BallNetwork
from lightning_pcaug.models.segmenter import Segmenter
from lightning_pcaug.models.set_abstraction import (
    apply_to_balls,
    concatenate_interpolated,
    halve_level,
    propagate_features,
)
from lightning_pcaug.ops.checks import check_count, check_range
from lightning_pcaug.ops.neighbours import gather_points

STAGE_COUNT = 4


class ResidualAbstraction(nn.Module):
    """Halves the points and doubles the width: a pooled MLP on each ball, plus its centre."""

    capture_safe = True

    def __init__(self, width: int, radius: float, k: int, layers: int) -> None:
        super().__init__()
        self.radius, self.k = radius, k
        self.first = Pointwise(3 + width, width, bias=False)
        hidden = (Pointwise(width, width, bias=False) for _ in range(layers - 2))
        self.rest = nn.Sequential(*hidden, PooledPointwise(width, 2 * width, 1.0, bias=False))
        self.skip = nn.Linear(width, 2 * width)

    def forward(self, level: Level, radius_scale: float = 1.0) -> Level:
        xyz, features, radius = level.xyz, level.features, self.radius * radius_scale
        centre_indices, centres, balls = halve_level(level, radius, self.k)
        edges = apply_to_balls(self.first, xyz / radius, features, centres / radius, balls)
        shortcut = linear(gather_points(features, centre_indices), self.skip.weight, self.skip.bias)
        return Level(centres, (self.rest(edges) + shortcut).relu(), ordered=True)


class _PointNeXtEncoder(BallNetwork, Encoder):
    """A linear stem, then four residual abstractions."""

    _normalise: bool

    def build_stages(
        self, width: int, radius: float, growth: float, k: int, layers: int, height: bool
    ) -> None:
        check_count(width, "width")
        check_count(k, "k")
        self.height = height
        self.stem = nn.Linear(self.in_channels + height, width)
        self.blocks = nn.ModuleList(
            ResidualAbstraction(width * 2**n, radius * growth**n, k, layers)
            for n in range(STAGE_COUNT)
        )

    def stages(self) -> Sequence[Stage]:
        return [self._apply_stem, *(partial(self._apply_block, n) for n in range(len(self.blocks)))]

    def build_input_level(self, points: Tensor) -> Level:
        xyz = points[..., :3]
        # The height is taken before normalising, so that it holds the object's size.
        height = [xyz[..., 1:2] - xyz[..., 1:2].amin(1, keepdim=True)] if self.height else []
        if self._normalise:
            xyz = to_unit_ball(xyz).to(points.dtype)
        return Level(xyz, torch.cat([xyz, points[..., 3:], *height], 2))

    def _apply_stem(self, level: Level) -> Level:
        return Level(level.xyz, linear(level.features, self.stem.weight, self.stem.bias))

    def _apply_block(self, index: int, level: Level) -> Level:
        return self.blocks[index](level, self.get_radius_scale(level.xyz.shape[1], 2**index))


class PointNeXt(_PointNeXtEncoder, Classifier):
    """The PointNeXt-S classifier, from `[B, N, in_channels]` points to class logits.

    Each of four stages keeps half of the points, and pools those in a ball around each. The default
    radii suit clouds of radius 1.

    Paper: Qian et al., arXiv 2206.04670.

    Args:
        num_classes: The number of classes, which is the number of logits.
        in_channels: The number of channels of each point: 3 for xyz, 6 with normals.
        dropout: The dropout probability after both hidden layers of the head.
        width: The feature width before the first stage. Each stage doubles it.
        radius: The ball radius of the first stage, in the unit of the coordinates. Each later stage
            multiplies it by 1.5. By default 0.15, increased for fewer than 1024 points.
        k: The largest number of points pooled in a ball.
        height: Whether each point's y coordinate above the cloud's lowest point is a further input.
        normalise: Whether each cloud is centred and scaled to radius 1, after its heights are
            computed.
    """

    capture_safe = True

    def __init__(
        self,
        num_classes: int = 40,
        in_channels: int = 3,
        dropout: float = 0.5,
        width: int = 32,
        radius: float | None = None,
        k: int = 32,
        height: bool = False,
        normalise: bool = False,
    ) -> None:
        super().__init__(num_classes, in_channels)
        self._normalise = normalise
        self.build_stages(width, self.resolve_radius(radius, 0.15), 1.5, k, 2, height)
        widest = width * 2**STAGE_COUNT
        self.encoder = nn.Sequential(
            Pointwise(3 + widest, widest, bias=False), PooledPointwise(widest, widest, bias=False)
        )
        self.feature_width = widest
        self.head = build_head(widest, num_classes, dropout, biases=(False, False))

    def pool(self, levels: Sequence[Level]) -> Tensor:
        return self.encoder(torch.cat([levels[-1].xyz, levels[-1].features], 2))


class PointNeXtSegmenter(_PointNeXtEncoder, Segmenter):
    """`PointNeXt` for parts, from points and their category to `[B, N, num_parts]` logits.

    Args:
        num_parts: The number of part labels, which is the number of logits per point.
        num_categories: The number of object categories. Each cloud's category is the second
            argument of a call. 0 builds a network that takes only the points.
        in_channels: The number of channels of each point: 3 for xyz, 6 with normals.
        dropout: The dropout probability before the last layer.
        width: The feature width before the first stage. Each stage doubles it.
        radius: The ball radius of the first stage, in the unit of the coordinates. Each later stage
            multiplies it by 2.5. By default 0.1, increased for fewer than 1024 points.
        k: The largest number of points pooled in a ball.
        height: Whether each point's y coordinate above the cloud's lowest point is a further input.
        normalise: Whether each cloud is centred and scaled to radius 1, after its heights are
            computed.
    """

    capture_safe = True

    def __init__(
        self,
        num_parts: int = 50,
        num_categories: int = 16,
        in_channels: int = 3,
        dropout: float = 0.5,
        width: int = 32,
        radius: float | None = None,
        k: int = 32,
        height: bool = True,
        normalise: bool = False,
    ) -> None:
        super().__init__(num_parts, num_categories, in_channels)
        check_range(dropout, "dropout", 0, 1)
        self._normalise = normalise
        self.build_stages(width, self.resolve_radius(radius, 0.1), 2.5, k, 3, height)
        widths = [width * 2**n for n in range(STAGE_COUNT, 0, -1)]
        self.summaries = nn.ModuleList(
            [_PooledLinear(widths[1], 64), _PooledLinear(widths[0], 128)]
        )
        self.upward = nn.ModuleList(
            nn.Sequential(Pointwise(coarse + fine, fine, bias=False), _build_square_layer(fine))
            for coarse, fine in pairwise(widths)
        )
        self.points_joined = JoinedPointwise(3 * width + 192 + num_categories, width, bias=False)
        self.to_points = _build_square_layer(width)
        self.joined = JoinedPointwise(3 * width, 3 * width, bias=False)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(3 * width, num_parts))

    def decode(self, levels: Sequence[Level], category: Tensor) -> tuple[Tensor, Tensor]:
        last = zip(self.summaries, levels[-2:], strict=True)
        pooled = torch.cat([summary(level.features) for summary, level in last], 1)
        coarse = propagate_features(self.upward, levels[2:])
        per_cloud = torch.cat([pooled, cast_to_parameter(category, self.stem.weight)], 1)
        x = self.to_points(
            self.points_joined(concatenate_interpolated(levels[1], coarse), per_cloud)
        )
        return self.joined(x, torch.cat([x.max(1).values, x.mean(1)], 1)), pooled


class _PooledLinear(nn.Linear):
    capture_safe = True

    def forward(self, x: Tensor) -> Tensor:
        return (apply_pooled_linear(x, self.weight) + self.bias).relu()


def _build_square_layer(width: int) -> Pointwise:
    return Pointwise(width, width, bias=False)
