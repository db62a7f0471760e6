"""Limits how often a run's checkpoints are written, since that can take longer than an epoch."""

import math
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_pcaug.callbacks.checkpoints import BEST, LAST
from lightning_pcaug.serialization.io import SafeCheckpointIO


class ThrottledCheckpointIO(SafeCheckpointIO):
    """Writes the best and last checkpoints of `directory` at most once per `interval_seconds`.

    In between they are buffered in memory. The buffer is flushed when training ends or fails.
    """

    def __init__(self, directory: Path, interval_seconds: float) -> None:
        super().__init__()
        self.directory, self.interval_seconds = directory.resolve(), interval_seconds
        self._buffer: dict[Path, dict[str, Any]] = {}
        self._next_write_time = -math.inf

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        is_throttled = Path(path) in (self.directory / BEST, self.directory / LAST)
        if is_throttled and time.monotonic() < self._next_write_time:
            self._buffer[Path(path)] = apply_to_collection(checkpoint, Tensor, Tensor.clone)
            return
        self._buffer.pop(Path(path), None)
        self.flush()
        super().save_checkpoint(checkpoint, path, storage_options)
        if Path(path) == self.directory / LAST:
            self._next_write_time = time.monotonic() + self.interval_seconds

    def load_checkpoint(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        self.flush()
        return super().load_checkpoint(*arguments, **options)

    def teardown(self) -> None:
        self.flush()

    def flush(self) -> None:
        # best.ckpt sorts first, so last.ckpt never refers to a best that was not written.
        for path in sorted(self._buffer):
            super().save_checkpoint(self._buffer.pop(path), path)


class CheckpointThrottling(Callback):
    """Installs `ThrottledCheckpointIO`, unless the trainer has a checkpoint plugin of the user's.

    It must precede the callbacks that read the checkpoints in `on_train_end`.
    """

    def __init__(self, directory: Path, interval_seconds: float) -> None:
        self._checkpoint_io = ThrottledCheckpointIO(directory, interval_seconds)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if type(trainer.strategy.checkpoint_io) in (TorchCheckpointIO, SafeCheckpointIO):
            trainer.strategy.checkpoint_io = self._checkpoint_io

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._checkpoint_io.flush()
