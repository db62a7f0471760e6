"""Transforms of RGB colours, which are channels or a field such as "color"."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from lightning_pcaug.augment.base import supports_packed
from lightning_pcaug.augment.draws import Rng, random_symmetric, random_uniform
from lightning_pcaug.augment.scenes.attributes import AttributeTransform, find_attribute
from lightning_pcaug.augment.transform import Transform
from lightning_pcaug.ops import packed
from lightning_pcaug.ops.checks import check_positive, check_range
from lightning_pcaug.ops.packed.backend import match_dtype
from lightning_pcaug.structures import Clouds

# Matrices that multiply RGB rows. The luma weights are those of ITU-R BT.601.
TO_GREY = ((0.299,) * 3, (0.587,) * 3, (0.114,) * 3)
IDENTITY = ((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0))


def _sample_symmetric(
    values: Tensor, is_applied: Tensor, width: int, rng: Rng, limit: float = 1.0
) -> Tensor:
    """Return `[B, width]` draws from U(-limit, limit), which are 0 unless `is_applied` is set."""
    draws = random_symmetric((is_applied.shape[0], width), limit, rng, values)
    return match_dtype(draws * is_applied, values)


def _create_constant(entries: Sequence[object], like: Tensor) -> Tensor:
    """Return `entries` in the dtype and on the device of `like`, without synchronising it."""
    constant = torch.tensor(entries, dtype=like.dtype)
    return constant if like.is_cpu else constant.to(like.device, non_blocking=True)


class BoundedColourTransform(AttributeTransform):
    """A colour transform that needs the colours' range, and keeps them within it.

    Args:
        p: The probability of changing each cloud.
        max_value: The value of white: 1, or 255 for Pointcept's data.
    """

    attribute = "colour"

    def __init__(self, p: float, max_value: float) -> None:
        super().__init__(p)
        check_positive(max_value, "max_value")
        self.max_value = max_value

    def validate_range(self, colours: Tensor) -> None:
        """Raise if `colours` are on another scale than 0 to `max_value`."""
        if not colours.numel():
            return
        # `tolist` bypasses torch's dispatcher, which `item` and `float` go through.
        low, high = (cast(float, extreme.tolist()) for extreme in colours.aminmax())
        # The margin allows for interpolated colours. Nearly black bytes are still whole numbers.
        is_outside = low < -0.01 * self.max_value or high > 1.01 * self.max_value
        if is_outside or (high <= 1 < self.max_value / 100 and colours.frac().any()):
            raise ValueError(
                f"{type(self).__name__} has max_value={self.max_value:g}, but the colours are from "
                f"{low:g} to {high:g}: set max_value to the value of white, or rescale the colours"
            )


class ChromaticAutoContrast(BoundedColourTransform):
    """Stretches each colour channel of a cloud to the full range, and blends in the original.

    Colours are channels named "red", "green" and "blue", or a per-point field such as "color". A
    cloud without them is unchanged, and so is a channel that is constant.

    Args:
        blend: The weight of the stretched colours, from 0 to 1. By default each cloud draws one
            uniformly.
        p: The probability of changing each cloud, from 0 to 1.
        max_value: The value of white, such as 1 or 255. Colours on another scale are an error.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> colours = torch.tensor([[0.25, 0.5, 0.5], [0.75, 0.25, 1.0]])
        >>> room = {"coord": torch.rand(2, 3), "color": colours}
        >>> pcaug.ChromaticAutoContrast(blend=1.0, p=1.0)(room)["color"]
        tensor([[0., 1., 0.],
                [1., 0., 1.]])
    """

    def __init__(self, blend: float | None = None, p: float = 0.2, max_value: float = 1.0) -> None:
        super().__init__(p, max_value)
        if blend is not None:
            check_range(blend, "blend", 0, 1)
        self.blend = blend

    def adjust_values(
        self, values: Tensor, offsets: Tensor, is_applied: Tensor, rng: Rng
    ) -> Tensor:
        self.validate_range(values)
        low, high = packed.get_bounds(values, offsets)
        blend = random_uniform(is_applied.shape, rng, values) if self.blend is None else self.blend
        # A constant channel cannot be stretched, and is left unchanged.
        is_varying = high > low
        weight = blend * (is_applied & is_varying)
        gain = weight * self.max_value / (high - low).where(is_varying, 1)
        scale, shift = (gain - weight).add_(1), -gain * low
        return packed.scale_and_shift(values, offsets, scale, shift, (0, self.max_value))


class ChromaticTranslation(BoundedColourTransform):
    """Tints each cloud, by adding one random offset to each of its colour channels.

    Colours are channels named "red", "green" and "blue", or a per-point field such as "color". The
    result is clamped to the range from 0 to `max_value`.

    Args:
        ratio: The largest offset in either direction, as a fraction of `max_value` from 0 to 1.
            Offsets are drawn uniformly.
        p: The probability of changing each cloud, from 0 to 1.
        max_value: The value of white, such as 1 or 255. Colours on another scale are an error.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> room = {"coord": torch.rand(100, 3), "color": torch.full((100, 3), 100.0)}
        >>> tint = pcaug.ChromaticTranslation(ratio=0.1, p=1.0, max_value=255)
        >>> offsets = tint(room)["color"] - 100
        >>> len(offsets.unique(dim=0)), bool(0 < offsets.abs().max() <= 25.5)
        (1, True)
    """

    def __init__(self, ratio: float = 0.05, p: float = 0.95, max_value: float = 1.0) -> None:
        super().__init__(p, max_value)
        check_range(ratio, "ratio", 0, 1)
        self.ratio = ratio

    def adjust_values(
        self, values: Tensor, offsets: Tensor, is_applied: Tensor, rng: Rng
    ) -> Tensor:
        self.validate_range(values)
        shift = _sample_symmetric(values, is_applied, 3, rng, self.ratio * self.max_value)
        return packed.scale_and_shift(values, offsets, None, shift, (0, self.max_value))


class ChromaticJitter(BoundedColourTransform):
    """Adds independent Gaussian noise to each colour channel of each point.

    Colours are channels named "red", "green" and "blue", or a per-point field such as "color". The
    result is clamped to the range from 0 to `max_value`.

    Args:
        sigma: The standard deviation of the noise, as a fraction of `max_value` from 0 to 1.
        p: The probability of changing each cloud, from 0 to 1.
        max_value: The value of white, such as 1 or 255. Colours on another scale are an error.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> room = {"coord": torch.rand(5000, 3), "color": torch.full((5000, 3), 100.0)}
        >>> result = pcaug.ChromaticJitter(sigma=0.02, p=1.0, max_value=255)(room)
        >>> round(result["color"].std().item())  # 0.02 * 255
        5
    """

    def __init__(self, sigma: float = 0.005, p: float = 0.95, max_value: float = 1.0) -> None:
        super().__init__(p, max_value)
        check_range(sigma, "sigma", 0, 1)
        self.sigma = sigma

    def adjust_values(
        self, values: Tensor, offsets: Tensor, is_applied: Tensor, rng: Rng
    ) -> Tensor:
        self.validate_range(values)
        sigma = is_applied[:, 0] * (self.sigma * self.max_value)
        return packed.add_noise(values, offsets, sigma, rng, limits=(0, self.max_value))


class RandomColourJitter(BoundedColourTransform):
    """Scales each cloud's brightness, contrast and saturation by random factors.

    The three changes are those of torchvision's `ColorJitter`, but colours are clamped only at the
    end, so their order does not matter. Colours are channels named "red", "green" and "blue", or a
    per-point field such as "color".

    Args:
        brightness: From 0 to 1. The colours are multiplied by a factor drawn uniformly from
            `1 - brightness` to `1 + brightness`.
        contrast: From 0 to 1. The same for the colours' difference from the cloud's mean grey.
        saturation: From 0 to 1. The same for each colour's difference from its own grey.
        p: The probability of changing each cloud, from 0 to 1.
        max_value: The value of white, such as 1 or 255. Colours on another scale are an error.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> room = {"coord": torch.rand(100, 3), "color": torch.full((100, 3), 0.5)}
        >>> colours = pcaug.RandomColourJitter(brightness=0.2, p=1.0)(room)["color"]
        >>> torch.allclose(colours, colours.mean())  # A uniform grey stays a uniform grey.
        True
        >>> bool(0.399 < colours.mean() < 0.601)
        True
    """

    def __init__(
        self,
        brightness: float = 0.4,
        contrast: float = 0.4,
        saturation: float = 0.2,
        p: float = 0.8,
        max_value: float = 1.0,
    ) -> None:
        super().__init__(p, max_value)
        check_range(brightness, "brightness", 0, 1)
        check_range(contrast, "contrast", 0, 1)
        check_range(saturation, "saturation", 0, 1)
        self.brightness, self.contrast, self.saturation = brightness, contrast, saturation

    def adjust_values(
        self, values: Tensor, offsets: Tensor, is_applied: Tensor, rng: Rng
    ) -> Tensor:
        self.validate_range(values)
        limits = _create_constant((self.brightness, self.contrast, self.saturation), values)
        factors = (_sample_symmetric(values, is_applied, 3, rng) * limits).add_(1)
        brightness, contrast, saturation = factors.view(-1, 3, 1, 1).unbind(1)
        to_grey, identity = _create_constant((TO_GREY, IDENTITY), values).unbind()
        gain = brightness * contrast
        matrix = to_grey.lerp(identity, saturation) * gain
        means = packed.get_means(values, offsets).unsqueeze(2)
        shift = (means * to_grey * (brightness - gain)).sum(1)
        return packed.apply_affine(values, offsets, matrix, shift).clamp_(0, self.max_value)


class HueSaturationTranslation(AttributeTransform):
    """Shifts each cloud's hue and scales its saturation at random, in HSV colour space.

    Colours are channels named "red", "green" and "blue", or a per-point field such as "color". They
    may have any range that starts at 0.

    Args:
        hue: The largest shift in either direction, as a fraction of the colour circle from 0 to
            0.5.
        saturation: From 0 to 1. The saturation is multiplied by a factor drawn uniformly from
            `1 - saturation` to `1 + saturation`.
        p: The probability of changing each cloud, from 0 to 1.

    Examples:
        Red becomes another fully saturated colour:

        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> room = {"coord": torch.rand(1, 3), "color": torch.tensor([[255.0, 0.0, 0.0]])}
        >>> colour = pcaug.HueSaturationTranslation(hue=0.5, saturation=0.0)(room)["color"]
        >>> round(colour.min().item()), round(colour.max().item())
        (0, 255)
    """

    attribute = "colour"

    def __init__(self, hue: float = 0.5, saturation: float = 0.2, p: float = 1.0) -> None:
        super().__init__(p)
        check_range(hue, "hue", 0, 0.5)
        check_range(saturation, "saturation", 0, 1)
        self.hue, self.saturation = hue, saturation

    def adjust_values(
        self, values: Tensor, offsets: Tensor, is_applied: Tensor, rng: Rng
    ) -> Tensor:
        hue, saturation = _sample_symmetric(values, is_applied, 2, rng).unbind(1)
        return packed.shift_hue(values, offsets, self.hue * hue, 1 + self.saturation * saturation)


class RandomGrayscale(AttributeTransform):
    """Converts each cloud's colours to grey, with probability `p`.

    All three channels become `0.299 * red + 0.587 * green + 0.114 * blue`. Colours are channels
    named "red", "green" and "blue", or a per-point field such as "color".

    Args:
        p: The probability of changing each cloud, from 0 to 1.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> room = {"coord": torch.rand(1, 3), "color": torch.tensor([[1.0, 0.0, 0.0]])}
        >>> pcaug.RandomGrayscale(p=1.0)(room)["color"]
        tensor([[0.2990, 0.2990, 0.2990]])
    """

    attribute = "colour"

    def __init__(self, p: float = 0.2) -> None:
        super().__init__(p)

    def adjust_values(
        self, values: Tensor, offsets: Tensor, is_applied: Tensor, rng: Rng
    ) -> Tensor:
        to_grey, identity = _create_constant((TO_GREY, IDENTITY), values).unbind()
        matrix = to_grey.where(is_applied.unsqueeze(2), identity)
        return packed.apply_affine(values, offsets, matrix)


class NormaliseColour(Transform):
    """Divides colours by `max_value`, so that they run from 0 to 1.

    Colours are channels named "red", "green" and "blue", or a per-point field such as "color".
    Integer colours become floats.

    Args:
        max_value: The value of white in the input, above 0.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> room = {"coord": torch.rand(1, 3), "color": torch.tensor([[255, 51, 0]])}
        >>> pcaug.NormaliseColour()(room)["color"]
        tensor([[1.0000, 0.2000, 0.0000]])
    """

    capture_safe = True

    def __init__(self, max_value: float = 255.0) -> None:
        super().__init__()
        check_positive(max_value, "max_value")
        self.max_value = max_value

    @supports_packed
    def transform(self, clouds: Clouds, rng: Rng) -> Clouds:
        colours = find_attribute(clouds, "colour")
        if colours is None:
            return clouds
        return clouds.with_attribute("colour", colours / self.max_value)
