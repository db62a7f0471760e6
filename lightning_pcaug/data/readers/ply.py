"""PLY meshes and point files: the header, and the conversion of elements to geometry."""

import codecs
import re
from pathlib import Path

import numpy as np

from lightning_pcaug.data.geometry import Geometry
from lightning_pcaug.data.readers.columns import (
    ColumnSelection,
    build_geometry,
    find_required_columns,
)
from lightning_pcaug.data.readers.lengths import map_file
from lightning_pcaug.data.readers.ply_body import Element, Property, read_ascii, read_binary
from lightning_pcaug.data.readers.polygons import Ragged, triangulate, triangulate_strips

_TYPES = {
    **{"char": "i1", "uchar": "u1", "bool": "u1", "short": "i2", "ushort": "u2"},
    **{"int": "i4", "uint": "u4", "float": "f4", "double": "f8"},
    **{
        f"{kind}{8 * size}": f"{kind[0]}{size}" for kind in ("int", "uint") for size in (1, 2, 4, 8)
    },
    **{f"float{8 * size}": f"f{size}" for size in (2, 4, 8)},
}
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_CORNER_PROPERTIES = ("vertex_indices", "vertex_index")
_MAX_HEADER_BYTES = 1 << 20


def read_ply(path: Path, selection: ColumnSelection) -> Geometry:
    """Return a mesh if the header declares faces or strips, and points otherwise."""
    data = map_file(path)
    header_size, byte_order, elements = read_ply_header(data)
    present = {element.name: element for element in elements if element.rows}
    if "vertex" not in present:
        raise ValueError("holds no points")
    scalars = [prop.name for prop in present["vertex"].properties if prop.size_type is None]
    if "packed_position" in scalars:
        raise ValueError("is a compressed splat file with no x, y and z; export it uncompressed")
    names = [scalars[index] for index in find_required_columns(scalars, selection)]
    surfaces = [present[name] for name in ("face", "tristrips") if name in present]
    corners = {element.name: [_find_corner_property(element)] for element in surfaces}
    selected = {"vertex": names} | corners
    if byte_order is None:
        columns = read_ascii(path, header_size, elements, selected)
    else:
        columns = read_binary(data[header_size:], elements, selected)
    geometry = build_geometry(names, [column.values for column in columns.pop("vertex")], selection)
    faces = [
        _triangulate_element(name, geometry.vertices, lists) for name, [lists] in columns.items()
    ]
    if len(faces) > 1:
        faces = [np.concatenate(faces)]
    return geometry._replace(faces=faces[0]) if faces else geometry


def read_ply_header(data: np.ndarray) -> tuple[int, str | None, list[Element]]:
    """Return the header's size in bytes, the byte order (None for ASCII) and the elements."""
    start = data[:_MAX_HEADER_BYTES].tobytes()
    if not start.removeprefix(codecs.BOM_UTF8).lstrip().lower().startswith(b"ply"):
        raise ValueError("is not a PLY file")
    end = re.search(rb"[\r\n]end_header[ \t]*(?:\r\n?|\n)", start)
    if end is None:
        raise ValueError("is truncated or its header is wrong: it has no end_header line")
    encoding, elements = _parse_header(start[: end.start()])
    return end.end(), None if encoding == "ascii" else _BYTE_ORDERS.get(encoding), elements


def _parse_header(header: bytes) -> tuple[str, list[Element]]:
    encoding, elements = "", list[Element]()
    for line in header.splitlines():
        words = line.decode(errors="replace").split()
        try:
            match words:
                case ["format", name, *_]:
                    encoding = name.lower()
                case ["element", name, rows] if rows.isdecimal():
                    elements.append(Element(name, int(rows), []))
                case ["property", "list", size, value, name, *_]:
                    size_type, value_type = (_get_dtype(encoding, word) for word in (size, value))
                    elements[-1].properties.append(Property(name, value_type, size_type))
                case ["property", value, *name_words] if name_words:
                    name = " ".join(name_words)
                    elements[-1].properties.append(Property(name, _get_dtype(encoding, value)))
                case ["element" | "property", *_]:
                    raise LookupError
        except LookupError:
            raise ValueError(f"its header is wrong at {' '.join(words)[:80]!r}") from None
    return encoding, elements


def _get_dtype(encoding: str, word: str) -> np.dtype:
    return np.dtype(_BYTE_ORDERS[encoding] + _TYPES[word])


def _find_corner_property(element: Element) -> str:
    lists = [prop.name for prop in element.properties if prop.size_type is not None]
    named = [name for name in lists if name in _CORNER_PROPERTIES] or lists
    if len(named) != 1:
        raise ValueError(f"its {element.name} element has no list called vertex_indices")
    return named[0]


def _triangulate_element(name: str, vertices: np.ndarray, lists: Ragged) -> np.ndarray:
    if lists.values.dtype.kind == "f":
        lists = lists._replace(values=lists.values.astype(np.int64))
    if name == "face":
        return triangulate(vertices, lists)
    ends = np.cumsum(lists.sizes, dtype=np.int64)
    return triangulate_strips(np.insert(lists.values.astype(np.int64), ends, -1))
