"""Polygons, strips, fans and scenes cover exactly the surface that they describe."""

import json
import struct

import numpy as np
import pytest
import trimesh

from lightning_pcaug.data import FolderDataModule
from lightning_pcaug.data.readers import read_geometry
from lightning_pcaug.data.readers.columns import ColumnSelection
from lightning_pcaug.data.readers.polygons import Ragged, triangulate
from tests.data.samples import format_rows, get_failure_cause, write_file
from tests.data.writers import encode_gltf, encode_ply

U = np.array([[0, 5, 5, 4, 4, 1, 1, 0], [0, 0, 5, 5, 1, 1, 5, 5], [0] * 8], "f4").T
SQUARE = np.array([[0, 0, 0], [3, 0, 0], [3, 3, 0], [0, 3, 0]], "f4")
PYRAMID = np.array([[0, 0, 0], [6, 0, 0], [6, 6, 0], [0, 6, 0], [3, 3, 4]], "f4")
SIDES = [[0, 1, 4], [3, 2, 1, 0], [1, 2, 4], [2, 3, 4], [3, 0, 4]]
RING = "8 0 1 2 3 4 5 6 7\n"
FAN = {"mode": 6, "POSITION": SQUARE}


def format_face_element(count, name="face", more=""):
    return f"element {name} {count}\n{more}property list uchar int vertex_indices\n"


def pack_polygons(polygons, start=b""):
    return b"".join(start + struct.pack(f"<B{len(p)}i", len(p), *p) for p in polygons)


def read_mesh(path):
    return trimesh.Trimesh(*read_geometry(path, ColumnSelection())[:2], process=False)


AREAS = {
    "relative.obj": (
        "v 0 0 0\nv 4 0 0\nv 0 4 0\nf -3 -2 -1\nv 0 0 9\nv 1 0 9\nv 0 1 9\nf -3 -2 -1\n",
        8.5,
    ),
    "slashes.obj": (
        format_rows(SQUARE, " ", "v ") + "vt 0 0\nf 1/1 2//1 \\\n 3/1/1 -1/-1 # top\n",
        9,
    ),
    "u.obj": (format_rows(U, " ", "v ") + "f 1 2 3 4 5 6 7 8\n", 13),
    "u.off": ("OFF\n8 1 0\n" + format_rows(U, " ") + RING, 13),
    "u.ply": (encode_ply(U, None, "ascii", format_face_element(1), RING.encode()), 13),
    "u-binary.ply": (
        encode_ply(U, more=format_face_element(1), tail=pack_polygons([range(8)])),
        13,
    ),
    "wrapped.off": ("OFF\n4 2 0\n" + format_rows(SQUARE, " ") + "3 0\n1\n2\n3\n0 2\n3\n", 9),
    "coloured-faces.off": (
        "OFF\n4 1 0\n" + format_rows(SQUARE, " ") + "4 0 1 2 3 0.5 0.5 0.5\n",
        9,
    ),
    "mixed.ply": (encode_ply(PYRAMID, more=format_face_element(5), tail=pack_polygons(SIDES)), 96),
    "flags.ply": (
        encode_ply(
            PYRAMID,
            more=format_face_element(5, more="property uchar flag\n"),
            tail=pack_polygons(SIDES, b"\7"),
        ),
        96,
    ),
    "strips.ply": (
        encode_ply(SQUARE, None, "ascii", format_face_element(1, "tristrips"), b"4 0 1 3 2\n"),
        9,
    ),
    "restart.ply": (
        encode_ply(
            SQUARE,
            more=format_face_element(2, "tristrips"),
            tail=pack_polygons([[0, 1, 2, -1, 0, 2, 3], [0, 1, 3]]),
        ),
        13.5,
    ),
    "fan.glb": (encode_gltf([FAN, {"mode": 4, "POSITION": SQUARE[:3] / 3}]), 9.5),
    "strip.gltf": (
        encode_gltf([{**FAN, "mode": 5, "indices": np.array([0, 1, 3, 2], "u4")}], False),
        9,
    ),
    "with-points.glb": (encode_gltf([FAN, {"mode": 0, "POSITION": PYRAMID}]), 9),
}


@pytest.mark.parametrize("block", [24, 10**6])
@pytest.mark.parametrize("name", AREAS)
def test_surfaces_keep_their_area_and_winding(tmp_path, monkeypatch, name, block):
    monkeypatch.setattr("lightning_pcaug.data.readers.text._BLOCK_CHARACTERS", block)
    content, area = AREAS[name]
    mesh = read_mesh(write_file(tmp_path / name, content))
    assert mesh.area == pytest.approx(area)
    if area != 96:
        assert (mesh.face_normals[:, 2] == 1).all()


@pytest.mark.parametrize("seed", range(20))
def test_any_simple_polygon_in_any_plane_keeps_its_area_vector(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(4, 12)
    flat = rng.uniform(0.1, 1, size) * np.exp(2j * np.pi * np.arange(size) / size)
    ring = np.stack([flat.real, flat.imag], axis=1) @ rng.normal(size=(2, 3))
    expected = np.cross(ring, np.roll(ring, -1, axis=0)).sum(0) / 2
    triangles = triangulate(ring + 5e6, Ragged.from_table(np.arange(size)[None]))
    mesh = trimesh.Trimesh(ring, triangles, process=False)
    np.testing.assert_allclose(mesh.area_faces @ mesh.face_normals, expected, atol=1e-9)
    assert mesh.area == pytest.approx(np.linalg.norm(expected))


def test_nodes_transform_a_mesh_as_another_reader_does(tmp_path):
    nodes = [
        {"children": [1, 2], "rotation": [0.5, 0.5, 0.5, 0.5], "translation": [1, 2, 3]},
        {"mesh": 0, "scale": [-1, 2, 1], "rotation": [0, 0.6, 0, 0.8]},
        {"mesh": 0, "matrix": [1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 7, 8, 9, 1]},
    ]
    path = write_file(
        tmp_path / "a.glb", encode_gltf([{"mode": 4, "POSITION": PYRAMID[2:]}], nodes=nodes)
    )
    actual_mesh, expected_mesh = read_mesh(path), trimesh.load_mesh(path)
    for name in ("triangles_center", "face_normals"):
        actual, expected = (
            sorted(getattr(m, name).round(6).tolist()) for m in (actual_mesh, expected_mesh)
        )
        assert actual == expected


def test_sparse_values_replace_the_stored_ones(tmp_path):
    moved = {"mode": 0, "POSITION": PYRAMID[4:], "indices": np.array([1], "u4")}
    scene = json.loads(encode_gltf([FAN, moved], binary=False))
    scene["accessors"][0]["sparse"] = {
        "count": 1,
        "indices": {"bufferView": 2, "componentType": 5125},
        "values": {"bufferView": 1},
    }
    assert read_mesh(write_file(tmp_path / "a.gltf", json.dumps(scene))).vertices[1].tolist() == [
        3,
        3,
        4,
    ]


def test_a_scenes_buffer_is_no_shape_but_is_part_of_the_cache_key(tmp_path):
    buffers = [{"uri": "my%20arrays.bin", "byteLength": 48}]
    write_file(tmp_path / "desk/a.gltf", encode_gltf([FAN], binary=False, buffers=buffers))
    for scale in (1, 2):
        write_file(tmp_path / "desk/my arrays.bin", (SQUARE * scale).tobytes())
        [cloud] = FolderDataModule(tmp_path, normalise=False).load_shapes().points
        assert np.ptp(cloud[:, 0]) == pytest.approx(3 * scale, rel=0.01)


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"buffers": [{"uri": "../other.bin"}]}, "outside its own directory"),
        ({"buffers": [{"uri": "absent.bin"}]}, "absent.bin, which is absent"),
        ({"nodes": [{"mesh": 0, "children": [0]}]}, "two parents, or is its own"),
        ({"extensionsRequired": ["KHR_draco_mesh_compression"]}, "without compression"),
        ({"extensionsUsed": ["EXT_mesh_gpu_instancing"]}, "without instancing"),
        ({"scenes": [{}]}, "no triangles and no points"),
    ],
)
def test_scenes_that_cannot_be_read_report_the_cause(tmp_path, document, cause):
    assert cause in get_failure_cause(
        write_file(tmp_path / "a.gltf", encode_gltf([FAN], False, **document))
    )
