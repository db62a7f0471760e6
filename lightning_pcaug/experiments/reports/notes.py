"""The notes under a comparison's table."""

from collections.abc import Sequence

from lightning_pcaug.experiments.results.labels import describe_other_differences
from lightning_pcaug.experiments.results.pooling import Row
from lightning_pcaug.experiments.results.ranking import summarize_ranking
from lightning_pcaug.experiments.results.scores import SOURCES


def list_notes(
    rows: Sequence[Row], baseline_rows: Sequence[Row], is_baseline_explicit: bool
) -> list[str]:
    """Return what the cells mean, how the rows differ, and their ranking."""
    pooled = [row for row in rows if not row.overrides]
    notes = [_describe_replicates(rows)]
    missing = [row.label for row in rows if not any(row.get_values(f"{s}mCE") for s in SOURCES)]
    if is_baseline_explicit or len(missing) < len(rows):
        notes.append(f"mCE is relative to {'; '.join(row.label for row in baseline_rows)}.")
    if is_baseline_explicit and missing:
        notes[-1] += (
            f" It is missing for {'; '.join(missing)}: it needs robustness results on the same "
            "clouds for the row and for exactly one baseline row, which must make some errors."
        )
    if pooled and (differences := describe_other_differences(pooled)):
        notes.append(f"The rows also differ. {' '.join(differences)}")
    if ranking := summarize_ranking(pooled):
        notes.append(ranking)
    return notes


def _describe_replicates(rows: Sequence[Row]) -> str:
    has_folds, counts = any(row.folds for row in rows), {len(row.scores) for row in rows}
    replicates = "runs, one for each fold and seed" if has_folds else "seeds"
    if counts == {1}:
        sentences = ["Each row is one run."]
    else:
        count = f"{min(counts)} " if len(counts) == 1 else ""
        sentences = [f"Mean ± standard deviation over {count}{replicates}."]
    if duplicate_count := sum(row.duplicate_count for row in rows):
        sentences.append(f"{duplicate_count} run(s) that repeat a seed are left out.")
    for row in (row for row in rows if row.folds):
        fold_count = len({fold.fold_index for fold in row.folds})
        if fold_count < (expected_count := row.settings["data.num_folds"]):
            sentences.append(f"{row.label} has only {fold_count} of {expected_count} folds.")
    return " ".join(sentences)
