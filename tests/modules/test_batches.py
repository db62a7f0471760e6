"""Loaders that yield `Clouds`, and mixers among the transforms."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lightning_pcaug as pcaug
from tests.modules.helpers import MODULES, build_module, fit_seeded, flatten_weights
from tests.parts import build_loader, build_trainer


def build_clouds_loader(**arguments):
    batches = [
        pcaug.Clouds(points, per_cloud={"label": labels, "name": list("abcdef")}, **arguments)
        for points, labels in build_loader(2)
    ]
    return DataLoader(batches, batch_size=None)


@pytest.mark.parametrize("module_class", MODULES)
def test_clouds_train_and_score_as_tuples_do(module_class):
    results = []
    for data in build_clouds_loader(), build_loader(2):
        module = fit_seeded(lambda: build_module(module_class, transforms=[pcaug.Jitter()]), data)
        scores = build_trainer().test(module, data, verbose=False)
        results.append((flatten_weights(module), scores, build_trainer().predict(module, data)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_the_channels_and_up_axis_of_clouds_reach_the_transforms():
    points = torch.randn(4, 20, 3)
    points = torch.cat([points, F.normalize(points, dim=2)], 2)
    channels = ["x", "y", "z", "nx", "ny", "nz"]
    clouds = pcaug.Clouds(points, channels, {"label": torch.arange(4)}, up_axis="z")
    module = pcaug.ClassificationModule(pcaug.PooledPointwise(6, 4), [pcaug.RotateUp()])
    inputs = []
    module.classifier.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments))
    build_trainer().fit(module, DataLoader([clouds], batch_size=None))
    rotated = inputs[0]
    assert not torch.allclose(rotated[..., 0], points[..., 0])
    torch.testing.assert_close(rotated[..., 2], points[..., 2])
    torch.testing.assert_close(rotated[..., 3:], F.normalize(rotated[..., :3], dim=2))
    assert module.data_channels == channels


def test_prediction_needs_no_labels():
    module, points = build_module(pcaug.ClassificationModule), torch.randn(4, 20, 3)
    (logits,) = build_trainer().predict(module, DataLoader([pcaug.Clouds(points)], batch_size=None))
    assert torch.equal(logits, module.eval()(points))


@pytest.mark.parametrize(
    ("clouds", "message"),
    [
        (next(iter(build_clouds_loader())).to_packed(), r"this batch is packed.*to_dense\(\)"),
        (pcaug.Clouds(torch.randn(4, 20, 3)), r"Clouds.per_cloud\['label'\]"),
    ],
)
def test_packed_or_unlabelled_clouds_are_an_error(clouds, message):
    with pytest.raises(ValueError, match=message):
        build_trainer().fit(build_module(pcaug.CutMixModule), DataLoader([clouds], batch_size=None))


@pytest.mark.parametrize("module_class", MODULES)
def test_the_target_follows_every_mixer(module_class):
    """Each cloud's extra channels are its one-hot label, so their mean is the expected target."""

    class Checking(module_class):
        def prediction(self, points, labels):
            targets.append(self.task.target(labels, torch.zeros(6, 4)))
            torch.testing.assert_close(targets[-1], points[..., 3:].mean(1))
            return super().prediction(points, labels)

    targets, batches = [], []
    for points, labels in build_loader(3):
        one_hot = F.one_hot(labels, 4)[:, None].expand(-1, points.shape[1], -1)
        batches.append((torch.cat([points, one_hot], 2), labels))
    options = {"transforms": [pcaug.PointMixup(), pcaug.PointMixup()], "channels": list("xyzabcd")}
    if module_class is pcaug.AdversarialModule:
        options |= {"generator": pcaug.Jitter(), "replay_batches": 1}
    if module_class is not pcaug.ClassificationModule:
        options |= {"mixer": pcaug.PointMixup(), "within_class": True}
    module = Checking(pcaug.PooledPointwise(7, 4), **options)
    build_trainer().fit(module, DataLoader(batches, batch_size=None))
    assert (targets[0] > 0).sum(1).max() > 2
