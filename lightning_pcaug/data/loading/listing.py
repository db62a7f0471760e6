"""Finding the shape files among the other entries of a directory tree."""

import os
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_pcaug.data.readers import SUFFIXES, is_cloud_directory
from lightning_pcaug.data.readers.text import iterate_nonblank_lines, read_text_blocks
from lightning_pcaug.names import decode_name, format_names

if TYPE_CHECKING:
    from lightning_pcaug.data.labels.sources import LabelSource

# The subdirectories and the files of one directory.
type Listing = tuple[list[Path], list[Path]]
# A shape's file, its class index, and its split as a value of `SPLITS`.
type ListedFile = tuple[Path, int, str | None]

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
# Entries that operating systems, editors and exporters create beside the shapes.
_IGNORED_NAME = re.compile(
    r"(?:\.|~\$).*|.*~|__MACOSX|\$RECYCLE\.BIN|System Volume Information|@eaDir|lost\+found"
    r"|Icon\r|.*:Zone\.Identifier|(?:readme|licen[cs]e)(?:\.txt)?"
    r"|.*\.(?:db|ini|md|mtl|png|jpe?g)",
    re.I,
)


def read_names(listing: Path) -> list[str]:
    """Return the non-blank lines of a list file."""
    return [line.strip() for line in iterate_nonblank_lines(read_text_blocks(listing))]


def check_root(root: Path) -> None:
    """Raise `FileNotFoundError` unless a datamodule's ``root`` is a directory."""
    if not root.is_dir():
        raise FileNotFoundError(f"root is not a directory: {root}")


def list_directory(directory: Path) -> Listing:
    """Return the subdirectories and the files in ``directory``, sorted, without ignored names.

    A cloud directory, which holds ``coord.npy``, is listed as a file.
    """
    directories: list[Path] = []
    files: list[Path] = []
    with os.scandir(directory) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if not _IGNORED_NAME.fullmatch(entry.name):
                path = directory / entry.name
                is_directory = entry.is_dir() and not is_cloud_directory(path)
                (directories if is_directory else files).append(path)
    return directories, files


def decode_class_name(directory: Path) -> str:
    """Return the name of a class directory as text that is the same on every system."""
    # macOS stores accents separately from their letters.
    return unicodedata.normalize("NFC", decode_name(directory.name))


def is_shape_file(path: Path) -> bool:
    """Return whether a reader exists for this file or cloud directory."""
    return path.suffix.lower() in SUFFIXES or is_cloud_directory(path)


def find_shape_files(
    directory: Path,
    labels: "LabelSource | None" = None,
    list_entries: Callable[[Path], Listing] = list_directory,
) -> list[Path]:
    """Return the shape files at any depth under ``directory``, and warn of other formats.

    Args:
        directory: The directory to search. A cloud directory is its own result.
        labels: Their label files and label directories are excluded.
        list_entries: Lists one directory.
    """
    if is_cloud_directory(directory):
        return [directory]
    label_directory_name = labels and labels.directory_name
    visited: set[Path] = set()

    def walk_tree(parent: Path, is_below_gltf: bool) -> Iterator[Path]:
        if (resolved := parent.resolve()) in visited:  # Symbolic links can form a cycle.
            return
        visited.add(resolved)
        directories, files = list_entries(parent)
        is_below_gltf = is_below_gltf or any(file.suffix.lower() == ".gltf" for file in files)
        yield from (file for file in files if not (is_below_gltf and file.suffix.lower() == ".bin"))
        for child in directories:
            if child.name != label_directory_name:
                yield from walk_tree(child, is_below_gltf)

    files = list(walk_tree(directory, False))
    if labels:
        files = labels.exclude_label_files(files)
    other_files = [file for file in files if not is_shape_file(file)]
    # Without part_labels, SemanticKITTI's label files are expected and unused.
    warn_skipped_files(
        [file for file in other_files if file.suffix != ".label"], "in other formats"
    )
    return list(filter(is_shape_file, files))


def list_input_files(
    paths: Sequence[str | Path] | str | Path, labels: "LabelSource | None" = None
) -> list[Path]:
    """Return the files in ``paths``, with each directory replaced by `find_shape_files` of it."""
    files = []
    for name in [paths] if isinstance(paths, str | Path) else paths:
        path = Path(name).expanduser()
        found = find_shape_files(path, labels) if path.is_dir() else [path]
        if not found:
            raise ValueError(f"no mesh or point files in {path}")
        files += found
    if not files:
        raise ValueError("no files were given")
    return files


def select_present_files(
    listed: Sequence[ListedFile], directory: Path, dataset_name: str
) -> list[ListedFile]:
    """Return the entries of a benchmark's lists whose files exist, and warn of the others."""
    absent = {file: file.stem for file, _, _ in listed if not file.is_file()}
    if not (present := [entry for entry in listed if entry[0] not in absent]):
        raise FileNotFoundError(f"{directory} has none of the shapes that its lists name")
    if absent:
        reason = f"{len(absent)} listed shape(s) are absent ({format_names(absent.values())})"
        warn_incomplete(directory, dataset_name, reason)
    return present


def warn_incomplete(directory: Path, dataset_name: str, reason: str) -> None:
    """Warn that ``directory`` holds only a subset of a benchmark."""
    warnings.warn(
        f"{directory} is not a whole {dataset_name}: {reason}. "
        "Scores on it are not comparable with others.",
        stacklevel=2,
    )


def warn_skipped_files(files: Sequence[Path], reason: str) -> None:
    """Warn that ``files``, if there are any, are not part of the data set."""
    if files:
        message = f"left out {len(files)} file(s) {reason}: {format_names(files)}"
        warnings.warn(message, stacklevel=2)
