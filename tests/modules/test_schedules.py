"""The warm-up, the clean finish, and a generator that does not learn."""

import math

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EMAWeightAveraging

import lightning_pcaug as pcaug
from tests.parts import TinyGenerator, TinyNet, build_loader, build_trainer

BUILDERS = {
    "classification": lambda **options: pcaug.ClassificationModule(
        TinyNet(4), [pcaug.Jitter()], **options
    ),
    "mixing": lambda **options: pcaug.CutMixModule(TinyNet(4), pcaug.PointMixup(), **options),
    "adversarial": lambda **options: pcaug.AdversarialModule(
        TinyNet(4), TinyGenerator(), **options
    ),
}


class StepRecorder(Callback):
    """Each step's learning rate, and whether the network's input differed from the batch."""

    def __init__(self):
        self.rates, self.augmented = [], []

    def on_train_batch_start(self, trainer, module, batch, _):
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])
        self.inputs = []
        self.hook = module.classifier.register_forward_pre_hook(
            lambda _, x: self.inputs.append(x[0])
        )

    def on_train_batch_end(self, trainer, module, outputs, batch, _):
        self.hook.remove()
        self.augmented.append(any(not torch.equal(x, batch[0]) for x in self.inputs))


@pytest.mark.parametrize("kind", BUILDERS)
def test_the_rate_rises_then_falls_and_augmentation_ends(kind):
    module, steps = BUILDERS[kind](lr_warmup=0.2, clean_finish=0.3), StepRecorder()
    build_trainer(max_epochs=2, callbacks=[steps]).fit(module, build_loader(5))
    factors = [0, 0.5, *((1 + math.cos(math.pi * step / 8)) / 2 for step in range(8))]
    assert steps.rates == pytest.approx([1e-3 * (0.01 + 0.99 * factor) for factor in factors])
    assert steps.augmented == [True] * 7 + [False] * 3
    assert module.augmenting


def test_a_run_resumes_into_its_clean_finish(tmp_path):
    first, steps = build_trainer(max_epochs=2, callbacks=[stop := Callback()]), StepRecorder()
    stop.on_train_epoch_end = lambda trainer, _: setattr(trainer, "should_stop", True)
    first.fit(BUILDERS["mixing"](clean_finish=0.3), build_loader(5))
    first.save_checkpoint(tmp_path / "half.ckpt")
    module = pcaug.CutMixModule.load_from_checkpoint(tmp_path / "half.ckpt", classifier=TinyNet(4))
    build_trainer(max_epochs=2, callbacks=[steps]).fit(
        module, build_loader(5), ckpt_path=tmp_path / "half.ckpt"
    )
    assert steps.augmented == [True] * 2 + [False] * 3


def test_a_transform_can_be_the_generator():
    module = pcaug.AdversarialModule(TinyNet(4), pcaug.RandomDeformation(drop=0))
    steps = StepRecorder()
    before = module.classifier.head[1].weight.clone()
    build_trainer(callbacks=[steps]).fit(module, build_loader(3))
    assert steps.augmented == [True] * 3
    assert not torch.equal(module.classifier.head[1].weight, before)


def test_a_checkpoint_holds_lightnings_averaged_weights(tmp_path):
    module, fit_trainer = (
        BUILDERS["mixing"](),
        build_trainer(callbacks=[EMAWeightAveraging(decay=0.5)]),
    )
    fit_trainer.fit(module, build_loader(5))
    fit_trainer.save_checkpoint(tmp_path / "a.ckpt")
    loaded = pcaug.CutMixModule.load_from_checkpoint(tmp_path / "a.ckpt", classifier=TinyNet(4))
    torch.testing.assert_close(loaded.state_dict(), module.state_dict())
