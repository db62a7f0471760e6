"""Prediction and export where the source of a training-only component is absent."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import lightning_pcaug as pcaug
from tests.cli.conftest import TINY_NET, run_fit, run_pcaug

SOURCE = """
import lightning_pcaug as pcaug
from torch import nn

class Stretch(pcaug.Transform):
    def move(self, xyz, rng):
        return 2 * xyz, None

class OwnMixer(pcaug.PointCutMix):
    pass

class OwnGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, points):
        return points + self.linear(points).tanh() / 10
"""


@pytest.mark.parametrize(
    ("preset", "flag"),
    [
        ("conventional", "--model.transforms=[{class_path: training_only.Stretch}]"),
        ("cutmix-k", "--model.mixer=training_only.OwnMixer"),
        ("pointaugment", "--model.generator=training_only.OwnGenerator"),
    ],
)
def test_predict_and_export_need_only_the_network(preset, flag, capsys):
    Path("training_only.py").write_text(SOURCE)
    checkpoint = run_fit(preset, flags=[TINY_NET, flag]) / "checkpoints/last.ckpt"
    module = pcaug.ClassificationModule.load_from_checkpoint(checkpoint).eval()
    Path("training_only.py").unlink()
    del sys.modules["training_only"]

    np.save("cloud.npy", np.random.default_rng(0).random((30, 3)))
    (expected,) = pcaug.predict_files(module, "cloud.npy")
    for trust in "false", "true":
        capsys.readouterr()
        run_pcaug("predict", "--ckpt_path", checkpoint, "cloud.npy", "--trust_checkpoint", trust)
        row = capsys.readouterr().out.splitlines()[1]
        assert row == f"cloud.npy,{expected.class_name},{expected.confidence:.4f}"
    run_pcaug("export", "--ckpt_path", checkpoint, "--output=model.pt2")
    points = torch.rand(3, 24, 3)
    torch.testing.assert_close(torch.export.load("model.pt2").module()(points), module(points))
