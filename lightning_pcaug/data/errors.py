"""Errors and warnings that summarize many files at once."""

import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from lightning_pcaug.names import decode_name, format_names

# From this many files on, a cause that they share is printed once.
_MIN_GROUP_SIZE = 3
_NUMBER = r"-?\d+(\.\d+)?(e[-+]\d+)?"
# For each count that preparation returns: the start and the end of its warning.
_REMOVAL_WARNINGS = {
    "dropped": ("dropped {} row(s) with no return (NaN, infinity or 0 0 0)", ""),
    "flagged": (
        "excluded {} point(s) flagged as withheld or noise",
        "; pass noise_classes=[] if those LAS codes are your own classes",
    ),
    "outliers": ("removed {} isolated point(s)", "; pass remove_outliers=False to keep them"),
}


class UnusableFilesError(ValueError):
    """Raised when some files cannot be read or prepared as clouds. The message lists them all.

    Args:
        problems: A `(path, cause)` pair for each file. It is stored as the attribute `problems`.
    """

    def __init__(self, problems: Sequence[tuple[Path, str]]) -> None:
        super().__init__(problems)
        self.problems = list(problems)

    def __str__(self) -> str:
        title = f"{len(self.problems)} file(s) cannot be used:"
        return "\n".join([title, *_format_problems(self.problems)])


def _format_problems(problems: Sequence[tuple[Path, str]]) -> list[str]:
    """Return lines that list every file, grouped by cause.

    Causes are similar if they differ only in numbers and in the name of the file.
    """
    groups: dict[str, list[tuple[Path, str]]] = {}
    for path, cause in problems:
        pattern = re.sub(_NUMBER, "#", cause.replace(f"{Path(path).stem}.", "#."))
        groups.setdefault(pattern, []).append((path, cause))
    lines = []
    for group in groups.values():
        if len(group) < _MIN_GROUP_SIZE:
            lines += [f"  {path}: {cause}" for path, cause in group]
        else:
            # The cause comes last, so that it stays on the screen after a long list.
            *others, (last_path, last_cause) = group
            lines.append(f"  {len(group)} files with a similar cause, which is given for the last:")
            lines += [f"    {path}" for path, _ in others]
            lines.append(f"    {last_path}: {last_cause}")
    return list(map(decode_name, lines))


def describe_error(error: Exception) -> str:
    """Return the cause of a failure to read or prepare a file, as text that follows its name."""
    if isinstance(error, ValueError):
        return str(error)
    if isinstance(error, OSError):
        return error.strerror or str(error)
    if isinstance(error, MemoryError):
        return "does not fit in memory"
    return f"is damaged ({type(error).__name__}: {error})"


def warn_removed_points(files: Sequence[Path], counts: Mapping[str, np.ndarray]) -> None:
    """Warn once for each nonzero `[S]` count among "dropped", "flagged" and "outliers"."""
    for name, (action, remedy) in _REMOVAL_WARNINGS.items():
        if name in counts and len(indices := np.flatnonzero(counts[name])):
            examples = format_names(f"{files[i]} ({counts[name][i]})" for i in indices.tolist())
            warnings.warn(
                f"{action.format(counts[name].sum())} from {len(indices)} file(s): "
                f"{examples}{remedy}",
                stacklevel=2,
            )


def warn_unlike_training(messages: Sequence[tuple[Path, str]]) -> None:
    """Warn once of all files for which `check_cloud_range` returned a message."""
    if messages:
        examples = messages[:5]
        lines = _format_problems(examples)
        if len(messages) > len(examples):
            lines.append(f"  and {len(messages) - len(examples)} more")
        title = f"{len(messages)} file(s) are unlike the training data:"
        warnings.warn("\n".join([title, *lines]), stacklevel=2)


class PreparationWarnings:
    """Collects what preparing each of ``files`` reports, to warn once of all of them."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._files = files
        self._removed_counts = {name: np.zeros(len(files), np.int64) for name in _REMOVAL_WARNINGS}
        self._range_messages: list[tuple[Path, str]] = []

    def add_file(
        self, index: int, removed_counts: Mapping[str, int], range_message: str | None
    ) -> None:
        """Record the counts of removed points, and the result of `check_cloud_range`."""
        for name, count in removed_counts.items():
            self._removed_counts[name][index] = count
        if range_message:
            self._range_messages.append((self._files[index], range_message))

    def emit_warnings(self) -> None:
        """Warn of removed points, and of files that are unlike the training data."""
        warn_removed_points(self._files, self._removed_counts)
        warn_unlike_training(self._range_messages)
