"""Per-cloud statistics and adjustments of float32 or float64 `[T, C]` values."""

import math

import torch
from torch import Tensor

from lightning_pcaug.ops.native import extension, launch
from lightning_pcaug.ops.packed.backend import (
    Rng,
    can_use_kernel,
    draw_seed,
    get_draw_options,
    match_dtype,
)
from lightning_pcaug.ops.packed.indexing import repeat_per_point

Limits = tuple[float, float]
UNLIMITED = (-math.inf, math.inf)


def get_bounds(values: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Return each cloud's `[B, 3]` minimum and maximum of `[T, 3]` values; 0 for an empty cloud."""
    if can_use_kernel(values):
        low, high, _ = _compute_statistics(values, offsets).unbind(1)
        return low, high
    extremes = _reduce_rows(torch.cat([-values.T, values.T]), offsets, "max")
    return -extremes[:, :3], extremes[:, 3:]


def get_means(values: Tensor, offsets: Tensor) -> Tensor:
    """Return each cloud's `[B, 3]` mean of `[T, 3]` values; 0 for an empty cloud."""
    if can_use_kernel(values):
        return _compute_statistics(values, offsets)[:, 2]
    return _reduce_rows(values.T, offsets, "mean")


def _compute_statistics(values: Tensor, offsets: Tensor) -> Tensor:
    statistics = values.new_empty(offsets.shape[0] - 1, 3, 3)
    launch(extension.summarise, values, offsets, statistics)
    return statistics


def _reduce_rows(columns: Tensor, offsets: Tensor, reduction: str) -> Tensor:
    """Reduce `[C, T]` to `[B, C]`. CUDA reduces a segment in parallel only in a 1-D tensor."""
    counts = offsets.diff()
    lengths = counts.repeat(len(columns))
    reduced = torch.segment_reduce(columns.flatten(), reduction, lengths=lengths, unsafe=True)
    return reduced.view(len(columns), -1).where(counts > 0, 0).T


def scale_and_shift(
    values: Tensor,
    offsets: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    limits: Limits = UNLIMITED,
) -> Tensor:
    """Return `values * scale + shift`, clamped to `limits`. Parameters are `[B, C]` or `[B, 1]`."""
    scale, shift = match_dtype(scale, values), match_dtype(shift, values)
    if values.shape[1] in (1, 3) and can_use_kernel(values, scale, shift):
        result = values.new_empty(values.shape)
        launch(extension.scale_and_shift, values, offsets, scale, shift, *limits, result)
        return result
    if scale is not None:
        values = values * repeat_per_point(scale, offsets, len(values))
    if shift is not None:
        values = values + repeat_per_point(shift, offsets, len(values))
    return values if limits == UNLIMITED else values.clamp(*limits)


def add_noise(
    values: Tensor,
    offsets: Tensor,
    sigma: float | Tensor,
    rng: Rng,
    clip: float = math.inf,
    limits: Limits = UNLIMITED,
) -> Tensor:
    """Add Gaussian noise, clipped to `±clip`, and clamp the sum to `limits`.

    `sigma` is the standard deviation: a number, or `[B]`.
    """
    if can_use_kernel(values):
        sigmas = sigma.tolist() if isinstance(sigma, Tensor) else [sigma] * (offsets.shape[0] - 1)
        result, seed = values.new_empty(values.shape), draw_seed(rng)
        launch(extension.add_noise, values, offsets, sigmas, clip, *limits, seed, result)
        return result
    if isinstance(sigma, Tensor):
        sigma = repeat_per_point(sigma, offsets, len(values))[:, None]
    noise = sigma * torch.randn(
        values.shape, dtype=torch.float32, **get_draw_options(rng, values.device)
    )
    values = values + (noise if clip == math.inf else noise.clamp(-clip, clip))
    return values if limits == UNLIMITED else values.clamp(*limits)


def zero_rows(values: Tensor, mask: Tensor) -> Tensor:
    """Return `values` with zeros in the rows where the `[T]` `mask` is true."""
    if not can_use_kernel(values):
        return values.masked_fill(mask[:, None], 0)
    result = values.new_empty(values.shape)
    launch(extension.zero_rows, values, mask, result)
    return result


def shift_hue(
    colours: Tensor, offsets: Tensor, hue_shift: Tensor, saturation_scale: Tensor
) -> Tensor:
    """Change `[T, 3]` RGB `colours` in HSV space, keeping their value.

    Args:
        colours: Non-negative, on any scale.
        offsets: `[B + 1]`.
        hue_shift: `[B]`, in whole circles.
        saturation_scale: `[B]` factors. Saturation is then clamped to 1.
    """
    if can_use_kernel(colours):
        result = colours.new_empty(colours.shape)
        launch(extension.shift_hue, colours, offsets, hue_shift, saturation_scale, result)
        return result
    parameters = torch.stack([6 * hue_shift, saturation_scale], 1)
    shift, scale = repeat_per_point(parameters, offsets, len(colours)).split(1, 1)
    value, brightest = colours.max(1, keepdim=True)
    chroma = value - colours.amin(1, keepdim=True)
    difference = (colours.roll(-1, 1) - colours.roll(1, 1)).gather(1, brightest)
    # Hue is in sixths of a circle; red, green and blue have the phases 5, 3 and 1.
    hue = 2 * brightest + difference / chroma.clamp_min(1e-12) + shift
    sector = (hue + torch.arange(5, 0, -2, device=colours.device)) % 6
    return value - (chroma * scale).minimum(value) * sector.minimum(4 - sector).clamp(0, 1)
