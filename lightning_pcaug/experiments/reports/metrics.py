"""The units and directions of the built-in metrics. Only accuracies and mIoUs are percentages."""

from collections.abc import Mapping
from typing import Literal

Mode = Literal["min", "max"]

_ACCURACIES = ("accuracy", "mean_class_accuracy")
_SEGMENTATION_METRICS = ("instance_miou", "class_miou", "part_miou", "point_accuracy")
# With several targets, all but `nmae` are also logged for each, as in `test/mae/height`.
_REGRESSION_METRICS: dict[str, tuple[str, Mode]] = {
    "mae": ("MAE", "min"),
    "nmae": ("NMAE", "min"),
    "rmse": ("RMSE", "min"),
    "r2": ("R²", "max"),
}


def _get_base_name(name: str) -> str:
    """Return `name` without a prefix such as `val/`, and without a regression target's name."""
    segments = name.split("/")
    return next((each for each in segments[:2] if each in _REGRESSION_METRICS), segments[-1])


def is_accuracy(name: str) -> bool:
    return _get_base_name(name) in _ACCURACIES


def is_fraction(name: str) -> bool:
    """Return whether `name`, with or without a prefix such as `val/`, is an accuracy or an mIoU."""
    return _get_base_name(name) in _ACCURACIES + _SEGMENTATION_METRICS


def get_mode(name: str) -> Mode | None:
    """Return whether the best value of a built-in metric is its minimum or its maximum."""
    if (base_name := _get_base_name(name)) in _REGRESSION_METRICS:
        return _REGRESSION_METRICS[base_name][1]
    return "max" if is_fraction(name) else None


def format_metric_name(name: str) -> str:
    if (base_name := _get_base_name(name)) in _REGRESSION_METRICS:
        title = _REGRESSION_METRICS[base_name][0]
        return " ".join(title if each == base_name else each for each in name.split("/", 2))
    return name.replace("_miou", " mIoU")


def format_metric_value(name: str, value: float) -> str:
    # A segmentation test also logs each score of its sampled points, as `sampled_part_miou`.
    is_percentage = is_fraction(_get_base_name(name).removeprefix("sampled_"))
    return f"{value:.1%}" if is_percentage else f"{value:.4g}"


def format_metric_lines(metrics: Mapping[str, float]) -> str:
    return "\n".join(f"{name}: {format_metric_value(name, x)}" for name, x in metrics.items())
