"""One W&B run for each training, which its resumed runs and its evaluations continue."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import WandbLogger

# The id is in the run directory and not in the checkpoint, which must not decide where logs go.
RUN_ID_FILE = "wandb_id.txt"


class WandbSession:
    """Holds at most one W&B run. `logger` is None until `start_run` is called."""

    def __init__(self) -> None:
        self.logger: WandbLogger | None = None
        self._is_writer = False

    def start_run(
        self, directory: Path, is_writer: bool, run_id: str | None, **options: Any
    ) -> None:
        """Create `logger`.

        Args:
            directory: Where W&B writes its files.
            is_writer: Whether this is the process of rank zero.
            run_id: A run to continue. The variable `WANDB_RUN_ID` takes precedence.
            **options: Arguments of `wandb.init`.
        """
        if is_writer and "WANDB_MODE" not in os.environ and not is_logged_in():
            options["mode"] = "offline"
        run_id = os.environ.get("WANDB_RUN_ID", run_id)
        # W&B's service may have started in another working directory.
        self.logger = WandbLogger(save_dir=directory.resolve(), id=run_id, **options)
        self._is_writer = is_writer

    def finish_run(self, exit_code: int) -> None:
        if self.logger and self._is_writer:
            experiment = self.logger.experiment
            is_offline, directory = experiment.offline, Path(experiment.dir).parent
            experiment.finish(exit_code=exit_code)
            if is_offline:
                command = f"wandb login && wandb sync {shlex.quote(str(directory))}"
                print(f"W&B ran offline. To upload the run: {command}", flush=True)


_current_session: ContextVar[WandbSession | None] = ContextVar("wandb_session", default=None)


@contextmanager
def open_wandb_session() -> Iterator[WandbSession]:
    """Yield a session whose run is finished on exit. Nested calls share the outermost session."""
    if session := _current_session.get():
        yield session
        return
    session, exit_code = WandbSession(), 1
    token = _current_session.set(session)
    try:
        yield session
        exit_code = 0
    finally:
        _current_session.reset(token)
        session.finish_run(exit_code)


def is_logged_in() -> bool:
    """Return whether W&B has an API key, without prompting for one."""
    import wandb

    return wandb.login(prompt=False, verify=False)


def read_run_id(run_directory: Path) -> str | None:
    """Return the id of the W&B run that logged the training in `run_directory`, if any."""
    path = run_directory / RUN_ID_FILE
    return path.read_text().strip() if path.is_file() else None
