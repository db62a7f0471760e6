"""Copies of point files with added columns."""

import codecs
import csv
import struct

import laspy
import numpy as np
import pytest
from laspy.vlrs.vlrlist import VLRList

from lightning_pcaug.data.readers import ColumnSelection, read_geometry
from lightning_pcaug.data.writers import can_store_text, get_output_suffixes, write_with_columns
from tests.data.samples import POINTS, create_box, format_rows, write_file
from tests.data.writers import COLOUR_NAMES, MESH_WRITERS, POINT_WRITERS, encode_ply

XYZ = ("x", "y", "z")
COLOURS = np.random.default_rng(1).integers(0, 256, (40, 3))
PARTS = np.arange(40) % 3 * 32 - 1
CONFIDENCE = np.linspace(0, 1, 40, dtype="f4")
NEW_COLUMNS = {"part": PARTS, "confidence": CONFIDENCE}
READ_NEW_COLUMNS = ColumnSelection(features=("confidence",), label="part")
TWO_ROWS = {"part": np.array([-1, 64]), "confidence": np.array([0.25, 1], "f4")}
UNSUPPORTED = ["points.e57", "points.obj", "points.off", "points.glb", "points.gltf"]


def copy_with_columns(source, columns=NEW_COLUMNS, suffix=None, column_names=None):
    output = source.with_name(f"{source.stem}-labelled{suffix or source.suffix}")
    names = write_with_columns(source, output, columns, ColumnSelection(columns=column_names))
    return output, names


def assert_has_new_columns(path):
    geometry = read_geometry(path, READ_NEW_COLUMNS)
    np.testing.assert_array_equal(geometry.parts[:, 0], PARTS)
    np.testing.assert_array_equal(geometry.features[:, 0].astype("f4"), CONFIDENCE)


@pytest.mark.parametrize("name", [name for name in POINT_WRITERS if name not in UNSUPPORTED])
def test_copy_keeps_points_and_colours_and_adds_columns(tmp_path, monkeypatch, name):
    monkeypatch.setattr("lightning_pcaug.data.geometry._BLOCK_ROWS", 7)
    monkeypatch.setattr("lightning_pcaug.data.readers.las._POINTS_PER_CHUNK", 7)
    source = tmp_path / name
    POINT_WRITERS[name](source, POINTS.astype("f4"), COLOURS)
    column_names = (*XYZ, *COLOUR_NAMES) if name.endswith(".bin") else None
    output, names = copy_with_columns(source, column_names=column_names)
    assert names == ["part", "confidence"]
    expected = read_geometry(source, ColumnSelection(features=COLOUR_NAMES, columns=column_names))
    selection = ColumnSelection(
        features=(*COLOUR_NAMES, "confidence"),
        label="part",
        columns=column_names and (*column_names, *names),
    )
    actual = read_geometry(output, selection)
    np.testing.assert_array_equal(actual.vertices, expected.vertices)
    np.testing.assert_array_equal(actual.features[:, :3], expected.features)
    np.testing.assert_array_equal(actual.features[:, 3].astype("f4"), CONFIDENCE)
    np.testing.assert_array_equal(actual.parts[:, 0], PARTS)


@pytest.mark.parametrize(
    "name", ["binary.ply", "ascii.pcd", "points.laz", "points.npz", "points.npy", "points.csv"]
)
def test_existing_column_is_never_overwritten(tmp_path, name):
    path = tmp_path / name
    POINT_WRITERS[name](path, POINTS, COLOURS)
    for index, expected in enumerate(["part", "predicted_part", "predicted_part_2"]):
        path, names = copy_with_columns(path, {"part": PARTS + index})
        assert names == [expected]
    selection = ColumnSelection(features=("part", "predicted_part", "predicted_part_2"))
    np.testing.assert_array_equal(
        read_geometry(path, selection).features, PARTS[:, None] + [0, 1, 2]
    )


@pytest.mark.parametrize("name", [name for name in POINT_WRITERS if name not in UNSUPPORTED])
def test_wrong_row_count_leaves_no_file(tmp_path, name):
    POINT_WRITERS[name](tmp_path / name, POINTS)
    with pytest.raises(ValueError, match="has 40 points, but the new columns have 2"):
        copy_with_columns(tmp_path / name, TWO_ROWS, column_names=XYZ)
    assert list(tmp_path.iterdir()) == [tmp_path / name]


def test_unsupported_requests_are_refused(tmp_path):
    for name in [*UNSUPPORTED, "mesh.stl"]:
        assert get_output_suffixes(tmp_path / name) == ()
    assert get_output_suffixes(tmp_path / "a.LAZ") == (".laz", ".las")
    source = write_file(tmp_path / "a.ply", encode_ply(POINTS))
    assert not can_store_text(source)
    with pytest.raises(FileExistsError):
        write_with_columns(source, source, NEW_COLUMNS, ColumnSelection())
    assert source.read_bytes() == encode_ply(POINTS)


def write_survey(path, version, point_format):
    """Write a LAS file with random bytes in every field, and records of every kind."""
    header = laspy.LasHeader(version=version, point_format=point_format)
    header.add_extra_dim(laspy.ExtraBytesParams("height", "i2", scales=[0.1], offsets=[5.0]))
    header.scales, header.offsets = np.full(3, 0.001), np.array([4e5, 5e6, 0])
    header.file_source_id, header.system_identifier = 17, "Scanner"
    header.vlrs.append(laspy.VLR("LASF_Projection", 2112, "CRS", b'PROJCS["RGF93"]\0'))
    header.vlrs.append(laspy.VLR("vendor", 1, "calibration", b"\1\2\3"))
    points = laspy.PackedPointRecord.zeros(40, header.point_format)
    point_bytes = points.array.view("u1")
    point_bytes[:] = np.random.default_rng(0).integers(0, 64, len(point_bytes))
    file = laspy.LasData(header, points)
    if version == "1.4":
        file.evlrs = VLRList([laspy.VLR("vendor", 2, "trajectory", b"\7" * 70_000)])
    file.write(path)
    # Windows tools write these strings in a legacy encoding.
    return write_file(path, path.read_bytes().replace(b"Scanner", b"Sc\xe4nner"))


def list_records(records):
    kept = (record for record in records or () if record.user_id != "LASF_Spec")
    return [(record.user_id, record.record_id, record.record_data_bytes()) for record in kept]


@pytest.mark.parametrize(("version", "point_format"), [("1.2", 3), ("1.4", 8)])
@pytest.mark.parametrize("source_suffix", [".las", ".laz"])
@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_las_keeps_header_records_and_fields(
    tmp_path, version, point_format, source_suffix, suffix
):
    source = write_survey(tmp_path / f"a{source_suffix}", version, point_format)
    output, _ = copy_with_columns(source, suffix=suffix)
    expected, actual = laspy.read(source), laspy.read(output)
    assert actual.header.are_points_compressed == (suffix == ".laz")
    for field in (slice(94), slice(107, 227)):  # All but the offsets, counts and point size.
        assert output.read_bytes()[field] == source.read_bytes()[field]
    assert list_records(actual.vlrs) == list_records(expected.vlrs)
    assert list_records(actual.evlrs) == list_records(expected.evlrs)
    assert len(list_records(actual.evlrs)) == (version == "1.4")
    for name in expected.point_format.dimension_names:
        np.testing.assert_array_equal(np.asarray(actual[name]), np.asarray(expected[name]))
    np.testing.assert_array_equal(actual["part"], PARTS)
    np.testing.assert_array_equal(actual["confidence"], CONFIDENCE)


def test_las_keeps_undescribed_extra_bytes(tmp_path):
    source = write_survey(tmp_path / "a.las", "1.2", 0)
    expected = laspy.read(source).points.array["height"]
    write_file(source, source.read_bytes().replace(b"LASF_Spec", b"vendor_42"))
    output, _ = copy_with_columns(source)
    np.testing.assert_array_equal(
        laspy.read(output)["ExtraBytes"].copy().view("i2")[:, 0], expected
    )
    assert_has_new_columns(output)


def test_las_drops_the_copc_index_of_the_old_chunks(tmp_path):
    source = write_survey(tmp_path / "a.laz", "1.4", 6)
    write_file(
        source,
        source.read_bytes().replace(b"vendor\0\0\0\0\0\0\0\0\0\0\2", b"copc" + bytes(12) + b"\2"),
    )
    output, _ = copy_with_columns(source)
    assert laspy.read(output).header.number_of_evlrs == 0
    assert_has_new_columns(output)


@pytest.mark.parametrize("name", ["binary-mesh.ply", "ascii-mesh.ply"])
def test_ply_mesh_keeps_its_faces(tmp_path, name):
    MESH_WRITERS[name](tmp_path / name, create_box().vertices, create_box().faces)
    output, _ = copy_with_columns(tmp_path / name, {"part": PARTS[:8]})
    geometry = read_geometry(output, ColumnSelection(label="part"))
    np.testing.assert_array_equal(geometry.faces, create_box().faces)
    np.testing.assert_array_equal(geometry.parts[:, 0], PARTS[:8])


PLY_HEADER = (
    "ply\r\nformat {} 1.0\r\ncomment Größe\r\nelement camera 1\r\nproperty short focal\r\n"
    "element vertex 2\r\nproperty uchar x\r\nproperty uchar y\r\nproperty uchar z\r\n"
    "property list uchar uchar views\r\n{}element edge 1\r\nproperty uchar length\r\nend_header\r\n"
)
NEW_PROPERTIES = "property int part\r\nproperty float confidence\r\n"


@pytest.mark.parametrize(
    ("encoding", "body", "expected_body"),
    [
        (
            "ascii",
            b"50\r\n1 2 3 0\r\n\r\n4 5 6 2 8 9 \r\n7",
            b"50\r\n1 2 3 0 -1 0.25\r\n\r\n4 5 6 2 8 9 64 1.0\r\n7",
        ),
        (
            "binary_big_endian",
            bytes([0, 50, 1, 2, 3, 0, 4, 5, 6, 2, 8, 9, 7]),
            struct.pack(">6Bif6BifB", 0, 50, 1, 2, 3, 0, -1, 0.25, 4, 5, 6, 2, 8, 9, 64, 1, 7),
        ),
    ],
)
def test_ply_keeps_every_element_and_property(tmp_path, encoding, body, expected_body):
    source = write_file(
        tmp_path / "a.ply", PLY_HEADER.format(encoding, "").encode("latin-1") + body
    )
    expected_header = PLY_HEADER.format(encoding, NEW_PROPERTIES).encode("latin-1")
    assert copy_with_columns(source, TWO_ROWS)[0].read_bytes() == expected_header + expected_body


TABLES = {
    "no-header": ("1.5 2 3\n4 5 6", "1.5 2 3 -1 0.25\n4 5 6 64 1.0"),
    "spreadsheet": (
        "\ufeffsep=;\r\nx;y;z;id\r\n1,5;2;3;007\r\n;;;\r\n4;5;6;008\r\n",
        "\ufeffsep=;\r\nx;y;z;id;part;confidence\r\n1,5;2;3;007;-1;0,25\r\n;;;\r\n"
        "4;5;6;008;64;1,0\r\n",
    ),
    "quoted-decimal-commas": (
        'x,y,z\r"1,5",2,3\r4,5,6\r',
        'x,y,z,part,confidence\r"1,5",2,3,"-1","0,25"\r4,5,6,"64","1,0"\r',
    ),
    "comment-header": (
        "//X Y Z\n2\n1.5 2 3\n# Gr\udcf6\udcdfe\nnan nan nan\n",
        "//X Y Z part confidence\n2\n1.5 2 3 -1 0.25\n# Gr\udcf6\udcdfe\nnan nan nan 64 1.0\n",
    ),
    "other-names": (
        "east\tnorth\tup\n1.5\t2\t3\n4\t5\t6\n",
        "east\tnorth\tup\tpart\tconfidence\n1.5\t2\t3\t-1\t0.25\n4\t5\t6\t64\t1.0\n",
    ),
    "header-ends-with-separator": (
        "x,y,z,\n1.5,2,3\n4,5,6\n",
        "x,y,z,part,confidence\n1.5,2,3,-1,0.25\n4,5,6,64,1.0\n",
    ),
    "rows-end-with-separator": (
        "x,y,z\n1.5,2,3,\n4,5,6,\n",
        "x,y,z,,part,confidence\n1.5,2,3,,-1,0.25\n4,5,6,,64,1.0\n",
    ),
    "pandas-array": (
        "0,1,2\n1.5,2,3\n4.5,5,6\n",
        "0,1,2,part,confidence\n1.5,2,3,-1,0.25\n4.5,5,6,64,1.0\n",
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_table_keeps_its_notation(tmp_path, name):
    content, expected = (text.encode(errors="surrogateescape") for text in TABLES[name])
    output, _ = copy_with_columns(write_file(tmp_path / "a.txt", content), TWO_ROWS)
    assert output.read_bytes() == expected


WORDS = np.resize(["low vegetation", 'wall, "north"', "Gebäude", "a;b", ""], 40)


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
def test_table_returns_words(tmp_path, separator):
    source = write_file(
        tmp_path / "a.csv", separator.join(XYZ) + "\n" + format_rows(separator=separator)
    )
    output, _ = copy_with_columns(source, {"part": WORDS})
    assert output.read_bytes().startswith(codecs.BOM_UTF8)
    geometry = read_geometry(output, ColumnSelection(label="part"))
    np.testing.assert_array_equal(geometry.vertices, POINTS)
    np.testing.assert_array_equal(geometry.parts[:, 0], WORDS)


def test_table_keeps_a_word_from_being_a_formula(tmp_path):
    source = write_file(tmp_path / "a.csv", format_rows(POINTS[:2]))
    output, _ = copy_with_columns(source, {"name": np.array(["=1+1", "-wall"]), **TWO_ROWS})
    cells = [row[3:5] for row in csv.reader(output.read_text().splitlines())]
    assert cells == [["'=1+1", "-1"], ["'-wall", "64"]]


def test_table_never_mixes_encodings(tmp_path):
    source = write_file(tmp_path / "a.csv", "Größe\n".encode("cp1252") + format_rows().encode())
    with pytest.raises(ValueError, match="save it as UTF-8"):
        copy_with_columns(source, {"part": WORDS})
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("array", "expected_dtype"),
    [
        (POINTS.astype("f4").reshape(5, 8, 3), "f4"),
        (np.asfortranarray(POINTS), "f8"),
        (POINTS.astype("f2"), "f8"),
        ((POINTS * 100).astype("i4"), "f8"),
    ],
)
def test_plain_array_gains_columns_without_rounding(tmp_path, array, expected_dtype):
    np.save(tmp_path / "a.npy", array)
    actual = np.load(copy_with_columns(tmp_path / "a.npy")[0])
    assert (actual.shape, actual.dtype) == ((*array.shape[:-1], 5), expected_dtype)
    expected = np.column_stack([array.reshape(40, 3), PARTS, CONFIDENCE])
    np.testing.assert_array_equal(actual.reshape(40, 5), expected)


def test_archive_keeps_every_array(tmp_path):
    np.savez(tmp_path / "a.npz", scan=POINTS, label=3)
    output, _ = copy_with_columns(tmp_path / "a.npz", {"part": WORDS})
    with np.load(output) as archive:
        assert (list(archive), archive["label"]) == (["scan", "label", "part"], 3)
    geometry = read_geometry(output, ColumnSelection(label="part"))
    np.testing.assert_array_equal(geometry.vertices, POINTS)
    np.testing.assert_array_equal(geometry.parts[:, 0], WORDS)


def test_cloud_directory_is_copied_with_new_arrays(tmp_path):
    source = write_file(tmp_path / "room/notes.json", "{}").parent
    np.save(source / "coord.npy", POINTS)
    output, _ = copy_with_columns(source)
    names = sorted(path.name for path in output.iterdir())
    assert names == ["confidence.npy", "coord.npy", "notes.json", "part.npy"]
    assert_has_new_columns(output)
    with pytest.raises(FileExistsError):
        copy_with_columns(source)
    assert sorted(tmp_path.iterdir()) == [source, output]
