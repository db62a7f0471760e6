"""The EdgeConv layer of Wang et al., Dynamic Graph CNN (2019)."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_pcaug.models.norms import activate_edges, compute_centre, compute_edge_maximum
from lightning_pcaug.models.pointwise import PooledPointwise, linear
from lightning_pcaug.ops.checks import check_count, check_range, disable_autocast, to_full_precision
from lightning_pcaug.ops.edges import Edges
from lightning_pcaug.ops.neighbours import find_nearest

# An input up to this width holds coordinates, whose products stay in float32 under autocast.
GEOMETRIC_CHANNELS = 15


class EdgeConv(nn.Module):
    """The graph convolution of DGCNN, from `[B, N, in_channels]` to `[B, N, out_channels]`.

    The output of point `i` is the maximum of `LeakyReLU(BatchNorm(W [x_j - x_i, x_i]))` over its
    `k` nearest neighbours `j`, which include `i`. The products with `W` are taken per point, so no
    `[B, N, k, C]` tensor is stored.

    Args:
        in_channels: The input width. Neighbours are found by distance in these channels.
        out_channels: The output width.
        k: The number of nearest neighbours of each point. A cloud with fewer points uses all.
        slope: The slope of the LeakyReLU below zero, from 0 to 1.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> pcaug.EdgeConv(3, 64, k=10)(torch.rand(2, 100, 3)).shape
        torch.Size([2, 100, 64])
    """

    capture_safe = True

    def __init__(self, in_channels: int, out_channels: int, k: int = 20, slope: float = 0.2):
        super().__init__()
        check_count(k, "k")
        check_range(slope, "slope", 0, 1)
        self.linear = nn.Linear(2 * in_channels, out_channels, bias=False)
        self.norm = nn.BatchNorm1d(out_channels)
        self.k, self.slope = k, slope

    def forward(self, x: Tensor, neighbours: Tensor | None = None) -> Tensor:
        """Return the `[B, N, out_channels]` features.

        Args:
            x: The `[B, N, in_channels]` features.
            neighbours: `[B, N, k]` indices to use instead of searching for the nearest points.
        """
        edges, bias = self.edges(x, neighbours)
        return compute_edge_maximum(edges, self.norm, self.slope, bias)

    def edges(self, x: Tensor, neighbours: Tensor | None) -> tuple[Edges, Tensor]:
        """Return the linear map of each edge, as one term for each endpoint and a bias.

        Args:
            x: The `[B, N, in_channels]` features.
            neighbours: `[B, N, k]` indices, or None to search for the nearest points.
        """
        if x.ndim != 3 or 2 * x.shape[2] != self.linear.in_features:
            raise ValueError(
                f"expected [B, N, {self.linear.in_features // 2}], got {list(x.shape)}"
            )
        if neighbours is None:
            neighbours = find_nearest(x, self.k)
        elif neighbours.shape[:-1] != x.shape[:2]:
            raise ValueError(f"neighbours must be [B, N, k], got {list(neighbours.shape)}")
        else:
            # `index_select` checks the range of the indices, which the kernel does not.
            indices = torch.arange(x.shape[1], device=x.device)
            neighbours = indices.index_select(0, neighbours.flatten()).view(neighbours.shape)
        norm, x = self.norm, to_full_precision(x)
        difference_weight, centre_weight = self.linear.weight.to(x.dtype).chunk(2, 1)
        # Centring avoids cancellation between the two terms for points far from the origin.
        mean = compute_centre(norm, x)
        x = x - mean
        with disable_autocast(x):
            bias = F.linear(mean, centre_weight)
        with disable_autocast(x) if x.shape[2] <= GEOMETRIC_CHANNELS else nullcontext():
            terms = linear(x, difference_weight), linear(x, centre_weight - difference_weight)
        return Edges(terms[0].to(x.dtype), neighbours, own=terms[1].to(x.dtype)), bias


class DeepEdgeConv(EdgeConv):
    """An `EdgeConv` with two layers on each edge before the maximum.

    Only the first layer's output is stored for each edge.

    Args:
        in_channels: The input width. Neighbours are found by distance in these channels.
        hidden: The output width of the first layer.
        out_channels: The output width of the second layer.
        k: The number of nearest neighbours of each point. A cloud with fewer points uses all.
        slope: The slope of the LeakyReLU below zero, from 0 to 1.
    """

    capture_safe = True

    def __init__(
        self, in_channels: int, hidden: int, out_channels: int, k: int = 20, slope: float = 0.2
    ) -> None:
        super().__init__(in_channels, hidden, k, slope)
        self.second = PooledPointwise(hidden, out_channels, slope, bias=False)

    def forward(self, x: Tensor, neighbours: Tensor | None = None) -> Tensor:
        edges, bias = self.edges(x, neighbours)
        return self.second(activate_edges(edges, self.norm, self.slope, bias))
