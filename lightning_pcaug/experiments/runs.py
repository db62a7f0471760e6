"""A command's run directory, its loggers, and the trainer that writes to them."""

import itertools
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from lightning_pcaug.config.configuration import Configuration
from lightning_pcaug.config.errors import REPORTED_ERRORS
from lightning_pcaug.config.names import Config
from lightning_pcaug.experiments import storage
from lightning_pcaug.experiments.identity import identify_evaluation
from lightning_pcaug.experiments.progress import select_progress_arguments
from lightning_pcaug.experiments.results.loading import load_config, load_run, load_scores
from lightning_pcaug.experiments.storage import EvaluationIdentity
from lightning_pcaug.experiments.tracking import (
    RUN_ID_FILE,
    WandbSession,
    open_wandb_session,
    read_run_id,
)
from lightning_pcaug.serialization.migrations import FORMAT_VERSION


@dataclass
class Run:
    """One command's output directory and trainer. Only the process of rank zero writes.

    Attributes:
        evaluation: What the command scores; None for `fit`.
    """

    command: str
    config: Config
    directory: Path
    trainer: Trainer
    evaluation: EvaluationIdentity | None
    wandb_logger: WandbLogger | None = None

    @property
    def is_writer(self) -> bool:
        return self.trainer.is_global_zero

    def write_text(self, name: str, text: str) -> None:
        if self.is_writer:
            storage.write_text(self.directory / name, text)

    def write_scores(self, scores: Mapping[str, Any]) -> None:
        """Write `scores` and the identity of the evaluation to `<command>.json`."""
        if self.is_writer and self.evaluation:
            content = {"format_version": FORMAT_VERSION, **scores, **asdict(self.evaluation)}
            storage.write_json(self.directory / f"{self.command}.json", content)

    def log_table(self, key: str, header: list[str], rows: list[list[Any]]) -> None:
        if self.wandb_logger:
            self.wandb_logger.log_table(key, header, rows)

    def print(self, text: str) -> None:
        if self.is_writer:
            print(text, flush=True)


class _StopEvaluationOnSigterm(Callback):
    """Lightning catches SIGTERM during `test` and `validate` too, but only `fit` acts on it."""

    def on_test_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.received_sigterm and trainer.state.fn != "fit":
            raise SIGTERMException

    on_validation_batch_end = on_test_batch_end


@contextmanager
def open_run(
    configuration: Configuration, build_callbacks: Callable[[Path], list[Callback]] | None = None
) -> Iterator[Run]:
    """Create a run directory that holds the config, and a trainer that logs to it.

    An evaluation's directory is inside that of the checkpoint's run, if that is under the working
    directory or `trainer.default_root_dir`. A signal gives the exit status 128 plus its number.

    Args:
        configuration: The command, with its checkpoint loaded unless it is `fit`.
        build_callbacks: Given the directory, returns callbacks to replace the trainer's.
    """
    command, config = configuration.command, configuration.config
    trainer_arguments = configuration.trainer_arguments
    run, evaluation = None, None if command == "fit" else _identify_evaluation(configuration)
    try:
        with open_wandb_session() as session:
            directory = _create_directory(command, config)
            try:
                callbacks = build_callbacks(directory) if build_callbacks else None
                trainer = _build_trainer(trainer_arguments, callbacks, directory)
                run = Run(command, config, directory, trainer, evaluation)
                trainer.loggers = _build_loggers(run, trainer_arguments.get("logger"))
                run.write_text(storage.CONFIG_FILE, yaml.safe_dump(config, sort_keys=False))
            finally:
                # Every rank creates a directory, since the trainer that gives the rank needs one.
                if not (directory / storage.CONFIG_FILE).exists():
                    directory.rmdir()
            if config["wandb"]["enabled"]:
                _attach_wandb(run, session)
            yield run
            if run.wandb_logger and run.is_writer:
                run.wandb_logger.experiment.summary.update(load_scores(directory))
    except (*REPORTED_ERRORS, MisconfigurationException) as error:
        if run and run.is_writer:
            _remove_partial_line(run.directory / storage.METRICS_FILE)
        if run and run.trainer.progress_bar_callback:
            run.print("")  # ends the progress bar's line before the error is printed
        if isinstance(error, MisconfigurationException):
            raise ValueError(error) from error
        raise
    except SystemExit as stop:  # Lightning exits with 0 for SIGTERM and 1 for SIGINT
        if isinstance(stop, SIGTERMException):
            raise SystemExit(128 + signal.SIGTERM) from stop
        if isinstance(stop.__context__, KeyboardInterrupt):
            raise SystemExit(128 + signal.SIGINT) from stop
        raise


def _identify_evaluation(configuration: Configuration) -> EvaluationIdentity:
    assert configuration.checkpoint is not None
    config, state_dict = configuration.config, configuration.checkpoint["state_dict"]
    return identify_evaluation(
        config, state_dict, configuration.datamodule, configuration.explicit_settings
    )


def get_root_directory(config: Config) -> Path:
    return Path(config["trainer"].get("default_root_dir") or "runs")


def list_callbacks(trainer_arguments: Mapping[str, Any]) -> list[Callback]:
    callbacks = trainer_arguments.get("callbacks") or []
    return list(callbacks) if isinstance(callbacks, list) else [callbacks]


def _create_directory(command: str, config: Config) -> Path:
    parent = root = get_root_directory(config)
    if command != "fit" and (training := storage.find_run_directory(config["ckpt_path"])):
        for ancestor in root, Path():
            if training.is_relative_to(ancestor.resolve()):
                parent = ancestor / training.relative_to(ancestor.resolve())
    parent.mkdir(parents=True, exist_ok=True)
    label = storage.format_directory_name(config["name"] if command == "fit" else command)
    name = time.strftime("%Y%m%d-%H%M%S-") + label
    for attempt in itertools.count(1):
        directory = parent / (name if attempt == 1 else f"{name}-{attempt}")
        with suppress(FileExistsError):
            directory.mkdir()
            break
    return directory


def _build_trainer(
    arguments: Mapping[str, Any], callbacks: list[Callback] | None, directory: Path
) -> Trainer:
    callbacks = list_callbacks(arguments) if callbacks is None else callbacks
    overrides = {"logger": False, "callbacks": [*callbacks, _StopEvaluationOnSigterm()]}
    if SLURMEnvironment.detect():  # Lightning resumes any requeued job's checkpoint in its root
        overrides["default_root_dir"] = directory / storage.CHECKPOINT_DIRECTORY
    arguments = {**arguments, **overrides}
    return Trainer(**arguments | select_progress_arguments(arguments))


def _build_loggers(run: Run, configured: Logger | list[Logger] | bool | None) -> list[Logger]:
    loggers: list[Logger] = []
    if configured is not False and not (run.trainer.barebones or run.trainer.fast_dev_run):  # type: ignore[attr-defined]
        loggers.append(csv_logger := CSVLogger(run.directory, name="", version=""))
        csv_logger.experiment  # noqa: B018  (created now, as it warns if the directory has files)
    if not isinstance(configured, bool | None):
        loggers += [configured] if isinstance(configured, Logger) else configured
    return loggers


def _attach_wandb(run: Run, session: WandbSession) -> None:
    """Start a W&B run, or continue that of the training which is resumed or scored."""
    if session.logger is None:
        run_id, config, job_type = None, run.config, run.command
        if run.is_writer and (training := _find_continued_training(run)):
            run_id, job_type = read_run_id(training), "fit"
            config = config if run.command == "fit" else load_config(training)
        name = run.config["name"]
        session.start_run(
            run.directory,
            run.is_writer,
            run_id,
            name=name if job_type == "fit" else f"{name} {job_type}",
            job_type=job_type,
            config=config,
            **{key: run.config["wandb"][key] for key in ("project", "entity", "group")},
        )
    assert session.logger is not None
    run.wandb_logger = session.logger
    run.trainer.loggers.append(session.logger)
    if run.command == "fit" and run.is_writer:
        run.write_text(RUN_ID_FILE, f"{session.logger.experiment.id}\n")


def _find_continued_training(run: Run) -> Path | None:
    """Return the directory of the training whose W&B run `run` continues, if any.

    A score under another protocol than the training's gets a new W&B run, so it replaces nothing.
    """
    path = run.config["ckpt_path"]
    directory = storage.find_run_directory(path) if path else None
    if directory is None or not read_run_id(directory) or run.command == "validate":
        return None
    if run.evaluation is None:
        return directory
    training = load_run(directory)
    return directory if training and not training.find_overrides(run.evaluation, True) else None


def _remove_partial_line(path: Path) -> None:
    """Truncate a log to its last complete line, as a full disk can interrupt `CSVLogger`."""
    with suppress(FileNotFoundError):
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
