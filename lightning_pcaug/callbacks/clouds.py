"""Logs training clouds to W&B, before and after augmentation."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_warn
from torch.utils.hooks import RemovableHandle

from lightning_pcaug.augment import Mixed
from lightning_pcaug.ops.checks import check_count
from lightning_pcaug.pictures import View, find_changed_rows
from lightning_pcaug.protocol import ModelAdapter, find_augmentations


class WandbClouds(Callback):
    """A callback that logs 3D views of training clouds to W&B, before and after augmentation.

    The trainer needs a `WandbLogger`. Logging does not change the training.

    - For a module with the attribute `views`, as the built-in ones have, it logs each view as
      `clouds/<view>`, from the epoch's first batch that augmentation changed.
    - For any other module it logs the epoch's first batch as `clouds/batch`. Each of this package's
      augmentations among the submodules adds `clouds/<name>/before` and `clouds/<name>/after`.
    - For segmentation it adds `clouds/truth` and `clouds/prediction`, from the next validation.

    Args:
        count: The number of clouds logged for each view.
        every_n_epochs: The number of epochs between logs. The first and the last epoch are always
            logged.
    """

    def __init__(self, count: int = 2, every_n_epochs: int = 5) -> None:
        check_count(count, "count")
        check_count(every_n_epochs, "every_n_epochs")
        self.count, self.every_n_epochs = count, every_n_epochs
        self._is_training_due = self._is_validation_due = False
        self._recorder = _AugmentationRecorder()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not _get_wandb_loggers(trainer):
            rank_zero_warn("WandbClouds logs nothing, because the trainer has no WandbLogger")

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epoch = trainer.current_epoch
        is_due = epoch % self.every_n_epochs == 0 or epoch + 1 == trainer.max_epochs
        is_due = is_due and trainer.is_global_zero and bool(_get_wandb_loggers(trainer))
        self._is_training_due = self._is_validation_due = is_due
        # A module may augment in on_after_batch_transfer, which precedes on_train_batch_start.
        if is_due and ModelAdapter(pl_module).views is None:
            self._recorder.start(pl_module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._is_training_due:
            return
        self._recorder.stop()
        model = ModelAdapter(pl_module)
        views = model.views or self._recorder.views
        rows = find_changed_rows(views) if views else []
        if not model.views:
            views = _get_batch_view(model, batch) | self._recorder.pop_views(pl_module)
        elif not rows and not trainer.is_last_batch:
            return
        self._is_training_due = False
        self._log_views(trainer, model, views, rows or range(self.count))

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: int
    ) -> None:
        if self._is_validation_due and isinstance(outputs, Mapping) and "logits" in outputs:
            self._is_validation_due = False
            model = ModelAdapter(pl_module)
            if model.task.labels_each_point:
                views = model.task.pictures(*model.unpack_batch(batch), outputs["logits"])
                self._log_views(trainer, model, views, range(self.count))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, _: BaseException) -> None:
        self._recorder.stop()

    def _log_views(
        self, trainer: Trainer, model: ModelAdapter, views: Mapping[str, View], rows: Sequence[int]
    ) -> None:
        import wandb

        class_names = model.class_names or ()
        for logger in _get_wandb_loggers(trainer):
            clouds: dict[str, Any] = {
                f"clouds/{name}": [
                    wandb.Object3D(
                        _rotate_to_z_up(view.get_coloured_points(row)),
                        caption=view.format_caption(row, class_names),
                    )
                    for row in rows[: self.count]
                    if row < len(view.points)
                ]
                for name, view in views.items()
            }
            logger.log_metrics(clouds, step=trainer.global_step)


class _AugmentationRecorder:
    """Records the input and output of a module's augmentations with forward hooks."""

    def __init__(self) -> None:
        self.views: dict[str, View] = {}
        self._handles: list[RemovableHandle] = []

    def start(self, module: LightningModule) -> None:
        self._handles += [
            augmentation.register_forward_hook(partial(self._record_views, name), with_kwargs=True)
            for name, augmentation in find_augmentations(module).items()
        ]

    def stop(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def pop_views(self, module: LightningModule) -> dict[str, View]:
        if not self.views:
            rank_zero_warn(
                f"WandbClouds logs only the batch: {type(module).__name__} set no `views`, and its "
                "first step called no lightning_pcaug augmentation that is one of its submodules"
            )
        views, self.views = self.views, {}
        return views

    def _record_views(
        self, name: str, augmentation: Any, args: Any, kwargs: dict[str, Any], output: Any
    ) -> None:
        before, _ = augmentation.convert_input([*args, *kwargs.values()][0])
        if isinstance(output, Mixed):
            views = dict(
                zip(("before", "partner", "after"), output.views(before).values(), strict=True)
            )
        else:
            after, _ = augmentation.convert_input(output)
            views = {"before": before.view(), "after": after.view(1.0)}
        self.views |= {f"{name}/{stage}": view for stage, view in views.items()}


def _get_batch_view(model: ModelAdapter, batch: Any) -> dict[str, View]:
    try:
        with torch.random.fork_rng(devices=[]):  # A user's unpack_batch may draw random numbers.
            return {"batch": model.get_batch_view(batch)}
    except ValueError as error:
        rank_zero_warn(f"WandbClouds cannot log the batch: {error}")
        return {}


def _get_wandb_loggers(trainer: Trainer) -> list[WandbLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, WandbLogger)]


def _rotate_to_z_up(cloud: np.ndarray) -> np.ndarray:
    """Rotate a y-up cloud to the z-up of W&B's viewer. Swapping y and z would mirror it."""
    x, y, z, *colour = cloud.T
    return np.stack([x, -z, y, *colour], 1)
