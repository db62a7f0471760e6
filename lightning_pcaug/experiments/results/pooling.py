"""Pools the runs that are replicates of one another into the rows of a comparison."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_pcaug.experiments.results.loading import StoredRun
from lightning_pcaug.experiments.results.scores import Scores
from lightning_pcaug.experiments.results.versions import number_code_versions, number_data_versions
from lightning_pcaug.experiments.settings import get_parent_classes
from lightning_pcaug.experiments.storage import RunIdentity, Settings, compute_digest


class Fold(NamedTuple):
    """A fold of a cross-validation. `data_seed` determines the assignment of shapes to folds."""

    data_seed: int | None
    fold_index: int


@dataclass
class Row:
    """One row of a comparison.

    Attributes:
        runs: One run for each replicate.
        scores: The scores of each of `runs`.
        overrides: How the protocol of `scores` differs from the runs' own; usually empty.
        duplicate_count: The number of further runs that repeat a replicate and are left out.
    """

    label: str
    runs: list[StoredRun]
    scores: list[Scores]
    overrides: tuple[str, ...] = ()
    duplicate_count: int = 0

    @property
    def identity(self) -> RunIdentity:
        return self.runs[0].identity

    @property
    def settings(self) -> Settings:
        return self.runs[0].settings

    @property
    def folds(self) -> list[Fold]:
        """The fold of each of `runs`; empty without cross-validation."""
        if not self.settings.get("data.num_folds"):
            return []
        replicates = (run.identity.replicate for run in self.runs)
        return [Fold(each.get("data.seed"), each.get("data.fold_index", 0)) for each in replicates]

    def get_values(self, name: str) -> list[float]:
        """Return the score `name` of each replicate that has it."""
        return [scores.values[name] for scores in self.scores if name in scores.values]


class SettingsKeys:
    """Computes keys that are equal for equivalent settings.

    A run that predates a setting lacks it, and is equivalent to a run that has it at its default.
    """

    def __init__(self, runs: Sequence[StoredRun]) -> None:
        self._defaults: dict[tuple[Any, ...], Any] = {}
        for identity in (run.identity for run in runs):
            for name in identity.default_settings:
                parents = get_parent_classes(name, identity.settings)
                self._defaults.setdefault((name, parents), identity.settings[name])

    def compute_key(self, settings: Settings) -> str:
        return compute_digest(
            {
                name: value
                for name, value in settings.items()
                if value != self._defaults.get((name, get_parent_classes(name, settings)))
            }
        )


def pool_runs(runs: Sequence[StoredRun]) -> list[Row]:
    """Return a row for each distinct name, settings, data and code. Its label is the name."""
    for run in runs:
        if run.identity.history:
            run.settings["earlier"] = f"({' '.join(run.identity.history)})"
        if monitor := run.identity.monitor:
            run.settings["monitor"] = f"{monitor.mode}({monitor.name})"
    _rename_sampled_scores(runs)
    number_data_versions(runs)
    for group in _group_runs(runs):
        number_code_versions(group)
    return [_build_row(group) for group in _group_runs(runs)]


def list_override_rows(row: Row) -> list[Row]:
    """Return a row for each other protocol under which runs of `row` were scored."""
    runs_by_overrides = defaultdict(list)
    for run in row.runs:
        for overrides in run.override_scores:
            runs_by_overrides[overrides].append(run)
    return [
        Row(
            f"{row.label}, scored with {' '.join(overrides)}",
            runs,
            [run.override_scores[overrides] for run in runs],
            overrides,
        )
        for overrides, runs in runs_by_overrides.items()
    ]


def _group_runs(runs: Sequence[StoredRun]) -> list[list[StoredRun]]:
    keys, groups = SettingsKeys(runs), defaultdict(list)
    for run in runs:
        groups[run.identity.name, keys.compute_key(run.settings)].append(run)
    return list(groups.values())


def _rename_sampled_scores(runs: Sequence[StoredRun]) -> None:
    """Prefix `sampled` to segmentation tests of sampled points, if others scored whole files.

    Only a test of whole files reports `test/sampled_instance_miou` in addition.
    """
    all_values = [
        scores.values
        for run in runs
        if run.settings.get("data.part_labels")
        for scores in (run.scores, *run.override_scores.values())
    ]
    sampled = [values for values in all_values if "test/sampled_instance_miou" not in values]
    if len(sampled) == len(all_values):
        return
    for values in sampled:
        for name in [name for name in values if name.startswith("test/")]:
            values[f"sampled {name}"] = values.pop(name)


def _build_row(group: Sequence[StoredRun]) -> Row:
    """Keep one run for each replicate: the one with the most scores, and of those the newest."""
    runs_by_replicate = defaultdict(list)
    for run in group:
        is_seeded = run.identity.replicate["seed_everything"] is not False
        key = compute_digest(run.identity.replicate) if is_seeded else str(run.directory)
        runs_by_replicate[key].append(run)
    runs = [
        max(duplicates, key=lambda run: (len(run.scores.values), run.directory.name))
        for duplicates in runs_by_replicate.values()
    ]
    scores = [run.scores for run in runs]
    return Row(runs[0].identity.name, runs, scores, duplicate_count=len(group) - len(runs))
