"""The files of a run directory, and the identities that they store. Imports no torch."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml

from lightning_pcaug.atomic import replace_file

CONFIG_FILE = "config.yaml"
SUMMARY_FILE = "summary.json"
METRICS_FILE = "metrics.csv"
CHECKPOINT_DIRECTORY = "checkpoints"

# Values by command-line name, such as {"model.mixer": "PointCutMix", "model.mixer.p": 0.5}.
Settings = dict[str, Any]


class Monitor(NamedTuple):
    """A logged metric, and whether its best value is the minimum or the maximum."""

    name: str
    mode: Literal["min", "max"]


@dataclass(frozen=True)
class RunIdentity:
    """What a training ran with. Each field is an entry of its `summary.json`.

    Attributes:
        name: The label in comparisons.
        presets: The presets that the run was started with.
        settings: The settings that affect training, except those in `replicate`.
        default_settings: The names of the `settings` that equal their class's default.
        replicate: The settings that differ between the runs of one row: the seeds and the fold.
        history: The values that settings had before the run was resumed, as `name=value`.
        monitor: The metric that selects the best checkpoint.
        primary_metric: The validation metric of the module's task, or else `monitor`.
        code_digests: See `identity.compute_code_digests`.
        shapes: A digest of each split's shapes. Empty if the datamodule supplies none.
        split_digests: A digest of each split's shapes and labels. May be empty likewise.
    """

    name: str
    presets: list[str]
    settings: Settings
    default_settings: list[str]
    replicate: Settings
    history: list[str]
    monitor: Monitor | None
    primary_metric: Monitor | None
    code_digests: dict[str, str]
    shapes: dict[str, str]
    split_digests: dict[str, str]


@dataclass(frozen=True)
class EvaluationIdentity:
    """What a score was measured with. Each field is an entry of the JSON file of the scores.

    Attributes:
        checkpoint: The path of the checkpoint, if one was loaded.
        weights: A digest of the weights. None in format 1.
        split: The split that was scored.
        settings: As `RunIdentity.settings`, with those of `RunIdentity.replicate`.
        explicit_settings: The names of the settings that presets, files and flags gave.
        options: The options of `robustness` that change its protocol and are not at their default.
        shapes: As in `RunIdentity`.
        split_digests: As in `RunIdentity`.
    """

    checkpoint: str | None
    weights: str | None
    split: str
    settings: Settings
    explicit_settings: list[str]
    options: Settings
    shapes: dict[str, str]
    split_digests: dict[str, str]


def compute_digest(value: object) -> str:
    """Return a short hash of JSON data. Stored files contain these, so it must not change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:8]


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def read_file(path: Path) -> Any:
    """Return the content of a JSON or YAML file."""
    try:
        if path.suffix == ".json":
            return json.loads(path.read_bytes())
        return yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def write_text(path: Path, text: str) -> None:
    """Replace `path` atomically."""
    with replace_file(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Replace `path` atomically with a JSON object that has one entry per line."""
    entries = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    write_text(path, "{\n" + ",\n".join(entries) + "\n}\n")


def format_directory_name(label: str) -> str:
    return re.sub(r"[^\w+.-]+", "-", label)[:100]


def sort_by_age(paths: Iterable[Path]) -> list[Path]:
    """Sort files of run directories, oldest first.

    The timestamp in the directory's name comes first, because copying changes modification times.
    """

    def get_age(path: Path) -> tuple[list[str], int]:
        return re.findall(r"^\d{8}-\d{6}", path.parent.name), path.stat().st_mtime_ns

    return sorted(paths, key=get_age)


def find_files(directory: Path, name: str) -> list[Path]:
    """Return the files called `name` in run directories at any depth, oldest first."""
    paths = directory.resolve().rglob(name)
    return sort_by_age(path for path in paths if path.with_name(CONFIG_FILE).is_file())


def find_run_directory(checkpoint_path: str | Path) -> Path | None:
    """Return the run directory that contains the checkpoint, if there is one."""
    directory = Path(checkpoint_path).resolve().parent.parent
    return directory if (directory / CONFIG_FILE).is_file() else None
