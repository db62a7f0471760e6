"""What scanners and their tools write."""

import struct
import sys

import numpy as np
import pytest
import torch

from lightning_pcaug.data import FolderDataModule, load_clouds
from lightning_pcaug.data.readers import read_geometry
from lightning_pcaug.data.readers.columns import ColumnSelection
from tests.data.samples import (
    NORMALS,
    POINTS,
    format_rows,
    get_failure_cause,
    load_cloud,
    write_file,
)
from tests.data.writers import COLOUR_NAMES, POINT_WRITERS, encode_pcd, encode_ply, write_las

SINGLE = POINTS.astype("f4")
COLOURS = np.random.default_rng(1).integers(0, 256, (len(POINTS), 3))
XYZ = ("x", "y", "z")


@pytest.mark.parametrize("name", POINT_WRITERS)
def test_every_format_gives_the_same_points_colours_and_shape(tmp_path, name):
    path = tmp_path / "scans" / name
    plain = write_file(tmp_path / "scans/plain.csv", "x,y,z\n" + format_rows())
    POINT_WRITERS[name](path, SINGLE)
    np.testing.assert_allclose(
        read_geometry(path, ColumnSelection(columns=XYZ)).vertices, POINTS, atol=1e-6
    )
    assert len(set(FolderDataModule(tmp_path, columns=list(XYZ)).load_shapes().ids)) == 1
    torch.testing.assert_close(load_cloud(path, columns=XYZ), load_cloud(plain))
    POINT_WRITERS[name](path, SINGLE, COLOURS)
    columns = (*XYZ, *COLOUR_NAMES) if name.endswith(".bin") else None
    geometry = read_geometry(path, ColumnSelection(features=COLOUR_NAMES, columns=columns))
    np.testing.assert_allclose(geometry.features, COLOURS / 255, atol=1e-6)
    assert "has no column 'ring'" in get_failure_cause(path, features=["ring"], columns=columns)


CAMERA = "element face 0\nelement camera 1\nproperty float view_px\nproperty int viewportx\n"
GRID = "element range_grid 3\nproperty list uchar int vertex_indices\n"
WITH_BOOL = np.rec.fromarrays([*SINGLE.T, np.ones(40, "u1")]).tobytes()
PADDED = np.hstack([SINGLE[:, :1], np.ones((40, 2), "f4"), SINGLE[:, 1:], np.ones((40, 1), "f4")])
AS_WRITTEN = {
    "pcl.ply": encode_ply(SINGLE, more=CAMERA, tail=bytes(8)),
    "pcl-ascii.ply": encode_ply(SINGLE, None, "ascii", CAMERA, b"0 5\n"),
    "newline.ply": encode_ply(SINGLE, tail=b"\n"),
    "grid.ply": encode_ply(SINGLE, more=GRID, tail=b"\0" + struct.pack("<BiBi", 1, 0, 1, 1)),
    "grid-ascii.ply": encode_ply(SINGLE, None, "ascii", GRID, b"0\n1 0\n1 1\n"),
    "bool.ply": encode_ply(SINGLE, more="property bool is kept\n")[: -SINGLE.nbytes] + WITH_BOOL,
    "old.pcd": "# .PCD v.5\nCOLUMNS x y z\nWIDTH 40\nHEIGHT 1\nDATA ascii\n"
    + format_rows(POINTS, " "),
    "page.pcd": encode_pcd(SINGLE) + bytes(4000),
    "padding.pcd": b"VERSION .7\nFIELDS x _ y z _\nSIZE 4 4 4 4 1\nTYPE F F F F U\n"
    b"COUNT 1 2 1 1 4\nPOINTS 40\nDATA binary\n" + PADDED.tobytes(),
}


@pytest.mark.parametrize("name", AS_WRITTEN)
def test_files_as_other_tools_write_them(tmp_path, name):
    geometry = read_geometry(write_file(tmp_path / name, AS_WRITTEN[name]), ColumnSelection())
    np.testing.assert_allclose(geometry.vertices, POINTS, atol=1e-6)
    assert geometry.faces is None


@pytest.mark.parametrize(
    "name", ["ascii.ply", "ascii.pcd", "points.obj", "points.off", "points.xyz", "points.laz"]
)
def test_survey_coordinates_keep_every_digit(tmp_path, name):
    survey, path = POINTS.round(3) + np.array([400_000, 5_400_000, 100]), tmp_path / name
    POINT_WRITERS[name](path, survey)
    if name.startswith("ascii"):  # Headers commonly say float, whatever digits follow.
        write_file(path, path.read_bytes().replace(b"double", b"float").replace(b"8 8 8", b"4 4 4"))
    np.testing.assert_allclose(
        read_geometry(path, ColumnSelection()).vertices, survey, rtol=0, atol=1e-8
    )


@pytest.mark.parametrize("name", ["binary.ply", "ascii.pcd", "points.xyz", "points.npy"])
def test_rows_with_no_return_are_counted_even_from_the_cache(tmp_path, name):
    (tmp_path / "desk").mkdir()
    POINT_WRITERS[name](tmp_path / "desk" / name, np.insert(SINGLE, [0, 9], np.nan, axis=0))
    expected = load_cloud(write_file(tmp_path / "clean.csv", format_rows()))
    for _ in range(2):
        with pytest.warns(UserWarning, match=rf"dropped 2 row\(s\).*{name} \(2\)"):
            [cloud] = FolderDataModule(tmp_path, num_points=32).load_shapes().points
        np.testing.assert_allclose(cloud, expected, atol=1e-6)


def test_a_row_is_dropped_whole_from_any_block(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_pcaug.data.geometry._BLOCK_ROWS", 7)
    table, header = np.hstack([POINTS, NORMALS, COLOURS]), "x,y,z,nx,ny,nz,r,g,b\n"
    clean = write_file(
        tmp_path / "clean.csv", header + format_rows(np.delete(table, [0, 7, 8, 39], axis=0))
    )
    table[[0, 7, 8, 39], [0, 4, 8, 2]] = np.nan
    settings = {"normals": True, "features": ["colour"]}
    with pytest.warns(UserWarning, match="dropped 4 row"):
        cloud = load_cloud(
            write_file(tmp_path / "holed.csv", header + format_rows(table)), **settings
        )
    assert torch.equal(cloud, load_cloud(clean, **settings))


def test_a_row_that_pandas_left_empty_has_no_return(tmp_path):
    with pytest.warns(UserWarning, match="dropped 1 row"):
        load_cloud(write_file(tmp_path / "a.csv", ",x,y,z\n" + format_rows(start="1,") + "2,,,\n"))


def test_intensity_is_a_channel_on_request(tmp_path):
    for name, value in [("dull", 0.1), ("shiny", 0.9)]:
        write_file(
            tmp_path / name / "a.csv", "x,y,z,Scalar_Intensity\n" + format_rows(end=f",{value}")
        )
    data = FolderDataModule(tmp_path, features=["intensity"], num_points=8)
    assert (data.channels, data.num_channels) == ((*XYZ, "intensity"), 4)
    dull, shiny = load_clouds(tmp_path, data.preprocessing)[1]
    assert torch.equal(dull[:, :3], shiny[:, :3])
    # The mean is 0.5 and the standard deviation is 0.4.
    assert [*dull[:, 3].unique(), *shiny[:, 3].unique()] == pytest.approx([-1, 1])


def test_channels_name_the_normals_and_each_colour(tmp_path):
    data = FolderDataModule(tmp_path, normals=True, features=["colour", "ring"])
    assert data.channels == (*XYZ, "nx", "ny", "nz", *COLOUR_NAMES, "ring")


@pytest.mark.parametrize("white", [1, 255, 65535])
def test_colours_run_from_0_to_1(tmp_path, white):
    path = write_file(
        tmp_path / "a.txt", "x,y,z,r,g,b\n" + format_rows(end=f",{white},0,{white / 5}")
    )
    assert load_cloud(path, features=["color"])[0, 3:].tolist() == pytest.approx([1, 0, 0.2])


def test_nearly_black_bytes_stay_dark(tmp_path):
    path = write_file(tmp_path / "a.ply", encode_ply(SINGLE, np.ones((40, 3))))
    assert load_cloud(path, features=["colour"])[:, 3:].max() == pytest.approx(1 / 255)


@pytest.mark.parametrize("header", ["", "t,east,north,up\n", "0,1,2,3\n"])
def test_columns_can_be_named(tmp_path, header):
    table = np.column_stack([1.7e9 + np.arange(40) / 2, POINTS])
    np.save(tmp_path / "a.npy", table)
    selection = ColumnSelection(features=("time",), columns=("time", *XYZ))
    for path in (write_file(tmp_path / "a.csv", header + format_rows(table)), tmp_path / "a.npy"):
        vertices, _, _, time, *_ = read_geometry(path, selection)
        np.testing.assert_array_equal(np.hstack([time, vertices]), table)
        assert "has 4 columns, but columns=[...] names 3" in get_failure_cause(path, columns=XYZ)


def test_a_header_that_names_x_y_and_z_overrides_the_setting(tmp_path):
    path = write_file(tmp_path / "a.csv", "z,y,x\n" + format_rows(POINTS[:, ::-1]))
    np.testing.assert_array_equal(
        read_geometry(path, ColumnSelection(columns=XYZ)).vertices, POINTS
    )


def test_a_scan_in_rows_or_sorted_with_normals_is_not_taken_for_a_time(tmp_path):
    image = np.mgrid[0:1:50j, 0:1:50j, 1:2].reshape(3, -1).T[:, [1, 0, 2]]
    order = POINTS[:, 0].argsort()
    for table in (np.hstack([image, image[:, :1]]), np.hstack([POINTS, NORMALS])[order]):
        geometry = read_geometry(
            write_file(tmp_path / "a.txt", format_rows(table)), ColumnSelection()
        )
        np.testing.assert_array_equal(geometry.vertices, table[:, :3])


@pytest.mark.parametrize("longitude", [8, 179.9995])
def test_named_degrees_become_metres(tmp_path, longitude):
    # At 60 degrees north, a thousandth of a degree is 55.80 m east and 111.41 m north.
    table = np.array([[60, longitude, 5], [60.001, longitude, 5], [60, longitude + 0.001, 25]])
    table[:, 1] = (table[:, 1] + 180) % 360 - 180
    for header, columns in [("Latitude,Longitude,Alt\n", None), ("", ("lat", "lon", "alt"))]:
        path = write_file(tmp_path / "a.csv", header + format_rows(table))
        vertices = read_geometry(path, ColumnSelection(columns=columns)).vertices
        assert np.ptp(vertices, axis=0) == pytest.approx([55.80, 111.41, 20], abs=0.01)


def test_las_in_degrees_is_refused(tmp_path):
    write_las(tmp_path / "a.las", POINTS * [1e-4, 1e-4, 1] + [8, 47, 400], scale=1e-7)
    assert "project it to metres" in get_failure_cause(tmp_path / "a.las")


def test_archives_of_several_arrays(tmp_path):
    path, selection = tmp_path / "a.npz", ColumnSelection(True, ("intensity",))
    others = {"normals": NORMALS, "intensity": POINTS[:, 0], "label": 3}
    for arrays in ({"xyz": POINTS}, {"scan": POINTS}, dict(zip(XYZ, POINTS.T, strict=True))):
        np.savez(path, **arrays, **others)
        vertices, _, normals, features, *_ = read_geometry(path, selection)
        np.testing.assert_array_equal([vertices, normals], [POINTS, NORMALS])
        np.testing.assert_array_equal(features, POINTS[:, :1])
    np.savez(path, vertices=POINTS, faces=[[0, 1, 2]])
    assert read_geometry(path, ColumnSelection()).faces.tolist() == [[0, 1, 2]]
    np.savez(path, POINTS, NORMALS)
    assert "is ambiguous" in get_failure_cause(path)


def test_e57_scans_take_their_poses_and_lose_their_invalid_points(tmp_path):
    import pye57

    fields = {f"cartesian{axis}": c.copy() for axis, c in zip("XYZ", POINTS.T, strict=True)}
    fields["cartesianInvalidState"] = (2 * (np.arange(40) == 3)).astype("b")
    with pye57.E57(str(tmp_path / "a.e57"), mode="w") as file:
        file.write_scan_raw(fields)
        file.write_scan_raw(
            fields, rotation=np.array([0, 0, 0, 1]), translation=np.array([9, 0, 0])
        )
    expected = np.vstack([POINTS, POINTS * [-1, -1, 1] + [9, 0, 0]])
    expected[[3, 43]] = np.nan
    vertices = read_geometry(tmp_path / "a.e57", ColumnSelection()).vertices
    np.testing.assert_allclose(vertices, expected, atol=1e-6)


def test_the_e57_extra_is_named_where_it_is_absent(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pye57", None)
    assert "lightning_pcaug[e57]" in get_failure_cause(write_file(tmp_path / "a.e57", "ASTM-E57"))
