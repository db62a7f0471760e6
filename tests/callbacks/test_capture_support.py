"""Which steps are captured, and that the others run eagerly and report the reason."""

import random
import warnings

import pytest
import torch
from lightning.pytorch import Callback

import lightning_pcaug as pcaug
from lightning_pcaug.callbacks.cuda_graph.graph import CudaGraph
from tests.callbacks.helpers import AtStep, assert_same_training, build_preset, build_small_net
from tests.parts import TinyNet, build_loader, build_trainer


def test_mixing_at_a_drawn_depth_is_not_captured(fit):
    _, capture = fit(build_preset("dgcnn-small", "manifold-mixup"), build_loader(), None)
    assert (capture.recording_count, "depth" in capture.unsupported_reason) == (0, True)


class DeclaredNet(TinyNet):
    capture_safe = True


class UndeclaredNet(DeclaredNet):
    pass


class DeclaredModule(pcaug.CutMixModule):
    capture_safe = True

    def loss(self, logits, target):
        return self.factor * super().loss(logits, target)


def test_declared_classes_are_captured_and_their_attributes_guarded(fit):
    module = DeclaredModule(DeclaredNet(4))
    callbacks = [AtStep(6, lambda m: setattr(m, "factor", 3))]
    module.factor = 2
    captured, capture = fit(module, build_loader(12), None, callbacks, deterministic=True)
    assert (capture.unsupported_reason, capture.recording_count) == (None, 2)
    assert_same_training(
        captured, fit(module, build_loader(12), False, callbacks, deterministic=True)[0]
    )


def test_sync_detection_ignores_other_warnings(monkeypatch):
    def warn_about_sync(tensor):
        warnings.warn("any text of torch's", stacklevel=2)

    monkeypatch.setattr(torch.Tensor, "item", warn_about_sync)
    for name in "Stream", "CUDAGraph", "get_sync_debug_mode", "set_sync_debug_mode":
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    graph = CudaGraph(torch.device("cpu"))
    graph.run = lambda step: step()
    assert graph.run_detecting_sync(lambda: warnings.warn("other", stacklevel=1)) == (None, None)
    assert graph.run_detecting_sync(lambda: torch.ones(()).item())[1].startswith(__file__)


class WarmStart(pcaug.CutMixModule):
    def augment(self, points, labels):
        self.log("spread", points.std(), on_step=False, on_epoch=True)
        if self.current_epoch < 1:
            return self.transforms(points), labels
        return super().augment(points, labels)


def test_a_users_hooks_run_eagerly_unless_capture_is_true(fit):
    module, options = WarmStart(TinyNet(4)), {"max_epochs": 2, "deterministic": True}
    eager, capture = fit(module, build_loader(6), None, **options)
    assert capture.recording_count == 0
    assert "WarmStart.augment" in capture.unsupported_reason
    assert "capture=True" in capture.unsupported_reason
    captured, capture = fit(module, build_loader(6), True, **options)
    assert (capture.unsupported_reason, capture.recording_count) == (None, 2)
    assert_same_training(captured, eager)


def test_hooks_outside_the_step_do_not_stop_capture(fit):
    class Subclass(pcaug.CutMixModule):
        def __init__(self, classifier):
            super().__init__(classifier)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

        def validation_step(self, batch, batch_idx):
            pass

        def on_train_batch_end(self, outputs, *_):
            self.losses.append(outputs["loss"])
            self.count = len(self.losses)
            assert self.classifier[2].weight.grad.any()

    module = Subclass(build_small_net())
    module.losses = []
    captured, capture = fit(module, build_loader(6), None, max_epochs=2)
    assert (capture.unsupported_reason, capture.recording_count) == (None, 1)
    assert len(torch.stack(captured.losses).unique()) == 12


class ReadsValues(TinyNet):
    def forward(self, points):
        return super().forward(points / points.abs().max().item())


class GradientLogger(Callback):
    def on_after_backward(self, trainer, module):
        pass


def build_hooked_net():
    network = build_small_net()
    network[0].register_forward_hook(lambda *_: None)
    return network


@pytest.mark.parametrize(
    ("arguments", "options", "reason"),
    [
        ({"classifier": TinyNet(4)}, {}, "classifier (TinyNet)"),
        ({"classifier": UndeclaredNet(4)}, {}, "classifier (UndeclaredNet)"),
        ({"classifier": build_hooked_net()}, {}, "a hook on classifier.0"),
        ({"transforms": [torch.neg]}, {}, "a function in transforms"),
        ({}, {"callbacks": [GradientLogger()]}, "GradientLogger.on_after_backward"),
        ({}, {"accumulate_grad_batches": 2}, "accumulated"),
        ({}, {"detect_anomaly": True}, "anomaly"),
        ({"optimizer": torch.optim.RMSprop}, {}, "RMSprop has no fused form"),
        ({"classifier": ReadsValues(4)}, {"capture": True}, "waits for the GPU"),
        ({"transforms": [lambda x: x * random.random()]}, {"capture": True}, "on the host"),
    ],
)
def test_a_step_that_cannot_be_captured_trains_and_reports_the_reason(
    arguments, options, reason, fit
):
    module = pcaug.ClassificationModule(**{"classifier": build_small_net()} | arguments)
    trained, capture = fit(module, build_loader(8), **{"capture": None} | options)
    assert reason in capture.unsupported_reason
    assert capture.recording_count == 0
    assert not torch.equal(next(trained.parameters()), next(module.parameters()))


@pytest.mark.cuda
def test_a_failed_recording_falls_back_on_a_gpu():
    class Synchronizing(TinyNet):
        def forward(self, points):
            torch.cuda.current_stream().query()
            return super().forward(points)

    fit_trainer = build_trainer(accelerator="cuda")
    fit_trainer.fit(pcaug.CutMixModule(Synchronizing(4), capture=True), build_loader(8))
    assert fit_trainer.global_step == 8
    assert fit_trainer.callback_metrics["train/loss"].isfinite()
