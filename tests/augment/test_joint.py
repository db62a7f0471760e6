import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lightning_pcaug as pcaug
from lightning_pcaug import apply_jointly
from tests.augment.helpers import assert_clouds_close, make_packed, make_rng
from tests.augment.test_properties import CLASSES, build_augmentation, is_mixer


class Twist(pcaug.Transform):
    def move(self, xyz, rng):
        centred = xyz - xyz.mean(1, keepdim=True)
        return xyz + torch.rand(len(xyz), 1, 3, generator=rng) * centred.roll(1, 2).sin(), None


GEOMETRIC = [
    pcaug.ScaleAndShift(),
    pcaug.Scale(),
    pcaug.Shift(),
    pcaug.RotateUp(),
    pcaug.SmallRotation(),
    pcaug.RandomRotation(),
    pcaug.RandomFlip(),
    pcaug.RandomAxisRotation(centre="box"),
    pcaug.Centre("mean"),
    pcaug.PointWOLF(),
    pcaug.SinPoint(),
    pcaug.SmoothWarp(),
    pcaug.ElasticDistortion((1.0,), (0.5,), p=1),
    pcaug.RandomDeformation(displacement=0, drop=0),
    pcaug.RandomApply([pcaug.PointWOLF(), pcaug.Centre()], p=0.7),
    pcaug.RandomChoice([pcaug.SinPoint(), pcaug.RandomRotation()]),
    pcaug.Compose([pcaug.RotateUp(), pcaug.Compose([pcaug.PointWOLF()]), Twist()], up_axis="x"),
    pcaug.OrderPreserving(lambda points: points * torch.rand(())),
]


def make_pair(sizes=(40, 40, 40, 40)):
    """Return the half of each cloud with x > 0, and the whole. "row" indexes the whole."""
    complete = make_packed(sizes)
    return pcaug.BoxCrop([0, -9, -9], [9, 9, 9])(complete), complete


@pytest.mark.parametrize("sizes", [(40, 40, 40, 40), (50, 0, 9, 30)], ids=["dense", "packed"])
@pytest.mark.parametrize("transform", GEOMETRIC, ids=lambda step: type(step).__name__)
def test_a_partial_cloud_stays_on_its_target(transform, sizes):
    partial, original = make_pair(sizes)
    is_dense = len(set(sizes)) == 1
    if is_dense:
        original = original.to_dense()
        partial = original.take(original.points[..., 0].topk(12).indices)
    results = apply_jointly(transform, partial, original, rng=make_rng())
    assert [result.is_packed for result in results] == [not is_dense] * 2
    assert [result.up_axis for result in results] == ["z"] * 2
    partial, complete = (result.to_packed() for result in results)
    rows = partial.per_point["row"]
    assert not torch.allclose(complete.points, original.to_packed().points)
    torch.testing.assert_close(partial.points, complete.points[rows])
    torch.testing.assert_close(partial.per_point["normal"], complete.per_point["normal"][rows])


@pytest.mark.parametrize("name", [name for name in CLASSES if not is_mixer(name)])
def test_one_input_gives_the_result_of_a_plain_call(name):
    transform, clouds = build_augmentation(name), make_packed([30, 20])
    with torch.no_grad():
        (actual,) = apply_jointly(transform, clouds, rng=make_rng())
        assert_clouds_close(actual, transform(clouds, make_rng()))


def test_an_affine_map_does_not_depend_on_the_target():
    partial, complete = make_pair()
    assert_clouds_close(
        apply_jointly(pcaug.Centre(), partial, complete)[0], pcaug.Centre()(partial)
    )


@pytest.mark.parametrize(
    "crop", [pcaug.SphereCrop(30), pcaug.BlockCrop(2.0), pcaug.Occlusion()], ids=repr
)
def test_a_crop_keeps_the_same_region(crop):
    original, complete = make_pair()
    partial, complete = apply_jointly(crop, original, complete, rng=make_rng())
    expected = set(original.per_point["row"].tolist()) & set(complete.per_point["row"].tolist())
    assert 0 < len(complete.points) < 160
    # A limit on the count can fall between the two copies of one point in each cloud.
    assert len(expected ^ set(partial.per_point["row"].tolist())) <= 4


def test_noise_is_independent_and_dropout_stays_within_each_input():
    first, second = torch.zeros(4, 50, 3), torch.ones(4, 100, 3)
    steps = [pcaug.PointDropout(), pcaug.RandomDropout(0.5), pcaug.Jitter()]
    first, second = apply_jointly(pcaug.RandomApply(steps, p=1), first, second)
    assert (first.shape, second.shape) == ((4, 25, 3), (4, 50, 3))
    assert 0 < first.abs().max() < 0.06
    assert 0 < (second - 1).abs().max() < 0.06
    assert not torch.allclose(first, second[:, :25] - 1, atol=1e-3)


def test_inputs_keep_their_types_channels_and_fields():
    xyz, normals = torch.randn(40, 3), F.normalize(torch.randn(40, 3))
    channels = ["x", "y", "z", "nx", "ny", "nz"]
    clouds = pcaug.Clouds(torch.cat([xyz, normals], 1)[None], channels, {"label": torch.ones(1)})
    record = {"coord": xyz[:20], "normal": normals[:20], "segment": torch.arange(20)}
    transform = pcaug.Compose([pcaug.RotateUp(), pcaug.PointWOLF()], up_axis="z")
    array, new_record, clouds = apply_jointly(transform, xyz[:9].double().numpy(), record, clouds)
    assert (array.dtype, clouds.channels) == (np.float64, channels)
    assert (list(clouds.per_point), list(clouds.per_cloud)) == ([], ["label"])
    assert torch.equal(new_record["segment"], record["segment"])
    assert np.allclose(array, clouds.points[0, :9, :3], atol=1e-5)
    torch.testing.assert_close(new_record["coord"], clouds.points[0, :20, :3])
    torch.testing.assert_close(new_record["normal"], clouds.points[0, :20, 3:])


def test_colours_change_alike_in_the_inputs_that_have_them():
    xyz, colours = torch.randn(2, 30, 3), 0.3 + 0.4 * torch.rand(2, 30, 3)
    in_channels = pcaug.Clouds(torch.cat([xyz, colours], 2), [*"xyz", "red", "green", "blue"])
    in_field = pcaug.Clouds(xyz, per_point={"color": colours})
    transform = pcaug.ChromaticAutoContrast(p=1)
    plain, first, second = apply_jointly(transform, xyz, in_channels, in_field, rng=make_rng())
    assert torch.equal(plain, xyz)
    assert_clouds_close(first, transform(in_channels, make_rng()))
    torch.testing.assert_close(second.per_point["color"], first.points[..., 3:])


def test_gradients_reach_every_input():
    inputs = [torch.randn(1, n, 3, dtype=torch.float64, requires_grad=True) for n in (2, 4)]
    transform = pcaug.Compose([pcaug.RotateUp(), pcaug.SinPoint()])
    assert torch.autograd.gradcheck(lambda *x: apply_jointly(transform, *x, rng=make_rng()), inputs)


@pytest.mark.parametrize(
    ("transform", "second", "message"),
    [
        (pcaug.Compose([pcaug.PointCutMix()]), None, "PointCutMix mixes different clouds"),
        (pcaug.RandomApply([pcaug.Mix3D()]), None, "Mix3D mixes different clouds"),
        (pcaug.Compose([torch.tanh]), None, "wrap it in OrderPreserving"),
        (nn.Sequential(pcaug.PointDropout()), None, "PointDropout .* inside Sequential"),
        (pcaug.accepts_clouds(lambda x: pcaug.Clouds(x.points)), None, "must keep .* fields"),
        (pcaug.Shift(), torch.zeros(3, 9, 3), r"same number of clouds: \[2, 3\]"),
        (pcaug.RotateUp(), pcaug.Clouds(torch.zeros(2, 9, 3), up_axis="z"), "same up_axis"),
        (pcaug.PointWOLF(), torch.zeros(2, 9, 6), "may include normals"),
    ],
)
def test_what_cannot_be_joint_is_an_error(transform, second, message):
    first = torch.rand(2, 9, 3)
    with pytest.raises(ValueError, match=message):
        apply_jointly(transform, first, first if second is None else second)
