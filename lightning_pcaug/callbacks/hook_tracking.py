"""Reports the start and end of a run to a module's `HookTracker`."""

from typing import TYPE_CHECKING

from lightning.pytorch import LightningModule, Trainer

from lightning_pcaug.callbacks.required import RequiredCallback

if TYPE_CHECKING:
    from lightning_pcaug.modules import ClassificationModule


class HookTracking(RequiredCallback):
    """Keeps a forward hook that is added during the run from counting as part of the network."""

    def __init__(self, module: "ClassificationModule") -> None:
        super().__init__(module)
        # `setup` is too late: that of the user's callbacks runs first, and may add hooks.
        module.hook_tracker.start_run(module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        self.module.hook_tracker.end_run(self.module)
