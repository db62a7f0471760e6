"""A `LightningCLI` with fixed classes, whose module has dict batches and logs only losses."""

import sys
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningCLI
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from lightning_pcaug import PresetParser
from lightning_pcaug.experiments import RunRecorder, compare_runs
from tests.cli.conftest import TINY, configure, read_json, run_pcaug

TRAINER = [flag for flag in TINY if flag.startswith("--trainer.")]
CLASSES = [f"--model={__name__}.LossModule", f"--data={__name__}.DictDataModule"]


class LossModule(LightningModule):
    def __init__(self, activation: Callable = lambda x: x, temperature: float = 1.0):
        super().__init__()
        self.save_hyperparameters()
        self.layer, self.activation = torch.nn.Linear(3, 2), activation

    def forward(self, points):
        return self.activation(self.layer(points).amax(1)) / self.hparams["temperature"]

    def unpack_batch(self, batch):
        return batch["pos"], batch["y"]

    def training_step(self, batch):
        return cross_entropy(self(batch["pos"]), batch["y"])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), batch_size=4)

    def test_step(self, batch):
        self.log("test_loss", self.training_step(batch), batch_size=4)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class DictDataModule(LightningDataModule):
    def train_dataloader(self):
        clouds = torch.randn(4, 16, 3, generator=torch.Generator().manual_seed(0))
        return DataLoader([{"pos": cloud, "y": k % 2} for k, cloud in enumerate(clouds)], 4)

    val_dataloader = test_dataloader = train_dataloader


def run_cli(*arguments):
    arguments = [*arguments, *TRAINER]
    options = {"parser_class": PresetParser, "trainer_defaults": {"callbacks": [RunRecorder()]}}
    return LightningCLI(LossModule, DictDataModule, args=arguments, **options)


def test_its_saved_config_and_checkpoint_are_usable_despite_a_lambda_default(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["main.py"])
    directory = Path(run_cli("fit").trainer.log_dir)
    (checkpoint,) = directory.rglob("*.ckpt")
    expected = run_cli("test", f"--ckpt_path={checkpoint}").trainer.callback_metrics["test_loss"]
    flags = ["--config", directory / "config.yaml", "--ckpt_path", checkpoint]
    for incomplete in [], CLASSES[:1]:
        with pytest.raises(SystemExit, match="--model CLASS and --data CLASS"):
            run_pcaug("test", *flags, *incomplete)
    results = read_json(run_pcaug("test", *flags, *CLASSES) / "test.json")
    assert results["test_loss"] == pytest.approx(float(expected))
    assert [row.label for row in compare_runs([directory]).rows] == ["run"]


def test_its_saved_arguments_apply_without_its_config(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["main.py"])
    directory = Path(run_cli("fit", "--model.temperature=4").trainer.log_dir)
    (checkpoint,) = directory.rglob("*.ckpt")
    flags = ["--ckpt_path", checkpoint, *CLASSES]
    assert configure(*flags, command="test").module.hparams["temperature"] == 4
    overridden = configure(*flags, "--model.temperature=2", command="test")
    assert overridden.module.hparams["temperature"] == 2


def test_fit_asks_for_a_monitor_and_prints_the_test_metrics(capsys):
    with pytest.raises(SystemExit, match=r"val_loss.*--monitor names"):
        run_pcaug("fit", *CLASSES, *TRAINER)
    run_pcaug("fit", *CLASSES, *TRAINER, "--monitor=val_loss", "--then_test=true")
    assert "test_loss: " in capsys.readouterr().out
