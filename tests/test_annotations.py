"""A user's unquoted annotations may name types that are imported only for type checking."""

import importlib
import sys
from pathlib import Path

import pytest

import lightning_pcaug
from tests.cli.conftest import TINY, read_json, run_pcaug
from tests.parts import build_shapes, build_trainer

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated")

SOURCE = """
from typing import TYPE_CHECKING

from torch import nn

import lightning_pcaug as pcaug

if TYPE_CHECKING:
    from decimal import Decimal
    from torch import Tensor
    from lightning_pcaug import Prediction


class Network(nn.Module):
    def __init__(self, num_classes: int, unused: Decimal | None = None):
        super().__init__()
        self.head = nn.Linear(3, num_classes)

    def forward(self, points: Tensor) -> Tensor:
        return self.predict(points).logits

    def predict(self, points: Tensor) -> Prediction:
        return pcaug.Prediction(self.head(points).amax(1))


class Segmenter(nn.Module):
    def __init__(self, num_parts: int):
        super().__init__()
        self.head = nn.Linear(3, num_parts)

    def forward(self, points: Tensor, category: Tensor) -> Tensor:
        return self.head(points)


class Stretch(pcaug.Transform):
    def __init__(self, factor: float = 2.0, unused: Decimal | None = None):
        super().__init__()
        self.factor = factor

    def move(self, xyz: Tensor, rng) -> tuple[Tensor, None]:
        return self.factor * xyz, None


class Module(pcaug.CutMixModule):
    def __init__(self, weight: float = 1.0, unused: Decimal | None = None, **kwargs):
        super().__init__(**kwargs)
        self.save_hyperparameters()

    def training_step(self, batch: tuple[Tensor, ...], batch_idx: int) -> Tensor:
        return self.hparams.weight * super().training_step(batch, batch_idx)


class Data(pcaug.SyntheticShapesDataModule):
    def __init__(self, unused: Decimal | None = None, **kwargs):
        super().__init__(**kwargs)
"""


@pytest.fixture
def user_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("annotated.py").write_text(SOURCE)
    yield importlib.import_module("annotated")
    del sys.modules["annotated"]


def test_classes_train_and_load_from_python(user_module):
    module = user_module.Module(
        3.0, classifier=user_module.Network(8), transforms=[user_module.Stretch(0.5)]
    )
    fitter = build_trainer()
    fitter.fit(module, user_module.Data(train_per_class=3, num_points=16))
    fitter.save_checkpoint("saved.ckpt")
    loaded = lightning_pcaug.CutMixModule.load_from_checkpoint(
        "saved.ckpt", classifier=user_module.Network(8)
    )
    assert (loaded.hparams.weight, loaded.transforms.transforms[0].factor) == (3.0, 0.5)


def test_a_segmenter_trains(user_module):
    data, task = build_shapes(parts=True), lightning_pcaug.Segmentation()
    module = lightning_pcaug.CutMixModule(user_module.Segmenter(data.num_parts), task=task)
    fitter = build_trainer()
    fitter.fit(module, data)
    assert fitter.callback_metrics["val/instance_miou"] > 0


def test_classes_train_and_test_from_the_command_line(user_module):
    classes = ["--model=annotated.Module", "--model.classifier=annotated.Network"]
    run = run_pcaug(
        *("fit", *classes, "--model.weight=3", "--model.transforms+=annotated.Stretch"),
        *("--data=annotated.Data", *TINY[1:]),
    )
    tested = run_pcaug("test", "--ckpt_path", run / "checkpoints/last.ckpt")
    assert len(read_json(tested / "test.json")["confusion"]) == 8
