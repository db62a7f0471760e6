"""The line of a table that names its columns."""

import re
from typing import NamedTuple

from lightning_pcaug.data.readers.cells import BLANK_OR_COMMENT, VALUE, Layout, Rows, split_cells
from lightning_pcaug.data.readers.columns import (
    NAME_COLUMNS_HINT,
    XYZ,
    ColumnSelection,
    find_coordinate_names,
)
from lightning_pcaug.data.readers.unnamed import check_column_names


class Header(NamedTuple):
    """A table's header.

    Attributes:
        line_index: The index of its line in the file, from 0.
        separator: What separates its names; None is white space.
        names: One name for each column. They need not include x, y and z.
    """

    line_index: int
    separator: str | None
    names: list[str]


def find_header(preamble: list[str], layout: Layout, selection: ColumnSelection) -> Header | None:
    """Return the last line of ``preamble`` that names x, y and z, or else one of the rows' width.

    A comment may be the header. Raises if the coordinate columns are ambiguous.
    """
    separator, width = layout.separator, layout.width
    other_header, ambiguity = None, None
    for index, line in reversed(list(enumerate(preamble))):
        # Drop a comment mark with its label ("# columns: ") and units in brackets.
        stripped = re.sub(r"^\s*(?://|[#%])+ *(?:[\w ]+: )?|\(.*?\)|\[.*?\]", "", line)
        is_separated = separator is not None and separator in stripped
        names = (
            split_cells(stripped, separator) if is_separated else re.findall(r"[^\s,;]+", stripped)
        )
        # Words between spaces are more likely a title, unless they directly precede the points.
        is_last = index == len(preamble) - 1
        is_row = is_separated or (not separator and is_last and not BLANK_OR_COMMENT.match(line))
        header = Header(index, separator if is_separated else None, [*names, ""][:width])
        if find_coordinate_names(names) is not None:
            # Either the header or the rows may end with a separator.
            unpadded_count = len(names) - (names[-1] == "")
            if width in (len(names), unpadded_count, len(names) + layout.ends_with_separator):
                return header
            if width > 3:
                ambiguity = f"its header {line[:80]!r} has {len(names)} names for {width} columns"
        elif is_row and len(names) == width and all(names[1:]):
            other_header = other_header or header
            if width > 3:
                ambiguity = (
                    ambiguity or f"its header {line[:80]!r} does not say where the coordinates are"
                )
    if ambiguity and not selection.columns:
        raise ValueError(f"is ambiguous: {ambiguity}; {NAME_COLUMNS_HINT}")
    return other_header


def find_numbered_header(
    rows: Rows, separator: str | None, selection: ColumnSelection
) -> Header | None:
    """Return the first of ``rows`` if it is pandas' header of an array, ``0,1,2``.

    It looks like a point. An unnamed index may precede it, and named columns may follow.
    """
    if len(rows) < 2:
        return None
    lines = iter(rows.values())
    first, second = split_cells(next(lines), separator), split_cells(next(lines), separator)
    index = ["index"] if first[0] == "" else []
    cells = first[len(index) :]
    numbered = [cell for cell in cells if VALUE.fullmatch(cell)]
    if len(numbered) < 3 or cells[: len(numbered)] != list(map(str, range(len(numbered)))):
        return None
    if not index and all(cell.lstrip("-").isdigit() for cell in second[: len(numbered)]):
        return None
    words = list(enumerate(first))[len(index) + len(numbered) :]
    if not index and words:  # A word that recurs in its column is the label of a point.
        other_rows = (split_cells(row, separator) for row in list(rows.values())[1:])
        if any(
            word and row[column : column + 1] == [word]
            for row in other_rows
            for column, word in words
        ):
            return None
    names = (
        check_column_names(len(cells), selection.columns)
        if selection.columns
        else [*XYZ, *cells[3:]]
    )
    return Header(next(iter(rows)) - 1, separator, [*index, *names])
