"""Calls the functions of `worker` in processes forked from a server that has only done imports.

The imports run once, no run sees another's global state, and CUDA starts after the fork.
"""

import importlib
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Collection, Sequence
from contextlib import suppress
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from lightning_pcaug.config.errors import REPORTED_ERRORS, UsageError
from lightning_pcaug.config.process import use_loader_start_method

# Named and not imported, so that the study's own process does not import torch.
_WORKER_MODULE = f"{__package__}.worker"
# What every run would otherwise import for itself. Torch's optimizers import its compiler.
PRELOADED_MODULES = [
    *(_WORKER_MODULE, "torch._dynamo"),
    *("matplotlib.backends.backend_agg", "h5py", "trimesh"),
]
# The time that a run gets to save its checkpoints when the study is stopped.
SHUTDOWN_TIMEOUT_SECONDS = 30
# The memory that one run is assumed to need, when choosing the number of concurrent runs.
BYTES_PER_RUN = 4 * 2**30


class Slot(NamedTuple):
    """The resources of one of the concurrent runs."""

    thread_count: int
    gpu: str | None


def allocate_slots(
    job_count: int, core_count: int, gpus: Sequence[str], process_count: int | None
) -> list[Slot]:
    """Return a slot for each concurrent run: by default one per GPU, or else one per core."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    default_count = len(gpus) or min(core_count, memory // BYTES_PER_RUN)
    count = max(1, min(process_count or default_count, job_count))
    thread_count = max(1, core_count // count)
    return [Slot(thread_count, gpus[index % len(gpus)] if gpus else None) for index in range(count)]


class WorkerProcess:
    """Runs `worker.<function_name>(*arguments)` in a new process."""

    def __init__(self, function_name: str, *arguments: Any) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED_MODULES)
        _start_server()
        self.connection, sender = context.Pipe(duplex=False)
        self.process = context.Process(
            target=_call_worker, args=(sender, dict(os.environ), function_name, arguments)
        )
        self.process.start()
        sender.close()

    def get_result(self) -> Any:
        """Wait for the process and return the function's result. A failure raises `ValueError`."""
        wait_for_any([self])
        outcome = None
        with self.connection, suppress(EOFError):
            outcome = self.connection.recv() if self.connection.poll() else None
        self.process.join()
        if outcome is None:
            code = self.process.exitcode or 0
            if code < 0:
                raise ValueError(f"its process was killed by {signal.Signals(-code).name}")
            raise ValueError(f"its process exited with {code}")
        result, error = outcome
        if error:
            raise error
        return result


def wait_for_any(workers: Collection[WorkerProcess]) -> WorkerProcess:
    """Wait until one of `workers` has finished, and return it."""
    # A worker's own children may hold its pipe open after it has died, so the sentinel is needed.
    handles: dict[Any, WorkerProcess] = {worker.connection: worker for worker in workers}
    handles |= {worker.process.sentinel: worker for worker in workers}
    return handles[wait(list(handles))[0]]


def stop_workers(workers: Collection[WorkerProcess]) -> None:
    for worker in workers:
        worker.process.terminate()
    deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
    for worker in workers:
        worker.process.join(max(0, deadline - time.monotonic()))
        worker.process.kill()


def _start_server() -> None:
    """Start it without the working directory on its path, where a file could shadow a library."""
    was_set = "PYTHONSAFEPATH" in os.environ
    os.environ.setdefault("PYTHONSAFEPATH", "1")
    forkserver.ensure_running()
    if not was_set:
        del os.environ["PYTHONSAFEPATH"]


def _call_worker(
    sender: Connection, environment: dict[str, str], function_name: str, arguments: Sequence[Any]
) -> None:
    os.environ.update(environment)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        function = getattr(importlib.import_module(_WORKER_MODULE), function_name)
        with use_loader_start_method():
            result = function(*arguments)
        sender.send((result, None))
    except Exception as error:
        is_expected = isinstance(error, REPORTED_ERRORS)
        if function_name == "run_job" or not is_expected:  # a job's stderr is its log
            with suppress(OSError):  # the log may be on a full disk
                traceback.print_exc()
        # A new error is sent, since the original may not be picklable.
        text = str(error) if is_expected else f"{type(error).__name__}: {error}"
        error_type = UsageError if isinstance(error, UsageError) else ValueError
        sender.send((None, error_type(text)))


def _exit_with_parent() -> None:
    """Without this, a killed study's runs would still be writing when it is started again."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL)
