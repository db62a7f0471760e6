"""Test-time voting over randomly scaled copies of a batch."""

import os
from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_pcaug.augment import Clouds, ScaleAndShift
from lightning_pcaug.augment.draws import derive_seed


def generate_scaled_copies(clouds: Clouds, copy_count: int, batch_index: int) -> Iterator[Tensor]:
    """Yield the points of each copy. The scales depend only on the global seed and the batch."""
    seed = int(os.environ.get("PL_GLOBAL_SEED", torch.initial_seed()))
    rng = torch.Generator().manual_seed(derive_seed(seed, batch_index))
    scale = ScaleAndShift(shift=0)
    for _ in range(copy_count):
        yield scale(clouds, rng).points
