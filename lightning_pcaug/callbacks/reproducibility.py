"""Seeding, exact resuming, and buffers that agree between processes."""

import math
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, distributed, nn

from lightning_pcaug import internals
from lightning_pcaug.augment.draws import derive_seed
from lightning_pcaug.callbacks.required import RequiredCallback
from lightning_pcaug.serialization.io import SafeCheckpointIO

# The entry in which a mid-epoch checkpoint stores torch's RNG states, by device type.
RNG_STATES_KEY = "lightning_pcaug_draws"


@dataclass(frozen=True)
class _ResumePoint:
    completed_batch_count: int
    rng_states: dict[str, Tensor]
    loader_states: list[Any]


class Reproducibility(RequiredCallback):
    """Seeds each epoch and process, makes resuming exact, and writes checkpoints atomically."""

    _resume_point: _ResumePoint | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = SafeCheckpointIO()

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        if self.module.run_seed is None or trainer.ckpt_path is None:
            self.module.run_seed = trainer.strategy.broadcast(int(torch.randint(2**62, ())))

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if not trainer.is_last_batch and trainer.world_size == 1:
            backends = self._get_rng_backends().items()
            checkpoint[RNG_STATES_KEY] = {name: rng.get_rng_state() for name, rng in backends}

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Lightning counts an interrupted epoch as complete, or repeats its first batches.
        if trainer.state.fn == "fit" and "loops" in checkpoint:
            epoch_count, batch_count = internals.get_training_position(checkpoint)
            internals.rewind_to_epoch(checkpoint, epoch_count)
            self._resume_point = _ResumePoint(
                batch_count,
                checkpoint.get(RNG_STATES_KEY, {}),
                internals.get_loader_states(checkpoint),
            )

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        assert self.module.run_seed is not None
        seed = derive_seed(self.module.run_seed, 0, trainer.current_epoch, trainer.global_rank)
        torch.manual_seed(seed)
        resume_point, self._resume_point = self._resume_point, None
        # Lightning starts the first epoch's iterator before this hook. It is restarted, so that a
        # shuffling loader draws its order from `seed` as in every other epoch.
        if resume_point is not None:
            self._resume_epoch(trainer, resume_point, seed)
        elif trainer.current_epoch == 0 and math.isfinite(trainer.num_training_batches):
            internals.restart_training_loader(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.is_last_batch:
            broadcast_buffers(trainer, self.module)

    def on_validation_start(self, trainer: Trainer, *_: Any) -> None:
        broadcast_buffers(trainer, self.module)

    def _resume_epoch(self, trainer: Trainer, resume_point: _ResumePoint, seed: int) -> None:
        batch_count = resume_point.completed_batch_count
        if batch_count and resume_point.loader_states:
            internals.restore_training_loader(trainer, resume_point.loader_states)
        elif math.isfinite(trainer.num_training_batches):
            internals.restart_training_loader(trainer, batch_count)
        internals.resume_from_batch(trainer, batch_count)
        if batch_count:
            torch.manual_seed(derive_seed(seed, batch_count))
            for name, rng in self._get_rng_backends().items():
                if name in resume_point.rng_states and trainer.world_size == 1:
                    rng.set_rng_state(resume_point.rng_states[name])

    def _get_rng_backends(self) -> dict[str, ModuleType]:
        device = self.module.device
        return {device.type: torch.get_device_module(device)} | {"cpu": torch}


def broadcast_buffers(trainer: Trainer, module: nn.Module) -> None:
    """Give every process the buffers of rank 0, which the checkpoint will hold."""
    if isinstance(trainer.strategy, DDPStrategy):
        for buffer in module.buffers():
            distributed.broadcast(buffer, 0)
