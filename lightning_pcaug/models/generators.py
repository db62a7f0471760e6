"""Networks that augment a cloud P as P' = P M + D, with a matrix M and displacements D."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pcaug import modes
from lightning_pcaug.augment.base import Augmentation, accepts_clouds, apply_dense
from lightning_pcaug.augment.draws import Rng, random_normal, random_uniform
from lightning_pcaug.augment.geometry import compute_radius, multiply
from lightning_pcaug.augment.normals import move_points
from lightning_pcaug.models.edgeconv import EdgeConv
from lightning_pcaug.models.pointwise import (
    JoinedPointwise,
    PooledPointwise,
    build_pointwise_mlp,
    build_zero_linear,
)
from lightning_pcaug.ops.checks import check_range, check_widths, to_full_precision
from lightning_pcaug.structures import Clouds
from lightning_pcaug.structures.adapters import Batch

Flag = bool | Tensor


class DisplacementHead(nn.Module):
    """An MLP on `[per point, per cloud]` inputs, whose per-cloud part is multiplied only once."""

    capture_safe = True

    def __init__(self, per_point: int, per_cloud: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        check_widths(widths, "displacement_widths", min_count=2)
        self.first = JoinedPointwise(per_point + per_cloud, widths[0])
        self.hidden = build_pointwise_mlp(*widths)
        self.output = build_zero_linear(widths[-1], 3)

    def forward(self, per_point: Tensor, per_cloud: Tensor) -> Tensor:
        return self.output(self.hidden(self.first(per_point, per_cloud)))


class Generator(Augmentation):
    """The base class of networks that deform clouds by a predicted matrix and displacements.

    Points P become `P @ M + D`, with a 3x3 matrix M for each cloud and a displacement D for each
    point. One head predicts M and another D, from the cloud's features and from noise. A new
    generator is the identity, and `AdversarialModule` trains it. It also deforms in `eval()`.

    A subclass sets the submodules `local` and `encoder`, or overrides `encode`, which also receives
    the labels.

    Args:
        matrix_bound: The largest difference between an entry of M and that of the identity. None
            sets no limit.
        displacement_bound: The largest displacement along each axis, in the unit of the
            coordinates. None sets no limit.
        keep_radius: Whether each result is scaled so that its greatest distance from the origin is
            unchanged.
        drop: The probability that M is omitted for a whole batch, and independently that D is, from
            0 to 1.
        noise: The standard deviation of the Gaussian noise that the heads receive.
        displacement_widths: The widths of the displacement head's hidden layers; at least two.
        normals: Whether channels 3 to 5 are normals, which are then updated by M. By default the
            channel names decide.
        widths: The widths of the per-point features, the encoder's hidden layer and the per-cloud
            features.

    Attributes:
        local: Maps `[B, N, 3]` coordinates to `[B, N, widths[0]]` per-point features.
        encoder: Maps the per-point features to `[B, widths[2]]` per-cloud features.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> class SmallGenerator(pcaug.Generator):
        ...     def __init__(self):
        ...         super().__init__(widths=(16, 32, 64), displacement_widths=(32, 16))
        ...         self.local = pcaug.Pointwise(3, 16)
        ...         self.encoder = pcaug.PooledPointwise(16, 64)
        >>> points = torch.rand(4, 64, 3)
        >>> torch.allclose(SmallGenerator()(points), points)  # It is untrained.
        True
    """

    local: nn.Module
    encoder: nn.Module

    def __init__(
        self,
        matrix_bound: float | None = 0.25,
        displacement_bound: float | None = 0.06,
        keep_radius: bool = True,
        drop: float = 0.5,
        noise: float = 0.02,
        displacement_widths: tuple[int, ...] = (1024, 512, 64),
        normals: bool | None = None,
        widths: tuple[int, int, int] = (64, 128, 1024),
    ) -> None:
        super().__init__()
        check_range(drop, "drop", 0, 1)
        self.matrix_bound, self.displacement_bound = matrix_bound, displacement_bound
        self.keep_radius, self.drop, self.noise, self.normals = keep_radius, drop, noise, normals
        check_widths(widths, "widths", min_count=3)
        self.widths = point_width, _, cloud_width = tuple(widths)
        # Each head receives its features, and as many channels of noise.
        hidden = math.ceil(cloud_width / 2), math.ceil(cloud_width / 4)
        self.matrix_head = nn.Sequential(
            build_pointwise_mlp(2 * cloud_width, *hidden), build_zero_linear(hidden[-1], 9)
        )
        self.displacement_head = DisplacementHead(2 * point_width, cloud_width, displacement_widths)

    def encode(self, clouds: Clouds) -> tuple[Tensor, Tensor]:
        """Return the `[B, N, widths[0]]` per-point and `[B, widths[2]]` per-cloud features.

        Args:
            clouds: A dense batch. In training, `clouds.per_cloud["label"]` holds the labels, as
                `MixedLabels` after a mixer.
        """
        xyz = clouds.points[..., :3]
        point_features = self.local(xyz).to(xyz.dtype)
        return point_features, self.encoder(point_features).to(xyz.dtype)

    def draw_parts(self, like: Tensor, rng: Rng = None) -> tuple[Flag, Flag]:
        """Draw whether M is used and whether D is used.

        The results are bools if an unused head can be skipped. On a GPU, or with several processes,
        they are boolean tensors that mask its output.

        Args:
            like: A tensor on the device to draw for.
            rng: The `torch.Generator` to draw from. By default, torch's global one.
        """
        used = random_uniform((2,), rng, like) >= self.drop
        # A backward pass that only one process skips would block the others.
        may_skip = modes.can_read_without_sync(used) and not modes.has_other_processes()
        use_matrix, use_displacement = used.tolist() if may_skip else used.unbind()
        return use_matrix, use_displacement

    @accepts_clouds
    def forward[Input: Batch](
        self, points: Input, rng: Rng = None, parts: tuple[Flag, Flag] | None = None
    ) -> Input:
        """Return the deformed clouds, in the type of `points`.

        Args:
            points: A batch of any type that a `Transform` takes. In training mode it needs two or
                more clouds of equal size.
            rng: The `torch.Generator` to draw from. By default, torch's global one.
            parts: Whether to use M and whether to use D. By default, the result of `draw_parts`.
        """
        clouds, restore = self.convert_input(points)
        return restore(apply_dense(lambda dense: self._deform(dense, rng, parts), clouds))

    def _deform(self, clouds: Clouds, rng: Rng, parts: tuple[Flag, Flag] | None) -> Clouds:
        if clouds.batch_size == 1 and modes.find_tracking_norms(self.matrix_head):
            raise ValueError(
                f"{type(self).__name__} has batch norm over clouds, so in training mode it needs "
                "two or more clouds of equal size; clouds of unequal sizes are passed one at a "
                "time. Call eval(), or crop the clouds to one size, as with SphereCrop"
            )
        xyz = clouds.xyz
        use_matrix, use_displacement = self.draw_parts(xyz, rng) if parts is None else parts
        if use_matrix is False and use_displacement is False:
            return clouds.with_points(clouds.points.clone())
        point_features, cloud_features = self.encode(clouds)
        moved, matrix = xyz, None
        if use_matrix is not False:
            change = self.matrix_head(self._append_noise(cloud_features, rng))
            change = _apply_bound(change, self.matrix_bound) * use_matrix
            matrix = change.view(-1, 3, 3) + torch.eye(3, device=xyz.device)
            moved = multiply(moved, matrix)
        if use_displacement is not False:
            shift = self.displacement_head(self._append_noise(point_features, rng), cloud_features)
            moved = moved + _apply_bound(shift, self.displacement_bound) * use_displacement
        if self.keep_radius:
            moved = moved * (compute_radius(xyz) / compute_radius(moved))
        return move_points(clouds, moved, matrix, self.normals)

    def _append_noise(self, features: Tensor, rng: Rng) -> Tensor:
        noise = self.noise * random_normal(features.shape, rng, features)
        return torch.cat([features, noise.to(features.dtype)], -1)


@contextmanager
def disable_head_dropping(network: nn.Module) -> Iterator[None]:
    """Make each `Generator` in `network` use both M and D, within the context."""
    probabilities = {m: m.drop for m in network.modules() if isinstance(m, Generator)}
    for generator in probabilities:
        generator.drop = 0.0
    try:
        yield
    finally:
        for generator, probability in probabilities.items():
            generator.drop = probability


def _apply_bound(values: Tensor, bound: float | None) -> Tensor:
    values = to_full_precision(values)
    return values if bound is None else bound * values.tanh()


class PointAugmentGenerator(Generator):
    """A `Generator` whose features come from point-wise layers, as in PointNet.

    It learns to deform clouds so that a classifier's loss rises, when `AdversarialModule` trains
    it.

    Paper: PointAugment, Li et al., arXiv 2002.10876.

    Args:
        **kwargs: The arguments of `Generator`, such as `matrix_bound` and `widths`.

    Examples:
        A new generator is the identity, and its output has gradients for training:

        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> generator = pcaug.PointAugmentGenerator(drop=0.0)
        >>> points = torch.rand(4, 64, 3)
        >>> result = generator(points)
        >>> torch.allclose(result, points), result.requires_grad
        (True, True)
    """

    capture_safe = True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.local = build_pointwise_mlp(3, self.widths[0], self.widths[0])
        self.encoder = build_pointwise_mlp(*self.widths, pooled=True)


class EdgeConvGenerator(Generator):
    """A `Generator` whose features come from two `EdgeConv` layers, as in DGCNN.

    It learns to deform clouds so that a classifier's loss rises, when `AdversarialModule` trains
    it.

    Paper: Meng and Choi, doi 10.9728/dcs.2023.24.4.827.

    Args:
        k: The number of nearest neighbours of each point. A cloud with fewer points uses all.
        **kwargs: The arguments of `Generator`, such as `matrix_bound` and `widths`.

    Examples:
        A new generator is the identity, and its output has gradients for training:

        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> generator = pcaug.EdgeConvGenerator(k=10, widths=(16, 32, 128), drop=0.0)
        >>> points = torch.rand(4, 64, 3)
        >>> result = generator(points)
        >>> torch.allclose(result, points), result.requires_grad
        (True, True)
    """

    capture_safe = True

    def __init__(self, k: int = 20, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        point_width, hidden_width, cloud_width = self.widths
        self.local = EdgeConv(3, point_width, k)
        self.encoder = nn.Sequential(
            EdgeConv(point_width, hidden_width, k), PooledPointwise(hidden_width, cloud_width)
        )
