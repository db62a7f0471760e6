"""A text table with added columns."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from lightning_pcaug.data.readers.cells import BLANK_OR_COMMENT, Layout, split_cells
from lightning_pcaug.data.readers.columns import ColumnSelection
from lightning_pcaug.data.readers.table import TableReader
from lightning_pcaug.data.readers.table_header import Header
from lightning_pcaug.data.writers.new_columns import NewColumns, copy_lines, extend_line
from lightning_pcaug.names import escape_formula


def write_table(
    source: Path, stream: BinaryIO, columns: NewColumns, selection: ColumnSelection
) -> list[str]:
    """Copy every line, and extend the header and the points in the table's own notation."""
    table = TableReader(source, selection)
    # Parsing all rows also determines the decimal mark.
    columns.check_row_count(len(table.read_geometry().vertices))
    header, layout = table.header, table.layout
    names = columns.choose_names([*table.names, *(header.names if header else ())])
    new_rows = _format_rows(columns, layout)
    adds_only_ascii = all(word.isascii() for word in columns.words)
    with source.open("rb") as file:
        offset = len(codecs.BOM_UTF8) if file.read(3) == codecs.BOM_UTF8 else 0
    # Spreadsheets need the byte-order mark to read text that is not ASCII.
    if offset or (not adds_only_ascii and source.suffix.lower() == ".csv"):
        stream.write(codecs.BOM_UTF8)
    errors = "surrogateescape" if adds_only_ascii else "strict"
    try:
        with copy_lines(source, stream, offset, errors) as (lines, output):
            for index, line in enumerate(lines):
                if header and index == header.line_index:
                    line = _extend_header(line, header, names)
                elif index >= len(table.preamble) and not BLANK_OR_COMMENT.match(line):
                    line = extend_line(line, layout.separator, next(new_rows))
                output.write(line)
    except UnicodeDecodeError:
        raise ValueError("is not UTF-8, which the new columns need; save it as UTF-8") from None
    return names


def _format_rows(columns: NewColumns, layout: Layout) -> Iterator[list[str]]:
    """Yield the new cells of each row. A word is escaped as text, and a number never is."""
    separator = layout.separator
    escaped_words = {word: _quote_cell(escape_formula(word), separator) for word in columns.words}
    is_text = [array.dtype.kind == "U" for array in columns.arrays]
    quote = '"' if separator == layout.decimal_mark == "," else ""
    for cells in columns.format_rows(layout.decimal_mark or "."):
        yield [
            escaped_words[cell] if is_word else f"{quote}{cell}{quote}"
            for cell, is_word in zip(cells, is_text, strict=True)
        ]


def _quote_cell(word: str, separator: str | None) -> str:
    word = " ".join(word.splitlines())  # The reader takes each line for a row.
    # Quoting the other separators too keeps them from being taken for the table's own.
    has_delimiter = any(character in word for character in '",;|\t')
    if has_delimiter or (separator is None and len(word.split()) != 1):
        return '"' + word.replace('"', '""') + '"'
    return word


def _extend_header(line: str, header: Header, names: list[str]) -> str:
    """Return ``line`` with ``names`` above the new cells, whichever lines end with a separator."""
    if header.separator is None:
        return extend_line(line, None, names)
    cells = split_cells(line.rstrip("\r\n"), header.separator)
    if len(cells) > len(header.names) and cells[-1] == "":
        before, _, after = line.rpartition(header.separator)
        line = before + after
    padding = [""] * (len(header.names) - len(cells))
    return extend_line(line, header.separator, [*padding, *names])
