"""The dotted names of settings, such as `model.mixer.p`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import yaml

Config = dict[str, Any]


def normalise_name(name: str) -> str:
    """Return `name` without its `init_args` and `class_path` segments."""
    segments = name.split(".")
    return ".".join(s for s in segments if s not in ("", "init_args", "class_path"))


def flatten_config(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield `(dotted name, value)` for each setting. A component's value is its class path."""
    for key, value in config.items():
        name = normalise_name(f"{prefix}.{key}")
        if isinstance(value, Mapping):
            yield from flatten_config(value, name)
        else:
            yield name, value


def split_label(text: str) -> tuple[str | None, str]:
    """Split a flag's value of the form `[LABEL: ]TERMS`."""
    match = re.fullmatch(r"(?s)([^=:]+):\s+(.*)", text)
    return (match[1], match[2]) if match else (None, text)


def parse_list(words: Sequence[str], is_free_text: bool = False) -> list[str]:
    """Return the items of a flag's list, which is written as `a b`, `a,b` or `[a,b]`.

    If the items are free text, they may contain commas: a word with a space or `=` is one item,
    unless it is a list in brackets.
    """
    text, *others = words
    if others:
        return list(words)
    with suppress(yaml.YAMLError):
        items = yaml.load(text, yaml.BaseLoader)  # This loader reads every scalar as a string.
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            return items
    if is_free_text and re.search(r"[\s=]", text):
        return [text]
    return [item.strip() for item in text.split(",")]


def get_class_name(class_path: object) -> str:
    """Return the last segment of `class_path`, which all import paths of a class share."""
    return str(class_path).rpartition(".")[2]
