"""Per-point labels as files store them: numbers of any type, or words."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from lightning_pcaug.data.readers.arrays import parse_npy
from lightning_pcaug.data.readers.cells import (
    BLANK_OR_COMMENT,
    count_values,
    join_label_blocks,
    split_cells,
)
from lightning_pcaug.data.readers.columns import convert_labels
from lightning_pcaug.data.readers.lengths import map_file
from lightning_pcaug.data.readers.text import iterate_nonblank_lines, read_text_blocks

_TRAILING_COMMENT = re.compile(r"(?<=\d)\s*#.*")


def read_label_file(path: Path) -> np.ndarray:
    """Return the ``[V]`` labels of an NPY file, a SemanticKITTI ``.label`` file or a text file.

    The dtype is numeric unless the file holds words. A missing value is NaN or ``""``.
    """
    if path.stat().st_size == 0:
        raise ValueError("is empty")
    suffix, data = path.suffix.lower(), map_file(path)
    if suffix == ".npy":
        return convert_labels(_flatten_column(parse_npy(data)))
    # Text files use this suffix too. They have no zero bytes, and class codes below 256 do.
    if suffix == ".label" and not data.all():
        return _parse_semantic_kitti(data)
    return _read_text_labels(path)


def _parse_semantic_kitti(data: np.ndarray) -> np.ndarray:
    """Return the class in the lower 16 bits of each uint32; the upper 16 hold the instance."""
    if data[:2].tobytes() in (b"\xff\xfe", b"\xfe\xff"):
        raise ValueError("is UTF-16; save it as UTF-8 text")
    if len(data) % 4:
        raise ValueError(f"is truncated: its {len(data)} bytes are not whole uint32 labels")
    return (data.view("<u4") & 0xFFFF).astype(np.int32)


def _read_text_labels(path: Path) -> np.ndarray:
    """Return one label for each line, or the numbers of a file that has a single line."""
    lines = list(iterate_nonblank_lines(read_text_blocks(path)))
    with suppress(ValueError):
        if lines:
            return _flatten_column(np.loadtxt(lines, comments=None, ndmin=1))
    # Few lines are distinct, so each is parsed once.
    cells = {line: _get_only_cell(line) for line in dict.fromkeys(lines)}
    labels = np.array([cell for line in lines if (cell := cells[line]) is not None])
    if len(labels) == 0:
        raise ValueError("holds no labels")
    return convert_labels(join_label_blocks([labels]))


def _get_only_cell(line: str) -> str | None:
    """Return a line's label without quotes or a trailing separator; None if it has no label."""
    text = _TRAILING_COMMENT.sub("", line).strip().replace("\N{MINUS SIGN}", "-")
    # pandas writes a missing label as "", and a spreadsheet writes #N/A.
    if BLANK_OR_COMMENT.match(text) and text != '""':
        return None
    separator = next((each for each in "\t;," if each in text), ",")
    first, *others = split_cells(text, separator)
    if any(others) or count_values(first.split()) > 1:
        raise ValueError(f"has the line {line[:80]!r}, not one column")
    return first


def _flatten_column(labels: np.ndarray) -> np.ndarray:
    if labels.size != max(labels.shape, default=1):
        raise ValueError(f"has shape {labels.shape}, not one column")
    return labels.reshape(-1)
