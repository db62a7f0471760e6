"""Process-wide settings of the `pcaug` commands. Importing the library changes none of them."""

import atexit
import ctypes
import gc
import importlib
import logging
import multiprocessing
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# Parameters of glibc's `mallopt`.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def import_lightning() -> None:
    """Import torch and Lightning, and exclude their objects from garbage collection.

    They create about a million objects that live until exit. Each full collection would traverse
    all of them, several times during the import alone.
    """
    if "lightning.pytorch" in sys.modules:
        return
    gc.disable()
    try:
        importlib.import_module("lightning.pytorch")
    finally:
        gc.freeze()
        gc.enable()
        # At exit, nanobind extensions such as Triton's would report the frozen objects as leaks.
        atexit.register(gc.unfreeze)


def keep_freed_memory() -> None:
    """Make glibc reuse freed tensor memory, so that a step causes no new page faults."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


@contextmanager
def use_loader_start_method() -> Iterator[None]:
    """Make `fork` the default start method on Linux, and the platform's own elsewhere.

    Under Python 3.14's default, `forkserver`, each `DataLoader` worker imports torch again and
    receives a pickled copy of the data set, in every epoch.
    """
    previous = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else None, force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(previous, force=True)


def suppress_lightning_advice() -> None:
    """Hide Lightning's suggestions, such as more workers for batches that come from one tensor."""
    from lightning.pytorch.utilities import disable_possible_user_warnings

    disable_possible_user_warnings()
    # The first uses deprecated torch classes; the second reports an empty validation split.
    for module in "_pytree", "data":
        warnings.filterwarnings("ignore", module=f"lightning.pytorch.utilities.{module}")
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_is_not_advertisement)


def _is_not_advertisement(record: logging.LogRecord) -> bool:
    return record.funcName not in ("configure_logger", "_maybe_show_litmodels_tip")
