"""Batches for the tests of augmentations."""

import torch
from torch.nn import functional as F

import lightning_pcaug as pcaug


def make_rng(seed=0):
    return torch.Generator().manual_seed(seed)


def make_packed(sizes, seed=0, dtype=torch.float32):
    """Return packed clouds in which the field "row" identifies each point."""
    rng, total = make_rng(seed), sum(sizes)
    rows = torch.arange(total)
    per_point = {
        "row": rows,
        "unknown": rows[:, None, None] * torch.tensor([[1, 2], [3, 4]], dtype=torch.int32),
        "segment": rows % 5,
        "normal": F.normalize(torch.randn(total, 3, generator=rng), dim=1),
        "color": torch.rand(total, 3, generator=rng),
        "strength": torch.rand(total, 1, generator=rng),
        "saliency": torch.rand(total, generator=rng),
    }
    points = torch.randn(total, 3, generator=rng, dtype=dtype)
    offsets = torch.tensor([0, *sizes]).cumsum(0)
    return pcaug.Clouds(points, per_point=per_point, offsets=offsets, up_axis="z")


def get_cloud_index(clouds):
    return torch.repeat_interleave(clouds.num_points_per_cloud)


def assert_clouds_close(actual, expected, **tolerances):
    assert torch.equal(actual.get_offsets(), expected.get_offsets())
    torch.testing.assert_close(actual.points, expected.points, **tolerances)
    torch.testing.assert_close(actual.per_point, expected.per_point, **tolerances)
