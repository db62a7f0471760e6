"""The corruptions that a model is scored under: the built-in ones by name, and the user's own."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn

from lightning_pcaug.augment import (
    CORRUPTIONS,
    Clouds,
    Occlusion,
    RandomRotation,
    RotateUp,
    corrupt,
)
from lightning_pcaug.augment.base import accepts_clouds, apply_augmentation
from lightning_pcaug.augment.corruptions import LEVELS
from lightning_pcaug.augment.draws import derive_seed

# A transform, or a function of `[B, N, C]` points.
Step = Callable[..., Any]
# Built-in names; or, by name, one step or a step for each severity level.
Corruptions = Iterable[str] | Mapping[str, Step | Sequence[Step]]

BUILT_IN_CORRUPTIONS: dict[str, Sequence[Step]] = {
    **{
        name: [accepts_clouds(partial(corrupt, name=name, level=level)) for level in LEVELS]
        for name in CORRUPTIONS
    },
    "occlusion": [Occlusion(fraction) for fraction in (0.15, 0.3, 0.45, 0.6, 0.75)],
    "rotate_z": [RotateUp()],
    "rotate_so3": [RandomRotation()],
}


def resolve_corruptions(corruptions: Corruptions) -> dict[str, Sequence[Step]]:
    """Return the step of each severity level, by the corruption's name."""
    if not isinstance(corruptions, Mapping):
        names = [corruptions] if isinstance(corruptions, str) else corruptions
        return {name: _get_built_in(name) for name in names}
    resolved = {}
    for name, value in corruptions.items():
        if name in CORRUPTIONS and value is not BUILT_IN_CORRUPTIONS[name]:
            raise ValueError(f"{name!r} is one of the benchmark's corruptions: use another name")
        resolved[name] = steps = value if isinstance(value, Sequence) else [value]
        if not steps or any(isinstance(step, type) or not callable(step) for step in steps):
            raise ValueError(
                f"the corruption {name!r} must be a transform or a function, or a list with one "
                f"for each severity level, got {value!r}"
            )
        modules = nn.ModuleList(step for step in steps if isinstance(step, nn.Module)).modules()
        if any(getattr(module, "mixes_clouds", False) for module in modules):
            raise ValueError(f"the corruption {name!r} has a mixer, which would change the labels")
    return resolved


def _get_built_in(name: str) -> Sequence[Step]:
    if name not in BUILT_IN_CORRUPTIONS:
        raise ValueError(
            f"{name!r} is not one of {', '.join(BUILT_IN_CORRUPTIONS)}. Pass your own corruptions "
            "as a mapping from names to transforms"
        )
    return BUILT_IN_CORRUPTIONS[name]


def corrupt_chunks(
    chunks: Iterable[Clouds], step: Step, name: str, level: int, seed: int
) -> Iterator[Clouds]:
    """Apply `step`, which is `level` of the corruption `name`, with reproducible random numbers.

    Outside the benchmark, all levels get the same random numbers, so only their severity differs.
    """
    key = (CORRUPTIONS.index(name), level) if name in CORRUPTIONS else (len(CORRUPTIONS),)
    rng = torch.Generator().manual_seed(derive_seed(seed, *key))
    for index, chunk in enumerate(chunks):
        if isinstance(step, nn.Module):
            step.to(chunk.points.device)
        with isolate_rng(include_cuda=chunk.points.is_cuda), torch.no_grad():
            # A function of points receives no `rng`, and draws from the global state.
            for set_seed in torch.manual_seed, np.random.seed, random.seed:
                set_seed(derive_seed(seed, *key, index + 1))
            # The copy protects the other corruptions from a step that works in place.
            result = apply_augmentation(step, chunk.map_tensors(torch.clone), rng)
        if not (result.num_points_per_cloud.all() and result.points.isfinite().all()):
            raise ValueError(
                f"the corruption {name!r} at level {level} returned a cloud that is empty or "
                "not finite"
            )
        yield result
