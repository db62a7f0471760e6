"""What the commands print on a terminal and in a log."""

import re

import pytest

from lightning_pcaug.experiments.reports.metrics import format_metric_lines
from tests.cli.conftest import TINY_NET, read_json, run_fit, run_pcaug

DEFAULT_PROGRESS = "--trainer.enable_progress_bar=null"


def test_a_log_has_a_line_for_each_epoch_and_percentages(capsys):
    run = run_fit(flags=[TINY_NET, DEFAULT_PROGRESS, "--trainer.max_epochs=2"])
    scores = read_json(
        run_pcaug("test", "--ckpt_path", run / "checkpoints/best.ckpt") / "test.json"
    )
    output = "".join(capsys.readouterr())
    assert "\r" not in output
    assert re.findall(r"^Epoch (\d), .*val/accuracy [\d.]+%", output, re.MULTILINE) == ["0", "1"]
    assert scores["test/accuracy"] <= 1
    assert f"test/accuracy: {scores['test/accuracy']:.1%}" in output


@pytest.mark.parametrize(
    ("flag", "is_terminal"),
    [
        (DEFAULT_PROGRESS, True),
        ("--trainer.enable_progress_bar=true", False),
        ("--trainer.callbacks=[lightning.pytorch.callbacks.TQDMProgressBar]", False),
    ],
)
def test_a_bar_is_shown_on_a_terminal_or_on_request(flag, is_terminal, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
    run_fit(flags=[TINY_NET, DEFAULT_PROGRESS, flag])
    output = capsys.readouterr().out
    assert "it/s" in output
    assert "Epoch 0, " not in output


def test_only_accuracies_and_mious_are_percentages():
    metrics = dict.fromkeys(["test/sampled_part_miou", "test/loss", "test/mae/accuracy"], 0.25)
    assert re.findall(r": (.*)", format_metric_lines(metrics)) == ["25.0%", "0.25", "0.25"]
