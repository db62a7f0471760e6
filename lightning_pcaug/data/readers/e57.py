"""E57 through pye57, which is an optional dependency."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from lightning_pcaug.data.geometry import Geometry, iterate_blocks
from lightning_pcaug.data.readers.columns import (
    COLOURS,
    XYZ,
    ColumnSelection,
    build_geometry,
    canonicalise_name,
    estimate_white_level,
    find_required_columns,
)
from lightning_pcaug.data.readers.lengths import check_available_bytes, map_file
from lightning_pcaug.structures.channels import NORMAL_CHANNELS

_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_NORMALS = ("nor:normalX", "nor:normalY", "nor:normalZ")


def read_e57(path: Path, selection: ColumnSelection) -> Geometry:
    """Return all scans, each in its pose, as one cloud. An invalid point becomes NaN."""
    try:
        import pye57
    except ImportError:
        raise ValueError("needs the E57 reader: pip install 'lightning_pcaug[e57]'") from None

    data = map_file(path)
    if data[:8].tobytes() != b"ASTM-E57":
        raise ValueError("is not an E57 file")
    check_available_bytes(
        max(48, int.from_bytes(data[16:24].tobytes(), "little")), 1, len(data), "bytes"
    )
    try:
        with pye57.E57(str(path)) as file:
            headers = map(file.get_header, range(file.scan_count))
            scans = [header for header in headers if header.point_count]
            if not scans:
                raise ValueError("holds no points")
            row_count = sum(header.point_count for header in scans)
            if row_count > 8 * len(data):  # A point takes at least a bit.
                raise ValueError(
                    f"its header is wrong: it claims {row_count} points in {len(data)} bytes"
                )
            columns = {name: np.empty(row_count) for name in _find_fields(scans[0], selection)}
            end = 0
            for header in scans:
                start, end = end, end + header.point_count
                scan_columns = {name: column[start:end] for name, column in columns.items()}
                _read_scan(file.image_file, header, scan_columns, selection)
                _apply_pose(scan_columns, header)
                if selection.use_color_limits:
                    _scale_colours(scan_columns, header)
    except pye57.libe57.E57Exception as error:
        raise ValueError(f"is damaged: {str(error).strip().splitlines()[0]}") from None
    return build_geometry(list(columns), list(columns.values()), selection)


def _is_spherical(header: Any) -> bool:
    return not set(header.point_fields).issuperset(_CARTESIAN)


def _find_fields(header: Any, selection: ColumnSelection) -> dict[str, str]:
    """Return the scan's field for each selected column."""
    position_fields = _SPHERICAL if _is_spherical(header) else _CARTESIAN
    renamed = dict(zip((*position_fields, *_NORMALS), (*XYZ, *NORMAL_CHANNELS), strict=True))
    names = [renamed.get(field, field) for field in header.point_fields]
    return {names[i]: header.point_fields[i] for i in find_required_columns(names, selection)}


def _read_number(header: Any, node_path: str) -> float:
    """Return a value by name, or 0. pye57 takes the children of a pose in their stored order."""
    from pye57 import libe57

    if not header.node.isDefined(node_path):
        return 0
    node = header.node[node_path]
    return node.scaledValue() if isinstance(node, libe57.ScaledIntegerNode) else node.value()


def _read_scan(
    file: Any, header: Any, columns: dict[str, np.ndarray], selection: ColumnSelection
) -> None:
    """Fill ``columns``, with xyz in the scanner's frame. pye57's reader fails on 16-bit colours."""
    from pye57 import libe57
    from pye57.utils import convert_spherical_to_cartesian

    fields, count = _find_fields(header, selection), header.point_count
    if fields.keys() != columns.keys():
        raise ValueError("has scans that differ in their fields")
    arrays = {field: columns[name] for name, field in fields.items()}
    state_field = "sphericalInvalidState" if _is_spherical(header) else "cartesianInvalidState"
    if state_field in header.point_fields:
        arrays.setdefault(state_field, np.empty(count))
    buffers = libe57.VectorSourceDestBuffer()
    for field, array in arrays.items():
        buffers.append(libe57.SourceDestBuffer(file, field, array, count, True, True))
    with closing(header.points.reader(buffers)) as reader:
        if (total := reader.read()) != count:
            raise ValueError(f"its header is wrong: it claims {count} points, but has {total}")
    x, y, z = (columns[axis] for axis in XYZ)
    for block in iterate_blocks(count) if _is_spherical(header) else ():
        spherical = np.stack([x[block], y[block], z[block]], axis=1)
        x[block], y[block], z[block] = convert_spherical_to_cartesian(spherical).T
    if state_field in arrays:
        x[arrays[state_field] != 0] = np.nan
    elif np.count_nonzero(at_scanner := (x == 0) & (y == 0) & (z == 0)) > 1:
        x[at_scanner] = np.nan  # Such a scan marks each missing return with the scanner's position.


def _apply_pose(columns: dict[str, np.ndarray], header: Any) -> None:
    """Move one scan's points and normals to the file's frame, in place."""
    from pyquaternion import Quaternion

    quaternion = [_read_number(header, f"pose/rotation/{name}") for name in "wxyz"]
    rotation = Quaternion(quaternion).rotation_matrix if any(quaternion) else np.eye(3)
    translation = np.array([_read_number(header, f"pose/translation/{axis}") for axis in XYZ])
    x, y, z = (columns[axis] for axis in XYZ)
    for names, offset in ((XYZ, translation), (NORMAL_CHANNELS, np.zeros(3))):
        for block in iterate_blocks(len(x)) if columns.keys() >= set(names) else ():
            transformed = rotation @ np.stack([columns[name][block] for name in names])
            for name, values in zip(names, transformed + offset[:, None], strict=True):
                columns[name][block] = values
    # `find_valid_returns` may reject 0 0 0, so a valid point there gets a tiny nonzero x.
    x[(x == 0) & (y == 0) & (z == 0)] = np.finfo(np.float64).tiny


def _scale_colours(columns: dict[str, np.ndarray], header: Any) -> None:
    """Scale one scan's colours to the range 0 to 1, in place."""
    colours = {
        key: columns[name] for name in columns if (key := canonicalise_name(name)) in COLOURS
    }
    max_value = max((np.fmax.reduce(values) for values in colours.values()), default=0)
    for colour, values in colours.items():
        minimum = _read_number(header, f"colorLimits/color{colour.title()}Minimum")
        maximum = _read_number(header, f"colorLimits/color{colour.title()}Maximum")
        if maximum <= minimum or np.fmax.reduce(values) > maximum:  # Absent or wrong limits.
            minimum, maximum = 0, estimate_white_level(max_value, is_integer=False)
        values -= minimum
        values /= maximum - minimum
