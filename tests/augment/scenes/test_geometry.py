"""Scene transforms that move points."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from scipy.spatial.transform import Rotation

import lightning_pcaug as pcaug
from tests.augment.scenes.helpers import SURVEY_ORIGIN, apply_by_scene, fit_affine, make_scenes


def sample_matrices(transform, device, up_axis="z", count=2000):
    basis = torch.eye(3, device=device).expand(count, 3, 3)
    return transform(pcaug.Clouds(basis, up_axis=up_axis)).points.cpu().double().numpy()


@pytest.mark.parametrize(
    ("up_axis", "axes", "expected"),
    [("z", None, [0.3, 0.3, 0]), ("y", None, [0.3, 0, 0.3]), ("z", ["z"], [0, 0, 0.3])],
)
def test_flips_are_independent_across_axes_and_clouds(device, up_axis, axes, expected):
    matrices = sample_matrices(pcaug.RandomFlip(0.3, axes), device, up_axis)
    assert (np.abs(matrices) == np.eye(3)).all()
    is_flipped = matrices.diagonal(axis1=1, axis2=2) < 0
    assert_allclose(is_flipped.mean(0), expected, atol=0.04)
    assert abs((is_flipped.sum(1) == 2).mean() - (0 if axes else 0.09)) < 0.03


def test_random_rotations_are_uniform(device):
    matrices = sample_matrices(pcaug.RandomRotation(), device)
    assert_allclose(matrices @ matrices.mT, np.tile(np.eye(3), (2000, 1, 1)), atol=1e-5)
    assert_allclose(np.linalg.det(matrices), 1, atol=1e-5)
    angles = Rotation.from_matrix(matrices).magnitude()
    assert stats.kstest(angles, lambda angle: (angle - np.sin(angle)) / np.pi).pvalue > 1e-3
    assert np.abs(matrices.mean(0)).max() < 0.05


@pytest.mark.parametrize(
    ("axis", "up_axis", "index"), [("up", "z", 2), ("up", "y", 1), ("x", "z", 0)]
)
def test_axis_rotations_have_uniform_angles(device, axis, up_axis, index):
    matrices = sample_matrices(pcaug.RandomAxisRotation(axis, 0.5, p=0.7), device, up_axis)
    vectors = Rotation.from_matrix(matrices).as_rotvec()
    assert not np.delete(vectors, index, 1).any()
    angles = vectors[vectors[:, index] != 0, index]
    assert abs(len(angles) / 2000 - 0.7) < 0.04
    assert stats.kstest(angles, stats.uniform(-0.5, 1).cdf).pvalue > 1e-3


def test_a_step_gives_equally_likely_quarter_turns():
    matrices = sample_matrices(pcaug.RandomAxisRotation(step=math.pi / 2), "cpu")
    _, counts = np.unique(matrices.round(4) + 0, axis=0, return_counts=True)
    assert len(counts) == 4
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize(
    "transform", [pcaug.RandomFlip(0.7), pcaug.RandomRotation(), pcaug.RandomAxisRotation("y")]
)
def test_normals_follow_the_points(device, transform):
    for before, after in apply_by_scene(transform, make_scenes(device), min_points=4):
        matrix, translation = fit_affine(before["xyz"], after["xyz"])
        assert_allclose(translation, 0, atol=1e-5)
        assert_allclose(after["normal"], before["normal"] @ matrix, atol=1e-5)


def test_rotation_about_the_box_centre_keeps_survey_precision(device):
    scenes = make_scenes(device, origin=SURVEY_ORIGIN)
    for before, after in apply_by_scene(pcaug.RandomAxisRotation(centre="box"), scenes, 4):
        centre = (before["xyz"].min(0) + before["xyz"].max(0)) / 2
        matrix, translation = fit_affine(before["xyz"] - centre, after["xyz"] - centre, 1e-7)
        assert_allclose(matrix @ matrix.T, np.eye(3), atol=1e-7)
        assert_allclose(translation, 0, atol=1e-7)


@pytest.mark.parametrize(
    ("reference", "height", "up_axis"),
    [
        ("box", "floor", "z"),
        ("box", "keep", "y"),
        ("mean", "reference", "z"),
        ("minimum", "keep", "x"),
    ],
)
def test_centring(device, reference, height, up_axis):
    scenes, up = make_scenes(device, up_axis=up_axis, origin=SURVEY_ORIGIN), "xyz".index(up_axis)
    for before, after in apply_by_scene(pcaug.Centre(reference, height), scenes, min_points=1):
        xyz = before["xyz"]
        low, high = xyz.min(0), xyz.max(0)
        shift = {"box": (low + high) / 2, "mean": xyz.mean(0), "minimum": low}[reference]
        shift[up] = {"floor": low[up], "keep": 0, "reference": shift[up]}[height]
        assert_allclose(after["xyz"], xyz - shift, rtol=0, atol=1e-7)


def test_default_elastic_distortions_move_points_by_4_and_17_centimetres(device):
    for spacing, magnitude, expected in (0.2, 0.4, 0.04), (0.8, 1.6, 0.17):
        xyz = torch.rand(4, 2000, 3, device=device) * 12 * spacing
        moved = pcaug.ElasticDistortion([spacing], [magnitude], p=1)(xyz)
        assert float((moved - xyz).std()) == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("in_channels", [False, True])
def test_elastic_distortion_keeps_normals_perpendicular_to_the_surface(device, in_channels):
    # Small triangles in random planes, at survey coordinates.
    frames = torch.linalg.qr(torch.randn(500, 3, 3, dtype=torch.float64)).Q
    edges = torch.cat([frames[:, :2] * 1e-3, torch.zeros(500, 1, 3)], 1)
    xyz = (torch.rand(500, 1, 3) * 3 + edges + torch.tensor(SURVEY_ORIGIN)).view(1, -1, 3)
    normals = frames[:, 2].repeat_interleave(3, 0)[None]
    clouds = pcaug.Clouds(xyz, per_point={"normal": normals})
    if in_channels:
        clouds = pcaug.Clouds(torch.cat([xyz, normals], 2), ["x", "y", "z", "nx", "ny", "nz"])
    result = pcaug.ElasticDistortion(p=1)(clouds.to(device)).to("cpu")
    corners = result.xyz.view(-1, 3, 3)
    edges = torch.nn.functional.normalize(corners[:, :2] - corners[:, 2:], dim=2)
    new_normals = result.get_attribute("normal").view(-1, 3, 3)[:, 2:]
    assert (edges * new_normals).sum(2).abs().quantile(0.9) < 0.005
    assert (edges * frames[:, 2:]).sum(2).abs().quantile(0.9) > 0.1
    assert_allclose(new_normals.norm(dim=2), 1, atol=1e-5)


def test_elastic_distortion_skips_clouds_with_probability_p(device):
    xyz = torch.rand(200, 5, 3, device=device) * 0.1
    is_unchanged = (pcaug.ElasticDistortion(p=0.6)(xyz) == xyz).flatten(1).all(1)
    assert abs(float(is_unchanged.float().mean()) - 0.4) < 0.12


def test_gradients_pass_through_scene_transforms():
    xyz = torch.rand(2, 50, 3, requires_grad=True)
    steps = [
        pcaug.Centre(),
        pcaug.RandomRotation(),
        pcaug.ElasticDistortion(),
        pcaug.SphereCrop(20),
    ]
    pcaug.Compose(steps)(xyz).square().sum().backward()
    assert xyz.grad.isfinite().all()
    assert (xyz.grad.abs().sum(2) > 0).sum() >= 40


@pytest.mark.parametrize(
    ("value", "message"),
    [(1e4, "increase the spacing"), (math.nan, "finite"), (math.inf, "finite")],
)
def test_elastic_distortion_rejects_unusable_extents(device, value, message):
    xyz = torch.rand(100, 3, device=device)
    xyz[40] = value
    with pytest.raises(ValueError, match=message):
        pcaug.ElasticDistortion()(xyz)
