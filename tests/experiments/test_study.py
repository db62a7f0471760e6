"""`pcaug study`, with its real processes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Callback

from lightning_pcaug.cli.commands.study import parse_variants
from lightning_pcaug.experiments.study import processes, worker
from tests.cli.conftest import (
    TINY,
    TINY_NET,
    capture_usage_error,
    parse_table,
    read_json,
    run_pcaug,
)
from tests.cli.test_wandb import read_records

BASE = ["study", *TINY, TINY_NET, "--columns=all"]


class FaultInjector(Callback):
    """Injects the faults that files name, and checks that no global state leaks between runs."""

    def on_train_epoch_start(self, trainer, module):
        seed = os.environ["PL_GLOBAL_SEED"]
        if trainer.current_epoch == 2 and Path(f"hang-{seed}").exists():
            Path("pid.partial").write_text(str(os.getpid()))
            Path("pid.partial").rename("pid")
            time.sleep(200)
        if Path(f"fail-{seed}").exists():
            raise RuntimeError("injected fault")
        if Path(f"crash-{seed}").exists():
            os.kill(os.getpid(), signal.SIGKILL)

    def on_train_start(self, trainer, module):
        assert not torch.are_deterministic_algorithms_enabled()
        assert not hasattr(FaultInjector, "has_run")
        FaultInjector.has_run = True
        torch.use_deterministic_algorithms(True)


WITH_FAULTS = [*BASE, f"--trainer.callbacks={__name__}.FaultInjector"]


def test_a_study_trains_scores_and_extends(run_command):
    line = [*BASE, "--vary", "none", "mixed: cutmix-k model.mixer.p=1", "--name=first"]
    line += ["--vary", "data.num_points", "16", "--jobs=2", "--seeds", "0"]
    rows = parse_table(run_command(*line, "--test=false"))
    assert list(rows) == ["none data.num_points=16", "mixed data.num_points=16"]
    assert not list(Path().rglob("test.json"))
    output = run_command(*line, "1", "--drop", "100")
    assert "Best on validation" in output
    assert len(list(Path().rglob("last.ckpt"))) == len(list(Path().rglob("test.json"))) == 4
    for row in parse_table(output).values():
        assert all("±" in row[f"{name}, %"] for name in ("test", "corrupted", "100 dropped"))
    assert {path.suffix for path in Path("runs/first").glob("comparison.*")} == {
        *(".md", ".csv", ".tex", ".png", ".pdf")
    }
    assert {path.suffix for path in Path("runs/first").glob("curves.*")} == {".png", ".pdf"}
    assert parse_table(run_command("compare", "runs", "--columns=all")) == parse_table(output)

    # A run of a study is the run that fit would make.
    (run,) = Path("runs/first").glob("mixed*/seed-1/*/summary.json")
    flags = [
        "--config=cutmix-k",
        "--model.mixer.p=1",
        "--data.num_points=16",
        "--seed_everything=1",
    ]
    single_run = run_pcaug("fit", *TINY, TINY_NET, *flags, "--then_test=true")
    (tested,) = run.parent.glob("*/test.json")
    loss = read_json(single_run / "summary.json")["test/loss"]
    assert read_json(tested)["test/loss"] == pytest.approx(loss, rel=1e-4)

    # Other settings give other runs, even under the same label.
    assert "2 runs, 0 of them finished" in run_command(*line, "--test=false", "--model.votes=2")


def test_failed_runs_stop_no_others_and_are_retried(run_command, capsys):
    Path("fail-0").touch()
    Path("crash-1").touch()
    line = [*WITH_FAULTS, "--config=wandb", "--test=false", "--reseed_data=true", "--jobs=1"]
    with pytest.raises(
        SystemExit, match=r"(?s)2 of 3 runs failed.*injected fault.*killed by SIGKILL"
    ):
        run_pcaug(*line)
    assert [row["seeds"] for row in parse_table(capsys.readouterr().out).values()] == ["1"]
    assert "Traceback" in next(Path().rglob("seed-0*/output.log")).read_text()
    Path("fail-0").unlink()
    Path("crash-1").unlink()
    output = run_command(*line)
    assert "3 runs, 1 of them finished before" in output
    assert [row["seeds"] for row in parse_table(output).values()] == ["3"]
    runs = [path.parent for path in Path().rglob("summary.json")]
    assert {
        next(r.run for r in read_records(run) if r.HasField("run")).run_group for run in runs
    } == {"study"}
    configs = [yaml.safe_load((run / "config.yaml").read_text()) for run in runs]
    assert {config["data"]["init_args"]["seed"] for config in configs} == {0, 1, 2}


def test_a_killed_study_leaves_no_process_and_resumes_to_the_same_weights(run_command):
    line = [*WITH_FAULTS, "--config=cutmix-k", "--trainer.max_epochs=4", "--save_every_seconds=0"]
    line += ["--model.transforms+=Jitter", "--jobs=1", "--test=false", "--seeds", "0", "1"]
    Path("hang-1").touch()
    with subprocess.Popen(
        [sys.executable, "-m", "lightning_pcaug", *line], stdout=subprocess.PIPE
    ) as first:
        while not Path("pid").exists():
            assert first.poll() is None
            time.sleep(0.1)
        with pytest.raises(SystemExit, match="a study is running"):
            run_pcaug(*line)
        first.kill()
        first.communicate(timeout=30)  # the pipe closes once the runs and their server have exited
    Path("hang-1").unlink()
    assert "2 runs, 1 of them finished before" in run_command(*line)
    (resumed,) = Path("runs/study").glob("*/seed-1/*/summary.json")
    assert resumed.with_name("metrics.csv").read_text().split()[1].startswith("2,")
    run_command(*line[:-2], "1", "--name=uninterrupted")
    (uninterrupted,) = Path("runs/uninterrupted").rglob("summary.json")
    assert read_json(resumed) | {"minutes": 0} == read_json(uninterrupted) | {"minutes": 0}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--vary", "none", "cutmix"], "neither a file nor a preset"),
        (["--vary", "none", "cutmix-k model.mixer.p=2"], "cutmix-k model.mixer.p=2: p must be"),
        (["--vary", "none", "pointwolf", "--model.transforms=[]"], "have the same settings"),
        (["--trainer.devices=2"], "one device"),
    ],
)
def test_invalid_settings_are_reported_before_any_run(arguments, message):
    with pytest.raises(SystemExit, match=message):
        run_pcaug(*BASE, *arguments)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--seed", "1"], "did you mean --seeds?"),
        (["--vary", "data.num_point", "8", "16"], "did you mean --data.num_points?"),
        (["--vary", "cutmix-k model.mixer.bet=1"], "did you mean --model.mixer.beta?"),
        (["--vary", "seed_everything=1"], "give them as --seeds"),
        (["--vary", "seed_everything", "1", "2"], "give them as --seeds"),
        (["--baseline=none"], "needs --robustness true"),
        (["--vary", "none", "--baseline=nine", "--robustness=true"], "none of the rows: none"),
    ],
)
def test_a_mistyped_flag_is_a_usage_error(arguments, message, capsys):
    assert message in capture_usage_error(capsys, *BASE, *arguments)


def test_the_preloaded_modules_start_no_thread_and_do_not_initialise_cuda():
    script = """
import importlib, os, sys, threading
from lightning_pcaug.cli.commands import study
from lightning_pcaug.experiments.study import processes

assert "torch" not in sys.modules
import torch

torch.cuda.init = torch.cuda._lazy_init = None
for name in processes.PRELOADED_MODULES:
    importlib.import_module(name)
assert threading.active_count() == 1 and os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] == "1"
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_each_run_gets_one_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    gpus = worker.list_gpus()
    assert processes.allocate_slots(9, 8, gpus, None) == [(4, "3"), (4, "5")]
    assert processes.allocate_slots(9, 8, gpus, 4) == [(2, "3"), (2, "5")] * 2


def test_an_alternative_may_be_longer_than_a_file_name():
    mode = "x" * 300
    (variant,) = parse_variants([], [[f"long: cutmix-k model.mixer.mode={mode}"]])
    assert (variant.name, variant.command_line.values["model.mixer.mode"]) == ("long", mode)
