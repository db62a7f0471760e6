"""The layers of DeLA: a position encoding once per stage, then maxima over the same graph."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_pcaug.models.norms import (
    activate_edges,
    can_fold,
    fold_into_edges,
    normalise,
    uses_batch_statistics,
)
from lightning_pcaug.models.pointwise import Pointwise, apply_pooled_linear, linear
from lightning_pcaug.ops.checks import disable_autocast, to_full_precision
from lightning_pcaug.ops.edge_maxima import compute_max_activated_product, compute_max_difference
from lightning_pcaug.ops.edges import Edges
from lightning_pcaug.ops.native import on_cpu_in_float32
from lightning_pcaug.ops.neighbours import gather_points

# Heights span many neighbourhoods. This brings them to the magnitude of the offsets.
HEIGHT_GAIN = 0.1
MIN_OFFSET_VARIANCE = 1e-24


def build_norm(width: int, gain: float) -> nn.BatchNorm1d:
    """Return a batch norm whose initial scale is `gain`."""
    norm = nn.BatchNorm1d(width)
    nn.init.constant_(norm.weight, gain)
    return norm


class NormalisedLinear(nn.Module):
    """Linear, then a batch norm whose initial scale is `gain`."""

    capture_safe = True

    def __init__(self, in_channels: int, out_channels: int, gain: float) -> None:
        super().__init__()
        self.linear = nn.Linear(in_channels, out_channels, bias=False)
        self.norm = build_norm(out_channels, gain)

    def forward(self, x: Tensor) -> Tensor:
        return normalise(self.norm, linear(x, self.linear.weight), slope=1.0)


class NeighbourMaximum(NormalisedLinear):
    """`BN(max_j W x_j - W x_i)` over the neighbours j of each centre i."""

    capture_safe = True

    def forward(self, x: Tensor, neighbours: Tensor) -> Tensor:  # type: ignore[override]
        """Map `[B, N, C]` and `[B, M, k]`, in which each centre is its own first neighbour."""
        y = to_full_precision(linear(x, self.linear.weight))
        return normalise(self.norm, compute_max_difference(y, neighbours), slope=1.0)


class FeedForward(nn.Module):
    """Linear to twice the width, ReLU, linear, and a batch norm whose initial scale is `gain`."""

    capture_safe = True

    def __init__(self, width: int, gain: float) -> None:
        super().__init__()
        self.hidden = nn.Linear(width, 2 * width)
        self.output = NormalisedLinear(2 * width, width, gain)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(linear(x, self.hidden.weight, self.hidden.bias, slope=0.0))


class ResidualBlock(nn.Module):
    """A `FeedForward`, then `depth` `NeighbourMaximum`s with a `FeedForward` after every second.

    Each layer is residual, and is skipped for a training cloud with probability `drop_path`.
    """

    capture_safe = True

    def __init__(self, width: int, depth: int, drop_path: float) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.layers = nn.ModuleList([FeedForward(width, gain=0.2)])
        for index in range(depth):
            self.layers.append(NeighbourMaximum(width, width, gain=0.0))
            if index % 2 == 1:
                self.layers.append(FeedForward(width, gain=0.0))

    def forward(self, x: Tensor, neighbours: Tensor) -> Tensor:
        for layer in self.layers:
            update = layer(x, neighbours) if isinstance(layer, NeighbourMaximum) else layer(x)
            if self.training and self.drop_path:
                x = x.addcmul(update, F.dropout(x.new_ones(x.shape[0], 1, 1), self.drop_path))
            else:
                x = x + update
        return x


class PositionEncoding(nn.Module):
    """The maximum, over each centre's neighbours, of an MLP on the neighbour's offset.

    Lengths are divided by the deviation of the offsets, a batch statistic with a running value for
    evaluation. The result is independent of the unit, but not of one cloud's size.

    Args:
        extra_channels: Number of the neighbour's own channels that the MLP reads after the offset.
        hidden_widths: The MLP's hidden layers.
        out_channels: Output width.
        height: Also read the neighbour's y above the cloud's lowest.
    """

    capture_safe = True

    def __init__(
        self, extra_channels: int, hidden_widths: Sequence[int], out_channels: int, height: bool
    ) -> None:
        super().__init__()
        self.height = height
        self.offset_statistics = nn.BatchNorm1d(1, affine=False)
        in_channels = 3 + extra_channels + height
        self.first = Pointwise(in_channels, hidden_widths[0], bias=False)
        self.hidden = nn.Sequential(
            *(Pointwise(*channels, bias=False) for channels in pairwise(hidden_widths))
        )
        self.output = nn.Linear(hidden_widths[-1], out_channels, bias=False)

    def forward(self, points: Tensor, centres: Tensor, neighbours: Tensor) -> Tensor:
        """Map `[B, N, C]`, `[B, M, 3]` and `[B, M, k]` to `[B, M, out_channels]`."""
        edges = self._build_edges(to_full_precision(points), to_full_precision(centres), neighbours)
        norm, weight = self.first.norm, self.output.weight
        if not self.hidden and can_fold(norm) and on_cpu_in_float32(weight) and edges.can_pool():
            return compute_max_activated_product(fold_into_edges(edges, norm), weight)
        hidden = self.hidden(activate_edges(edges, norm, slope=0.0))
        return apply_pooled_linear(hidden.flatten(0, 1), weight).unflatten(0, centres.shape[:2])

    def _build_edges(self, points: Tensor, centres: Tensor, neighbours: Tensor) -> Edges:
        """Return the first linear map of each edge, as one term for each endpoint."""
        xyz = points[..., :3]
        scale = self._compute_scale(gather_points(xyz, neighbours[..., -1]) - centres)
        # Centring avoids cancellation between the two terms for points far from the origin.
        origin = xyz.detach().mean(1, keepdim=True)
        channels = [(xyz - origin) * scale, points[..., 3:]]
        if self.height:
            vertical = xyz[..., 1:2]
            channels.append((vertical - vertical.amin(1, keepdim=True)) * (scale * HEIGHT_GAIN))
        weight = self.first.linear.weight.to(xyz.dtype)
        with disable_autocast(xyz):
            source = linear(torch.cat(channels, 2), weight)
            own = linear((origin - centres) * scale, weight[:, :3])
        return Edges(source, neighbours, own=own)

    def _compute_scale(self, offsets: Tensor) -> Tensor:
        """Return the inverse deviation of the coordinates of `offsets`."""
        statistics = self.offset_statistics
        running_variance = statistics.get_buffer("running_var")
        if uses_batch_statistics(statistics):
            # The call only updates `running_variance`.
            statistics(offsets.detach().reshape(1, 1, -1).to(running_variance.dtype))
            variance = offsets.var()
        else:
            variance = to_full_precision(running_variance)
        return variance.clamp_min(MIN_OFFSET_VARIANCE).rsqrt()
