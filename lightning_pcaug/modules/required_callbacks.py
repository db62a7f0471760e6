"""Builds the callbacks that every module adds to its trainer."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback

from lightning_pcaug.callbacks.batch_norm import BatchNormEstimation
from lightning_pcaug.callbacks.cuda_graph import CapturedSteps
from lightning_pcaug.callbacks.data_validation import DataValidation, SegmentationDataValidation
from lightning_pcaug.callbacks.hook_tracking import HookTracking
from lightning_pcaug.callbacks.metric_logging import MetricLogging
from lightning_pcaug.callbacks.reproducibility import Reproducibility
from lightning_pcaug.tasks import Segmentation

if TYPE_CHECKING:
    from lightning_pcaug.modules import ClassificationModule


def build_required_callbacks(
    module: "ClassificationModule", optimization: Callback
) -> list[Callback]:
    """Return the callbacks for one run of `module`, in the order in which they are called."""
    is_segmentation = isinstance(module.task, Segmentation)
    return [
        HookTracking(module),
        Reproducibility(module),
        BatchNormEstimation(module),
        SegmentationDataValidation(module) if is_segmentation else DataValidation(module),
        optimization,
        MetricLogging(module),
        CapturedSteps(module),
    ]


def merge_callbacks(base: Callable[..., Any], override: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an `override` of `configure_callbacks` to include the callbacks that `base` returns."""

    @functools.wraps(override)
    def configure_callbacks(module: "ClassificationModule") -> list[Callback]:
        callbacks = override(module) or []
        callbacks = [callbacks] if isinstance(callbacks, Callback) else list(callbacks)
        present_types = set(map(type, callbacks))
        return [*(c for c in base(module) if type(c) not in present_types), *callbacks]

    return configure_callbacks
