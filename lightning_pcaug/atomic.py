"""Atomic file output: a file appears complete, or not at all.

A path that the user names is never overwritten. A command calls `check_output_paths` before its
work starts, and writes through `create_file` or `create_text_file`. `replace_file` is for the
package's own files, such as checkpoints and cache entries.
"""

import errno
import io
import itertools
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_output_paths(*paths: Path | None) -> None:
    """Raise unless each path can be created as a new file. `None` is skipped."""
    resolved_paths = set()
    for path in filter(None, paths):
        if os.path.lexists(path):
            raise _build_exists_error(path)
        if path.resolve() in resolved_paths:
            raise ValueError(f"{path} is given for two outputs: name different files")
        resolved_paths.add(path.resolve())
        ancestor = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
        if not ancestor.is_dir():
            raise NotADirectoryError(f"cannot create {path}: {ancestor} is not a directory")
        if not os.access(ancestor, os.W_OK | os.X_OK):
            raise PermissionError(f"cannot create {path}: {ancestor} is not writable")


def find_unused_path(path: Path) -> Path:
    """For a default output name: return the first free one of `a.png`, `a-2.png` and so on."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not os.path.lexists(each))


def create_file(path: Path) -> AbstractContextManager[BinaryIO]:
    """Open a seekable binary stream that becomes the new file `path` when the block succeeds.

    Raises `FileExistsError` if `path` exists, either before the block or after it.
    """
    check_output_paths(path)
    return _write_atomically(path, _rename_exclusively)


@contextmanager
def create_text_file(path: Path) -> Iterator[TextIO]:
    """`create_file` for UTF-8 text. Undecodable bytes of file names are written as escapes."""
    # Spreadsheets need the byte-order mark to read text that is not ASCII.
    encoding = "utf-8-sig" if path.suffix.lower() == ".csv" else "utf-8"
    with create_file(path) as file:
        text = io.TextIOWrapper(file, encoding, "backslashreplace", newline="")
        yield text
        text.detach()


def replace_file(path: Path) -> AbstractContextManager[BinaryIO]:
    """Open a binary stream that replaces `path` when the block succeeds."""
    return _write_atomically(path, os.replace)


@contextmanager
def _write_atomically(path: Path, rename: Callable[[Path, Path], None]) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        rename(temporary_path, path)
    except Exception as error:
        # A failed write names no file, and torch.save raises a RuntimeError while handling it.
        for cause in error, error.__context__:
            if isinstance(cause, OSError) and cause.errno in _NO_SPACE_ERRNOS:
                raise OSError(cause.errno, cause.strerror, str(path)) from error
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def _rename_exclusively(source: Path, target: Path) -> None:
    # Exclusive creation reserves the name. Unlike a hard link, it works on every file system.
    try:
        target.touch(exist_ok=False)
    except FileExistsError:
        raise _build_exists_error(target) from None
    try:
        source.replace(target)
    except OSError:
        target.unlink()
        raise


def _build_exists_error(path: Path) -> FileExistsError:
    return FileExistsError(f"{path} exists: name a new file, or remove that one")
