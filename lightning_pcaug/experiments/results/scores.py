"""The scores of one run under one protocol, collected from its summary and its evaluations."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from lightning_pcaug.corruption_error import (
    MODELNET_C_FILES,
    PUBLISHED_BASELINE,
    PUBLISHED_DGCNN,
    get_benchmark_scores,
)
from lightning_pcaug.experiments.reports.metrics import Mode, is_fraction
from lightning_pcaug.experiments.storage import compute_digest

# The clouds that robustness is measured on, as prefixes of the scores' names: the validation split,
# the test split, and the benchmark's own files.
SOURCES = ("val ", "", "ModelNet-C ")


class RobustnessProtocol(NamedTuple):
    """Robustness scores are comparable if these are equal. `digest` is of the corrupted clouds."""

    source: str
    digest: str
    metric: str
    mode: Mode


class CurveKey(NamedTuple):
    """Identifies scores under one corruption. `definition` is a digest; empty if it is built in."""

    source: str
    corruption: str
    definition: str
    metric: str
    mode: Mode


@dataclass
class Scores:
    """Scores by name, such as `best val/accuracy`, `test/accuracy` or `drop/100`.

    Attributes:
        corruptions: The mean score under each of the benchmark's corruptions, for each protocol.
        curves: For each corruption, the clean score and then the score at each severity level.
        completed: `"test"` if there is a test, and each `drop/<count>` with its source's prefix.
    """

    values: dict[str, float] = field(default_factory=dict)
    corruptions: dict[RobustnessProtocol, dict[str, float]] = field(default_factory=dict)
    curves: dict[CurveKey, list[float]] = field(default_factory=dict)
    completed: set[str] = field(default_factory=set)

    @classmethod
    def from_summary(cls, summary: Mapping[str, Any]) -> "Scores":
        best = {f"best {name}": value for name, value in summary["best"].items()}
        return cls(_select_metrics(summary) | best)

    def add_evaluation(self, result: Mapping[str, Any]) -> None:
        """Add the content of a `test.json` or a `robustness.json`."""
        if "corruptions" in result:
            self._add_robustness(result)
        else:
            self.values |= prefix_test_metrics(_select_metrics(result))
            self.completed.add("test")

    def has_robustness(
        self, source: str, definitions: Mapping[str, str], drop_counts: Iterable[int]
    ) -> bool:
        """Return whether the corruptions with these `definitions`, and the drops, were scored."""
        scored = {key.corruption: key.definition for key in self.curves if key.source == source}
        has_benchmark = any(protocol.source == source for protocol in self.corruptions)
        if has_benchmark and definitions.keys() >= PUBLISHED_DGCNN.keys():
            scored |= dict.fromkeys(PUBLISHED_DGCNN, "")  # The task may have skipped some.
        drops = {f"{source}drop/{count}" for count in drop_counts}
        return definitions.items() <= scored.items() and drops <= self.completed

    def _add_robustness(self, result: Mapping[str, Any]) -> None:
        is_modelnet_c = result["protocol"].get("corruption_seed") == MODELNET_C_FILES
        source = get_source(result.get("split", "test"), is_modelnet_c)
        metric, mode = result.get("measure", "accuracy"), result.get("measure_mode", "max")
        corruptions = result["corruptions"]
        # A later result replaces an earlier one of the same name, whatever its definition.
        self.curves = {
            key: curve
            for key, curve in self.curves.items()
            if key.source != source or key.corruption not in corruptions
        }
        for name, levels in corruptions.items():
            key = CurveKey(source, name, result.get("definitions", {}).get(name, ""), metric, mode)
            self.curves[key] = [result["clean"], *levels]
        values = {f"{source}drop/{n}": value for n, value in result["saliency_drop"].items()}
        self.completed.update(values)
        if benchmark := get_benchmark_scores(result):
            protocol = RobustnessProtocol(source, compute_digest(result["protocol"]), metric, mode)
            self.corruptions[protocol] = {name: fmean(benchmark[name]) for name in benchmark}
            values[f"{source}corrupted"] = result["corrupted"]
        self.values |= {format_robustness_name(name, metric): values[name] for name in values}
        if (error := result.get("mCE", {}).get(PUBLISHED_BASELINE)) is not None:
            self.values[f"{source}published mCE"] = error


def _select_metrics(content: Mapping[str, Any]) -> dict[str, float]:
    return {
        name: value
        for name, value in content.items()
        if isinstance(value, int | float) and name not in ("format_version", "validation_size")
    }


def prefix_test_metrics(metrics: Mapping[str, float]) -> dict[str, float]:
    """Prefix `test/` where a name does not start with `test`, so that it hides no other metric."""
    return {
        name if name.startswith("test") else f"test/{name}": value
        for name, value in metrics.items()
    }


def get_source(split: str, is_modelnet_c: bool) -> str:
    """Return the one of `SOURCES` for robustness results on `split`."""
    validation, test, modelnet_c = SOURCES
    if is_modelnet_c:
        return modelnet_c
    return test if split == "test" else validation


def format_robustness_name(name: str, metric: str) -> str:
    """Append a `metric` that is not a fraction, so that its values have their own column."""
    return name if is_fraction(metric) else f"{name} {metric}"
