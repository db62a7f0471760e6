import copy

import pytest
import torch
from lightning.pytorch import Callback, seed_everything

from lightning_pcaug import modes
from lightning_pcaug.callbacks.cuda_graph import CapturedSteps, steps
from lightning_pcaug.callbacks.cuda_graph.optimizers import fuse_optimizer
from tests.graphs import EmulatedGraph
from tests.parts import build_trainer


@pytest.fixture
def fit(device, monkeypatch):
    """Return a function that trains a copy of a module, and returns it with its callback."""
    if device.type == "cpu":
        monkeypatch.setattr(steps, "CudaGraph", EmulatedGraph)
        monkeypatch.setattr(modes, "can_read_without_sync", lambda _: False)

    class CaptureFinder(Callback):
        def on_train_start(self, trainer, module):
            (self.callback,) = (c for c in trainer.callbacks if isinstance(c, CapturedSteps))

        # Training amplifies any rounding, so both sides get one update kernel and a float32 rate.
        def on_train_batch_start(self, trainer, *_):
            for optimizer in trainer.optimizers if self.fuses_eagerly else ():
                fuse_optimizer(optimizer, include_sgd=True)
                for group in optimizer.param_groups:
                    group["lr"] = torch.tensor(group["lr"], dtype=torch.float32).item()

    def run(module, data, capture, callbacks=(), ckpt_path=None, fuses_eagerly=True, **options):
        module, finder = copy.deepcopy(module), CaptureFinder()
        finder.fuses_eagerly = fuses_eagerly
        module.capture = capture
        seed_everything(0, verbose=False)
        fit_trainer = build_trainer(
            accelerator=device.type, callbacks=[finder, *callbacks], **options
        )
        fit_trainer.fit(module, data, ckpt_path=ckpt_path)
        return module, finder.callback

    yield run
    torch.use_deterministic_algorithms(False)
