"""OFF meshes and point files."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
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
from lightning_pcaug.data.readers.lengths import build_truncation_error
from lightning_pcaug.data.readers.polygons import Ragged, triangulate
from lightning_pcaug.structures.channels import NORMAL_CHANNELS

# ModelNet40 often has no line break between the keyword and the counts.
_HEADER = re.compile(r"\s*(?:ST)?(C)?(N)?OFF\s*(\d+)\s+(\d+)(?:[ \t]+(\d+))?[ \t]*$", re.I | re.M)


def read_off(path: Path, selection: ColumnSelection) -> Geometry:
    """Return a mesh if the header declares faces, and points otherwise."""
    blocks = map(text.strip_comments, text.read_text_blocks(path))
    first_block = next(blocks, "")
    header = _HEADER.match(first_block)
    if header is None:
        raise ValueError("does not start with OFF and the numbers of vertices and faces")
    num_vertices, num_faces, num_edges = map(int, header.groups("0")[2:])
    if num_vertices == 0:
        raise ValueError("holds no points")
    names = [*XYZ, *(NORMAL_CHANNELS if header[2] else ()), *(COLOURS if header[1] else ())]
    columns = find_required_columns(names, selection)
    lines = text.iterate_nonblank_lines(chain([first_block[header.end() :]], blocks))
    table = np.concatenate(
        [
            text.parse_rows(block, lines, columns[-1] + 1, columns)
            for block in text.take_line_blocks(lines, num_vertices, "vertices")
        ]
    )
    geometry = build_geometry([names[index] for index in columns], list(table.T), selection)
    del table
    if num_faces:
        faces = triangulate(geometry.vertices, _parse_polygons(lines, num_faces))
        geometry = geometry._replace(faces=faces)
    text.check_no_extra_lines(lines, allowed=num_edges)
    return geometry


def _parse_polygons(lines: Iterator[str], count: int) -> Ragged:
    chunks = []
    for block in text.take_line_blocks(lines, count, "faces"):
        with suppress(ValueError):
            table = np.loadtxt(block, np.int32, usecols=(0, 1, 2, 3), comments=None, ndmin=2)
            if (table[:, 0] == 3).all():
                chunks.append(Ragged.from_table(table[:, 1:]))
                continue
        chunks.append(_parse_polygons_by_line(chain(block, lines), len(block), count))
    return Ragged.join(chunks)


def _parse_polygons_by_line(lines: Iterator[str], count: int, declared_count: int) -> Ragged:
    """Parse faces of any size, which may span several lines and be followed by a colour."""
    sizes, corners = list[int](), list[int]()
    try:
        for _ in range(count):
            words = next(lines).split()
            size = int(words[0])
            if size < 0:
                raise ValueError(f"{size} corners")
            while len(words) <= size:
                words += next(lines).split()
            sizes.append(size)
            corners += map(int, words[1 : size + 1])
    except StopIteration:
        raise build_truncation_error(f"{declared_count} faces", "fewer complete ones") from None
    except ValueError:
        raise ValueError(f"has {' '.join(words)[:80]!r} where a face belongs") from None
    return Ragged(np.array(sizes, np.int32), np.array(corners, np.int64))
