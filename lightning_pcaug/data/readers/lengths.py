"""Checking a header's counts against the file's size, before anything is allocated."""

from pathlib import Path

import numpy as np


def map_file(path: Path) -> np.ndarray:
    """Return a file's bytes as a read-only array, without reading them."""
    return np.asarray(np.memmap(path, mode="r"))


def build_truncation_error(claimed: str, actual: object) -> ValueError:
    """Return the error for a file that ends early: it is truncated, or a count is wrong."""
    return ValueError(f"is truncated or its header is wrong: it claims {claimed}, but has {actual}")


def check_available_bytes(count: int, record_size: int, available: int, description: str) -> None:
    """Raise unless ``count`` records of ``record_size`` bytes fit in ``available`` bytes."""
    if count < 0:
        raise ValueError(f"its header is wrong: it claims {count} {description}")
    if count * record_size > available:
        raise build_truncation_error(
            f"{count} {description}", f"bytes for {max(available, 0) // max(record_size, 1)}"
        )


def check_only_padding(rest: np.ndarray) -> None:
    """Raise if the bytes after the last record are not all zeros or line ends."""
    if rest.tobytes().strip(b"\0\r\n "):
        raise ValueError(f"its header is wrong: {len(rest)} more byte(s) follow than it claims")
