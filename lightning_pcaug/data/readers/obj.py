"""OBJ meshes and point files."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lightning_pcaug.data.geometry import Geometry
from lightning_pcaug.data.readers import text
from lightning_pcaug.data.readers.columns import (
    COLOURS,
    XYZ,
    ColumnSelection,
    build_geometry,
    find_required_columns,
)
from lightning_pcaug.data.readers.polygons import Ragged, triangulate

_STATEMENT = re.compile(r"^[ \t]*(v|f|vn|vt|surf)(?![^ \t\n])(.*)", re.M)


def read_obj(path: Path, selection: ColumnSelection) -> Geometry:
    """Return all objects as one mesh, or the vertices of a file that has no faces."""
    names: list[str] = []
    tables, normals, polygons = [], [], []
    keywords, vertex_count = set[str](), 0
    for statements in _iterate_statements(path):
        keywords.update(keyword for keyword, _ in statements)
        if faces := [values for keyword, values in statements if keyword == "f"]:
            preceding_vertex_counts = vertex_count + np.cumsum(
                [keyword == "v" for keyword, _ in statements]
            )
            is_face = np.array([keyword == "f" for keyword, _ in statements])
            polygons.append(_parse_polygons(faces, preceding_vertex_counts[is_face]))
        if rows := [values for keyword, values in statements if keyword == "v"]:
            names = names or [*XYZ, *(COLOURS if len(rows[0].split()) >= 6 else ())]
            tables.append(_parse_vectors(rows, find_required_columns(names, selection)))
            vertex_count += len(rows)
        if selection.normals and (rows := [v for keyword, v in statements if keyword == "vn"]):
            normals.append(_parse_vectors(rows, [0, 1, 2]))
    if not tables:
        raise ValueError("holds no points")
    table = np.concatenate(tables)
    tables.clear()
    geometry = build_geometry(
        [names[index] for index in find_required_columns(names, selection)],
        list(table.T),
        selection,
    )
    del table
    if "surf" in keywords:
        raise ValueError("holds free-form surfaces; export it as a polygon mesh")
    if polygons:
        return geometry._replace(faces=triangulate(geometry.vertices, Ragged.join(polygons)))
    if "vt" in keywords:
        raise ValueError("has texture coordinates but no faces, so part of a mesh is missing")
    has_normals = sum(map(len, normals)) == vertex_count
    return geometry._replace(normals=np.concatenate(normals) if has_normals else None)


def _iterate_statements(path: Path) -> Iterator[list[tuple[str, str]]]:
    """Yield keywords with their values, a block at a time."""
    blocks = map(text.strip_comments, text.read_text_blocks(path))
    block = next(blocks, "")
    for next_block in blocks:
        if block.endswith("\\\n"):
            block += next_block
        else:
            yield _STATEMENT.findall(block.replace("\\\n", " "))
            block = next_block
    block = block.replace("\\\n", " ")
    keyword, *values = block.rstrip().rpartition("\n")[2].split() or [""]
    if keyword in ("f", "v") and len(values) < 3:
        raise ValueError("is truncated inside its last line")
    yield _STATEMENT.findall(block)


def _parse_vectors(rows: list[str], columns: list[int]) -> np.ndarray:
    if not all(map(str.strip, rows)):  # NumPy would skip it, and shift every later index.
        raise ValueError("has a vertex with no values")
    return text.parse_rows(rows, iter([""]), columns[-1] + 1, columns)


def _parse_polygons(faces: list[str], preceding_vertex_counts: np.ndarray) -> Ragged:
    sizes = np.array([len(face.split()) for face in faces], np.int32)
    try:
        corners = np.array(re.sub(r"/\S*", "", " ".join(faces)).split(), np.int32)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"has a face that is not a list of vertex numbers ({error})") from None
    if len(corners) != sizes.sum():
        raise ValueError("has a face with a corner that names no vertex")
    # A negative index counts back from the last vertex before its face.
    corners += np.where(corners < 0, preceding_vertex_counts.repeat(sizes), -1).astype(np.int32)
    return Ragged(sizes, corners)
