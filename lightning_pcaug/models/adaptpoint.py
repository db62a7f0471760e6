"""AdaptPoint's generator (Wang et al., 2023): PointWOLF with predicted parameters, and a mask."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_pcaug.augment.draws import Rng, random_uniform
from lightning_pcaug.augment.geometry import fit_unit_ball
from lightning_pcaug.augment.normals import move_points
from lightning_pcaug.augment.pointwolf import AnchorMagnitudes, PointWOLF
from lightning_pcaug.models.classifier import Level
from lightning_pcaug.models.pointwise import JoinedPointwise, Pointwise, PooledPointwise, linear
from lightning_pcaug.models.radii import PUBLISHED_POINT_COUNT, BallNetwork
from lightning_pcaug.models.resampling import double_points, sample_unmasked
from lightning_pcaug.models.set_abstraction import choose_centres, halve_level, propagate_features
from lightning_pcaug.ops.checks import check_count, to_full_precision
from lightning_pcaug.ops.edges import Edges
from lightning_pcaug.ops.neighbours import find_nearest, gather_points
from lightning_pcaug.structures.clouds import Clouds

STAGE_COUNT = 4
PUBLISHED_RADIUS = 0.1
# The official code draws its 1024 points from a pool that is larger by this fraction.
POOL_EXCESS = 1200 / 1024 - 1
HEAD_COUNT = 4
TEMPERATURE = 0.1


class AdaptPointGenerator(BallNetwork, PointWOLF):
    """Deforms clouds as `PointWOLF` does, with predicted parameters, and drops predicted points.

    A network predicts each anchor's rotation, scale and translation, and a mask of the points to
    drop. The result is resampled to the input's point count. `AdaptPointModule` trains it.

    Paper: AdaptPoint, Wang et al., 2023.

    Args:
        width: The width of the first features, a multiple of 4. Each of four stages doubles it.
        k: The number of neighbours of each sampled point and anchor. A cloud with fewer points uses
            all.
        mask: Whether to drop points. Clouds with per-point fields are only deformed, since a masked
            point has no part label.
        resample: Whether to resample the points after masking. Otherwise they keep their order, and
            the masked ones move to the cloud's mean.
        radius: The radius of the first stage's neighbourhoods, in radii of the cloud. Each later
            stage doubles it. By default 0.1, increased for fewer than 1024 points.
        **kwargs: The arguments of `PointWOLF`, such as `anchors` and `degrees`.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> points = torch.rand(4, 64, 3)
        >>> result = pcaug.AdaptPointGenerator(width=8)(points)
        >>> result.shape, result.requires_grad
        (torch.Size([4, 64, 3]), True)
    """

    capture_safe = True

    def __init__(
        self,
        width: int = 64,
        k: int = 24,
        mask: bool = True,
        resample: bool = True,
        radius: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_count(k, "k")
        if width < 1 or width % HEAD_COUNT:
            raise ValueError(f"width must be a multiple of {HEAD_COUNT}, got {width}")
        widths = [width * 2**n for n in range(STAGE_COUNT + 1)]
        radius = self.resolve_radius(radius, PUBLISHED_RADIUS)
        self.resample = resample
        self.stem = Pointwise(3, width, bias=False)
        self.stages = nn.ModuleList(_Stage(widths[n], radius * 2**n, k) for n in range(STAGE_COUNT))
        self.moves = _AnchorHead(widths[-1], k)
        self.masker = _MaskHead(widths) if mask else None

    def transform(self, clouds: Clouds, rng: Rng) -> Clouds:
        xyz, centre, _ = ball = fit_unit_ball(clouds.points)
        levels = [Level(xyz, self.stem(xyz))]
        for index, stage in enumerate(self.stages):
            radius_scale = self.get_radius_scale(levels[-1].xyz.shape[1], 2**index)
            levels.append(stage(levels[-1], radius_scale))
        anchors = gather_points(xyz, choose_centres(xyz, self.anchors, ordered=False))
        moved = self.deform(clouds, ball, anchors, rng, self.moves(levels[-1], anchors))
        if self.masker is None or clouds.per_point:
            return moved
        logits = to_full_precision(self.masker(levels))
        if self.resample:
            return _mask_and_resample(moved, centre, logits, rng)
        return _apply_mask(moved, centre, _draw_kept(logits, rng))


def _mask_and_resample(clouds: Clouds, centre: Tensor, logits: Tensor, rng: Rng) -> Clouds:
    point_count = clouds.points.shape[1]
    # A sparse cloud needs most of its points to keep its shape, so fewer of them may be masked.
    strength = min(point_count / PUBLISHED_POINT_COUNT, 1)
    kept = _draw_kept(logits.repeat(1, 2, 1), rng)
    kept = kept.where(random_uniform(kept.shape, rng, kept) < strength, 1)
    masked = _apply_mask(double_points(clouds, rng), centre, kept)
    # The masked points coincide, and so occupy one more farthest point.
    pool_count = point_count + 1 + int(strength * POOL_EXCESS * point_count)
    return sample_unmasked(masked, kept[..., 0] > 0.5, point_count, pool_count, rng)


def _apply_mask(clouds: Clouds, centre: Tensor, kept: Tensor) -> Clouds:
    return move_points(clouds, centre + (clouds.points[..., :3] - centre) * kept)


def _draw_kept(logits: Tensor, rng: Rng) -> Tensor:
    """Return `[B, N, 1]` ones and zeros by a hard Gumbel-softmax, with the soft gradient."""
    noise = random_uniform((*logits.shape[:2], 1), rng, logits).logit(1e-7)
    soft = ((logits[..., :1] - logits[..., 1:] + noise) / TEMPERATURE).sigmoid()
    return (soft > 0.5) + (soft - soft.detach())


class _Stage(nn.Module):
    """Doubles the width, halves the points, and pools each ball's differences from its centre."""

    capture_safe = True

    def __init__(self, width: int, radius: float, k: int) -> None:
        super().__init__()
        self.radius, self.k = radius, k
        self.widen = Pointwise(width, 2 * width, bias=False)
        self.gain = nn.Parameter(torch.ones(2 * width))
        self.offset = nn.Parameter(torch.zeros(2 * width))

    def forward(self, level: Level, radius_scale: float) -> Level:
        chosen, centres, balls = halve_level(level, self.radius * radius_scale, self.k)
        x = to_full_precision(self.widen(level.features)) * self.gain
        edges = Edges(x, balls, own=self.offset - gather_points(x, chosen))
        return Level(centres, edges.maximum(), ordered=True)


def _build_normalised_linear(inputs: int, outputs: int, bias: bool = False) -> Pointwise:
    return Pointwise(inputs, outputs, slope=1.0, bias=bias)


class _Attention(nn.Module):
    """Residual self-attention, with a position embedding added to each query, key and value."""

    capture_safe = True

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 3 * width, bias=False)
        self.place = _build_normalised_linear(3, width, bias=True)
        self.output = _build_normalised_linear(width, width, bias=True)

    def forward(self, x: Tensor, xyz: Tensor) -> Tensor:
        embedding = self.place(xyz - xyz.mean(1, keepdim=True))
        query, key, value = (
            (projection + embedding).unflatten(2, (HEAD_COUNT, -1)).transpose(1, 2)
            for projection in linear(x, self.project.weight).chunk(3, 2)
        )
        attended = F.scaled_dot_product_attention(query, key, value)
        return x + self.output(attended.transpose(1, 2).flatten(2))


class _AnchorHead(nn.Module):
    capture_safe = True

    def __init__(self, width: int, k: int) -> None:
        super().__init__()
        self.k, self.attention = k, _Attention(width)
        self.summary = PooledPointwise(3, width, slope=1.0, bias=False)
        self.output = JoinedPointwise(2 * width, 9, slope=1.0, bias=False)

    def forward(self, coarse: Level, anchors: Tensor) -> AnchorMagnitudes:
        pooled = Edges(coarse.features, find_nearest(coarse.xyz, self.k, anchors)).maximum()
        values = self.output(self.attention(pooled, anchors), self.summary(anchors))
        rotation, scale, translation = to_full_precision(values)[:, :, None].chunk(3, 3)
        return AnchorMagnitudes(rotation.tanh(), scale.sigmoid(), translation.tanh())


class _MaskHead(nn.Module):
    capture_safe = True

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.upward = nn.ModuleList(Pointwise(3 * w, w, bias=False) for w in widths[-2::-1])
        self.attention, self.local = _Attention(widths[0]), _build_normalised_linear(widths[0], 3)
        self.summary = PooledPointwise(widths[-1], 3, slope=1.0, bias=False)
        self.output = JoinedPointwise(6, 2, slope=1.0, bias=False)

    def forward(self, levels: Sequence[Level]) -> Tensor:
        """Return `[B, N, 2]` logits, for keeping a point and for masking it."""
        points = propagate_features(self.upward, levels)
        local = self.local(self.attention(points.features, points.xyz))
        return self.output(local, self.summary(levels[-1].features))
