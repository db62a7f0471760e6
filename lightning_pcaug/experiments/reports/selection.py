"""Selects, orders and renames the rows and columns of a comparison, from `[TITLE: ]NAME` texts."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from lightning_pcaug.config.errors import UsageError
from lightning_pcaug.experiments.reports.columns import (
    Column,
    list_columns,
    select_informative_columns,
)
from lightning_pcaug.experiments.results.pooling import Row


class TableLayout(NamedTuple):
    """The columns of a table.

    Attributes:
        columns: The columns of scores.
        label_title: The title of the column of row labels.
        count_title: The title of the column that counts each row's runs; None if it is hidden.
    """

    columns: list[Column]
    label_title: str
    count_title: str | None


def select_rows(rows: Sequence[Row], texts: Iterable[str]) -> dict[str, Row]:
    """Return the rows that `texts` name, by their new labels."""
    rows_by_label, selected = {row.label: row for row in rows}, []
    for text in texts:
        if not (match := _split_title(text, rows_by_label.__contains__)):
            raise UsageError(f"--rows {text!r} names none of the rows: {'; '.join(rows_by_label)}")
        title, label = match
        selected.append((title or label, label))
    for labels in zip(*selected, strict=True):
        _check_unique("--rows", labels)
    return {title: rows_by_label[label] for title, label in selected}


def select_layout(rows: Sequence[Row], texts: Iterable[str]) -> TableLayout:
    """Return the columns that `texts` name. Runs are counted if the rows have unequal numbers."""
    available = list_columns(rows)
    count_name = "runs" if any(row.folds for row in rows) else "seeds"
    titles = {"run": "run", count_name: count_name}
    groups = {"all": available, "default": select_informative_columns(available, rows)}
    for column in available:
        if column.curve:
            groups.setdefault(f"{column.curve.source}corruptions", []).append(column)
    choices = {_normalise_title(name): group for name, group in groups.items()}
    choices |= {name: [] for name in titles}
    for column in available:
        for name in column.title, column.name, column.short_title:
            choices.setdefault(_normalise_title(name), [column])

    columns: list[Column] = []
    shows_count = len({len(row.scores) for row in rows}) > 1
    for text in texts:
        if not (match := _split_title(text, lambda name: _normalise_title(name) in choices)):
            names = "; ".join([*groups, *titles, *(each.short_title for each in available)])
            raise UsageError(f"--columns {text!r} names none of the columns: {names}")
        title, name = match[0], _normalise_title(match[1])
        shows_count |= name in ("all", count_name)
        if title is None:
            columns += [column for column in choices[name] if column not in columns]
        elif name in titles:
            titles[name] = title
        elif len(choices[name]) == 1:
            columns.append(replace(choices[name][0], title=title, is_renamed=True))
        else:
            raise UsageError(f"--columns {text!r} gives one title to several columns")
    if not columns:
        raise UsageError("--columns must name at least one score")
    _check_unique("--columns", [column.title for column in columns])
    return TableLayout(columns, titles["run"], titles[count_name] if shows_count else None)


def _split_title(text: str, is_known: Callable[[str], bool]) -> tuple[str | None, str] | None:
    """Return the title and the known name in `text`, either of which may contain a colon."""
    words = text.split(": ")
    for index in range(len(words)):
        if is_known(name := ": ".join(words[index:])):
            return ": ".join(words[:index]) or None, name
    return None


def _normalise_title(name: str) -> str:
    """Ignore letter case, and let `r2` stand for `R²`."""
    return unicodedata.normalize("NFKC", name).lower()


def _check_unique(flag: str, names: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"{flag} gives {repeated[0]!r} more than once")
