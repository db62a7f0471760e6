"""A run's two checkpoints, `best.ckpt` and `last.ckpt`."""

import uuid
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_pcaug.atomic import replace_file
from lightning_pcaug.serialization.io import read_checkpoint
from lightning_pcaug.tasks import Classification, Task

BEST, LAST = "best.ckpt", "last.ckpt"


class NamedCheckpoint(ModelCheckpoint):
    """Keeps one checkpoint under a fixed file name.

    Attributes:
        state_key_suffix: Distinguishes this callback from an equal one with another `dirpath`.
    """

    state_key_suffix = ""

    @property
    def state_key(self) -> str:
        return super().state_key + self.state_key_suffix


class LastCheckpoint(NamedCheckpoint):
    """A callback that writes `last.ckpt` after every epoch.

    Args:
        dirpath: The output directory. By default, that of Lightning's `ModelCheckpoint`.
    """

    def __init__(self, dirpath: str | Path | None = None) -> None:
        super().__init__(
            dirpath, "last", save_on_train_epoch_end=True, enable_version_counter=False
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Ignore the state, or Lightning would delete the resumed run's file."""

    def bring_along(self, resumed: Path) -> None:
        """Copy the checkpoint that a run resumes from to `last.ckpt`.

        Args:
            resumed: The path of that checkpoint.
        """
        _copy_file(resumed, Path(self.dirpath or ".") / LAST)


class BestCheckpoint(NamedCheckpoint):
    """A callback that keeps the checkpoint with the best validation score as `best.ckpt`.

    Of equal scores, the later one is kept. When a run is resumed into a new directory, its
    `best.ckpt` is copied there, if that file is beside the resumed checkpoint. A `best.ckpt` from
    another run is ignored.

    Args:
        dirpath: The output directory. By default, that of Lightning's `ModelCheckpoint`.
        monitor: The logged metric that selects the checkpoint. By default `val/` and the primary
            metric of the module's task, or `val/accuracy` for a module without a task.
        mode: Whether the best value is the minimum or the maximum. By default the task's direction
            for its primary metric, and `"max"` for any other.
        inherit: Whether a resumed run keeps its earlier best score and file. Pass False if earlier
            scores are not comparable with later ones.
    """

    def __init__(
        self,
        dirpath: str | Path | None = None,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        inherit: bool = True,
    ) -> None:
        super().__init__(dirpath, "best", monitor, mode=mode or "max", enable_version_counter=False)
        self.inherit = inherit
        self._has_explicit_mode = mode is not None
        # Runs can have equal seeds and settings, so each call of `fit` has a random id.
        self._run_id = uuid.uuid4().hex
        self._resumed_state: dict[str, Any] = {}
        self._inherited_state: dict[str, Any] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        task = getattr(pl_module, "task", None)
        primary = (task if isinstance(task, Task) else Classification).primary_metric
        self.monitor = self.monitor or f"val/{primary.name}"
        if self.monitor == f"val/{primary.name}" and not self._has_explicit_mode:
            self.mode = primary.mode
        super().setup(trainer, pl_module, stage)

    def check_monitor_top_k(self, trainer: Trainer, current: Tensor | None = None) -> bool:
        # A small validation set reaches its top score long before training has converged.
        is_tie = current is not None and float(current) == _get_score(super().state_dict())
        is_better = super().check_monitor_top_k(trainer, current)
        return trainer.strategy.reduce_boolean_decision(is_tie) or is_better

    def state_dict(self) -> dict[str, Any]:
        state, inherited = super().state_dict(), self._inherited_state
        is_inherited = inherited and _get_score(inherited) == _get_score(state)
        best_run_id = inherited.get("best_run") if is_inherited else self._run_id
        return state | {"run": self._run_id, "best_run": best_run_id}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep the state for `on_train_start`, which compares it with that of `best.ckpt`."""
        self._resumed_state = state_dict

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        path, state = str(Path(self.dirpath or ".") / BEST), {}
        if trainer.is_global_zero and trainer.ckpt_path:
            state = self.bring_along(Path(trainer.ckpt_path))
        self._inherited_state = trainer.strategy.broadcast(state)
        if self._inherited_state:
            score = self._inherited_state["best_model_score"].to(pl_module.device)
            self.best_model_score = self.kth_value = score
            self.best_model_path = self.kth_best_model_path = path
            self.best_k_models = {path: score}

    def bring_along(self, resumed: Path) -> dict[str, Any]:
        """Copy the resumed run's `best.ckpt`. Return this callback's state in it, or `{}`.

        Args:
            resumed: The path of the checkpoint that the run resumes from.
        """
        if not self.inherit:
            return {}
        best_path = resumed.with_name(BEST)
        try:
            state = read_checkpoint(best_path)["callbacks"][self.state_key]
        except (ValueError, OSError, KeyError, TypeError):
            state = {}
        if not self._is_of_resumed_run(state, resumed):
            if _get_score(self._resumed_state) is not None:
                rank_zero_info(f"{best_path} is not the resumed run's, so the best score is reset.")
            return {}
        _copy_file(best_path, Path(self.dirpath or ".") / BEST)
        return state

    def _is_of_resumed_run(self, best: dict[str, Any], resumed_path: Path) -> bool:
        resumed = self._resumed_state
        if _get_score(best) is None:
            return False
        has_same_score = _get_score(best) == _get_score(resumed)
        if "run" not in resumed:
            # Format 1 has no ids, but names the directory that the best was written or copied to.
            if not has_same_score or "run" in best:
                return False
            is_in_place = Path(resumed["dirpath"]).parts[-2:] == resumed_path.resolve().parts[-3:-1]
            return is_in_place or best["dirpath"] == resumed["dirpath"]
        if has_same_score and best.get("best_run") == resumed["best_run"]:
            return True
        # After a kill between the two writes, best.ckpt is newer than last.ckpt.
        return resumed_path.name == LAST and best.get("run") == resumed["run"]


def _copy_file(source: Path, target: Path) -> None:
    if source.resolve() != target.resolve():
        with replace_file(target) as file:
            file.write(source.read_bytes())


def _get_score(state: dict[str, Any]) -> float | None:
    score = state.get("best_model_score")
    return None if score is None else float(score)
