"""The identity of a run or an evaluation: its settings, and digests of code, weights and data."""

import hashlib
import pkgutil
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule

from lightning_pcaug.config.corruptions import ParsedCorruption
from lightning_pcaug.config.names import Config
from lightning_pcaug.data.contract import compute_split_digests, record_split
from lightning_pcaug.experiments.settings import (
    PROTOCOL_OPTIONS,
    REPLICATE_SETTINGS,
    flatten_settings,
)
from lightning_pcaug.experiments.storage import (
    EvaluationIdentity,
    Monitor,
    RunIdentity,
    Settings,
    compute_digest,
    compute_file_digest,
)
from lightning_pcaug.serialization.classes import PACKAGE, get_parameters
from lightning_pcaug.tasks import Task

_INSTALLATION_DIRECTORIES = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
)


# Computed on import, so that it describes the running code if the files are replaced later.
_PACKAGE_DIGEST = compute_digest(
    [version(PACKAGE), sorted(map(compute_file_digest, Path(__file__).parents[1].rglob("*.py")))]
)


def identify_run(
    config: Config,
    module: LightningModule,
    datamodule: LightningDataModule | None,
    monitor: Monitor | None,
    code_digests: dict[str, str],
    presets: Sequence[str] = (),
    history: Sequence[str] = (),
) -> RunIdentity:
    """Return the identity of a training of `module` on `datamodule`, whose data is prepared."""
    settings = flatten_settings(config)
    replicate = {name: settings.pop(name) for name in REPLICATE_SETTINGS if name in settings}
    non_default = flatten_settings(_remove_default_settings(config))
    return RunIdentity(
        name=config.get("name") or "run",
        presets=list(presets),
        settings=settings,
        default_settings=[name for name in settings if name not in non_default],
        replicate=replicate,
        history=list(history),
        monitor=monitor,
        primary_metric=get_primary_metric(module) or monitor,
        code_digests=code_digests,
        shapes=_compute_shape_digests(datamodule),
        split_digests=compute_split_digests(datamodule),
    )


def identify_evaluation(
    config: Config,
    state_dict: Mapping[str, Any],
    datamodule: LightningDataModule | None,
    explicit_settings: Iterable[str] = (),
) -> EvaluationIdentity:
    """Return the identity of an evaluation of the weights `state_dict`.

    Args:
        config: The evaluation's whole config.
        state_dict: The weights.
        datamodule: The data that is scored.
        explicit_settings: The names of the settings that presets, files and flags gave.
    """
    return EvaluationIdentity(
        checkpoint=config.get("ckpt_path"),
        weights=compute_weights_digest(state_dict),
        split=config.get("split", "test"),
        settings=flatten_settings(config),
        explicit_settings=list(explicit_settings),
        options={name: config[name] for name in PROTOCOL_OPTIONS if config.get(name)},
        shapes=_compute_shape_digests(datamodule),
        split_digests=compute_split_digests(datamodule),
    )


def identify_corruptions(corruptions: Mapping[str, ParsedCorruption]) -> dict[str, str]:
    """Return a digest of each corruption's arguments and source; empty for a built-in one."""
    digests = dict.fromkeys(corruptions, "")
    for name, corruption in corruptions.items():
        if corruption.definition:
            path, levels, file = corruption.definition
            digests[name] = compute_digest([path, levels, file and compute_file_digest(file)])
    return digests


def get_primary_metric(module: LightningModule) -> Monitor | None:
    """Return the validation metric of the module's `task`, or None if it has no task."""
    task = getattr(module, "task", None)
    if not isinstance(task, Task):
        return None
    return Monitor(f"val/{task.primary_metric.name}", task.primary_metric.mode)


def find_user_modules(settings: Settings, include_main: bool = False) -> dict[str, Path]:
    """Return the file of each of the user's modules that this process has imported.

    A module is the user's if it is outside the standard library and `site-packages`, or if an
    import path in `settings` names its top-level package. The main script counts only if it is
    named, or with `include_main`.
    """
    import_paths = re.findall(r"\w+(?:\.\w+)+", " ".join(map(str, settings.values())))
    named_packages = {path.partition(".")[0] for path in import_paths}
    if include_main:
        named_packages.add("__main__")
    files = {}
    for name, module in sorted(sys.modules.copy().items()):
        package = name.partition(".")[0]
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if not isinstance(file, str) or package in (PACKAGE, "torch", "lightning"):
            continue
        is_main = package in ("__main__", "__mp_main__")
        is_local = not is_main and not file.startswith(_INSTALLATION_DIRECTORIES)
        if (is_local or package in named_packages) and Path(file).is_file():
            files[name] = Path(file).absolute()
    return files


def compute_code_digests(settings: Settings, include_main: bool = False) -> dict[str, str]:
    """Return a digest of this package and of each of `find_user_modules`, by module name."""
    files = find_user_modules(settings, include_main)
    return {PACKAGE: _PACKAGE_DIGEST} | {name: compute_file_digest(files[name]) for name in files}


def compute_weights_digest(state_dict: Mapping[str, Any]) -> str:
    hasher = hashlib.sha256()
    for value in state_dict.values():
        if isinstance(value, torch.Tensor) and value.numel():
            hasher.update(value.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:16]


def _compute_shape_digests(datamodule: LightningDataModule | None) -> dict[str, str]:
    """Return a digest of each split's shape ids, or `{}` if the datamodule has none."""
    record = record_split(datamodule, None)
    splits = "training", "validation", "test"
    return {split: compute_digest(record[split]) for split in splits} if record else {}


def _remove_default_settings(config: Config) -> Config:
    trainer = {"class_path": "lightning.pytorch.Trainer", "init_args": config["trainer"]}
    reduced = {name: _remove_defaults(value) for name, value in config.items()}
    return reduced | {"trainer": _remove_defaults(trainer)["init_args"]}


def _remove_defaults(value: Any) -> Any:
    """Return `value` without the `init_args`, at any depth, that equal the class's defaults."""
    if isinstance(value, list):
        return [_remove_defaults(item) for item in value]
    if not (isinstance(value, dict) and "class_path" in value):
        return value
    cls = pkgutil.resolve_name(value["class_path"])
    parameters = get_parameters(cls) if isinstance(cls, type) else {}
    arguments = {
        name: _remove_defaults(argument)
        for name, argument in value.get("init_args", {}).items()
        if name not in parameters or not _is_default(argument, parameters[name].default)
    }
    return value | {"init_args": arguments}


def _is_default(argument: object, default: object) -> bool:
    """Compare by `repr`, since `limit_train_batches=1` and `1.0` are different settings."""
    return repr(argument) == repr(list(default) if isinstance(default, tuple) else default)
