"""A PLY file with added vertex properties."""

from pathlib import Path
from typing import BinaryIO

import numpy as np

from lightning_pcaug.data.readers.columns import ColumnSelection
from lightning_pcaug.data.readers.lengths import map_file
from lightning_pcaug.data.readers.ply import read_ply_header
from lightning_pcaug.data.readers.ply_body import Element, get_row_size, measure_rows
from lightning_pcaug.data.writers.new_columns import NewColumns, write_ascii_rows, write_binary_rows

_TYPE_NAMES = {"int32": "int", "float32": "float", "float64": "double"}


def write_ply(
    source: Path, stream: BinaryIO, columns: NewColumns, selection: ColumnSelection
) -> list[str]:
    """Copy every element and property in the source's encoding, and return the new names."""
    data = map_file(source)
    header_size, byte_order, elements = read_ply_header(data)
    vertex_index = [element.name for element in elements].index("vertex")
    vertex = elements[vertex_index]
    columns.check_row_count(vertex.rows)
    names = columns.choose_names(each.name for each in vertex.properties)
    properties = [
        f"property {_TYPE_NAMES[array.dtype.name]} {name}"
        for name, array in zip(names, columns.arrays, strict=True)
    ]
    stream.write(_insert_properties(data[:header_size].tobytes(), vertex_index, properties))
    preceding = [element for element in elements[:vertex_index] if element.properties]
    if byte_order is None:
        first_row = sum(element.rows for element in preceding)
        write_ascii_rows(source, header_size, stream, columns, first_row)
        return names
    body = data[header_size:]
    for element in preceding:
        size = measure_rows(body, element, element.rows)
        stream.write(body[:size].data)
        body = body[size:]
    size = _write_binary_vertices(body, vertex, stream, columns, byte_order)
    stream.write(body[size:].data)
    return names


def _insert_properties(header: bytes, element_index: int, properties: list[str]) -> bytes:
    """Return ``header`` with ``properties`` after those of the element at ``element_index``."""
    lines = header.splitlines(keepends=True)
    section_starts = [
        index
        for index, line in enumerate(lines)
        if line.split()[:1] in ([b"element"], [b"end_header"])
    ]
    end = section_starts[element_index + 1]
    line_end = lines[end - 1][len(lines[end - 1].rstrip(b"\r\n")) :]
    lines[end:end] = [line.encode() + line_end for line in properties]
    return b"".join(lines)


def _write_binary_vertices(
    body: np.ndarray, vertex: Element, stream: BinaryIO, columns: NewColumns, byte_order: str
) -> int:
    """Write the extended rows, and return how many bytes of ``body`` they took."""
    if row_size := get_row_size(body, vertex):
        size = vertex.rows * row_size
        write_binary_rows(body[:size].reshape(-1, row_size), stream, columns, byte_order)
        return size
    offset = 0
    for row in range(vertex.rows):  # List properties make the rows differ in size.
        start, offset = offset, offset + measure_rows(body[offset:], vertex, 1)
        stream.write(columns.append_bytes(body[None, start:offset], row, byte_order).data)
    return offset
