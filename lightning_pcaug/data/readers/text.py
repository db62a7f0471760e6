"""Reading a text file a block at a time, so that its lines are never all in memory."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from lightning_pcaug.data.readers.lengths import build_truncation_error

_BLOCK_CHARACTERS = 1 << 18
_BLOCK_LINES = 1 << 12


def read_text_blocks(path: Path, offset: int = 0) -> Iterator[str]:
    """Yield whole lines from byte ``offset`` on, a block at a time.

    Numbers are ASCII, so undecodable bytes in a title are replaced.
    """
    with io.TextIOWrapper(path.open("rb"), "utf-8-sig", errors="replace") as file:
        file.buffer.seek(offset)
        while block := file.read(_BLOCK_CHARACTERS) + file.readline():
            if "\0" in block:
                raise ValueError("is binary, damaged or UTF-16; save it as UTF-8 text")
            yield block


def strip_comments(block: str) -> str:
    """Drop everything from a ``#`` to the end of its line."""
    return re.sub("#.*", "", block) if "#" in block else block


def iterate_nonblank_lines(blocks: Iterable[str]) -> Iterator[str]:
    """Yield the lines that are not blank."""
    return chain.from_iterable(filter(str.strip, block.split("\n")) for block in blocks)


def take_line_blocks(lines: Iterator[str], count: int, description: str) -> Iterator[list[str]]:
    """Yield the next ``count`` lines in blocks, or raise if the file ends first."""
    for start in range(0, count, _BLOCK_LINES):
        size = min(_BLOCK_LINES, count - start)
        block = list(islice(lines, size))
        if len(block) < size:
            raise build_truncation_error(f"{count} {description}", start + len(block))
        yield block


def check_no_extra_lines(lines: Iterator[str], allowed: int = 0) -> None:
    """Raise if lines remain that the header does not declare."""
    if (extra_count := sum(1 for _ in lines)) not in (0, allowed):
        raise ValueError(f"its header is wrong: {extra_count} more line(s) follow than it claims")


def parse_rows(
    block: list[str],
    remaining_lines: Iterator[str],
    width: int,
    columns: Sequence[int] | None = None,
) -> np.ndarray:
    """Return lines of ``width`` numbers, or only their ``columns``, in float64.

    With ``columns``, lines may be longer. ``remaining_lines`` follow the block in the file.
    """
    try:
        table = np.loadtxt(block, usecols=columns, comments=None, ndmin=2)
        if columns is not None or table.shape[1] == width:
            return table
    except ValueError:
        pass
    for line in block:
        words = line.split()
        if len(words) < width or (columns is None and len(words) > width):
            raise build_width_error(
                line, width, line is block[-1] and next(remaining_lines, None) is None
            )
        for column in columns or range(width):
            try:
                np.loadtxt([words[column]], comments=None)
            except ValueError:
                raise ValueError(
                    f"{words[column][:40]!r} in {line[:80]!r} is not a number"
                ) from None
    raise ValueError("has rows that are not numbers between spaces")


def build_width_error(line: str, width: int, is_last: bool) -> ValueError:
    """Return the error for a line that does not have ``width`` values."""
    found = len(line.split())
    if is_last and found < width:
        return ValueError("is truncated inside its last line")
    return ValueError(f"has a row of {found} value(s) where {width} belong: {line[:80]!r}")


def cast_exactly(values: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Return parsed numbers in the type that a header declares for them."""
    with np.errstate(invalid="ignore", over="ignore"):
        typed = values.astype(dtype)
    if dtype.kind != "f" and (typed != values).any():
        raise ValueError(f"has {values[typed != values][0]:g} in {name}, which holds {dtype}")
    return typed
