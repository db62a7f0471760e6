"""The mean corruption error of ModelNet-C (Ren et al., 2022)."""

from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Any, Literal

# For each corruption, the primary metric at each severity level.
Accuracies = Mapping[str, Sequence[float]]

# DGCNN on ModelNet-C, as the mean over levels.
PUBLISHED_DGCNN: Accuracies = {
    "scale": [0.906],
    "jitter": [0.684],
    "rotate": [0.785],
    "drop_global": [0.752],
    "drop_local": [0.793],
    "add_global": [0.705],
    "add_local": [0.725],
}
PUBLISHED_BASELINE = "the published DGCNN"
# A result has this as its `corruption_seed` if it was measured on the benchmark's own files.
MODELNET_C_FILES = "ModelNet-C's files"


def select_benchmark(accuracies: Accuracies, skipped: Collection[str] = ()) -> Accuracies:
    """Return the benchmark's scores, except those of `skipped`, or none if one is missing."""
    names = [name for name in PUBLISHED_DGCNN if name not in skipped]
    return {name: accuracies[name] for name in names} if accuracies.keys() >= set(names) else {}


def get_benchmark_scores(result: Mapping[str, Any]) -> Accuracies:
    """Return `select_benchmark` of the content of a `robustness.json`."""
    return select_benchmark(result["corruptions"], result.get("protocol", {}).get("skipped", ()))


def mean_corruption_error(
    accuracies: Accuracies, baseline: Accuracies, mode: Literal["max", "min"] = "max"
) -> float | None:
    """Return the mean corruption error (mCE) of ModelNet-C. Lower is better; the baseline has 1.

    For each corruption, the model's error is averaged over the severity levels and divided by the
    baseline's. The mCE is the mean of these ratios. If `baseline` has the benchmark's seven
    corruptions, any others are ignored, so that results stay comparable.

    Args:
        accuracies: The model's scores at each level, by corruption name, as from
            `corruption_accuracies`. Accuracies run from 0 to 1.
        baseline: The scores of a reference model on the same clouds, in the same form.
        mode: "max" if the error is one minus the score; "min" if the scores are errors.

    Returns:
        The mCE, or None if the baseline's error is zero under any corruption.

    Examples:
        >>> import lightning_pcaug as pcaug
        >>> pcaug.mean_corruption_error({"jitter": [1.0, 0.5]}, baseline={"jitter": [0.5, 0.5]})
        0.5
    """

    def compute_error(scores: Sequence[float]) -> float:
        return 1 - fmean(scores) if mode == "max" else fmean(scores)

    baseline = select_benchmark(baseline) or baseline
    errors = [(compute_error(accuracies[name]), compute_error(baseline[name])) for name in baseline]
    if any(baseline_error == 0 for _, baseline_error in errors):
        return None
    return fmean(error / baseline_error for error, baseline_error in errors)
