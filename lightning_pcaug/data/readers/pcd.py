"""The Point Cloud Library's PCD files: ascii, binary and binary_compressed."""

import re
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lightning_pcaug.data.geometry import Geometry
from lightning_pcaug.data.readers import text
from lightning_pcaug.data.readers.columns import (
    ColumnSelection,
    build_geometry,
    find_required_columns,
)
from lightning_pcaug.data.readers.lengths import check_available_bytes, check_only_padding, map_file

_MAX_HEADER_BYTES = 1 << 16
# Three bytes of LZF decompress to at most 264.
_MAX_LZF_RATIO = 88


class Field(NamedTuple):
    """A field that has ``values`` numbers for each point."""

    name: str
    dtype: np.dtype
    values: int

    @property
    def size(self) -> int:
        return self.dtype.itemsize * self.values


def read_pcd(path: Path, selection: ColumnSelection) -> Geometry:
    """Return the points as stored; like PCL, this does not apply the viewpoint."""
    data = map_file(path)
    header_size, encoding, fields, count = read_pcd_header(data)
    if count == 0:
        raise ValueError("holds no points")
    # A field of several values, such as a histogram, is not a column.
    names = [
        field.name if field.values == 1 else f"{field.name}[{field.values}]" for field in fields
    ]
    indices = find_required_columns(names, selection)
    body = data[header_size:]
    *offsets, row_size = accumulate((field.size for field in fields), initial=0)
    if encoding == "ascii":
        columns = _read_ascii(path, header_size, fields, count, indices)
    elif encoding == "binary":
        check_available_bytes(count, row_size, len(body), "points")
        check_only_padding(body[count * row_size :])
        columns = [
            np.ndarray(count, fields[i].dtype, body.data, offsets[i], (row_size,)) for i in indices
        ]
    else:
        body = np.frombuffer(decompress_body(body, row_size, count), np.uint8)
        columns = [
            np.ndarray(count, fields[i].dtype, body.data, count * offsets[i]) for i in indices
        ]
    return build_geometry([names[index] for index in indices], columns, selection)


def read_pcd_header(data: np.ndarray) -> tuple[int, str, list[Field], int]:
    """Return the header's size in bytes, the encoding, the fields and the point count."""
    start = data[:_MAX_HEADER_BYTES].tobytes()
    end = re.search(rb"[\r\n]DATA[ \t]+(\w+)[ \t]*(?:\r\n?|\n)", start)
    if end is None:
        is_truncated = re.search(rb"VERSION|FIELDS|\.PCD", start)
        raise ValueError(
            "is truncated: it has no DATA line" if is_truncated else "is not a PCD file"
        )
    encoding = end[1].decode().lower()
    if encoding not in ("ascii", "binary", "binary_compressed"):
        raise ValueError(f"has the unknown encoding {encoding}")
    fields, count = _parse_header(start[: end.start()].decode("utf-8-sig", errors="replace"))
    return end.end(), encoding, fields, count


def _parse_header(header: str) -> tuple[list[Field], int]:
    entries = {words[0]: words[1:] for words in map(str.split, header.splitlines()) if words}
    try:
        names = entries.get("FIELDS") or entries["COLUMNS"]
        kinds, sizes, values = (
            entries.get(key, [default] * len(names))
            for key, default in (("TYPE", "F"), ("SIZE", "4"), ("COUNT", "1"))
        )
        fields = [
            Field(name, np.dtype(f"<{'fiu'['FIU'.index(kind)]}{int(size)}"), int(repeats))
            for name, kind, size, repeats in zip(names, kinds, sizes, values, strict=True)
        ]
        count = int((entries.get("POINTS") or entries["WIDTH"])[0])
        if "POINTS" not in entries:
            count *= int(entries.get("HEIGHT", ["1"])[0])
        if count < 0 or any(field.values < 0 for field in fields):
            raise ValueError
    except (LookupError, TypeError, ValueError):
        raise ValueError(
            "its header is wrong: FIELDS, SIZE, TYPE, COUNT and POINTS do not describe a table"
        ) from None
    return fields, count


def _read_ascii(
    path: Path, offset: int, fields: list[Field], count: int, indices: list[int]
) -> list[np.ndarray]:
    lines = text.iterate_nonblank_lines(text.read_text_blocks(path, offset))
    width = sum(field.values for field in fields)
    starts = [sum(field.values for field in fields[:index]) for index in indices]
    blocks = text.take_line_blocks(lines, count, "points")
    table = np.concatenate([text.parse_rows(block, lines, width)[:, starts] for block in blocks])
    text.check_no_extra_lines(lines)
    # A packed colour needs its declared type; coordinates would lose precision in it.
    return [
        text.cast_exactly(column, fields[index].dtype, "rgb")
        if "rgb" in fields[index].name
        else column
        for index, column in zip(indices, table.T, strict=True)
    ]


def decompress_body(body: np.ndarray, row_size: int, count: int) -> bytes:
    """Return a binary_compressed body's bytes, in which each field's values are contiguous."""
    import lzf

    compressed_size, size = (
        int.from_bytes(body[index : index + 4].tobytes(), "little") for index in (0, 4)
    )
    check_available_bytes(compressed_size, 1, len(body) - 8, "compressed bytes")
    if size != count * row_size or size > _MAX_LZF_RATIO * compressed_size:
        raise ValueError(
            f"its header is wrong: it claims {count} points of {row_size} bytes, "
            f"in {compressed_size} bytes that decompress to {size}"
        )
    try:
        data = lzf.decompress(body[8 : 8 + compressed_size].tobytes(), size)
    except ValueError:
        data = None
    if data is None or len(data) != size:
        raise ValueError("is damaged: its compressed points do not decompress")
    return data
