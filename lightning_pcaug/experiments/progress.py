"""Selects how a command's trainer shows its progress: a bar on a terminal, and lines in a log."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, TQDMProgressBar

from lightning_pcaug.experiments.reports.metrics import format_metric_value


class _EpochPrinter(Callback):
    """Prints the progress bar's metrics in one line after each epoch."""

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = trainer.progress_bar_metrics.items()
        values = [f"{name} {format_metric_value(name, value)}" for name, value in metrics]
        trainer.print(", ".join([f"Epoch {trainer.current_epoch}", *values]), flush=True)


def select_progress_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the trainer's arguments that replace those in `arguments`, whose callbacks are a list.

    An explicit `enable_progress_bar` and the user's own `ProgressBar` take priority.
    """
    callbacks, is_enabled = arguments["callbacks"], arguments.get("enable_progress_bar")
    has_own_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if is_enabled is False or arguments.get("barebones") or has_own_bar:
        return {}
    if is_enabled is None and not sys.stdout.isatty():
        return {"enable_progress_bar": False, "callbacks": [*callbacks, _EpochPrinter()]}
    if arguments.get("accelerator") != "cpu" and torch.cuda.is_available():
        # On a GPU, redrawing after every step takes a large fraction of the step time.
        return {"callbacks": [*callbacks, TQDMProgressBar(refresh_rate=20)]}
    return {}
