"""Ranks rows by their validation scores, and tests whether the lead is significant."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

from lightning_pcaug.experiments.reports.metrics import is_accuracy, is_fraction
from lightning_pcaug.experiments.results.pooling import Fold, Row
from lightning_pcaug.experiments.settings import affects_validation_data
from lightning_pcaug.experiments.storage import Monitor

SIGNIFICANCE_LEVEL = 0.05
# These change how a shape becomes a cloud, but not which shapes are in the validation split.
_POINT_SETTINGS = (
    *("data.num_points", "data.pool_points", "data.sampling", "data.normals", "data.features"),
    *("data.normalise", "data.standardise", "data.remove_outliers", "data.noise_classes"),
)


def summarize_ranking(rows: Sequence[Row]) -> str | None:
    """Return a few sentences on the best row, or None if there are not two rows to rank."""
    if len(rows) < 2:
        return None
    if (metric := _select_metric(rows)) is None:
        return "The rows do not monitor one validation metric, so they are not ranked."
    values = {row.label: row.get_values(f"best {metric.name}") for row in rows}
    ranked = [row for row in rows if values[row.label] and math.isfinite(sum(values[row.label]))]
    if len(ranked) < 2:
        return None
    ranked.sort(key=lambda row: fmean(values[row.label]), reverse=metric.mode == "max")
    if not all(_share_validation_split(ranked[0], row) for row in ranked):
        return "The rows were validated on different shapes or labels, so they are not ranked."

    best, second, *_ = labels = [row.label for row in ranked]
    score = fmean(values[best])
    lead = abs(score - fmean(values[second]))
    if is_fraction(metric.name):
        margin = f"{100 * score:.1f}, {100 * lead:.1f} points"
    else:
        margin = f"{score:.4g}, {lead:.3g}"
    text = f"Best on validation: {best}, with {metric.name} {margin} ahead of {second}."
    sample_count = ranked[0].runs[0].validation_size if is_accuracy(metric.name) else None
    resolution = 1 / sample_count if sample_count else 0
    if len(set(ranked[0].folds)) > 1:
        test = "corrected paired t-test over folds"
        fold_count = ranked[0].settings["data.num_folds"]
        first, *others = (_average_by_fold(row, f"best {metric.name}") for row in ranked)
        p_values = [compute_fold_p_value(first, each, fold_count, resolution) for each in others]
    elif min(len(values[best]), len(values[second])) < 2:
        return f"{text} One seed cannot tell a lead from noise."
    else:
        test = "Welch's t-test over seeds"
        p_values = [compute_p_value(values[best], values[name], resolution) for name in labels[1:]]
    test += f", p = {p_values[0]:.2g}"
    if resolution:
        test += f"; one of the {sample_count} validation shapes is {100 * resolution:.2g} points"
    return f"{text} {_describe_significance(dict(zip(labels[1:], p_values, strict=True)), test)}"


def _average_by_fold(row: Row, name: str) -> dict[Fold, float]:
    """Return the score `name` of each fold, as the mean over seeds."""
    values = defaultdict(list)
    for fold, scores in zip(row.folds, row.scores, strict=True):
        if name in scores.values:
            values[fold].append(scores.values[name])
    return {fold: fmean(values[fold]) for fold in values}


def _select_metric(rows: Sequence[Row]) -> Monitor | None:
    """Return the rows' common monitor, or else their common primary metric."""
    monitors = {row.identity.monitor for row in rows}
    if len(monitors) > 1:
        monitors = {row.identity.primary_metric for row in rows}
    return monitors.pop() if len(monitors) == 1 else None


def _describe_significance(p_values: dict[str, float], test: str) -> str:
    """Describe the `p_values` of the best row against each of the others."""
    insignificant = [name for name in p_values if p_values[name] >= SIGNIFICANCE_LEVEL]
    significant = [name for name in p_values if p_values[name] < SIGNIFICANCE_LEVEL]
    if not insignificant:
        return f"The lead is beyond the noise ({test})."
    names = ", ".join(insignificant)
    text = f"The lead is within the noise ({test}): it is not significant against {names}."
    return f"{text} It is significant against {', '.join(significant)}." if significant else text


def _share_validation_split(first: Row, second: Row) -> bool:
    """Return whether both rows have the same folds, and runs with the same validation split."""
    limit = "trainer.limit_val_batches"
    if first.settings.get(limit) != second.settings.get(limit) or {*first.folds} != {*second.folds}:
        return False
    for field in "split_digests", "shapes":
        first_digests, second_digests = (
            {getattr(run.identity, field).get("validation") for run in row.runs}
            for row in (first, second)
        )
        if None not in first_digests | second_digests:
            return not first_digests.isdisjoint(second_digests)
    # Without digests, any other data setting may have changed the split.
    names = (first.settings.keys() & second.settings.keys()).difference(_POINT_SETTINGS)
    if any(first.settings[n] != second.settings[n] for n in filter(affects_validation_data, names)):
        return False
    first_seeds, second_seeds = (
        {run.identity.replicate.get("data.seed") for run in row.runs} for row in (first, second)
    )
    return not first_seeds.isdisjoint(second_seeds)


def compute_p_value(
    first: Sequence[float], second: Sequence[float], metric_resolution: float = 0
) -> float:
    """Return the p-value of Welch's two-sided t-test, or 1 if the variance cannot be estimated.

    Scores that are multiples of `metric_resolution` can be equal by chance, so each standard
    deviation is taken to be at least half of it.
    """
    from scipy.stats import ttest_ind_from_stats  # slow to import

    if min(len(first), len(second)) < 2:
        return 1
    first_std, second_std = (max(stdev(each), metric_resolution / 2) for each in (first, second))
    if first_std == second_std == 0:
        return 1
    statistics = fmean(first), first_std, len(first), fmean(second), second_std, len(second)
    return float(ttest_ind_from_stats(*statistics, equal_var=False).pvalue)


def compute_fold_p_value(
    first: Mapping[Fold, float],
    second: Mapping[Fold, float],
    fold_count: int,
    metric_resolution: float = 0,
) -> float:
    """As `compute_p_value`, but of a paired t-test over the folds of a cross-validation.

    Folds share training shapes, so the variance has the correction of Nadeau and Bengio (2003).
    """
    from scipy.stats import t  # slow to import

    differences = [first[fold] - second[fold] for fold in first.keys() & second.keys()]
    if len(differences) < 2 or not (deviation := max(stdev(differences), metric_resolution / 2)):
        return 1
    standard_error = deviation * math.sqrt(1 / len(differences) + 1 / (fold_count - 1))
    return float(2 * t.sf(abs(fmean(differences)) / standard_error, len(differences) - 1))
