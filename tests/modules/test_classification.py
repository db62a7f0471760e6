import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_pcaug as pcaug
from tests.modules.helpers import (
    FirstPoint,
    LearningRateRecorder,
    build_module,
)
from tests.parts import TinyNet, build_loader, build_shapes, build_trainer


def test_overall_and_mean_class_accuracy():
    predicted, labels = torch.tensor([0, 0, 0, 2, 1]), torch.tensor([0, 0, 0, 1, 1])
    data = DataLoader(TensorDataset(torch.eye(3)[predicted][:, None], labels), 2)
    module = pcaug.ClassificationModule(FirstPoint())
    scores = build_trainer().test(module, data, verbose=False)[0]
    loss = math.log(math.e + 2) - 0.8
    assert scores == pytest.approx(
        {"test/loss": loss, "test/accuracy": 0.8, "test/mean_class_accuracy": 0.75}
    )
    assert module.confusion.tolist() == [[3, 0, 0], [0, 1, 1], [0, 0, 0]]


def test_the_loss_weighs_both_labels_by_the_replaced_fraction():
    class Recording(pcaug.PointCutMix):
        def forward(self, *arguments):
            self.out = super().forward(*arguments)
            return self.out

    module = pcaug.CutMixModule(
        FirstPoint(), Recording(p=1), optimizer=partial(torch.optim.SGD, lr=0)
    )
    fit_trainer = build_trainer()
    fit_trainer.fit(module, build_loader(1, classes=3))
    out, labels = module.mixer.out, torch.arange(6) % 3
    cross_entropy = partial(nn.functional.cross_entropy, out.points[:, 0], reduction="none")
    expected = (1 - out.weight) * cross_entropy(labels) + out.weight * cross_entropy(
        labels[out.partner]
    )
    torch.testing.assert_close(fit_trainer.callback_metrics["train/loss"], expected.mean())


def test_a_subclass_can_train_on_dict_batches():
    class Subclass(pcaug.CutMixModule):
        def unpack_batch(self, batch):
            return batch["cloud"], batch["class"]

        def augment(self, points, labels):
            points, labels = super().augment(points, labels)
            return torch.zeros_like(points), labels

        def loss(self, logits, target):
            return logits.sum() + target.sum()

    data = DataLoader([{"cloud": torch.randn(9, 3), "class": k % 3} for k in range(4)], 4)
    fit_trainer = build_trainer()
    fit_trainer.fit(Subclass(FirstPoint()), data)
    assert fit_trainer.callback_metrics["train/loss"] == pytest.approx(4)
    with pytest.raises(ValueError, match="override unpack_batch"):
        build_trainer().fit(pcaug.CutMixModule(FirstPoint()), data)


def test_the_regulariser_is_added_to_the_loss():
    class Regularised(FirstPoint):
        def forward(self, points):
            return pcaug.Prediction(super().forward(points), regulariser=torch.tensor(100.0))

    fit_trainer = build_trainer()
    fit_trainer.fit(pcaug.ClassificationModule(Regularised()), build_loader(classes=3))
    assert 100 < fit_trainer.callback_metrics["train/loss"] < 105


@pytest.mark.parametrize(
    "limit", [{"max_epochs": 2}, {"max_epochs": 5}, {"max_epochs": -1, "max_steps": 6}]
)
@pytest.mark.parametrize("module_class", [pcaug.CutMixModule, pcaug.AdversarialModule])
def test_the_cosine_follows_the_length_of_the_run(module_class, limit):
    rates = LearningRateRecorder()
    fit_trainer = build_trainer(callbacks=[rates], **limit)
    fit_trainer.fit(build_module(module_class), build_loader(2))
    assert rates.history[0][0] == 1e-3
    assert rates.history[len(rates.history) // 2][0] == pytest.approx(0.505e-3)
    assert fit_trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(1e-5)


@pytest.mark.parametrize("module_class", [pcaug.CutMixModule, pcaug.AdversarialModule])
def test_injected_schedulers_step_each_epoch(module_class):
    schedules = torch.optim.lr_scheduler
    for scheduler, expected in (
        (partial(schedules.ExponentialLR, gamma=0.5), [1, 1, 0.5, 0.5, 0.25, 0.25]),
        (
            partial(schedules.ReduceLROnPlateau, factor=0.5, patience=0, threshold=0.9),
            [1, 1, 1, 1, 0.5, 0.5],
        ),
    ):
        rates = LearningRateRecorder()
        module = build_module(
            module_class, optimizer=partial(torch.optim.SGD, lr=0.01), scheduler=scheduler
        )
        build_trainer(callbacks=[rates], max_epochs=3).fit(module, build_loader(2), build_loader(1))
        assert [100 * seen[0] for seen in rates.history] == pytest.approx(expected)


def test_voting_is_seeded_and_changes_the_logits():
    scores = [
        build_trainer().test(
            pcaug.ClassificationModule(FirstPoint(), votes=votes),
            build_loader(classes=3),
            verbose=False,
        )
        for votes in (1, 5, 5)
    ]
    assert scores[0] != scores[1] == scores[2]


def test_too_few_logits_and_a_tuple_are_errors():
    with pytest.raises(ValueError, match="8 classes, but the classifier gives 4"):
        build_trainer().fit(pcaug.CutMixModule(TinyNet(4)), build_shapes())
    with pytest.raises(ValueError, match="must return logits"):
        build_trainer().fit(pcaug.CutMixModule(nn.GRU(3, 4)), build_loader())


@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "16-mixed", "64"])
@pytest.mark.parametrize("module_class", [pcaug.CutMixModule, pcaug.AdversarialModule])
def test_each_precision_trains(module_class, precision, device):
    mixer = (
        pcaug.SageMix()
        if module_class is pcaug.AdversarialModule
        else pcaug.PointCutMix("saliency")
    )
    options = {"mixer": mixer, "transforms": [pcaug.PointWOLF()]}
    if module_class is pcaug.AdversarialModule:
        options["generator"] = pcaug.EdgeConvGenerator(
            4, widths=(8, 8, 16), displacement_widths=(8, 8)
        )
    module = module_class(pcaug.PointNet(8), **options)
    before = module.classifier.head[-1].weight.clone()
    fit_trainer = build_trainer(
        accelerator=device.type, precision=precision, max_epochs=3 if device.type == "cuda" else 1
    )
    fit_trainer.fit(module, build_shapes(num_points=40, train_per_class=3, val_fraction=0.34))
    assert fit_trainer.callback_metrics["val/loss"].isfinite()
    assert not torch.equal(before, module.classifier.head[-1].weight.float())
