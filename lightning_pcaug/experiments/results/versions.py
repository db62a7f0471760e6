"""Separates runs whose settings are equal but whose data or code is not, by stored digests."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from lightning_pcaug.experiments.results.loading import StoredRun
from lightning_pcaug.experiments.settings import LOCATION_SETTINGS
from lightning_pcaug.experiments.storage import compute_digest
from lightning_pcaug.serialization.paths import is_within


def number_data_versions(runs: Sequence[StoredRun]) -> None:
    """Give moved data its first location, and set `data.version` if any data has changed."""
    runs = [run for run in runs if run.identity.shapes]
    contents = _compute_content_keys(runs)
    for name in LOCATION_SETTINGS:
        path_by_content: dict[str, object] = {}
        first_paths: dict[object, object] = {}
        for run, content in zip(runs, contents, strict=True):
            if path := run.settings.get(name):
                content_path = path_by_content.setdefault(content, first_paths.get(path, path))
                run.settings[name] = first_paths.setdefault(path, content_path)

    versions_by_settings: dict[str, dict[str, int]] = defaultdict(dict)
    numbers = []
    for run, content in zip(runs, contents, strict=True):
        settings = run.settings | run.identity.replicate
        data_settings = {name: value for name, value in settings.items() if is_within(name, "data")}
        versions = versions_by_settings[compute_digest(data_settings)]
        numbers.append(versions.setdefault(content, len(versions) + 1))
    if any(number > 1 for number in numbers):
        for run, number in zip(runs, numbers, strict=True):
            run.settings["data.version"] = number


def _compute_content_keys(runs: Sequence[StoredRun]) -> list[str]:
    """Return a key for each run's shapes and labels.

    A run without label digests matches the others with its shapes, unless those have more than one
    set of labels.
    """
    shapes = [compute_digest(run.identity.shapes) for run in runs]
    labels = [compute_digest(run.identity.split_digests) for run in runs]
    label_sets = defaultdict(set)
    for run, shape_key, label_key in zip(runs, shapes, labels, strict=True):
        if run.identity.split_digests:
            label_sets[shape_key].add(label_key)
    return [
        shape_key + label_key if len(label_sets[shape_key]) > 1 else shape_key
        for shape_key, label_key in zip(shapes, labels, strict=True)
    ]


def number_code_versions(runs: Sequence[StoredRun]) -> None:
    """Set `code.version` in `runs`, which have equal names and settings, if code separates them.

    A changed module of the user's always does. A change of this package does only if both versions
    trained the same replicate, so that seeds added after an upgrade are still pooled.
    """
    versions: list[dict[str, str]] = []
    numbers, changed_modules = [], set[str]()
    for run in runs:
        changes = [list_changed_modules(version, run.identity.code_digests) for version in versions]
        changed_modules.update(*changes)
        if all(changes):
            versions.append({})
        index = [*changes, []].index([])  # the first version without a changed module
        versions[index] |= run.identity.code_digests
        numbers.append(index + 1)
    replicates = [compute_digest(run.identity.replicate) for run in runs]
    is_retrained = len(set(zip(replicates, numbers, strict=True))) > len(set(replicates))
    if is_retrained or changed_modules - {"lightning_pcaug"}:
        for run, number in zip(runs, numbers, strict=True):
            run.settings["code.version"] = number


def list_changed_modules(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Return the modules that have a digest in both mappings, and a different one in each."""
    return [name for name, digest in new.items() if old.get(name, digest) != digest]
