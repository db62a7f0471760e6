"""Runs, studies and their comparison. Names load on first use, so `compare` imports no torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_pcaug.experiments.recorder import RunRecorder
    from lightning_pcaug.experiments.reports.comparison import compare_runs

_MODULE_BY_NAME = {"RunRecorder": "recorder", "compare_runs": "reports.comparison"}
__all__ = ["RunRecorder", "compare_runs"]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
