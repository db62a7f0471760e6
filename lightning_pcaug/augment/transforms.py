"""The conventional transforms. Each draws its parameters per cloud, on the clouds' device."""

import math

import torch
from torch import Tensor

from lightning_pcaug.augment.affine import AffineMap, AffineTransform
from lightning_pcaug.augment.base import supports_packed
from lightning_pcaug.augment.draws import Rng, random_normal, random_uniform
from lightning_pcaug.augment.geometry import build_rotation_matrix, compute_radius
from lightning_pcaug.augment.transform import CoordinateTransform, Transform
from lightning_pcaug.ops.checks import check_range
from lightning_pcaug.ops.packed import add_noise
from lightning_pcaug.structures import Clouds


class ScaleAndShift(AffineTransform):
    """Scales each axis of each cloud by a random factor, then translates the cloud.

    This is the conventional augmentation for shape classification. The scaling is about the origin.

    Args:
        low: The smallest scale factor, above 0.
        high: The largest scale factor. Each axis draws its own, uniformly from `low` to `high`.
        shift: The largest translation along each axis, in the unit of the coordinates. It is drawn
            uniformly from `-shift` to `shift`.
        normals: Whether channels 3 to 5 are normals, which are then updated with the surface. By
            default the channel names decide.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> points = torch.ones(8, 100, 3)
        >>> result = pcaug.ScaleAndShift(low=2.0, high=3.0, shift=0.5)(points)
        >>> bool(result.min() >= 1.5 and result.max() <= 3.5)
        True
    """

    capture_safe = True
    reads_coordinates = False

    def __init__(
        self, low: float = 2 / 3, high: float = 1.5, shift: float = 0.2, normals: bool | None = None
    ) -> None:
        super().__init__(normals)
        _check_scales(low, high)
        self.low, self.high, self.shift = low, high, shift

    def sample_affine(self, clouds: Clouds, rng: Rng) -> AffineMap:
        shape = clouds.batch_size, 3
        scale = random_uniform(shape, rng, clouds.points, self.low, self.high)
        translation = random_uniform(shape, rng, clouds.points, -self.shift, self.shift)
        return AffineMap(scale=scale, translation=translation)


class Scale(AffineTransform):
    """Scales each cloud about the origin by one random factor, which keeps its proportions.

    Args:
        low: The smallest factor, above 0.
        high: The largest factor. Each cloud draws its own, uniformly from `low` to `high`.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> pcaug.Scale(low=2.0, high=2.0)(torch.tensor([[1.0, 2.0, 3.0]]))
        tensor([[2., 4., 6.]])
    """

    capture_safe = True
    reads_coordinates = False

    def __init__(self, low: float = 0.8, high: float = 1.25) -> None:
        super().__init__()
        _check_scales(low, high)
        self.low, self.high = low, high

    def sample_affine(self, clouds: Clouds, rng: Rng) -> AffineMap:
        shape = clouds.batch_size, 1
        return AffineMap(scale=random_uniform(shape, rng, clouds.points, self.low, self.high))


class Shift(AffineTransform):
    """Translates each cloud by a random vector.

    Args:
        limit: The largest translation along each axis, in the unit of the coordinates. It is drawn
            uniformly from `-limit` to `limit`.

    Examples:
        All points of a cloud move by the same vector:

        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> result = pcaug.Shift(limit=0.25)(torch.zeros(100, 3))
        >>> len(result.unique(dim=0)), bool(result.abs().max() <= 0.25)
        (1, True)
    """

    capture_safe = True
    reads_coordinates = False

    def __init__(self, limit: float = 0.1) -> None:
        super().__init__()
        self.limit = limit

    def sample_affine(self, clouds: Clouds, rng: Rng) -> AffineMap:
        shape = clouds.batch_size, 3
        translation = random_uniform(shape, rng, clouds.points, -self.limit, self.limit)
        return AffineMap(translation=translation)


class RotateUp(AffineTransform):
    """Rotates each cloud about the up axis through the origin, by a uniformly random angle.

    The up axis is y, unless the input or `Compose` sets `up_axis`. `RandomAxisRotation` takes an
    axis and a largest angle.

    Args:
        normals: Whether channels 3 to 5 are normals, which are then updated with the surface. By
            default the channel names decide.

    Examples:
        Heights and distances from the origin are unchanged:

        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> points = torch.rand(8, 100, 3)
        >>> result = pcaug.RotateUp()(points)
        >>> torch.allclose(result[..., 1], points[..., 1])
        True
        >>> torch.allclose(result.norm(dim=2), points.norm(dim=2))
        True
    """

    capture_safe = True
    reads_coordinates = False

    def sample_affine(self, clouds: Clouds, rng: Rng) -> AffineMap:
        angles = clouds.xyz.new_zeros(clouds.batch_size, 3)
        angles[:, clouds.up_index] = random_uniform((len(angles),), rng, angles, 0, 2 * math.pi)
        return AffineMap(build_rotation_matrix(angles))


class SmallRotation(AffineTransform):
    """Tilts each cloud about the origin, by a small random angle about each of x, y and z.

    Args:
        sigma: The standard deviation of each angle, in radians. The angles are Gaussian.
        clip: The largest absolute angle, in radians. Increase it together with `sigma`.
        normals: Whether channels 3 to 5 are normals, which are then updated with the surface. By
            default the channel names decide.

    Examples:
        A vertical unit vector stays nearly vertical:

        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> points = torch.tensor([[0.0, 1.0, 0.0]])
        >>> result = pcaug.SmallRotation(sigma=0.05, clip=0.1)(points)
        >>> bool(result[0, 1] > 0.98)
        True
    """

    capture_safe = True
    reads_coordinates = False

    def __init__(
        self, sigma: float = 0.06, clip: float = 0.18, normals: bool | None = None
    ) -> None:
        super().__init__(normals)
        check_range(clip, "clip", 0)
        self.sigma, self.clip = sigma, clip

    def sample_affine(self, clouds: Clouds, rng: Rng) -> AffineMap:
        angles = self.sigma * random_normal((clouds.batch_size, 3), rng, clouds.points)
        angles = angles.clamp(-self.clip, self.clip).to(clouds.xyz.dtype)
        return AffineMap(build_rotation_matrix(angles))


class Jitter(CoordinateTransform):
    """Adds independent Gaussian noise to each coordinate of each point.

    Args:
        sigma: The standard deviation of the noise, in the unit of the coordinates.
        clip: The largest absolute value of the noise, in the same unit. Increase it together with
            `sigma`; `math.inf` removes the limit.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> noise = pcaug.Jitter(sigma=0.1, clip=0.5)(torch.zeros(8, 1000, 3))
        >>> round(noise.std().item(), 2), bool(noise.abs().max() <= 0.5)
        (0.1, True)
    """

    capture_safe = True

    def __init__(self, sigma: float = 0.01, clip: float = 0.05) -> None:
        super().__init__()
        check_range(clip, "clip", 0)
        self.sigma, self.clip = sigma, clip

    def compute_coordinates(self, clouds: Clouds, rng: Rng) -> tuple[Tensor, None]:
        xyz = clouds.xyz
        if clouds.offsets is not None:  # The kernel is faster, but has another random sequence.
            return add_noise(xyz, clouds.offsets, self.sigma, rng, self.clip), None
        noise = self.sigma * random_normal(xyz.shape, rng, xyz)
        return xyz + noise.clamp(-self.clip, self.clip), None


class RandomDeformation(CoordinateTransform):
    """Multiplies each cloud by a random matrix, and displaces each point at random.

    Points P become `P @ M + D`, scaled so that the greatest distance from the origin is unchanged.
    A `Generator` predicts M and D with a network, so this transform is the control experiment for
    one.

    Args:
        matrix: The standard deviation of the Gaussian noise that is added to the identity to give
            the 3x3 matrix M.
        displacement: The standard deviation of each coordinate of D, in the unit of the
            coordinates.
        drop: The probability that a cloud omits M, and independently that it omits D, from 0 to 1.
        normals: Whether channels 3 to 5 are normals, which are then updated with the surface. By
            default the channel names decide.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> points = torch.rand(1000, 3)
        >>> result = pcaug.RandomDeformation(drop=0.0)(points)
        >>> torch.allclose(result, points)
        False
        >>> torch.allclose(result.norm(dim=1).max(), points.norm(dim=1).max())
        True
    """

    capture_safe = True

    def __init__(
        self,
        matrix: float = 0.1,
        displacement: float = 0.02,
        drop: float = 0.5,
        normals: bool | None = None,
    ) -> None:
        super().__init__(normals)
        check_range(drop, "drop", 0, 1)
        self.matrix, self.displacement, self.drop = matrix, displacement, drop

    def compute_coordinates(self, clouds: Clouds, rng: Rng) -> tuple[Tensor, Tensor]:
        xyz, layout, batch_size = clouds.xyz, clouds.layout, clouds.batch_size
        uses_matrix, uses_displacement = random_uniform((2, batch_size, 1), rng, xyz) >= self.drop
        change = self.matrix * uses_matrix[:, None] * random_normal((batch_size, 3, 3), rng, xyz)
        matrix = change + torch.eye(3, device=xyz.device)
        sigma = layout.expand(self.displacement * uses_displacement)
        moved = AffineMap(matrix).apply(clouds) + sigma * random_normal(xyz.shape, rng, xyz)
        return moved * (compute_radius(xyz, layout) / compute_radius(moved, layout)), matrix


class PointDropout(Transform):
    """Replaces random points of each cloud with copies of its first point.

    The point count is unchanged, so a dense batch stays dense. `RandomDropout` removes points
    instead.

    Args:
        max_rate: The largest probability of replacing a point, from 0 to 1. Each cloud draws its
            probability uniformly from 0 to `max_rate`.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> points = torch.rand(8, 100, 3)
        >>> result = pcaug.PointDropout(max_rate=0.5)(points)
        >>> is_kept = (result == points).all(dim=2)
        >>> is_first_point = (result == points[:, :1]).all(dim=2)
        >>> bool((is_kept | is_first_point).all())
        True
    """

    capture_safe = True
    applies_separately = True

    def __init__(self, max_rate: float = 0.875) -> None:
        super().__init__()
        check_range(max_rate, "max_rate", 0, 1)
        self.max_rate = max_rate

    @supports_packed
    def transform(self, clouds: Clouds, rng: Rng) -> Clouds:
        layout = clouds.layout
        rate = random_uniform((clouds.batch_size,), rng, clouds.points, 0, self.max_rate)
        is_kept = random_uniform(layout.shape, rng, clouds.points) >= layout.expand(rate)
        return clouds.take(layout.get_local_index() * is_kept, layout)


def _check_scales(low: float, high: float) -> None:
    if not 0 < low <= high < math.inf:
        raise ValueError(f"scales need 0 < low <= high, got low={low} and high={high}")
