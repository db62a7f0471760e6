"""`study` and `compare` with a user's own task, LightningModule and `LightningCLI`."""

import csv
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric

import lightning_pcaug
from lightning_pcaug.experiments import RunRecorder
from lightning_pcaug.tasks import Classification, PrimaryMetric
from tests.cli.conftest import TINY, TINY_NET, parse_table, read_json, run_pcaug
from tests.parts import TinyNet, build_loader, build_trainer

TRAINER_FLAGS = [flag for flag in TINY if flag.startswith("--trainer")]


class HeightData(LightningDataModule):
    """Clouds whose regression target is the constant 250."""

    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.ones(4, 8, 3), torch.full((4,), 250.0)), 4)

    val_dataloader = test_dataloader = train_dataloader


class HeightRegressor(LightningModule):
    """Starts at 0 and moves by exactly `step_size` towards the target in each epoch."""

    def __init__(self, step_size: float = 100.0):
        super().__init__()
        self.step_size = step_size
        self.height = nn.Parameter(torch.zeros(()))

    def forward(self, points):
        return self.height.expand(len(points))

    def training_step(self, batch):
        return nn.functional.l1_loss(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_error", self.training_step(batch))

    def test_step(self, batch):
        self.log("error_mm", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.step_size)


REGRESSOR = [f"--model={__name__}.HeightRegressor", f"--data={__name__}.HeightData"]
REGRESSOR += [*TRAINER_FLAGS, "--trainer.max_epochs=3"]


def test_a_study_trains_tests_and_ranks_a_plain_lightning_module(run_command):
    line = ["study", *REGRESSOR, "--monitor=val_error", "--monitor_mode=min", "--seeds", "0"]
    line += ["--jobs=1", "--columns=all", "--vary", "model.step_size", "20", "120"]
    output = run_command(*line)
    # The errors of the three epochs are 230, 210, 190; and 130, 10, 110.
    columns = ["best val_error", "last val_error", "test/error_mm"]
    assert {label: [row[c] for c in columns] for label, row in parse_table(output).items()} == {
        "model.step_size=20": ["190.00", "190.0", "190.00"],
        "model.step_size=120": ["10.00", "110.0", "10.00"],
    }
    assert "Best on validation: model.step_size=120, with val_error 10, 180 ahead" in output
    assert "%" not in output
    assert "without checking their data" not in output
    rerun_output = run_command(*line)
    assert "2 runs, 2 of them finished" in rerun_output
    assert "without checking their data" in rerun_output


def test_a_plain_modules_metric_has_no_default_direction():
    with pytest.raises(SystemExit, match="val_error needs --monitor_mode"):
        run_pcaug("study", *REGRESSOR, "--monitor=val_error")


class MistakeRate(MeanMetric):
    def update(self, logits, labels):
        super().update(1000.0 * (logits.argmax(1) != labels))


class MistakeTask(Classification):
    primary_metric = PrimaryMetric("mistakes_per_1000", "min")

    def metrics(self, num_classes):
        return {"mistakes_per_1000": MistakeRate()}


def test_a_study_follows_a_custom_tasks_metric_and_direction(run_command):
    line = ["study", *TINY, TINY_NET, f"--model.task={__name__}.MistakeTask", "--seeds", "0"]
    line += ["--trainer.max_epochs=6", "--robustness=true", "--jobs=1"]
    line += ["--vary", "frozen: model.optimizer.lr=0", "trained: model.optimizer.lr=0.05"]
    output = run_command(*line, "--baseline=frozen")
    rows, best = parse_table(output), {}
    for label, row in rows.items():
        (log_path,) = Path("runs").glob(f"study/{label}-*/seed-0/*/metrics.csv")
        cells = [r["val/mistakes_per_1000"] for r in csv.DictReader(log_path.read_text().split())]
        best[label] = min(map(float, filter(None, cells)))
        assert float(row["best val/mistakes_per_1000"]) == best[label]
        (tested,) = log_path.parent.glob("*/test.json")
        assert float(row["test/mistakes_per_1000"]) == read_json(tested)["test/mistakes_per_1000"]
    assert best["trained"] < best["frozen"]
    assert "Best on validation: trained" in output
    assert "%" not in output
    corrupted = [float(row["corrupted mistakes_per_1000"]) for row in rows.values()]
    assert float(rows["trained"]["mCE"]) == pytest.approx(corrupted[1] / corrupted[0], abs=0.05)


def test_best_checkpoint_follows_the_tasks_metric_by_default():
    saver = lightning_pcaug.BestCheckpoint("checkpoints")
    module = lightning_pcaug.ClassificationModule(TinyNet(4), task=MistakeTask())
    build_trainer(callbacks=saver, enable_checkpointing=True).fit(
        module, build_loader(), build_loader(1)
    )
    assert (saver.monitor, saver.mode) == ("val/mistakes_per_1000", "min")
    assert Path("checkpoints/best.ckpt").is_file()


STOCK_CONFIG = """
trainer:
  callbacks:
    - class_path: lightning_pcaug.experiments.RunRecorder
      init_args: {name: regressor}
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {monitor: val_error, mode: min}
"""


@pytest.fixture
def run_stock_cli(monkeypatch):
    def run(command, *flags):
        Path("mine.yaml").write_text(STOCK_CONFIG)
        arguments = [command, "--config=mine.yaml", *TRAINER_FLAGS, "--trainer.max_epochs=3"]
        monkeypatch.setattr(sys, "argv", ["main.py", *arguments, *flags])
        return LightningCLI(HeightRegressor, HeightData).trainer

    return run


def test_compare_reads_the_logs_of_a_stock_lightning_cli(run_stock_cli, run_command):
    for step_size, seed in (20, 0), (120, 0), (120, 1):
        flags = [f"--model.step_size={step_size}", f"--seed_everything={seed}"]
        best_path = run_stock_cli("fit", *flags).checkpoint_callback.best_model_path
        if step_size == 20:
            run_stock_cli("test", *flags, f"--ckpt_path={best_path}")
    output = run_command("compare", "lightning_logs", "--columns=all")
    columns = ["seeds", "best val_error", "test/error_mm"]
    assert {label: [row[c] for c in columns] for label, row in parse_table(output).items()} == {
        "regressor model.step_size=20.0": ["1", "190.00", "190.0"],
        "regressor model.step_size=120.0": ["2", "10.00 ± 0.00", ""],
    }
    assert "Best on validation: regressor model.step_size=120.0" in output


def test_logs_without_a_recorder_are_refused_with_the_remedy(run_stock_cli):
    run_stock_cli("fit", "--trainer.callbacks=[]")
    with pytest.raises(SystemExit, match="RunRecorder"):
        run_pcaug("compare", "lightning_logs")


def test_the_recorder_needs_a_saved_config_and_an_unused_directory():
    with pytest.raises(ValueError, match=r"needs .*config\.yaml"):
        build_trainer(callbacks=RunRecorder()).fit(HeightRegressor(), HeightData())
    Path("summary.json").write_text("{}")
    with pytest.raises(ValueError, match="of another run"):
        build_trainer(callbacks=RunRecorder()).fit(HeightRegressor(), HeightData())
