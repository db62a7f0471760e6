"""Loads finished runs, and attributes each stored score to the run whose weights it measured."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from lightning_pcaug.config.options import is_mixed_precision
from lightning_pcaug.corruption_error import get_benchmark_scores
from lightning_pcaug.experiments.naming import correct_name
from lightning_pcaug.experiments.results.scores import Scores
from lightning_pcaug.experiments.settings import (
    LOCATION_SETTINGS,
    affects_test,
    flatten_settings,
    list_changed_settings,
)
from lightning_pcaug.experiments.storage import (
    CONFIG_FILE,
    METRICS_FILE,
    SUMMARY_FILE,
    EvaluationIdentity,
    Monitor,
    RunIdentity,
    Settings,
    find_files,
    read_file,
    sort_by_age,
)
from lightning_pcaug.serialization import migrations
from lightning_pcaug.serialization.paths import is_within

_RUN_DIRECTORY_HINT = (
    f"A run directory holds {CONFIG_FILE} and {SUMMARY_FILE}; under your own LightningCLI, the "
    "callback RunRecorder writes that"
)
_EVALUATION_FILES = ("test.json", "robustness.json")


@dataclass
class StoredRun:
    """A finished run.

    Attributes:
        checkpoint: The file name of the checkpoint that the run's own scores are of.
        weights: The digest of that checkpoint's weights.
        validation_size: The number of validation samples, if it is known.
        scores: The scores under the run's own protocol.
        override_scores: The other scores, by their overrides, such as `("model.votes=10",)`.
        late_imports: The file of each of the user's modules that was first imported in `fit`.
        settings: `identity.settings`, with the entries that pooling adds.
    """

    directory: Path
    identity: RunIdentity
    checkpoint: str | None
    weights: str | None
    validation_size: int | None
    scores: Scores
    late_imports: dict[str, str]
    settings: Settings
    override_scores: dict[tuple[str, ...], Scores] = field(default_factory=dict)

    def find_overrides(self, evaluation: EvaluationIdentity, is_nested: bool) -> tuple[str, ...]:
        """Return how `evaluation` differs from this run's own protocol, as `name=value` strings.

        `is_nested` is whether the evaluation is stored inside this run's directory.
        """
        overrides = _compare_identities(self.identity, evaluation)
        if is_nested:
            name = Path(evaluation.checkpoint or "none").name
            if name != self.checkpoint:
                overrides["checkpoint"] = name
            elif self.weights and evaluation.weights and self.weights != evaluation.weights:
                overrides["checkpoint"] = f"another {name}"
        # Scores on ModelNet-C's files have their own columns, so `root` needs no row of its own.
        overrides |= {name: value for name, value in evaluation.options.items() if name != "root"}
        return tuple(f"{name}={value}" for name, value in overrides.items())


def _compare_identities(run: RunIdentity, evaluation: EvaluationIdentity) -> Settings:
    """Return the settings and data in which `evaluation` differs from a default test of `run`."""
    changed = list_changed_settings(
        run.settings | run.replicate, evaluation.settings, evaluation.explicit_settings
    )
    # A LightningCLI with fixed classes saves no class names, so the evaluation has to give them.
    unnamed = {"model", "data"} - run.settings.keys()
    overrides = {n: evaluation.settings[n] for n in changed if affects_test(n) and n not in unnamed}
    if "root" in evaluation.options:  # ModelNet-C's files replace the datamodule
        overrides = {
            name: value for name, value in overrides.items() if not is_within(name, "data")
        }

    precision = evaluation.settings["trainer.precision"]
    is_own_precision = precision == run.settings["trainer.precision"]
    if precision != "32-true" and (is_mixed_precision(precision) or not is_own_precision):
        overrides["trainer.precision"] = precision

    shapes = evaluation.shapes.get("test")
    if shapes and shapes == run.shapes.get("test"):  # the same data, possibly moved
        overrides = {n: value for n, value in overrides.items() if n not in LOCATION_SETTINGS}
    if any(is_within(name, "data") for name in overrides):
        return overrides
    labels = evaluation.split_digests.get(evaluation.split)
    if shapes and shapes != run.shapes.get("test", shapes):
        overrides["test shapes"] = shapes
    elif labels and labels != run.split_digests.get(evaluation.split, labels):
        overrides[f"{evaluation.split} labels"] = labels
    return overrides


def load_runs(directories: Iterable[Path]) -> list[StoredRun]:
    """Return the finished runs at any depth of `directories`, in their order and then by age."""
    runs: dict[Path, StoredRun] = {}
    evaluation_paths: set[Path] = set()
    for directory in directories:
        found = [
            run for path in find_files(directory, SUMMARY_FILE) if (run := load_run(path.parent))
        ]
        paths = [path for name in _EVALUATION_FILES for path in find_files(directory, name)]
        if not found and not paths:
            raise ValueError(f"there is no finished run in {directory}. {_RUN_DIRECTORY_HINT}")
        runs |= {run.directory: run for run in found}
        evaluation_paths.update(paths)
    if not runs:
        raise ValueError(
            f"there is no finished run in these directories, only scores. {_RUN_DIRECTORY_HINT}"
        )
    _attribute_evaluations(runs, sort_by_age(evaluation_paths))
    return list(runs.values())


def _attribute_evaluations(runs: Mapping[Path, StoredRun], paths: Iterable[Path]) -> None:
    """Add each file's scores to the run that contains it, and to the runs with its weights."""
    runs_by_weights: dict[str | None, list[StoredRun]] = defaultdict(list)
    for run in runs.values():
        if run.weights:
            runs_by_weights[run.weights].append(run)
    for path in paths:
        identity, result = _load_evaluation(path)
        parent = runs.get(path.parent) or runs.get(path.parents[1])
        owners = [run for run in runs_by_weights[identity.weights] if run is not parent]
        for run in filter(None, [parent, *owners]):
            overrides = run.find_overrides(identity, is_nested=run is parent)
            scores = (
                run.override_scores.setdefault(overrides, Scores()) if overrides else run.scores
            )
            scores.add_evaluation(result)


def load_run(directory: Path) -> StoredRun | None:
    """Return the finished run in `directory`, without its evaluations, or None if there is none."""
    path = directory / SUMMARY_FILE
    summary = read_file(path) if path.is_file() else None
    if not (isinstance(summary, dict) and {"name", "minutes"} <= summary.keys()):
        return None  # unfinished, or another program's file
    if migrations.is_legacy_run_file(summary, path):
        config = load_config(directory)
        settings = flatten_settings(config)
        preset_name = correct_name(summary["name"], settings)
        summary = migrations.migrate_run_summary(
            summary, config, settings, preset_name, directory / METRICS_FILE
        )
        if summary is None:
            return None
    entries = {each.name: summary[each.name] for each in fields(RunIdentity)}
    for key in "monitor", "primary_metric":
        entries[key] = entries[key] and Monitor(*entries[key])
    identity = RunIdentity(**entries)
    return StoredRun(
        directory,
        identity,
        summary["checkpoint"],
        summary["weights"],
        summary["validation_size"],
        Scores.from_summary(summary),
        summary.get("late_imports", {}),
        dict(identity.settings),
    )


def _load_evaluation(path: Path) -> tuple[EvaluationIdentity, dict[str, Any]]:
    result = read_file(path)
    if migrations.is_legacy_run_file(result, path):
        config = load_config(path.parent)
        result = migrations.migrate_evaluation_result(result, config, flatten_settings(config))
    entries = {each.name: result[each.name] for each in fields(EvaluationIdentity)}
    return EvaluationIdentity(**entries), result


def load_config(directory: Path) -> dict[str, Any]:
    """Return a run directory's config, with the settings that its format implies."""
    return migrations.migrate_run_config(
        read_file(directory / CONFIG_FILE), directory / CONFIG_FILE
    )


def load_scores(directory: Path) -> dict[str, float]:
    """Return the scores that one command wrote to `directory`."""
    run = load_run(directory)
    scores = run.scores if run else Scores()
    for path in (directory / name for name in _EVALUATION_FILES):
        if path.is_file():
            scores.add_evaluation(read_file(path))
    return scores.values


def find_robustness_result(directory: Path, protocol: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of a `robustness.json` under `directory`, or `{}` if there is none.

    In order of priority, it has the benchmark's corruptions, has this `protocol`, is of the run's
    own model, and is the newest.
    """
    run = load_run(directory.resolve())

    def get_priority(path: Path) -> tuple[bool, ...]:
        identity, result = _load_evaluation(path)
        overrides = run.find_overrides(identity, path.parents[1] == run.directory) if run else ()
        is_own_model = not any(name.startswith(("checkpoint", "model.")) for name in overrides)
        has_benchmark = bool(get_benchmark_scores(result))
        return has_benchmark, result.get("protocol") == protocol, is_own_model

    paths = find_files(directory, "robustness.json")
    return read_file(max(reversed(paths), key=get_priority)) if paths else {}
