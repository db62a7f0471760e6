"""Runs that released commits stored still open, and give the results that they gave then."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import lightning_pcaug
from tests.cli.conftest import parse_table, read_json, run_pcaug
from tests.stored.record import PERIODIC_RUNS, TRAINED_RUNS

RESUMABLE_RUNS = [*TRAINED_RUNS, "fine-tuned"]
ALL_RUNS = [*RESUMABLE_RUNS, *PERIODIC_RUNS]


@pytest.fixture(
    scope="module", params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda p: p.name
)
def stored_directory(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    with tarfile.open(request.param) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _skip_figures(monkeypatch):
    """Drawing is slow, and no figure is compared with a stored one."""
    for path in (
        "cli.commands.scoring.plot_confusion",
        "cli.commands.training.draw_preview",
        "experiments.reports.figures.plot_comparison",
    ):
        monkeypatch.setattr(f"lightning_pcaug.{path}", lambda *_, **__: None)


def find_run(stored_directory, name):
    (config,) = (stored_directory / "runs" / name).glob("*/config.yaml")
    return config.parent


def copy_checkpoint(stored_directory, name):
    """Return a copy, so that commands do not write into the directory that other tests read."""
    source = find_run(stored_directory, name) / "checkpoints/last.ckpt"
    Path("last.ckpt").write_bytes(source.read_bytes())
    return "last.ckpt"


def get_data_flags(stored_directory, name):
    return [f"--data.root={stored_directory / 'scans'}"] if name.startswith("scans") else []


@pytest.mark.parametrize("name", ALL_RUNS)
def test_checkpoint_gives_the_stored_logits_and_predictions(stored_directory, name):
    expected = torch.load(stored_directory / "runs" / name / "expected.pt")
    checkpoint = find_run(stored_directory, name) / "checkpoints/last.ckpt"
    module = lightning_pcaug.ClassificationModule.load_from_checkpoint(checkpoint).eval()
    logits = module(*expected["inputs"])
    torch.testing.assert_close(logits, expected["logits"], rtol=1e-4, atol=1e-5)

    if "classes" in expected:
        rows = lightning_pcaug.predict_files(module, stored_directory / "scans")
        assert [row.class_name for row in rows] == expected["classes"]
    elif "parts" in expected:
        rows = list(lightning_pcaug.segment_files(module, stored_directory / "scans"))
        np.testing.assert_array_equal([row.parts for row in rows], expected["parts"])
    else:
        return
    np.testing.assert_allclose([row.confidence for row in rows], expected["confidence"], atol=1e-4)


@pytest.mark.parametrize("name", ALL_RUNS)
def test_testing_gives_the_stored_loss(stored_directory, name):
    (stored,) = find_run(stored_directory, name).glob("*/test.json")
    flags = [*get_data_flags(stored_directory, name), "--trainer.accelerator=cpu"]
    tested = run_pcaug("test", "--ckpt_path", copy_checkpoint(stored_directory, name), *flags)
    scores, expected = read_json(tested / "test.json"), read_json(stored)
    assert scores["test/loss"] == pytest.approx(expected["test/loss"], rel=1e-4)
    assert scores["class_names"] == expected["class_names"]


@pytest.mark.parametrize("name", RESUMABLE_RUNS)
def test_checkpoint_resumes(stored_directory, name):
    before = torch.load(copy_checkpoint(stored_directory, name))
    flags = [*get_data_flags(stored_directory, name), f"--trainer.max_epochs={before['epoch'] + 2}"]
    after = torch.load(run_pcaug("fit", "--ckpt_path=last.ckpt", *flags) / "checkpoints/last.ckpt")
    steps_per_epoch = before["global_step"] // (before["epoch"] + 1)
    assert after["global_step"] == before["global_step"] + steps_per_epoch
    assert after["state_dict"].keys() == before["state_dict"].keys()


@pytest.mark.parametrize("name", TRAINED_RUNS)
def test_config_trains_the_same_module(stored_directory, name):
    config = find_run(stored_directory, name) / "config.yaml"
    flags = [*get_data_flags(stored_directory, name), "--trainer.max_epochs=1"]
    flags += ["--trainer.limit_train_batches=1", "--trainer.num_sanity_val_steps=0"]
    repeated = run_pcaug("fit", "--config", config, "--trainer.default_root_dir=.", *flags)
    expected, actual = (
        yaml.safe_load(path.read_text())["model"] for path in (config, repeated / "config.yaml")
    )
    assert actual["class_path"] == expected["class_path"]
    classifier = actual["init_args"]["classifier"]
    assert classifier["class_path"] == expected["init_args"]["classifier"]["class_path"]
    assert (repeated / "summary.json").is_file()


@pytest.mark.parametrize("directory", ["runs", "studies"])
def test_compare_gives_the_stored_table(stored_directory, directory, capsys):
    expected = parse_table(json.loads((stored_directory / "tables.json").read_text())[directory])
    run_pcaug("compare", stored_directory / directory, "--columns=all")
    rows = parse_table(capsys.readouterr().out)
    assert rows.keys() == expected.keys()
    assert {
        label: {name: rows[label][name] for name in expected[label]} for label in rows
    } == expected
