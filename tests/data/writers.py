"""Points and meshes in every format, as their usual writers lay them out."""

import base64
import json
import struct
from functools import partial

import laspy
import lzf
import numpy as np
import trimesh

COLOUR_NAMES = ("red", "green", "blue")
_PLY_TYPES = {"f4": "float", "f8": "double", "u1": "uchar", "u4": "uint"}


def build_records(points, colours=None):
    """``[V, 3]`` points and ``[V, 3]`` bytes as one array with named fields."""
    fields = dict(zip("xyz", points.T, strict=True))
    if colours is not None:
        fields.update(zip(COLOUR_NAMES, colours.astype("u1").T, strict=True))
    return np.rec.fromarrays(list(fields.values()), names=list(fields))


def encode_text(table, start="", separator=" "):
    row = start + separator.join(["%.10g"] * len(table.dtype.names)) + "\n"
    chunks = (table[row : row + 100_000].tolist() for row in range(0, len(table), 100_000))
    return b"".join("".join(map(row.__mod__, chunk)).encode() for chunk in chunks)


def encode_ply(points, colours=None, encoding="binary_little_endian", more="", tail=b""):
    table = build_records(points, colours)
    properties = "".join(
        f"property {_PLY_TYPES[table.dtype[name].str[1:]]} {name}\n" for name in table.dtype.names
    )
    header = f"ply\nformat {encoding} 1.0\nelement vertex {len(table)}\n{properties}{more}"
    body = encode_text(table) if encoding == "ascii" else table.tobytes()
    return f"{header}end_header\n".encode() + body + tail


def encode_pcd(points, colours=None, encoding="binary"):
    fields = dict(zip("xyz", points.T, strict=True))
    if colours is not None:
        fields["rgb"] = (colours.astype("u4") << np.array([16, 8, 0], "u4")).sum(1, dtype="u4")
    table, types = np.rec.fromarrays(fields.values(), names=list(fields)), fields.values()
    header = (
        f"# .PCD v0.7\nVERSION 0.7\nFIELDS {' '.join(fields)}\n"
        f"SIZE {' '.join(str(column.itemsize) for column in types)}\n"
        f"TYPE {' '.join(column.dtype.kind.upper() for column in types)}\n"
        f"COUNT{' 1' * len(fields)}\nWIDTH {len(table)}\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\n"
        f"POINTS {len(table)}\nDATA {encoding}\n"
    ).encode()
    if encoding != "binary_compressed":
        return header + (encode_text(table) if encoding == "ascii" else table.tobytes())
    planes = b"".join(column.tobytes() for column in types)
    packed = lzf.compress(planes, 2 * len(planes))
    return header + struct.pack("<II", len(packed), len(planes)) + packed


def encode_gltf(primitives, binary=True, **document):
    """Each primitive is a dict of its arrays by attribute, with ``mode`` and ``indices``."""
    data, accessors, views = bytearray(), [], []

    def add(array):
        kind = {"f4": 5126, "u4": 5125, "u1": 5121}[array.dtype.str[1:]]
        shape = {"type": "SCALAR" if array.ndim == 1 else "VEC3", "count": len(array)}
        accessors.append(
            {"bufferView": len(views), "componentType": kind, "normalized": kind == 5121, **shape}
        )
        views.append({"buffer": 0, "byteOffset": len(data), "byteLength": array.nbytes})
        data.extend(array.tobytes() + bytes(-array.nbytes % 4))
        return len(accessors) - 1

    primitive_entries = [
        {
            "mode": primitive["mode"],
            "attributes": {name: add(primitive[name]) for name in primitive if name.isupper()},
            **({"indices": add(primitive["indices"])} if "indices" in primitive else {}),
        }
        for primitive in primitives
    ]
    uri = "data:application/octet-stream;base64," + base64.b64encode(data).decode()
    defaults = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": primitive_entries}],
        "accessors": accessors,
        "bufferViews": views,
        "buffers": [{"byteLength": len(data), **({} if binary else {"uri": uri})}],
    }
    source = json.dumps(defaults | document).encode()
    if not binary:
        return source
    source += b" " * (-len(source) % 4)
    chunks = struct.pack("<I4s", len(source), b"JSON") + source
    chunks += struct.pack("<I4s", len(data), b"BIN\0") + data
    return struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks


def _encode_gltf_points(points, colours=None, binary=True):
    coloured = {} if colours is None else {"COLOR_0": colours.astype("u1")}
    return encode_gltf([{"mode": 0, "POSITION": points.astype("f4"), **coloured}], binary)


def _encode_off(points, colours=None):
    header = f"{'' if colours is None else 'C'}OFF\n{len(points)} 0 0\n"
    return header.encode() + encode_text(build_records(points, colours))


def _encode_obj(points, colours=None):
    return encode_text(build_records(points, colours), "v ")


def _encode_table(points, colours=None, separator=" "):
    table = build_records(points, colours)
    return f"{separator.join(table.dtype.names)}\n".encode() + encode_text(table, "", separator)


def write_las(path, points, colours=None, scale=1e-4):
    file = laspy.create(point_format=0 if colours is None else 2)
    file.header.scales, file.header.offsets = np.full(3, scale), points[0].round()
    file.x, file.y, file.z = points.astype("f8").T
    if colours is not None:
        file.red, file.green, file.blue = colours.astype("u2").T * 257
    file.write(path)


def write_e57(path, points, colours=None):
    import pye57

    fields = {f"cartesian{axis}": c.astype("f8") for axis, c in zip("XYZ", points.T, strict=True)}
    if colours is not None:
        names = [f"color{name.title()}" for name in COLOUR_NAMES]
        fields.update(zip(names, colours.astype("u1").T.copy(), strict=True))
    with pye57.E57(str(path), mode="w") as file:
        file.write_scan_raw(fields)


def _write_npy(path, points, colours=None):
    np.save(path, points if colours is None else build_records(points, colours))


def _write_npz(path, points, colours=None):
    np.savez_compressed(path, points=points, **({} if colours is None else {"colors": colours}))


def _write_bin(path, points, colours=None):
    np.hstack([points, *([] if colours is None else [colours])]).astype("<f4").tofile(path)


def _build_writer(encode, **options):
    return lambda path, *arrays: path.write_bytes(encode(*arrays, **options))


def _write_mesh(path, vertices, faces, file_type=None, **options):
    mesh = trimesh.Trimesh(vertices, faces, process=False)
    content = mesh.export(file_type=file_type or path.suffix[1:], **options)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


# By file name: write(path, points, colours=None).
POINT_WRITERS = {
    "binary.ply": _build_writer(encode_ply),
    "ascii.ply": _build_writer(encode_ply, encoding="ascii"),
    "binary.pcd": _build_writer(encode_pcd),
    "ascii.pcd": _build_writer(encode_pcd, encoding="ascii"),
    "compressed.pcd": _build_writer(encode_pcd, encoding="binary_compressed"),
    "points.las": write_las,
    "points.laz": write_las,
    "points.e57": write_e57,
    "points.npy": _write_npy,
    "points.npz": _write_npz,
    "points.bin": _write_bin,
    "points.xyz": _build_writer(_encode_table),
    "points.csv": _build_writer(_encode_table, separator=","),
    "points.obj": _build_writer(_encode_obj),
    "points.off": _build_writer(_encode_off),
    "points.glb": _build_writer(_encode_gltf_points),
    "points.gltf": _build_writer(_encode_gltf_points, binary=False),
}
# By file name: write(path, vertices, faces).
MESH_WRITERS = {
    "mesh.off": _write_mesh,
    "mesh.obj": _write_mesh,
    "mesh.glb": _write_mesh,
    "binary-mesh.ply": _write_mesh,
    "ascii-mesh.ply": partial(_write_mesh, encoding="ascii"),
    "binary.stl": _write_mesh,
    "ascii.stl": partial(_write_mesh, file_type="stl_ascii"),
}
