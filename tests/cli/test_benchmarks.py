"""ModelNet-C and ScanObjectNN, on files written to their documented layouts, and refocusing."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from torch import nn

import lightning_pcaug
from lightning_pcaug.cli.commands import robustness
from lightning_pcaug.data.datasets.distributions import MODELNET40_CLASSES
from lightning_pcaug.data.preprocessing import normalise
from lightning_pcaug.experiments.reports.comparison import Comparison
from tests.cli.conftest import TINY, TINY_NET, parse_table, read_json, run_fit, run_pcaug
from tests.data.test_scanobjectnn import write_scanobjectnn
from tests.parts import build_loader, build_trainer

STEMS = ["scale", "jitter", "rotate", "dropout_global", "dropout_local", "add_global", "add_local"]


class LastPointClassifier(lightning_pcaug.ClassificationModule):
    """Predicts the last x coordinate as the class, which resampling or centring would change."""

    def __init__(self):
        super().__init__(nn.Linear(3, 40))

    def forward(self, points):
        if self.training:
            return self.classifier(points).mean(1)
        return nn.functional.one_hot(points[:, -1, 0].long(), 40).float()


def write_modelnet_c(directory):
    """At level l of corruption c, min(c + l, 10) of the ten shapes get a wrong answer."""
    directory.mkdir(parents=True)
    wrong = {f"{s}_{level}": c + level for c, s in enumerate(STEMS) for level in range(5)}
    for stem, count in {"clean": 0, **wrong}.items():
        points = np.zeros((10, 24 + count, 3), np.float64 if "jitter" in stem else np.float32)
        points[:, -1, 0] = np.arange(10) + (np.arange(10) < count)
        with h5py.File(directory / f"{stem}.h5", "w") as file:
            file["data"], file["label"] = points, np.arange(10)[:, None]


@pytest.fixture
def modelnet_c():
    write_modelnet_c(Path("download/modelnet_c"))
    module, fitter = LastPointClassifier(), build_trainer()
    fitter.fit(module, build_loader())
    module.class_names = list(MODELNET40_CLASSES)
    fitter.save_checkpoint("model.ckpt")
    return ["robustness", "--ckpt_path=model.ckpt", "--root=download", "--drop=[]"]


def test_modelnet_c_is_scored_as_stored(modelnet_c, monkeypatch):
    results = read_json(run_pcaug(*modelnet_c) / "robustness.json")
    assert (results["clean"], results["mCE"]) == (1, {})  # ten shapes are not the benchmark
    assert results["corruptions"]["drop_global"] == pytest.approx([0.7, 0.6, 0.5, 0.4, 0.3])
    monkeypatch.setattr(robustness, "PUBLISHED_SHAPE", (10, 24, 3))
    published = np.array([0.906, 0.684, 0.785, 0.752, 0.793, 0.705, 0.725])
    expected = np.mean((np.arange(7) + 2) / 10 / (1 - published))
    errors = read_json(run_pcaug(*modelnet_c) / "robustness.json")["mCE"]
    assert errors == {"the published DGCNN": pytest.approx(expected)}


def test_modelnet_c_is_a_datamodule(modelnet_c):
    data = lightning_pcaug.ModelNetCDataModule("download", "jitter", 3, batch_size=4)
    (scores,) = build_trainer().test(LastPointClassifier(), data, verbose=False)
    assert scores["test/accuracy"] == pytest.approx(0.7)
    flags = ["--ckpt_path=model.ckpt", "--data=ModelNetCDataModule", "--data.root=download"]
    tested = run_pcaug("test", *flags, "--data.corruption=rotate", "--data.level=1")
    assert read_json(tested / "test.json")["test/accuracy"] == pytest.approx(0.8)
    scored = run_pcaug("robustness", *flags, "--drop=[]", "--corruptions", "scale", "Shift limit=0")
    expected = {"scale": pytest.approx([1, 0.9, 0.8, 0.7, 0.6]), "Shift": [1]}
    assert read_json(scored / "robustness.json")["corruptions"] == expected
    with pytest.raises(ValueError, match="only a test split"):
        build_trainer().fit(LastPointClassifier(), data)
    with pytest.raises(ValueError, match="together with a level"):
        lightning_pcaug.ModelNetCDataModule("download", "jitter")


class FortyClasses(lightning_pcaug.PointCloudDataModule):
    class_names = MODELNET40_CLASSES

    def load_shapes(self):
        points = np.random.default_rng(0).normal(size=(120, 24, 3))
        return lightning_pcaug.Shapes(normalise(points), np.arange(120) % 40, np.arange(120) >= 80)


def test_a_study_scores_modelnet_c_in_columns_of_its_own(capsys, monkeypatch):
    monkeypatch.setattr(Comparison, "write", lambda *_, **__: None)
    write_modelnet_c(Path("modelnet_c"))
    line = ["study", f"--model={__name__}.LastPointClassifier"]
    line += [f"--data={__name__}.FortyClasses", "--data.num_points=24", "--data.val_fraction=0"]
    line += ["--trainer.max_epochs=1", "--seeds", "0", "--root=modelnet_c"]
    run_pcaug(*line, "--baseline=run", "--columns", "default", "ModelNet-C jitter")
    (row,) = parse_table(capsys.readouterr().out).values()
    cells = [row[f"ModelNet-C {name}"] for name in ("corrupted, %", "jitter, %", "mCE")]
    assert cells == ["50.0", "70.0", "1.00"]
    run_pcaug(*line)
    assert "1 of them finished before" in capsys.readouterr().out


def test_modelnet_c_follows_a_networks_order_of_classes(modelnet_c):
    files = lightning_pcaug.ModelNetC("download/modelnet_c", MODELNET40_CLASSES[::-1])
    assert files.labels[:2].tolist() == [39, 38]


def test_other_classes_and_damaged_modelnet_c_files_are_refused(modelnet_c):
    other = f"--ckpt_path={run_fit() / 'checkpoints/last.ckpt'}"
    for flag, cause in (other, "ModelNet40's classes"), ("--split=validation", "leave out"):
        with pytest.raises(SystemExit, match=cause):
            run_pcaug(*modelnet_c, flag)
    file = Path("download/modelnet_c/jitter_2.h5")
    with h5py.File(file, "r+") as stored:
        stored["label"][0] = 5
    with pytest.raises(SystemExit, match="other labels"):
        run_pcaug(*modelnet_c)
    file.write_bytes(b"<html>")
    with pytest.raises(SystemExit, match=r"jitter_2\.h5"):
        run_pcaug(*modelnet_c)
    file.unlink()
    with pytest.raises(SystemExit, match=r"lacks 1 of .* jitter_2\.h5"):
        run_pcaug(*modelnet_c)


def test_scanobjectnn_trains_pointnext_with_its_recipe():
    flags = [f"--data.root={write_scanobjectnn(Path('scans'))}", "--data.num_points=16"]
    run = run_pcaug("fit", "--config=scanobjectnn", *flags, "--trainer.max_epochs=1")
    path = run / "checkpoints/last.ckpt"
    module = lightning_pcaug.ClassificationModule.load_from_checkpoint(path)
    assert sum(p.numel() for p in module.parameters()) == 1_367_119
    assert (module.label_smoothing, module.gradient_clip_val) == (0.3, 10)
    assert list(
        read_json(run_pcaug("test", "--ckpt_path", path) / "test.json")["per_class_accuracy"]
    ) == ["chair"]
    with pytest.raises(SystemExit, match="terms of use"):
        run_pcaug("fit", "--config=scanobjectnn")


def test_refocused_scores_agree_and_have_their_own_row_with_mce(capsys):
    runs = {name: run_fit(name) for name in ("conventional", "cutmix-k")}
    results = {}
    for name, run in runs.items():
        scored = run_pcaug("robustness", "--ckpt_path", run / "checkpoints/best.ckpt", "--drop=[]")
        results[name] = read_json(scored / "robustness.json")["corruptions"]
    path = runs["cutmix-k"] / "checkpoints/best.ckpt"
    flags = ["--ckpt_path", path, "--model.refocus=true"]
    refocused = read_json(run_pcaug("robustness", *flags, "--drop=[]") / "robustness.json")
    tested = read_json(run_pcaug("test", *flags) / "test.json")
    assert refocused["clean"] == pytest.approx(tested["test/accuracy"])
    assert refocused["corruptions"] != results["cutmix-k"]
    capsys.readouterr()
    run_pcaug("compare", "runs")
    errors = {label: row["mCE"] for label, row in parse_table(capsys.readouterr().out).items()}
    own_error, refocused_error = (
        f"{lightning_pcaug.mean_corruption_error(each, results['conventional']):.2f}"
        for each in (results["cutmix-k"], refocused["corruptions"])
    )
    assert errors == {
        "conventional": "1.00",
        "cutmix-k": own_error,
        "cutmix-k, scored with model.refocus=True": refocused_error,
    }


def test_files_are_refocused_and_an_export_is_refused():
    run = run_pcaug("fit", *TINY, TINY_NET, "--model.refocus=true")
    module = lightning_pcaug.ClassificationModule.load_from_checkpoint(
        run / "checkpoints/last.ckpt"
    )
    np.save("cloud.npy", np.random.default_rng(0).random((50, 3)))
    (found,) = lightning_pcaug.predict_files(module.eval(), "cloud.npy")
    _, clouds = lightning_pcaug.load_clouds("cloud.npy", module.preprocessing)
    with torch.no_grad():
        expected = lightning_pcaug.refocused(module.classifier, clouds).softmax(1).max().item()
    assert found.confidence == pytest.approx(expected)
    with pytest.raises(ValueError, match="without_refocus"):
        lightning_pcaug.export_model(module, "model.pt2")
