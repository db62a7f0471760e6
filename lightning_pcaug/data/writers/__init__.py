"""Copying a point file with added per-point columns. Everything else in the file is kept."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from lightning_pcaug.atomic import create_file
from lightning_pcaug.data.readers import ColumnSelection, is_cloud_directory
from lightning_pcaug.data.readers.las import LAS_SUFFIXES
from lightning_pcaug.data.readers.table import TABLE_SUFFIXES
from lightning_pcaug.data.writers.arrays import (
    write_bin,
    write_cloud_directory,
    write_npy,
    write_npz,
)
from lightning_pcaug.data.writers.las import write_las
from lightning_pcaug.data.writers.new_columns import NewColumns
from lightning_pcaug.data.writers.pcd import write_pcd
from lightning_pcaug.data.writers.ply import write_ply
from lightning_pcaug.data.writers.table import write_table

_WRITERS = {
    ".ply": write_ply,
    ".pcd": write_pcd,
    ".npy": write_npy,
    ".npz": write_npz,
    ".bin": write_bin,
    **dict.fromkeys(TABLE_SUFFIXES, write_table),
}


def get_output_suffixes(source: Path) -> tuple[str, ...]:
    """Return the suffixes that a copy of ``source`` can have, its own first.

    A cloud directory has ``("",)``. A format that cannot hold an added column has none.
    """
    if is_cloud_directory(source):
        return ("",)
    suffix = source.suffix.lower()
    if suffix in LAS_SUFFIXES:
        return (suffix, *(other for other in LAS_SUFFIXES if other != suffix))
    return (suffix,) if suffix in _WRITERS else ()


def can_store_text(source: Path) -> bool:
    """Return whether a column added to ``source`` may hold words."""
    return is_cloud_directory(source) or source.suffix.lower() in (".npz", *TABLE_SUFFIXES)


def write_with_columns(
    source: Path,
    output: Path,
    columns: Mapping[str, np.ndarray],
    selection: ColumnSelection,
    classification: np.ndarray | None = None,
) -> list[str]:
    """Create ``output`` as a copy of ``source`` with added columns, and return their names.

    A name that ``source`` already has gets the prefix ``predicted_``, then a number.

    Args:
        source: A point file, a PLY mesh or a cloud directory.
        output: A new path that ends in one of `get_output_suffixes`. It appears complete or not
            at all.
        columns: A ``[V]`` array for each name, with a value for every row of `read_geometry`.
            It may hold words only if `can_store_text` of the source.
        selection: Its ``columns`` names the columns of a file that names none.
        classification: For a LAS or LAZ output, new ``[V]`` codes for that field. A point whose
            code is negative keeps its own.
    """
    new_columns = NewColumns(columns)
    selection = ColumnSelection(columns=selection.columns, keep_degrees=True)
    if is_cloud_directory(source):
        return write_cloud_directory(source, output, new_columns, selection)
    output_suffix = output.suffix.lower()
    with create_file(output) as stream:
        if output_suffix in LAS_SUFFIXES:
            return write_las(source, stream, new_columns, output_suffix == ".laz", classification)
        return _WRITERS[output_suffix](source, stream, new_columns, selection)
