"""Label columns and label files, of numbers or of words."""

import numpy as np
import pytest

from lightning_pcaug.data.geometry import find_valid_returns
from lightning_pcaug.data.readers import ColumnSelection, read_geometry, read_label_file
from tests.data.samples import POINTS, write_file

CODES = np.resize([-1, 0, 64, np.nan], 40)
WORDS = np.resize(["low vegetation", "none", "Gebäude", ""], 40)
LABEL = ColumnSelection(label="class")


def format_table(cells, separator=",", header=("x", "y", "z", "Class")):
    table = [header, *([*point, cell] for point, cell in zip(POINTS, cells, strict=True))]
    return "".join(separator.join(map(str, row)) + "\n" for row in table if row)


TABLES = {
    "words": (format_table(WORDS), WORDS),
    "quoted": (format_table([f'"{word}"' for word in WORDS], " "), WORDS),
    "padded": (format_table([f" {word} " for word in WORDS], ";"), WORDS),
    "decomposed-accent": (format_table(WORDS).replace("ä", "a\u0308", 1), WORDS),
    "codes": (format_table(CODES), CODES),
    "empty-cells": (format_table(CODES).replace("nan", ""), CODES),
    "r-missing": (format_table(CODES, "\t").replace("nan", "NA"), CODES),
    "decimal-commas": (format_table(CODES, ";").replace(".", ","), CODES),
    "word-in-last-block": (
        format_table(["2.0", "nan"] * 19 + ["2.0", "other"]),
        np.array(["2", ""] * 19 + ["2", "other"]),
    ),
}


@pytest.mark.parametrize("block_size", [200, 10**6])
@pytest.mark.parametrize("name", TABLES)
def test_label_column_of_a_table(tmp_path, monkeypatch, name, block_size):
    monkeypatch.setattr("lightning_pcaug.data.readers.text._BLOCK_CHARACTERS", block_size)
    content, expected = TABLES[name]
    geometry = read_geometry(write_file(tmp_path / "a.txt", content), LABEL)
    np.testing.assert_array_equal(geometry.vertices, POINTS)
    np.testing.assert_array_equal(geometry.parts[:, 0], expected)
    assert find_valid_returns(geometry).all()


def test_words_below_a_numbered_header_or_no_header(tmp_path):
    with_header = write_file(tmp_path / "a.csv", format_table(WORDS, header=(0, 1, 2, "class")))
    np.testing.assert_array_equal(read_geometry(with_header, LABEL).parts[:, 0], WORDS)
    point_first = write_file(tmp_path / "b.csv", "0,1,2,none\n" + format_table(WORDS, header=()))
    geometry = read_geometry(point_first, LABEL._replace(columns=("x", "y", "z", "class")))
    np.testing.assert_array_equal(geometry.parts[:, 0], ["none", *WORDS])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (format_table(WORDS).encode("cp1252"), "'Geb.ude', which is not UTF-8"),
        (format_table(CODES).replace("nan", "#DIV/0!"), "'#DIV/0!', which is neither"),
        (format_table(["(1)", "1"] * 20), r"'\(1\)', which is neither"),
        (format_table(WORDS).replace("Class", "name"), "has no column 'class', only x, y, z, name"),
    ],
)
def test_bad_label_column_is_refused(tmp_path, content, cause):
    with pytest.raises(ValueError, match=cause):
        read_geometry(write_file(tmp_path / "a.csv", content), LABEL)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [(WORDS, WORDS), (np.strings.encode(WORDS, "utf-8"), WORDS), (CODES.astype(">f4"), CODES)],
)
def test_labels_in_numpy_files(tmp_path, stored, expected):
    np.savez(tmp_path / "a.npz", **{"scan": POINTS, "class": stored})
    np.save(tmp_path / "a.npy", np.rec.fromarrays([*POINTS.T, stored], names="x,y,z,class"))
    for name in ("a.npz", "a.npy"):
        np.testing.assert_array_equal(read_geometry(tmp_path / name, LABEL).parts[:, 0], expected)
    np.save(tmp_path / "labels.npy", stored[:, None])
    np.testing.assert_array_equal(read_label_file(tmp_path / "labels.npy"), expected)


def test_semantic_kitti_labels_lose_their_instance_ids(tmp_path):
    classes, instances = np.array([0, 40, 259, 65535]), np.array([0, 7, 65535, 1])
    (classes | instances << 16).astype("<u4").tofile(tmp_path / "000000.label")
    np.testing.assert_array_equal(read_label_file(tmp_path / "000000.label"), classes)


@pytest.mark.parametrize("suffix", [".seg", ".label"])
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("2\n-1\n5\n", [2, -1, 5]),
        ("\ufeff2\r\n-1\r\n5\r\n\r\n", [2, -1, 5]),
        ("2.000e+00\r-1\r5", [2, -1, 5]),
        ("2 -1 5\n", [2, -1, 5]),
        ("# parts\n2 # leg\n\N{MINUS SIGN}1\n5\n", [2, -1, 5]),
        ('"2";\n-1;\n5;\n;\n', [2, -1, 5]),
        ('""\n2\n#N/A\nnan\n', [np.nan, 2, np.nan, np.nan]),
        ('wall\n low vegetation \n"car, parked"\n', ["wall", "low vegetation", "car, parked"]),
        ("wall\n1_2\n", ["wall", "1_2"]),
        ("other\n2\nother\n", ["other", "2", "other"]),
    ],
)
def test_text_label_files(tmp_path, suffix, content, expected):
    labels = read_label_file(write_file(tmp_path / f"a{suffix}", content))
    np.testing.assert_array_equal(labels, expected)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.seg", "", "is empty"),
        ("a.seg", "\n# nothing\n", "holds no labels"),
        ("a.seg", "1 2\n3 4\n", "not one column"),
        ("a.seg", "1\n3 4\n", "not one column"),
        ("a.csv", "0,1\n1,2\n", "not one column"),
        ("a.seg", "1\n2\n".encode("utf-16"), "save it as UTF-8"),
        ("a.label", "1\n2\n3".encode("utf-16"), "save it as UTF-8"),
        ("a.label", bytes(10), "is truncated"),
    ],
)
def test_bad_label_file_is_refused(tmp_path, name, content, cause):
    with pytest.raises(ValueError, match=cause):
        read_label_file(write_file(tmp_path / name, content))
