"""PointNet (Qi et al., 2017)."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_pcaug.augment.geometry import multiply
from lightning_pcaug.models.classifier import (
    Classifier,
    Level,
    Stage,
    apply_to_features,
    build_head,
)
from lightning_pcaug.models.norms import fold_norm, uses_batch_statistics
from lightning_pcaug.models.pointwise import (
    JoinedPointwise,
    Pointwise,
    PooledPointwise,
    build_pointwise_mlp,
    build_zero_linear,
)
from lightning_pcaug.models.segmenter import Segmenter
from lightning_pcaug.ops.checks import to_full_precision


class TNet(nn.Module):
    """Predicts a `[B, size, size]` matrix from `[B, N, C]`; starts as the identity."""

    capture_safe = True

    def __init__(self, encoder: nn.Module, hidden: nn.Module, size: int) -> None:
        super().__init__()
        self.encoder, self.hidden = encoder, hidden
        self.output = build_zero_linear(256, size * size)
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        residual = to_full_precision(self.output(self.hidden(self.encoder(x))))
        return residual.view(-1, self.size, self.size) + torch.eye(self.size, device=x.device)


def transform_xyz(points: Tensor, matrix: Tensor) -> Tensor:
    """Return `[B, N, C]` points with their xyz multiplied by a `[B, 3, 3]` matrix."""
    xyz = multiply(to_full_precision(points[..., :3]), matrix)
    return torch.cat([xyz.to(points.dtype), points[..., 3:]], 2)


def _build_point_tnet(in_channels: int, size: int) -> TNet:
    encoder = build_pointwise_mlp(in_channels, 64, 128, 1024, pooled=True)
    return TNet(encoder, build_pointwise_mlp(1024, 512, 256), size)


def _align_level(level: Level, matrix: Tensor, orthogonality: float) -> Level:
    error = multiply(matrix, matrix.mT) - torch.eye(matrix.shape[1], device=matrix.device)
    regulariser = orthogonality * torch.linalg.matrix_norm(error).mean()
    return Level(level.xyz, level.features @ matrix.to(level.features.dtype), regulariser)


class PointNet(Classifier):
    """The PointNet classifier, from `[B, N, in_channels]` points to class logits.

    It includes both T-Nets, which predict matrices that multiply the coordinates and the features.

    Paper: Qi et al., 2017.

    Args:
        num_classes: The number of classes, which is the number of logits.
        in_channels: The number of channels of each point: 3 for xyz, 6 with normals.
        dropout: The dropout probability after both hidden layers of the head.
        orthogonality: The weight of the loss term that keeps the features' matrix `A` orthogonal:
            the batch mean of the Frobenius norm of `A @ A.T - I`.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> pcaug.PointNet(num_classes=10)(torch.rand(2, 128, 3)).shape
        torch.Size([2, 10])
    """

    capture_safe = True

    def __init__(
        self,
        num_classes: int = 40,
        in_channels: int = 3,
        dropout: float = 0.3,
        orthogonality: float = 0.001,
    ) -> None:
        super().__init__(num_classes, in_channels)
        self.input_transform = _build_point_tnet(in_channels, 3)
        self.local = build_pointwise_mlp(in_channels, 64, 64)
        self.feature_transform = _build_point_tnet(64, 64)
        self.encoder = build_pointwise_mlp(64, 64, 128, 1024, pooled=True)
        self.feature_width = 1024
        self.head = build_head(self.feature_width, num_classes, dropout)
        self.orthogonality = orthogonality

    def stages(self) -> Sequence[Stage]:
        return [self._align_points, self._align_features]

    def pool(self, levels: Sequence[Level]) -> Tensor:
        return self.encoder(levels[-1].features)

    def _align_points(self, level: Level) -> Level:
        aligned = transform_xyz(level.features, self.input_transform(level.features))
        return Level(level.xyz, self.local(aligned))

    def _align_features(self, level: Level) -> Level:
        return _align_level(level, self.feature_transform(level.features), self.orthogonality)


class PointNetSegmenter(Segmenter):
    """`PointNet` for parts, from points and their category to `[B, N, num_parts]` logits.

    Args:
        num_parts: The number of part labels, which is the number of logits per point.
        num_categories: The number of object categories. Each cloud's category is the second
            argument of a call. 0 builds a network that takes only the points.
        in_channels: The number of channels of each point: 3 for xyz, 6 with normals.
        orthogonality: The weight of the loss term that keeps the features' matrix orthogonal, as
            for `PointNet`.
    """

    capture_safe = True

    def __init__(
        self,
        num_parts: int = 50,
        num_categories: int = 16,
        in_channels: int = 3,
        orthogonality: float = 0.001,
    ) -> None:
        super().__init__(num_parts, num_categories, in_channels)
        self.input_transform = _build_point_tnet(in_channels, 3)
        self.local = build_pointwise_mlp(in_channels, 64, 128, 128)
        self.feature_transform = _build_point_tnet(128, 128)
        self.middle = Pointwise(128, 512)
        self.widest = PooledPointwise(512, 2048, slope=1.0)
        # It reads all five layers' outputs, then the pooled one and the category.
        self.joined = JoinedPointwise(64 + 128 + 128 + 512 + 2 * 2048 + num_categories, 256)
        self.head = nn.Sequential(*build_pointwise_mlp(256, 256, 128), nn.Linear(128, num_parts))
        self.orthogonality = orthogonality

    def stages(self) -> Sequence[Stage]:
        first, *others = (partial(apply_to_features, layer) for layer in self.local)
        return [lambda level: first(self._align_points(level)), *others, self._align_features]

    def decode(self, levels: Sequence[Level], category: Tensor) -> tuple[Tensor, Tensor]:
        x, widest = levels[-1].features, self.widest
        narrow = torch.cat([level.features for level in levels[1:]], 2)
        if (pool := widest.pooling(x)) is None:
            wide = Pointwise.forward(widest, x)
            pooled = wide.max(1).values
            per_point, per_cloud = torch.cat([narrow, wide], 2), torch.cat([pooled, category], 1)
            return self.joined(per_point, per_cloud), pooled
        # The widest layer has no activation, so it folds into the next and is never stored.
        norm, layer = widest.norm, self.joined.linear
        extreme, mean, variance = pool(norm.weight.detach().float(), uses_batch_statistics(norm))
        scale, shift = fold_norm(
            norm, (mean, variance), x.shape[0] * x.shape[1], widest.linear.bias
        )
        pooled = shift.addcmul(extreme, scale)
        local_weight, middle_weight, wide_weight, cloud_weight = layer.weight.split(
            [320, 512, 2048, 2048 + category.shape[1]], 1
        )
        weight = torch.cat(
            [local_weight, middle_weight + (wide_weight * scale) @ widest.linear.weight], 1
        )
        offset = (
            F.linear(torch.cat([pooled, category], 1), cloud_weight, layer.bias)
            + wide_weight @ shift
        )
        return self.joined.join(narrow, weight, offset), pooled

    def _align_points(self, level: Level) -> Level:
        return Level(level.xyz, transform_xyz(level.features, self.input_transform(level.features)))

    def _align_features(self, level: Level) -> Level:
        aligned = _align_level(level, self.feature_transform(level.features), self.orthogonality)
        return aligned._replace(features=self.middle(aligned.features))
