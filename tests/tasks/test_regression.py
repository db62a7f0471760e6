"""Numeric targets: their units, mixing, checkpoints and the commands."""

import copy
import csv
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import lightning_pcaug as pcaug
from lightning_pcaug import modes
from lightning_pcaug.callbacks.cuda_graph import steps
from lightning_pcaug.experiments.reports.comparison import compare_runs
from lightning_pcaug.experiments.results.scores import Scores
from tests.cli.conftest import configure, parse_table, read_json, run_pcaug
from tests.graphs import EmulatedGraph
from tests.parts import TinyGenerator, TinyNet, build_trainer

DATA_FLAGS = [
    *("--data.root=trees", "--data.annotations_file=trees.csv", "--data.target_column=height"),
    *("--data.num_points=24", "--data.batch_size=8"),
]


class ExtentNet(torch.nn.Module):
    def __init__(self, num_classes: int):
        super().__init__()
        self.norm, self.head = torch.nn.BatchNorm1d(3), torch.nn.Linear(3, num_classes)

    def forward(self, points):
        return self.head(self.norm(points.amax(1) - points.amin(1)))


@pytest.fixture(autouse=True)
def heights(tmp_path, monkeypatch):
    """Write one shape at 40 sizes, so that only its size tells its height in millimetres."""
    monkeypatch.chdir(tmp_path)
    Path("trees").mkdir()
    rng = np.random.default_rng(0)
    shape, heights = rng.random((24, 3)), rng.integers(5000, 30000, 40)
    lines = ["file,height,age,plot"]
    for index, height in enumerate(heights):
        np.save(f"trees/{index}.npy", shape * height / 1000)
        lines.append(f"{index},{height},{height / 500 + 0.25},{index % 2}")
    Path("trees.csv").write_text("\n".join(lines))
    return heights


def build_data(target_column=("height", "age"), **options):
    options = {"annotations_file": "trees.csv", "num_points": 24, "batch_size": 8} | options
    return pcaug.FolderDataModule("trees", target_column=list(target_column), **options)


def build_module(module_class=pcaug.ClassificationModule, **options):
    return module_class(TinyNet(2), task=pcaug.Regression(), **options)


def test_every_command_works_in_the_units_of_a_target_that_depends_on_size(heights):
    flags = ["--model.optimizer.lr=0.1", "--trainer.max_epochs=12", "--trainer.accelerator=cpu"]
    flags += [f"--model.classifier={__name__}.ExtentNet", "--data.batch_size=32"]
    run = run_pcaug("fit", "--config=regression", *DATA_FLAGS, *flags)
    checkpoint = f"--ckpt_path={run / 'checkpoints/best.ckpt'}"
    results = read_json(run_pcaug("test", checkpoint) / "test.json")
    assert results["test/r2"] > 0.9
    assert 10 < results["test/mae"] < results["test/rmse"] < 0.3 * heights.std()

    run_pcaug("predict", checkpoint, "trees", "--output=heights.csv")
    rows = list(csv.DictReader(Path("heights.csv").read_text("utf-8-sig").splitlines()))
    predicted = np.array([float(row["height"]) for row in rows])
    expected = heights[[int(Path(row["file"]).stem) for row in rows]]
    assert np.abs(predicted - expected).mean() < 0.3 * heights.std()

    run_pcaug("export", checkpoint, "--output=model.pt2")
    module = pcaug.ClassificationModule.load_from_checkpoint(run / "checkpoints/best.ckpt")
    _, clouds = pcaug.load_clouds("trees", module.preprocessing)
    exported = torch.export.load("model.pt2").module()(clouds).detach()
    assert exported[:, 0].numpy() == pytest.approx(predicted, rel=1e-4)

    robustness = read_json(run_pcaug("robustness", checkpoint, "--drop=[]") / "robustness.json")
    assert robustness["clean"] == pytest.approx(results["test/nmae"], rel=1e-4)
    run_pcaug("preview", checkpoint, "--count=1")
    assert Path("preview.png").is_file()


def test_the_preset_removes_the_scaling_of_a_classifier_preset_but_not_a_chosen_transform():
    flags = ["--config=regression", "--config=dgcnn-small", *DATA_FLAGS]
    configuration = configure(*flags)
    assert not configuration.module.transforms.transforms
    assert not configuration.datamodule.settings.normalise
    with pytest.warns(UserWarning, match="ScaleAndShift rescales the clouds"):
        assert configure(*flags, "--config=conventional").module.transforms.transforms
    with pytest.raises(ValueError, match="votes=2 averages over rescaled clouds"):
        build_module(votes=2)


def test_metrics_equal_their_definitions_for_each_target():
    module, data = build_module(), build_data()
    (scores,) = build_trainer().test(module, data, verbose=False)
    points, labels = map(torch.cat, zip(*data.test_dataloader(), strict=True))
    errors = (module.eval()(points) - labels).detach()
    expected = {
        "mae": errors.abs().mean(0),
        "rmse": errors.square().mean(0).sqrt(),
        "r2": 1 - errors.square().mean(0) / labels.var(0, correction=0),
    }
    for name, values in expected.items():
        actual = [scores[f"test/{name}{suffix}"] for suffix in ("/height", "/age", "")]
        assert actual == pytest.approx([*values.tolist(), values.mean().item()], rel=1e-4)


def test_the_primary_metric_does_not_depend_on_the_units_of_the_targets():
    labels = torch.tensor([[10.0, 1], [30, 3]])
    errors = torch.tensor([[1.0, 0.5], [-3, 0.5]])
    for factors in torch.tensor([[1.0, 1], [1000, 1], [1, 1000]]):
        task = pcaug.Regression([0, 0], (torch.tensor([10, 1]) * factors).tolist())
        (metric,) = task.metrics(2).values()
        scores = metric((labels + errors) * factors, labels * factors)
        assert scores[task.primary_metric.name] == pytest.approx((2 / 10 + 0.5 / 1) / 2)


def test_the_scale_corruption_is_not_part_of_the_mean_or_the_mce(capsys):
    flags = [f"--model.classifier={__name__}.ExtentNet", "--trainer.accelerator=cpu"]
    run = run_pcaug("fit", "--config=regression", *DATA_FLAGS, *flags, "--trainer.max_epochs=1")
    checkpoint = run / "checkpoints/best.ckpt"
    command = ["robustness", f"--ckpt_path={checkpoint}", "--drop=[]"]
    run_pcaug(*command)
    results = read_json(run_pcaug(*command, f"--baseline={run}") / "robustness.json")
    expected_names = [name for name in pcaug.CORRUPTIONS if name != "scale"]
    assert list(results["corruptions"]) == expected_names
    assert results["corrupted"] == pytest.approx(np.mean([*results["corruptions"].values()]))
    assert results["mCE"] == {str(run): pytest.approx(1)}
    assert "scale is skipped" in capsys.readouterr().out

    (row,) = parse_table(str(compare_runs([run], baseline="regression"))).values()
    assert float(row["corrupted NMAE"]) == pytest.approx(results["corrupted"], rel=1e-3)
    assert row["mCE"] == "1.00"
    scores = Scores()
    scores.add_evaluation(results)
    assert scores.has_robustness("", dict.fromkeys(pcaug.CORRUPTIONS, ""), [])
    assert not scores.has_robustness("", {"scale": ""}, [])
    inputs = build_module(), torch.rand(2, 24, 3), torch.rand(2, 2)
    assert list(pcaug.corruption_accuracies(*inputs)) == expected_names


def test_statistics_come_from_the_training_split_and_stay_with_the_weights():
    module, data, fit_trainer = build_module(), build_data(), build_trainer()
    fit_trainer.fit(module, data)
    labels = torch.stack([label for _, label in data.train_dataloader().dataset])
    torch.testing.assert_close(module.task.target_mean, labels.mean(0))
    torch.testing.assert_close(module.task.target_std, labels.std(0, correction=0))

    points = torch.rand(3, 24, 3)
    expected = module.eval()(points)
    fit_trainer.save_checkpoint("model.ckpt")
    loaded = pcaug.ClassificationModule.load_from_checkpoint("model.ckpt", classifier=TinyNet(2))
    rebuilt = build_module()
    rebuilt.load_state_dict(module.state_dict())
    for restored in loaded, rebuilt:
        build_trainer().test(restored, build_data(train_fraction=0.2), verbose=False)
        torch.testing.assert_close(restored.eval()(points), expected)


@pytest.mark.parametrize("target_column", [["age"], ["age", "height"]])
def test_fine_tuning_takes_the_statistics_of_the_new_targets(target_column):
    pretraining_trainer = build_trainer()
    pretrained = pcaug.ClassificationModule(TinyNet(1), task=pcaug.Regression())
    pretraining_trainer.fit(pretrained, build_data(["height"]))
    pretraining_trainer.save_checkpoint("height.ckpt")
    data = build_data(target_column)
    module = pcaug.ClassificationModule(TinyNet(data.num_classes), task=pcaug.Regression())
    module.init_from("height.ckpt", data)
    build_trainer().fit(module, data)
    assert module.task.target_mean.tolist() == pytest.approx(data.target_statistics["mean"])
    assert module.task.target_std.tolist() == pytest.approx(data.target_statistics["std"])
    assert module.label_metadata["target_names"] == target_column


def test_a_plain_loader_may_have_one_dimensional_targets_and_explicit_statistics():
    loader = DataLoader(list(zip(torch.rand(8, 24, 3), 2000 + torch.randn(8), strict=True)), 4)
    module = pcaug.ClassificationModule(TinyNet(1), task=pcaug.Regression([2000], [1]))
    build_trainer().fit(module, loader, loader)
    assert module.trainer.callback_metrics["val/mae"] < 5


def test_training_without_target_statistics_is_an_error():
    loader = DataLoader(list(zip(torch.rand(8, 24, 3), 2000 + torch.randn(8, 2), strict=True)), 4)
    with pytest.raises(ValueError, match=r"Pass Regression\(mean=\[...\], std=\[...\]\)"):
        build_trainer().fit(build_module(), loader)
    with pytest.raises(ValueError, match="both mean and std"):
        pcaug.Regression(mean=[2000])


def test_a_mix_has_the_weighted_mean_of_two_targets():
    module = build_module(pcaug.CutMixModule, mixer=pcaug.PointCutMix(p=1))
    points = torch.rand(4, 24, 3) + 10 * torch.arange(4.0)[:, None, None]
    labels = torch.tensor([[1.0, 10], [2, 30], [4, 90], [8, 270]])
    mixed_points, mixed_labels = module.augment(points, labels)
    expected = labels[(mixed_points[..., 0] // 10).long()].mean(1)
    assert not torch.equal(expected, labels)
    torch.testing.assert_close(mixed_labels, expected)


@pytest.mark.parametrize(
    ("module_class", "options"),
    [
        (pcaug.CutMixModule, {"mixer": pcaug.SageMix()}),
        (pcaug.AdversarialModule, {"generator": TinyGenerator(), "feature_weight": 0}),
    ],
)
def test_a_captured_step_trains_and_logs_as_an_eager_one(module_class, options, monkeypatch):
    monkeypatch.setattr(steps, "CudaGraph", EmulatedGraph)
    monkeypatch.setattr(modes, "can_read_without_sync", lambda _: False)
    replay = mock.create_autospec(EmulatedGraph.replay, side_effect=EmulatedGraph.replay)
    monkeypatch.setattr(EmulatedGraph, "replay", replay)
    initial, metrics = build_module(module_class, **options), []
    for capture in False, True:
        module, fit_trainer = copy.deepcopy(initial), build_trainer()
        module.capture = capture
        torch.manual_seed(0)
        fit_trainer.fit(module, build_data(batch_size=4))
        metrics.append(fit_trainer.callback_metrics)
    assert replay.call_count == fit_trainer.global_step - steps.WARM_UP_STEPS
    assert metrics[0]["train_epoch/mae"] > 100
    torch.testing.assert_close(*metrics, rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize(
    ("task", "target_column", "message"),
    [
        (pcaug.Regression(), ["plot"], "target_type='numeric' for whole numbers"),
        (pcaug.Regression(), ["age"], "1 target.*2 outputs"),
        (pcaug.Classification(), ["age"], r"task=Regression\(\)"),
    ],
)
def test_labels_that_do_not_suit_the_task_are_refused(task, target_column, message):
    module = pcaug.ClassificationModule(TinyNet(2), task=task)
    with pytest.raises(ValueError, match=message):
        build_trainer().fit(module, build_data(target_column))
