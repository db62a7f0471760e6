"""The accuracy that training logs."""

import pytest
import torch
from torch.nn import functional as F

import lightning_pcaug as pcaug
from tests.parts import TinyNet, build_loader, build_trainer


class AccuracyRecorder(pcaug.CutMixModule):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.accuracies = []

    def loss(self, logits, target):
        self.accuracies.append((logits.argmax(1) == target.argmax(1)).float().mean())
        return super().loss(logits, target)


@pytest.mark.parametrize("limit", [{}, {"max_steps": 5}, {"limit_train_batches": 5}])
def test_the_epoch_mean_covers_every_step_and_a_mix_counts_as_its_largest_class(limit):
    module = AccuracyRecorder(classifier=TinyNet(4), mixer=pcaug.PointCutMix(p=1))
    fit_trainer = build_trainer(log_every_n_steps=3, **limit)
    fit_trainer.fit(module, build_loader(batches=7))
    accuracies, metrics = torch.stack(module.accuracies), fit_trainer.callback_metrics
    assert len(accuracies.unique()) > 1
    assert metrics["train/accuracy"] == accuracies[-1]
    assert metrics["train_epoch/accuracy"] == pytest.approx(accuracies.mean())


def test_point_accuracy_omits_ignored_points():
    task, parts = pcaug.Segmentation(num_parts=3), torch.tensor([[0, 1, 2, -1]])
    logits = F.one_hot(torch.tensor([[0, 1, 1, 0]]), 3).float()
    soft_labels = F.one_hot(parts + 1)[..., 1:].float()
    for target in parts, soft_labels:
        metrics = task.compute_training_metrics(logits, target)
        assert metrics == {"point_accuracy": pytest.approx(2 / 3)}
