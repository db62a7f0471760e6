"""Builds the corruptions that `--corruptions` names, such as `fog: mine.Fog density=0.1,0.2`."""

import inspect
import pkgutil
import shlex
import sys
from collections.abc import Iterable, Sequence
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from jsonargparse import get_loader

from lightning_pcaug import augment
from lightning_pcaug.config.errors import UsageError
from lightning_pcaug.config.names import split_label
from lightning_pcaug.config.options import BENCHMARK
from lightning_pcaug.evaluation.corruptions import BUILT_IN_CORRUPTIONS, Step, resolve_corruptions


class ParsedCorruption(NamedTuple):
    """A corruption from the command line.

    Attributes:
        steps: One for each severity level.
        definition: The import path, each level's arguments, and the user's source file if any.
            It is None for a built-in corruption.
    """

    steps: Sequence[Step]
    definition: tuple[str, list[dict[str, Any]], Path | None] | None = None


def parse_corruptions(texts: Iterable[str]) -> dict[str, ParsedCorruption]:
    """Return the corruptions by name. Each text is a built-in name or `[NAME: ]PATH [ARG=X...]`."""
    corruptions: dict[str, ParsedCorruption] = {}
    for text in texts:
        if text == BENCHMARK or text in BUILT_IN_CORRUPTIONS:
            names = augment.CORRUPTIONS if text == BENCHMARK else [text]
            entries = [(name, ParsedCorruption(BUILT_IN_CORRUPTIONS[name])) for name in names]
        else:
            try:
                entries = [_parse_corruption(text)]
            except (ValueError, TypeError, yaml.YAMLError) as error:
                raise UsageError(f"--corruptions {text!r}: {error}") from error
        for name, corruption in entries:
            if corruptions.setdefault(name, corruption) != corruption:
                raise UsageError(f"two corruptions are named {name!r}: put 'NAME: ' before one")
    if not corruptions:
        raise UsageError("--corruptions needs at least one corruption")
    return corruptions


def _parse_corruption(text: str) -> tuple[str, ParsedCorruption]:
    label, terms = split_label(text)
    path, *words = shlex.split(terms) or [""]
    target, levels = _import_target(path), _parse_levels(words)
    name = label or path.rpartition(".")[2]
    steps = [_build_step(target, arguments) for arguments in levels]
    resolve_corruptions({name: steps})  # for its errors
    is_from_package = target.__module__.startswith("lightning_pcaug.")
    file = None if is_from_package else getattr(sys.modules[target.__module__], "__file__", None)
    return name, ParsedCorruption(steps, (path, levels, Path(file) if file else None))


def _import_target(path: str) -> Any:
    if "." in path:
        try:
            target = pkgutil.resolve_name(path)
        except (ImportError, AttributeError) as error:
            raise ValueError(f"cannot import {path}: {error}") from error
    else:
        target = getattr(augment, path, None)
    if not callable(target):
        raise ValueError(
            f"expected one of {', '.join([BENCHMARK, *BUILT_IN_CORRUPTIONS])}; or a transform's "
            "class, such as Jitter; or the import path of your class or function, such as mine.Fog"
        )
    return target


def _parse_levels(words: Sequence[str]) -> list[dict[str, Any]]:
    """Return the arguments of each severity level, from words such as `density=0.1,0.2`."""
    values = {}
    for word in words:
        name, _, text = word.partition("=")
        if not text or text.endswith(","):
            raise ValueError(
                f"expected NAME=VALUE or NAME=VALUE,VALUE without spaces, got {word!r}"
            )
        values[name] = get_loader("yaml")(f"[{text}]")  # unlike PyYAML, it reads 1e-3 as a float
    level_count = max(map(len, values.values()), default=1)
    if any(len(items) not in (1, level_count) for items in values.values()):
        raise ValueError(f"each argument must have 1 value, or {level_count}: one for each level")
    return [
        {name: items[level % len(items)] for name, items in values.items()}
        for level in range(level_count)
    ]


def _build_step(target: Any, arguments: dict[str, Any]) -> Step:
    if isinstance(target, type):
        return target(**arguments)
    if not arguments:
        return target
    inspect.signature(target).bind_partial(**arguments)  # raises for a mistyped name
    return update_wrapper(partial(target, **arguments), target)
