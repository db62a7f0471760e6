import codecs
import io
import re

import numpy as np
import pytest
import torch
import trimesh

from lightning_pcaug.data import UnusableFilesError
from lightning_pcaug.data.readers import read_geometry
from lightning_pcaug.data.readers.columns import ColumnSelection
from tests.data.samples import (
    NORMALS,
    POINTS,
    compute_extents,
    create_box,
    export_mesh,
    format_rows,
    get_failure_cause,
    load_cloud,
    write_file,
)

CSV, XYZ = format_rows(), format_rows(separator=" ")
INDEXED = "".join(f"{number},{row}\n" for number, row in enumerate(CSV.splitlines()))
WITH_NORMALS = np.hstack([POINTS, NORMALS])
COLOURS = np.full((len(POINTS), 3), 200)
VOXELS = np.random.default_rng(1).integers(0, 256, POINTS.shape)
COLOURS_FIRST, MILLIMETRES = np.hstack([VOXELS, POINTS]), [1, 1, 1, 1000, 1000, 1000]
MESHES = {
    "a.off": export_mesh(create_box(), "off"),
    "a.obj": export_mesh(create_box(), "obj"),
    "a.glb": export_mesh(create_box(), "glb"),
    "binary.stl": export_mesh(create_box(), "stl"),
    "text.stl": export_mesh(create_box(), "stl_ascii"),
    "binary.ply": export_mesh(create_box(), "ply"),
    "text.ply": export_mesh(create_box(), "ply", encoding="ascii"),
}
OFF = MESHES["a.off"].decode()


def encode_npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def encode_ply(table, names="x y z", encoding="ascii", faces=0):
    properties = "".join(f"property double {name}\n" for name in names.split())
    header = (
        f"ply\nformat {encoding} 1.0\ncomment Größe\nelement vertex {len(table)}\n{properties}"
        f"element face {faces}\nproperty list uchar int vertex_indices\nend_header\n"
    )
    body = (
        format_rows(table, " ").encode() if encoding == "ascii" else table.astype(">f8").tobytes()
    )
    return header.encode("latin-1") + body


POINT_FILES = {
    "plain.csv": CSV,
    "plain.xyz": XYZ,
    "点群 é.TXT": CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "mark.csv": "\ufeff" + CSV,
    "header.csv": "X,Y,Z\n" + CSV,
    "reordered.csv": "z,y,x\n" + format_rows(POINTS[:, ::-1]),
    "units.txt": "id x [m] y [m] z [m]\n" + INDEXED.replace(",", " "),
    "units-row.csv": "id,x,y,z\n#,m,m,m\n" + INDEXED,
    "title.xyz": "Scan 12 of the chair\n\n" + XYZ,
    "legacy-title.csv": "Größe,,\n".encode("cp1252") + CSV.encode(),
    "comments.xyz": "# 1 2 3\n" + XYZ.replace("\n", "\n// next\n", 1) + "# end\n",
    "numpy.txt": "# i x y z\n" + INDEXED.replace(",", " "),
    "cloudcompare.asc": "//X Y Z R G B\n40\n" + format_rows(separator=" ", end=" 9 9 9"),
    "paraview.csv": '"Intensity","Points:0","Points:1","Points:2"\n' + format_rows(start="0.5,"),
    "count.pts": "40\n" + format_rows(separator=" ", end=" -1200 9 9 9"),
    "tabs.txt": format_rows(separator="\t"),
    "aligned.xyz": format_rows(separator="   ", start="  "),
    "spaced.csv": format_rows(separator=", "),
    "padded.csv": format_rows(separator=" , "),
    "trailing-separator.csv": "z,y,x\n" + format_rows(POINTS[:, ::-1], end=","),
    "pandas-labels.csv": "0,1,2,label\n" + format_rows(end=",wall"),
    "quoted.csv": format_rows(separator='","', start='"', end='"'),
    "excel.csv": "sep=;\nx;y;z;\n"
    + format_rows(separator=";", end=";").replace(".", ",")
    + ";;;\n",
    "decimal-commas.xyz": XYZ.replace(".", ","),
    "quoted-commas.csv": format_rows(separator='","', start='"', end='"').replace(".", ","),
    "index.csv": "id,x,y,z\n" + INDEXED,
    "pandas.csv": ",x,y,z\n" + INDEXED,
    "pandas-array.csv": ",0,1,2\n" + INDEXED,
    "pandas-no-index.csv": "0,1,2\n" + CSV,
    "point-names.csv": "name,pos_x,pos_y,pos_z\n" + format_rows(start='"wall, north",'),
    "labels.csv": format_rows(end=",left wall"),
    "minus.csv": CSV.replace("-", "\N{MINUS SIGN}"),
    "plain.npy": encode_npy(POINTS),
    "wide.npy": encode_npy(WITH_NORMALS),
    "records.npy": encode_npy(np.rec.fromarrays(POINTS.T[::-1], names="z,y,x")),
    "text.ply": encode_ply(POINTS),
    "cr.ply": encode_ply(POINTS).replace(b"\n", b"\r"),
    "image.npy": encode_npy(POINTS.reshape(5, 8, 3)),
    "by-column.npy": encode_npy(np.asfortranarray(POINTS)),
    "big-endian.ply": encode_ply(POINTS, encoding="binary_big_endian"),
}


@pytest.mark.parametrize("block", [400, 10**6])
@pytest.mark.parametrize("name", POINT_FILES)
def test_ordinary_point_files_read_like_clean_ones(tmp_path, monkeypatch, name, block):
    monkeypatch.setattr("lightning_pcaug.data.readers.text._BLOCK_CHARACTERS", block)
    geometry = read_geometry(write_file(tmp_path / name, POINT_FILES[name]), ColumnSelection())
    np.testing.assert_array_equal(geometry.vertices, POINTS)
    assert geometry.faces is None


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CSV + "1,about 2,3\n" + CSV, "line 41, column 2"),
        (CSV + "1,2\n" + CSV, "uneven: line 41"),
        (CSV + "1,2\n", "truncated: line 41"),
        (format_rows(separator=";") + "1,5;2,5;3,5\n" * 99, "line 41.*one decimal mark"),
        ("id,x,y,z\n" + INDEXED + "Total,1,2,3\n", "line 42 is labelled"),
    ],
)
def test_errors_after_the_first_block_are_found(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr("lightning_pcaug.data.readers.text._BLOCK_CHARACTERS", 200)
    assert re.search(cause, get_failure_cause(write_file(tmp_path / "a.csv", content)))


NORMAL_FILES = {
    "plain.txt": format_rows(WITH_NORMALS),
    "named.csv": "nx,ny,nz,x,y,z\n" + format_rows(np.hstack([NORMALS, POINTS])),
    "after-colour.xyz": format_rows(np.hstack([POINTS, COLOURS, NORMALS]), " "),
    "plain.npy": encode_npy(WITH_NORMALS),
    "text.ply": encode_ply(WITH_NORMALS, "x y z nx ny nz"),
    "binary.ply": encode_ply(WITH_NORMALS, "x y z nx ny nz", "binary_big_endian"),
}


@pytest.mark.parametrize("name", NORMAL_FILES)
def test_normals_are_read_on_request(tmp_path, name):
    geometry = read_geometry(
        write_file(tmp_path / name, NORMAL_FILES[name]), ColumnSelection(normals=True)
    )
    np.testing.assert_array_equal(np.hstack([geometry.vertices, geometry.normals]), WITH_NORMALS)


@pytest.mark.parametrize("others", [[COLOURS], [NORMALS], [COLOURS, POINTS[:, :1]]])
def test_voxel_coordinates_are_not_taken_for_colours(tmp_path, others):
    path = write_file(tmp_path / "a.xyz", format_rows(np.hstack([VOXELS, *others]), " "))
    np.testing.assert_array_equal(read_geometry(path, ColumnSelection()).vertices, VOXELS)


def test_colours_may_come_first_when_named(tmp_path):
    path = write_file(tmp_path / "a.xyz", format_rows(COLOURS_FIRST, " "))
    geometry = read_geometry(path, ColumnSelection(columns=tuple("rgbxyz")))
    np.testing.assert_array_equal(geometry.vertices, POINTS)


def test_colours_are_not_taken_for_normals(tmp_path):
    with pytest.raises(UnusableFilesError, match="has no normals"):
        load_cloud(
            write_file(tmp_path / "a.txt", format_rows(np.hstack([POINTS, COLOURS]))), normals=True
        )


MESH_FILES = {
    **MESHES,
    "glued.off": OFF.replace("OFF\n", "OFF"),
    "comments.OFF": "# by hand\n" + OFF.replace("\n", " # note\n\n"),
    "indented.obj": MESHES["a.obj"].replace(b"\nv ", b"\n  v\t"),
    **{
        f"windows-{name}": codecs.BOM_UTF8
        + re.sub(rb"#.*\n", b"", MESHES[name]).replace(b"\n", b"\r\n")
        for name in ("a.off", "a.obj", "text.stl", "text.ply")
    },
}


@pytest.mark.parametrize("name", MESH_FILES)
def test_every_form_of_a_mesh_gives_the_same_cloud(tmp_path, name):
    expected = load_cloud(write_file(tmp_path / "clean.off", OFF))
    torch.testing.assert_close(load_cloud(write_file(tmp_path / name, MESH_FILES[name])), expected)


CORNERS = np.array([[0, 0, 0], [2, 0, 0], [2, 1, 0], [0, 1, 0], [0, 0, 2]])
POLYGONS = "4 0 1 2 3\n3 0 1 4\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.off", "OFF\n5 2 0\n" + format_rows(CORNERS, " ") + POLYGONS),
        ("colour.off", "COFF\n5 2 0\n" + format_rows(CORNERS, " ", end=" 9 9 9 255") + POLYGONS),
        ("a.ply", encode_ply(CORNERS, faces=2) + POLYGONS.encode()),
        ("a.obj", "mtllib absent.mtl\n" + format_rows(CORNERS, " ", "v ") + "f 1 2 3 4\nf 1 2 5\n"),
    ],
)
def test_polygons_keep_their_area(tmp_path, name, content):
    vertices, faces, *_ = read_geometry(write_file(tmp_path / name, content), ColumnSelection())
    assert trimesh.Trimesh(vertices, faces).area == pytest.approx(4)


def test_parts_of_a_scene_keep_their_transforms(tmp_path):
    scene = trimesh.Scene(create_box((1, 1, 1)))
    scene.add_geometry(
        create_box((1, 1, 1)), transform=trimesh.transformations.translation_matrix([9] * 3)
    )
    path = write_file(tmp_path / "a.glb", export_mesh(scene, "glb"))
    assert np.ptp(read_geometry(path, ColumnSelection()).vertices, axis=0).tolist() == [10, 10, 10]
    assert compute_extents(load_cloud(path)).min() > 0.5


BAD_FILES = {
    "empty.obj": ("", "is empty"),
    "header-only.csv": ("x,y,z\n", "no row of three numbers"),
    "two-columns.csv": (format_rows(POINTS[:, :2]), "no row of three numbers"),
    "utf16.txt": (CSV.encode("utf-16"), "save it as UTF-8"),
    "nan.xyz": ("nan 0 0\n1 inf 1\n", "no point with a return: all 2 rows"),
    "zeros.npy": (encode_npy(np.zeros((4, 5, 3))), "no point with a return: all 20 rows"),
    "nan.off": (OFF.replace("-0.5000000000", "nan", 1), "non-finite"),
    "nan.obj": (MESHES["a.obj"].replace(b"-0.50000000", b"nan", 1), "non-finite"),
    "gap.csv": (",1.5,2.5\n" + CSV, "line 1, column 1: '' is not a number"),
    "gaps.csv": ("1.5,,\n" + CSV, "line 1, column 2"),
    "total.csv": ("id,x,y,z\n" + INDEXED + "Total,1,2,3\n", "line 42 is labelled 'Total'"),
    "points.csv": (
        format_rows(separator=";").replace(".", ",") + "1.234;1;2",
        "line 41.*decimal mark",
    ),
    "other-names.xyz": (
        "t east north up\n" + format_rows(POINTS, " ", "0.5 "),
        "where the coordinates",
    ),
    "formula.csv": ("#N/A,#N/A,#N/A\n" + CSV, "line 1, column 1: '#N/A'"),
    "word.csv": ("x,y,z\n\n" + CSV + "1,about 2,3\n", "line 43, column 2: 'about 2'"),
    "thousands.csv": (format_rows(separator=";") + "1,234;1;2\n", "one decimal mark"),
    "grouped.txt": ("1,234\t12\t999\n5\t2,000\t7\n", "thousands or decimals"),
    "grouped-spaces.tsv": ("1 330,5\t2 462,7\t12,1\n" * 9, "may mark thousands"),
    "no-break-spaces.xyz": ("1\xa0330,5 2\xa0462,7 12,1\n" * 9, "may mark thousands"),
    "colours-first.txt": (format_rows(COLOURS_FIRST, " "), "may be colours.*columns="),
    "colours-first.npy": (encode_npy(COLOURS_FIRST), "may be colours"),
    "colours-then-millimetres.xyz": (
        format_rows(COLOURS_FIRST.round() * MILLIMETRES, " "),
        "be colours",
    ),
    "version-1.gltf": ('{"meshes": {"box": {"primitives": []}}, "nodes": {}}', "is glTF 1"),
    "commas.csv": (CSV.replace(".", ","), "separators or decimal marks"),
    "index.csv": (INDEXED, "may be an index"),
    "index.npy": (encode_npy(np.column_stack([np.arange(40), POINTS])), "may be an index"),
    "short-header.txt": (
        "x y z\n" + format_rows(separator=" ", start="7 "),
        "3 names for 4 columns",
    ),
    "other-names.csv": (
        "time,east,north,up\n" + format_rows(start="0.5,"),
        "where the coordinates are",
    ),
    "twice.csv": ("x,y,z,x\n" + format_rows(end=",1"), "columns 1 and 4"),
    "cut-row.txt": (format_rows(WITH_NORMALS) + "1,2,3,4", "is truncated: line 41"),
    "footer.csv": (CSV + "End of scan\n", "is uneven: line 41"),
    "uneven.txt": ("1,2,3,4\n" + format_rows(WITH_NORMALS), "is uneven: line 1"),
    "surplus.xyz": ("39\n" + XYZ, "^its header is wrong"),
    "surplus.ply": (MESHES["binary.ply"].replace(b"face 12", b"face 11"), "^its header is wrong"),
    "surplus.off": (OFF.replace("8 12", "8 11"), "^its header is wrong"),
    "word.ply": (encode_ply(POINTS).replace(b"0.8218", b"many"), "^'many' in .* is not a number"),
    "short-row.ply": (encode_ply(POINTS).replace(b"0.8218 ", b""), "^has a row of 2 value"),
    "type.ply": (
        encode_ply(POINTS).replace(b"double x", b"real x"),
        "header is wrong at 'property real",
    ),
    "splat.ply": (encode_ply(POINTS[:, :1], "packed_position"), "^is a compressed splat"),
    "no-xyz.ply": (encode_ply(POINTS, "u v w"), "^has no x, y and z, only u, v, w"),
    "swapped-ids.csv": (
        format_rows(np.column_stack([[1, 0, *range(2, 40)], POINTS])),
        "may be an index",
    ),
    "epoch.csv": (format_rows(np.column_stack([1.7e9 + POINTS[:, 0], POINTS])), "may be a time"),
    "seconds.csv": (format_rows(np.column_stack([np.arange(40) / 30, POINTS])), "may be a time"),
    "degrees.csv": (
        format_rows(POINTS * [1e-5, 1e-5, 1] + [8.5, 47.4, 400]),
        "may be degrees.*columns=",
    ),
    "unnamed.bin": (POINTS.astype("f4").tobytes(), r"name them with columns=\["),
    "count.xyz": ("41\n" + XYZ, "claims 41 points"),
    "one-point.xyz": ("0.1 0.2 0.3\n" * 3, "no extent"),
    "transposed.npy": (encode_npy(POINTS.T), "transpose"),
    "batch.npy": (encode_npy(POINTS[None, None]), r"shape \(1, 1, 40, 3\)"),
    "planes.npy": (encode_npy(POINTS.T.reshape(3, 2, 20)), "transpose"),
    "picture.npy": (encode_npy(np.ones((4, 4, 3), "u1")), "an image"),
    "pickle.npy": (encode_npy(POINTS.astype(object)), "not an array of numbers"),
    "line.off": ("OFF\n3 1 0\n0 0 0\n.1 .2 .3\n.3 .6 .9\n3 0 1 2\n", "zero area"),
    "index.off": ("OFF\n3 1 0\n0 0 0\n1 0 0\n0 1 0\n3 0 1 -1\n", "vertex outside"),
    "no-faces.obj": (format_rows(separator=" ", start="v ") + "vt 0 0\n", "but no faces"),
    "index.obj": ("v 0 0 0\nv 1 0 0\nv 0 1 0\nf -1 -2 -4\n", "vertex outside"),
    "page.off": ("<html>Not found</html>", "does not start with OFF"),
    "cut.npy": (encode_npy(POINTS)[:-8], "truncated"),
    "cut-at-line.off": ("\n".join(OFF.splitlines()[:-2]), "truncated"),
    "cut-at-line.ply": (b"\n".join(MESHES["text.ply"].splitlines()[:-2]), "truncated"),
    "cut-at-faces.ply": (MESHES["binary.ply"][: -12 * 13], "truncated"),
    "cut-in-point.ply": (encode_ply(POINTS).rsplit(b" ", 1)[0], "truncated"),
    **{f"cut-{name}": (MESHES[name].rstrip()[:-2], "truncated") for name in MESHES},
    "cut-text.stl": (MESHES["text.stl"][:-100], "truncated"),
    "absurd.off": (OFF.replace("8 12", f"{10**15} 12"), "header is wrong"),
    "absurd.ply": (MESHES["binary.ply"].replace(b"x 8", b"x 99999999999"), "header is wrong"),
    "absurd-text.ply": (MESHES["text.ply"].replace(b"x 8", b"x 99999999999"), "header is wrong"),
    "absurd.stl": (b" " * 80 + b"\xff" * 4 + b"\0" * 50, "header is wrong"),
    "absurd.npy": (
        encode_npy(POINTS).replace(b"(40, 3), }" + b" " * 9, b"(99999999999, 3), }"),
        "trunc",
    ),
    "scan.fbx": ("Kaydara", "not one of the formats"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_and_ambiguous_files_are_refused_with_the_cause(tmp_path, name):
    content, cause = BAD_FILES[name]
    message = get_failure_cause(write_file(tmp_path / name, content))
    assert re.search(cause, message), message
    assert ("truncated" in message) == bool(re.match("cut|absurd|count", name))
