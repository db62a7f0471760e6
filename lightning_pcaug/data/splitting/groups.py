"""Dividing groups of shapes, such as sites or patients, between folds or splits.

Groups are few and of unequal sizes, so independent draws would miss the fractions by far. They are
assigned one at a time instead, each where it keeps the classes closest to their fractions.
"""

from collections.abc import Sequence

import numpy as np


def assign_folds(class_counts: np.ndarray, uniform: np.ndarray, num_folds: int) -> np.ndarray:
    """Return each group's fold, ``[G]``. The largest groups are assigned first.

    Args:
        class_counts: ``[G, classes]``, the number of shapes of each group in each class.
        uniform: ``[G]`` pseudorandom numbers, which order groups of equal size.
        num_folds: The number of folds.
    """
    if len(class_counts) < num_folds:
        raise ValueError(
            f"num_folds is {num_folds}, but there are only {len(class_counts)} group(s) or "
            "shape(s) to divide"
        )
    order = np.lexsort((uniform, -class_counts.sum(axis=1)))
    return _assign_groups(class_counts, order, [1 / num_folds] * num_folds)


def select_groups(class_counts: np.ndarray, uniform: np.ndarray, fraction: float) -> np.ndarray:
    """Return a ``[G]`` mask of groups that hold about ``fraction`` of each class.

    It has at least one group, unless every group is the only one with some class.
    """
    order = uniform.argsort()
    is_selected = _assign_groups(class_counts, order, [1 - fraction, fraction]) == 1
    if not is_selected.any():
        is_dispensable = (class_counts < class_counts.sum(axis=0)).all(axis=1)
        is_selected[order[is_dispensable[order]][:1]] = True
    return is_selected


def _assign_groups(
    class_counts: np.ndarray, order: np.ndarray, fractions: Sequence[float]
) -> np.ndarray:
    """Return for each group an index into ``fractions``, by greedily minimizing chi-squared."""
    class_fractions = class_counts / class_counts.sum(axis=0)
    assigned_counts = np.zeros((len(fractions), class_counts.shape[1]))
    indices = np.empty(len(class_counts), dtype=np.int64)
    for group in order:
        costs = (assigned_counts + class_counts[group] / 2) @ class_fractions[group] / fractions
        indices[group] = np.lexsort((assigned_counts.sum(axis=1), costs))[0]
        assigned_counts[indices[group]] += class_counts[group]
    return indices
