"""Re-estimates batch-norm statistics while their moving averages lag behind the weights."""

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_pcaug.callbacks.reproducibility import broadcast_buffers
from lightning_pcaug.callbacks.required import RequiredCallback
from lightning_pcaug.modes import find_tracking_norms, use_evaluation_mode

if TYPE_CHECKING:
    from lightning_pcaug.modules import ClassificationModule

# After this many steps, a moving average of momentum 0.1 has lost its initial value in float32,
# and spans under 4% of the run.
ESTIMATION_STEPS = 256
RETAINED_PASS_COUNT = 8

Inputs = tuple[Tensor, ...]


class BatchNormEstimation(RequiredCallback):
    """Sets the running statistics from the epoch's latest inputs, under the current weights.

    It acts before each validation and at the end of each epoch, in the first `ESTIMATION_STEPS`.
    """

    def __init__(self, module: "ClassificationModule") -> None:
        super().__init__(module)
        self._retained: deque[Inputs] = deque(maxlen=RETAINED_PASS_COUNT)
        self._stale_norms: Sequence[nn.Module] = ()

    def on_train_epoch_start(self, *_: Any) -> None:
        # Inputs of an earlier epoch would be missing after resuming.
        self._retained.clear()

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self.module.recorded_inputs = [] if trainer.global_step < ESTIMATION_STEPS else None

    def on_train_batch_end(self, *_: Any) -> None:
        recorded, self.module.recorded_inputs = self.module.recorded_inputs, None
        if recorded is None:
            self._stale_norms = ()
            return
        # The next replay of a CUDA graph overwrites the recorded tensors.
        self._retained.extend(tuple(x.clone() for x in inputs) for inputs in recorded)
        self._stale_norms = self._stale_norms or find_tracking_norms(self.module)

    def on_validation_start(self, trainer: Trainer, *_: Any) -> None:
        self._update_statistics(trainer)

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        self._update_statistics(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        self.module.recorded_inputs = None

    def _update_statistics(self, trainer: Trainer) -> None:
        norms, self._stale_norms = self._stale_norms, ()
        if norms and self._retained:
            estimate_statistics(self.module, norms, self._retained)
            broadcast_buffers(trainer, self.module)


@torch.no_grad()
def estimate_statistics(module: nn.Module, norms: Sequence[Any], passes: Sequence[Inputs]) -> None:
    """Set the running statistics of `norms` to their means over `passes`, without dropout."""
    saved = [(norm.momentum, norm.num_batches_tracked.clone()) for norm in norms]
    try:
        with use_evaluation_mode(module):
            for pass_count, inputs in enumerate(passes, 1):
                for norm in norms:
                    norm.training, norm.momentum = True, 1 / pass_count
                module(*inputs)
    finally:
        for norm, (momentum, batch_count) in zip(norms, saved, strict=True):
            norm.momentum = momentum
            norm.num_batches_tracked.copy_(batch_count)
