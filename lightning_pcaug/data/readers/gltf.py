"""glTF and GLB scenes, of meshes or of points.

trimesh's reader fails on sparse accessors, ignores instancing and trusts the declared sizes.
"""

import binascii
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from lightning_pcaug.data.geometry import Geometry, check_faces, iterate_blocks
from lightning_pcaug.data.readers.columns import (
    COLOURS,
    XYZ,
    ColumnSelection,
    build_geometry,
)
from lightning_pcaug.data.readers.lengths import check_available_bytes, map_file
from lightning_pcaug.data.readers.polygons import triangulate_fans, triangulate_strips
from lightning_pcaug.structures.channels import NORMAL_CHANNELS

_TYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4}
# The modes of a primitive. The only higher one is a fan.
_POINTS, _TRIANGLES, _STRIP = 0, 4, 5
_COMPRESSION = {"KHR_draco_mesh_compression", "EXT_meshopt_compression", "KHR_meshopt_compression"}
# A small file can instantiate one mesh any number of times.
_MAX_INSTANCED_ROWS = 200_000_000


def read_gltf(path: Path, selection: ColumnSelection) -> Geometry:
    """Return the scene's transformed surfaces as one mesh; or else its points."""
    document = _Document(path)
    instances = list(document.iterate_primitives())
    surfaces = [each for each in instances if each[0].get("mode", _TRIANGLES) >= _TRIANGLES]
    selected = surfaces or [each for each in instances if each[0]["mode"] == _POINTS]
    if not selected:
        raise ValueError("holds no triangles and no points")
    sources = [primitive["attributes"]["POSITION"] for primitive, _ in selected]
    sources += [primitive["indices"] for primitive, _ in selected if "indices" in primitive]
    total = sum(len(document.read_accessor(index)) for index in sources)
    if total > _MAX_INSTANCED_ROWS:
        raise ValueError(
            f"instantiates {total:,} vertices and corners; the limit is {_MAX_INSTANCED_ROWS:,}"
        )
    return _concatenate_geometries(
        [_read_primitive(document, primitive, matrix, selection) for primitive, matrix in selected]
    )


class _Document:
    """The JSON of a file, and the arrays that it describes."""

    def __init__(self, path: Path) -> None:
        self.directory = path.parent
        source, self.embedded = _split_container(path)
        if not re.match(r"\s*{", source):
            raise ValueError("is not a glTF or GLB file")
        try:
            self.json = json.loads(source)
        except ValueError as error:
            cause = "is damaged" if source.count("{") <= source.count("}") else "is truncated"
            raise ValueError(f"{cause}: {error}") from None
        # glTF 1.0 indexes its meshes by name, and need not state its version.
        if isinstance(self.json.get("meshes"), dict):
            raise ValueError("is glTF 1; export it as glTF 2")
        if compression := _COMPRESSION.intersection(self.json.get("extensionsRequired", [])):
            raise ValueError(f"uses {min(compression)}; export it without compression")
        if "EXT_mesh_gpu_instancing" in self.json.get("extensionsUsed", []):
            raise ValueError("uses EXT_mesh_gpu_instancing; export it without instancing")
        self.buffers: dict[int, np.ndarray] = {}

    def iterate_primitives(self) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
        """Yield each primitive of the default scene with its ``[4, 4]`` transform."""
        meshes = self.json.get("meshes", [])
        nodes = self.json.get("nodes") or [{"mesh": index} for index in range(len(meshes))]
        if self.json.get("scenes"):
            roots = self.json["scenes"][self.json.get("scene", 0)].get("nodes", [])
        else:
            children = {child for node in nodes for child in node.get("children", [])}
            roots = sorted(set(range(len(nodes))) - children)
        stack, visited = [(index, np.eye(4)) for index in reversed(roots)], set()
        while stack:
            index, parent_matrix = stack.pop()
            if index in visited:
                raise ValueError(f"is damaged: its node {index} has two parents, or is its own")
            visited.add(index)
            node = nodes[index]
            matrix = parent_matrix @ _build_node_matrix(node)
            for primitive in meshes[node["mesh"]]["primitives"] if "mesh" in node else ():
                if "POSITION" in primitive["attributes"]:
                    yield primitive, matrix
            stack += [(child, matrix) for child in reversed(node.get("children", []))]

    def read_accessor(self, index: int) -> np.ndarray:
        """Return an accessor's ``[count, width]`` values."""
        accessor = self.json["accessors"][index]
        count, width = accessor["count"], _WIDTHS[accessor["type"]]
        if "bufferView" not in accessor:
            raise ValueError("has an array that is stored nowhere; export it without sparse arrays")
        values = self._read_view(accessor, count, width)
        if sparse := accessor.get("sparse"):
            rows = self._read_view(sparse["indices"], sparse["count"], 1)[:, 0]
            source = {"componentType": accessor["componentType"], **sparse["values"]}
            values = values.copy()
            values[rows] = self._read_view(source, sparse["count"], width)
        if accessor.get("normalized"):
            return np.maximum(values / np.iinfo(values.dtype).max, -1)
        return values

    def _read_view(self, source: dict[str, Any], count: int, width: int) -> np.ndarray:
        view = self.json["bufferViews"][source["bufferView"]]
        dtype = _TYPES[source["componentType"]]
        buffer, start = self._get_buffer(view["buffer"]), view.get("byteOffset", 0)
        check_available_bytes(start + view["byteLength"], 1, len(buffer), "bytes of arrays")
        data = buffer[start + source.get("byteOffset", 0) : start + view["byteLength"]]
        size = np.dtype(dtype).itemsize
        stride = max(view.get("byteStride", 0), size * width)
        if count < 0 or (count - 1) * stride + size * width > len(data):
            raise ValueError(f"its header is wrong: it claims {count} values in {len(data)} bytes")
        return np.ndarray((count, width), dtype, data.data, strides=(stride, size))

    def _get_buffer(self, index: int) -> np.ndarray:
        if index not in self.buffers:
            self.buffers[index] = self._load_buffer(self.json["buffers"][index].pop("uri", None))
        return self.buffers[index]

    def _load_buffer(self, uri: str | None) -> np.ndarray:
        if uri is None:
            return self.embedded
        if uri.startswith("data:"):
            return np.frombuffer(binascii.a2b_base64(uri.partition(",")[2]), np.uint8)
        name = Path(os.path.normpath(unquote(uri)))
        if name.is_absolute() or ".." in name.parts or "://" in uri:
            raise ValueError(f"stores its arrays outside its own directory, in {uri[:80]}")
        file = self.directory / name
        if not file.is_file() or file.stat().st_size == 0:
            raise ValueError(f"stores its arrays in {name}, which is absent or empty")
        return map_file(file)


def _split_container(path: Path) -> tuple[str, np.ndarray]:
    """Return a file's JSON, and the bytes that a GLB file holds after it."""
    data = map_file(path)
    if data[:4].tobytes() != b"glTF":
        return str(data.data, "utf-8-sig", "replace"), np.empty(0, np.uint8)
    version, length, size = (
        int.from_bytes(data[index : index + 4].tobytes(), "little") for index in (4, 8, 12)
    )
    check_available_bytes(max(length, 20 + size), 1, len(data), "bytes")
    if version != 2:
        raise ValueError(f"is glTF {version}; export it as glTF 2")
    return str(data[20 : 20 + size].data, "utf-8-sig", "replace").rstrip("\0"), data[28 + size :]


def _build_node_matrix(node: dict[str, Any]) -> np.ndarray:
    if "matrix" in node:
        return np.array(node["matrix"], dtype=np.float64).reshape(4, 4).T
    matrix = np.eye(4)
    if "rotation" in node:
        from trimesh.transformations import quaternion_matrix

        matrix = quaternion_matrix(np.roll(node["rotation"], 1))
    matrix[:3, :3] *= node.get("scale", 1)
    matrix[:3, 3] = node.get("translation", 0)
    return matrix


def _read_primitive(
    document: _Document, primitive: dict[str, Any], matrix: np.ndarray, selection: ColumnSelection
) -> Geometry:
    known_attributes = {"POSITION": XYZ, "NORMAL": NORMAL_CHANNELS, "COLOR_0": COLOURS}
    names, columns = list[str](), list[np.ndarray]()
    for attribute, index in primitive["attributes"].items():
        # An application's own attributes start with an underscore, as in _INTENSITY.
        if attribute in known_attributes or (
            attribute.startswith("_") and (selection.features or selection.label)
        ):
            components = known_attributes.get(attribute, [attribute])
            names += components
            columns += list(document.read_accessor(index).T[: len(components)])
    geometry = build_geometry(names, columns, selection)
    vertices, normals = geometry.vertices, geometry.normals
    linear = matrix[:3, :3]
    for block in iterate_blocks(len(vertices)):
        vertices[block] = vertices[block] @ linear.T + matrix[:3, 3]
    mode = primitive.get("mode", _TRIANGLES)
    if "indices" in primitive:
        order = document.read_accessor(primitive["indices"])[:, 0]
        check_faces(order, len(vertices))
    else:
        order = np.arange(len(vertices), dtype=np.int32)
    if mode == _POINTS:
        normals = None if normals is None else normals @ np.linalg.pinv(linear)
        points = geometry._replace(normals=normals)
        return points.take(order) if "indices" in primitive else points
    order = order.astype(np.int32)
    if mode == _TRIANGLES:
        faces = order[: len(order) // 3 * 3].reshape(-1, 3)
    else:
        faces = triangulate_strips(order) if mode == _STRIP else triangulate_fans(order)
    # A reflection reverses the winding of faces.
    return geometry._replace(
        faces=faces[:, ::-1] if np.linalg.det(linear) < 0 else faces, normals=None
    )


def _concatenate_geometries(geometries: list[Geometry]) -> Geometry:
    if len(geometries) == 1:
        return geometries[0]
    start = 0
    for vertices, faces, *_ in geometries:
        if faces is not None:
            faces += start
        start += len(vertices)
    joined = (
        None if any(array is None for array in arrays) else np.concatenate(arrays)
        for arrays in zip(*geometries, strict=True)
    )
    return Geometry(*joined)  # type: ignore[arg-type]
