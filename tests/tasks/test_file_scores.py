"""A test of a user's files scores the labels that prediction delivers for all their points."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import lightning_pcaug as pcaug
from tests.labelled_scans import create_data, fit_layer_net, score_test_split, write_scans
from tests.parts import build_trainer

CODES = [2, 5, 6]


def fit_untrained_module(data):
    """Return a module whose arbitrary predictions vary within each layer."""
    torch.manual_seed(0)
    module = pcaug.ClassificationModule(torch.nn.Linear(3, 3), task=pcaug.Segmentation())
    with torch.no_grad():
        module.classifier.weight *= torch.tensor([30, 10, 30])
    build_trainer().fit(module, data)
    return module


def compute_ious(truth, predicted):
    return [
        ((truth == code) & (predicted == code)).sum()
        / ((truth == code) | (predicted == code)).sum()
        for code in CODES
    ]


@pytest.mark.parametrize("options", [{}, {"pool_points": 40, "batch_size": 2}])
def test_scores_are_those_of_the_predicted_labels(tmp_path, options):
    data = create_data(write_scans(tmp_path, [*CODES, -1], point_count=2000), **options)
    module = fit_untrained_module(data)
    scores = score_test_split(module, data)

    pairs = []
    for result in pcaug.segment_files(module, tmp_path / "test"):
        truth = np.loadtxt(result.file, delimiter=",", skiprows=1)[:, 3]
        pairs.append(np.stack([truth, result.parts])[:, truth >= 0])
    truth, predicted = np.hstack(pairs)
    assert scores["test/instance_miou"] == pytest.approx(np.mean([compute_ious(*p) for p in pairs]))
    assert scores["test/part_miou"] == pytest.approx(np.mean(compute_ious(truth, predicted)))
    assert scores["test/point_accuracy"] == pytest.approx(np.mean(truth == predicted))
    assert module.confusion.sum() == 3 * 1500
    assert scores["test/sampled_instance_miou"] != pytest.approx(scores["test/instance_miou"])


def test_limit_test_batches_limits_the_files(tmp_path):
    data = create_data(write_scans(tmp_path, CODES), batch_size=2)
    module = fit_layer_net(data, [0, 1, 2])
    score_test_split(module, data, limit_test_batches=1)
    assert module.confusion.sum() == 2 * 120


def test_a_subclass_that_relabels_points_is_scored_on_its_sample(tmp_path):
    class Reversed(pcaug.FolderDataModule):
        def load_shapes(self):
            shapes = super().load_shapes()
            return shapes._replace(parts=2 - shapes.parts)

    data = Reversed(write_scans(tmp_path, CODES), part_labels="label", num_points=24)
    module = fit_layer_net(data, [2, 1, 0])
    with pytest.warns(UserWarning, match="sampled points only"):
        assert score_test_split(module, data)["test/instance_miou"] == 1
    assert module.confusion.sum() == 3 * 24


def test_non_finite_logits_are_an_error(tmp_path):
    data = create_data(write_scans(tmp_path, CODES))
    module = fit_layer_net(data, [0, 1, 2])
    module.classifier.bias.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        list(pcaug.segment_files(module, tmp_path / "test"))
    with pytest.raises(ValueError, match="NaN"):
        score_test_split(module, data)


TWO_PROCESSES = """
import json, pathlib
from tests.labelled_scans import create_data, score_test_split
from tests.tasks.test_file_scores import fit_untrained_module

data = create_data("scans", batch_size=1)
module = fit_untrained_module(data)
expected = score_test_split(module, data)
actual = score_test_split(module, data, devices=2, strategy="ddp_fork")
pathlib.Path("scores.json").write_text(json.dumps([expected, actual]))
"""


def test_two_processes_with_uneven_shards_give_the_scores_of_one(tmp_path, monkeypatch):
    write_scans(tmp_path / "scans", CODES, point_count=600)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    subprocess.run([sys.executable, "-c", TWO_PROCESSES], cwd=tmp_path, check=True, timeout=300)
    expected, actual = json.loads((tmp_path / "scores.json").read_text())
    assert "test/sampled_instance_miou" in actual
    assert actual == pytest.approx(expected)
