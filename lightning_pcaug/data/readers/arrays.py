"""Points in NumPy's files, in Pointcept's directories of them, and in raw float32 files."""

import io
import math
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from lightning_pcaug.data.geometry import Geometry
from lightning_pcaug.data.readers.columns import (
    COLOURS,
    XYZ,
    ColumnSelection,
    build_geometry,
    canonicalise_name,
    find_coordinate_names,
)
from lightning_pcaug.data.readers.lengths import check_available_bytes, map_file
from lightning_pcaug.data.readers.unnamed import (
    SAMPLE_ROWS,
    check_assumed_coordinates,
    name_columns,
)
from lightning_pcaug.structures.channels import NORMAL_CHANNELS

# The names, in `canonicalise_name` spelling, of an archive's arrays.
_POINTS = ("points", "xyz", "pos", "positions", "coord", "coords", "vertices", "pc", "pointcloud")
_COORDINATES_NAME = "coord"
_FACES = ("faces", "triangles")
_TRIPLES = {
    **dict.fromkeys(["normal", "normals"], NORMAL_CHANNELS),
    **dict.fromkeys(["color", "colors", "colour", "colours", "rgb", "rgba"], COLOURS),
}
# A larger last axis of an [H, W, C] array indicates that the channels come first.
_MAX_PIXEL_VALUES = 10


def read_npy(path: Path, selection: ColumnSelection) -> Geometry:
    """Return the points of a ``[V, C]`` or ``[H, W, C]`` array, or of records with x, y and z."""
    return _read_points(parse_npy(map_file(path)), {}, selection)


def read_npz(path: Path, selection: ColumnSelection) -> Geometry:
    """Return an archive's array of points; its other arrays of that length are columns too."""
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        is_truncated = map_file(path)[:2].tobytes() == b"PK"
        raise ValueError("is truncated" if is_truncated else "is not an NPZ file") from None
    with archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}

        def load_array(name: str) -> np.ndarray:
            return parse_npy(np.frombuffer(archive.read(members[name]), np.uint8))

        return _read_named_arrays(list(members), load_array, selection)


def is_cloud_directory(path: Path) -> bool:
    """Return whether ``path`` is a directory that holds ``coord.npy``, and so is one cloud."""
    return (path / f"{_COORDINATES_NAME}.npy").is_file()


def list_cloud_files(path: Path) -> list[Path]:
    """Return the sorted NPY files of a cloud directory, except hidden ones; or else ``[path]``."""
    return sorted(filter(Path.is_file, path.glob("[!.]*.npy"))) if path.is_dir() else [path]


def read_cloud_directory(directory: Path, selection: ColumnSelection) -> Geometry:
    """Return the points of ``coord.npy``; every other array is a column named by its stem."""

    def load_array(name: str) -> np.ndarray:
        path = directory / f"{name}.npy"
        try:
            if path.stat().st_size == 0:
                raise ValueError("is empty")
            return parse_npy(map_file(path))
        except ValueError as error:
            raise ValueError(f"its {path.name} {error}") from None

    names = [path.stem for path in list_cloud_files(directory)]
    geometry = _read_named_arrays(names, load_array, selection, _COORDINATES_NAME)
    return geometry._replace(up_axis="z")  # Pointcept's convention.


def _read_named_arrays(
    names: Sequence[str],
    load_array: Callable[[str], np.ndarray],
    selection: ColumnSelection,
    points_name: str | None = None,
) -> Geometry:
    """Return the points among named arrays, loading only those that ``selection`` needs."""
    keys = {name: canonicalise_name(name) for name in names}
    requested = {
        *map(canonicalise_name, selection.features),
        *(NORMAL_CHANNELS if selection.normals else ()),
    }
    if selection.label is not None:
        requested.add(canonicalise_name(selection.label))
    # An array that is not loaded is still listed in the error for an absent column.
    others = {
        name: load_array(name) if requested.intersection(_TRIPLES.get(key, [key])) else None
        for name, key in keys.items()
    }
    if points_name is None and (position := find_coordinate_names(names)):
        axis_names = [name for name in names if keys[name] in position]
        axes = [load_array(name).reshape(-1) for name in axis_names]
        others = {name: array for name, array in others.items() if name not in axis_names}
        return _join_columns(axis_names, axes, others, selection)
    points_name = points_name or _find_points_array(keys, load_array)
    del others[points_name]
    geometry = _read_points(load_array(points_name), others, selection)
    for name in (name for name in names if keys[name] in _FACES):
        faces = load_array(name)
        if faces.dtype.kind not in "iu" or faces.shape[1:] != (3,):
            raise ValueError(f"its {name} are {faces.dtype} {faces.shape}, not integers [F, 3]")
        return geometry._replace(faces=faces)
    return geometry


def read_bin(path: Path, selection: ColumnSelection) -> Geometry:
    """Return rows of little-endian float32 values, as KITTI and nuScenes store them."""
    table = parse_bin(map_file(path), selection)
    return build_geometry(selection.columns or (), list(table.T), selection)


def parse_bin(data: np.ndarray, selection: ColumnSelection) -> np.ndarray:
    """Return a raw file's bytes as a ``[V, C]`` array, for the C names in ``selection.columns``."""
    if not selection.columns:
        raise ValueError(
            "does not say what its columns are; name them with columns=[...]: "
            "x, y, z, intensity for KITTI, and a fifth, ring, for nuScenes"
        )
    width = len(selection.columns)
    if len(data) % (4 * width):
        raise ValueError(f"has {len(data)} bytes, which are not whole rows of {width} float32")
    return data.view("<f4").reshape(-1, width)


def parse_npy(data: np.ndarray) -> np.ndarray:
    """Return the array in an NPY file's bytes. `np.load` would allocate what the header claims."""
    stream = io.BytesIO(data[: 1 << 16].tobytes())
    try:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, is_fortran_order, dtype = np.lib.format.read_array_header_2_0(stream)
    except ValueError as error:
        # A complete header ends with a line break.
        is_truncated = (
            stream.getvalue().startswith(b"\x93NUMPY") and b"\n" not in stream.getvalue()[10:]
        )
        raise ValueError(
            "is truncated" if is_truncated else f"is not a NumPy array: {error}"
        ) from None
    if dtype.hasobject:
        raise ValueError(
            "holds pickled objects, not an array of numbers; save it with a numeric or str dtype"
        )
    check_available_bytes(math.prod(shape), dtype.itemsize, len(data) - stream.tell(), "values")
    return np.ndarray(
        shape, dtype, data.data, stream.tell(), order="F" if is_fortran_order else "C"
    )


def _find_points_array(keys: dict[str, str], load_array: Callable[[str], np.ndarray]) -> str:
    """Return the name of the array of points; ``keys`` maps each name to its canonical form."""
    candidates = [name for name, key in keys.items() if key in _POINTS] or [
        name
        for name, key in keys.items()
        if key not in (*_TRIPLES, *_FACES, "label", "labels", "intensity")
    ]
    if len(candidates) > 1:
        candidates = [name for name in candidates if _has_several_columns(load_array(name))]
    if len(candidates) != 1:
        raise ValueError(f"is ambiguous: of its arrays ({', '.join(keys)}), call one 'points'")
    return candidates[0]


def _has_several_columns(array: np.ndarray) -> bool:
    return bool(array.dtype.names) or (array.ndim > 1 and array.shape[-1] > 1)


def _read_points(
    array: np.ndarray, others: dict[str, np.ndarray | None], selection: ColumnSelection
) -> Geometry:
    if array.dtype.names:
        names = [name for name in array.dtype.names if array.dtype[name].kind in "fiubSU"]
        columns = [array[name].reshape(-1) for name in names]
    else:
        table = _reshape_to_table(array)
        sample = table[:: 1 + len(table) // SAMPLE_ROWS].astype(np.float64)
        names, columns = name_columns(sample, selection), list(table.T)
    geometry = _join_columns(names, columns, others, selection)
    if not array.dtype.names and not selection.columns:
        check_assumed_coordinates(geometry.vertices, names)
    return geometry


def _join_columns(
    names: list[str],
    columns: list[np.ndarray],
    others: dict[str, np.ndarray | None],
    selection: ColumnSelection,
) -> Geometry:
    """Return the geometry of ``columns`` and the ``others`` arrays; None is an unneeded array."""
    names, columns, row_count = list(names), list(columns), len(columns[0])
    for name, array in others.items():
        key = canonicalise_name(name)
        if array is None:
            if key not in (*_TRIPLES, *XYZ, *NORMAL_CHANNELS):
                names.append(name)
                columns.append(np.empty(0))
            continue
        components = _TRIPLES.get(key, (name,))
        width = array.shape[-1] if key in _TRIPLES and array.ndim > 1 else 1
        if width < len(components) or array.size != width * row_count:
            raise ValueError(f"its {name} have shape {array.shape}, for {row_count} points")
        names += components
        columns += list(array.reshape(-1, width).T[: len(components)])
    return build_geometry(names, columns, selection)


def _reshape_to_table(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "fiu" or array.ndim not in (2, 3) or array.shape[-1] < len(XYZ):
        raise ValueError(
            f"holds {array.dtype} of shape {array.shape}, not numbers [points, 3+] or [H, W, 3+]"
        )
    if array.ndim == 3 and array.dtype == np.uint8:
        raise ValueError(f"holds bytes of shape {array.shape}, which are an image and not points")
    max_width = _MAX_PIXEL_VALUES if array.ndim == 3 else len(array)
    if array.size and array.shape[-1] > max_width:
        raise ValueError(f"has shape {array.shape}; transpose it so that xyz is the last axis")
    return array.reshape(-1, array.shape[-1])
