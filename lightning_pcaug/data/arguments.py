"""Validation of constructor arguments."""

from collections.abc import Sequence


def check_fraction(name: str, fraction: float) -> None:
    """Raise `ValueError` unless ``fraction`` is in [0, 1)."""
    if not 0 <= fraction < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, got {fraction}")


def parse_names(name: str, names: Sequence[str]) -> tuple[str, ...]:
    """Return a sequence of strings as a tuple. A single string is an error."""
    if isinstance(names, str) or not all(isinstance(each, str) for each in names):
        raise ValueError(f"{name} must be a list of names, got {names!r}")
    return tuple(names)
