"""The variable-length records (VLRs) of a LAS file, and its extended ones (EVLRs)."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lightning_pcaug.data.readers.lengths import check_available_bytes

# Reserved, user id, record id, payload size, description.
VLR_HEADER, EVLR_HEADER = struct.Struct("<2s16sHH32s"), struct.Struct("<2s16sHQ32s")
LASZIP_KEY = b"laszip encoded", 22204


class Record(NamedTuple):
    """A VLR or EVLR: its user id and record id, and its offsets in the file."""

    key: tuple[bytes, int]
    start: int
    end: int

    @property
    def describes_compression(self) -> bool:
        """Whether this is LASzip's record or COPC's index, which do not fit rewritten points."""
        return self.key == LASZIP_KEY or self.key[0] == b"copc"


def list_records(
    data: np.ndarray, start: int, count: int, record_header: struct.Struct
) -> Iterator[Record]:
    """Yield the ``count`` records that begin at byte ``start``, without reading their payloads."""
    for _ in range(count):
        payload_start = start + record_header.size
        check_available_bytes(payload_start, 1, len(data), "bytes")
        _, user_id, record_id, size, _ = record_header.unpack_from(data.data, start)
        check_available_bytes(payload_start + size, 1, len(data), "bytes")
        key = user_id.partition(b"\0")[0], record_id
        yield Record(key, start, payload_start + size)
        start = payload_start + size
