"""This package's modules under a stock `LightningCLI`."""

import sys
import warnings
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Callback
from lightning.pytorch.cli import LightningCLI

import lightning_pcaug as pcaug
from tests.serialization.conftest import load

FLAGS = [
    *("--data.train_per_class=3", "--data.test_per_class=1", "--data.num_points=16"),
    *("--trainer.max_epochs=1", "--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"),
    *("--trainer.logger=CSVLogger", "--trainer.logger.save_dir=."),
    *("--model.classifier=tests.parts.TinyNet", "--model.classifier.num_classes=8"),
    *("--model.mixer=lightning_pcaug.PointCutMix", "--model.optimizer=SGD"),
]


class ChangeMixer(Callback):
    def on_fit_start(self, trainer, module):
        module.mixer.p = 0.25


@pytest.fixture
def run_cli(monkeypatch):
    def run(command, *flags, **options):
        monkeypatch.setattr(sys, "argv", ["main.py", command, *FLAGS, *flags])
        classes = pcaug.CutMixModule, pcaug.SyntheticShapesDataModule
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            cli = LightningCLI(*classes, auto_configure_optimizers=False, **options)
        return cli, [str(w.message) for w in caught if "--ckpt_path" in str(w.message)]

    return run


def test_logged_hparams_hold_each_class_with_its_arguments(run_cli):
    cli, _ = run_cli("fit", "--model.optimizer.lr=0.02", "--model.classifier.width=5")
    logged = yaml.safe_load(Path(cli.trainer.log_dir, "hparams.yaml").read_text())
    assert logged["classifier"] == {
        "class_path": "tests.parts.TinyNet",
        "init_args": {"num_classes": 8, "width": 5},
    }
    assert logged["optimizer"]["class_path"] == "torch.optim.SGD"
    assert logged["optimizer"]["init_args"]["lr"] == 0.02
    optimizer = load(next(Path().rglob("*.ckpt"))).configure_optimizers()["optimizer"]
    assert (type(optimizer), optimizer.defaults["lr"]) == (torch.optim.SGD, 0.02)


def test_settings_that_the_checkpoint_replaces_are_reported(run_cli):
    run_cli("fit", "--model.optimizer.lr=1e-2", f"--trainer.callbacks={__name__}.ChangeMixer")
    checkpoint = f"--ckpt_path={next(Path().rglob('*.ckpt'))}"
    cli, messages = run_cli("test", checkpoint, "--model.optimizer.lr=1e-2")
    assert (cli.model.mixer.p, messages) == (0.25, [])

    _, (message,) = run_cli("test", checkpoint, "--model.votes", "10", save_config_callback=None)
    assert "model.votes is 1, not 10" in message

    Path("more.yaml").write_text("model: {label_smoothing: 0.3}")
    _, (message,) = run_cli("fit", checkpoint, "--model.mixer.p=1", "--config=more.yaml")
    assert "model.mixer.p is 0.5, not 1, model.label_smoothing is 0.0, not 0.3" in message
