"""Wrong headers, truncated files, and the memory that reading takes."""

import io
import re
import struct
import sys
import tracemalloc
import zipfile
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import pytest

from lightning_pcaug.data import FolderDataModule, UnusableFilesError
from tests.data.samples import POINTS, create_box, get_failure_cause, load_cloud, write_file
from tests.data.writers import MESH_WRITERS, POINT_WRITERS

XYZ = ["x", "y", "z"]
HUGE = 4_000_000_000
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="caps memory through /proc")


@contextmanager
def limit_memory(extra_bytes=500_000_000):
    import resource

    used_bytes = (
        int(re.findall(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    )
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + extra_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def write_sample(directory, name):
    if name in MESH_WRITERS:
        MESH_WRITERS[name](directory / name, create_box().vertices, create_box().faces)
    else:
        POINT_WRITERS[name](directory / name, POINTS.astype("f4"))
    return directory / name


def build_replacer(old, new):
    return lambda data: data.replace(old.encode(), new.format(HUGE).encode())


def build_overwriter(offset):
    def overwrite(data):
        position = offset(data) if callable(offset) else offset
        return data[:position] + struct.pack("<I", HUGE) + data[position + 4 :]

    return overwrite


def get_points_offset(data):
    return struct.unpack_from("<I", data, 96)[0]


def get_chunk_table_offset(data):
    return struct.unpack_from("<q", data, get_points_offset(data))[0]


def get_compressed_sizes_offset(data):
    return data.index(b"compressed\n") + 11


def corrupt_npy_header(data):
    return data.replace(b"(40, 3), }" + b" " * 8, f"({HUGE}, 3), }}".encode())


def corrupt_npz_header(data):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(
            "points.npy", corrupt_npy_header(zipfile.ZipFile(io.BytesIO(data)).read("points.npy"))
        )
    return stream.getvalue()


def corrupt_pcd_sizes(data):
    data = data.replace(b"POINTS 40", b"POINTS 300000000")
    position = get_compressed_sizes_offset(data) + 4
    return data[:position] + struct.pack("<I", 12 * 300_000_000) + data[position + 4 :]


def build_e57_corrupter(count):
    def compute_crc32c(data):
        crc = 0xFFFFFFFF
        for byte in data:
            crc ^= byte
            for _ in range(8):
                crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
        return struct.pack(">I", crc ^ 0xFFFFFFFF)

    def corrupt(data):
        body = b"".join(data[position : position + 1020] for position in range(0, len(data), 1024))
        claim = f'recordCount="{count}">'.encode()
        body = re.sub(rb'recordCount="40">\s{%d}' % (len(claim) - 17), claim, body)
        pages = (body[position : position + 1020] for position in range(0, len(body), 1020))
        return b"".join(page + compute_crc32c(page) for page in pages)

    return corrupt


HEADER_CORRUPTIONS = [
    *((name, build_replacer("vertex 40", "vertex {}")) for name in ("binary.ply", "ascii.ply")),
    *(
        (name, build_replacer("face 12", "face {}"))
        for name in ("binary-mesh.ply", "ascii-mesh.ply")
    ),
    *((f"{kind}.pcd", build_replacer("POINTS 40", "POINTS {}")) for kind in ("ascii", "binary")),
    ("binary.pcd", build_replacer("COUNT 1 1 1", "COUNT 1 1 -{}")),
    ("compressed.pcd", build_replacer("POINTS 40", "POINTS {}")),
    ("compressed.pcd", build_overwriter(get_compressed_sizes_offset)),
    ("compressed.pcd", corrupt_pcd_sizes),
    *(
        (name, build_overwriter(position))
        for name in ("points.las", "points.laz")
        for position in (96, 100, 107)
    ),
    ("points.laz", build_overwriter(get_points_offset)),
    ("points.laz", build_overwriter(lambda data: get_chunk_table_offset(data) + 4)),
    ("points.e57", build_overwriter(16)),
    ("points.e57", build_e57_corrupter(HUGE)),
    ("points.npy", corrupt_npy_header),
    ("points.npz", corrupt_npz_header),
    ("points.off", build_replacer("40 0 0", "{} 0 0")),
    ("mesh.off", build_replacer("8 12", "8 {}")),
    ("points.gltf", build_replacer('"count": 40', '"count": {}')),
    ("points.gltf", build_replacer('"byteLength": 480', '"byteLength": {}')),
    ("points.glb", build_overwriter(12)),
    ("binary.stl", build_overwriter(80)),
]


@needs_linux
@pytest.mark.parametrize(("name", "corrupt"), HEADER_CORRUPTIONS)
def test_a_wrong_header_is_refused_under_a_memory_limit(tmp_path, name, corrupt):
    path = write_sample(tmp_path, name)
    load_cloud(path)
    write_file(path, corrupt(path.read_bytes()))
    with limit_memory():
        assert "its header is wrong" in get_failure_cause(path)


@needs_linux
def test_hdf5_that_claims_data_it_never_wrote_is_refused_under_a_memory_limit(tmp_path):
    with h5py.File(tmp_path / "train.h5", "w") as file:
        file.create_dataset("data", (HUGE, 2048, 3), "f4", chunks=(1, 2048, 3))
        file.create_dataset("label", (HUGE,), "i8", chunks=(1,))
    with limit_memory(), pytest.raises(UnusableFilesError, match="its header is wrong"):
        FolderDataModule(tmp_path).setup()


# Tables, OBJ and raw rows do not state their length.
FORMATS_WITH_LENGTH = [
    n for n in (*POINT_WRITERS, *MESH_WRITERS) if n[-3:] not in ("xyz", "csv", "obj", "bin")
]


@pytest.mark.parametrize("name", FORMATS_WITH_LENGTH)
def test_a_truncated_file_is_called_truncated(tmp_path, name):
    path = write_sample(tmp_path, name)
    content = path.read_bytes()
    for fraction in (0.3, 0.6, 0.9):
        write_file(path, content[: int(fraction * len(content))])
        assert "truncated" in get_failure_cause(path)


@pytest.mark.parametrize("name", [*POINT_WRITERS, *MESH_WRITERS])
def test_a_web_page_under_a_formats_name_is_not_called_truncated(tmp_path, name):
    page = "<html><body>" + "Not found. " * 50 + "</body></html>\n"
    assert "truncated" not in get_failure_cause(write_file(tmp_path / name, page), columns=XYZ)


@pytest.mark.parametrize("name", POINT_WRITERS)
def test_reading_takes_a_small_multiple_of_the_points(tmp_path, name):
    load_cloud(write_sample(tmp_path, name), columns=XYZ)
    points = np.random.default_rng(0).random((100_000, 3), "f4")
    POINT_WRITERS[name](tmp_path / name, points)
    tracemalloc.start()
    try:
        load_cloud(tmp_path / name, columns=XYZ)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 5 * points.nbytes + (tmp_path / name).stat().st_size
