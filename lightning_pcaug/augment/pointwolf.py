"""PointWOLF (Kim et al., 2021): smooth, non-rigid deformation."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_pcaug.augment.base import supports_packed
from lightning_pcaug.augment.draws import Rng, random_index, random_uniform
from lightning_pcaug.augment.geometry import (
    UnitBall,
    build_rotation_matrix,
    fit_unit_ball,
    multiply,
    to_unit_ball,
)
from lightning_pcaug.augment.normals import has_normals, move_points
from lightning_pcaug.augment.search import sample_farthest_points
from lightning_pcaug.augment.transform import Transform
from lightning_pcaug.ops.checks import check_count, check_positive
from lightning_pcaug.structures import Clouds


class AnchorMagnitudes(NamedTuple):
    """Each anchor's `[B, anchors, 1, 3]` parameters, as fractions of their limits."""

    rotation: Tensor
    scale: Tensor
    translation: Tensor


class PointWOLF(Transform):
    """Deforms each cloud smoothly, by blending random affine maps about a few anchor points.

    Each anchor has a rotation, a scaling and a translation, each used with probability 0.5. A point
    follows the anchors nearest to it most strongly. The result keeps the cloud's mean, and its
    radius, which is the greatest distance from the mean.

    Paper: PointWOLF, Kim et al., 2021.

    Args:
        anchors: The number of anchors per cloud, at least 1. They are chosen by farthest-point
            sampling from a random point.
        sigma: The standard deviation of the Gaussian that weights each anchor's map, in radii of
            the cloud; above 0. A larger value gives a smoother deformation.
        degrees: The largest rotation about each axis, in degrees.
        scale: The largest scale factor along each axis, above 0. Factors are drawn uniformly from 1
            to `scale`.
        shift: The largest translation along each axis, in radii of the cloud.
        normals: Whether channels 3 to 5 are normals, which are then updated with the surface. By
            default the channel names decide.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> points = torch.rand(8, 256, 3)
        >>> result = pcaug.PointWOLF()(points)
        >>> torch.allclose(result, points, atol=0.01)
        False
        >>> torch.allclose(result.mean(dim=1), points.mean(dim=1), atol=1e-5)
        True
    """

    capture_safe = True

    def __init__(
        self,
        anchors: int = 4,
        sigma: float = 0.5,
        degrees: float = 10.0,
        scale: float = 3.0,
        shift: float = 0.25,
        normals: bool | None = None,
    ) -> None:
        super().__init__(normals)
        check_count(anchors, "anchors")
        check_positive(sigma, "sigma")
        check_positive(scale, "scale")
        self.anchors, self.sigma, self.degrees = anchors, sigma, degrees
        self.scale, self.shift = scale, shift

    @supports_packed
    def transform(self, clouds: Clouds, rng: Rng) -> Clouds:
        layout = clouds.layout
        ball = fit_unit_ball(clouds.points, layout)
        start = random_index((clouds.batch_size,), layout.point_counts, rng, ball.xyz)
        anchors = layout.gather(
            ball.xyz, sample_farthest_points(ball.xyz, self.anchors, start, layout)
        )
        return self.deform(clouds, ball, anchors, rng)

    def deform(
        self,
        clouds: Clouds,
        ball: UnitBall,
        anchors: Tensor,
        rng: Rng,
        amounts: AnchorMagnitudes | None = None,
    ) -> Clouds:
        """Return `clouds` deformed about the given anchors.

        Args:
            clouds: Dense or packed clouds.
            ball: Their coordinates in the unit ball, with the centres and radii.
            anchors: The `[B, anchors, 3]` anchor points, in the unit ball.
            rng: The `torch.Generator` to draw from. By default, torch's global one.
            amounts: Each anchor's rotation, scale and translation. By default they are drawn.
        """
        xyz, layout = ball.xyz, clouds.layout
        anchors = anchors[:, :, None]
        matrices, shifts = self._sample_maps(anchors, rng, amounts)
        axes = _sample_axes((clouds.batch_size, 1, 1), rng, xyz)
        if clouds.is_packed:  # Each point is treated as a cloud of one, with its cloud's maps.
            xyz = xyz[:, None]
            anchors, matrices, shifts, axes = map(layout.expand, (anchors, matrices, shifts, axes))
        offsets = xyz[:, None] - anchors  # [B, anchors, N, 3]
        moved = multiply(offsets, matrices) + (shifts + anchors)
        projected = offsets * axes / self.sigma
        weights = (projected.square().sum(3, keepdim=True) / -2).softmax(1)
        blended = (weights * moved).sum(1)
        jacobian = None
        if has_normals(clouds, self.normals):
            # The gradient of the weights contributes to the Jacobian too.
            slopes = -projected[..., None] / self.sigma * (moved - blended[:, None])[..., None, :]
            jacobian = (weights[..., None] * (matrices[:, :, None] + slopes)).sum(1)
            jacobian = jacobian.transpose(0, 1) if clouds.is_packed else jacobian
        result = to_unit_ball(blended.view(ball.xyz.shape), layout) * ball.radius + ball.centre
        return move_points(clouds, result, jacobian, self.normals)

    def _sample_maps(
        self, anchors: Tensor, rng: Rng, magnitudes: AnchorMagnitudes | None
    ) -> tuple[Tensor, Tensor]:
        """Return each anchor's matrix and translation."""
        shape = anchors.shape[:3]
        is_rotated, is_scaled, is_shifted = random_uniform((3, *shape, 1), rng, anchors) < 0.5
        axes = _sample_axes(shape, rng, anchors)
        if magnitudes is None:
            draws = (random_uniform((*shape, 3), rng, anchors, low) for low in (-1, 0, -1))
            magnitudes = AnchorMagnitudes(*draws)
        rotation, scale, translation = magnitudes
        angles = rotation * math.radians(self.degrees) * is_rotated
        scales = 1 + scale * (self.scale - 1) * axes * is_scaled
        shifts = translation * self.shift * axes * is_shifted
        return build_rotation_matrix(angles[:, :, 0]) * scales, shifts


def _sample_axes(shape: tuple[int, ...], rng: Rng, like: Tensor) -> Tensor:
    """Return `[*shape, 3]` masks, each one of the seven non-empty sets of axes."""
    bits = 1 + random_index((*shape, 1), 7, rng, like)
    return bits >> torch.arange(3, device=like.device) & 1
