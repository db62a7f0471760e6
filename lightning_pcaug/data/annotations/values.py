"""Converting the cells of an annotations file to classes, numbers, groups and splits."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from lightning_pcaug.data.annotations.table import Table
from lightning_pcaug.data.loading.listing import SPLITS
from lightning_pcaug.data.readers.cells import VALUE, detect_decimal_mark, parse_number

TargetType = Literal["class", "numeric"]

_MAX_TARGET = float(np.finfo(np.float32).max)
_MISSING = re.compile(r"|#?n/?a|nan", re.I)
_WHOLE_NUMBER = re.compile(r"([-+]?\d+)(?:[.,]0{1,2})?")
_POINT_GROUPED_INTEGER = re.compile(r"[-+]?(?:0|[1-9]\d{0,2}(?:\.\d{3})*)")
_DECIMAL_COMMA_NUMBER = re.compile(r"[-+]?\d+,\d+")


def is_missing(cell: str) -> bool:
    """Return whether ``cell`` is blank, or marks a missing value as Excel, R or NumPy do."""
    return bool(_MISSING.fullmatch(cell))


def infer_target_type(cells: Mapping[int, str]) -> TargetType:
    """Return "numeric" if a number has a fraction, or if too few numbers repeat to be classes."""
    numbers = list(filter(VALUE.fullmatch, cells.values()))
    are_codes = all(map(_WHOLE_NUMBER.fullmatch, numbers)) and 2 * len(set(numbers)) <= len(cells)
    return "class" if are_codes else "numeric"


def parse_classes(cells: Mapping[int, str]) -> tuple[list[str], np.ndarray]:
    """Return the sorted class names, and the index of each cell's class."""
    names = {line: _normalise_name(cell) for line, cell in cells.items()}
    first_lines: dict[str, int] = {}
    for line, name in names.items():
        if name != names[first_line := first_lines.setdefault(name.casefold(), line)]:
            raise ValueError(
                f"the classes {names[first_line]!r} (line {first_line}) and {name!r} (line {line}) "
                "differ only in letter case; use one spelling, or distinct names"
            )
    class_names = sorted(set(names.values()))
    if all(map(str.isdecimal, class_names)):
        class_names.sort(key=int)
    label_by_name = {name: label for label, name in enumerate(class_names)}
    return class_names, np.array([label_by_name[name] for name in names.values()], np.int64)


def parse_targets(table: Table, column_names: Sequence[str]) -> np.ndarray:
    """Return the ``[rows, K]`` float32 values of the named columns."""
    columns = [table.get_cells(name) for name in column_names]
    cells = [cell for column in columns for cell in column.values()]
    decimal_mark = detect_decimal_mark(cells, table.separator)
    if decimal_mark == "." and all(map(_POINT_GROUPED_INTEGER.fullmatch, cells)):
        all_cells = (cell for row in table.rows.values() for cell in row)
        if any(map(_DECIMAL_COMMA_NUMBER.fullmatch, all_cells)):
            raise ValueError(
                "has decimal commas, so the points in the targets may mark thousands; use one "
                "decimal mark throughout, and no thousands marks"
            )
    targets = [
        [_parse_target(cell, decimal_mark, name, line) for line, cell in column.items()]
        for name, column in zip(column_names, columns, strict=True)
    ]
    return np.array(targets, np.float32).T.copy()


def parse_groups(cells: Mapping[int, str]) -> np.ndarray:
    """Return each cell's group. Names that differ only in letter case are one group."""
    for line, cell in cells.items():
        if is_missing(cell):
            raise ValueError(
                f"line {line} has no group. Fill in every row: a merged cell is saved only in "
                "its first row"
            )
    return np.array([_normalise_name(cell).casefold() for cell in cells.values()])


def parse_splits(cells: Mapping[int, str]) -> np.ndarray:
    """Return each cell's split, as a value of `SPLITS`."""
    for line, cell in cells.items():
        if cell.lower() not in SPLITS:
            raise ValueError(
                f"line {line} has the split {cell!r}; use train, val or test, or rename the "
                "column 'split' so that the splits are drawn"
            )
    return np.array([SPLITS[cell.lower()] for cell in cells.values()])


def _normalise_name(cell: str) -> str:
    """Return ``cell`` with single spaces; and 3 for 3.0, as pandas saves a column with gaps."""
    match = _WHOLE_NUMBER.fullmatch(cell)
    return match[1] if match else " ".join(cell.split())


def _parse_target(cell: str, decimal_mark: str | None, column_name: str, line: int) -> float:
    try:
        value = parse_number(cell.replace("\N{MINUS SIGN}", "-"), decimal_mark)
        if "_" in cell or not abs(value) <= _MAX_TARGET:  # `float` reads "1_2" as 12.
            raise ValueError(f"{cell!r} is not a finite number")
    except ValueError as error:
        raise ValueError(
            f"line {line}, column {column_name!r}: {error}. If the column holds classes, pass "
            "target_type='class'"
        ) from None
    return value
