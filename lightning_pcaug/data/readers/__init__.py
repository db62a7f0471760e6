"""One reader per file format. Each returns a `Geometry` or raises with the cause."""

from pathlib import Path
from typing import Literal

from lightning_pcaug.data.geometry import Geometry
from lightning_pcaug.data.readers.arrays import (
    is_cloud_directory,
    list_cloud_files,
    read_bin,
    read_cloud_directory,
    read_npy,
    read_npz,
)
from lightning_pcaug.data.readers.columns import ColumnSelection
from lightning_pcaug.data.readers.e57 import read_e57
from lightning_pcaug.data.readers.gltf import read_gltf
from lightning_pcaug.data.readers.labels import read_label_file
from lightning_pcaug.data.readers.las import LAS_NOISE_CLASSES, LAS_SUFFIXES, read_las
from lightning_pcaug.data.readers.obj import read_obj
from lightning_pcaug.data.readers.off import read_off
from lightning_pcaug.data.readers.pcd import read_pcd
from lightning_pcaug.data.readers.ply import read_ply
from lightning_pcaug.data.readers.stl import read_stl
from lightning_pcaug.data.readers.table import TABLE_SUFFIXES, read_table

__all__ = [
    "LAS_NOISE_CLASSES",
    "SUFFIXES",
    "ColumnSelection",
    "get_default_up_axis",
    "is_cloud_directory",
    "list_cloud_files",
    "read_geometry",
    "read_label_file",
]

_READERS = {
    ".off": read_off,
    ".obj": read_obj,
    ".stl": read_stl,
    ".ply": read_ply,
    **dict.fromkeys([".glb", ".gltf"], read_gltf),
    ".pcd": read_pcd,
    **dict.fromkeys(LAS_SUFFIXES, read_las),
    ".e57": read_e57,
    ".npy": read_npy,
    ".npz": read_npz,
    ".bin": read_bin,
    **dict.fromkeys(TABLE_SUFFIXES, read_table),
}
SUFFIXES = tuple(_READERS)
_Z_UP_SUFFIXES = (*LAS_SUFFIXES, ".e57")


def get_default_up_axis(path: Path | str) -> Literal["y", "z"]:
    """Return "z" for the formats whose specifications say so, and "y" for all others.

    ``path`` may be a bare suffix, such as ``".las"``.
    """
    return "z" if str(path).lower().endswith(_Z_UP_SUFFIXES) else "y"


def read_geometry(path: Path, selection: ColumnSelection) -> Geometry:
    """Read a mesh, a point file or a cloud directory, with the columns in ``selection``."""
    if is_cloud_directory(path):
        return read_cloud_directory(path, selection)
    suffix = path.suffix.lower()
    size = path.stat().st_size
    if suffix not in SUFFIXES:
        raise ValueError(f"is not one of the formats read: {' '.join(SUFFIXES)}")
    if size == 0:
        raise ValueError("is empty")
    return _READERS[suffix](path, selection)
