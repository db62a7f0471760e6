"""Random float32 draws from an optional `rng`, which may be on any device.

Each result is on the device of `like`, or on the CPU if `like` is None.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_pcaug.ops.packed.backend import validate_rng
from lightning_pcaug.structures.layout import Layout

Rng = torch.Generator | None


def _draw_values(
    draw: Callable[..., Tensor], shape: Sequence[int], rng: Rng, like: Tensor | None
) -> Tensor:
    device = torch.device("cpu") if like is None else like.device
    if rng is None:  # Under torch.compile, generator=None is incompatible with a dynamic shape.
        return draw(tuple(shape), device=device, dtype=torch.float32)
    validate_rng(rng)
    values = draw(tuple(shape), device=rng.device, dtype=torch.float32, generator=rng)
    return values.to(device, non_blocking=device.type == "cuda")


def random_uniform(
    shape: Sequence[int], rng: Rng, like: Tensor | None = None, low: float = 0, high: float = 1
) -> Tensor:
    values = _draw_values(torch.rand, shape, rng, like)
    return values if (low, high) == (0, 1) else values.mul_(high - low).add_(low)


def random_symmetric(shape: Sequence[int], limit: float, rng: Rng, like: Tensor) -> Tensor:
    """Return draws from U(-limit, limit): faster than `random_uniform`, but rounded differently."""

    def draw(
        size: Sequence[int], device: torch.device, dtype: torch.dtype, **options: Rng
    ) -> Tensor:
        return torch.empty(size, device=device, dtype=dtype).uniform_(-limit, limit, **options)

    return _draw_values(draw, shape, rng, like)


def random_normal(shape: Sequence[int], rng: Rng, like: Tensor | None = None) -> Tensor:
    return _draw_values(torch.randn, shape, rng, like)


def random_index(shape: Sequence[int], size: int | Tensor, rng: Rng, like: Tensor) -> Tensor:
    """Return uniform integers from 0 to `size - 1`."""
    return (random_uniform(shape, rng, like) * size).long()


def random_choice(weights: Tensor, rng: Rng, layout: Layout) -> Tensor:
    """Return one point index per cloud, in proportion to `weights`; uniform if they are all 0."""
    exponential = -random_uniform(weights.shape, rng, weights).clamp_min(1e-30).log()
    weights = weights.where(layout.expand(layout.sum(weights) > 0), 1)
    return layout.argmax(weights / exponential)


def random_beta(count: int, concentration: float, rng: Rng, like: Tensor) -> Tensor:
    """Return symmetric Beta draws. Torch's own sampler does not accept an `rng`.

    A draw is a function of a Student's t, whose polar form (Bailey, 1994) needs no rejection.
    """
    length, angle = random_uniform((2, count), rng, like)
    t = torch.expm1(-length.log() / concentration).sqrt() * torch.cos(2 * math.pi * angle)
    return torch.sigmoid(2 * t.asinh())


def derive_seed(*key: int) -> int:
    """Return a seed that is statistically independent of that of any other `key`."""
    return int(np.random.SeedSequence([item % 2**64 for item in key]).generate_state(1)[0])
