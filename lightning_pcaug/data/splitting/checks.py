"""Validation of the arguments of a split, and of the rows that it has assigned."""

import warnings
from collections.abc import Sequence

import numpy as np

from lightning_pcaug.data.shapes import Shapes
from lightning_pcaug.names import format_names

KEEP_DUPLICATES_HINT = "set keep_split_duplicates=True to keep them in both splits"


def check_fold_arguments(num_folds: int | None, fold_index: int) -> None:
    """Raise unless ``fold_index`` is one of at least two folds, or is 0 without folds."""
    if num_folds is not None and num_folds < 2:
        raise ValueError(f"num_folds must be at least 2, got {num_folds}")
    if not 0 <= fold_index < (num_folds or 1):
        raise ValueError(
            f"fold_index must be from 0 to num_folds - 1, got {fold_index} with "
            f"num_folds={num_folds}"
        )


def check_subset_arguments(train_fraction: float, shots_per_class: int | None) -> None:
    """Raise unless at most one argument selects a subset of the training split."""
    if not 0 < train_fraction <= 1:
        raise ValueError(f"train_fraction must be above 0 and at most 1, got {train_fraction}")
    if shots_per_class is not None and (shots_per_class < 1 or train_fraction < 1):
        raise ValueError(
            "shots_per_class must be at least 1 and excludes train_fraction, got "
            f"{shots_per_class} with train_fraction={train_fraction}"
        )


def check_groups(shapes: Shapes, split_rows: Sequence[np.ndarray]) -> None:
    """Raise if two splits have a group in common, as those that a data set gives may."""
    if shapes.groups is None:
        return
    groups = np.concatenate([np.unique(shapes.groups[rows]) for rows in split_rows])
    names, split_counts = np.unique(groups, return_counts=True)
    if len(shared := names[split_counts > 1]):
        raise ValueError(
            f"{len(shared)} group(s) have shapes in two of the data set's own splits "
            f"({format_names(shared)}). Move each group into one split, or remove the splits so "
            "that they are drawn"
        )


def check_shot_count(shapes: Shapes, training_rows: np.ndarray, shots_per_class: int) -> None:
    """Raise if a class has fewer than ``shots_per_class`` of the ``training_rows``."""
    labels = shapes.labels
    counts = np.bincount(labels[training_rows], minlength=labels.max() + 1)[labels]
    if len(training_rows) and counts.min() < shots_per_class:
        raise ValueError(
            f"shots_per_class is {shots_per_class}, but the class of "
            f"{shapes.format_sources(counts.argmin(keepdims=True))} has only {counts.min()} "
            "training shape(s)"
        )


def check_classes_remain(shapes: Shapes, training_rows: np.ndarray) -> None:
    """Raise if removing duplicates has left a class without training shapes."""
    is_lost = shapes.is_training & _find_untrained_shapes(shapes, training_rows)
    if is_lost.any():
        raise ValueError(
            "a class has nothing to train on, since other splits hold all its training shapes "
            f"({shapes.format_sources(np.flatnonzero(is_lost))}); {KEEP_DUPLICATES_HINT}"
        )


def warn_untrained_classes(shapes: Shapes, training_rows: np.ndarray, fold_index: int) -> None:
    """Warn if the fold holds all shapes of a class, as it does if they are one group."""
    if len(rows := np.flatnonzero(_find_untrained_shapes(shapes, training_rows))):
        warnings.warn(
            f"fold {fold_index} holds every shape of a class ({shapes.format_sources(rows)}), so "
            "that class is scored but not trained on",
            stacklevel=2,
        )


def _find_untrained_shapes(shapes: Shapes, training_rows: np.ndarray) -> np.ndarray:
    """Return a ``[S]`` mask of the shapes whose class has none of the ``training_rows``."""
    return ~np.isin(shapes.strata, shapes.strata[training_rows])
