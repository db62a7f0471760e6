"""LAS and LAZ through laspy, with the header checks that laspy omits."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lightning_pcaug.data.geometry import Geometry
from lightning_pcaug.data.readers.columns import (
    XYZ,
    ColumnSelection,
    build_geometry,
    canonicalise_name,
    find_required_columns,
)
from lightning_pcaug.data.readers.las_units import read_metres_per_unit
from lightning_pcaug.data.readers.lengths import (
    build_truncation_error,
    check_available_bytes,
    map_file,
)
from lightning_pcaug.data.readers.unnamed import resemble_degrees

LAS_SUFFIXES = (".las", ".laz")
# "Low point (noise)" and "high noise" in the ASPRS specification.
LAS_NOISE_CLASSES = (7, 18)

_POINTS_PER_CHUNK = 1 << 16
_HEADER_BYTES, _RECORD_HEADER_BYTES = 227, 54
_UNCHUNKED_COMPRESSOR = 1
_MAX_ITEM_VERSION = 4


def read_las(path: Path, selection: ColumnSelection) -> Geometry:
    """Return the points, with laspy's names as the columns' names."""
    with open_las(path) as (header, chunks):
        # The header's scale and offset apply to X, Y and Z, so no extra dimension may replace them.
        dimensions = header.point_format.dimension_names
        names = [*XYZ, *(name for name in dimensions if canonicalise_name(name) not in XYZ)]
        names = [names[index] for index in find_required_columns(names, selection)]
        # A bytearray grows in place, where blocks would have to be copied to be joined.
        buffers, dtypes, masks = {name: bytearray() for name in names}, {}, []
        for points in chunks:
            masks.append(_find_excluded(points, selection))
            for name in names:
                column = np.asarray(points[name.upper() if name in XYZ else name])
                buffers[name] += column.tobytes()
                dtypes[name] = np.dtype((column.dtype, column.shape[1:]))
    columns = [np.frombuffer(buffers[name], dtypes[name]) for name in names]
    geometry = build_geometry(names, columns, selection)
    vertices = geometry.vertices
    vertices *= header.scales
    vertices += header.offsets
    if resemble_degrees(vertices):
        raise ValueError("seems to hold longitude and latitude; project it to metres")
    if selection.convert_feet:
        vertices *= read_metres_per_unit(header, map_file(path))
    excluded = np.concatenate(masks)
    return geometry._replace(excluded=excluded[:, None]) if excluded.any() else geometry


@contextmanager
def open_las(path: Path) -> Iterator[tuple[Any, Iterator[Any]]]:
    """Check a file, and yield laspy's header and an iterator over chunks of its points."""
    import laspy
    import lazrs

    data = map_file(path)
    if data[:4].tobytes() != b"LASF":
        raise ValueError("is not a LAS or LAZ file")
    check_available_bytes(_HEADER_BYTES, 1, len(data), "header bytes")
    start, records = struct.unpack_from("<II", data.data, 96)
    check_available_bytes(start, 1, len(data), "bytes before the points")
    check_available_bytes(records, _RECORD_HEADER_BYTES, start, "header records")
    # The parallel backend's threads would not survive a fork.
    with laspy.open(path, laz_backend=laspy.LazBackend.Lazrs, read_evlrs=False) as file:
        header, count = file.header, file.header.point_count
        if count == 0:
            raise ValueError("holds no points")
        if header.are_points_compressed:
            _check_compression(data, header)
        else:
            check_available_bytes(count, header.point_format.size, len(data) - start, "points")
        try:
            yield header, file.chunk_iterator(_POINTS_PER_CHUNK)
        except lazrs.LazrsError as error:
            raise ValueError(f"is damaged, or has fewer than {count} points ({error})") from None


def _find_excluded(points: Any, selection: ColumnSelection) -> np.ndarray:
    """Return a mask of the points that are withheld or noise, if ``selection`` excludes them."""
    excluded = np.zeros(len(points), bool)
    if selection.exclude_withheld:
        excluded |= np.asarray(points.withheld, bool)
    for code in selection.noise_classes:
        excluded |= np.asarray(points.classification) == code
    return excluded


def _check_compression(data: np.ndarray, header: Any) -> None:
    """Raise if the LASzip record describes a file that lazrs cannot decompress."""
    records = header.vlrs.get("LasZipVlr")
    if not records:
        raise ValueError("its header is wrong: it claims compression, but has no LASzip record")
    record = records[0].record_data
    # Each item is a type, a size and a version.
    version = np.frombuffer(record, "<u2", offset=34)[2::3].max()
    if version > _MAX_ITEM_VERSION:
        raise ValueError(
            f"uses LASzip item version {version}, and versions up to {_MAX_ITEM_VERSION} are read; "
            "decompress it to LAS with laszip or PDAL"
        )
    if int.from_bytes(record[:2], "little") != _UNCHUNKED_COMPRESSOR:
        _check_chunk_table(data, header.offset_to_point_data, header.point_count, record)


def _check_chunk_table(data: np.ndarray, start: int, count: int, laszip_record: bytes) -> None:
    """Validate the chunk count: lazrs allocates for it, and aborts if it cannot."""
    import lazrs

    check_available_bytes(start + 8, 1, len(data), "bytes")
    (table_offset,) = struct.unpack_from("<q", data.data, start)
    if table_offset == -1:  # A writer that could not seek stores the offset at the end.
        (table_offset,) = struct.unpack_from("<q", data.data, len(data) - 8)
    if not start < table_offset <= len(data) - 8:
        raise build_truncation_error(f"a chunk table at byte {table_offset}", f"{len(data)} bytes")
    (chunks,) = struct.unpack_from("<I", data.data, table_offset + 4)
    layout = lazrs.LazVlr(laszip_record)
    if chunks > table_offset - start or count > chunks * layout.chunk_size():
        raise ValueError(
            f"its header is wrong: it claims {count} points in {chunks} chunk(s) "
            f"of {table_offset - start} bytes in all"
        )
