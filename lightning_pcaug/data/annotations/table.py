"""Reading an annotations file as spreadsheets save it: with any separator, below any titles."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lightning_pcaug.data.readers.cells import VALUE
from lightning_pcaug.names import format_names

_SEPARATORS = ";\t|,"
# Titles and notes may precede the header, up to this many rows.
_MAX_HEADER_INDEX = 20

# The cells of each row that is not blank, by its line number.
type Rows = dict[int, list[str]]


class Table(NamedTuple):
    """The rows below a header. Each has one cell, without padding, for each name in ``header``."""

    separator: str
    header: list[str]
    rows: Rows

    def find_column(self, name: str) -> int | None:
        """Return the index of the column ``name``, if there is one. Raises if there are several."""
        indices = _find_columns(self.header, name)
        if len(indices) > 1:
            raise ValueError(f"{len(indices)} columns are named {name!r}; rename all but one")
        return indices[0] if indices else None

    def get_cells(self, name: str) -> dict[int, str]:
        """Return the cells of the column ``name``, by line number."""
        index = _find_columns(self.header, name)[0]
        return {line: row[index] for line, row in self.rows.items()}

    def select_rows(self, lines: Sequence[int]) -> "Table":
        """Return the table with only the rows at these line numbers."""
        return self._replace(rows={line: self.rows[line] for line in lines})


def read_table(path: Path, column_names: Sequence[str]) -> Table:
    """Return the table in the file ``path``, whose header must have each of ``column_names``."""
    try:
        text = unicodedata.normalize("NFC", path.read_text("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f'is not UTF-8 text; save it as "CSV UTF-8" ({error})') from None
    candidates = [
        (separator, line, row)
        for separator in _SEPARATORS
        for line, row in _split_rows(text, separator, _MAX_HEADER_INDEX).items()
    ]
    if not candidates:
        raise ValueError("is empty")

    def rank_header(candidate: tuple[str, int, list[str]]) -> tuple[int, bool, int, int]:
        """A title may contain a column's name and commas too, but has fewer words."""
        separator, line, row = candidate
        found_count = sum(bool(_find_columns(row, name)) for name in column_names)
        has_other_separator = found_count > 0 and len(row) > 1 and separator != ","
        word_count = sum(bool(cell) and not VALUE.fullmatch(cell) for cell in row)
        return found_count, has_other_separator, word_count, -line

    separator, header_line, header = max(candidates, key=rank_header)
    table = Table(separator, header, {})
    if missing := [name for name in column_names if table.find_column(name) is None]:
        raise ValueError(
            f"has no column {format_names(map(repr, missing))}; line {header_line} has "
            f"{format_names(map(repr, header), 20)}. Columns must be named in a header row, and "
            "separated by commas, semicolons or tabs"
        )
    for line, row in _split_rows(text, separator).items():
        if line <= header_line or row == header:
            continue
        # A surplus comma may be a decimal mark, which has shifted the later cells.
        if len(row) > len(header) and (separator == "," or any(row[len(header) :])):
            raise ValueError(
                f"line {line} has {len(row)} cells, and the header has {len(header)}. Quote each "
                f"cell that contains {separator!r}, such as a number with a decimal comma"
            )
        table.rows[line] = (row + [""] * len(header))[: len(header)]
    return table


def _split_rows(text: str, separator: str, max_row_count: int | None = None) -> Rows:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows: Rows = {}
    try:
        for cells in reader:
            if any(row := [cell.strip() for cell in cells]):
                rows[reader.line_num] = row
            if len(rows) == max_row_count:
                break
    except csv.Error as error:
        raise ValueError(f"a quote before line {reader.line_num} is not closed ({error})") from None
    return rows


def _find_columns(header: Sequence[str], name: str) -> list[int]:
    """Return the columns spelled exactly as ``name``, or else up to case and punctuation."""
    exact = [index for index, cell in enumerate(header) if cell == name]
    key, *keys = (re.sub(r"[\W_]", "", text.casefold()) for text in (name, *header))
    return exact or [index for index, each in enumerate(keys) if each == key]
