"""Training uses the features and regulariser that belong to the logits."""

import pytest
import torch
from torch import Tensor, nn

import lightning_pcaug as pcaug
from tests.modules.helpers import (
    MODULES,
    FirstPoint,
    RegularisedNet,
    build_module,
    fit_seeded,
    flatten_weights,
    get_training_loss,
)
from tests.parts import TinyNet, build_loader, build_trainer


class ReturnsPrediction(FirstPoint):
    def forward(self, points):
        return pcaug.Prediction(super().forward(points), points[:, 1], 100 * self.scale)


class ReturnsItsLogits(ReturnsPrediction):
    def forward(self, points):
        return super().forward(points).logits


class CallsPredict(FirstPoint):
    def forward(self, points):
        return self.predict(points).logits

    def predict(self, points):
        return pcaug.Prediction(super().forward(points), points[:, 1], 100 * self.scale)


class ExtendsPredict(CallsPredict):
    def predict(self, points):
        logits, features, regulariser = super().predict(points)
        pcaug.Prediction(logits, features, 0 * regulariser)
        return pcaug.Prediction(1 * logits, features, regulariser)


@pytest.mark.parametrize("temperature", [None, 2])
@pytest.mark.parametrize(
    "network_class", [ReturnsPrediction, ReturnsItsLogits, CallsPredict, ExtendsPredict]
)
@pytest.mark.parametrize("base", MODULES)
def test_each_form_keeps_its_features_and_regulariser(base, network_class, temperature):
    class Subclass(base):
        def forward(self, points):
            logits = super().forward(points.flip(2))
            return logits / temperature if temperature else logits

    module, points = build_module(Subclass, network_class()), torch.randn(5, 9, 3)
    for has_gradients in True, False:
        with torch.set_grad_enabled(has_gradients):
            logits, features, regulariser = module.prediction(points)
        assert torch.equal(logits, points[:, 0].flip(1) / (temperature or 1))
        assert torch.equal(features, points[:, 1].flip(1))
        assert (regulariser, regulariser.requires_grad) == (100, has_gradients)
    build_trainer().fit(module, build_loader(1, classes=3))
    assert get_training_loss(module) > 100


def test_a_returned_prediction_works_in_saliency_voting_and_prediction():
    data = build_loader(1, classes=3)
    module = pcaug.CutMixModule(ReturnsPrediction(), pcaug.SageMix(), votes=2)
    build_trainer().fit(module, data)
    assert build_trainer().test(module, data, verbose=False)[0]["test/loss"] < 10
    (logits,) = build_trainer().predict(module, data)
    assert torch.equal(logits, module.classifier(data.dataset.tensors[0]).logits)


class Distilled(nn.Module):
    """Calls its teacher after creating its own `Prediction`."""

    def __init__(self, temperature):
        super().__init__()
        self.student, self.temperature = RegularisedNet(), temperature
        self.teacher = pcaug.DGCNN(4, widths=[8], embedding=4, head_widths=[])
        self.teacher.requires_grad_(False).eval()

    def forward(self, points):
        logits = self.student(points)
        self.teacher_logits = self.teacher(points)
        return logits / self.temperature if self.temperature else logits


@pytest.mark.parametrize("temperature", [None, 2])
@pytest.mark.parametrize("is_generator_phase", [False, True])
def test_a_frozen_teacher_does_not_replace_the_students_outputs(temperature, is_generator_phase):
    network = Distilled(temperature).requires_grad_(False)
    network.student.requires_grad_(not is_generator_phase)
    points = torch.randn(5, 9, 3, requires_grad=is_generator_phase)
    actual, expected = pcaug.predict(network, points), network.student.predict(points)
    assert torch.equal(actual.features, expected.features)
    assert actual.regulariser == expected.regulariser > 600


def test_a_student_without_a_prediction_gets_none_from_its_teacher():
    network = Distilled(None)
    network.student = TinyNet(4)
    assert pcaug.predict(network, torch.randn(5, 9, 3)).features is None


def test_logits_from_two_predictions_are_an_error():
    class Ensemble(nn.ModuleList):
        def forward(self, points):
            return sum(network(points) for network in self)

    module = pcaug.ClassificationModule(Ensemble([RegularisedNet(), RegularisedNet()]))
    with pytest.raises(ValueError, match=r"Ensemble creates 2 Predictions.*return Prediction\("):
        build_trainer().fit(module, build_loader(1))


def test_a_predict_that_forward_skips_is_an_error_unless_declared_unrelated():
    class Ambiguous(TinyNet):
        def predict(self, points):
            pytest.fail("called")

    class Unrelated(TinyNet):
        def predict(self, points) -> Tensor:
            pytest.fail("called")

    class Module(pcaug.CutMixModule):
        def predict(self, points):
            pytest.fail("called")

    with pytest.raises(ValueError, match=r"Ambiguous\.forward does not call its method predict"):
        fit_seeded(lambda: Module(Ambiguous(8)))
    expected = flatten_weights(fit_seeded(lambda: pcaug.CutMixModule(TinyNet(8))))
    for build in lambda: Module(Unrelated(8)), lambda: Module(nn.Sequential(Ambiguous(8))):
        assert torch.equal(flatten_weights(fit_seeded(build)), expected)
