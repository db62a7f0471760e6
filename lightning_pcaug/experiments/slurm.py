"""Under SLURM, a requeued job resumes its own run and no other job's."""

import os
from pathlib import Path

from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_pcaug.callbacks.checkpoints import LAST
from lightning_pcaug.config.configuration import Configuration
from lightning_pcaug.experiments.runs import Run, get_root_directory
from lightning_pcaug.experiments.storage import CHECKPOINT_DIRECTORY, compute_digest

# Lightning writes these when SLURM signals that the job will be stopped.
_SIGNAL_CHECKPOINTS = "hpc_ckpt_*.ckpt"
# A marker file's content once training has ended. A later signal checkpoint is of the test.
TRAINING_ENDED = "training ended\n"


def find_requeued_checkpoint(configuration: Configuration) -> Path | None:
    """Return the newest checkpoint that this command wrote before its job was requeued."""
    # Without a restart, a `last.ckpt` is of the same command given twice, which is a new run.
    is_restarted = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    marker_by_checkpoint = {
        path: marker
        for marker in _find_markers(configuration)
        for pattern in ([_SIGNAL_CHECKPOINTS, LAST] if is_restarted else [_SIGNAL_CHECKPOINTS])
        for path in marker.with_name(CHECKPOINT_DIRECTORY).glob(pattern)
    }
    if not marker_by_checkpoint:
        return None
    newest = max(marker_by_checkpoint, key=lambda path: path.stat().st_mtime_ns)
    # During the test the module holds the best weights, which must not be resumed as the last.
    has_ended = marker_by_checkpoint[newest].read_text() == TRAINING_ENDED
    return newest.with_name(LAST) if has_ended and newest.with_name(LAST).is_file() else newest


def write_marker(configuration: Configuration, run: Run, state: str = "") -> None:
    """Mark the directory of `run` as belonging to this job and command, if there is a job."""
    if name := _get_marker_name(configuration):
        run.write_text(name, state)


def remove_signal_checkpoints(configuration: Configuration) -> None:
    """Delete this command's signal checkpoints, which Lightning would load for a test."""
    for marker in _find_markers(configuration):
        for path in marker.with_name(CHECKPOINT_DIRECTORY).glob(_SIGNAL_CHECKPOINTS):
            path.unlink()


def _find_markers(configuration: Configuration) -> list[Path]:
    name = _get_marker_name(configuration)
    return list(get_root_directory(configuration.config).glob(f"*/{name}")) if name else []


def _get_marker_name(configuration: Configuration) -> str | None:
    if not SLURMEnvironment.detect() or SLURMEnvironment.job_id() is None:
        return None
    line = configuration.command_line
    digest = compute_digest([line.arguments, [layer.values for layer in line.layers]])
    return f"slurm-{SLURMEnvironment.job_id()}-{digest}"
