"""The project in `examples/own_project`, which subclasses nothing of this library."""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import wandb
import yaml

from lightning_pcaug.data import Preprocessing, load_clouds
from tests.cli.conftest import parse_table, read_json, run_pcaug
from tests.cli.test_wandb import read_first_cloud, read_logged_config

EXAMPLE = Path(__file__).parents[2] / "examples/own_project"
TINY = [
    *("--config=config.yaml", "--data.cloud_count=12", "--data.num_points=24"),
    *("--trainer.max_epochs=1", "--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"),
]


@pytest.fixture(autouse=True)
def _copy_project(_use_empty_directory):
    shutil.copytree(EXAMPLE, ".", dirs_exist_ok=True)
    yield
    forget_project_modules()


def forget_project_modules():
    for name in "model", "network", "data":
        sys.modules.pop(name, None)


def run_main(command, *flags):
    """Run the project's `main.py`, and return the log directory that it created."""
    before = set(Path().glob("lightning_logs/*"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["main.py", command, *TINY, *map(str, flags)])
        patch.syspath_prepend(Path.cwd())
        runpy.run_path("main.py", run_name="__main__")
    (directory,) = set(Path().glob("lightning_logs/*")) - before
    return directory


def test_its_runs_take_presets_resume_and_are_tested_and_compared(capsys):
    baseline, mixed = run_main("fit"), run_main("fit", "--config", "cutmix-k")
    resume = ["--ckpt_path", mixed / "checkpoints/last.ckpt", "--trainer.max_epochs=2"]
    resumed = run_main("fit", *resume, "--config=cutmix-k", "--model.mixer.p=1")
    checkpoint = torch.load(resumed / "checkpoints/last.ckpt")
    mixer = checkpoint["hyper_parameters"]["mixer"]["init_args"]
    assert (checkpoint["epoch"], mixer["mode"], mixer["p"]) == (1, "knn", 1)

    tested = run_main("test", "--ckpt_path", baseline / "checkpoints/last.ckpt")
    accuracy = read_json(tested / "test.json")["test/accuracy"]
    capsys.readouterr()
    run_pcaug("compare", "lightning_logs")
    rows = parse_table(capsys.readouterr().out)
    assert len(rows) == 3
    assert any(cell == f"{100 * accuracy:.1f}" for row in rows.values() for cell in row.values())


def test_wandb_gets_its_hyperparameters_and_its_mixed_clouds():
    flags = ["--model.classifier.width=5", "--model.learning_rate=0.25", "--model.mixer.p=1"]
    run_main("fit", "--config=wandb.yaml", "--config=cutmix-k", *flags)
    wandb.finish()
    config = read_logged_config(Path())
    assert (config["classifier"]["init_args"]["width"], config["learning_rate"]) == (5, 0.25)
    assert config["mixer"]["class_path"] == "lightning_pcaug.PointCutMix"
    assert read_first_cloud(Path(), "mixer/after").shape == (24, 6)


def test_a_study_trains_and_scores_it(capsys):
    flags = ["--vary", "none", "cutmix-k", "--seeds", "0", "--robustness=true", "--jobs=1"]
    run_pcaug("study", *TINY, *flags)
    assert list(parse_table(capsys.readouterr().out)) == ["none", "cutmix-k"]
    for name in "test.json", "robustness.json":
        assert len(list(Path("runs").rglob(name))) == 2


def test_pcaug_scores_and_fine_tunes_a_checkpoint_of_main(capsys):
    checkpoint = run_main("fit") / "checkpoints/last.ckpt"
    forget_project_modules()
    with pytest.raises(SystemExit, match="--import"):
        run_pcaug("test", "--ckpt_path", checkpoint)
    saved_config = checkpoint.parents[1] / "config.yaml"
    run = run_pcaug("robustness", "--config", saved_config, "--ckpt_path", checkpoint, "--drop=[]")
    assert len(read_json(run / "robustness.json")["corruptions"]) == 7

    tuned = run_pcaug("fit", *TINY, "--init_from", checkpoint, "--freeze_encoder=true")
    before, after = (
        torch.load(path)["state_dict"] for path in (checkpoint, tuned / "checkpoints/last.ckpt")
    )
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"classifier.head.weight", "classifier.head.bias"}


def test_pcaug_predicts_with_and_exports_a_checkpoint_of_main(capsys, monkeypatch):
    directory = run_main("fit", "--model.classifier.width=5")
    checkpoint = directory / "checkpoints/last.ckpt"
    flags = ["--ckpt_path", checkpoint, "--config", directory / "config.yaml"]
    np.save("scan.npy", np.random.default_rng(0).normal(size=(50, 3)))
    with pytest.raises(SystemExit, match="Give the datamodule a `preprocessing`"):
        run_pcaug("predict", *flags, "scan.npy")

    data_class = sys.modules["data"].Ellipsoids
    preprocessing = Preprocessing(num_points=24).as_dict()
    monkeypatch.setattr(data_class, "preprocessing", preprocessing, raising=False)
    module = sys.modules["model"].ShapeClassifier.load_from_checkpoint(checkpoint)
    _, clouds = load_clouds("scan.npy", preprocessing)
    expected_logits = module(torch.as_tensor(clouds)).detach()
    confidence, index = expected_logits[0].softmax(0).max(0)
    run_pcaug("predict", *flags, "scan.npy")
    expected_row = f"scan.npy,{data_class().class_names[index]},{confidence:.4f}"
    assert expected_row in capsys.readouterr().out

    # The checkpoint names its classes, and they are imported by now.
    run_pcaug("export", "--ckpt_path", checkpoint, "--output=model.pt2")
    exported = torch.export.load("model.pt2").module()
    torch.testing.assert_close(exported(torch.as_tensor(clouds)), expected_logits)


def test_a_checkpoint_of_pcaug_fit_holds_its_settings():
    run = run_pcaug("fit", *TINY, "--config=rsmix", "--then_test=true")
    logged = yaml.safe_load((run / "hparams.yaml").read_text())
    assert logged["classifier"]["class_path"] == "network.MaxPoolNetwork"
    checkpoint = run / "checkpoints/best.ckpt"
    forget_project_modules()
    imports = [f"--import={name}" for name in ("model", "network", "data")]
    tested = run_pcaug("test", "--ckpt_path", checkpoint, *imports)
    expected = read_json(run / "summary.json")["test/accuracy"]
    assert read_json(tested / "test.json")["test/accuracy"] == pytest.approx(expected)
    resumed = run_pcaug("fit", "--ckpt_path", checkpoint, "--trainer.max_epochs=2")
    path = resumed / "checkpoints/last.ckpt"
    assert torch.load(path)["epoch"] == 1
    module = sys.modules["model"].ShapeClassifier.load_from_checkpoint(path)
    assert type(module.mixer).__name__ == "RSMix"


def test_a_method_that_the_module_cannot_apply_is_refused():
    with pytest.raises(SystemExit, match="ShapeClassifier takes no generator"):
        run_pcaug("fit", *TINY, "--config=pointaugment")
