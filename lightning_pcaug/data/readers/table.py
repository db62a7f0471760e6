"""Points as rows of text, as spreadsheets and scanning tools write them.

This module locates the rows, and rejects ambiguous tables.
"""

import re
from contextlib import suppress
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from lightning_pcaug.data.geometry import Geometry
from lightning_pcaug.data.readers.cells import (
    VALUE,
    Layout,
    Rows,
    count_values,
    index_data_rows,
    join_label_blocks,
    split_cells,
)
from lightning_pcaug.data.readers.columns import (
    NAME_COLUMNS_HINT,
    ColumnSelection,
    build_geometry,
    convert_labels,
    find_columns,
    find_coordinate_names,
)
from lightning_pcaug.data.readers.lengths import build_truncation_error
from lightning_pcaug.data.readers.table_header import find_header, find_numbered_header
from lightning_pcaug.data.readers.text import read_text_blocks
from lightning_pcaug.data.readers.unnamed import (
    check_assumed_coordinates,
    check_column_names,
    name_columns,
)

# None is any white space. The comma is last since it can be a decimal mark beside any other.
_SEPARATORS = (";", "\t", "|", None, ",")
_SPACED_NUMBER = re.compile(r"[-+]?\d{1,3}((?:[^\S\t]\d{3})*)(?:[.,]\d+)?")
TABLE_SUFFIXES = (".xyz", ".txt", ".csv", ".tsv", ".pts", ".asc")


def read_table(path: Path, selection: ColumnSelection) -> Geometry:
    """Return the points of a text file with one point per row."""
    return TableReader(path, selection).read_geometry()


class TableReader:
    """One pass over a table. The first block of text determines the attributes.

    Attributes:
        layout: The separator, width and decimal mark of the rows.
        header: The line that names the columns, if there is one.
        names: The name of each column; ``""`` for an unknown one.
        preamble: The lines before the first point.
    """

    def __init__(self, path: Path, selection: ColumnSelection) -> None:
        self._selection = selection
        self._blocks = (
            block.replace("\N{MINUS SIGN}", "-").removesuffix("\n").split("\n")
            for block in read_text_blocks(path)
        )
        lines = next(self._blocks, [])
        rows = index_data_rows(lines, 1)
        separator, width = _find_layout(list(rows.values()))
        start = next(number for number, row in rows.items() if _is_point(row, separator, width))
        rows = {number: row for number, row in rows.items() if number >= start}
        numbered_header = find_numbered_header(rows, separator, selection)
        if numbered_header:
            del rows[start]
        self.preamble = lines[: next(iter(rows)) - 1]
        self.layout = Layout(separator, rows)
        self._first_rows, self._first_lines = rows, lines[len(self.preamble) :]
        self.header = numbered_header or find_header(self.preamble, self.layout, selection)
        if self.header and find_coordinate_names(self.header.names):
            self.names, self._has_assumed_names = self.header.names, False
        else:
            self.names = _name_columns(rows, self.layout, selection)
            self._has_assumed_names = not selection.columns

    def read_geometry(self) -> Geometry:
        """Parse the selected columns of all rows."""
        *numeric_groups, label_indices = find_columns(self.names, self._selection)
        indices = sorted({index for group in numeric_groups for index in group})
        layout, tables, label_blocks = self.layout, [], []
        line_number = len(self.preamble) + 1
        for lines, next_lines in pairwise(chain([self._first_lines], self._blocks, [[]])):
            if (table := layout.parse_numeric(lines)) is not None:
                tables.append(table[:, indices])
                label_blocks += [table[:, index].copy() for index in label_indices]
            elif rows := index_data_rows(lines, line_number):
                _check_no_summary_row(self._first_rows | rows, layout.separator, not next_lines)
                tables.append(layout.parse(rows, indices, not next_lines))
                label_blocks += [layout.get_cells(rows, index) for index in label_indices]
            line_number += len(lines)
        table = np.concatenate(tables)
        tables.clear()
        _check_row_count(self.preamble, len(table))
        names = [self.names[index] for index in indices]
        geometry = build_geometry(names, list(table.T), self._selection._replace(label=None))
        if self._has_assumed_names:
            check_assumed_coordinates(geometry.vertices, self.names)
        if label_blocks:
            return geometry._replace(parts=convert_labels(join_label_blocks(label_blocks))[:, None])
        return geometry


def _name_columns(rows: Rows, layout: Layout, selection: ColumnSelection) -> list[str]:
    """Return the names of columns that no header names."""
    first = split_cells(next(iter(rows.values())), layout.separator)
    if selection.columns:
        ends_with_separator = len(selection.columns) == layout.width - 1 and first[-1] == ""
        return check_column_names(layout.width - ends_with_separator, selection.columns)
    has_only_integers = not any(re.search(r'[."]', row) for row in rows.values())
    if layout.separator == "," and layout.width >= 6 and has_only_integers:
        raise ValueError(
            "is ambiguous: its commas may be separators or decimal marks; "
            f"separate with semicolons, or {NAME_COLUMNS_HINT}"
        )
    numeric = [0, 1, 2, *(index for index in range(3, len(first)) if VALUE.fullmatch(first[index]))]
    sample = np.zeros((0, len(numeric)))
    if len(numeric) >= 6:
        # A bad row is reported when all are parsed, if it is in a column that is needed.
        with suppress(ValueError):
            sample = layout.parse(dict(list(rows.items())[:: 1 + len(rows) // 256]), numeric, False)
    named = dict(zip(numeric, name_columns(sample, selection), strict=True))
    return [named.get(index, "") for index in range(numeric[-1] + 1)]


def _find_layout(lines: list[str]) -> tuple[str | None, int]:
    """Return the separator and the cell count of the last data row; titles come first."""
    for line in reversed(lines):
        _check_thousands_spaces(line)
        for separator in _SEPARATORS:
            cells = split_cells(line, separator)
            if count_values(cells) >= 3 and "," not in cells:
                return separator, len(cells)
    if not lines:
        raise ValueError("holds no points")
    raise ValueError(f"has no row of three numbers x, y, z; its last row is {lines[-1][:80]!r}")


def _check_thousands_spaces(line: str) -> None:
    """Raise if a space in ``line`` may be a thousands mark instead of a separator."""
    for separator in "\t ":
        cells = [cell for cell in line.split(separator) if cell][:3]
        matches = [_SPACED_NUMBER.fullmatch(cell.strip()) for cell in cells]
        if len(cells) == 3 and all(matches) and any(match and match[1] for match in matches):
            raise ValueError(
                f"is ambiguous: the spaces in {line[:80]!r} may mark thousands or separate "
                "columns; use plain numbers"
            )


def _is_point(line: str, separator: str | None, width: int) -> bool:
    cells = split_cells(line, separator)
    starts_with_value, has_width = count_values(cells[:1]) == 1, len(cells) == width
    if count_values(cells) >= 2:
        return starts_with_value or has_width
    # A single integer is the point count.
    return starts_with_value and has_width and not cells[0].isdigit()


def _check_row_count(preamble: list[str], row_count: int) -> None:
    declared_counts = [
        int(match[1]) for line in preamble if (match := re.fullmatch(r"\s*(\d+)[\s,;]*", line))
    ]
    if declared_counts and row_count not in declared_counts:
        if row_count < declared_counts[-1]:
            raise build_truncation_error(f"{declared_counts[-1]} points", row_count)
        raise ValueError(
            f"its header is wrong: it claims {declared_counts[-1]} points, but has {row_count}"
        )


def _check_no_summary_row(rows: Rows, separator: str | None, ends_file: bool) -> None:
    """Raise if the last row has a word where the others have a number, as a row of sums does."""
    *others, last = rows
    starts = (count_values(split_cells(rows[number], separator)[:1]) for number in others)
    label = split_cells(rows[last], separator)[0]
    if ends_file and others and label.isalpha() and not VALUE.fullmatch(label) and all(starts):
        raise ValueError(f"line {last} is labelled {label!r}, unlike the points; remove it")
