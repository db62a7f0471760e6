"""Flips, rotations and centring. `Compose` fuses consecutive ones into one matrix."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_pcaug.augment.affine import AffineMap, AffineTransform
from lightning_pcaug.augment.draws import Rng, random_normal, random_symmetric, random_uniform
from lightning_pcaug.augment.scenes.parameters import sample_mask
from lightning_pcaug.ops.checks import check_choice, check_range
from lightning_pcaug.ops.packed import get_bounds, get_means
from lightning_pcaug.structures import Clouds

AXES = ("x", "y", "z")


def _get_cloud_bounds(clouds: Clouds) -> tuple[Tensor, Tensor]:
    return get_bounds(clouds.xyz.flatten(0, -2), clouds.get_offsets())


def _match_precision(draws: Tensor, clouds: Clouds) -> Tensor:
    """Return float32 `draws` in float64 if the coordinates are float64."""
    return draws.double() if clouds.points.dtype == torch.float64 else draws


class RandomFlip(AffineTransform):
    """Mirrors each cloud at random, by negating coordinates along each of some axes.

    Normals are mirrored too.

    Args:
        p: The probability of flipping each axis of each cloud, from 0 to 1.
        axes: The axes that may be flipped, such as `["x"]`. By default, the two that are not the up
            axis.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> points = torch.tensor([[1.0, 2.0, 3.0]])
        >>> pcaug.RandomFlip(p=1.0)(points)  # y is up.
        tensor([[-1.,  2., -3.]])
        >>> pcaug.RandomFlip(p=1.0, axes=["x"])(points)
        tensor([[-1.,  2.,  3.]])
    """

    capture_safe = True
    reads_coordinates = False

    def __init__(
        self, p: float = 0.5, axes: Sequence[Literal["x", "y", "z"]] | None = None
    ) -> None:
        super().__init__()
        check_range(p, "p", 0, 1)
        for axis in axes or ():
            check_choice(axis, "each of axes", AXES)
        self.p, self.axes = p, axes

    def sample_affine(self, clouds: Clouds, rng: Rng) -> AffineMap:
        draws = random_uniform((clouds.batch_size, 3), rng, clouds.points)
        for index, axis in enumerate(AXES):
            if axis == clouds.up_axis if self.axes is None else axis not in self.axes:
                draws.select(1, index).fill_(1)
        return AffineMap(scale=torch.ones_like(draws).copysign_(draws - self.p))


class RandomRotation(AffineTransform):
    """Rotates each cloud about the origin, uniformly over all 3D rotations (SO(3)).

    Examples:
        One point, rotated 10,000 times, covers a sphere evenly:

        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> result = pcaug.RandomRotation()(torch.tensor([0.0, 1.0, 0.0]).repeat(10_000, 1, 1))
        >>> torch.allclose(result.norm(dim=2), torch.tensor(1.0))
        True
        >>> bool(result.mean(dim=0).norm() < 0.05)
        True
    """

    capture_safe = True
    reads_coordinates = False

    def __init__(self) -> None:
        super().__init__()

    def sample_affine(self, clouds: Clouds, rng: Rng) -> AffineMap:
        return AffineMap(matrix=sample_rotations(clouds, rng))


def sample_rotations(clouds: Clouds, rng: Rng) -> Tensor:
    """Return `[B, 3, 3]` matrices, uniform over all 3D rotations."""
    gaussian = random_normal((2, clouds.batch_size, 3), rng, clouds.points)
    first, second = _match_precision(gaussian, clouds)
    # Two isotropic directions give a uniform right-handed frame.
    x = F.normalize(first)
    y = F.normalize(torch.linalg.cross(x, F.normalize(torch.linalg.cross(second, x))))
    return torch.stack([x, y, torch.linalg.cross(x, y)], 1)


class RandomAxisRotation(AffineTransform):
    """Rotates each cloud about one axis, by a random angle.

    Args:
        axis: The axis of rotation: "x", "y", "z", or "up" for the clouds' up axis.
        max_angle: The largest angle, in radians from 0 to 2 pi. The angle is drawn uniformly from
            `-max_angle` to `max_angle`.
        centre: The point that the axis passes through: "origin", or "box" for the centre of each
            cloud's bounding box.
        p: The probability of rotating each cloud, from 0 to 1.
        step: If above 0, the angle is rounded to a multiple of this, in radians.

    Examples:
        Rotations about z by multiples of 90 degrees give a point four positions:

        >>> import math
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> rotate = pcaug.RandomAxisRotation("z", step=math.pi / 2)
        >>> result = rotate(torch.tensor([1.0, 0.0, 5.0]).repeat(200, 1, 1))
        >>> result[:, 0].round().int().unique(dim=0).tolist()
        [[-1, 0, 5], [0, -1, 5], [0, 1, 5], [1, 0, 5]]
    """

    def __init__(
        self,
        axis: Literal["up", "x", "y", "z"] = "up",
        max_angle: float = math.pi,
        centre: Literal["origin", "box"] = "origin",
        p: float = 1.0,
        step: float = 0.0,
    ) -> None:
        super().__init__()
        check_choice(axis, "axis", ("up", *AXES))
        check_choice(centre, "centre", ("origin", "box"))
        check_range(max_angle, "max_angle (in radians)", 0, 2 * math.pi)
        check_range(p, "p", 0, 1)
        check_range(step, "step", 0)
        self.axis, self.max_angle, self.centre, self.p, self.step = axis, max_angle, centre, p, step

    @property
    def capture_safe(self) -> bool:
        return self.centre == "origin"

    @property
    def reads_coordinates(self) -> bool:  # type: ignore[override]
        return self.centre == "box"

    def sample_affine(self, clouds: Clouds, rng: Rng) -> AffineMap:
        angle = random_symmetric((clouds.batch_size, 1), self.max_angle, rng, clouds.points)
        angle = _match_precision(angle, clouds)
        if self.p < 1:
            angle = angle * sample_mask(clouds, self.p, rng)[:, None]
        if self.step:
            angle = (angle / self.step).round() * self.step
        axis = clouds.up_index if self.axis == "up" else AXES.index(self.axis)
        matrix = build_axis_rotation(angle, axis)
        if self.centre == "origin":
            return AffineMap(matrix=matrix)
        low, high = _get_cloud_bounds(clouds)
        centre = low.lerp(high, 0.5)
        return AffineMap(matrix=matrix, translation=centre - (centre[:, :, None] * matrix).sum(1))


def build_axis_rotation(angle: Tensor, axis: int) -> Tensor:
    """Return `[B, 3, 3]` right-handed rotations of row vectors about `axis` by `[B, 1]` `angle`."""
    cosine, sine = angle.cos(), angle.sin()
    zero, one = torch.zeros_like(angle), torch.ones_like(angle)
    u, v = (axis + 1) % 3, (axis + 2) % 3
    entries = {(u, u): cosine, (u, v): sine, (v, u): -sine, (v, v): cosine, (axis, axis): one}
    rows = [entries.get((row, column), zero) for row in range(3) for column in range(3)]
    return torch.cat(rows, 1).view(-1, 3, 3)


class Centre(AffineTransform):
    """Translates each cloud so that a reference point is at the origin.

    Rotations, flips and scaling are about the origin, so put this before them for scenes.

    Args:
        reference: The reference point: "box" for the centre of the bounding box, "mean" for the
            mean of the points, or "minimum" for the box's lowest corner.
        height: The translation along the up axis: "floor" puts the lowest point at 0, "reference"
            treats the axis like the other two, and "keep" leaves heights unchanged.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> room = {"coord": torch.tensor([[10.0, 20.0, 1.0], [14.0, 26.0, 4.0]])}  # z is up.
        >>> pcaug.Centre()(room)["coord"]
        tensor([[-2., -3.,  0.],
                [ 2.,  3.,  3.]])
    """

    def __init__(
        self,
        reference: Literal["box", "mean", "minimum"] = "box",
        height: Literal["floor", "reference", "keep"] = "floor",
    ) -> None:
        super().__init__()
        check_choice(reference, "reference", ("box", "mean", "minimum"))
        check_choice(height, "height", ("floor", "reference", "keep"))
        self.reference, self.height = reference, height

    def sample_affine(self, clouds: Clouds, rng: Rng) -> AffineMap:
        low, high = _get_cloud_bounds(clouds)
        if self.reference == "mean":
            translation = -get_means(clouds.xyz.flatten(0, -2), clouds.get_offsets())
        else:
            translation = -low.lerp(high, 0.5) if self.reference == "box" else -low
        if self.height == "floor":
            translation[:, clouds.up_index] = -low[:, clouds.up_index]
        elif self.height == "keep":
            translation[:, clouds.up_index].zero_()
        return AffineMap(translation=translation)
