"""Callbacks that record what `compare` reads of a run."""

import time
from collections.abc import Sequence, Sized
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_pcaug.config.names import Config
from lightning_pcaug.data.contract import compute_split_digests
from lightning_pcaug.experiments.identity import (
    compute_code_digests,
    compute_weights_digest,
    identify_evaluation,
    identify_run,
)
from lightning_pcaug.experiments.settings import flatten_settings
from lightning_pcaug.experiments.storage import (
    CONFIG_FILE,
    SUMMARY_FILE,
    Monitor,
    RunIdentity,
    read_file,
    write_json,
)
from lightning_pcaug.serialization.io import read_checkpoint
from lightning_pcaug.serialization.migrations import FORMAT_VERSION

# The key of `ProgressTracker`'s state in a checkpoint.
PROGRESS_KEY = "lightning_pcaug_tally"


class ProgressTracker(Callback):
    """Saves in each checkpoint what the summary needs, so that it survives resuming.

    Attributes:
        presets, history: See `RunIdentity`.
        split_digests: Those of the data that the latest training used.
    """

    def __init__(self, presets: Sequence[str] = ()) -> None:
        self.presets = list(presets)
        self.history: list[str] = []
        self.split_digests: dict[str, str] = {}
        self._validation_size: int | None = None
        self._metrics: dict[str, float] = {}
        self._minutes: float | None = 0.0
        self._start_time = time.time()

    def restore(self, checkpoint: dict[str, Any]) -> None:
        """Continue from `checkpoint`. If it has no such state, the training time is unknown."""
        state = checkpoint.get(PROGRESS_KEY, {})
        self.presets = state.get("presets", self.presets)
        self.history = list(state.get("history", self.history))
        self.split_digests = state.get("split_digests", {})
        self._validation_size = state.get("validation_size")
        self._metrics, self._minutes = state.get("metrics", {}), state.get("minutes")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.split_digests = compute_split_digests(trainer.datamodule)  # type: ignore[attr-defined]

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        dataset = getattr(trainer.val_dataloaders, "dataset", None)
        self._validation_size = len(dataset) if isinstance(dataset, Sized) else None

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[PROGRESS_KEY] = {
            "metrics": self._get_metrics(trainer),
            "minutes": self._get_minutes(),
            "presets": self.presets,
            "history": self.history,
            "split_digests": self.split_digests,
            "validation_size": self._validation_size,
        }

    def build_summary(
        self, trainer: Trainer, identity: RunIdentity, checkpoint_path: Path | None, is_best: bool
    ) -> dict[str, Any]:
        """Return the content of `summary.json`.

        Args:
            trainer: The trainer that has finished `fit`.
            identity: The run's identity.
            checkpoint_path: The checkpoint that the run's scores are of, if it has one.
            is_best: Whether `identity.monitor` selected that checkpoint.
        """
        checkpoint = read_checkpoint(checkpoint_path) if checkpoint_path else {}
        best_metrics = checkpoint.get(PROGRESS_KEY, {}).get("metrics", {})
        return {
            "format_version": FORMAT_VERSION,
            **self._get_metrics(trainer),
            "minutes": self._get_minutes(),
            "best": {"epoch": checkpoint["epoch"], **best_metrics} if is_best else {},
            "checkpoint": checkpoint_path.name if checkpoint_path else None,
            "weights": compute_weights_digest(checkpoint["state_dict"]) if checkpoint else None,
            "validation_size": self._validation_size,
            **asdict(identity),
        }

    def _get_metrics(self, trainer: Trainer) -> dict[str, float]:
        return self._metrics | {name: float(v) for name, v in trainer.callback_metrics.items()}

    def _get_minutes(self) -> float | None:
        if self._minutes is None:
            return None
        return self._minutes + (time.time() - self._start_time) / 60


class RunRecorder(ProgressTracker):
    """A callback that makes the runs of your own `LightningCLI` readable by `pcaug compare`.

    It writes `summary.json` after `fit` and `test.json` after `test`, beside the `config.yaml` that
    the CLI saves. Runs are ranked by the `monitor` and `mode` of the first `ModelCheckpoint`.

    Args:
        name: The run's label in comparisons. Settings that differ between runs are appended to it.
        directory: The directory of this run's `config.yaml`; by default `trainer.log_dir`.
    """

    def __init__(self, name: str = "run", directory: str | Path | None = None) -> None:
        super().__init__()
        self.name, self.directory = name, directory
        self._directory = Path()
        self._config: Config = {}
        self._code_digests: dict[str, str] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._directory = Path(self.directory or trainer.log_dir or ".")

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.restore(checkpoint)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._is_enabled(trainer):
            return
        if (self._directory / SUMMARY_FILE).exists() and not trainer.ckpt_path:
            raise ValueError(
                f"{self._directory} holds the {SUMMARY_FILE} of another run: give each run its own "
                "log directory, or pass RunRecorder(directory=...)"
            )
        self._config = self._read_config() | {"name": self.name}
        self._code_digests = compute_code_digests(flatten_settings(self._config), include_main=True)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._is_enabled(trainer):
            return
        saver, path, monitor = trainer.checkpoint_callback, None, None
        if isinstance(saver, ModelCheckpoint) and Path(saver.best_model_path).is_file():
            path = Path(saver.best_model_path)
            monitor = Monitor(saver.monitor, saver.mode) if saver.monitor else None  # type: ignore[arg-type]
        datamodule = trainer.datamodule  # type: ignore[attr-defined]
        identity = identify_run(self._config, pl_module, datamodule, monitor, self._code_digests)
        summary = self.build_summary(trainer, identity, path, is_best=monitor is not None)
        # A checkpoint that is saved with `save_weights_only` holds no metrics.
        if monitor and (score := getattr(saver, "best_model_score", None)) is not None:
            summary["best"][monitor.name] = float(score)
        summary["weights"] = summary["weights"] or compute_weights_digest(pl_module.state_dict())
        write_json(self._directory / SUMMARY_FILE, summary)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._is_enabled(trainer):
            return
        config = self._read_config() | {"ckpt_path": trainer.ckpt_path and str(trainer.ckpt_path)}
        identity = identify_evaluation(config, pl_module.state_dict(), trainer.datamodule)  # type: ignore[attr-defined]
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        content = {"format_version": FORMAT_VERSION, **metrics, **asdict(identity)}
        write_json(self._directory / "test.json", content)

    def _is_enabled(self, trainer: Trainer) -> bool:
        return trainer.is_global_zero and not trainer.fast_dev_run  # type: ignore[attr-defined]

    def _read_config(self) -> Config:
        if not (path := self._directory / CONFIG_FILE).is_file():
            raise ValueError(
                f"RunRecorder needs {path}: keep LightningCLI's save_config_callback, and if that "
                "writes to another directory, pass it as RunRecorder(directory=...)"
            )
        return read_file(path)
