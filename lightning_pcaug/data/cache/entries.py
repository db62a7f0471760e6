"""The disk cache of prepared arrays: one uncompressed NPZ file for each entry.

Entries are immutable, and named after everything that determines their contents. A process holds
a shared lock on each entry that it maps or writes, and no process removes a locked entry: on NFS,
that would invalidate the mapping.
"""

import errno
import hashlib
import json
import math
import mmap
import os
import shutil
import struct
import sys
import time
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import platformdirs

from lightning_pcaug.atomic import replace_file

if sys.platform != "win32":
    import fcntl
    import resource

type Arrays = dict[str, np.ndarray]
# Passes each cloud, in order, to its argument; then returns the entry's other arrays.
type Builder = Callable[[Callable[[np.ndarray], None]], Mapping[str, np.ndarray]]

# Increment this whenever the same files and settings would give other arrays.
_VERSION = 3
# Larger points are memory-mapped instead of read.
_MAX_READ_BYTES = 1 << 25
# The checksum of larger points is not verified, which would cost one more pass over the disk.
_MAX_VERIFIED_BYTES = 1 << 30
_DEFAULT_LIMIT_BYTES = 20 * 10**9
_ABANDONED_AFTER_SECONDS = 3600
# The ZIP format's local file header, up to the lengths of its name and its extra field.
_LOCAL_HEADER = struct.Struct("<26xHH")
# An extra field that makes the first local header 128 bytes long, to align the points.
_PADDING_FIELD = struct.pack("<HH64x", 0xD935, 64)


class _CacheWriteError(Exception):
    """Wraps an `OSError` of the cache, which a `Builder` would attribute to its source file."""


def get_cache_directory() -> Path:
    """Return ``$PCAUG_CACHE_DIR``, or else this package's directory in the user's cache."""
    name = os.environ.get("PCAUG_CACHE_DIR")
    return Path(name).expanduser() if name else platformdirs.user_cache_path("lightning_pcaug")


def get_entry_path(name: str) -> Path:
    """Return the path of the entry with this name."""
    return get_cache_directory() / "clouds" / f"{name}.npz"


def find_entries(prefix: str) -> list[Path]:
    """Return the entries whose names start with ``prefix``."""
    return sorted(get_entry_path(prefix).parent.glob(f"{prefix}*.npz"))


def compute_digest(value: object) -> str:
    """Return 24 hexadecimal digits that identify plain data under this version of the cache."""
    return hashlib.sha256(json.dumps([_VERSION, value]).encode()).hexdigest()[:24]


def read_file_status(path: Path) -> tuple[str, int, int, int] | None:
    """Return a file's path, size and times, or None if it cannot be accessed."""
    try:
        status = path.stat()
    except OSError:
        return None
    # The change time reveals an edit that keeps the size and restores the modification time.
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def load_or_build_entry(
    files: Sequence[Path],
    settings: object,
    get_shape: Callable[[], tuple[int, ...]],
    build: Builder,
) -> Arrays:
    """Return the result of `build_entry` for arrays that depend on all ``files`` together.

    ``settings`` is plain data that covers everything else on which they depend.
    """
    prefix = compute_digest([settings, list(map(str, files))])
    path = get_entry_path(f"{prefix}-{compute_digest(list(map(read_file_status, files)))}")
    if arrays := read_entry(path):
        return arrays
    with lock_building(prefix):
        # Another process may have built it while this one waited.
        arrays = read_entry(path) or build_entry(path, get_shape(), build)
        for superseded_path in set(find_entries(prefix)) - {path}:
            remove_entry(superseded_path)
        enforce_size_limit(path)
    return arrays


def read_entry(path: Path, names: Sequence[str] | None = None) -> Arrays | None:
    """Return an entry's arrays, or None if it is missing or damaged.

    Reading all arrays, and not only ``names``, counts as a use of the entry.
    """
    # A damaged entry can raise an error of any type, and is rebuilt in every case.
    with suppress(Exception), path.open("rb") as file:
        _lock_file(file)
        arrays = _read_arrays(file, names)
        if names is None:
            with suppress(OSError):
                os.utime(path)
        return arrays
    return None


def build_entry(path: Path, shape: tuple[int, ...], build: Builder) -> Arrays:
    """Store and return "points" of ``shape``, and the other arrays that ``build`` returns.

    The points are streamed to disk. If that fails, ``build`` is called again to fill memory.
    """
    byte_count = 4 * math.prod(shape)
    try:
        with replace_file(path) as file:
            _lock_file(file)
            if shutil.disk_usage(path.parent).free < byte_count:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path.parent))
            _write_arrays(file, shape, build)
            return _read_arrays(file)
    except (OSError, _CacheWriteError) as error:
        reason = (
            f"could not cache {byte_count / 1e9:.3g} GB of prepared shapes ({error}); "
            "set PCAUG_CACHE_DIR to a writable directory with enough space"
        )
    warnings.warn(reason, stacklevel=2)
    try:
        points = np.empty(shape, np.float32)
    except MemoryError:
        raise ValueError(f"{reason}. The shapes do not fit in memory either") from None
    rows = iter(points)
    return {**build(lambda cloud: np.copyto(next(rows), cloud)), "points": points}


@contextmanager
def lock_building(digest: str) -> Iterator[None]:
    """Wait until no other process builds the entry with this digest, to avoid repeating it."""
    path = get_cache_directory() / "locks" / digest[:2]  # At most 256 lock files exist.
    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            _lock_file(stack.enter_context(path.open("ab")), exclusive=True, wait=True)
        yield


def remove_entry(path: Path) -> bool:
    """Remove an entry unless a process has locked it. Return whether it was removed."""
    with suppress(OSError):
        with path.open("r+b") as file:
            if not _lock_file(file, exclusive=True):
                return False
        path.unlink()
        return True
    return False


def enforce_size_limit(kept_path: Path) -> None:
    """Remove abandoned temporary files, and the least recently used entries above the limit."""
    entries = []
    for path in kept_path.parent.glob("*"):
        with suppress(OSError):
            status = path.stat()
            if path.suffix == ".npz":
                entries.append((status.st_mtime, status.st_size, path))
            elif (
                path.suffix == ".partial"
                and time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS
            ):
                remove_entry(path)
    sizes = [size for _, size, _ in entries]
    excess_bytes = sum(sizes) - _get_size_limit(max(sizes, default=0))
    for _, size, path in sorted(entries):
        if excess_bytes > 0 and path != kept_path and remove_entry(path):
            excess_bytes -= size


def _get_size_limit(largest_entry_bytes: int) -> float:
    text = os.environ.get("PCAUG_CACHE_MAX_GB")
    if not text:  # A small data set must not evict one that took hours to prepare.
        return max(_DEFAULT_LIMIT_BYTES, 2 * largest_entry_bytes)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise ValueError(f"PCAUG_CACHE_MAX_GB must be a number of at least 0, got {text!r}")


def _write_arrays(file: BinaryIO, shape: tuple[int, ...], build: Builder) -> None:
    points_member = zipfile.ZipInfo("points.npy")
    points_member.extra = _PADDING_FIELD
    with zipfile.ZipFile(file, "w") as archive:
        with archive.open(points_member, "w", force_zip64=True) as stream:
            header = {"descr": "<f4", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(stream, header)

            def append_cloud(cloud: np.ndarray) -> None:
                try:
                    stream.write(np.ascontiguousarray(cloud, "<f4").tobytes())
                except OSError as error:
                    raise _CacheWriteError(error) from error

            arrays = build(append_cloud)
        # The list of names makes a damaged name in the ZIP directory an error.
        for name, array in {**arrays, "names": np.array(["points", *arrays])}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, np.asarray(array), allow_pickle=False)
    file.flush()


def _read_arrays(file: BinaryIO, names: Sequence[str] | None = None) -> Arrays:
    file.seek(0)
    with np.load(file, allow_pickle=False) as stored:
        member = stored.zip.getinfo("points.npy")
        is_mapped = member.file_size > _MAX_READ_BYTES
        return {
            name: _map_member(file, member) if name == "points" and is_mapped else stored[name]
            for name in names or stored["names"].tolist()
        }


def _map_member(file: BinaryIO, member: zipfile.ZipInfo) -> np.ndarray:
    """Map an array of the archive. The mapping duplicates the descriptor, and so keeps its lock."""
    file.seek(member.header_offset)
    file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), os.SEEK_CUR)
    start = file.tell()
    np.lib.format.read_magic(file)
    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    mapping = _map_file(file)
    contents = memoryview(mapping)[start : start + member.file_size]
    if member.file_size <= _MAX_VERIFIED_BYTES and zlib.crc32(contents) != member.CRC:
        raise zipfile.BadZipFile(f"{member.filename} has a wrong checksum")
    return np.frombuffer(mapping, dtype, math.prod(shape), file.tell()).reshape(shape)


def _map_file(file: BinaryIO) -> mmap.mmap:
    """Map ``file`` copy-on-write, so that a subclass can edit the points, or else read-only.

    The kernel counts a copy-on-write mapping as memory: it refuses one that exceeds the machine's,
    and charges it to RLIMIT_DATA.
    """
    if (
        sys.platform == "win32"
        or resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY
    ):
        with suppress(OSError):
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _lock_file(file: BinaryIO, exclusive: bool = False, wait: bool = False) -> bool:
    """Lock ``file`` until it is closed. Return False only if another lock conflicts."""
    if sys.platform != "win32":  # Windows itself refuses to remove a file that is in use.
        mode = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
        try:
            fcntl.flock(file, mode if wait else mode | fcntl.LOCK_NB)
        except OSError as error:  # Some file systems do not support locks.
            return not isinstance(error, BlockingIOError)
    return True
