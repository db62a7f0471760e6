"""A PCD file with added fields."""

import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np

from lightning_pcaug.data.readers.columns import ColumnSelection
from lightning_pcaug.data.readers.lengths import check_available_bytes, map_file
from lightning_pcaug.data.readers.pcd import Field, decompress_body, read_pcd_header
from lightning_pcaug.data.writers.new_columns import NewColumns, write_ascii_rows, write_binary_rows


def write_pcd(
    source: Path, stream: BinaryIO, columns: NewColumns, selection: ColumnSelection
) -> list[str]:
    """Copy every field in the source's encoding, and return the new names."""
    data = map_file(source)
    header_size, encoding, fields, point_count = read_pcd_header(data)
    columns.check_row_count(point_count)
    names = columns.choose_names(field.name for field in fields)
    added = [Field(name, array.dtype, 1) for name, array in zip(names, columns.arrays, strict=True)]
    stream.write(_replace_fields(data[:header_size].tobytes(), fields + added))
    body, row_size = data[header_size:], sum(field.size for field in fields)
    if encoding == "ascii":
        write_ascii_rows(source, header_size, stream, columns)
    elif encoding == "binary":
        check_available_bytes(point_count, row_size, len(body), "points")
        write_binary_rows(body[: point_count * row_size].reshape(-1, row_size), stream, columns)
    else:
        _write_compressed(decompress_body(body, row_size, point_count), stream, columns.arrays)
    return names


def _replace_fields(header: bytes, fields: list[Field]) -> bytes:
    """Return ``header`` with its four lines that describe the fields written for ``fields``."""
    entries = {
        "FIELDS": [field.name for field in fields],
        "SIZE": [str(field.dtype.itemsize) for field in fields],
        "TYPE": [field.dtype.kind.upper() for field in fields],
        "COUNT": [str(field.values) for field in fields],
    }
    lines = []
    for line in header.splitlines(keepends=True):
        keyword, *_ = line.decode("utf-8-sig", "replace").split() or [""]
        if keyword in ("FIELDS", "COLUMNS"):
            line_end = line[len(line.rstrip(b"\r\n")) :]
            lines += [" ".join([key, *words]).encode() + line_end for key, words in entries.items()]
        elif keyword not in entries:
            lines.append(line)
    return b"".join(lines)


def _write_compressed(planes: bytes, stream: BinaryIO, arrays: list[np.ndarray]) -> None:
    """Write the fields one after another, as one LZF block."""
    import lzf

    added = (array.astype(array.dtype.newbyteorder("<")).tobytes() for array in arrays)
    planes = b"".join([planes, *added])
    # LZF grows incompressible data by less than 4%.
    compressed = lzf.compress(planes, len(planes) + len(planes) // 16 + 64)
    stream.write(struct.pack("<II", len(compressed), len(planes)))
    stream.write(compressed)
