"""The rows of a PLY file's elements.

Where all lists of a property are as long as its first, NumPy reads the rows at once. Otherwise
they are parsed one by one.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from lightning_pcaug.data.readers import text
from lightning_pcaug.data.readers.lengths import (
    build_truncation_error,
    check_available_bytes,
    check_only_padding,
)
from lightning_pcaug.data.readers.polygons import Ragged


class Property(NamedTuple):
    """A number in each row, or a list of them if it has a ``size_type``."""

    name: str
    value_type: np.dtype
    size_type: np.dtype | None = None


class Element(NamedTuple):
    """A table in the file."""

    name: str
    rows: int
    properties: list[Property]

    @property
    def description(self) -> str:
        """The rows' name in a message."""
        return {"vertex": "vertices", "face": "faces"}.get(self.name, f"rows of {self.name}")


# For some elements, the names of the properties to return. A scalar is a list of one.
SelectedProperties = Mapping[str, Sequence[str]]


def read_binary(
    body: np.ndarray, elements: list[Element], selected: SelectedProperties
) -> dict[str, list[Ragged]]:
    """Return the ``selected`` properties from the bytes after the header."""
    result = {}
    for element in _iterate_nonempty(elements):
        min_row_size = sum(
            (prop.size_type or prop.value_type).itemsize for prop in element.properties
        )
        check_available_bytes(element.rows, min_row_size, len(body), element.description)
        columns, length = _parse_uniform_binary(body, element) or _parse_binary_rows(
            body, element, element.rows
        )
        body = body[length:]
        if element.name in selected:
            result[element.name] = [
                _convert_to_ragged(columns[name]) for name in selected[element.name]
            ]
    check_only_padding(body)
    return result


def read_ascii(
    path: Path, offset: int, elements: list[Element], selected: SelectedProperties
) -> dict[str, list[Ragged]]:
    """Return the ``selected`` properties from the text at ``offset``, with every digit it holds."""
    lines = text.iterate_nonblank_lines(text.read_text_blocks(path, offset))
    result = {}
    for element in _iterate_nonempty(elements):
        chunks: dict[str, list[Ragged]] = {name: [] for name in selected.get(element.name, ())}
        for block in text.take_line_blocks(lines, element.rows, element.description):
            if chunks:
                columns = _parse_uniform_ascii(block, element) or _parse_ascii_rows(
                    block, lines, element
                )
                for prop in element.properties:
                    if prop.name in chunks:
                        chunks[prop.name].append(_cast_property(columns[prop.name], prop))
        if chunks:
            result[element.name] = [_join_chunks(chunks.pop(name)) for name in list(chunks)]
    text.check_no_extra_lines(lines)
    return result


def get_row_size(body: np.ndarray, element: Element) -> int | None:
    """Return the bytes in each row of the element that starts ``body``; None if the rows differ."""
    parsed = _parse_uniform_binary(body, element)
    return None if parsed is None else parsed[1] // element.rows


def measure_rows(body: np.ndarray, element: Element, row_count: int) -> int:
    """Return the bytes in the first ``row_count`` rows of the element that starts ``body``."""
    if row_count > 1 and (row_size := get_row_size(body, element._replace(rows=row_count))):
        return row_count * row_size
    return _parse_binary_rows(body, element, row_count)[1]


def _iterate_nonempty(elements: list[Element]) -> Iterator[Element]:
    return (element for element in elements if element.rows and element.properties)


def _convert_to_ragged(column: Ragged | np.ndarray) -> Ragged:
    return column if isinstance(column, Ragged) else Ragged.from_table(column)


def _join_chunks(chunks: list[Ragged]) -> Ragged:
    size = chunks[0].sizes[0]
    if size and all((chunk.sizes == size).all() for chunk in chunks):  # Then sizes take no memory.
        return Ragged.from_table(
            np.concatenate([chunk.values for chunk in chunks]).reshape(-1, size)
        )
    return Ragged.join(chunks)


def _parse_uniform_binary(
    body: np.ndarray, element: Element
) -> tuple[dict[str, np.ndarray], int] | None:
    first_row, stride = _parse_binary_rows(body, element, 1)
    if element.rows * stride > len(body):
        return None

    def build_view(dtype: np.dtype, offset: int, size: int) -> np.ndarray:
        return np.ndarray((element.rows, size), dtype, body.data, offset, (stride, dtype.itemsize))

    columns, offset = {}, 0
    for prop in element.properties:
        size = 1
        if prop.size_type is not None:
            size = int(first_row[prop.name].sizes[0])
            if (build_view(prop.size_type, offset, 1) != size).any():
                return None
            offset += prop.size_type.itemsize
        columns[prop.name] = build_view(prop.value_type, offset, size)
        offset += size * prop.value_type.itemsize
    return columns, element.rows * stride


def _parse_binary_rows(
    body: np.ndarray, element: Element, rows: int
) -> tuple[dict[str, Ragged], int]:
    data, position = body.data, 0
    parsed = [(prop, list[int](), bytearray()) for prop in element.properties]
    for row in range(rows):
        for prop, sizes, values in parsed:
            size = 1
            if prop.size_type is not None:
                order: Literal["big", "little"] = (
                    "big" if prop.size_type.str[0] == ">" else "little"
                )
                size = int.from_bytes(data[position : position + prop.size_type.itemsize], order)
                position += prop.size_type.itemsize
            end = position + size * prop.value_type.itemsize
            if end > len(data):
                raise build_truncation_error(f"{element.rows} {element.description}", row)
            sizes.append(size)
            values += data[position:end]
            position = end
    return {
        prop.name: Ragged(np.array(sizes, np.int32), np.frombuffer(values, prop.value_type))
        for prop, sizes, values in parsed
    }, position


def _parse_uniform_ascii(block: list[str], element: Element) -> dict[str, Ragged] | None:
    with suppress(ValueError, IndexError, OverflowError):
        table = np.loadtxt(block, comments=None, ndmin=2)
        columns, position = {}, 0
        for prop in element.properties:
            size = 1
            if prop.size_type is not None:
                size = int(table[0, position])
                if size < 0 or (table[:, position] != size).any():
                    return None
                position += 1
            columns[prop.name] = Ragged.from_table(table[:, position : position + size])
            position += size
        if position == table.shape[1]:
            return columns
    return None


def _parse_ascii_rows(
    block: list[str], remaining_lines: Iterator[str], element: Element
) -> dict[str, Ragged]:
    parsed = [(prop, list[int](), list[str]()) for prop in element.properties]
    for line in block:
        words, position = line.split(), 0
        for prop, sizes, values in parsed:
            size = 1
            if prop.size_type is not None and position < len(words):
                if not words[position].isdecimal():
                    raise ValueError(f"has {line[:80]!r} among its {element.description}")
                size, position = int(words[position]), position + 1
            sizes.append(size)
            values += words[position : position + size]
            position += size
        # Some writers add a colour to each face and do not declare it.
        if position > len(words) or (position < len(words) and element.name == "vertex"):
            raise text.build_width_error(
                line, position, line is block[-1] and next(remaining_lines, None) is None
            )
    return {
        prop.name: Ragged(
            np.array(sizes, np.int32),
            text.parse_rows(values, remaining_lines, 1)[:, 0] if values else np.empty(0),
        )
        for prop, sizes, values in parsed
    }


def _cast_property(column: Ragged, prop: Property) -> Ragged:
    """Cast indices and packed colours to their declared type. Coordinates stay float64."""
    if prop.size_type is not None:
        return column._replace(
            values=text.cast_exactly(column.values, np.dtype(np.int32), prop.name)
        )
    if prop.name in ("rgb", "rgba"):
        return column._replace(values=text.cast_exactly(column.values, prop.value_type, prop.name))
    return column._replace(values=column.values.copy())  # A view would keep all other columns.
