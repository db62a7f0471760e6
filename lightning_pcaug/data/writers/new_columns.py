"""The columns to add to a file: their names, and how they extend binary and text rows."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import BinaryIO, TextIO

import numpy as np

from lightning_pcaug.data.geometry import iterate_blocks
from lightning_pcaug.data.readers.columns import canonicalise_name

_INT32 = np.iinfo(np.int32)


class NewColumns:
    """``[V]`` arrays by name, each as int32, float32, float64 or ``str``."""

    def __init__(self, columns: Mapping[str, np.ndarray]) -> None:
        self._names = list(columns)
        self.arrays = [_convert_column(values) for values in columns.values()]
        self.row_count = len(self.arrays[0])
        text_arrays = [array for array in self.arrays if array.dtype.kind == "U"]
        self.words: set[str] = {word for each in text_arrays for word in np.unique(each).tolist()}

    def check_row_count(self, row_count: int) -> None:
        """Raise unless the source, which has ``row_count`` rows, has one for each value."""
        if row_count != self.row_count:
            raise ValueError(f"has {row_count} points, but the new columns have {self.row_count}")

    def choose_names(self, existing_names: Iterable[str]) -> list[str]:
        """Return a name for each column that the readers tell apart from ``existing_names``."""
        used_keys, names = set(map(canonicalise_name, existing_names)), []
        for name in self._names:
            numbered = (f"predicted_{name}_{number}" for number in count(2))
            candidates = chain([name, f"predicted_{name}"], numbered)
            names.append(
                next(each for each in candidates if canonicalise_name(each) not in used_keys)
            )
            used_keys.add(canonicalise_name(names[-1]))
        return names

    def append_bytes(self, rows: np.ndarray, first_row: int, byte_order: str = "<") -> np.ndarray:
        """Return ``[R, size]`` uint8 ``rows``, each followed by the bytes of its new values."""
        values = (
            array[first_row : first_row + len(rows)].astype(byte_order + array.dtype.str[1:])
            for array in self.arrays
        )
        return np.hstack([rows, *(column[:, None].view(np.uint8) for column in values)])

    def format_rows(self, decimal_mark: str = ".") -> Iterator[tuple[str, ...]]:
        """Yield the new cells of each row as text, with every digit of a number."""
        for block in iterate_blocks(self.row_count):
            cells = (_format_cells(array[block], decimal_mark) for array in self.arrays)
            yield from zip(*cells, strict=True)


def write_binary_rows(
    rows: np.ndarray, stream: BinaryIO, columns: NewColumns, byte_order: str = "<"
) -> None:
    """Write ``[V, size]`` uint8 ``rows``, each followed by its new values."""
    for block in iterate_blocks(len(rows)):
        stream.write(columns.append_bytes(rows[block], block.start, byte_order).data)


def write_ascii_rows(
    source: Path, offset: int, stream: BinaryIO, columns: NewColumns, first_row: int = 0
) -> None:
    """Copy ``source`` from byte ``offset`` on, extending its non-blank lines from ``first_row``."""
    new_rows = columns.format_rows()
    with copy_lines(source, stream, offset) as (lines, output):
        index = -first_row
        for line in lines:
            if line.strip():
                if 0 <= index < columns.row_count:
                    line = extend_line(line, None, next(new_rows))
                index += 1
            output.write(line)
    columns.check_row_count(min(index, columns.row_count))


@contextmanager
def copy_lines(
    source: Path, stream: BinaryIO, offset: int = 0, errors: str = "surrogateescape"
) -> Iterator[tuple[TextIO, TextIO]]:
    """Yield ``source`` and ``stream`` as text that keeps line ends and bytes that are not UTF-8."""
    with io.TextIOWrapper(source.open("rb"), "utf-8", errors, newline="") as lines:
        lines.buffer.seek(offset)
        output = io.TextIOWrapper(stream, "utf-8", errors, newline="")
        try:
            yield lines, output
        finally:
            output.detach()


def extend_line(line: str, separator: str | None, cells: Sequence[str]) -> str:
    """Return ``line`` with ``cells`` before its line end. ``separator=None`` is white space."""
    text = line.rstrip("\r\n")
    line_end = line[len(text) :]
    if separator is None:
        return " ".join([text.rstrip(), *cells]) + line_end
    return separator.join([text, *cells]) + line_end


def _convert_column(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "U":
        return values
    if values.dtype.kind == "f":
        return values.astype(np.float32 if values.itemsize <= 4 else np.float64, copy=False)
    # PLY has no wider integer.
    if values.min(initial=0) < _INT32.min or values.max(initial=0) > _INT32.max:
        return values.astype(np.float64)
    return values.astype(np.int32, copy=False)


def _format_cells(values: np.ndarray, decimal_mark: str) -> list[str]:
    cells = values.astype(str)
    if values.dtype.kind == "f":
        cells = np.strings.replace(cells, ".", decimal_mark)
    return cells.tolist()
