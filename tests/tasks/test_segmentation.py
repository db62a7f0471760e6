"""Part segmentation through the modules, with a user's own network and loader."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lightning_pcaug as pcaug
from tests.modules.helpers import (
    build_small_generator,
)
from tests.parts import build_shapes, build_trainer

MIXERS = {
    "r": pcaug.PointCutMix("random", p=1),
    "k": pcaug.PointCutMix("knn", p=1),
    "s": pcaug.PointCutMix("saliency", p=1),
    "mixup": pcaug.PointMixup(),
    "rsmix": pcaug.RSMix(p=1),
    "sagemix": pcaug.SageMix(),
}
TRANSFORMS = [
    *(pcaug.ScaleAndShift(), pcaug.RotateUp(), pcaug.Jitter(), pcaug.PointWOLF()),
    *(pcaug.PointDropout(), pcaug.RandomDeformation()),
    pcaug.FrozenGenerator(generator=build_small_generator()),
]
PARTS, CATEGORIES = 4, [[0, 1], [2, 3]]
CHANNELS = ["x", "y", "z", *"abcd"]


class PerPoint(nn.Module):
    def __init__(self, channels=3, parts=PARTS):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(channels, 32), nn.ReLU(), nn.Linear(32, parts))

    def forward(self, points):
        return self.layers(points)


class ChannelsFirstSegmenter(nn.Module):
    """Takes [B, C, N] and a one-hot, and returns a tuple with [B, parts, N]."""

    def __init__(self):
        super().__init__()
        self.conv, self.category = nn.Conv1d(3, PARTS, 1), nn.Linear(2, PARTS)

    def forward(self, x, label):
        return self.conv(x) + self.category(label)[..., None], None


def build_batch(count=8, size=30):
    """Return a batch whose clouds have two parts, split at y = 0."""
    points, category = torch.randn(count, size, 3), torch.arange(count) % 2
    return points, category, 2 * category[:, None] + (points[..., 1] > 0)


def build_one_hot_batch():
    """A batch whose further channels are the one-hot of its labels, so both must move alike."""
    points, category, parts = build_batch()
    return torch.cat([points, F.one_hot(parts, PARTS)], 2), category, parts


def build_task():
    return pcaug.Segmentation(category_parts=CATEGORIES)


def to_soft_labels(parts):
    return parts if parts.is_floating_point() else F.one_hot(parts, PARTS).float()


def test_the_metric_equals_a_hand_computed_case():
    truth = torch.tensor([[0, 0, 1, 1], [0, 0, 0, -1], [3, 3, 4, 4], [-1, -1, -1, -1]])
    predicted = torch.tensor([[0, 1, 1, 1], [0, 0, 2, 1], [3, 3, 4, 4], [0, 0, 0, 0]])
    logits = F.one_hot(predicted, 6).float()
    logits[2, 0, 0] = 5  # a part of another category
    metric = pcaug.PartIoU([[0, 1, 2], [3, 4], [5]], 6)
    for rows in slice(1), slice(1, 4):
        metric.update(logits[rows], pcaug.PartLabels(truth[rows], torch.tensor([0, 0, 1, 0])[rows]))
    # An absent part scores 1, unless it is predicted. The last shape has no labels.
    first, second = (1 / 2 + 2 / 3 + 1) / 3, (2 / 3 + 1 + 0) / 3
    actual = metric.compute()
    assert actual["instance_miou"] == pytest.approx((first + second + 1) / 3)
    assert actual["class_miou"] == pytest.approx(((first + second) / 2 + 1) / 2)
    assert actual["unmasked_instance_miou"] == pytest.approx((first + second + 3 / 4) / 3)
    assert actual["point_accuracy"] == pytest.approx(9 / 11)
    assert actual["by_category"][0].tolist() == [2, 1, 0]


def test_the_metric_adds_up_across_processes():
    _points, category, parts = build_batch(7)
    logits = torch.randn(*parts.shape, PARTS)
    whole, one, other = (pcaug.PartIoU(CATEGORIES, PARTS) for _ in range(3))
    for metric, rows in (whole, slice(7)), (one, slice(2)), (other, slice(2, 7)):
        metric.update(logits[rows], pcaug.PartLabels(parts[rows], category[rows]))
    other_states = iter(other.metric_state.values())
    one.dist_sync_fn = lambda own, group: [own, next(other_states)]
    one.distributed_available_fn = lambda: True
    torch.testing.assert_close(one.compute(), whole.compute())


@pytest.mark.parametrize("mixer", [None, *MIXERS])
def test_labels_follow_their_points_through_transforms_and_mixers(mixer):
    module = pcaug.CutMixModule(
        PerPoint(7), transforms=TRANSFORMS, task=build_task(), channels=CHANNELS
    )
    module.mixer = MIXERS.get(mixer)
    points, labels = module.augment(*module.unpack_batch(build_one_hot_batch()))
    torch.testing.assert_close(to_soft_labels(labels.parts), points[..., 3:])
    if mixer:  # the category is mixed with the label's weight
        is_from_second = labels.parts[..., 2:].sum(2).mean(1)
        assert 0 < is_from_second.frac().max() < 1
        torch.testing.assert_close(
            labels.category, torch.stack([1 - is_from_second, is_from_second], 1)
        )
    if mixer in ("mixup", "sagemix"):
        assert labels.parts.frac().any()


@pytest.mark.parametrize("name", pcaug.CORRUPTIONS)
def test_labels_follow_their_points_through_corruptions(name):
    points, category, parts = build_one_hot_batch()
    module = pcaug.ClassificationModule(PerPoint(7), task=build_task(), channels=CHANNELS)
    clouds = pcaug.corrupt(module.clouds(points, pcaug.PartLabels(parts, category)), name, 5)
    actual, size = clouds.per_point["parts"], points.shape[1]
    assert torch.equal(actual[:, :size], clouds.points[:, :size, 3:].argmax(2))
    assert (actual[:, size:] == pcaug.IGNORED).all()
    assert (actual.shape[1] > size) == name.startswith("add")


@pytest.mark.parametrize("mixer", [None, "mixup"])
def test_labels_follow_their_points_through_the_generator_and_replay(mixer):
    inputs = []

    class Recording(pcaug.AdversarialModule):
        def prediction(self, points, labels):
            torch.testing.assert_close(to_soft_labels(labels.parts), points[..., 3:])
            inputs.append(points.detach())
            return super().prediction(points, labels)

    options = {"replay_batches": 1, "replay_share": 0.5, "task": build_task(), "channels": CHANNELS}
    module = Recording(PerPoint(7), build_small_generator(drop=0), MIXERS.get(mixer), **options)
    build_trainer().fit(
        module, DataLoader([build_one_hot_batch() for _ in range(3)], batch_size=None)
    )
    generated, replayed = inputs[2], inputs[3][-1]
    assert (generated == replayed).all((1, 2)).any()


def test_a_generator_that_reorders_points_is_rejected():
    module = pcaug.AdversarialModule(PerPoint(), pcaug.PointDropout(), task=build_task())
    with pytest.raises(ValueError, match="must keep the points in order"):
        build_trainer().fit(module, DataLoader([build_batch()], batch_size=None))
    with pytest.raises(ValueError, match="must keep the points in order"):
        module.generate(build_batch()[0])


def test_mixers_among_the_transforms_blend_the_labels_of_each_point():
    transforms = [pcaug.PointMixup(), pcaug.PointDropout(), pcaug.PointCutMix(p=1)]
    module = pcaug.ClassificationModule(
        PerPoint(7), transforms, task=build_task(), channels=CHANNELS
    )
    points, labels = module.augment(*module.unpack_batch(build_one_hot_batch()))
    torch.testing.assert_close(labels.parts, points[..., 3:])
    assert labels.parts.frac().any()


def test_a_batch_may_be_clouds():
    points, category, parts = build_batch()
    clouds = pcaug.Clouds(points, per_cloud={"category": category}, per_point={"parts": parts})
    module = pcaug.ClassificationModule(PerPoint(), task=build_task())
    actual, expected = (
        build_trainer().test(module, DataLoader([batch], batch_size=None), verbose=False)
        for batch in (clouds, (points, category, parts))
    )
    assert actual == expected


def test_pairing_within_a_category():
    points, groups = torch.randn(9, 20, 3), torch.tensor([5, 0, 5, 7, 0, 5, 5, 0, 2])
    for _ in range(5):
        mixed = pcaug.PointMixup()(points, groups, groups=groups)
        assert torch.equal(groups[mixed.partner], groups)
        assert sorted(mixed.partner.tolist()) == list(range(9))
        assert (mixed.partner == torch.arange(9)).nonzero()[:, 0].tolist() == [3, 8]
        assert (mixed.weight == 0).nonzero()[:, 0].tolist() == [3, 8]
    module = pcaug.CutMixModule(PerPoint(), MIXERS["k"], within_class=True, task=build_task())
    batch = build_batch()
    _, labels = module.augment(*module.unpack_batch(batch))
    torch.testing.assert_close(labels.category, F.one_hot(batch[1]).float())


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_the_loss_excludes_ignored_points(smoothing):
    points, _category, parts = build_batch()
    parts[:, 20:] = 255
    module = pcaug.ClassificationModule(
        PerPoint(), task=pcaug.Segmentation(PARTS, ignore_label=255), label_smoothing=smoothing
    )
    _, labels = module.unpack_batch((points, parts))
    logits = module(points)
    spread = smoothing * PARTS / (PARTS - 1)
    expected = F.cross_entropy(logits[:, :20].mT, parts[:, :20], label_smoothing=spread)
    for target in labels.parts, F.one_hot(labels.parts + 1, PARTS + 1)[..., 1:].float():
        torch.testing.assert_close(module.loss(logits, target), expected)


def test_saliency_comes_from_the_loss_of_each_point():
    points, category, parts = build_batch()
    parts[:, 0] = pcaug.IGNORED
    module = pcaug.CutMixModule(PerPoint(), pcaug.SageMix(), task=build_task())
    scores = module.saliency(points, pcaug.PartLabels(parts, category))
    assert (scores[:, 0] == 0).all()
    assert (scores[:, 1:] > 0).all()


def test_an_own_network_learns_from_an_own_loader():
    points, _, parts = build_batch(64)
    data = DataLoader(TensorDataset(points, parts % 2), 8)
    module = pcaug.CutMixModule(
        PerPoint(parts=2), task=pcaug.Segmentation(2), optimizer=lambda p: torch.optim.Adam(p, 0.05)
    )
    build_trainer(max_epochs=4).fit(module, data)
    (scores,) = build_trainer().test(module, data, verbose=False)
    assert scores["test/instance_miou"] > 0.9
    labels = pcaug.PartLabels(parts % 2, torch.zeros(64, dtype=torch.int64))
    expected = pcaug.PartIoU([[0, 1]], 2)(module(points), labels)["instance_miou"]
    assert scores["test/instance_miou"] == pytest.approx(expected)


def test_a_published_network_is_given_its_one_hot():
    module = pcaug.CutMixModule(
        pcaug.ChannelsFirst(ChannelsFirstSegmenter()), MIXERS["s"], task=build_task(), votes=2
    )
    data = DataLoader([build_batch()], batch_size=None)
    build_trainer().fit(module, data)
    assert 0 < build_trainer().test(module, data, verbose=False)[0]["test/class_miou"] < 1
    assert module(*build_batch()[:2]).shape == (8, 30, PARTS)


def test_a_checkpoint_stores_its_parts(tmp_path):
    data = build_shapes(parts=True)
    network = pcaug.DGCNNSegmenter(data.num_parts, data.num_categories, width=8, embedding=8)
    fit_trainer, module = build_trainer(), pcaug.CutMixModule(network)
    fit_trainer.fit(module, data)
    fit_trainer.save_checkpoint(tmp_path / "a.ckpt")
    loaded = pcaug.ClassificationModule.load_from_checkpoint(tmp_path / "a.ckpt").eval()
    assert loaded.task.part_names[2:5] == ["chair seat", "chair back", "chair legs"]
    points, category, _ = next(iter(data.test_dataloader()))
    assert torch.equal(loaded(points, category), module.eval()(points, category))


@pytest.mark.parametrize(
    ("network", "own_task", "change", "message"),
    [
        (PerPoint(), None, lambda *b: b, "pass task=Segmentation"),
        (PerPoint(), pcaug.Segmentation(), lambda *b: b, "does not say what its parts are"),
        (PerPoint(), build_task(), lambda x, c, p: (x, c), "needs part_labels"),
        (PerPoint(), build_task(), lambda x, c, p: (x, p), "the task has categories"),
        (PerPoint(), build_task(), lambda x, c, p: (x, c, p + 1), "a part label is 4"),
        (PerPoint(), build_task(), lambda x, c, p: (x, c + 1, p), "a category label is 2"),
        (PerPoint(parts=9), build_task(), lambda *b: b, r"must return logits \[8, 30, 4\]"),
    ],
)
def test_an_invalid_batch_or_network_is_an_error(network, own_task, change, message):
    module = pcaug.ClassificationModule(network, task=own_task)
    with pytest.raises(ValueError, match=message):
        build_trainer().fit(module, DataLoader([change(*build_batch())], batch_size=None))
