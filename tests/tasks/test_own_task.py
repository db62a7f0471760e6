"""A task of the user's own needs no change to any module."""

from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanAbsoluteError

import lightning_pcaug as pcaug
from tests.modules.helpers import MODULES, build_module
from tests.parts import build_trainer


class Centroid(pcaug.Task):
    fields = (pcaug.Field("centroid", torch.float32),)
    primary_metric = pcaug.PrimaryMetric("error", "min")

    def losses(self, logits, target, smoothing=0.0):
        return F.mse_loss(logits, target, reduction="none").mean(1)

    def metrics(self, num_classes):
        return {"error": MeanAbsoluteError()}

    def postprocess_logits(self, logits):
        return logits


class MeanLinear(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)

    def forward(self, points):
        return super().forward(points.mean(1))


def build_loader():
    points = torch.randn(16, 12, 3) + torch.randn(16, 1, 3)
    return DataLoader(TensorDataset(points, points.mean(1).double()), 8)


@pytest.mark.parametrize("module_class", MODULES)
def test_a_regression_task_trains_and_is_scored_by_its_error(module_class):
    options = {"optimizer": partial(torch.optim.SGD, lr=0.2), "task": Centroid()}
    if module_class is not pcaug.ClassificationModule:
        options["mixer"] = pcaug.SageMix()
    module, data = build_module(module_class, MeanLinear(), **options), build_loader()
    (before,) = build_trainer().test(module, data, verbose=False)
    build_trainer(max_epochs=6).fit(module, data)
    (after,) = build_trainer().test(module, data, verbose=False)
    expected = F.l1_loss(torch.cat(build_trainer().predict(module, data)), data.dataset.tensors[1])
    assert after["test/error"] == pytest.approx(expected.item())
    assert after["test/error"] < before["test/error"] / 2
    assert module.confusion is None


def test_a_mixer_blends_floating_point_labels():
    module = pcaug.CutMixModule(MeanLinear(), pcaug.PointMixup(), task=Centroid())
    batch = next(iter(build_loader()))
    points, labels = module.augment(*module.unpack_batch(batch))
    assert not torch.allclose(points, batch[0])
    torch.testing.assert_close(labels, points.mean(1))


def test_votes_average_the_outputs_without_a_softmax():
    network = MeanLinear()
    nn.init.zeros_(network.weight)
    module = pcaug.ClassificationModule(network, task=Centroid(), votes=3)
    data = build_loader()
    expected = (network.bias - data.dataset.tensors[1]).abs().mean().item()
    assert build_trainer().test(module, data, verbose=False)[0]["test/error"] == pytest.approx(
        expected
    )


class GroupedLabels(NamedTuple):
    group: torch.Tensor
    centroid: torch.Tensor


class GroupedCentroid(Centroid):
    fields = (pcaug.Field("group"), *Centroid.fields)
    labels_type = GroupedLabels


def test_several_fields_reach_the_hooks_as_a_named_tuple():
    module = pcaug.CutMixModule(MeanLinear(), pcaug.PointMixup(), True, task=GroupedCentroid())
    points, centroids = next(iter(build_loader()))
    points, labels = module.augment(*module.unpack_batch((points, torch.arange(8) % 2, centroids)))
    assert torch.equal(labels.group.own, labels.group.partner)
    torch.testing.assert_close(module.task.target(labels, module(points)), points.mean(1))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"primary_metric": "error"}, "must set primary_metric"),
        ({"fields": ("label",)}, "sequence of Field"),
        ({"fields": GroupedCentroid.fields}, "labels_type must be a named tuple"),
        ({"headline": "error"}, "defines headline, which has been removed: set primary_metric"),
        ({"read_labels": lambda *_: None}, "defines read_labels, .* validate_labels"),
        ({"meet_data": lambda *_: None}, r"defines meet_data, .* bind\(metadata\)"),
    ],
)
def test_an_invalid_task_is_an_error(attributes, message):
    with pytest.raises(TypeError, match=message):
        pcaug.ClassificationModule(MeanLinear(), task=type("Invalid", (Centroid,), attributes)())


def test_a_primary_metric_needs_a_valid_direction():
    with pytest.raises(ValueError, match="'min' or 'max'"):
        pcaug.PrimaryMetric("error", "lower")


@pytest.mark.parametrize(
    ("options", "labels", "message"),
    [
        ({}, [torch.zeros(3, 3)], r"'centroid' must be .* starts with \[8\], got .* \[3, 3\]"),
        ({}, [torch.zeros(8, 3)] * 2, r"must be \(points, centroid\), got 3 items"),
        ({"within_class": True}, [torch.zeros(8, 3)], "within_class needs a class"),
        ({"scheduler": partial(ReduceLROnPlateau, mode="max")}, [], "pass mode='min'"),
    ],
)
def test_labels_or_settings_that_contradict_the_task_are_an_error(options, labels, message):
    module = pcaug.CutMixModule(MeanLinear(), task=Centroid(), **options)
    with pytest.raises(ValueError, match=message):
        build_trainer().fit(module, DataLoader([(torch.randn(8, 12, 3), *labels)], batch_size=None))
