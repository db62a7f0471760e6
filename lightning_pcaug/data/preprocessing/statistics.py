"""Statistics of a training split, which scale the network's input and bound its valid range."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from lightning_pcaug.data.preprocessing.settings import Preprocessing

_POINTS_PER_CHUNK = 1 << 18


@dataclass(frozen=True)
class Statistics:
    """Statistics of a training split, after ``input_scale``. All fields are plain data.

    Attributes:
        mean: For each channel, the value that is subtracted from it.
        scale: For each channel, the value that it is then divided by: a feature's standard
            deviation, or the median cloud radius for coordinates that are not normalised.
        feature_ranges: For each feature, its minimum and maximum.
        min_magnitudes: For each feature, the minimum over clouds of its largest absolute value.
        radius_range: The smallest and largest cloud radius in file units; None if size is
            unknown or arbitrary, as for normalised meshes.
        min_point_count: The fewest distinct points in a cloud.
    """

    mean: Sequence[float]
    scale: Sequence[float]
    feature_ranges: Sequence[Sequence[float]]
    min_magnitudes: Sequence[float]
    radius_range: Sequence[float] | None
    min_point_count: int


def compute_statistics(
    settings: "Preprocessing", clouds: np.ndarray, sizes: np.ndarray | None, rows: np.ndarray
) -> Statistics | None:
    """Return the statistics of ``clouds[rows]``, or None if they lack rows or channels.

    Args:
        settings: The settings by which the clouds were prepared.
        clouds: ``[S, P, C]`` unscaled clouds. They are read in chunks, so they may be mapped.
        sizes: ``[S, 2]``, the `Prepared.size` of each, if known.
        rows: The indices of the training split.
    """
    channel_count = len(settings.channels)
    if len(rows) == 0 or clouds.shape[2] < channel_count:
        return None
    units, features = settings.unit_factors, settings.feature_slice
    chunks = np.array_split(
        rows, min(len(rows), 1 + len(rows) * clouds.shape[1] // _POINTS_PER_CHUNK)
    )
    radii, point_counts = np.empty((2, 0)) if sizes is None else sizes[rows].T
    mean, scale = np.zeros(channel_count), np.ones(channel_count)
    if not settings.normalise:
        radii = np.concatenate([compute_radii(clouds[c, : settings.num_points]) for c in chunks])
        scale[:3] = np.median(radii) * units[0] or 1
    ranges, magnitudes = np.empty((0, 2)), np.empty(0)
    if settings.channels[features]:
        summaries = [_summarize_features(clouds[c, :, features] * units[features]) for c in chunks]
        means, variances, minima, maxima = np.concatenate(summaries, axis=1)
        ranges = np.stack([minima.min(axis=0), maxima.max(axis=0)], axis=1)
        magnitudes = np.maximum(-minima, maxima).min(axis=0)
        deviation = np.sqrt(variances.mean(axis=0) + means.var(axis=0))
        mean[features] = means.mean(axis=0)
        scale[features] = np.where(ranges[:, 0] < ranges[:, 1], deviation, 1)
    if not settings.standardise:
        mean[:], scale[:] = 0, 1
    radii = radii[np.isfinite(radii)] * units[0]
    return Statistics(
        mean.tolist(),
        scale.tolist(),
        ranges.tolist(),
        magnitudes.tolist(),
        [float(radii.min()), float(radii.max())] if len(radii) else None,
        int(np.fmin.reduce(point_counts, initial=settings.num_points)),
    )


def compute_radii(clouds: np.ndarray) -> np.ndarray:
    """Return the ``[...]`` radius of each of ``[..., N, 3+]`` clouds, about its mean."""
    xyz = np.array(clouds[..., :3].swapaxes(-1, -2), dtype=np.float64, order="C")
    xyz -= xyz.mean(axis=-1, keepdims=True)
    return np.sqrt(np.einsum("...ij,...ij->...j", xyz, xyz).max(axis=-1))


def _summarize_features(features: np.ndarray) -> np.ndarray:
    """Return the ``[4, S, K]`` mean, variance, minimum and maximum of ``[S, P, K]`` features."""
    planes = np.ascontiguousarray(features.swapaxes(1, 2))
    return np.stack([reduce(planes, axis=2) for reduce in (np.mean, np.var, np.min, np.max)])
