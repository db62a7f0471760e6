"""Point-wise layers: linear, batch norm, activation, and optionally a maximum over points."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_pcaug.models.norms import (
    MIN_KERNEL_ROWS,
    Pool,
    activate,
    can_fold,
    can_fuse,
    cast_to_parameter,
    fold_norm,
    normalise,
    normalise_extremes,
    normalise_fused,
    uses_batch_statistics,
)
from lightning_pcaug.ops import devices, products
from lightning_pcaug.ops.checks import check_range
from lightning_pcaug.ops.native import on_cpu_in_float32
from lightning_pcaug.ops.pooled import pool_products

CACHE_VALUE_COUNT = 2**20
# A GPU pools 32 points at a time, which is inefficient for groups smaller than this.
MIN_GPU_POOL_SIZE = 8


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, slope: float = 1.0) -> Tensor:
    """Compute `F.linear` over `[..., C]`, then LeakyReLU unless `slope` is 1."""
    limits = products.WIDTH_LIMITS
    max_width = limits.plain if bias is None else limits.with_bias
    if not (_can_use_kernel(x, weight) and x.shape[-1] <= max_width):
        y = F.linear(cast_to_parameter(x, weight), weight, bias)
        return y if slope == 1 else activate(y, slope)
    rows = x.flatten(0, -2).float()
    return products.apply_linear(rows, weight, bias, slope).unflatten(0, x.shape[:-1])


def apply_pooled_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return the maximum of `linear` over the points of `[B, N, C]`."""
    if _can_use_kernel(x, weight) and x.shape[-1] <= products.WIDTH_LIMITS.pooled:
        return products.compute_max_product(x.float(), weight)
    return linear(x, weight).max(1).values


def _can_use_kernel(x: Tensor, weight: Tensor) -> bool:
    return on_cpu_in_float32(weight) and x.numel() >= MIN_KERNEL_ROWS * x.shape[-1]


class Pointwise(nn.Module):
    """A linear map, batch norm and LeakyReLU, applied to each point.

    It maps `[..., in_channels]` to `[..., out_channels]`. On a CPU, where it is faster, the batch
    norm is folded into the weights, so that the layer is one pass over the points.

    Args:
        in_channels: The input width.
        out_channels: The output width.
        slope: The slope of the LeakyReLU below zero, from 0 (ReLU) to 1 (no activation).
        bias: Whether the linear map has a bias.
    """

    capture_safe = True

    def __init__(
        self, in_channels: int, out_channels: int, slope: float = 0.0, bias: bool = True
    ) -> None:
        super().__init__()
        check_range(slope, "slope", 0, 1)
        self.linear = nn.Linear(in_channels, out_channels, bias)
        self.norm = nn.BatchNorm1d(out_channels)
        self.slope = slope

    def forward(self, x: Tensor) -> Tensor:
        norm, (weight, bias) = self.norm, self._get_linear_parameters(x)
        if _can_use_kernel(x, weight) and can_fold(norm) and self._is_folding_faster(x):
            rows = x.flatten(0, -2).float()
            statistics = (
                products.compute_moments(rows, weight) if uses_batch_statistics(norm) else None
            )
            scale, shift = fold_norm(norm, statistics, rows.shape[0], bias)
            y = products.apply_linear(rows, weight * scale[:, None], shift, self.slope)
            return y.unflatten(0, x.shape[:-1])
        if can_fuse(norm, x):
            # The norm adds the bias, so neither it nor its gradient needs a pass.
            return normalise_fused(norm, linear(x, weight), self.slope, bias)
        return normalise(norm, linear(x, weight, bias), self.slope)

    def _get_linear_parameters(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        layer = self.linear
        if x.shape[-1] != layer.in_features:
            raise ValueError(f"expected [..., {layer.in_features}], got {list(x.shape)}")
        return layer.weight, layer.bias

    def _is_folding_faster(self, x: Tensor) -> bool:
        in_channels, out_channels = self.linear.in_features, self.linear.out_features
        if not uses_batch_statistics(self.norm):
            return in_channels <= products.WIDTH_LIMITS.folded
        # The covariance costs more than the passes it saves if the output fits in cache.
        fits_in_cache = x.numel() * out_channels < CACHE_VALUE_COUNT * in_channels
        return in_channels <= products.WIDTH_LIMITS.folded_in_training and not fits_in_cache


class PooledPointwise(Pointwise):
    """A `Pointwise` layer followed by the maximum over the points.

    It maps `[..., N, in_channels]` to `[..., out_channels]`. Batch norm and the activation are
    monotone, so its kernels take the maximum first. They do not store the `[..., N, out_channels]`
    tensor, and their backward pass visits only the points that gave a maximum.

    Args:
        in_channels: The input width.
        out_channels: The output width.
        slope: The slope of the LeakyReLU below zero, from 0 (ReLU) to 1 (no activation).
        bias: Whether the linear map has a bias.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> encoder = torch.nn.Sequential(pcaug.Pointwise(3, 16), pcaug.PooledPointwise(16, 64))
        >>> encoder(torch.rand(2, 100, 3)).shape
        torch.Size([2, 64])
    """

    capture_safe = True

    def forward(self, x: Tensor) -> Tensor:
        if (pool := self.pooling(x)) is None:
            return super().forward(x).max(-2).values
        row_count = x.numel() // x.shape[-1]
        return normalise_extremes(self.norm, pool, row_count, self.slope, self.linear.bias)

    def winners(self, x: Tensor) -> Tensor:
        """Return the `[B, out_channels]` index of the point that gives each maximum.

        Args:
            x: The `[B, N, in_channels]` input.
        """
        weight, _ = self._get_linear_parameters(x)
        if can_fold(self.norm) and _can_use_kernel(x, weight):
            signed = weight * self.norm.weight.sign()[:, None]
            return products.find_argmax(x.float(), signed)
        return super().forward(x).max(1).indices

    def pooling(self, x: Tensor) -> Pool | None:
        """Return the kernel that pools the linear map of `x`, or None if none supports it.

        Args:
            x: The `[..., N, in_channels]` input.
        """
        weight, _ = self._get_linear_parameters(x)
        if can_fold(self.norm) and _can_pool_on_gpu(x, weight):
            return partial(pool_products, x, weight)
        if can_fold(self.norm) and _can_use_kernel(x, weight) and self._is_pooling_faster():
            return partial(products.pool_products, x, weight)
        return None

    def _is_pooling_faster(self) -> bool:
        limits = products.WIDTH_LIMITS
        limit = limits.pooled_in_training if uses_batch_statistics(self.norm) else limits.pooled
        return self.linear.in_features <= min(limit, self.linear.out_features)


class JoinedPointwise(Pointwise):
    """`Pointwise` on each point's channels followed by its cloud's, which are multiplied once."""

    capture_safe = True

    def forward(self, per_point: Tensor, per_cloud: Tensor) -> Tensor:  # type: ignore[override]
        """Map `[B, N, C]` and `[B, in_channels - C]` to `[B, N, out_channels]`."""
        channel_counts = [per_point.shape[2], per_cloud.shape[1]]
        point_weight, cloud_weight = self.linear.weight.split(channel_counts, 1)
        per_cloud = cast_to_parameter(per_cloud, cloud_weight)
        offset = F.linear(per_cloud, cloud_weight, self.linear.bias)
        return self.join(per_point, point_weight, offset)

    def join(self, per_point: Tensor, weight: Tensor, offset: Tensor) -> Tensor:
        """Apply the layer, given the `weight` of `per_point` and a per-cloud `offset`."""
        return normalise(self.norm, linear(per_point, weight) + offset[:, None], self.slope)


def _can_pool_on_gpu(x: Tensor, weight: Tensor) -> bool:
    return (
        devices.on_gpu(x)
        and torch.float64 not in (x.dtype, weight.dtype)
        and x.numel() >= MIN_KERNEL_ROWS * x.shape[-1]
        and x.shape[-2] >= MIN_GPU_POOL_SIZE
    )


def build_pointwise_mlp(*widths: int, pooled: bool = False) -> nn.Sequential:
    """Return `Pointwise` layers of these widths. If `pooled`, the last takes the maximum."""
    *inner, last = pairwise(widths)
    final = PooledPointwise if pooled else Pointwise
    return nn.Sequential(*(Pointwise(*channels) for channels in inner), final(*last))


def build_zero_linear(in_channels: int, out_channels: int) -> nn.Linear:
    """Return a zero-initialized output layer, for a network that starts as the identity."""
    layer = nn.Linear(in_channels, out_channels)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
