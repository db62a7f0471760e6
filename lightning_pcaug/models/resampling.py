"""The resampling around AdaptPoint's mask, at a constant point count.

The official code masks clouds of 2048 points, takes 1200 farthest points, and draws 1024 of those.
A batch here has no surplus points, so it is upsampled first.
"""

import torch
from torch import Tensor

from lightning_pcaug.augment.draws import Rng, random_index, random_uniform
from lightning_pcaug.augment.normals import move_points
from lightning_pcaug.ops.neighbours import find_nearest, gather_points
from lightning_pcaug.ops.sampling import farthest_point_sample
from lightning_pcaug.structures.clouds import Clouds

_NEIGHBOUR_COUNT = 3


def double_points(clouds: Clouds, rng: Rng) -> Clouds:
    """Append a copy of each point, moved a random fraction of the way to a near neighbour."""
    xyz = clouds.points[..., :3]
    shape = (*xyz.shape[:2], 1)
    neighbours = find_nearest(xyz, _NEIGHBOUR_COUNT + 1)[..., -_NEIGHBOUR_COUNT:]
    chosen = neighbours.gather(2, random_index(shape, neighbours.shape[2], rng, xyz))[..., 0]
    copies = xyz + random_uniform(shape, rng, xyz) * (gather_points(xyz, chosen) - xyz)
    return clouds.with_points(torch.cat([clouds.points, move_points(clouds, copies).points], 1))


def sample_unmasked(clouds: Clouds, kept: Tensor, count: int, pool_count: int, rng: Rng) -> Clouds:
    """Draw `count` unmasked points from each cloud's `pool_count` farthest points.

    `kept` is `[B, N]`, and false for masked points, which coincide. If too few points are unmasked,
    they are repeated.
    """
    pool = farthest_point_sample(clouds.points, pool_count)
    is_kept = kept.gather(1, pool)
    shuffled = pool.gather(1, (random_uniform(pool.shape, rng, pool) + ~is_kept).argsort(1))
    ranks = torch.arange(count, device=pool.device) % is_kept.sum(1, keepdim=True).clamp_min(1)
    return clouds.take(shuffled.gather(1, ranks))
