"""Checks of new clouds against the ranges of the training split."""

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lightning_pcaug.data.preprocessing.settings import Preprocessing
from lightning_pcaug.data.preprocessing.statistics import Statistics, compute_radii
from lightning_pcaug.data.readers.columns import COLOURS, canonicalise_name

if TYPE_CHECKING:
    from lightning_pcaug.data.shapes import Shapes

# A feature is out of range if more than this fraction of a cloud's points lie outside the
# training range by more than that range's width.
_MAX_FRACTION_OUTSIDE = 0.01
# A radius or a feature that differs from every training cloud's by this factor is in other units.
_UNIT_RATIO = 8
# A radius or a point count that differs by this factor gets a warning.
_WARNING_RATIO = 2


class OutOfRangeError(ValueError):
    """Raised when values are so far outside the training range that they must be in other units.

    Pass `input_scale` to convert them, or `allow_out_of_range=True` to use them as they are.
    """


class Mismatch(NamedTuple):
    """How a cloud differs from the training split. `message` follows the cloud's name."""

    is_error: bool
    message: str


def check_cloud_range(
    settings: Preprocessing, cloud: np.ndarray, size: np.ndarray | None = None
) -> str | None:
    """Compare `Prepared.cloud` and `Prepared.size` with the training split.

    Returns:
        The text of a warning, to follow the file's name, if the file is unlike that split.

    Raises:
        OutOfRangeError: The file is in other units, and `allow_out_of_range` is false.
    """
    if (statistics := settings.statistics) is None:
        return None
    mismatches = [
        *_compare_features(settings, statistics, cloud),
        *_compare_size(settings, statistics, cloud, size),
    ]
    message = "is unlike the training data: " + "; ".join(each.message for each in mismatches)
    if any(each.is_error for each in mismatches) and not settings.allow_out_of_range:
        raise OutOfRangeError(f"{message}; or pass allow_out_of_range=True to use it as it is")
    return message if mismatches else None


def check_split_range(
    settings: Preprocessing, shapes: "Shapes", rows: np.ndarray, split_name: str
) -> None:
    """Warn of shapes that are unlike the training split; raise if most test shapes are errors.

    A few unusual shapes belong in a test split, and validation must not abort a training run.
    """
    if shapes.points.shape[2] < len(settings.channels):
        return
    messages, error_rows = {}, []
    for row in rows.tolist():
        size = None if shapes.sizes is None else shapes.sizes[row]
        try:
            if message := check_cloud_range(settings, shapes.points[row], size):
                messages[row] = message
        except OutOfRangeError as error:
            messages[row] = str(error)
            error_rows.append(row)
    if not messages:
        return
    row = (error_rows or list(messages))[0]
    source = f"shape {row}" if shapes.sources is None else shapes.sources[row]
    message = (
        f"{len(messages)} of {len(rows)} {split_name} shape(s) are outside the training range. "
        f"For example, {source} {messages[row]}"
    )
    if split_name == "test" and 2 * len(error_rows) > len(rows):
        raise OutOfRangeError(message)
    warnings.warn(message, stacklevel=2)


def _compare_features(
    settings: Preprocessing, statistics: Statistics, cloud: np.ndarray
) -> Iterator[Mismatch]:
    for index, name in enumerate(settings.features):
        channel = settings.feature_slice.start + index
        values = cloud[:, channel] * settings.unit_factors[channel]
        low, high = statistics.feature_ranges[index]
        margin = high - low or max(abs(high), 1)
        fraction_outside = np.mean((values < low - margin) | (values > high + margin))
        # Readers scale colours to [0, 1], so small values mean a dark object.
        is_too_small = canonicalise_name(name) not in COLOURS and (
            0 < _UNIT_RATIO * np.abs(values).max() < statistics.min_magnitudes[index]
        )
        if fraction_outside > _MAX_FRACTION_OUTSIDE or is_too_small:
            yield Mismatch(
                True,
                f"its {name} ranges from {values.min():.6g} to {values.max():.6g}, and the "
                f"training split's from {low:.6g} to {high:.6g}. {_describe_conversion(name)}",
            )


def _compare_size(
    settings: Preprocessing, statistics: Statistics, cloud: np.ndarray, size: np.ndarray | None
) -> Iterator[Mismatch]:
    radius, point_count = (np.nan, np.nan) if size is None else size  # NaN compares false
    if _WARNING_RATIO * point_count < statistics.min_point_count:
        yield Mismatch(
            False,
            f"it has {point_count:.0f} point(s), and each training cloud had at least "
            f"{statistics.min_point_count}",
        )
    if statistics.radius_range is None:
        return
    if not settings.normalise:
        radius = compute_radii(cloud[: settings.num_points])
    radius *= settings.unit_factors[0]
    low, high = statistics.radius_range
    if radius > _WARNING_RATIO * high or _WARNING_RATIO * radius < low:
        # Normalised clouds are the same in any unit, so there the ratio proves no error.
        is_other_unit = radius > _UNIT_RATIO * high or _UNIT_RATIO * radius < low
        yield Mismatch(
            bool(is_other_unit) and not settings.normalise,
            f"its radius is {radius:.4g}, and the training split's radii range from {low:.4g} to "
            f"{high:.4g}. Cut a larger scan into tiles of that size. {_describe_conversion('xyz')}",
        )


def _describe_conversion(name: str) -> str:
    return f"To convert other units, pass input_scale={{{name!r}: FACTOR}}, which multiplies {name}"
