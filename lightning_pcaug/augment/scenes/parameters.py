"""Per-cloud random parameters that several scene transforms draw."""

from torch import Tensor

from lightning_pcaug.augment.draws import Rng, random_uniform
from lightning_pcaug.ops.packed import gather_rows
from lightning_pcaug.structures import Clouds


def sample_mask(clouds: Clouds, probability: float, rng: Rng) -> Tensor:
    """Return a `[B]` mask in which each cloud is set with `probability`."""
    return random_uniform((clouds.batch_size,), rng, clouds.points) < probability


def sample_points(clouds: Clouds, rng: Rng) -> Tensor:
    """Return the `[B, 3]` coordinates of one uniformly chosen point of each packed cloud.

    The result for an empty cloud is arbitrary.
    """
    xyz, offsets = clouds.xyz.detach(), clouds.get_offsets()
    if xyz.shape[0] == 0:
        return xyz.new_zeros(clouds.batch_size, 3)
    fractions = random_uniform((clouds.batch_size,), rng, xyz).double()
    rows = offsets[:-1] + (fractions * offsets.diff()).long()
    return gather_rows(xyz, rows.clamp_max_(xyz.shape[0] - 1))
