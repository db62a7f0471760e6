import json
import multiprocessing
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure

import lightning_pcaug
from lightning_pcaug.cli import main
from lightning_pcaug.experiments.study.processes import PRELOADED_MODULES
from tests.cli.conftest import TINY_NET, read_json, run_fit, run_pcaug


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")


@pytest.fixture
def figures(monkeypatch):
    """The figures that were saved, which are not rendered."""
    saved = []
    monkeypatch.setattr(Figure, "savefig", lambda self, *_, **__: saved.append(self))
    return saved


@pytest.fixture
def run_command(capsys, figures):
    """A function that runs `pcaug` and returns what it printed."""

    def run(*arguments):
        capsys.readouterr()
        run_pcaug(*arguments)
        return capsys.readouterr().out

    return run


class EpochLogger(lightning_pcaug.CutMixModule):
    def on_validation_epoch_end(self):
        self.log("epochs", float(self.current_epoch))


# With these flags, the best epoch is always the earliest.
FIRST_EPOCH_IS_BEST = [f"--model={__name__}.EpochLogger", "--monitor=epochs", "--monitor_mode=min"]


def fit_cutmix(*flags):
    return run_fit("cutmix-k", flags=[TINY_NET, *flags])


def update_json(path, **entries):
    path.write_text(json.dumps(read_json(path) | entries))


def copy_run(run, target, settings, **entries):
    """Copy `run` as if it had run with `settings`, and update its JSON files with `entries`."""
    for path in Path(shutil.copytree(run, target)).rglob("*.json"):
        content = read_json(path) | {"weights": target} | entries
        for name, value in settings.items():
            section = "replicate" if name in content.get("replicate", ()) else "settings"
            content[section][name] = value
        path.write_text(json.dumps(content))


def assert_equal_weights(first_path, second_path):
    first, second = (torch.load(path)["state_dict"] for path in (first_path, second_path))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def start_process(function, *arguments, **environment):
    """Call `function` in a new session, forked from a server that has imported torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    process = context.Process(target=_call, args=(function, arguments, os.environ | environment))
    process.start()
    return process


def start_command(*arguments, **environment):
    return start_process(main, list(map(str, arguments)), **environment)


def wait_for_exit(process):
    process.join(200)
    return process.exitcode


def _call(function, arguments, environment):
    os.setsid()
    os.environ.update(environment)
    try:
        function(*arguments)
    finally:
        if wandb := sys.modules.get("wandb"):
            wandb.teardown()  # a forked process runs no exit handlers
