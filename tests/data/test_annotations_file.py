"""Labels from a CSV file, as spreadsheets save it."""

import warnings
from pathlib import Path

import numpy as np
import pytest

from lightning_pcaug import FolderDataModule

NAMES = ["a/001.npy", "a/002.npy", "a/Föhre.npy", "b/t1.5.npy", "b/t2.npy", "b/t3.npy"]
CLEAN = """file,species,height
a/001.npy,oak,12.5
a/002.npy,oak,8.25
a/Föhre.npy,pine,21
b/t1.5.npy,pine,-0.5
b/t2.npy,ash,7.75
b/t3.npy,ash,1003.5
"""
HEIGHTS = [12.5, 8.25, 21, -0.5, 7.75, 1003.5]
HEADER, *ROWS = CLEAN.splitlines()


def write_clouds(root, names):
    rng = np.random.default_rng(0)
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(root / name, rng.random((8, 3)))
    return root


def use_decimal_commas(row, separator):
    *cells, height = row.split(",")
    height = height.replace(".", ",")
    return separator.join([*cells, f'"{height}"' if separator == "," else height])


def join_rows(rows, header=HEADER):
    return "\n".join([header, *rows])


SEMICOLONS = "\r\n".join(use_decimal_commas(row, ";") for row in [HEADER, *ROWS])
SAVED_FORMS = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "quoted decimal commas": join_rows(use_decimal_commas(row, ",") for row in ROWS),
    "BOM": CLEAN.encode("utf-8-sig"),
    "tabs": CLEAN.replace(",", "\t"),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "decomposed accent": CLEAN.replace("ö", "o\N{COMBINING DIAERESIS}"),
    "title": f"sep=;\nHeight;;\nSpecies, by plot, in 2026;;\n;;\n{SEMICOLONS}",
    "title with a column's name": f"Height, 2026\n{CLEAN}",
    "letter case": CLEAN.replace(HEADER, "File, SPECIES ,Height").replace("b/t", "B/T"),
    "no extension": CLEAN.replace(".npy", ""),
    "other extension": CLEAN.replace(".npy", ".LAS"),
    "no directory": join_rows(row[2:] for row in ROWS),
    "dropped zeros": join_rows(row[2:].replace(".npy", "").lstrip("0") for row in ROWS),
    "Windows paths": join_rows("C:\\scans\\" + row.replace("/", "\\") for row in ROWS),
    "blank and repeated rows": join_rows([*ROWS[::-1], "", ",,", HEADER, ROWS[0]]),
    "unnamed file column": join_rows((f'"a note,\nlong",{r}' for r in ROWS), "x,y,species,height"),
    "pandas index": join_rows((f"{k},{row}" for k, row in enumerate(ROWS)), f",{HEADER}"),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_clouds(tmp_path_factory.mktemp("scans"), NAMES)


@pytest.fixture
def build_data(root, tmp_path):
    def build(content, target_column="height", root=root, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        options |= {"annotations_file": path, "target_column": target_column, "num_points": 8}
        return FolderDataModule(root, **options)

    return build


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_saved_form_gives_the_labels_of_the_clean_file(build_data, root, form):
    with warnings.catch_warnings(action="error"):
        heights, species = (build_data(SAVED_FORMS[form], name) for name in ("height", "species"))
        shapes = heights.load_shapes()
        labels = species.load_shapes().labels
    assert shapes.sources == [root / name for name in NAMES]
    assert shapes.labels[:, 0].tolist() == HEIGHTS
    assert (heights.class_names, species.class_names) == (["height"], ["ash", "oak", "pine"])
    assert labels.tolist() == [1, 1, 2, 2, 0, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (SEMICOLONS.encode("cp1252"), 'save it as "CSV UTF-8"'),
        (CLEAN.encode("utf-16"), 'save it as "CSV UTF-8"'),
        (CLEAN.replace("height", "Height (m)"), r"no column 'height'; line 1 has .*'Height \(m\)'"),
        ("\n".join(ROWS), "must be named in a header row"),
        (CLEAN.replace("species", "height"), "2 columns are named 'height'"),
        (CLEAN.replace("12.5", "12,5"), "line 2 has 4 cells.*decimal comma"),
        (CLEAN.replace("12.5", "12.5 m"), "line 2, column 'height': '12.5 m' is not a number"),
        (CLEAN.replace("12.5", "#DIV/0!"), "line 2.*is not a number"),
        (CLEAN.replace("12.5", "1e99"), "line 2.*is not a finite number"),
        (SEMICOLONS.replace("1003,5", "1.003,5"), "line 7.*no thousands marks"),
        ("file;height;width\nt2;1.250;0,5\nt3;980;1,5", "points in the targets may mark thousands"),
        ('file,height\nt2,"1,250"\nt3,980', "commas may mark thousands"),
        (f"{CLEAN}t2,ash,9", "lines 6 and 8 give .*t2.npy different values"),
        ("file,height\nother.npy,1.5", "no row names a file.*'other.npy'.*001.npy"),
        ("file,height\nt2,\nt3,NA", "no row has a value for height"),
        ("row,id,height\n1,2,1.5\n2,1,2.5", "'row' and 'id' both hold names of files"),
        ("file,height,split\nt2,1.5,holdout", "line 2 has the split 'holdout'"),
    ],
)
@pytest.mark.filterwarnings("ignore:left out")
def test_an_unusable_file_is_refused_with_the_cause(build_data, content, message):
    with pytest.raises(ValueError, match=f"table.csv: .*{message}"):
        build_data(content)


def test_unmatched_rows_and_files_are_named_and_left_out(build_data):
    content = CLEAN.replace("b/t2", "a/t2").replace("21", "#N/A")
    with pytest.warns(UserWarning, match="left out") as record:
        labels = build_data(content).load_shapes().labels
    unmatched_row, empty_row, unmatched_file = (str(each.message) for each in record)
    assert unmatched_row.endswith("that name no file: 'a/t2.npy' (line 6)")
    assert empty_row.endswith("without a target: 'a/Föhre.npy' (line 4)")
    assert unmatched_file.endswith("b/t2.npy")
    assert labels[:, 0].tolist() == [12.5, 8.25, -0.5, 1003.5]


def test_a_name_that_several_files_have_needs_its_directory(build_data, tmp_path):
    root = write_clouds(tmp_path / "root", ["a/scan.npy", "b/scan.npy"])
    data = build_data("file,height\nb/scan,2.5\na/scan,1.5", root=root)
    assert data.load_shapes().labels.tolist() == [[1.5], [2.5]]
    with pytest.raises(ValueError, match=r"'scan' on line 2 matches .*a/scan.*b/scan"):
        build_data("file,height\nscan,2.5", root=root)


@pytest.mark.parametrize(
    ("values", "target_type", "class_names"),
    [
        ("10 2 2.0 10 2 2", None, ["2", "10"]),
        ("10 2 2 10 2 2", "numeric", ["value"]),
        ("10 2 3 4 5 2", None, ["value"]),
        ("1.1 1.2 a a a a", "class", ["1.1", "1.2", "a"]),
    ],
)
def test_only_classes_are_normalised_by_default(build_data, values, target_type, class_names):
    content = join_rows(map(",".join, zip(NAMES, values.split(), strict=True)), "file,value")
    data = build_data(content, "value", target_type=target_type)
    assert data.class_names == class_names
    assert data.settings.normalise == (class_names != ["value"])
    assert build_data(content, "value", target_type=target_type, normalise=True).settings.normalise


def test_classes_that_differ_only_in_letter_case_are_refused(build_data):
    with pytest.raises(ValueError, match=r"'oak' \(line 2\) and 'Oak' \(line 3\)"):
        build_data(CLEAN.replace("oak,8", "Oak,8"), "species")


def test_classes_selects_and_orders_those_of_the_table(build_data):
    data = build_data(CLEAN, "species", classes=["pine", "ash"], val_fraction=0, test_fraction=0)
    assert [int(label) for _, label in data.train_dataloader().dataset] == [0, 0, 1, 1]


def test_a_split_column_or_split_directories_give_the_splits(build_data, tmp_path):
    splits = ["train", "Test", "train", "val", "train", "test"]
    content = join_rows(map(",".join, zip(ROWS, splits, strict=True)), f"{HEADER},Split")
    names = [f"{split}/{name}" for split, name in zip(splits, NAMES, strict=True)]
    for data in build_data(content), build_data(CLEAN, root=write_clouds(tmp_path / "r", names)):
        assert sorted(float(y) for _, y in data.test_dataloader().dataset) == [8.25, 1003.5]
        assert [float(y) for _, y in data.val_dataloader().dataset] == [-0.5]


def test_a_table_in_the_root_is_found_by_name_and_is_no_cloud(tmp_path):
    (write_clouds(tmp_path, NAMES) / "trees.csv").write_text(CLEAN)
    with warnings.catch_warnings(action="error"):
        data = FolderDataModule(tmp_path, annotations_file="trees.csv", target_column="height")
    assert Path(data.hparams["annotations_file"]) == tmp_path / "trees.csv"


def test_a_corrected_target_changes_the_digests(build_data):
    contents = CLEAN, SEMICOLONS, CLEAN.replace("12.5", "13.5")
    clean, same, corrected = (build_data(x).compute_split_digests() for x in contents)
    assert clean == same != corrected
