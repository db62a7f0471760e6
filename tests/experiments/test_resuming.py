"""Runs that are stopped by a limit, a signal or SLURM, and then resumed."""

import functools
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import lightning_pcaug
from lightning_pcaug.experiments.recorder import PROGRESS_KEY
from lightning_pcaug.serialization import io
from tests.cli.conftest import read_json, run_pcaug, write_mesh_directory
from tests.experiments.conftest import FIRST_EPOCH_IS_BEST, assert_equal_weights, fit_cutmix
from tests.parts import TinyGenerator, TinyNet, build_loader, build_shapes, build_trainer


class SignalSender(Callback):
    """Raises the signal named by $SIGNAL after the third epoch's first batch, or in a test."""

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (2, 0) and "SIGNAL" in os.environ:
            self.send_signal()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step > 5 and os.environ.get("SIGNAL") == "SIGUSR1":
            signal.raise_signal(signal.SIGTERM)  # as SLURM does once it has requeued the job

    def on_test_start(self, trainer, module):
        self.send_signal()

    def send_signal(self):
        if name := os.environ.get("SIGNAL"):
            signal.raise_signal(signal.Signals[name])


SIGNAL_FLAGS = [f"--trainer.callbacks={__name__}.SignalSender", "--trainer.max_epochs=4"]


class StepRecorder(Callback):
    def __init__(self):
        self.batches, self.epochs = [], []

    def on_train_epoch_start(self, trainer, module):
        self.epochs.append(trainer.current_epoch)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.batches.append((trainer.current_epoch, batch_idx))


def train(kind, callbacks, ckpt_path=None, **options):
    torch.manual_seed(0)
    if kind == "adversarial":
        networks = TinyNet(8), TinyGenerator()
        module = lightning_pcaug.AdversarialModule(*networks, scheduler=None, replay_batches=0)
        data = [build_shapes(sampling="random", split_by="listing")]
    else:
        module = lightning_pcaug.CutMixModule(TinyNet(4), scheduler=None)
        data = [DataLoader(build_loader().dataset, 6, shuffle=True), build_loader(1)]
    fitter = build_trainer(max_epochs=3, callbacks=callbacks, enable_checkpointing=True, **options)
    fitter.fit(module, *data, ckpt_path=ckpt_path)
    return module.state_dict()


@functools.cache
def train_uninterrupted(kind):
    recorder = StepRecorder()
    return train(kind, [recorder]), recorder.batches


@pytest.mark.parametrize("saves_every_step", [False, True])
@pytest.mark.parametrize("stop_step", [2, 4, 7])
@pytest.mark.parametrize("kind", ["mixing, own loader", "adversarial"])
def test_resuming_inside_an_epoch_takes_the_same_steps(kind, stop_step, saves_every_step):
    expected_weights, expected_batches = train_uninterrupted(kind)
    assert len(expected_batches) == 12
    saver = lightning_pcaug.LastCheckpoint("first")
    if saves_every_step:
        saver = ModelCheckpoint(
            "first", "last", every_n_train_steps=1, enable_version_counter=False
        )
    train(kind, [saver], max_steps=stop_step)
    for max_steps in -1, 12:
        recorder = StepRecorder()
        weights = train(kind, [recorder], "first/last.ckpt", max_steps=max_steps)
        torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
        assert recorder.batches == expected_batches[stop_step:]
        assert recorder.epochs == [0, 1, 2][stop_step // 4 :]


class StatefulLoader:
    """A loader that saves its own position."""

    def __init__(self):
        self.batches, self.position, self.yielded = list(build_loader()), 0, []

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        while self.position < len(self):
            self.yielded.append(self.position)
            self.position += 1
            yield self.batches[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_a_stateful_loader_restores_its_own_position():
    saving = {"callbacks": lightning_pcaug.LastCheckpoint("first"), "enable_checkpointing": True}
    build_trainer(max_steps=1, **saving).fit(
        lightning_pcaug.CutMixModule(TinyNet(4)), StatefulLoader()
    )
    data = StatefulLoader()
    build_trainer().fit(lightning_pcaug.CutMixModule(TinyNet(4)), data, ckpt_path="first/last.ckpt")
    assert data.yielded == [1, 2, 3]


def test_a_run_stopped_by_max_steps_takes_all_its_steps():
    first = fit_cutmix("--trainer.max_epochs=3", "--trainer.max_steps=5")
    second = run_pcaug(
        "fit", "--ckpt_path", first / "checkpoints/last.ckpt", "--trainer.max_steps=-1"
    )
    assert torch.load(second / "checkpoints/last.ckpt")["global_step"] == 6
    before, after = (read_json(run / "summary.json") for run in (first, second))
    assert after["history"] == ["trainer.max_steps=5"]
    assert after["minutes"] > torch.load(first / "checkpoints/last.ckpt")[PROGRESS_KEY]["minutes"]
    assert after["best"]["val/accuracy"] >= before["best"]["val/accuracy"]


def test_resuming_a_finished_run_does_nothing():
    run = fit_cutmix()
    shutil.copy(run / "checkpoints/last.ckpt", "copy.ckpt")
    for path in run / "checkpoints/last.ckpt", "copy.ckpt":
        assert run_pcaug("fit", "--ckpt_path", path) is None


def test_a_run_killed_after_its_last_step_is_completed():
    run = fit_cutmix("--trainer.max_epochs=3")
    summary = read_json(run / "summary.json")
    (run / "summary.json").unlink()
    completed = run_pcaug("fit", "--ckpt_path", run / "checkpoints/last.ckpt")
    assert read_json(completed / "summary.json") | {"minutes": 0} == summary | {"minutes": 0}
    assert_equal_weights(*(directory / "checkpoints/last.ckpt" for directory in (run, completed)))


@pytest.mark.parametrize("best", ["own", "other settings", "equal settings", "damaged", "absent"])
def test_only_a_runs_own_best_checkpoint_is_inherited(best):
    run = fit_cutmix(*FIRST_EPOCH_IS_BEST)
    path = run / "checkpoints/best.ckpt"
    if best == "damaged":
        path.write_bytes(path.read_bytes()[:999])
    elif best == "absent":
        path.unlink()
    elif best != "own":
        flags = ["--model.mixer.p=1"] if best == "other settings" else []
        shutil.copy(fit_cutmix(*FIRST_EPOCH_IS_BEST, *flags) / "checkpoints/best.ckpt", path)
    expected_epoch = 0 if best == "own" else 1
    for epochs in (2, 3) if best in ("own", "equal settings") else (2,):
        resume = ["--ckpt_path", run / "checkpoints/last.ckpt", f"--trainer.max_epochs={epochs}"]
        run = run_pcaug("fit", *resume)
        assert torch.load(run / "checkpoints/best.ckpt")["epoch"] == expected_epoch


def test_a_best_from_other_validation_data_is_not_inherited():
    run = fit_cutmix(*FIRST_EPOCH_IS_BEST)
    resume = ["--ckpt_path", run / "checkpoints/last.ckpt", "--trainer.max_epochs=2"]
    resumed = run_pcaug("fit", *resume, "--data.num_points=30")
    assert read_json(resumed / "summary.json")["best"]["epoch"] == 1


@pytest.mark.parametrize(
    "flags",
    [
        ["--monitor=val/loss"],
        ["--trainer.callbacks=ModelCheckpoint", "--trainer.callbacks.monitor=val/loss"],
    ],
)
def test_the_monitor_selects_the_best_checkpoint(flags):
    run = fit_cutmix(*flags, "--trainer.max_epochs=4", "--then_test=true")
    summary, lines = read_json(run / "summary.json"), (run / "metrics.csv").read_text().split()
    column = lines[0].split(",").index("val/loss")
    losses = [float(cell) for line in lines[1:] if (cell := line.split(",")[column])]
    assert summary["monitor"] == ["val/loss", "min"]
    assert (summary["best"]["val/loss"], summary["best"]["epoch"]) == min(
        zip(losses, range(4), strict=True)
    )
    tested = run_pcaug("test", "--ckpt_path", run / "checkpoints/best.ckpt")
    assert read_json(tested / "test.json")["test/loss"] == pytest.approx(summary["test/loss"])


def test_a_metric_that_is_not_logged_is_named():
    with pytest.raises(SystemExit, match=r"val/acuracy.*val/accuracy"):
        fit_cutmix("--monitor=val/acuracy")


class CheckpointReader(Callback):
    def on_train_end(self, trainer, module):
        CheckpointReader.epoch = torch.load(trainer.checkpoint_callbacks[-1].best_model_path)[
            "epoch"
        ]


def test_throttled_checkpoints_are_written_less_often_and_end_equal(monkeypatch):
    written, replace_file = [], io.replace_file
    monkeypatch.setattr(io, "replace_file", lambda path: written.append(path) or replace_file(path))
    throttled = fit_cutmix(
        "--trainer.max_epochs=6",
        "--save_every_seconds=999",
        f"--trainer.callbacks={__name__}.CheckpointReader",
    )
    assert len(written) <= 4
    assert CheckpointReader.epoch == 5
    unthrottled = fit_cutmix("--trainer.max_epochs=6", "--save_every_seconds=0")
    assert sum(path.name == "last.ckpt" for path in written) == 2 + 6
    for name in "best", "last":
        assert_equal_weights(
            *(run / f"checkpoints/{name}.ckpt" for run in (throttled, unthrottled))
        )


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGINT", 130)])
def test_a_signal_shows_in_the_exit_status_and_loses_no_epoch(name, status, monkeypatch, request):
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setenv("SIGNAL", name)
    with pytest.raises(SystemExit, match=f"^{status}$"):
        fit_cutmix(*SIGNAL_FLAGS)
    (last,) = Path("runs").rglob("last.ckpt")
    assert torch.load(last)["epoch"] == 1
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Lightning turns it off
    with pytest.raises(SystemExit, match=f"^{status}$"):
        run_pcaug("test", "--ckpt_path", last, SIGNAL_FLAGS[0])
    assert not list(Path().rglob("*.json"))


@pytest.fixture
def slurm(monkeypatch, tmp_path):
    """A job's environment, with an scontrol that only records its arguments."""
    script = tmp_path / "bin/scontrol"
    script.parent.mkdir()
    script.write_text('#!/bin/sh\necho "$@" >> scontrol.log\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(script.parent), prepend=":")
    job = {"NTASKS": 1, "JOB_NAME": "job", "JOB_ID": 7, "PROCID": 0, "LOCALID": 0, "NODEID": 0}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))


@pytest.mark.usefixtures("slurm")
def test_a_job_loads_no_other_jobs_checkpoint():
    first, other = fit_cutmix(), fit_cutmix("--seed_everything=1", "--trainer.max_epochs=2")
    test = ["test", "--ckpt_path", first / "checkpoints/last.ckpt"]
    loss = read_json(run_pcaug(*test) / "test.json")["test/loss"]
    shutil.copy(other / "checkpoints/last.ckpt", "runs/hpc_ckpt_1.ckpt")
    assert read_json(run_pcaug(*test) / "test.json")["test/loss"] == loss
    assert_equal_weights(fit_cutmix() / "checkpoints/last.ckpt", first / "checkpoints/last.ckpt")


@pytest.mark.usefixtures("slurm")
@pytest.mark.parametrize("signal_name", ["SIGUSR1", "SIGTERM"])
def test_a_requeued_job_resumes_its_own_run(signal_name, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("SIGNAL", signal_name)
        with pytest.raises(SystemExit, match="143"):
            fit_cutmix(*SIGNAL_FLAGS)
    assert signal_name == "SIGTERM" or Path("scontrol.log").read_text() == "requeue 7\n"
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")

    def read_first_step(run):
        header, first, *_ = (run / "metrics.csv").read_text().split()
        return int(first.split(",")[header.split(",").index("step")])

    assert read_first_step(fit_cutmix(*SIGNAL_FLAGS, "--model.mixer.p=1")) == 0
    resumed = fit_cutmix(*SIGNAL_FLAGS)
    assert read_first_step(resumed) >= 4
    assert (
        fit_cutmix(*SIGNAL_FLAGS) is None
    )  # requeued once more, for a later command of its script
    assert not list(Path().rglob("hpc_ckpt*"))
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    uninterrupted = fit_cutmix(*SIGNAL_FLAGS)
    assert read_first_step(uninterrupted) == 0
    assert_equal_weights(resumed / "checkpoints/last.ckpt", uninterrupted / "checkpoints/last.ckpt")


@pytest.mark.usefixtures("slurm")
def test_a_job_requeued_during_its_test_finishes_with_the_same_checkpoints(monkeypatch):
    # The best epoch is the first, so the weights under test are not the last ones.
    flags = [f"--trainer.callbacks={__name__}.RequeueDuringTest", "--trainer.max_epochs=3"]
    flags += ["--then_test=true", *FIRST_EPOCH_IS_BEST]
    with pytest.raises(SystemExit, match="143"):
        fit_cutmix(*flags)
    (interrupted,) = Path("runs").iterdir()
    assert len(list(interrupted.rglob("hpc_ckpt*"))) == 1
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    restarted = fit_cutmix(*flags)
    for name in "best", "last":
        assert_equal_weights(
            *(run / f"checkpoints/{name}.ckpt" for run in (interrupted, restarted))
        )
    tested = run_pcaug("test", "--ckpt_path", interrupted / "checkpoints/best.ckpt")
    expected_loss = read_json(tested / "test.json")["test/loss"]
    assert read_json(restarted / "summary.json")["test/loss"] == pytest.approx(expected_loss)
    assert not list(Path().rglob("hpc_ckpt*"))
    assert fit_cutmix(*flags) is None


class RequeueDuringTest(Callback):
    def on_test_batch_start(self, trainer, module, batch, batch_idx, dataloader_idx=0):
        if "SLURM_RESTART_COUNT" not in os.environ:
            signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGTERM)


def test_a_relative_root_is_found_from_elsewhere(monkeypatch):
    run = fit_cutmix(*write_mesh_directory("a", "b")).resolve()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    tested = run_pcaug("test", "--ckpt_path", run / "checkpoints/last.ckpt")
    assert read_json(tested / "test.json")["class_names"] == ["a", "b"]
    assert run_pcaug("fit", "--config", run / "config.yaml")
