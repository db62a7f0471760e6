"""Parsing the lines of a table, with NumPy where every cell is a plain number."""

import csv
import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

# Lines by their number in the file.
Rows = dict[int, str]

_SPREADSHEET_ERROR = r"#(?:N/A|DIV/0!|VALUE!|REF!|NUM!|NAME\?|NULL!)"
# A number or a missing value. A row of these is a point, not a title or a comment.
VALUE = re.compile(
    rf"[-+]?(?:\d+(?:[.,]\d+)*\.?|\.\d+)(?:e[-+]?\d+)?|[-+]?(?:nan|inf|infinity)|n/?a"
    rf"|{_SPREADSHEET_ERROR}",
    re.I,
)
BLANK_OR_COMMENT = re.compile(rf'[\s,;|"]*$|\s*(?://|%|(?!{_SPREADSHEET_ERROR})#)')
_GROUPED_INTEGER = re.compile(r"[-+]?(?:0|[1-9]\d{0,2}(?:,\d{3})*)")
_MISSING_LABEL = re.compile(r"|#?n/?a", re.I)
# Spreadsheet errors, and the accounting notations of a negative number.
_DAMAGED_NUMBER = re.compile(rf"{_SPREADSHEET_ERROR}|\(\d+\)|\d+-")
_NUMBER_STARTS = frozenset("-0123456789")
# The most common width is taken from about this many evenly spaced rows.
_WIDTH_SAMPLE_COUNT = 256
_SWAP_MARKS = str.maketrans(",.", ".,")


def index_data_rows(lines: list[str], start: int) -> Rows:
    """Return the lines that are neither blank nor comments."""
    return {
        index: line
        for index, line in enumerate(lines, start)
        # The first test saves the slower second one for nearly every row of points.
        if line[:1] in _NUMBER_STARTS or not BLANK_OR_COMMENT.match(line)
    }


def split_cells(line: str, separator: str | None) -> list[str]:
    """Return a line's cells, without quotes and padding."""
    return [cell.strip() for cell in _split_line(line, separator)]


def count_values(cells: list[str]) -> int:
    """Count the cells that hold a number or a missing value."""
    return sum(bool(VALUE.fullmatch(cell)) for cell in cells)


def detect_decimal_mark(cells: Sequence[str], separator: str | None) -> str | None:
    """Return the decimal mark of the numbers in ``cells``; None if none of them has one."""
    text = "".join(cells)
    if "," not in text and "." not in text:
        return None
    if separator != ";" and all(map(_GROUPED_INTEGER.fullmatch, cells)):
        raise ValueError(
            "is ambiguous: its commas may mark thousands or decimals; use decimal points"
        )
    return "," if text.count(",") > text.count(".") else "."


def parse_number(cell: str, decimal_mark: str | None) -> float:
    """Return the number in ``cell``. Raises if it has the other mark, or is no number."""
    try:
        return float(cell.translate(_SWAP_MARKS) if decimal_mark == "," else cell)
    except ValueError:
        has_other_mark = VALUE.fullmatch(cell) and re.search("[.,]", cell)
        remedy = "; use one decimal mark throughout, and no thousands marks"
        raise ValueError(f"{cell!r} is not a number{remedy if has_other_mark else ''}") from None


def join_label_blocks(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """Join blocks of labels, each of numbers or of text cells.

    The result is float64 if every cell is a number or is missing. Otherwise it is ``str``, with one
    spelling for each number and ``""`` for a missing label.
    """
    if all(block.dtype.kind == "f" for block in blocks):
        return np.concatenate(blocks)
    indexed_blocks = [np.unique(block, return_inverse=True) for block in blocks]
    parsed = [list(map(_parse_label_cell, cells.tolist())) for cells, _ in indexed_blocks]
    if any(isinstance(label, str) for labels in parsed for label in labels):
        parsed = [list(map(_format_label, labels)) for labels in parsed]
    return np.concatenate(
        [
            np.array(labels)[inverse]
            for labels, (_, inverse) in zip(parsed, indexed_blocks, strict=True)
        ]
    )


def _parse_label_cell(cell: float | str) -> float | str:
    if not isinstance(cell, str):
        return cell
    if _MISSING_LABEL.fullmatch(cell):
        return math.nan
    if _DAMAGED_NUMBER.fullmatch(cell):
        raise ValueError(f"has the label {cell!r}, which is neither a plain number nor a word")
    if VALUE.fullmatch(cell):  # `float` alone would read the word "1_2" as 12.
        with suppress(ValueError):
            return float(cell.replace(",", "."))
    return cell


def _format_label(label: float | str) -> float | str:
    if isinstance(label, str):
        return label
    return "" if math.isnan(label) else f"{label:.15g}"


class Layout:
    """The separator, width and decimal mark that all rows of a file must share."""

    def __init__(self, separator: str | None, rows: Rows) -> None:
        self.separator = separator
        sample = list(rows.values())[:: 1 + len(rows) // _WIDTH_SAMPLE_COUNT]
        widths = Counter(len(_split_line(row, separator)) for row in sample)
        self.width = widths.most_common(1)[0][0]
        self.ends_with_separator = separator is not None and all(
            row.rstrip(" ").endswith(separator) for row in rows.values()
        )
        # Unknown until a number with a fraction has been read.
        self.decimal_mark: str | None = None

    def parse_numeric(self, lines: list[str]) -> np.ndarray | None:
        """Return all columns if every cell is a plain number, and None otherwise."""
        if self.decimal_mark != "," and any(map(str.strip, lines)):
            with suppress(ValueError):
                table = np.loadtxt(lines, delimiter=self.separator, comments=None, ndmin=2)
                if table.shape[1] == self.width:
                    return self._detect_decimal_point(table)
        return None

    def parse(self, rows: Rows, columns: list[int], ends_file: bool) -> np.ndarray:
        """Return the ``columns`` of ``rows``, or raise with the invalid line and value."""
        if (table := self.parse_numeric(list(rows.values()))) is not None:
            return table[:, columns]
        self._check_widths(rows, ends_file)
        if self.decimal_mark != ",":
            with suppress(ValueError):
                table = np.loadtxt(
                    rows.values(),
                    delimiter=self.separator,
                    usecols=columns,
                    comments=None,
                    quotechar='"',
                    ndmin=2,
                )
                return self._detect_decimal_point(table)
        return self._parse_cell_by_cell(rows, columns)

    def get_cells(self, rows: Rows, index: int) -> np.ndarray:
        """Return the text of the column ``index`` of ``rows``, without quotes and padding."""
        return np.array([_split_line(row, self.separator)[index].strip() for row in rows.values()])

    def _detect_decimal_point(self, table: np.ndarray) -> np.ndarray:
        if self.decimal_mark is None and (np.modf(table)[0] != 0)[np.isfinite(table)].any():
            self.decimal_mark = "."
        return table

    def _check_widths(self, rows: Rows, ends_file: bool) -> None:
        for number, row in rows.items():
            if (width := len(_split_line(row, self.separator))) != self.width:
                is_short = width < self.width and re.search(r"^\W*\d", row)
                is_truncated = ends_file and number == max(rows) and is_short
                raise ValueError(
                    f"is {'truncated' if is_truncated else 'uneven'}: line {number} "
                    f"({row[:80]!r}) has {width} column(s) where others have {self.width}"
                )

    def _parse_cell_by_cell(self, rows: Rows, columns: list[int]) -> np.ndarray:
        """Read decimal commas, and rows left empty where there was no return."""
        cells = []
        for row in rows.values():
            split = split_cells(row, self.separator)
            selected = [split[column] for column in columns]
            cells += selected if any(selected) else ["nan"] * len(columns)
        self.decimal_mark = self.decimal_mark or detect_decimal_mark(cells, self.separator)
        values = np.empty(len(cells))
        for index, cell in enumerate(cells):
            try:
                values[index] = parse_number(cell, self.decimal_mark)
            except ValueError as error:
                row_index, column = divmod(index, len(columns))
                raise ValueError(
                    f"line {list(rows)[row_index]}, column {columns[column] + 1}: {error}"
                ) from None
        return values.reshape(len(rows), len(columns))


def _split_line(line: str, separator: str | None) -> list[str]:
    if '"' not in line:
        return line.split(separator)
    line = line if separator else " ".join(line.split())
    return next(csv.reader([line], delimiter=separator or " ", skipinitialspace=True))
