"""STL meshes, binary and ASCII."""

import re
from pathlib import Path

import numpy as np

from lightning_pcaug.data.geometry import Geometry
from lightning_pcaug.data.readers import text
from lightning_pcaug.data.readers.columns import XYZ, ColumnSelection, find_required_columns
from lightning_pcaug.data.readers.lengths import check_available_bytes, check_only_padding, map_file

_FACET = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])
_HEADER_BYTES = 84


def read_stl(path: Path, selection: ColumnSelection) -> Geometry:
    """Return all solids as one mesh."""
    find_required_columns(XYZ, selection)  # Raises for any feature: STL has none.
    data = map_file(path)
    start = data[:512].tobytes()
    count = int.from_bytes(start[80:_HEADER_BYTES], "little")
    end = _HEADER_BYTES + count * _FACET.itemsize
    # Binary files may start with "solid" too.
    if len(data) != end and b"\0" not in start:
        if b"solid" not in start[:80].lower():
            raise ValueError("is not an STL file")
        vertices = _read_ascii_corners(path)
    else:
        check_available_bytes(count, _FACET.itemsize, len(data) - _HEADER_BYTES, "faces")
        check_only_padding(data[end:])
        corners = data[_HEADER_BYTES:end].view(_FACET)["corners"]
        vertices = corners.astype(np.float64).reshape(-1, 3)
    return Geometry(vertices, np.arange(len(vertices), dtype=np.int32).reshape(-1, 3))


def _read_ascii_corners(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 4096))
        if not re.search(rb"endsolid[^\r\n]*\s*$", file.read().lower()):
            raise ValueError("is truncated: it does not end with endsolid")
    tables, facet_count = [np.empty((0, 3))], 0
    for block in map(str.lower, text.read_text_blocks(path)):
        facet_count += block.count("endfacet")
        if rows := re.findall(r"vertex[ \t]+(\S+[ \t]+\S+[ \t]+\S+)", re.sub("solid.*", "", block)):
            tables.append(text.parse_rows(rows, iter([""]), 3))
    corners = np.concatenate(tables)
    if len(corners) != 3 * facet_count:
        raise ValueError(f"has {len(corners)} complete vertices for {facet_count} triangles")
    return corners
