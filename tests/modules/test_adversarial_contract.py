"""What a user overrides in the adversarial module takes effect, or is an error."""

from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.optim import SGD, lr_scheduler

import lightning_pcaug as pcaug
from tests.modules.helpers import (
    LearningRateRecorder,
    build_module,
    fit_seeded,
    get_training_loss,
)
from tests.parts import build_loader, build_trainer


class TestAdversarial:
    def build(self, **methods):
        return build_module(type("Subclass", (pcaug.AdversarialModule,), methods))

    @pytest.mark.parametrize("order", [1, -1])
    def test_own_schedulers_step_at_their_intervals(self, order):
        def configure_optimizers(self):
            first, second = (SGD(n.parameters(), 1e-3) for n in (self.classifier, self.generator))
            each_step = {"scheduler": lr_scheduler.StepLR(second, 1, 0.5), "interval": "step"}
            return [first, second][::order], [lr_scheduler.StepLR(first, 1, 0.1), each_step]

        rates = LearningRateRecorder()
        fit_trainer = build_trainer(callbacks=[rates], max_epochs=2)
        fit_trainer.fit(self.build(configure_optimizers=configure_optimizers), build_loader(2))
        expected = [[1, 1], [1, 0.5], [0.1, 0.25], [0.1, 0.125]]
        torch.testing.assert_close(
            1e3 * torch.tensor(rates.history), torch.tensor(expected)[:, [0, 1][::order]]
        )
        assert fit_trainer.global_step == 4

    def test_a_plateau_uses_its_own_monitor(self):
        def configure_optimizers(self):
            first, second = (SGD(n.parameters(), 1e-3) for n in (self.classifier, self.generator))
            self.plateau = lr_scheduler.ReduceLROnPlateau(first)
            return [first, second], [{"scheduler": self.plateau, "monitor": "train_epoch/rho"}]

        module = fit_seeded(lambda: self.build(configure_optimizers=configure_optimizers))
        assert module.plateau.best == module.trainer.callback_metrics["train_epoch/rho"]

    def test_a_scheduler_is_never_stepped_twice(self):
        module = self.build(on_train_epoch_end=lambda self: self.lr_schedulers().step())
        with pytest.raises(ValueError, match="stepped twice"):
            build_trainer(max_epochs=2).fit(module, build_loader(2))

    def test_one_optimizer_is_refused(self):
        module = self.build(configure_optimizers=lambda self: SGD(self.parameters(), 0.1))
        with pytest.raises(ValueError, match="configure_optimizers must give two optimizers"):
            build_trainer().fit(module, build_loader(1))

    def test_a_changed_loss_is_refused_and_an_unchanged_one_is_not(self):
        def step(change):
            return lambda self, *given: change(pcaug.AdversarialModule.training_step(self, *given))

        for change in lambda loss: 2 * loss, lambda loss: loss.add_(1):
            with pytest.raises(ValueError, match="override classifier_loss, generator_loss"):
                build_trainer().fit(self.build(training_step=step(change)), build_loader(1))
        for change in lambda loss: {"loss": loss, "more": 1}, lambda _: None:
            assert (
                get_training_loss(fit_seeded(partial(self.build, training_step=step(change)))) > 0
            )

    def test_the_generator_loss_uses_an_overridden_loss(self):
        module = self.build(loss=lambda self, logits, target: logits[:, 0].square().mean())
        clean, target = pcaug.Prediction(torch.zeros(2, 3)), torch.tensor([1, 2])
        augmented = pcaug.Prediction(torch.tensor([[1.0, 5, 5], [0, 7, 7]]))
        expected = (1 + 15 * (torch.e - 1)) / 2
        assert module.generator_loss(clean, augmented, target) == pytest.approx(expected)

    def test_a_subclasss_own_weights_learn_only_with_the_classifier(self):
        class Subclass(pcaug.AdversarialModule):
            def forward(self, points):
                return self.extra(super().forward(points))

        class GradientRecorder(Callback):
            def on_before_optimizer_step(self, trainer, module, optimizer):
                has_gradient.append(module.extra.weight.grad is not None)

        module, has_gradient = build_module(Subclass), []
        module.extra = nn.Linear(8, 4)
        build_trainer(callbacks=[GradientRecorder()]).fit(module, build_loader(2))
        assert has_gradient == [False, True] * 2
