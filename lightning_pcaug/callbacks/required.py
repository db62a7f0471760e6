"""The base of the callbacks that a module adds to its trainer.

Required behaviour is in callbacks so that a subclass's hooks need not call `super()`.
"""

from typing import TYPE_CHECKING

from lightning.pytorch import Callback, LightningModule, Trainer

if TYPE_CHECKING:
    from lightning_pcaug.modules import ClassificationModule


class RequiredCallback(Callback):
    """Runs before the user's callbacks, and is removed after one run of its `module`."""

    def __init__(self, module: "ClassificationModule") -> None:
        self.module = module

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        trainer.callbacks = sorted(callbacks, key=lambda c: not isinstance(c, RequiredCallback))  # type: ignore[attr-defined]

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        trainer.callbacks = [c for c in trainer.callbacks if c is not self]  # type: ignore[attr-defined]

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.teardown(trainer, pl_module, "")
