"""Labels each row with the settings that distinguish it, and lists the remaining differences."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import product
from typing import Any

from lightning_pcaug.config.presets import get_preset_kind
from lightning_pcaug.experiments.naming import COMPONENT_BY_KIND, get_preset_settings, list_presets
from lightning_pcaug.experiments.results.pooling import Row
from lightning_pcaug.experiments.settings import get_parent_classes
from lightning_pcaug.serialization.paths import is_within

# Rows are expected to differ in these components, so such differences are not listed.
_METHOD_COMPONENTS = (
    *("model.transforms", "model.mixer", "model.generator", "model.discriminator"),
    "data.mixer",
)
_ABSENT = object()


def label_rows(rows: Sequence[Row]) -> None:
    """Set each row's `label` to its name and the settings that distinguish it."""
    labeller = _Labeller(rows)
    labels = [labeller.build_label(row) for row in rows]
    counts = Counter(labels)
    for row, label in zip(rows, labels, strict=True):
        row.label = labeller.build_label(row, verbose=True) if counts[label] > 1 else label


class _Labeller:
    """Indexes the rows' settings, so that labelling all rows takes linear time."""

    def __init__(self, rows: Sequence[Row]) -> None:
        settings_by_name = defaultdict(list)
        for row in rows:
            settings_by_name[row.identity.name].append(row.settings)
        # The values of a setting among rows with the same name and the same parent classes.
        self._values: dict[tuple[Any, ...], set[Any]] = defaultdict(set)
        for name, group in settings_by_name.items():
            for setting, settings in product(set().union(*group), group):
                key = name, setting, get_parent_classes(setting, settings)
                self._values[key].add(settings.get(setting, _ABSENT))
        self._varied_components = {
            component
            for component in COMPONENT_BY_KIND.values()
            if len({row.settings.get(component) for row in rows}) > 1
        }

    def build_label(self, row: Row, verbose: bool = False) -> str:
        """Return the name, with the settings that differ among the rows of that name.

        Only if `verbose` does a label show a value of None, or one that other rows merely lack.
        """
        name, settings = row.identity.name, row.settings
        shown = []
        for setting, value in settings.items():
            values = self._values[name, setting, get_parent_classes(setting, settings)]
            is_varied = len(values) - (_ABSENT in values) > 1
            if value is None:
                is_shown = verbose and is_varied
            else:
                is_shown = is_varied or (verbose and _ABSENT in values)
            if is_shown:
                shown.append(setting)
        if row.identity.history:
            shown.append("earlier")
        if row.identity.monitor not in (None, row.identity.primary_metric):
            shown.append("monitor")
        if name == "run" or "+".join(list_presets(name)) == name:
            shown += [c for c in _list_unnamed_components(row) if c in self._varied_components]
        return " ".join([name, *(f"{each}={settings[each]}" for each in dict.fromkeys(shown))])


def _list_unnamed_components(row: Row) -> list[str]:
    """Return the row's components whose class neither its name nor one of its presets gives."""
    name, settings = row.identity.name, row.settings
    named_kinds = set(map(get_preset_kind, list_presets(name)))
    presets = [get_preset_settings(preset) for preset in list_presets(name)]
    return [
        component
        for kind, component in COMPONENT_BY_KIND.items()
        if kind not in named_kinds and settings.get(component) and settings[component] not in name
        if all(settings[component] != preset.get(component) for preset in presets)
    ]


def describe_other_differences(rows: Sequence[Row]) -> list[str]:
    """Return a sentence for each setting that differs between rows and is not in their labels."""
    all_settings = [row.settings | {"data.seed": _format_data_seeds(row)} for row in rows]
    sentences = []
    for name in all_settings[0]:
        is_method = name == "model" or any(is_within(name, each) for each in _METHOD_COMPONENTS)
        if is_method or name == "monitor" or any(name not in each for each in all_settings):
            continue
        is_comparable = len({get_parent_classes(name, each) for each in all_settings}) == 1
        if not is_comparable or all(_is_in_label(name, row) for row in rows):
            continue
        labels = defaultdict(list)
        for row, settings in zip(rows, all_settings, strict=True):
            labels[str(settings[name])].append(row.label)
        *rare_values, common_value = sorted(labels, key=lambda value: len(labels[value]))
        if rare_values:
            listing = "; ".join(f"{value} in {', '.join(labels[value])}" for value in rare_values)
            sentences.append(f"{name} is {listing}; {common_value} in the rest.")
    return sentences


def _format_data_seeds(row: Row) -> str:
    return ",".join(sorted({str(run.identity.replicate.get("data.seed")) for run in row.runs}))


def _is_in_label(name: str, row: Row) -> bool:
    if name == "model.classifier":
        has_preset = "classifier" in map(get_preset_kind, list_presets(row.identity.name))
        return has_preset or str(row.settings[name]) in row.label
    return f"{name}=" in row.label
