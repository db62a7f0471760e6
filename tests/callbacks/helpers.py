import torch
from lightning.pytorch import Callback

import lightning_pcaug as pcaug
from tests.cli.conftest import configure


def build_small_net():
    return torch.nn.Sequential(
        pcaug.PooledPointwise(3, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 4)
    )


def assert_same_training(first, second):
    assert first.global_step == second.global_step
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=1e-4, atol=1e-6)
    metrics = (module.trainer.callback_metrics for module in (first, second))
    torch.testing.assert_close(*metrics, rtol=1e-4, atol=1e-6)


def build_preset(*names, flags=()):
    data = ["--data=SyntheticShapesDataModule"]
    return configure(*(f"--config={name}" for name in names), *data, *flags).module


class AtStep(Callback):
    def __init__(self, step, change):
        self.step, self.change = step, change

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == self.step:
            self.change(module)
