"""Mixing, matching and fusion on clouds of unequal sizes."""

import pytest
import torch

import lightning_pcaug as pcaug
from lightning_pcaug.augment import search
from tests.augment.helpers import assert_clouds_close, get_cloud_index, make_packed, make_rng


@pytest.mark.parametrize("make", [pcaug.PointCutMix, pcaug.RSMix])
def test_a_mix_keeps_its_size_and_its_weight_is_the_fraction_replaced(make):
    clouds = make_packed([40, 0, 7, 100, 0, 1])
    mixed = make(p=1)(clouds, torch.arange(6), rng=make_rng())
    assert torch.equal(mixed.clouds.offsets, clouds.offsets)
    own = get_cloud_index(clouds)
    origin = own[mixed.clouds.per_point["row"]]
    assert ((origin == own) | (origin == mixed.partner[own])).all()
    for cloud in 0, 2, 3, 5:
        assert mixed.weight[cloud] == pytest.approx((origin != own)[own == cloud].float().mean())
    assert mixed.weight[[1, 4]].tolist() == [0, 0]
    assert mixed.weight[[0, 3]].min() > 0


@pytest.mark.parametrize("chunk_size", [16, 2048])
@pytest.mark.parametrize("tolerance", [0.1, 1000])
def test_a_full_mix_covers_the_partner_evenly(chunk_size, tolerance, monkeypatch):
    monkeypatch.setattr(search, "CHUNK_SIZE", chunk_size)
    clouds = make_packed([25, 100])
    mixed = pcaug.PointCutMix(p=1, tolerance=tolerance)(clouds, weight=1.0).clouds
    small, large = (cloud.per_point["row"] for cloud in mixed.unbind())
    assert len(small.unique()) == 25
    assert small.min() >= 25
    assert large.bincount().tolist() == [4] * 25


def test_a_padded_matching_is_nearly_optimal():
    clouds = make_packed([60, 60, 200, 200])
    groups = torch.tensor([0, 0, 1, 1])
    mixed = pcaug.PointCutMix(p=1)(clouds, weight=1.0, groups=groups)
    a, b = clouds.points[:120].view(2, 1, 60, 3)
    cost = (mixed.points[:60] - a[0]).norm(dim=1).mean()
    assert cost <= 1.1 * pcaug.match(a, b, 1e-4).distance.mean()


def test_a_chunked_matching_is_nearly_optimal_if_beams_alternate(monkeypatch):
    monkeypatch.setattr(search, "CHUNK_SIZE", 256)
    a, b = points = torch.rand(2, 512, 3, generator=make_rng())
    a[0::2, 2] += 10
    b[1::2, 2] += 10
    mixed = pcaug.PointCutMix(p=1)(pcaug.Clouds(points).to_packed(), weight=1.0)
    # If each chunk held one beam, every point would move by about 10.
    assert (mixed.points[:512] - a).norm(dim=1).mean() < 2


def test_a_generator_needs_evaluation_mode_for_unequal_clouds():
    generator = pcaug.PointAugmentGenerator(widths=(4, 4, 8), displacement_widths=(4, 4), drop=1)
    clouds = make_packed([30, 0, 50])
    with pytest.raises(ValueError, match=r"clouds of equal size.*eval\(\)"):
        generator(clouds)
    generator.drop = 0
    assert generator.eval()(clouds).num_points_per_cloud.tolist() == [30, 0, 50]


def test_added_points_take_the_fields_of_their_nearest_point():
    clouds = make_packed([200, 0, 90])
    result = pcaug.corrupt(clouds.with_fields(parts=torch.ones(290).long()), "add_local", 5)
    assert result.num_points_per_cloud.tolist() == [298, 0, 134]
    for before, after in zip(clouds.unbind()[::2], result.unbind()[::2], strict=True):
        nearest = torch.cdist(after.points, before.points).argmin(1)
        assert torch.equal(after.per_point["row"], before.per_point["row"][nearest])
        assert after.per_point["parts"][len(before.points) :].unique().tolist() == [pcaug.IGNORED]


class Centre(pcaug.AffineTransform):
    def sample_affine(self, clouds, rng):
        return pcaug.AffineMap(translation=-clouds.layout.mean(clouds.xyz))


class KeepPositiveX(pcaug.SelectionTransform):
    reads_fields = False

    def select(self, clouds, rng):
        index = (clouds.points[:, 0] > 0).nonzero()[:, 0]
        offsets = torch.searchsorted(index, clouds.offsets)
        return pcaug.Selection(index, offsets, {"kept_x": clouds.points[index, 0]})


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("has_channels", [False, True])
def test_fused_steps_equal_separate_ones(seed, has_channels):
    steps = [pcaug.Scale(), pcaug.Shift(), pcaug.ScaleAndShift(), pcaug.RotateUp(), Centre()]
    steps = [*steps, *steps, pcaug.SmallRotation(), KeepPositiveX(), KeepPositiveX()]
    steps = [steps[index] for index in torch.randperm(len(steps), generator=make_rng(seed))]
    clouds = make_packed([50, 0, 80], dtype=torch.float64)
    if has_channels:
        points = torch.cat([clouds.points, clouds.per_point["normal"]], 1)
        clouds = clouds.replace(points=points, channels=["x", "y", "z", "nx", "ny", "nz"])
    expected, rng = clouds, make_rng()
    for step in steps:
        expected = step(expected, rng)
    assert_clouds_close(pcaug.Compose(steps)(clouds, make_rng()), expected)


def test_consecutive_affine_maps_are_one_pass(monkeypatch):
    calls, apply = [], pcaug.AffineMap.apply
    monkeypatch.setattr(pcaug.AffineMap, "apply", lambda *args: calls.append(1) or apply(*args))
    pcaug.Compose([pcaug.Scale(), pcaug.RotateUp(), pcaug.Shift()])(make_packed([5, 6]))
    assert len(calls) == 1


@pytest.mark.parametrize("base", [pcaug.AffineTransform, pcaug.Shift, pcaug.RandomAxisRotation])
def test_a_custom_affine_map_reads_current_coordinates(base):
    class SubtractMean(base):
        def sample_affine(self, clouds, rng):
            return pcaug.AffineMap(translation=-clouds.layout.mean(clouds.xyz))

    result = pcaug.Compose([pcaug.Shift(5), SubtractMean()])(torch.randn(100, 3))
    torch.testing.assert_close(result.mean(0), torch.zeros(3))


@pytest.mark.parametrize("base", [pcaug.SelectionTransform, pcaug.ShufflePoints])
def test_a_custom_selection_reads_every_channel(base):
    class KeepPositiveLastChannel(base):
        def select(self, clouds, rng):
            index = (clouds.points[:, -1] > 0).nonzero()[:, 0]
            return pcaug.Selection(index, torch.searchsorted(index, clouds.offsets))

    points = torch.randn(100, 4)
    result = pcaug.Compose([KeepPositiveLastChannel()])(points)
    assert torch.equal(result, points[points[:, 3] > 0])


def test_fusion_does_not_skip_an_override_or_a_hook():
    class DoubleThenShift(pcaug.Shift):
        def move(self, xyz, rng):
            return super().move(2 * xyz, rng)

    clouds, hooked, calls = make_packed([5, 6]), pcaug.Shift(0), []
    hooked.register_forward_hook(lambda *_: calls.append(1))
    result = pcaug.Compose([pcaug.Shift(0), DoubleThenShift(0), hooked])(clouds)
    assert torch.equal(result.points, 2 * clouds.points)
    assert calls == [1]


def test_a_dense_move_sees_each_cloud_without_padding():
    class SubtractMean(pcaug.Transform):
        def move(self, xyz, rng):
            return xyz - xyz.mean(1, keepdim=True), None

    clouds = make_packed([5, 0, 60])
    results = SubtractMean()(clouds).unbind()
    for cloud, result in zip(clouds.unbind(), results, strict=True):
        torch.testing.assert_close(result.points, cloud.points - cloud.points.mean(0))


def test_a_dense_mix_works_on_unequal_clouds():
    class LowerHalf(pcaug.Mixer):
        def mix(self, pairs):
            rank = pairs.a[..., 1].argsort(1).argsort(1)
            return rank < pairs.share[:, None] * rank.shape[1]

    mixed = LowerHalf(p=1)(make_packed([10, 0, 60]), weight=0.5)
    assert mixed.weight.tolist() == [0.5, 0, 0.5]


def test_a_subclass_of_rsmix_gets_the_result_of_its_parent():
    class Subclass(pcaug.RSMix):
        def mix(self, pairs):
            assert pairs.a.ndim == 3
            return super().mix(pairs)

    clouds = make_packed([10, 0, 60])
    mixed = Subclass(p=1)(clouds, weight=0.5)
    assert mixed.weight.tolist() == [0.5, 0, 0.5]
    translation = (mixed.points - clouds.points[mixed.clouds.per_point["row"]])[mixed.source == 1]
    torch.testing.assert_close(translation[5:], translation[5].expand(30, 3))
    assert translation[5].norm() > 0


@pytest.mark.parametrize("axis", "xyz")
def test_rotation_keeps_the_up_axis(axis):
    points, index = torch.randn(2, 10, 3), "xyz".index(axis)
    for result in (
        pcaug.Compose([pcaug.Compose([pcaug.RotateUp()])], up_axis=axis)(points),
        pcaug.RotateUp()(pcaug.Clouds(points, up_axis=axis)).points,
    ):
        assert (result == points).flatten(0, 1).all(0).tolist() == [i == index for i in range(3)]


@pytest.mark.parametrize(
    "make", [pcaug.ScaleAndShift, pcaug.PointWOLF, pcaug.SinPoint, pcaug.SmoothWarp]
)
def test_a_normal_field_is_updated_as_normal_channels_are(make):
    clouds = make_packed([20, 30])
    points = torch.cat([clouds.points, clouds.per_point["normal"]], 1)
    result = make()(clouds.replace(points=points, channels=[*"xyz", "nx", "ny", "nz"]), make_rng())
    torch.testing.assert_close(make()(clouds, make_rng()).per_point["normal"], result.points[:, 3:])
    assert not torch.allclose(result.points[:, 3:], points[:, 3:])


def test_gradients_reach_packed_points():
    clouds = make_packed([20, 0, 30])
    points = clouds.points.requires_grad_()
    steps = [pcaug.RotateUp(), pcaug.PointWOLF(), pcaug.PointMixup(), pcaug.Jitter()]
    pcaug.Compose(steps)(clouds).points.square().sum().backward()
    assert points.grad.isfinite().all()
    assert (points.grad != 0).any(1).all()


def test_a_packed_mix_is_plotted(tmp_path):
    clouds = make_packed([20, 30])
    views = pcaug.PointCutMix(p=1)(clouds, torch.arange(2), weight=0.5).views(clouds)
    assert views["mix"].points.shape == (2, 30, 3)
    assert torch.equal(views["original"].points[1, :, 1], clouds.points[20:, 2])
    assert views["mix"].format_caption(1, ["a", "b"]) == "50% b + 50% a"


@pytest.mark.parametrize("p", [0, 1e-9])
def test_an_unmixed_cloud_may_be_larger_than_its_partner(p):
    clouds = make_packed([30, 5])
    assert_clouds_close(pcaug.PointCutMix(p=p)(clouds).clouds, clouds)
