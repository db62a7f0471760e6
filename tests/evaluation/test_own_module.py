"""The tools, on a LightningModule that uses no base class of this library."""

import csv
import inspect
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import lightning_pcaug as pcaug
from tests.cli.conftest import TINY, read_json, run_pcaug
from tests.evaluation.components import AugmentingModule, OwnModule
from tests.parts import build_shapes, build_trainer


class OwnTestStep(OwnModule):
    def test_step(self, batch, batch_idx):
        self.log("test_error", 0.25)


class DictionaryBatch(OwnModule):
    """Reads `{"labels", "points"}` batches, which its own transfer hook makes and mirrors."""

    def on_after_batch_transfer(self, batch, dataloader_idx):
        assert not self.trainer.training
        return {"labels": batch[1], "points": -batch[0]}

    def unpack_batch(self, batch):
        return batch["points"], batch["labels"]

    def training_step(self, batch, batch_idx):
        raise NotImplementedError


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    module = OwnModule()
    build_trainer(max_epochs=10, limit_val_batches=0).fit(module, build_shapes())
    return module


def read_test_split():
    data = build_shapes(batch_size=16)
    data.setup("test")
    return next(iter(data.test_dataloader()))


def compute_accuracy(module, points, labels):
    return (module(points).argmax(1) == labels).float().mean().item()


def test_a_module_without_a_test_step_is_scored_by_the_default_task(module):
    points, labels = read_test_split()
    metrics, tables = pcaug.evaluate_split(module, build_trainer(), build_shapes())
    assert metrics["test/accuracy"] == compute_accuracy(module, points, labels) > 1 / 8
    expected_loss = nn.functional.cross_entropy(module(points), labels).item()
    assert metrics["test/loss"] == pytest.approx(expected_loss, rel=1e-5)
    assert tables["confusion"].sum(1).tolist() == [2] * 8
    metrics, tables = pcaug.evaluate_split(module, build_trainer(), build_shapes(), "validation")
    assert metrics["val/accuracy"] == tables["confusion"].trace() / 8


def test_the_weights_of_a_checkpoint_are_scored(module):
    module.trainer = fit_trainer = build_trainer()
    fit_trainer.strategy.connect(module)
    fit_trainer.save_checkpoint("trained.ckpt")
    scores = pcaug.evaluate_split(
        OwnModule(), build_trainer(), build_shapes(), ckpt_path="trained.ckpt"
    )
    assert scores.metrics["test/accuracy"] == compute_accuracy(module, *read_test_split())


def test_a_test_step_takes_precedence_over_the_task():
    assert pcaug.evaluate_split(OwnTestStep(), build_trainer(), build_shapes()) == (
        {"test_error": 0.25},
        {},
    )


def test_batch_hooks_and_unpack_batch_are_used(module):
    points, labels = read_test_split()
    mirroring = DictionaryBatch()
    mirroring.load_state_dict(module.state_dict())
    expected = nn.functional.cross_entropy(module(-points), labels).item()
    metrics, _ = pcaug.evaluate_split(mirroring, build_trainer(), build_shapes())
    assert metrics["test/loss"] == pytest.approx(expected, rel=1e-5)


def test_robustness_equals_that_of_the_same_network_in_a_library_module(module):
    points, labels = read_test_split()
    network = nn.Sequential(module)
    for measure in pcaug.corruption_accuracies, pcaug.saliency_accuracies:
        expected = measure(pcaug.ClassificationModule(network), points, labels)
        assert measure(module, points, labels) == measure(network, points, labels) == expected
    reduced = pcaug.drop_salient_points(module, points, labels, count=12, step=1)
    scores = pcaug.saliency_accuracies(module, points, labels, [512])
    assert scores == {512: compute_accuracy(module, reduced, labels)}


def test_every_command_takes_the_checkpoint():
    flags = [*TINY, "--model=tests.evaluation.components.AugmentingModule"]
    path = (
        run_pcaug("fit", *flags, "--trainer.max_epochs=3", "--then_test=true")
        / "checkpoints/last.ckpt"
    )
    checkpoint, module = f"--ckpt_path={path}", AugmentingModule()
    module.load_state_dict(torch.load(path)["state_dict"])
    points, labels = read_test_split()

    results = read_json(run_pcaug("test", checkpoint) / "test.json")
    assert results["test/accuracy"] == compute_accuracy(module, points, labels)
    assert read_json(path.parents[1] / "summary.json")["test/accuracy"] == results["test/accuracy"]
    assert list(results["per_class_accuracy"]) == build_shapes().class_names

    run = run_pcaug("robustness", checkpoint, f"--saliency_model={path}")
    robustness = read_json(run / "robustness.json")
    assert robustness["clean"] == results["test/accuracy"]
    assert robustness["corruptions"] == pcaug.corruption_accuracies(module, points, labels)

    np.save("cloud.npy", points[0])
    run_pcaug("predict", checkpoint, "cloud.npy", "--output=out.csv")
    (row,) = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    confidence, index = module(points[:1])[0].softmax(0).max(0)
    assert row["class"] == build_shapes().class_names[index]
    assert float(row["confidence"]) == pytest.approx(confidence.item(), abs=1e-3)

    run_pcaug("export", checkpoint, "--output=model.pt2")
    torch.testing.assert_close(torch.export.load("model.pt2").module()(points), module(points))

    run_pcaug("preview", checkpoint, "--count=1")
    assert Path("preview.png").is_file()


def test_the_preview_shows_each_augmentation(monkeypatch):
    views = {}
    monkeypatch.setattr(
        "lightning_pcaug.evaluation.preview.plot_clouds",
        lambda shown, *_, **__: views.update(shown),
    )
    data = build_shapes()
    data.setup("fit")
    pcaug.draw_preview(AugmentingModule(), data, "preview.png")
    assert list(views) == ["original", "transforms", "mixer"]
    torch.testing.assert_close(views["transforms"].points, 2 * views["original"].points)


def test_a_forward_that_returns_a_prediction_gives_embeddings():
    class WithFeatures(OwnModule):
        def forward(self, points):
            features = self.encoder(points).amax(1)
            return pcaug.Prediction(self.head(features), features)

    module = WithFeatures()
    np.save("cloud.npy", np.random.default_rng(0).random((30, 3)))
    with pytest.raises(ValueError, match=r"WithFeatures has no `preprocessing`"):
        pcaug.predict_files(module, "cloud.npy")
    module.preprocessing, module.class_names = (
        build_shapes().preprocessing,
        build_shapes().class_names,
    )
    (result,) = pcaug.predict_files(module, "cloud.npy", embeddings=True)
    logits, features, _ = module(pcaug.load_clouds("cloud.npy", module.preprocessing)[1])
    assert result.class_name == module.class_names[logits.argmax()]
    assert result.embedding == pytest.approx(features[0].detach().numpy())


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("task", "multiclass", r"OwnModule\.task must be a Task, got str"),
        ("channels", 64, r"OwnModule\.channels must be a list, got int"),
        ("infer", True, r"OwnModule\.infer must be a Callable, got bool"),
        ("forward", lambda points: (points, points), "logits alone or a Prediction, got tuple"),
        ("forward", lambda points: points, r"returned \[16, 24, 3\] logits.*Expected \[B, K\]"),
    ],
)
def test_a_violation_of_the_protocol_is_named(name, value, message):
    module = OwnModule()
    setattr(module, name, value)
    with pytest.raises(ValueError, match=message):
        pcaug.compute_score(module, *read_test_split())


def test_the_attributes_of_a_plain_network_are_not_read(module):
    network = nn.Sequential(module)
    network.channels, network.task = 64, "multiclass"
    points, labels = read_test_split()
    assert pcaug.compute_score(network, points, labels) == compute_accuracy(module, points, labels)


def test_labels_may_have_any_integer_type(module):
    points, labels = read_test_split()
    assert pcaug.compute_score(module, points, labels.int()) == compute_accuracy(
        module, points, labels
    )


def test_predict_files_has_the_parameters_of_stream_predictions():
    parameters = inspect.signature(pcaug.predict_files).parameters
    assert list(parameters)[:5] == ["checkpoint", "paths", "up", "batch_size", "trust"]
