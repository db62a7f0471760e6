"""What LAS, LAZ and E57 files state about their points."""

import struct

import laspy
import numpy as np
import pytest
import torch

from lightning_pcaug.data import FolderDataModule, load_clouds
from lightning_pcaug.data.geometry import find_valid_returns
from lightning_pcaug.data.readers import (
    LAS_NOISE_CLASSES,
    ColumnSelection,
    get_default_up_axis,
    read_geometry,
)
from tests.data.samples import POINTS, format_rows, get_failure_cause, load_cloud, write_file
from tests.data.writers import COLOUR_NAMES

# `make gpu-check` collects this module without the extra `e57`.
pye57 = pytest.importorskip("pye57")
libe57 = pye57.libe57


def create_las(point_format=6, extra_dimensions=()):
    file = laspy.create(point_format=point_format)
    file.add_extra_dims([laspy.ExtraBytesParams(*each) for each in extra_dimensions])
    file.header.scales = np.full(3, 1e-4)
    file.x, file.y, file.z = POINTS.T
    return file


def test_las_and_e57_are_z_up(tmp_path):
    names = ["a.las", "a.copc.LAZ", "a.e57", "a.ply", "las"]
    assert [get_default_up_axis(tmp_path / name) for name in names] == ["z", "z", "z", "y", "y"]


@pytest.mark.parametrize("point_format", [1, 6])
def test_withheld_and_noise_points_are_marked_and_keep_their_rows(tmp_path, point_format):
    file, path = create_las(point_format), tmp_path / "a.laz"
    file.classification = np.array([2, 7, 18, *[2] * 37])
    file.withheld = np.arange(40) == 5
    file.write(path)
    selection = ColumnSelection(exclude_withheld=True, noise_classes=LAS_NOISE_CLASSES)
    geometry = read_geometry(path, selection)
    np.testing.assert_allclose(geometry.vertices, POINTS)
    assert np.flatnonzero(geometry.excluded).tolist() == [1, 2, 5]
    only_withheld = read_geometry(path, selection._replace(noise_classes=()))
    assert np.flatnonzero(only_withheld.excluded).tolist() == [5]
    assert read_geometry(path, ColumnSelection()).excluded is None


def test_exact_spelling_selects_among_similar_las_dimensions(tmp_path):
    file = create_las(extra_dimensions=[("Intensity", "f4"), ("pos_x", "f4"), ("Flags", "2u1")])
    file.intensity, file["Intensity"] = np.full(40, 3), np.full(40, 0.5)
    file.write(path := tmp_path / "a.las")
    for name, expected in [("intensity", 3), ("Intensity", 0.5)]:
        geometry = read_geometry(path, ColumnSelection(features=(name,)))
        np.testing.assert_allclose(geometry.vertices, POINTS)
        assert np.unique(geometry.features).tolist() == [expected]
    assert "ask for one of ['intensity', 'Intensity']" in get_failure_cause(
        path, features=["INTENSITY"]
    )
    assert "has 2 values per point in 'Flags'" in get_failure_cause(path, features=["flags"])


def write_laz(path, point_format):
    """Return the bytes of a LAZ file, and the offset of its LASzip record's payload."""
    create_las(point_format).write(path)
    data = bytearray(path.read_bytes())
    return data, data.index(b"laszip encoded") + 52


def test_unchunked_laz_is_read(tmp_path):
    data, record = write_laz(path := tmp_path / "a.laz", point_format=1)
    (start,) = struct.unpack_from("<I", data, 96)
    (chunk_table,) = struct.unpack_from("<q", data, start)
    # The only chunk, without the table and its offset, is an unchunked stream.
    struct.pack_into("<H", data, record, 1)
    data = data[:start] + data[start + 8 : chunk_table]
    np.testing.assert_allclose(
        read_geometry(write_file(path, data), ColumnSelection()).vertices, POINTS
    )
    assert "has fewer than 40 points" in get_failure_cause(write_file(path, data[:-100]))


def test_laszip_item_version_4_is_read_and_a_later_one_is_named(tmp_path):
    data, record = write_laz(path := tmp_path / "a.laz", point_format=6)
    # Versions 3 and 4 encode the points of a single scanner channel alike.
    struct.pack_into("<H", data, record + 38, 4)
    np.testing.assert_allclose(
        read_geometry(write_file(path, data), ColumnSelection()).vertices, POINTS
    )
    struct.pack_into("<H", data, record + 38, 5)
    assert get_failure_cause(write_file(path, data)).startswith("uses LASzip item version 5")


def write_e57_scans(path, *scans):
    """Each scan is ``(points, other fields, header)``; the header is a nested dict of floats."""
    with pye57.E57(str(path), mode="w") as file:
        image = file.image_file

        def create_node(value):
            if not isinstance(value, dict):
                return libe57.FloatNode(image, float(value))
            node = libe57.StructureNode(image)
            for name, child in value.items():
                node.set(name, create_node(child))
            return node

        for points, other_fields, header in scans:
            fields = {f"cartesian{axis}": each for axis, each in zip("XYZ", points.T, strict=True)}
            fields = {name: np.array(each, "f8") for name, each in (fields | other_fields).items()}
            prototype = create_node(dict.fromkeys(fields, 0))
            vector = libe57.CompressedVectorNode(image, prototype, libe57.VectorNode(image, True))
            scan = create_node(header)
            scan.set("points", vector)
            file.data3d.append(scan)
            buffers = libe57.VectorSourceDestBuffer()
            for name, array in fields.items():
                buffers.append(libe57.SourceDestBuffer(image, name, array, len(points), True, True))
            writer = vector.writer(buffers)
            writer.write(len(points))
            writer.close()
    return path


def create_coloured_scan(value, limits):
    names = [f"color{colour.title()}" for colour in COLOUR_NAMES]
    bounds = {
        f"{name}{end}": limit
        for name in names
        for end, limit in zip(("Minimum", "Maximum"), limits, strict=False)
    }
    return POINTS, {name: np.full(40, value) for name in names}, {"colorLimits": bounds}


def test_e57_colours_follow_the_limits_of_each_scan(tmp_path):
    cases = [(1023, (0, 1023)), (150, (100, 300)), (1, (0, 255)), (51, ()), (13107, (0, 255))]
    path = write_e57_scans(tmp_path / "a.e57", *(create_coloured_scan(*case) for case in cases))
    selection = ColumnSelection(features=COLOUR_NAMES)
    colours = read_geometry(path, selection).features.reshape(len(cases), -1)
    expected = np.array([1, 0.25, 1 / 255, 0.2, 0.2])
    np.testing.assert_allclose(colours, np.broadcast_to(expected[:, None], colours.shape))
    unscaled = read_geometry(path, selection._replace(use_color_limits=False))
    assert unscaled.features[0, 0] == 1023 / 65535


@pytest.mark.parametrize("translation", [0, 9])
@pytest.mark.parametrize(
    ("origin_count", "states", "expected_count"),
    [(1, None, 40), (2, None, 38), (2, [0] * 40, 40), (2, [0, 2, *[0] * 38], 39)],
)
def test_valid_e57_point_at_the_origin_is_kept(
    tmp_path, translation, origin_count, states, expected_count
):
    points = POINTS + 50
    points[:origin_count] = 0
    fields = {} if states is None else {"cartesianInvalidState": states}
    pose = {"pose": {"translation": dict.fromkeys("xyz", translation)}}
    path = write_e57_scans(tmp_path / "a.e57", (points, fields, pose))
    geometry = read_geometry(path, ColumnSelection())
    is_real = find_valid_returns(geometry)
    assert is_real.sum() == expected_count
    np.testing.assert_allclose(geometry.vertices[is_real], points[is_real] + translation, atol=1e-9)


def test_e57_pose_is_read_by_name(tmp_path):
    quarter_turn = {"x": 0, "y": 0, "z": 0.5**0.5, "w": 0.5**0.5}
    pose = {"translation": {"z": 3, "y": 2, "x": 1}, "rotation": quarter_turn}
    path = write_e57_scans(tmp_path / "a.e57", (POINTS, {}, {"pose": pose}))
    expected = POINTS[:, [1, 0, 2]] * [-1, 1, 1] + [1, 2, 3]
    np.testing.assert_allclose(read_geometry(path, ColumnSelection()).vertices, expected, atol=1e-9)


def test_flagged_las_points_are_counted_and_not_trained_on(tmp_path):
    file = create_las()
    file.classification = np.array([7, 18, *[2] * 38])
    file.withheld = np.arange(40) == 2
    file.write(tmp_path / "a.las")
    preprocessing = FolderDataModule(tmp_path, num_points=32).preprocessing
    with pytest.warns(UserWarning, match=r"excluded 3 point.*a\.las \(3\)"):
        _, [actual] = load_clouds(tmp_path / "a.las", preprocessing)
    expected = load_cloud(write_file(tmp_path / "b.csv", format_rows(POINTS[3:])), up="z")
    torch.testing.assert_close(actual, expected)
