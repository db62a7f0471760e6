"""NumPy files, raw float32 files and cloud directories with added columns."""

import math
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import BinaryIO

import numpy as np

from lightning_pcaug.atomic import check_output_paths
from lightning_pcaug.data.readers import ColumnSelection, list_cloud_files, read_geometry
from lightning_pcaug.data.readers.arrays import parse_bin, parse_npy
from lightning_pcaug.data.readers.lengths import map_file
from lightning_pcaug.data.writers.new_columns import NewColumns


def write_npy(
    source: Path, stream: BinaryIO, columns: NewColumns, selection: ColumnSelection
) -> list[str]:
    """Append fields to records, or columns to a ``[V, C]`` or ``[H, W, C]`` array."""
    array = parse_npy(map_file(source))
    if array.dtype.names:
        names = columns.choose_names(array.dtype.names)
        columns.check_row_count(array.size)
        fields = {name: array[name] for name in array.dtype.names}
        fields |= zip(names, (each.reshape(array.shape) for each in columns.arrays), strict=True)
        dtype = [(name, each.dtype, each.shape[array.ndim :]) for name, each in fields.items()]
        np.save(stream, np.rec.fromarrays(list(fields.values()), dtype, array.shape))
        return names
    columns.check_row_count(math.prod(array.shape[:-1]))
    # The array keeps its dtype unless that would round a new value.
    is_exact = all(_is_exact_in(each, array.dtype) for each in columns.arrays)
    np.save(stream, _append_columns(array, columns, array.dtype if is_exact else np.dtype(float)))
    return columns.choose_names(selection.columns or ())


def write_bin(
    source: Path, stream: BinaryIO, columns: NewColumns, selection: ColumnSelection
) -> list[str]:
    """Append float32 values to each row."""
    table = parse_bin(map_file(source), selection)
    columns.check_row_count(len(table))
    stream.write(_append_columns(table, columns, table.dtype).tobytes())
    return columns.choose_names(selection.columns or ())


def write_npz(
    source: Path, stream: BinaryIO, columns: NewColumns, selection: ColumnSelection
) -> list[str]:
    """Copy the archive, and add an array for each column."""
    columns.check_row_count(len(read_geometry(source, selection).vertices))
    with source.open("rb") as file:
        shutil.copyfileobj(file, stream)
    with zipfile.ZipFile(stream, "a") as archive:
        existing_names = [name.removesuffix(".npy") for name in archive.namelist()]
        names = columns.choose_names([*existing_names, *(selection.columns or ())])
        archive.compression = archive.infolist()[0].compress_type
        for name, array in zip(names, columns.arrays, strict=True):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    return names


def write_cloud_directory(
    source: Path, output: Path, columns: NewColumns, selection: ColumnSelection
) -> list[str]:
    """Copy the files directly in ``source``, and add an NPY file for each column."""
    check_output_paths(output)
    columns.check_row_count(len(read_geometry(source, selection).vertices))
    existing_names = [path.stem for path in list_cloud_files(source)]
    names = columns.choose_names([*existing_names, *(selection.columns or ())])
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", output.parent) as temporary_directory:
        # A temporary directory is private to its owner, unlike one made inside it.
        copy = Path(temporary_directory, "cloud")
        copy.mkdir()
        for path in filter(Path.is_file, source.iterdir()):
            shutil.copyfile(path, copy / path.name)
        for name, array in zip(names, columns.arrays, strict=True):
            np.save(copy / f"{name}.npy", array)
        copy.rename(output)
    return names


def _is_exact_in(values: np.ndarray, dtype: np.dtype) -> bool:
    with np.errstate(invalid="ignore", over="ignore"):
        return np.array_equal(values.astype(dtype), values, equal_nan=True)


def _append_columns(array: np.ndarray, columns: NewColumns, dtype: np.dtype) -> np.ndarray:
    added = [each.reshape(*array.shape[:-1], 1) for each in columns.arrays]
    return np.concatenate([array, *added], axis=-1, dtype=dtype, casting="unsafe")
