"""What custom transforms and mixers must provide, and how augmentations compose."""

import dataclasses
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lightning_pcaug as pcaug
from tests.augment.helpers import make_rng
from tests.parts import build_trainer


@pytest.fixture
def clouds():
    """Clouds whose part labels are a function of their coordinates."""
    points = torch.randn(4, 50, 3)
    fields = {"label": torch.arange(4), "name": list("abcd")}, {"parts": points.argmax(2)}
    return pcaug.Clouds(points, None, *fields)


class DropoutSubclass(pcaug.PointDropout):
    def forward(self, points, rng=None):
        return super().forward(points, rng)


class DeclaredDropoutSubclass(pcaug.PointDropout):
    @pcaug.accepts_clouds
    def forward(self, points, rng=None):
        return super().forward(points, rng)


class Double(nn.Module):
    preserves_point_order = True

    def forward(self, points):
        return points.mul_(2)


@pytest.mark.parametrize(
    "step", [DropoutSubclass(), nn.Sequential(pcaug.PointDropout()), lambda x: x.flip(1)]
)
def test_an_undeclared_callable_is_rejected_only_with_per_point_fields(step, clouds):
    with pytest.raises(ValueError, match=r"\['parts'\] cannot follow.*OrderPreserving"):
        pcaug.Compose([step])(clouds)
    assert not torch.equal(pcaug.Compose([step])(clouds.points, make_rng()), clouds.points)


@pytest.mark.parametrize(
    "step",
    [
        DeclaredDropoutSubclass(),
        Double(),
        pcaug.OrderPreserving(torch.tanh),
        pcaug.accepts_clouds(lambda clouds, rng=None: clouds.take(torch.arange(9).expand(4, 9))),
    ],
)
def test_part_labels_follow_a_declared_callable(step, clouds):
    original = clouds.points.clone()
    result = pcaug.Compose([step])(clouds, make_rng())
    assert torch.equal(result.per_point["parts"], result.points.argmax(2))
    assert not torch.equal(result.points, original)
    assert torch.equal(clouds.points, original)


def test_a_mixer_in_compose_mixes_labels_and_keeps_names(clouds):
    mixer = pcaug.PointCutMix(p=1)
    result = pcaug.Compose([mixer, pcaug.Scale(2, 2)])(clouds, make_rng())
    expected = mixer(clouds, rng=make_rng())
    assert torch.equal(result.points, 2 * expected.points)
    assert torch.equal(result.per_cloud["label"].soft(4), expected.soft_labels(4))
    assert torch.equal(result.per_point["parts"], result.points.argmax(2))
    assert result.per_cloud["name"] == list("abcd")


def test_two_mixers_in_a_row_mix_the_soft_labels(clouds):
    first = pcaug.PointCutMix(p=1)(clouds.points, clouds.per_cloud["label"])
    soft = first.soft_labels(4)
    for arguments in (first.clouds,), (first.points, first.labels):
        second = pcaug.PointMixup()(*arguments)
        expected = soft.lerp(soft[second.partner], second.weight[:, None])
        torch.testing.assert_close(second.soft_labels(4), expected)
        assert second.labels.primary.tolist() == [0, 1, 2, 3]
        logits = torch.randn(4, 4)
        loss = F.cross_entropy(logits, second.labels)
        torch.testing.assert_close(loss, F.cross_entropy(logits, expected))


def test_a_list_of_class_indices_is_mixed(clouds):
    mixed = pcaug.PointCutMix(p=1)(clouds.replace(per_cloud={"label": [0, 1, 2, 3]}))
    assert torch.equal(mixed.labels.partner, mixed.partner)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("labels", "options"),
    [
        ([0, 1, 2, 2], {"weight": torch.tensor([1.0, 5, 20])}),
        ([0, 1, 2, 2], {"weight": torch.tensor([1.0, 5, 20]), "label_smoothing": 0.2}),
        ([0, -100, 2, 1], {}),
        ([0, 255, 2, 1], {"ignore_index": 255, "weight": torch.tensor([1.0, 5, 20])}),
        ([0, 1, 2, 1], {"ignore_index": 1, "label_smoothing": 0.1}),
    ],
)
def test_unmixed_labels_give_the_cross_entropy_of_class_indices(labels, options, reduction, clouds):
    labels, logits = torch.tensor(labels), torch.randn(4, 3)
    mixed = pcaug.PointCutMix(p=0)(clouds.points, labels)
    compute_loss = nn.CrossEntropyLoss(reduction=reduction, **options)
    torch.testing.assert_close(compute_loss(logits, mixed.labels), compute_loss(logits, labels))


def test_the_ignored_fraction_of_a_mix_does_not_count():
    labels = pcaug.MixedLabels(torch.tensor([0]), torch.tensor([-100]), torch.tensor([0.25]))
    logits = torch.randn(1, 3)
    torch.testing.assert_close(F.cross_entropy(logits, labels), -logits.log_softmax(1)[0, 0])


def test_comparing_predictions_with_mixed_labels_is_an_error(clouds):
    labels, predictions = pcaug.PointCutMix()(clouds).labels, torch.arange(4)
    for compare in lambda: predictions == labels, lambda: labels != predictions:
        with pytest.raises(TypeError, match=r"labels\.primary"):
            compare()


@pytest.mark.parametrize(
    "names", ["normal_x normal_y normal_z", "NX NY NZ", "normalX normalY normalZ"]
)
def test_other_spellings_of_normal_channels_are_rotated(names):
    xyz = F.normalize(torch.randn(2, 20, 3), dim=2)
    result = pcaug.RotateUp()(pcaug.Clouds(torch.cat([xyz, xyz], 2), [*"xyz", *names.split()]))
    torch.testing.assert_close(result.points[..., 3:], result.points[..., :3])


def test_normal_channels_out_of_order_are_an_error():
    with pytest.raises(ValueError, match="must be consecutive"):
        pcaug.RotateUp()(pcaug.Clouds(torch.rand(2, 20, 6), [*"xyz", "nz", "ny", "nx"]))


def test_few_points_with_many_declared_channels_are_accepted():
    points, channels = torch.rand(4, 10, 12), list("xyzabcdefghi")
    steps = [pcaug.PointWOLF(), pcaug.PointCutMix(p=1), pcaug.PointMixup(), pcaug.RSMix(p=1)]
    augment = pcaug.Compose(steps)
    clouds = augment(pcaug.Clouds(points, channels))
    assert pcaug.corrupt(clouds, "add_local", 1).points.shape == (4, 11, 12)
    with pytest.raises(ValueError, match="transpose"):
        augment(points)
    transform, *mixers = steps
    for step in steps:
        step.channels = channels
    assert transform(points).shape == (4, 10, 12)
    assert all(mixer(points).points.shape == (4, 10, 12) for mixer in mixers)


def test_repr_shows_the_settings():
    assert repr(pcaug.Jitter(0.3)) == "Jitter(sigma=0.3, clip=0.05)"
    text = repr(pcaug.Compose([pcaug.PointCutMix("random"), torch.tanh], up_axis="z"))
    assert all(setting in text for setting in ("mode='random'", "tanh", "up_axis='z'"))


def make_mixer(mix):
    return type("Custom", (pcaug.Mixer,), {"mix": lambda self, pairs: mix(pairs)})(p=1)


@pytest.mark.parametrize(
    ("mix", "message"),
    [
        (lambda x: (x.a[..., 0] > 0, dataclasses.replace(x, a=x.a + 1)), r"changed pairs\.a"),
        (lambda x: x.a.add_(1)[..., 0] > 0, r"changed pairs\.a"),
        (lambda x: x.b.add_(1)[..., 0] > 0, r"must return \(weights, pairs\)"),
        (lambda x: x.a[..., 0], "weights from 0 to 1, got values from -"),
        (lambda x: x.index, "weights from 0 to 1"),
        (lambda x: x.a[..., 0] * torch.nan, "weights from 0 to 1"),
        (lambda x: x.share, r"must return \[4, 50\] weights"),
        (lambda x: 0.5, "must return a tensor"),
    ],
)
def test_an_invalid_mix_is_an_error(mix, message, clouds):
    with pytest.raises((TypeError, ValueError), match=message):
        make_mixer(mix)(clouds)


def test_a_moved_partner_is_applied(clouds):
    mixer = make_mixer(lambda x: (x.index >= 0, dataclasses.replace(x, b=x.b + 10)))
    mixed = mixer(clouds)
    torch.testing.assert_close(mixed.points, mixed.carry(clouds.points) + 10)


def test_overriding_saliency_supplies_it_to_mix(clouds):
    class Highest(pcaug.Mixer):
        def saliency(self, points, gradient):
            return points[..., 1]

        def mix(self, pairs):
            assert torch.equal(pairs.saliency[1], pairs.b[..., 1])
            return pairs.saliency[0] > 0

    module = pcaug.CutMixModule(nn.Sequential(nn.Flatten(), nn.Linear(150, 4)), Highest(p=1))
    _, labels = module.augment(clouds.points, clouds.per_cloud["label"])
    assert torch.equal(labels.weight, (clouds.points[..., 1] > 0).float().mean(1))
    with pytest.raises(ValueError, match="needs saliency"):
        Highest()(clouds)


@pytest.mark.parametrize(
    ("hook", "result", "message"),
    [
        ("move", lambda xyz: xyz, r"must return \(xyz, matrix\)"),
        ("move", lambda xyz: (xyz[:, :5], None), "override transform"),
        ("move", lambda xyz: (xyz, torch.eye(3)), r"\[B, 3, 3\] or"),
        ("transform", lambda clouds: clouds.points, "must return Clouds"),
        ("forward", lambda points: (points, 0.0), "must return one"),
    ],
)
def test_an_invalid_transform_is_an_error(hook, result, message):
    cls = type("Custom", (pcaug.Transform,), {hook: lambda self, x, rng=None: result(x)})
    with pytest.raises((TypeError, ValueError), match=message):
        pcaug.Compose([cls()])(torch.rand(2, 50, 3))


@pytest.mark.parametrize(
    ("base", "hook", "result", "message"),
    [
        (pcaug.AffineTransform, "sample_affine", torch.eye(3), "must return AffineMap"),
        (pcaug.AffineTransform, "sample_affine", pcaug.AffineMap(torch.eye(3)), r"\[4, 3, 3\]"),
        (pcaug.SelectionTransform, "select", torch.arange(4), "must return Selection"),
        (pcaug.SelectionTransform, "select", pcaug.Selection(*[torch.arange(5)] * 2), "from 0 to"),
    ],
)
def test_an_invalid_map_or_selection_is_an_error(base, hook, result, message, clouds):
    step = type("Custom", (base,), {hook: lambda *_: result})()
    for batch in clouds, clouds.to_packed():
        with pytest.raises((TypeError, ValueError), match=message):
            pcaug.Compose([step])(batch)


def test_a_transform_that_constructs_clouds_keeps_the_up_axis(clouds):
    class Rebuild(pcaug.Transform):
        def transform(self, clouds, rng):
            return pcaug.Clouds(clouds.points)

    result = pcaug.Compose([Rebuild(), pcaug.RotateUp()], up_axis="z")(clouds)
    assert torch.equal(result.points[..., 2], clouds.points[..., 2])
    assert result.up_axis == "y"


def test_a_module_trains_with_mixers_in_compose_and_reloads_it(clouds, tmp_path):
    steps = [pcaug.PointCutMix(p=1), pcaug.OrderPreserving(nn.Linear(3, 3)), pcaug.RotateUp()]
    network = pcaug.DGCNN(4, k=2, widths=[4], embedding=4, head_widths=[4])
    module = pcaug.CutMixModule(network, transforms=pcaug.Compose(steps, up_axis="z"))
    fitter = build_trainer()
    fitter.fit(module, DataLoader(clouds.replace(per_point={}).unbind(), batch_size=4))
    assert fitter.callback_metrics["train/loss"].isfinite()
    fitter.save_checkpoint(tmp_path / "model.ckpt")
    loaded = pcaug.CutMixModule.load_from_checkpoint(tmp_path / "model.ckpt")
    expected, actual = (x.transforms(clouds, make_rng()).points for x in (module, loaded))
    assert torch.equal(actual, expected)


def test_compose_rejects_a_class_and_an_unknown_axis():
    with pytest.raises(TypeError, match="instances or functions"):
        pcaug.Compose([pcaug.Jitter])
    with pytest.raises(ValueError, match="up_axis must be"):
        pcaug.Compose([], up_axis="up")


def test_a_constructor_refuses_point_clouds(clouds):
    exports = [getattr(pcaug, name) for name in pcaug.__all__]
    bases = pcaug.Transform, pcaug.Mixer, pcaug.Generator
    classes = [value for value in exports if isinstance(value, type) and issubclass(value, bases)]
    classes.append(type("Subclass", (pcaug.Transform,), {}))
    assert pcaug.RotateUp in classes
    for cls in classes:
        for data in clouds, clouds.points, clouds.points[0].numpy(), {"coord": clouds.points[0]}:
            with pytest.raises(TypeError, match=rf"augment = {cls.__name__}\(...\); augment\("):
                cls(data)


def test_a_users_constructor_may_take_a_matrix(clouds):
    class Linear(pcaug.Transform):
        def __init__(self, matrix):
            super().__init__()
            self.matrix = matrix

        def move(self, xyz, rng):
            return xyz @ self.matrix, None

    assert torch.equal(Linear(-torch.eye(3))(clouds.points), -clouds.points)


def test_a_pyg_transform_is_refused_with_the_remedy(monkeypatch):
    base = type("BaseTransform", (), {"__call__": lambda _, data: data.pos})
    module = SimpleNamespace(BaseTransform=base)
    monkeypatch.setitem(sys.modules, "torch_geometric.transforms", module)
    step = type("Center", (base,), {})()
    for cls in pcaug.Compose, pcaug.RandomApply, pcaug.RandomChoice, pcaug.OrderPreserving:
        with pytest.raises(TypeError, match=r"Center .*torch_geometric\.transforms\.Compose"):
            cls(step if cls is pcaug.OrderPreserving else [step])
