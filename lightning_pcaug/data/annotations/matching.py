"""Finding the file that each row of an annotations file names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from lightning_pcaug.data.annotations.table import Table
from lightning_pcaug.data.readers import SUFFIXES
from lightning_pcaug.names import decode_name, format_names

_FILE_COLUMN_NAMES = ("file", "filename", "filepath", "path")

# The case-folded directories of a path, then its name.
type _Key = tuple[str, ...]


class FileIndex:
    """Looks up the files under ``root`` by name, with or without directories and extension."""

    def __init__(self, root: Path, files: Sequence[Path]) -> None:
        self.files = files
        self._by_path: dict[_Key, list[Path]] = defaultdict(list)
        self._by_path_end: dict[_Key, list[Path]] = defaultdict(list)
        for file in files:
            path = decode_name("/".join(file.parts[len(root.parts) :]))
            for key in {_build_key(path), _build_key(_remove_extension(path))}:
                self._by_path[key].append(file)
                for start in range(1, len(key)):
                    self._by_path_end[key[start:]].append(file)

    def find_files(self, name: str) -> list[Path]:
        """Return the files that ``name`` may denote. A converted file has another extension."""
        for key in _build_key(name), _build_key(_remove_extension(name)):
            if files := self._by_path.get(key) or self._by_path_end.get(key):
                return files
            # The name may start with directories above the root, or on another machine.
            for start in range(1, len(key)):
                if files := self._by_path.get(key[start:]):
                    return files
        return []


def find_file_column(table: Table, index: FileIndex, excluded: Collection[int | None]) -> int:
    """Return the column that names the files: by its header, or else by its cells."""
    columns = [column for column in range(len(table.header)) if column not in excluded]
    named = [c for name in _FILE_COLUMN_NAMES if (c := table.find_column(name)) in columns]
    matches = {
        column: [index.find_files(row[column]) for row in table.rows.values()]
        for column in named[:1] or columns
        if column is not None
    }
    counts = {c: len({files[0] for files in found if files}) for c, found in matches.items()}
    if not any(counts.values()):
        first_row = next(iter(table.rows.values()), [])
        raise ValueError(
            f"no row names a file under the root. The first row has "
            f"{format_names(map(repr, first_row), 10) or 'no cells'}, and the files are "
            f"{format_names((file.name for file in index.files), 3)}"
        )
    best = max(counts, key=counts.__getitem__)
    for column, count in counts.items():  # Row numbers match files that are named by numbers.
        pairs = zip(matches[column], matches[best], strict=True)
        if 2 * count >= counts[best] and any(a and b and a != b for a, b in pairs):
            raise ValueError(
                f"the columns {table.header[best]!r} and {table.header[column]!r} both hold "
                "names of files; name the correct one 'file'"
            )
    return best


def match_rows(table: Table, index: FileIndex, file_column: int) -> dict[int, Path | None]:
    """Return the file of each row, by line number. Raises if a name denotes several files."""
    matches: dict[int, Path | None] = {}
    for line, row in table.rows.items():
        files = index.find_files(row[file_column])
        if len(files) > 1:
            raise ValueError(
                f"{row[file_column]!r} on line {line} matches {format_names(files)}; add its "
                "directory or extension, or rename a file"
            )
        matches[line] = files[0] if files else None
    return matches


def _remove_extension(name: str) -> str:
    suffix = PurePosixPath(name).suffix
    return name.removesuffix(suffix) if suffix.lower() in SUFFIXES else name


def _build_key(path: str) -> _Key:
    segments = re.split(r"[/\\]", unicodedata.normalize("NFC", path).casefold())
    # A spreadsheet saves the name 007 as 7, and pandas may save it as 7.0.
    return tuple(re.sub(r"^0*(\d+)(?:\.0)?$", r"\1", p) for p in segments if p not in ("", "."))
