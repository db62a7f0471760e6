"""Labelling listed files by the rows of an annotations file."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import numpy as np

from lightning_pcaug.data.annotations import values
from lightning_pcaug.data.annotations.matching import FileIndex, find_file_column, match_rows
from lightning_pcaug.data.annotations.table import Table, read_table
from lightning_pcaug.data.annotations.values import TargetType
from lightning_pcaug.data.arguments import parse_names
from lightning_pcaug.data.datasets.file_list import FileList
from lightning_pcaug.data.loading.listing import warn_skipped_files
from lightning_pcaug.names import format_names
from lightning_pcaug.ops.checks import check_choice

_SPLIT_COLUMN = "split"


class Annotations:
    """An annotations file and the columns to use. `FolderDataModule` documents the arguments."""

    def __init__(
        self,
        path: Path,
        target_column: str | Sequence[str] | None,
        target_type: TargetType | None,
        group_column: str | None,
    ) -> None:
        names = [target_column] if isinstance(target_column, str) else target_column or ()
        self.path, self.target_names = path, parse_names("target_column", names)
        self._group_column, self._target_type = group_column, target_type
        if target_type is not None:
            check_choice(target_type, "target_type", get_args(TargetType))
        if not self.target_names and (group_column is None or target_type is not None):
            raise ValueError("annotations_file needs target_column, the column with the labels")
        if len(self.target_names) > 1:
            if target_type == "class" or len(set(names)) < len(names):
                raise ValueError(
                    "several values of target_column must be distinct numeric columns, got "
                    f"{list(names)} with target_type={target_type!r}"
                )
            self._target_type = "numeric"

    def label_files(self, root: Path, listing: FileList) -> FileList:
        """Return the files of ``listing`` that have a row, with that row's values."""
        try:
            return self._label_files(root, listing)
        except ValueError as error:
            raise ValueError(f"annotations_file {self.path}: {error}") from None

    def _label_files(self, root: Path, listing: FileList) -> FileList:
        group_names = [] if self._group_column is None else [self._group_column]
        table = read_table(self.path, [*self.target_names, *group_names])
        files = [file for file in listing.files if file != self.path]
        file_by_line = self._match_files(table, FileIndex(root, files))
        position_by_file = {file: position for position, file in enumerate(listing.files)}
        lines = sorted(file_by_line, key=lambda line: position_by_file[file_by_line[line]])
        positions = np.array([position_by_file[file_by_line[line]] for line in lines])
        listing = self._parse_rows(table.select_rows(lines), listing.take(positions))
        _check_repeated_rows(listing, lines)
        return listing.take(np.unique(positions, return_index=True)[1])

    def _match_files(self, table: Table, index: FileIndex) -> dict[int, Path]:
        """Return the file of each usable row by line number, and warn of other rows and files."""
        target_columns = [table.find_column(name) for name in self.target_names]
        file_column = find_file_column(table, index, excluded=target_columns)
        matches = match_rows(table, index, file_column)
        targets = [table.get_cells(name) for name in self.target_names]
        unmatched = [line for line, file in matches.items() if file is None]
        found = {line: file for line, file in matches.items() if file is not None}
        unlabelled = [line for line in found if any(values.is_missing(t[line]) for t in targets)]
        if len(unlabelled) == len(found):
            raise ValueError(f"no row has a value for {format_names(self.target_names)}")
        for lines, reason in (unmatched, "that name no file"), (unlabelled, "without a target"):
            if lines:
                examples = (f"{table.rows[line][file_column]!r} (line {line})" for line in lines)
                warnings.warn(
                    f"left out {len(lines)} row(s) of {self.path} {reason}: "
                    f"{format_names(examples, 20)}",
                    stacklevel=2,
                )
        named_files = set(found.values())
        unnamed_files = [file for file in index.files if file not in named_files]
        warn_skipped_files(unnamed_files, f"that no row of {self.path} names")
        return {line: found[line] for line in found.keys() - set(unlabelled)}

    def _parse_rows(self, table: Table, listing: FileList) -> FileList:
        """Return ``listing``, which has one file for each row, with the values of the rows."""
        if self.target_names:
            cells = table.get_cells(self.target_names[0])
            if (self._target_type or values.infer_target_type(cells)) == "class":
                class_names, labels = values.parse_classes(cells)
            else:
                class_names = list(self.target_names)
                labels = values.parse_targets(table, self.target_names)
            listing = listing._replace(class_names=class_names, labels=labels)
        if self._group_column is not None:
            groups = values.parse_groups(table.get_cells(self._group_column))
            listing = listing._replace(groups=groups)
        if table.find_column(_SPLIT_COLUMN) is not None:
            listing = listing._replace(splits=values.parse_splits(table.get_cells(_SPLIT_COLUMN)))
        return listing


def _check_repeated_rows(listing: FileList, lines: Sequence[int]) -> None:
    """Raise if two rows, which are adjacent in ``listing``, give one file different values."""
    columns = [x for x in (listing.labels, listing.groups, listing.splits) if x is not None]
    for row in range(1, len(lines)):
        is_repeat = listing.files[row] == listing.files[row - 1]
        if is_repeat and not all(np.array_equal(x[row], x[row - 1]) for x in columns):
            first, second = sorted(lines[row - 1 : row + 1])
            raise ValueError(
                f"lines {first} and {second} give {listing.files[row]} different values"
            )
