import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lightning_pcaug as pcaug
from lightning_pcaug.augment.geometry import build_rotation_matrix, to_unit_ball
from tests.augment.helpers import make_rng

SMOOTH_TRANSFORMS = [
    pcaug.ScaleAndShift,
    pcaug.Scale,
    pcaug.Shift,
    pcaug.RotateUp,
    pcaug.SmallRotation,
    pcaug.PointWOLF,
    lambda: pcaug.SinPoint(amplitude=0.39),  # which cannot fold
    lambda: pcaug.SmoothWarp(sigma=0.1),
]
TRANSFORMS = [
    *SMOOTH_TRANSFORMS,
    pcaug.Jitter,
    pcaug.PointDropout,
    lambda: pcaug.RandomDeformation(drop=0),
]
WITH_NORMALS = ["x", "y", "z", "nx", "ny", "nz"]


def sample_sphere(count=4, size=1024):
    return F.normalize(torch.randn(count, size, 3), dim=2)


@pytest.mark.parametrize("make", TRANSFORMS)
def test_draws_are_per_cloud_seeded_and_leave_the_input(make, device):
    points = torch.rand(1, 50, 7, device=device).repeat(6, 1, 1)
    before, state = points.clone(), torch.get_rng_state()
    clouds = pcaug.Clouds(points, "xyzrgbi")
    out = make()(clouds, make_rng()).points
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(out, make()(clouds, make_rng()).points)
    assert torch.equal(points, before)
    assert torch.equal(state, torch.get_rng_state())
    assert len(out.unique(dim=0)) == 6
    if make is not pcaug.PointDropout:
        assert torch.equal(out[..., 3:], points[..., 3:])  # colours are not normals


@pytest.mark.parametrize("make", SMOOTH_TRANSFORMS)
def test_normals_stay_perpendicular_to_the_surface(make, device):
    normals = sample_sphere(8, 40).double()
    tangents = F.normalize(torch.linalg.cross(normals, torch.randn_like(normals)), dim=2)
    xyz = torch.cat([normals, normals + 1e-6 * tangents], 1)
    points = torch.cat([xyz, normals.repeat(1, 2, 1)], 2).to(device)
    out = make()(pcaug.Clouds(points, WITH_NORMALS), make_rng()).points
    moved_tangents = F.normalize(out[:, 40:, :3] - out[:, :40, :3], dim=2)
    assert (moved_tangents * out[:, :40, 3:]).sum(2).abs().max() < 1e-3
    assert (out[..., 3:].norm(dim=2) - 1).abs().max() < 1e-6
    outward = (out[..., :3] - out[..., :3].mean(1, keepdim=True)) * out[..., 3:]
    assert outward.sum(2).median() > 0


def test_sinpoint_follows_its_formula():
    points = 5 + 3 * torch.randn(2, 20, 3)
    rng = make_rng()
    amplitude, frequency = ((2 * torch.rand(2, 1, 3, generator=rng) - 1) * x for x in (0.5, 2.5))
    for cloud, actual, a, w in zip(
        points, pcaug.SinPoint()(points, make_rng()), amplitude, frequency, strict=True
    ):
        mean, deviation = cloud.mean(0), (cloud - cloud.mean(0)).std()
        x = (cloud - mean) / deviation
        torch.testing.assert_close(actual, (x + a * torch.sin(w * x)) * deviation + mean)


def test_normals_can_be_declared():
    points = torch.cat([sample_sphere(), sample_sphere()], 2)
    assert torch.equal(pcaug.RotateUp(normals=False)(points)[..., 3:], points[..., 3:])
    assert pcaug.RotateUp(normals=True)(2 * points)[..., 3:].norm(dim=2).max() < 1.001
    with pytest.raises(ValueError, match="normals need channels 3 to 5"):
        pcaug.RotateUp(normals=True)(sample_sphere())


def test_roles_are_never_guessed_from_values():
    red = torch.cat([sample_sphere(), F.pad(torch.ones(4, 1024, 1), (0, 2))], 2)
    assert torch.equal(pcaug.RotateUp()(pcaug.Clouds(red, "xyzrgb")).points[..., 3:], red[..., 3:])
    xyz = sample_sphere()
    short = torch.cat([xyz, xyz[..., :1], 0.97 * xyz], 2)
    rotated = pcaug.RotateUp()(pcaug.Clouds(short, [*"xyzi", "nx", "ny", "nz"])).points
    torch.testing.assert_close(rotated[..., 4:], rotated[..., :3])
    assert torch.equal(rotated[..., 3], short[..., 3])
    for call in pcaug.RotateUp(), pcaug.PointWOLF(), lambda x: pcaug.corrupt(x, "rotate", 1):
        with pytest.raises(ValueError, match="Name the channels"):
            call(red)
    assert torch.equal(pcaug.Jitter()(red)[..., 3:], red[..., 3:])  # which need not know
    with pytest.raises(ValueError, match="but the points have 6"):
        pcaug.Clouds(red, "xyz")


@pytest.mark.parametrize("name", [*TRANSFORMS, *pcaug.CORRUPTIONS])
def test_per_point_fields_follow_their_points(name):
    ids = torch.arange(200).expand(4, 200)
    points = torch.cat([sample_sphere(4, 200), ids[..., None]], 2)
    clouds = pcaug.Clouds(points, per_cloud={"label": torch.arange(4)}, per_point={"id": ids})
    out = (
        pcaug.corrupt(clouds, name, 3) if isinstance(name, str) else pcaug.Compose([name()])(clouds)
    )
    assert torch.equal(out.per_point["id"], out.points[..., 3].long())
    assert out.per_cloud["label"].tolist() == [0, 1, 2, 3]
    assert not torch.equal(out.points, points)


def test_a_function_that_drops_points_cannot_keep_their_fields():
    clouds = pcaug.Clouds(sample_sphere(), per_point={"part": torch.zeros(4, 1024)})
    with pytest.raises(ValueError, match=r"part must be \[4, 512"):
        pcaug.Compose([pcaug.OrderPreserving(lambda x: x[:, ::2])])(clouds)


def test_transforms_compile_to_one_graph():
    torch.compiler.reset()
    clouds, results = pcaug.Clouds(torch.cat([sample_sphere(4, 20)] * 2, 2), WITH_NORMALS), []
    transform = pcaug.Compose([make() for make in TRANSFORMS])
    for call in transform, torch.compile(transform, backend="eager", fullgraph=True):
        torch.manual_seed(0)
        results.append(call(clouds).points)
    torch.testing.assert_close(*results)


def test_the_conventional_constants():
    corners = torch.tensor([[0.0, 0, 0], [1, 1, 1]]).expand(3000, -1, -1)

    def has_range(values, low, high):
        return [values.min().item(), values.max().item()] == pytest.approx([low, high], abs=0.01)

    out = pcaug.ScaleAndShift()(corners)
    assert has_range(out[:, 0], -0.2, 0.2)
    assert has_range(out[:, 1] - out[:, 0], 2 / 3, 1.5)
    assert has_range(pcaug.Scale()(corners)[:, 1], 0.8, 1.25)
    assert has_range(pcaug.Shift()(corners)[:, 0], -0.1, 0.1)
    rotated = pcaug.RotateUp()(corners)[:, 1]
    assert has_range(rotated[:, 0], -math.sqrt(2), math.sqrt(2))
    assert has_range(rotated[:, 1], 1, 1)
    assert has_range(pcaug.Jitter(sigma=1)(corners) - corners, -0.05, 0.05)
    assert (pcaug.Jitter()(corners) - corners).std() == pytest.approx(0.01, rel=0.05)
    points = sample_sphere(300)
    rates = (pcaug.PointDropout()(points) != points).any(2).float().mean(1)
    assert rates.mean() == pytest.approx(0.875 / 2, abs=0.04)


def test_rotations_are_orthogonal_and_compose_as_z_y_x():
    angles = torch.randn(5, 3)
    matrix = build_rotation_matrix(angles)
    torch.testing.assert_close(matrix @ matrix.mT, torch.eye(3).expand(5, 3, 3))
    x, y, z = (build_rotation_matrix(angles * axis) for axis in torch.eye(3))
    torch.testing.assert_close(matrix, z @ y @ x)


def test_pointwolf_is_not_affine_and_keeps_the_clouds_radius_and_mean():
    points = to_unit_ball(sample_sphere(16, 200))
    out = pcaug.PointWOLF()(points, make_rng())
    far = pcaug.PointWOLF()(500 * points.double() + 70, make_rng())
    torch.testing.assert_close((far.float() - 70) / 500, out)
    torch.testing.assert_close(out.norm(dim=2).amax(1), torch.ones(16))
    affine = F.pad(points, (0, 1), value=1)
    assert (affine @ torch.linalg.lstsq(affine, out).solution - out).abs().mean() > 0.005
    unchanged = pcaug.PointWOLF(degrees=0, scale=1, shift=0)(out)
    torch.testing.assert_close(unchanged, out)


def test_compose_takes_functions_too():
    points = sample_sphere()
    out = pcaug.Compose([pcaug.Scale(2, 2), lambda x: x + 1, nn.Identity()])(points, make_rng())
    torch.testing.assert_close(out, 2 * points + 1)


SIZES = {
    "drop_global": [768, 640, 512, 384, 256],
    "drop_local": [924, 824, 724, 624, 524],
    "add_global": [1034, 1044, 1054, 1064, 1074],
    "add_local": [1124, 1224, 1324, 1424, 1524],
}


@pytest.mark.parametrize("name", pcaug.CORRUPTIONS)
def test_corruptions_have_the_published_sizes_and_scale_with_n(name, device):
    points = torch.cat([to_unit_ball(sample_sphere(3)), sample_sphere(3)], 2).to(device)
    before = points.clone()
    for level, size in enumerate(SIZES.get(name, [1024] * 5), 1):
        clouds = pcaug.Clouds(points, WITH_NORMALS)
        out = pcaug.corrupt(clouds, name, level, make_rng()).points
        assert out.shape == (3, size, 6)
        assert torch.equal(out, pcaug.corrupt(clouds, name, level, make_rng()).points)
        assert abs(pcaug.corrupt(points[:, :256, :3], name, level).shape[1] - size / 4) <= 0.5
        assert name == "jitter" or out[..., :3].norm(dim=2).max() < 1.0001
    assert torch.equal(points, before)


def test_corruptions_follow_their_definitions():
    points = to_unit_ball(sample_sphere(8))
    assert (pcaug.corrupt(points, "jitter", 4) - points).std() == pytest.approx(0.04, rel=0.03)
    rotated = pcaug.corrupt(points, "rotate", 5)
    torch.testing.assert_close(rotated @ rotated.mT, points @ points.mT, atol=1e-5, rtol=0)
    holes = {n: torch.cdist(points, pcaug.corrupt(points, n, 3)).amin(2).amax(1) for n in SIZES}
    assert holes["drop_local"].min() > holes["drop_global"].max()
    assert pcaug.corrupt(points, "add_global", 5)[:, 1024:].norm(dim=2).mean() == pytest.approx(
        0.75, abs=0.03
    )
    assert (
        torch.cdist(pcaug.corrupt(points, "add_local", 5)[:, 1024:], points).amin(2).mean() < 0.13
    )
    with pytest.raises(ValueError, match="level must be"):
        pcaug.corrupt(points, "scale", 6)


class Highest(nn.Module):
    """Votes for class 0 by the sum of squared heights."""

    def forward(self, points):
        assert not self.training
        return F.pad(points[..., 1].square().sum(1, keepdim=True) / 100, (0, 1))


def test_salient_points_are_dropped_first_and_the_classifier_keeps_its_mode():
    points = F.pad(torch.linspace(-1, 1, 21)[None, :, None], (1, 1))
    classifier = Highest()
    with torch.inference_mode():
        remaining = pcaug.drop_salient_points(classifier, points, torch.tensor([0]), 6, step=2)
    assert torch.equal(remaining, points[:, 3:-3])
    assert classifier.training


def test_a_random_deformation_has_the_requested_magnitudes_and_keeps_the_radius():
    points = sample_sphere(2000, 40)
    sheared = pcaug.RandomDeformation(0.02, 0, drop=0)(points)
    matrices = torch.linalg.lstsq(points, sheared).solution
    assert matrices[:, 0, 1].std() == pytest.approx(0.02, rel=0.1)
    moved = pcaug.RandomDeformation(0, 0.01)(points)
    assert (moved == points).all((1, 2)).float().mean() == pytest.approx(0.5, abs=0.05)
    torch.testing.assert_close(moved.norm(dim=2).amax(1), torch.ones(2000))


@pytest.mark.parametrize("name", pcaug.CORRUPTIONS)
def test_corruptions_follow_each_clouds_centre_and_radius(name):
    points = to_unit_ball(sample_sphere(3, 256).double())
    radii = torch.tensor([0.001, 1, 800], dtype=torch.float64)[:, None, None]
    centres = 5 * radii * torch.randn(3, 1, 3)
    corrupted = pcaug.corrupt(centres + radii * points, name, 4, make_rng())
    expected = pcaug.corrupt(points, name, 4, make_rng())
    torch.testing.assert_close((corrupted - centres) / radii, expected, atol=1e-6, rtol=0)


def test_the_neighbour_search_for_added_points_is_linear(monkeypatch):
    pair_counts = []

    def count_pairs(points, k, queries):
        pair_counts.append(points.shape[1] * queries.shape[1])
        return pcaug.knn(points, k, queries)

    monkeypatch.setattr("lightning_pcaug.augment.search.knn", count_pairs)
    for size in 2048, 20480:
        xyz = sample_sphere(1, size)
        out = pcaug.corrupt(pcaug.Clouds(torch.cat([xyz, xyz], 2), "xyzrgb"), "add_local", 5).points
        # Each colour is its source point's position, which must be near the added point.
        assert (out[0, size:, :3] - out[0, size:, 3:]).norm(dim=1).mean() < 0.15
    assert pair_counts[1] == 10 * pair_counts[0]


@pytest.mark.parametrize("transform_class", [pcaug.Jitter, pcaug.SmallRotation])
def test_a_negative_clip_is_rejected(transform_class):
    with pytest.raises(ValueError, match="clip must be at least 0, got -1"):
        transform_class(clip=-1)
