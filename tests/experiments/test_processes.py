"""Runs that are killed, and runs on two real processes."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import trimesh
from lightning.pytorch import Callback

import lightning_pcaug
from lightning_pcaug.data.cache import incremental
from tests.cli.conftest import TINY, TINY_NET, read_json, run_pcaug
from tests.experiments.conftest import (
    assert_equal_weights,
    start_command,
    start_process,
    wait_for_exit,
)
from tests.parts import TinyGenerator, TinyNet, build_trainer

GENERATOR = [
    "--config=edgeconv-hardness",
    "--model.generator.displacement_widths=[8,8]",
    "--model.generator.widths=[4,4,8]",
    "--model.replay_batches=1",
]
METHODS = {"cutmix": ["--config=cutmix-k"], "adversarial": ["--config=cutmix-r", *GENERATOR]}


class ProcessKiller(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if "KILL" in os.environ and (trainer.current_epoch, batch_idx) == (2, 0):
            os.killpg(0, signal.SIGKILL)


class StateRecorder(Callback):
    """Saves each rank's final weights and its last random number."""

    def on_train_batch_end(self, trainer, module, *_):
        self.draw = torch.rand(()).item()

    def on_train_end(self, trainer, module):
        torch.save((module.state_dict(), self.draw), f"rank{trainer.global_rank}.pt")


def create_rendezvous():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}


def run_on_two_devices(arguments):
    command = [sys.executable, "-m", "lightning_pcaug", *arguments, "--trainer.devices=2"]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, timeout=200)


def run_on_two_nodes(arguments):
    arguments = [*arguments, "--trainer.num_nodes=2", "--trainer.strategy=ddp"]
    rendezvous = create_rendezvous()
    nodes = [start_command(*arguments, NODE_RANK=rank, **rendezvous) for rank in "01"]
    assert list(map(wait_for_exit, nodes)) == [0, 0]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("method", METHODS)
def test_a_killed_run_resumes_to_identical_weights(method, workers):
    arguments = [
        "fit",
        "--config=pointnet",
        *METHODS[method],
        *TINY,
        TINY_NET,
        "--trainer.max_epochs=3",
    ]
    arguments += [f"--data.num_workers={workers}", f"--trainer.callbacks={__name__}.ProcessKiller"]
    process = start_command(*arguments, "--save_every_seconds=0", KILL="1")
    assert wait_for_exit(process) == -signal.SIGKILL
    (last,) = Path("runs").rglob("last.ckpt")
    assert torch.load(last)["epoch"] == 1
    runs = run_pcaug("fit", "--ckpt_path", last), run_pcaug(*arguments)
    for name in "last", "best":
        paths = [run / f"checkpoints/{name}.ckpt" for run in runs]
        assert len({torch.load(path)["global_step"] for path in paths}) == 1
        assert_equal_weights(*paths)


@pytest.mark.parametrize(
    ("method", "launch"), [("cutmix", run_on_two_nodes), ("adversarial", run_on_two_devices)]
)
def test_two_processes_make_one_run(method, launch):
    arguments = ["fit", "--config=wandb", *METHODS[method], *TINY, TINY_NET, "--then_test=true"]
    arguments += ["--data.batch_size=4", "--trainer.max_epochs=2"]
    launch([*arguments, f"--trainer.callbacks={__name__}.StateRecorder"])
    (run,) = Path("runs").iterdir()
    assert len(list(Path().rglob("offline-run-*"))) == 1
    (first, first_draw), (second, second_draw) = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(
        first, torch.load(run / "checkpoints/last.ckpt")["state_dict"], rtol=0, atol=0
    )
    assert first_draw != second_draw
    single_process = read_json(
        run_pcaug("test", "--ckpt_path", run / "checkpoints/best.ckpt", "--trainer.accelerator=cpu")
        / "test.json"
    )
    assert read_json(run / "summary.json")["test/loss"] == pytest.approx(
        single_process["test/loss"], rel=1e-5
    )


def fit_and_test_from_python():
    map_files = incremental.map_files

    def record_preparation(*arguments):
        Path(f"prepared-by-{os.environ['LOCAL_RANK']}").touch(exist_ok=False)
        return map_files(*arguments)

    incremental.map_files = record_preparation
    data = lightning_pcaug.FolderDataModule("data", batch_size=2, num_points=16, val_fraction=0.2)
    module = lightning_pcaug.AdversarialModule(TinyNet(2), TinyGenerator())
    fitter = build_trainer(devices=2)
    fitter.fit(module, data)
    fitter.test(module, data, verbose=False)
    assert module.confusion.sum(1).tolist() == [3, 2]


def test_two_processes_from_python_count_each_shape_once_and_prepare_once():
    for name, counts in {"flat": (6, 3), "tall": (6, 2)}.items():
        for split, count in zip(("train", "test"), counts, strict=True):
            Path("data", name, split).mkdir(parents=True)
            for index in range(count):
                mesh = trimesh.creation.box([len(name + split), 1 + index, ord(name[0])])
                mesh.export(f"data/{name}/{split}/{index}.stl")
    rendezvous = create_rendezvous()
    ranks = [start_process(fit_and_test_from_python, LOCAL_RANK=r, **rendezvous) for r in "01"]
    assert list(map(wait_for_exit, ranks)) == [0, 0]
    assert list(Path().glob("prepared-by-*")) == [Path("prepared-by-0")]
