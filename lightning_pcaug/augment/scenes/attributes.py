"""The base of transforms that change colours or intensities, and those for any attribute."""

from typing import Literal

import torch
from torch import Tensor

from lightning_pcaug.augment.base import supports_packed
from lightning_pcaug.augment.draws import Rng, random_uniform
from lightning_pcaug.augment.transform import Transform
from lightning_pcaug.ops import packed
from lightning_pcaug.ops.checks import check_choice, check_range, to_full_precision
from lightning_pcaug.ops.packed.backend import match_dtype
from lightning_pcaug.structures import Clouds
from lightning_pcaug.structures.channels import Role


def find_attribute(clouds: Clouds, role: Role) -> Tensor | None:
    """Return `clouds.get_attribute(role)`. Raise if it may be among undeclared channels."""
    values = clouds.get_attribute(role)
    minimum_width = 4 if role == "intensity" else 6
    if values is None and clouds.channels is None and clouds.points.shape[-1] >= minimum_width:
        raise ValueError(
            f"the points have {clouds.points.shape[-1]} undeclared channels, so their {role} "
            "is unknown. Name them, as in channels=['x', 'y', 'z', 'red', 'green', 'blue', "
            "'intensity']: in Clouds(points, channels), or as the augmentation's attribute"
        )
    if values is not None and role != "intensity" and values.shape[-1] != 3:
        raise ValueError(f"each point's {role} must have 3 values, got {list(values.shape)}")
    return values


class AttributeTransform(Transform):
    """Changes one attribute of the points. Clouds that lack it are returned unchanged.

    A subclass sets `attribute` and implements `adjust_values`. Integer values are then rounded.

    Args:
        p: The probability of changing each cloud.
    """

    attribute: Role

    def __init__(self, p: float) -> None:
        super().__init__()
        check_range(p, "p", 0, 1)
        self.p = p

    @supports_packed
    def transform(self, clouds: Clouds, rng: Rng) -> Clouds:
        original = find_attribute(clouds, self.attribute)
        if original is None:
            return clouds
        values = to_full_precision(original if original.ndim == 2 else original.flatten(0, -2))
        is_applied = random_uniform((clouds.batch_size, 1), rng, values) < self.p
        if is_applied.is_cpu and [True] not in is_applied.tolist():
            return clouds
        values = self.adjust_values(values, clouds.get_offsets(), is_applied, rng)
        if not original.is_floating_point():
            limits = torch.iinfo(original.dtype)
            values = values.round().clamp(limits.min, limits.max)
        if original.ndim != 2:
            values = values.view(original.shape)
        return clouds.with_attribute(self.attribute, match_dtype(values, original))

    def adjust_values(
        self, values: Tensor, offsets: Tensor, is_applied: Tensor, rng: Rng
    ) -> Tensor:
        """Return new `[T, C]` values, changed only in clouds where `[B, 1]` `is_applied` is set."""
        raise NotImplementedError


class IntensityJitter(AttributeTransform):
    """Multiplies each cloud's LiDAR intensities by a random gain, then adds Gaussian noise.

    Intensities are a channel or a per-point field named "intensity" or "strength". A cloud without
    them is unchanged.

    Args:
        low: The smallest gain, from 0 to `high`.
        high: The largest gain. Each cloud draws one, uniformly from `low` to `high`.
        sigma: The standard deviation of each point's noise, in the unit of the intensities.
        p: The probability of changing each cloud, from 0 to 1.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> sweep = {"coord": torch.rand(2, 3), "intensity": torch.tensor([10.0, 40.0])}
        >>> pcaug.IntensityJitter(low=2.0, high=2.0)(sweep)["intensity"]
        tensor([20., 80.])
    """

    attribute = "intensity"

    def __init__(
        self, low: float = 0.9, high: float = 1.1, sigma: float = 0.0, p: float = 1.0
    ) -> None:
        super().__init__(p)
        check_range(low, "low", 0, high)
        check_range(sigma, "sigma", 0)
        self.low, self.high, self.sigma = low, high, sigma

    def adjust_values(
        self, values: Tensor, offsets: Tensor, is_applied: Tensor, rng: Rng
    ) -> Tensor:
        gain = random_uniform(is_applied.shape, rng, values, self.low, self.high)
        values = packed.scale_and_shift(values, offsets, gain.where(is_applied, 1))
        if not self.sigma:
            return values
        return packed.add_noise(values, offsets, self.sigma * is_applied[:, 0], rng)


class AttributeDropout(AttributeTransform):
    """Sets colours, normals or intensities to zero, so that a network does not depend on them.

    A cloud without the attribute is unchanged.

    Args:
        attribute: The attribute to set to zero: "colour", "normal" or "intensity".
        fraction: The fraction of a changed cloud's points that lose it, from 0 to 1. They are
            chosen uniformly.
        p: The probability of changing each cloud, from 0 to 1.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> room = {"coord": torch.rand(100, 3), "color": torch.ones(100, 3)}
        >>> result = pcaug.AttributeDropout("colour", fraction=0.25, p=1.0)(room)
        >>> int((result["color"] == 0).all(dim=1).sum())
        25
    """

    def __init__(
        self,
        attribute: Literal["colour", "normal", "intensity"] = "colour",
        fraction: float = 1.0,
        p: float = 0.2,
    ) -> None:
        super().__init__(p)
        check_choice(attribute, "attribute", ("colour", "normal", "intensity"))
        check_range(fraction, "fraction", 0, 1)
        self.attribute, self.fraction = attribute, fraction

    def adjust_values(
        self, values: Tensor, offsets: Tensor, is_applied: Tensor, rng: Rng
    ) -> Tensor:
        counts = (offsets.diff().double() * self.fraction).long() * is_applied[:, 0]
        return packed.zero_rows(values, packed.mask_random(offsets, values.shape[0], counts, rng))
