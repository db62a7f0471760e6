"""Part labels from the command line: their options, scores by part, and the files written."""

import tarfile
from pathlib import Path

import laspy
import numpy as np
import pytest
import trimesh

import lightning_pcaug
from lightning_pcaug.data.readers import ColumnSelection, read_geometry
from tests.cli.conftest import parse_table, read_json, run_pcaug
from tests.labelled_scans import make_scan, write_csv, write_las, write_scans

FLAGS = [
    *("--config=segmentation", "--config=dgcnn-small", "--data=FolderDataModule"),
    *("--data.num_points=24", "--trainer.max_epochs=1", "--trainer.accelerator=cpu"),
    "--trainer.enable_progress_bar=false",
]
YAML = """
data:
  class_path: lightning_pcaug.FolderDataModule
  init_args:
    root: scans
    part_names: {2: ground, 4: tree, 5: tree}
    ignore_label: [0, .nan]
"""


def fit_scans(*flags, column="label"):
    run = run_pcaug("fit", *FLAGS, "--data.root=scans", f"--data.part_labels={column}", *flags)
    return run, f"--ckpt_path={run / 'checkpoints/best.ckpt'}"


@pytest.mark.parametrize(
    "flags",
    [
        ["--config=labels.yaml"],
        ["--data.part_names={2: ground, 4: tree, 5: tree}", "--data.ignore_label=[0, nan]"],
    ],
)
def test_label_options_hold_in_every_command(flags, capsys):
    write_scans("scans", [2, 4, 5, 64, 0, float("nan")])
    Path("labels.yaml").write_text(YAML)
    run, checkpoint = fit_scans(*flags, "--then_test=true", "--data.balance=loss")
    capsys.readouterr()
    scores = read_json(run_pcaug("test", checkpoint) / "test.json")
    output = capsys.readouterr().out
    rows = parse_table(output[output.index("| part") :])
    assert {name: (row["label"], row["points"]) for name, row in rows.items()} == {
        "ground": ("2", "60"),
        "tree": ("4", "120"),
        "64": ("64", "60"),
    }
    assert rows["tree"]["IoU, %"] == f"{100 * scores['per_part_iou']['tree']:.1f}"
    assert scores["test/part_miou"] == pytest.approx(np.mean([*scores["per_part_iou"].values()]))
    assert "Scored on every point of the files" in output
    assert read_json(run / "summary.json")["test/instance_miou"] == scores["test/instance_miou"]

    run_pcaug("compare", "runs")
    assert len(parse_table(capsys.readouterr().out)) == 1
    resumed = run_pcaug("fit", checkpoint, "--trainer.max_epochs=2") or run
    assert read_json(resumed / "summary.json")["history"] == ["trainer.max_epochs=1"]

    write_scans("subset", [5, 0], seed=1)
    scores = read_json(run_pcaug("test", checkpoint, "--data.root=subset") / "test.json")
    assert np.sum(scores["confusion"], 1).tolist() == [0, 180, 0]


def test_predict_keeps_every_field_and_the_header_of_las():
    write_scans("scans", [2, 6, 64], ".laz")
    _, checkpoint = fit_scans(column="classification")
    write_las("new.las", *make_scan(9, [2, 6, 64] * 10 + [7], 620))
    (expected,) = lightning_pcaug.segment_files(checkpoint.partition("=")[2], "new.las")
    source = laspy.read("new.las")
    assert set(expected.parts[source.classification != 7]) <= {2, 6, 64}
    assert set(expected.parts[source.classification == 7]) == {-1}
    for output, written in ("a.las", "a.las"), ("a.laz", "a.laz"), ("out", "out/new.las"):
        run_pcaug("predict", checkpoint, "new.las", f"--output={output}")
        result = laspy.read(written)
        assert result.header.are_points_compressed == written.endswith(".laz")
        assert result.header.system_identifier == "test scanner"
        np.testing.assert_array_equal(result.header.offsets, source.header.offsets)
        for name in source.point_format.dimension_names:
            np.testing.assert_array_equal(result[name], source[name])
        np.testing.assert_array_equal(result["part"], expected.parts)
        np.testing.assert_array_equal(result["confidence"], expected.confidence)

    for arguments, cause in [
        (["new.las", "--output=a.las"], "a.las exists"),
        (["new.las", "--output=b.csv"], r"must end in \.las or \.laz or \.ply"),
        (["scans", "--output=b.las"], "9 inputs: name a directory"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            run_pcaug("predict", checkpoint, *arguments)
    assert not list(Path().glob("b.*"))


def test_predict_writes_words_to_tables_and_indices_to_ply():
    write_scans("scans", ["soil", "leaf", "unknown"])
    _, checkpoint = fit_scans("--data.ignore_label=unknown")
    Path("new").mkdir()
    points, labels = make_scan(9, ["soil", "leaf", "unknown"])
    write_csv("new/a.csv", points, labels)
    trimesh.PointCloud(points, colors=[9, 8, 7]).export("new/b.ply")
    Path("new/0-empty.csv").touch()
    with pytest.raises(SystemExit, match=r"(?s)1 file.*0-empty\.csv: is empty"):
        run_pcaug("predict", checkpoint, "new", "--output=out")

    (expected,) = lightning_pcaug.segment_files(checkpoint.partition("=")[2], "new/a.csv")
    rows = [line.split(",") for line in Path("out/a.csv").read_text("utf-8-sig").splitlines()]
    assert [",".join(row[:4]) for row in rows] == Path("new/a.csv").read_text().splitlines()
    assert [row[4] for row in rows] == ["part", *expected.parts]
    geometry = read_geometry(Path("out/b.ply"), ColumnSelection(label="part"))
    assert np.array(["leaf", "soil"])[geometry.parts[:, 0]].tolist() == expected.parts.tolist()
    assert trimesh.load("out/b.ply").colors[0, :3].tolist() == [9, 8, 7]


def test_predict_reports_a_scan_that_is_unlike_the_training_tiles():
    write_scans("scans", [2, 6])
    _, checkpoint = fit_scans()
    points, labels = make_scan(9, [2, 6])
    write_csv("large.csv", 5 * points, labels)
    write_csv("sparse.csv", points[:3], labels[:3])
    for name in "large.csv", "sparse.csv":
        with pytest.warns(UserWarning, match=rf"{name}.*training"):
            run_pcaug("predict", checkpoint, name, "--output=out")


def test_a_stored_model_keeps_its_output_for_each_code():
    with tarfile.open(Path(__file__).parents[1] / "stored/format-2.tar.xz") as archive:
        archive.extractall("stored", filter="data")
    (run,) = Path("stored/runs/scans-segmentation").glob("*/checkpoints")
    (expected,) = map(read_json, run.parent.glob("*/test.json"))
    flags = [f"--ckpt_path={run / 'last.ckpt'}", "--trainer.accelerator=cpu"]
    scores = read_json(run_pcaug("test", *flags, "--data.root=stored/scans") / "test.json")
    assert scores["test/sampled_instance_miou"] == pytest.approx(expected["test/instance_miou"])
    assert scores["part_codes"] == list(range(len(expected["confusion"])))
    # The model keeps its preprocessing too, under which the LAS noise code 7 is a part.
    assert np.flatnonzero(np.sum(scores["confusion"], 1)).tolist() == [2, 5, 7]
