"""bf16 for training where it is requested, and float32 for scores."""

from pathlib import Path

import pytest

from tests.cli.conftest import TINY, TINY_NET, parse_table, read_json, run_fit, run_pcaug


def test_every_way_of_testing_a_mixed_precision_run_agrees(capsys):
    mixed = [TINY_NET, "--trainer.precision=bf16-mixed"]
    run = run_fit(flags=[*mixed, "--then_test=true"])
    test = ["test", "--ckpt_path", run / "checkpoints/best.ckpt", "--trainer.accelerator=cpu"]
    default, explicit = (
        read_json(run_pcaug(*test, *more) / "test.json") for more in ([], mixed[1:])
    )
    assert (
        read_json(run / "summary.json")["test/loss"]
        == default["test/loss"]
        != explicit["test/loss"]
    )
    capsys.readouterr()
    run_pcaug("compare", "runs")
    assert list(parse_table(capsys.readouterr().out))[-1].endswith("trainer.precision=bf16-mixed")
    run_pcaug("study", *TINY, *mixed, "--seeds", "0")
    (tested,) = Path("runs/study").rglob("test.json")
    assert read_json(tested)["test/loss"] == pytest.approx(default["test/loss"], rel=1e-5)
