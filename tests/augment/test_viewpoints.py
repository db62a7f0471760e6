"""Occlusion, and the rotations of the z and SO(3) protocols."""

import math
from itertools import pairwise

import pytest
import torch
from scipy import stats
from torch.nn import functional as F

import lightning_pcaug as pcaug
from tests.augment.helpers import make_rng


def make_spheres(point_count=1024):
    return F.normalize(torch.randn(8, point_count, 3), dim=2)


def get_kept_rows(points, fraction):
    rows = torch.arange(points.shape[1]).expand(points.shape[:2])
    clouds = pcaug.Clouds(points, per_point={"row": rows})
    return pcaug.Occlusion(fraction)(clouds, make_rng()).per_point["row"]


@pytest.mark.parametrize("point_count", [256, 2048])
def test_half_of_a_sphere_is_visible(point_count):
    visible = pcaug.Occlusion(0.5)(make_spheres(point_count))
    directions = F.normalize(visible.mean(1, keepdim=True), dim=2)
    assert visible.shape == (8, point_count // 2, 3)
    assert ((visible * directions).sum(2) > -0.1).float().mean() > 0.97
    assert directions.std(0).min() > 0.1


def test_an_enclosed_surface_is_removed_first():
    points = torch.cat([make_spheres(1000), 0.3 * make_spheres(50)], 1)
    assert (get_kept_rows(points, 0.6) >= 1000).float().mean() < 0.002


def test_severities_are_nested_and_independent_of_the_unit():
    points = make_spheres(200)
    kept = [get_kept_rows(points, fraction) for fraction in (0, 0.3, 0.6, 1)]
    assert [rows.shape[1] for rows in kept] == [200, 140, 80, 1]
    for milder, stronger in pairwise(kept):
        assert (stronger[:, :, None] == milder[:, None]).any(2).all()
    assert torch.equal(get_kept_rows(1000 * points.double() + 6e6, 0.3), kept[1])


@pytest.mark.parametrize("up_axis", "xyz")
def test_the_z_protocol_is_uniform_about_the_up_axis(up_axis):
    up = "xyz".index(up_axis)
    frames = pcaug.Clouds(torch.eye(3).expand(2000, 3, 3), up_axis=up_axis)
    matrices = pcaug.RotateUp()(frames, make_rng()).points
    torch.testing.assert_close(matrices[:, up], frames.points[:, up])
    angles = torch.atan2(matrices[:, up - 1, up - 2], matrices[:, up - 1, up - 1])
    assert stats.kstest(angles.numpy(), "uniform", (-math.pi, 2 * math.pi)).pvalue > 0.001


def test_the_so3_protocol_follows_the_haar_measure():
    matrices = pcaug.RandomRotation()(torch.eye(3).expand(2000, 3, 3), make_rng())
    torch.testing.assert_close(matrices.det(), torch.ones(2000))
    angles = ((matrices.diagonal(0, 1, 2).sum(1) - 1) / 2).clamp(-1, 1).acos()
    assert stats.kstest(((angles - angles.sin()) / math.pi).numpy(), "uniform").pvalue > 0.001
    assert matrices.mean(0).abs().max() < 0.05
