"""Logs the values that the steps return, report and score."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_pcaug import internals
from lightning_pcaug.callbacks.required import RequiredCallback


class MetricLogging(RequiredCallback):
    """Logs `train/*` with its epoch means, `val/*`, `test/*`, and the module's hyperparameters."""

    # By name, the sum and the number of the values that the epoch mean does not include yet.
    _pending_sums: dict[str, tuple[Any, int]]

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        self._pending_sums = {}  # A run that resumes inside an epoch skips that epoch's start.
        self.module.refresh_hparams()
        # The command line logs its whole configuration.
        if trainer.enable_autolog_hparams and self.module.run_config is None:
            for logger in trainer.loggers:
                logger.log_hyperparams(self.module.hparams_initial)

    def on_train_epoch_start(self, *_: Any) -> None:
        self._pending_sums = {}

    def on_train_batch_end(self, trainer: Trainer, _module: Any, outputs: Any, *_: Any) -> None:
        module = self.module
        is_logged = internals.is_logging_step(trainer) or trainer.is_last_batch
        values = {
            name: value() if callable(value) else value
            for name, value in module.reported.items()
            if is_logged or not callable(value)
        }
        module.reported = {}
        if isinstance(outputs, Mapping) and outputs.get("loss") is not None:
            # Under automatic optimization, Lightning has divided it by the accumulation count.
            scale = trainer.accumulate_grad_batches if module.automatic_optimization else 1
            values["loss"] = outputs["loss"] * scale
            # `prog_bar=True` would synchronize with the device at every step.
            if is_logged or module.device.type == "cpu":
                trainer.progress_bar_metrics["train/loss"] = float(values["loss"])
        for name, value in values.items():
            module.log(f"train/{name}", value, batch_size=1)
            total, count = self._pending_sums.get(name, (0.0, 0))
            self._pending_sums[name] = total + value, count + 1
        if is_logged or trainer.global_step == trainer.max_steps:
            self._log_pending_sums()

    def _log_pending_sums(self) -> None:
        """Add the steps since the last call to the epoch means. `log` is too slow for each step."""
        epoch_mean: dict[str, Any] = {"on_step": False, "on_epoch": True, "sync_dist": True}
        for name, (total, count) in self._pending_sums.items():
            self.module.log(f"train_epoch/{name}", total / count, batch_size=count, **epoch_mean)
        self._pending_sums = {}

    def on_validation_start(self, *_: Any) -> None:
        self.module.metric_sets.clear()

    def on_test_start(self, *_: Any) -> None:
        self.module.metric_sets.clear()

    def on_validation_epoch_end(self, *_: Any) -> None:
        self._log_metrics("val")

    def on_test_epoch_end(self, *_: Any) -> None:
        self._log_metrics("test")

    def _log_metrics(self, split: str) -> None:
        module, primary_name = self.module, self.module.task.primary_metric.name
        for loader_index, metric_set in module.metric_sets.items():
            for name, value in metric_set.compute().items():
                if value.ndim == 0:
                    key = f"{split}{loader_index or ''}/{name}"
                    module.log(key, value, prog_bar=name == primary_name, sync_dist=True)
                elif loader_index == 0:
                    module.score_tables[name] = value.cpu()
        module.confusion = module.score_tables.get("confusion")
        module.metric_sets.clear()
