"""What surrounds the optimizer's step: learning rates, clipping, and checks of the loss."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_pcaug import internals, modes
from lightning_pcaug.callbacks.required import RequiredCallback

if TYPE_CHECKING:
    from lightning_pcaug.modules import AdversarialModule


class Optimization(RequiredCallback):
    """Applies the module's `lr`, `clean_finish` and `gradient_clip_val`; stops on a NaN loss.

    Losses are summed on their device. The sum is read only when logging synchronizes anyway.
    """

    capture_safe = True

    def on_fit_start(self, *_: Any) -> None:
        self._initial_lr = getattr(self.module, "lr", None)

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        # `LearningRateFinder` sets `lr` after a scheduler has stored the earlier rate.
        if getattr(self.module, "lr", None) != self._initial_lr and trainer.global_step == 0:
            trainer.strategy.setup_optimizers(trainer)
        self._loss_sum = torch.zeros((), dtype=torch.float32, device=self.module.device)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        module = self.module
        step_count = module.planned_steps() if module.clean_finish else 0
        is_finishing = 0 < step_count <= trainer.global_step + module.clean_finish * step_count
        module.augmenting = not is_finishing

    def on_before_backward(self, trainer: Trainer, _module: LightningModule, loss: Tensor) -> None:
        self._loss_sum += loss.detach().sum()
        if modes.can_read_without_sync(self._loss_sum):
            self._check_loss_sum(trainer)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self.module.gradient_clip_val and trainer.gradient_clip_val is None:
            pl_module.clip_gradients(optimizer, self.module.gradient_clip_val, "norm")

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if internals.is_logging_step(trainer) or trainer.is_last_batch:
            self._check_loss_sum(trainer)

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        self._check_loss_sum(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        self.module.augmenting = True

    def _check_loss_sum(self, trainer: Trainer) -> None:
        if not self._loss_sum.isfinite():
            raise FloatingPointError(
                f"the training loss is {self._loss_sum.item()} at epoch {trainer.current_epoch}, "
                f"by step {trainer.global_step}. The run stops, and saved checkpoints are intact. "
                "Check the data for NaN, lower the learning rate, or clip gradients."
            )
        self._loss_sum.zero_()


class AdversarialOptimization(Optimization):
    """Adds what Lightning omits under manual optimization, chiefly stepping the schedulers.

    A scheduler that the module steps itself from the start of training is left to it.

    Args:
        module: The module being trained.
        checks_returned_loss: Raise if `training_step` returns another loss than it trained on.
    """

    capture_safe = True
    module: "AdversarialModule"

    def __init__(self, module: "AdversarialModule", checks_returned_loss: bool) -> None:
        super().__init__(module)
        self._checks_returned_loss = checks_returned_loss

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if isinstance(trainer.strategy, DDPStrategy):
            # Each backward pass reaches only one of the two networks.
            internals.allow_unused_parameters(trainer.strategy)

    def on_train_start(self, trainer: Trainer, *arguments: Any) -> None:
        super().on_train_start(trainer, *arguments)
        self._global_step = trainer.global_step
        self._positions = {c.scheduler: _get_position(c) for c in trainer.lr_scheduler_configs}
        self._stepped_schedulers: set[object] = set()

    def on_train_epoch_start(self, *_: Any) -> None:
        self.module.replay.clear()  # Checkpoints do not store the replay buffer.

    def on_train_batch_end(self, trainer: Trainer, _module: Any, outputs: Any, *_: Any) -> None:
        super().on_train_batch_end(trainer)
        if self._checks_returned_loss:
            self._check_returned_loss(outputs)
        has_updated = trainer.global_step != self._global_step
        self._global_step = trainer.global_step
        for config in trainer.lr_scheduler_configs:
            if config.interval == "step" and has_updated:
                self._step_scheduler(trainer, config, trainer.global_step)
            elif config.interval == "epoch" and trainer.is_last_batch and not _is_plateau(config):
                self._step_scheduler(trainer, config, trainer.current_epoch + 1)

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        for config in trainer.lr_scheduler_configs:
            if config.interval == "epoch" and _is_plateau(config):
                self._step_scheduler(trainer, config, trainer.current_epoch + 1)

    def _check_returned_loss(self, outputs: Any) -> None:
        returned = outputs.get("loss") if isinstance(outputs, Mapping) else None
        trained = self.module.reported.get("loss")
        if returned is None or not isinstance(trained, Tensor):
            return
        if not torch.allclose(returned.to(trained), trained, equal_nan=True):
            raise ValueError(
                f"{type(self.module).__name__}.training_step returns another loss than the one it "
                "trained on. Both networks are updated inside the step, so the change has no "
                "effect: override classifier_loss, generator_loss or loss instead."
            )

    def _step_scheduler(self, trainer: Trainer, config: LRSchedulerConfig, count: int) -> None:
        """Step a scheduler if `count`, the completed steps or epochs, suits its frequency."""
        scheduler, position = config.scheduler, _get_position(config)
        # A callback such as `StochasticWeightAveraging` may install a new scheduler.
        if position != self._positions.setdefault(scheduler, position):
            if scheduler in self._stepped_schedulers:
                raise ValueError(
                    f"{type(self.module).__name__} steps its schedulers at their declared "
                    "intervals, so yours was stepped twice: remove that call, or override "
                    "lr_scheduler_step"
                )
            return
        if count % config.frequency:
            return
        metric = None
        if _is_plateau(config):
            monitor = getattr(scheduler, "monitor", "val/loss")
            if (metric := trainer.callback_metrics.get(monitor)) is None:
                if trainer.enable_validation and count < (trainer.check_val_every_n_epoch or 1):
                    return
                raise ValueError(
                    f"ReduceLROnPlateau monitors {monitor}, which is not among those logged: "
                    f"{', '.join(trainer.callback_metrics)}"
                )
        self.module.lr_scheduler_step(scheduler, metric)
        self._positions[scheduler] = _get_position(config)
        self._stepped_schedulers.add(scheduler)


def _is_plateau(config: LRSchedulerConfig) -> bool:
    return isinstance(config.scheduler, ReduceLROnPlateau)


def _get_position(config: LRSchedulerConfig) -> int | None:
    return getattr(config.scheduler, "last_epoch", None)
