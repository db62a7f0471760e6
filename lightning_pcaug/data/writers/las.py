"""A LAS or LAZ file with added extra dimensions.

laspy's writer normalizes the header and the records that it knows, and refuses LAS 1.0 and COPC.
So those bytes are copied here, and only the counts and offsets that change are updated.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lightning_pcaug.data.readers.las import open_las
from lightning_pcaug.data.readers.las_records import (
    EVLR_HEADER,
    LASZIP_KEY,
    VLR_HEADER,
    list_records,
)
from lightning_pcaug.data.readers.lengths import map_file
from lightning_pcaug.data.writers.new_columns import NewColumns

# Byte offsets in the public header. The first starts the fields of `_LAYOUT_FIELDS`.
_LAYOUT_OFFSET, _WAVEFORM_OFFSET, _EVLR_OFFSET = 94, 227, 235
# Header size, offset of the points, VLR count, point format, point size.
_LAYOUT_FIELDS = struct.Struct("<HIIBH")
_COMPRESSED_FLAG = 0x80
_EXTRA_BYTES_KEY = b"LASF_Spec", 4
# Data type, options (the size, for data type 0) and name of an extra dimension.
_DESCRIPTOR = struct.Struct("<2xBB32s156x")
_DATA_TYPES = {"int32": 6, "float32": 9, "float64": 10}


def write_las(
    source: Path,
    stream: BinaryIO,
    columns: NewColumns,
    compress: bool,
    classification: np.ndarray | None = None,
) -> list[str]:
    """Copy the header, the records and every field, and return the new dimensions' names.

    The ``[V]`` codes in ``classification`` replace the points' own, except where they are negative.
    """
    import lazrs

    data = map_file(source)
    with open_las(source) as (header, chunks):
        columns.check_row_count(header.point_count)
        point_format = header.point_format
        if classification is not None:
            chunks = _classify_chunks(chunks, classification)
        descriptors, extra_names = _describe_extra_bytes(header)
        names = columns.choose_names([*point_format.dimension_names, *extra_names])
        for name, array in zip(names, columns.arrays, strict=True):
            descriptors += _DESCRIPTOR.pack(_DATA_TYPES[array.dtype.name], 0, name.encode())
        added_size = sum(array.itemsize for array in columns.arrays)
        new_vlrs = [_pack_vlr(_EXTRA_BYTES_KEY, descriptors)]
        if compress:
            extra_size = point_format.num_extra_bytes + added_size
            laszip = lazrs.LazVlr.new_for_compression(point_format.id, extra_size)
            new_vlrs.append(_pack_vlr(LASZIP_KEY, laszip.record_data()))
        format_byte = point_format.id | (_COMPRESSED_FLAG if compress else 0)
        _write_header(data, stream, new_vlrs, format_byte, point_format.size + added_size)
        if compress:
            compressor = lazrs.LasZipCompressor(stream, laszip)
            for rows in _extend_chunks(chunks, columns):
                compressor.compress_many(rows)
            compressor.done()
        else:
            stream.writelines(rows.data for rows in _extend_chunks(chunks, columns))
    _write_evlrs(data, header, stream)
    return names


def get_max_classification(source: Path) -> int:
    """Return the largest code that the point format of a LAS or LAZ file can hold."""
    with open_las(source) as (header, _):
        return int(header.point_format.dimension_by_name("classification").max)


def _describe_extra_bytes(header: Any) -> tuple[bytes, list[str]]:
    """Return descriptors that cover all the source's extra bytes, and the names in them."""
    remaining_size = header.point_format.num_extra_bytes
    descriptors, names = [], []
    for vlr in header.vlrs.get("ExtraBytesVlr") if remaining_size else ():
        for descriptor in vlr.extra_bytes_structs:
            remaining_size -= descriptor.dtype().itemsize
            if remaining_size < 0:
                raise ValueError("its header is wrong: it describes more extra bytes than it has")
            descriptors.append(bytes(descriptor))
            names.append(descriptor.name.decode(errors="replace"))
    # Undescribed bytes precede the new dimensions, whose offsets follow from all descriptors.
    for index, start in enumerate(range(0, remaining_size, 255)):
        name = f"ExtraBytes{index or ''}"
        descriptors.append(_DESCRIPTOR.pack(0, min(255, remaining_size - start), name.encode()))
    return b"".join(descriptors), names


def _pack_vlr(key: tuple[bytes, int], payload: bytes) -> bytes:
    return VLR_HEADER.pack(b"", *key, len(payload), b"") + payload


def _write_header(
    data: np.ndarray, stream: BinaryIO, new_vlrs: list[bytes], format_byte: int, point_size: int
) -> None:
    """Write everything that precedes the points."""
    header_size, points_start, vlr_count, _, _ = _LAYOUT_FIELDS.unpack_from(
        data.data, _LAYOUT_OFFSET
    )
    records = list(list_records(data, header_size, vlr_count, VLR_HEADER))
    vlrs = [
        data[record.start : record.end].tobytes()
        for record in records
        if record.key != _EXTRA_BYTES_KEY and not record.describes_compression
    ] + new_vlrs
    padding = data[records[-1].end if records else header_size : points_start].tobytes()
    output = bytearray().join([data[:header_size].tobytes(), *vlrs, padding])
    layout = header_size, len(output), len(vlrs), format_byte, point_size
    _LAYOUT_FIELDS.pack_into(output, _LAYOUT_OFFSET, *layout)
    stream.write(output)


def _classify_chunks(chunks: Iterator[Any], classification: np.ndarray) -> Iterator[Any]:
    first_row = 0
    for points in chunks:
        codes = classification[first_row : first_row + len(points)]
        points.classification = np.where(codes < 0, points.classification, codes)
        first_row += len(points)
        yield points


def _extend_chunks(chunks: Iterator[Any], columns: NewColumns) -> Iterator[np.ndarray]:
    """Yield the bytes of each chunk of points, with the new values after each point."""
    first_row = 0
    for points in chunks:
        rows = points.array.view(np.uint8).reshape(len(points), -1)
        yield columns.append_bytes(rows, first_row).reshape(-1)
        first_row += len(points)


def _write_evlrs(data: np.ndarray, header: Any, stream: BinaryIO) -> None:
    """Copy the records that follow the points, and update their offsets in the header."""
    waveform_start = header.start_of_waveform_data_packet_record
    if header.version.minor >= 4:
        start, count = header.start_of_first_evlr, header.number_of_evlrs
    else:  # LAS 1.3 has at most one such record, which holds waveforms.
        start, count = waveform_start, int(0 < waveform_start < len(data))
    new_starts = {}
    stream.seek(0, 2)
    for record in list_records(data, start, count, EVLR_HEADER):
        if not record.describes_compression:
            new_starts[record.start] = stream.tell()
            stream.write(data[record.start : record.end].data)
    if waveform_start in new_starts:
        stream.seek(_WAVEFORM_OFFSET)
        stream.write(struct.pack("<Q", new_starts[waveform_start]))
    if header.version.minor >= 4:
        stream.seek(_EVLR_OFFSET)
        stream.write(struct.pack("<QI", min(new_starts.values(), default=0), len(new_starts)))
