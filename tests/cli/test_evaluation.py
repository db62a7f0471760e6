import csv
import io
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import lightning_pcaug
from lightning_pcaug.corruption_error import PUBLISHED_DGCNN
from lightning_pcaug.data.datasets.distributions import MODELNET40_CLASSES
from tests.cli.conftest import TINY, TINY_NET, read_json, run_fit, run_pcaug, write_mesh_directory
from tests.parts import TinyNet, build_shapes, build_trainer


@pytest.fixture
def checkpoint():
    return run_fit("cutmix-k") / "checkpoints/best.ckpt"


def test_a_checkpoint_is_tested_with_its_own_settings(checkpoint, capsys):
    run = run_pcaug("test", "--ckpt_path", checkpoint)
    results = read_json(run / "test.json")
    counts = np.array(results["confusion"])
    assert counts.sum(1).tolist() == [2] * 8
    assert results["test/accuracy"] == counts.trace() / 16
    assert list(results["per_class_accuracy"].values()) == (counts.diagonal() / 2).tolist()
    assert (run / "confusion.png").is_file()
    assert "test/mean_class_accuracy" in capsys.readouterr().out
    voted = read_json(run_pcaug("test", "--ckpt_path", checkpoint, "--model.votes=3") / "test.json")
    assert voted["test/loss"] != results["test/loss"]
    validated = read_json(run_pcaug("validate", "--ckpt_path", checkpoint) / "validate.json")
    assert validated["val/loss"] == pytest.approx(
        read_json(run.parent / "summary.json")["val/loss"], rel=1e-4
    )


def test_a_checkpoint_from_python_is_tested_too():
    fit_trainer = build_trainer()
    fit_trainer.fit(
        lightning_pcaug.CutMixModule(TinyNet(8), optimizer=lambda p: torch.optim.SGD(p, 0.1)),
        build_shapes(),
    )
    fit_trainer.save_checkpoint("mine.ckpt")
    with pytest.raises(SystemExit, match=r"pass --model\.classifier"):
        run_pcaug("test", "--ckpt_path=mine.ckpt")
    results = read_json(run_pcaug("test", "--ckpt_path=mine.ckpt", TINY_NET) / "test.json")
    expected = fit_trainer.test(fit_trainer.lightning_module, build_shapes(), verbose=False)[0]
    assert results["test/loss"] == pytest.approx(expected["test/loss"], rel=1e-4)


def test_testing_needs_a_checkpoint_of_the_same_classes(checkpoint):
    with pytest.raises(SystemExit, match="--ckpt_path is needed"):
        run_pcaug("test", *TINY)
    for command in "test", "robustness":
        with pytest.raises(SystemExit, match="trained on other classes"):
            run_pcaug(
                command,
                "--ckpt_path",
                checkpoint,
                *write_mesh_directory(f"a{command}", f"b{command}"),
            )


def test_predictions_are_safe_in_a_spreadsheet(capsys):
    data = write_mesh_directory("=1+1", "plåte")
    checkpoint = run_fit("rsmix", flags=[TINY_NET, *data]) / "checkpoints/last.ckpt"
    Path("@a, b.stl").write_bytes(Path("meshes/plåte/0.stl").read_bytes())
    capsys.readouterr()
    run_pcaug("predict", "meshes", "--ckpt_path", checkpoint, "@a, b.stl")
    header, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    assert (header, len(rows), rows[-1][0]) == (["file", "class", "confidence"], 13, "'@a, b.stl")
    in_python = lightning_pcaug.predict_files(checkpoint, ["meshes", "@a, b.stl"])
    escaped = {"=1+1": "'=1+1", "plåte": "plåte"}
    assert [row[1:] for row in rows] == [
        [escaped[p.class_name], f"{p.confidence:.4f}"] for p in in_python
    ]
    assert rows[-1][1:] == rows[6][1:]
    run_pcaug("predict", "meshes", "--ckpt_path", checkpoint, "--output=out.csv")
    assert list(csv.reader(Path("out.csv").read_text("utf-8-sig").splitlines()))[1:] == rows[:-1]
    with pytest.raises(SystemExit, match=r"out\.csv exists"):
        run_pcaug("predict", "meshes", "--ckpt_path", checkpoint, "--output=out.csv")


def test_robustness_is_seeded_and_gives_mce_against_a_named_run(checkpoint, capsys):
    run = run_pcaug("robustness", "--ckpt_path", checkpoint)
    first = read_json(run / "robustness.json")
    assert np.shape(list(first["corruptions"].values())) == (7, 5)
    assert (first["mCE"], list(first["saliency_drop"])) == ({}, ["100", "200"])
    assert (run / "robustness.png").is_file()
    assert "chosen by the model tested" in capsys.readouterr().out
    again = ["robustness", "--ckpt_path", checkpoint, "--baseline", run.parent]
    second = read_json(
        run_pcaug(*again, "--data.batch_size=5", "--saliency_model", checkpoint) / "robustness.json"
    )
    assert (second["corruptions"], second["mCE"]) == (first["corruptions"], {str(run.parent): 1})
    assert second["saliency_model"] == str(checkpoint)
    with pytest.raises(SystemExit, match="measured on other clouds"):
        run_pcaug(*again, "--data.num_points=30")


def test_published_mce_is_given_only_under_its_own_protocol(checkpoint, monkeypatch):
    data = lightning_pcaug.SyntheticShapesDataModule
    for official, points, expected in (
        (False, 1024, []),
        (True, 24, []),
        (True, 1024, ["the published DGCNN"]),
    ):
        monkeypatch.setattr(data, "is_official_hdf5", official, raising=False)
        run = run_pcaug(
            "robustness", "--ckpt_path", checkpoint, "--drop=[]", f"--data.num_points={points}"
        )
        assert list(read_json(run / "robustness.json")["mCE"]) == expected


@pytest.mark.parametrize(("points", "official"), [(2048, True), (1024, False)])
def test_the_official_distribution_is_recognised(points, official):
    Path("train_files.txt").touch()
    Path("shape_names.txt").write_text("\n".join(MODELNET40_CLASSES))
    with h5py.File("ply_data_test0.h5", "w") as file:
        file.create_dataset("data", (2048, points, 3), "float32")
    assert lightning_pcaug.ModelNet40DataModule(".").is_official_hdf5 == official


def test_mce_matches_a_manual_calculation():
    halved = {name: [1 - (1 - levels[0]) / 2] * 5 for name, levels in PUBLISHED_DGCNN.items()}
    assert lightning_pcaug.mean_corruption_error(halved, PUBLISHED_DGCNN) == pytest.approx(0.5)
    assert np.mean(list(PUBLISHED_DGCNN.values())) == pytest.approx(0.764, abs=1e-3)
    assert lightning_pcaug.mean_corruption_error(halved, halved | {"scale": [1.0]}) is None


@pytest.mark.parametrize("method", ["pointwolf", "sagemix", "edgeconv-augment"])
def test_preview_draws_without_training(method):
    assert run_pcaug("preview", "--config", method, *TINY, "--output=look/here.png") is None
    assert Path("look/here.png").read_bytes().startswith(b"\x89PNG")


def test_mce_is_never_taken_over_some_corruptions_only():
    with pytest.raises(KeyError):
        lightning_pcaug.mean_corruption_error({"jitter": [0.5]}, PUBLISHED_DGCNN)
