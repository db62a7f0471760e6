"""Computes each row's mCE against a baseline row: by default `conventional` on the same network."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from lightning_pcaug.config.errors import UsageError
from lightning_pcaug.config.presets import METHOD_KINDS, get_preset_kind
from lightning_pcaug.corruption_error import mean_corruption_error
from lightning_pcaug.experiments.naming import correct_name, list_presets
from lightning_pcaug.experiments.results.pooling import Row, SettingsKeys
from lightning_pcaug.experiments.results.scores import RobustnessProtocol
from lightning_pcaug.serialization.paths import is_within


def match_baseline(baseline: str, labels: Sequence[str]) -> list[str]:
    """Return the labels equal to `baseline`, or else those that contain it as whole words."""
    matches = [label for label in labels if label == baseline] or [
        label for label in labels if f" {baseline} " in f" {label} ".replace("+", " ")
    ]
    if not matches:
        raise UsageError(f"--baseline {baseline!r} names none of the rows: {'; '.join(labels)}")
    return matches


def add_corruption_errors(rows: Sequence[Row], baseline: str | None = None) -> list[Row]:
    """Add an mCE to the scores for which exactly one baseline has the same protocol.

    Returns the baseline rows. If `baseline` matches a single row, that serves every network.
    """
    candidates = _select_baselines([row for row in rows if not row.overrides], baseline)
    keys = SettingsKeys([row.runs[0] for row in rows])

    def compute_network_key(row: Row) -> str | None:
        if baseline is not None and len(candidates) == 1:
            return None
        names = [name for name in row.settings if is_within(name, "model.classifier")]
        return keys.compute_key({name: row.settings[name] for name in names})

    references = defaultdict(list)
    for row in candidates:
        for protocol, averages in _average_corruptions(row).items():
            references[compute_network_key(row), protocol].append(averages)
    for row in rows:
        network = compute_network_key(row)
        for scores in row.scores:
            for protocol, means in scores.corruptions.items():
                if len(found := references[network, protocol]) != 1:
                    continue
                levels = {corruption: [mean] for corruption, mean in means.items()}
                if (error := mean_corruption_error(levels, found[0], protocol.mode)) is not None:
                    scores.values[f"{protocol.source}mCE"] = error
    return candidates


def _select_baselines(rows: Sequence[Row], baseline: str | None) -> list[Row]:
    if baseline is not None:
        labels = set(match_baseline(baseline, [row.label for row in rows]))
        return [row for row in rows if row.label in labels]
    return list(filter(_is_conventional, rows))


def _is_conventional(row: Row) -> bool:
    """Return whether `conventional` is the row's only method, whatever its label."""
    name = correct_name("+".join(row.identity.presets) or row.identity.name, row.settings)
    methods = [preset for preset in list_presets(name) if get_preset_kind(preset) in METHOD_KINDS]
    has_mixer = row.settings.get("model.mixer") or row.settings.get("data.mixer")
    return methods == ["conventional"] and not has_mixer


def _average_corruptions(row: Row) -> dict[RobustnessProtocol, dict[str, list[float]]]:
    """Return, for each protocol, each corruption's mean score over the row's replicates."""
    replicates = defaultdict(list)
    for scores in row.scores:
        for protocol, means in scores.corruptions.items():
            replicates[protocol].append(means)
    return {
        protocol: {name: [fmean(means[name] for means in group)] for name in group[0]}
        for protocol, group in replicates.items()
    }
