"""The set-abstraction layer of Qi et al., PointNet++ (2017)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_pcaug.models.classifier import Level
from lightning_pcaug.models.norms import activate_edges, compute_centre
from lightning_pcaug.models.pointwise import Pointwise, build_pointwise_mlp, linear
from lightning_pcaug.ops.checks import disable_autocast, to_full_precision
from lightning_pcaug.ops.edges import Edges
from lightning_pcaug.ops.neighbours import ball_query, find_nearest, gather_points
from lightning_pcaug.ops.sampling import farthest_point_sample


def choose_centres(xyz: Tensor, count: int, ordered: bool) -> Tensor:
    """Return `[B, M]` indices of farthest points, which are a prefix if `xyz` is `ordered`."""
    if not ordered:
        return farthest_point_sample(xyz, count)
    return torch.arange(min(count, xyz.shape[1]), device=xyz.device).expand(xyz.shape[0], -1)


def halve_level(level: Level, radius: float, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sample half of a level's points. Return their indices, xyz and `[B, M, k]` balls."""
    centre_indices = choose_centres(level.xyz, max(level.xyz.shape[1] // 2, 1), level.ordered)
    centres = gather_points(level.xyz, centre_indices)
    return centre_indices, centres, ball_query(level.xyz, centres, radius, k)


def interpolate_features(
    xyz: Tensor, features: Tensor, targets: Tensor, squared: bool = True
) -> Tensor:
    """Interpolate `[B, M, D]` features at `xyz` to each of `targets` from its three nearest.

    The weights are the inverse distances, `squared` or not.
    """
    index = find_nearest(xyz, 3, targets)
    offsets = gather_points(to_full_precision(xyz), index) - targets[:, :, None]
    squares = offsets.square().sum(3, keepdim=True)
    epsilon = 1e-8 if squared else 1e-16
    # The ONNX optimizer removes the addition of a constant this small, but keeps the clamp.
    squares = (squares + epsilon).clamp_min(epsilon)
    weights = 1 / squares if squared else squares.rsqrt()
    weights = (weights / weights.sum(2, keepdim=True)).to(features.dtype)
    return (weights.mT @ gather_points(features, index))[:, :, 0]


def concatenate_interpolated(fine: Level, coarse: Level) -> Tensor:
    """Return the features of `fine`, followed by those interpolated from `coarse`."""
    interpolated = interpolate_features(coarse.xyz, coarse.features, fine.xyz, squared=False)
    return torch.cat([fine.features, interpolated], 2)


def propagate_features(layers: nn.ModuleList, levels: Sequence[Level]) -> Level:
    """Propagate features from the last of `levels` to the first, through one layer each."""
    coarse = levels[-1]
    for layer, fine in zip(layers, levels[-2::-1], strict=True):
        coarse = Level(fine.xyz, layer(concatenate_interpolated(fine, coarse)))
    return coarse


class SetAbstraction(nn.Module):
    """The layer of PointNet++, which samples centres and pools the points in a ball around each.

    The centres come from farthest-point sampling. An MLP reads the offset from the centre and the
    features of the first `k` points in a ball, and its outputs are max-pooled.

    Args:
        centres: The number of centres. A cloud with fewer points uses all.
        scales: One `(radius, k, widths)` for each size of ball, where `widths` are those of the
            MLP's two or more layers. The outputs of all scales are concatenated.
        in_channels: The width of the input features, or 0 if there are none.
    """

    capture_safe = True

    def __init__(
        self, centres: int, scales: Sequence[tuple[float, int, Sequence[int]]], in_channels: int = 0
    ) -> None:
        super().__init__()
        self.centres = centres
        self.scales = nn.ModuleList(_Scale(*scale, in_channels) for scale in scales)
        self.out_channels = sum(widths[-1] for *_, widths in scales)

    def forward(
        self,
        xyz: Tensor,
        features: Tensor | None = None,
        ordered: bool = False,
        radius_scale: float = 1.0,
    ) -> tuple[Tensor, Tensor]:
        """Return the `[B, M, 3]` centres and their `[B, M, out_channels]` features.

        Args:
            xyz: The `[B, N, 3]` coordinates.
            features: The `[B, N, in_channels]` features, if any.
            ordered: Whether `xyz` are the centres of an earlier layer. The first M are then taken
                without sampling again.
            radius_scale: A factor for every radius.
        """
        centres = gather_points(xyz, choose_centres(xyz, self.centres, ordered))
        outputs = [scale(xyz, features, centres, radius_scale) for scale in self.scales]
        return centres, torch.cat(outputs, 2)


class _Scale(nn.Module):
    capture_safe = True

    def __init__(self, radius: float, k: int, widths: Sequence[int], in_channels: int) -> None:
        super().__init__()
        if len(widths) < 2:
            raise ValueError(f"a scale needs at least two widths, got {list(widths)}")
        self.radius, self.k = radius, k
        self.first = Pointwise(3 + in_channels, widths[0])
        self.rest = build_pointwise_mlp(*widths, pooled=True)

    def forward(
        self, xyz: Tensor, features: Tensor | None, centres: Tensor, radius_scale: float
    ) -> Tensor:
        neighbours = ball_query(xyz, centres, self.radius * radius_scale, self.k)
        if features is None:
            return self.rest(self.first(gather_points(xyz, neighbours) - centres[:, :, None]))
        return self.rest(apply_to_balls(self.first, xyz, features, centres, neighbours))


def apply_to_balls(
    layer: Pointwise, xyz: Tensor, features: Tensor, centres: Tensor, neighbours: Tensor
) -> Tensor:
    """Apply `layer` to each `[x_j - x_i, features_j]`, with one product per point, not edge."""
    with disable_autocast(xyz):
        concatenated = to_full_precision(torch.cat([xyz, features], 2))
        # Centring avoids cancellation between the two terms for points far from the origin.
        mean = compute_centre(layer.norm, concatenated)
        weight = layer.linear.weight.to(concatenated.dtype)
        source = linear(concatenated - mean, weight)
        centre_term = linear(mean[..., :3] - centres, weight[:, :3])
        bias = mean[..., 3:] @ weight[:, 3:].T
        if layer.linear.bias is not None:
            bias = layer.linear.bias + bias
    return activate_edges(Edges(source, neighbours, own=centre_term), layer.norm, layer.slope, bias)
