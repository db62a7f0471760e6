"""Every command with a user's own `Task`: the manual's multi-label task, and one with an error."""

import csv
import importlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassRecall

import lightning_pcaug as pcaug
from lightning_pcaug.data.preprocessing import normalise
from tests.cli.conftest import TINY, TINY_NET, parse_table, read_json, run_pcaug
from tests.parts import build_shapes

MANUAL = Path(__file__).parents[2] / "docs/custom-task.md"
MULTI_LABEL_FLAGS = [
    *("--model.task=manual_task.MultiLabel", TINY_NET, f"--data={__name__}.FlattenedBlobs"),
    *("--data.num_points=24", "--data.batch_size=8", "--model.optimizer.lr=0.05"),
    *("--trainer.max_epochs=6", "--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"),
]


class FlattenedBlobs(pcaug.PointCloudDataModule):
    """Gaussian clouds that are flattened along x, along z, along both or along neither."""

    class_names = ("flat_x", "flat_z")

    def load_shapes(self):
        rng = np.random.default_rng(0)
        labels = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (16, 1)).astype(np.float32)
        points = rng.normal(size=(len(labels), self.settings.num_points, 3))
        points[..., [0, 2]] *= 1 - 0.95 * labels[:, None]
        return pcaug.Shapes(normalise(points), labels, is_test=np.arange(len(labels)) >= 48)


class Error(MeanMetric):
    def update(self, logits, labels):
        super().update((logits.argmax(1) != labels).float())


class ErrorTask(pcaug.Classification):
    primary_metric = pcaug.PrimaryMetric("error", "min")

    def metrics(self, num_classes):
        return {"error": Error(), "recall": MulticlassRecall(num_classes, average=None)}


@pytest.fixture
def _manual_task(monkeypatch):
    blocks = re.findall(r"(?s)```python\n(.*?)```", MANUAL.read_text())
    (source,) = (block for block in blocks if "class MultiLabel(" in block)
    assert len(source.splitlines()) <= 40
    Path("manual_task.py").write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())
    importlib.import_module("manual_task")
    yield
    del sys.modules["manual_task"]


def read_test_split(data):
    data.setup("test")
    points, labels = zip(*data.test_dataloader(), strict=True)
    return torch.cat(points), torch.cat(labels)


def read_validation_scores(run, name):
    with next(run.rglob("metrics.csv")).open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def load_best_module(run):
    return pcaug.ClassificationModule.load_from_checkpoint(run / "checkpoints/best.ckpt").eval()


def compute_hamming_error(logits, labels):
    return ((logits > 0) != labels.bool()).float().mean().item()


@pytest.mark.usefixtures("_manual_task")
def test_the_multi_label_task_trains_tests_predicts_and_exports():
    run = run_pcaug("fit", "--config=cutmix-k", *MULTI_LABEL_FLAGS)
    errors = read_validation_scores(run, "val/hamming_error")
    assert read_json(run / "summary.json")["val/hamming_error"] == pytest.approx(min(errors))
    checkpoint, module = f"--ckpt_path={run / 'checkpoints/best.ckpt'}", load_best_module(run)
    points, labels = read_test_split(FlattenedBlobs(num_points=24))
    logits = module(points).detach()

    test_run = run_pcaug("test", checkpoint)
    results = read_json(test_run / "test.json")
    assert results["test/hamming_error"] == compute_hamming_error(logits, labels) < 0.25
    expected_loss = F.binary_cross_entropy_with_logits(logits, labels).item()
    assert results["test/loss"] == pytest.approx(expected_loss, rel=1e-4)
    assert "confusion" not in results
    assert not list(test_run.glob("*.png"))

    files = [f"{index}.npy" for index in range(4)]
    for file, cloud in zip(files, points, strict=False):
        np.save(file, cloud)
    run_pcaug("predict", checkpoint, *files, "--output=out.csv")
    header, *rows = csv.reader(Path("out.csv").read_text("utf-8-sig").splitlines())
    assert header == ["file", "flat_x", "flat_z"]
    probabilities = np.array([row[1:] for row in rows], float)
    assert probabilities == pytest.approx(logits[:4].sigmoid().numpy(), abs=1e-4)
    assert abs(probabilities.sum(1) - 1).max() > 0.3  # They are not a softmax.
    (result,) = pcaug.predict_files(module, files[0])
    assert result.values == pytest.approx(dict(zip(header[1:], probabilities[0], strict=True)))

    run_pcaug("export", checkpoint, "--output=model.pt2")
    extra_files = {"metadata.json": ""}
    program = torch.export.load("model.pt2", extra_files=extra_files)
    torch.testing.assert_close(program.module()(points), logits)
    assert '"class_names": ["flat_x", "flat_z"]' in extra_files["metadata.json"]

    robustness = read_json(run_pcaug("robustness", checkpoint) / "robustness.json")
    assert robustness["clean"] == results["test/hamming_error"]
    run_pcaug("preview", checkpoint, "--count=1")
    assert Path("preview.png").is_file()


@pytest.mark.usefixtures("_manual_task")
def test_a_study_of_the_multi_label_task_reports_each_runs_error(capsys):
    flags = [*MULTI_LABEL_FLAGS, "--trainer.max_epochs=1", "--model.optimizer.lr=0.005"]
    run_pcaug("study", *flags, "--seeds", "0", "--vary", "none", "cutmix-k")
    rows = parse_table(capsys.readouterr().out)
    points, labels = read_test_split(FlattenedBlobs(num_points=24))
    summaries = list(Path().rglob("summary.json"))
    assert len(summaries) == len(rows) == 2
    for summary in summaries:
        expected = compute_hamming_error(load_best_module(summary.parent)(points), labels)
        row = rows[read_json(summary)["name"]]
        assert expected > 0
        assert float(row["test/hamming_error"]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.usefixtures("_manual_task")
def test_multi_label_embeddings_are_stored_with_the_values():
    flags = [flag for flag in MULTI_LABEL_FLAGS if flag != TINY_NET]
    run = run_pcaug("fit", "--config=dgcnn-small", *flags, "--trainer.max_epochs=1")
    np.save("cloud.npy", np.random.default_rng(0).random((30, 3)))
    run_pcaug(
        "predict", "cloud.npy", "--ckpt_path", run / "checkpoints/best.ckpt", "--embeddings=out.npz"
    )
    module = load_best_module(run)
    logits, features, _ = module.prediction(pcaug.load_clouds("cloud.npy", module.preprocessing)[1])
    with np.load("out.npz") as archive:
        assert archive["names"].tolist() == ["flat_x", "flat_z"]
        assert archive["values"] == pytest.approx(logits.sigmoid().detach().numpy(), abs=1e-5)
        assert archive["embeddings"] == pytest.approx(features.detach().numpy(), abs=1e-5)


def test_an_error_as_the_primary_metric_is_minimized_by_every_command(capsys):
    flags = [*TINY, TINY_NET, f"--model.task={__name__}.ErrorTask", "--model.optimizer.lr=0.05"]
    run = run_pcaug("fit", *flags, "--trainer.max_epochs=8")
    checkpoint = f"--ckpt_path={run / 'checkpoints/best.ckpt'}"
    errors = read_validation_scores(run, "val/error")
    validation = read_json(run_pcaug("validate", checkpoint) / "validate.json")
    assert validation["val/error"] == min(errors) < max(errors)

    points, labels = read_test_split(build_shapes())
    is_correct = load_best_module(run)(points).argmax(1) == labels
    results = read_json(run_pcaug("test", checkpoint) / "test.json")
    assert results["test/error"] == 1 - is_correct.float().mean().item()
    assert results["recall"] == [is_correct[labels == k].float().mean().item() for k in range(8)]

    baseline_run = run_pcaug("robustness", checkpoint, "--drop=[]", "--model.refocus=true")
    baseline = read_json(baseline_run / "robustness.json")["corruptions"]
    capsys.readouterr()
    run = run_pcaug("robustness", checkpoint, "--baseline", baseline_run / "robustness.json")
    robustness = read_json(run / "robustness.json")
    assert robustness["clean"] == results["test/error"]
    assert f"Clean error: {results['test/error']:.4g}" in capsys.readouterr().out
    ratios = [
        np.mean(robustness["corruptions"][name]) / np.mean(baseline[name]) for name in baseline
    ]
    assert list(robustness["mCE"].values()) == [pytest.approx(np.mean(ratios))]
