"""Checkpoint files are validated on reading, and written atomically."""

from pathlib import Path

import pytest
import torch

import lightning_pcaug as pcaug
from lightning_pcaug.serialization.io import SafeCheckpointIO
from tests.parts import TinyNet, build_loader, build_narrow_generator, build_shapes, build_trainer
from tests.serialization.conftest import build_network, load, rewrite, save


@pytest.fixture(params=["load_from_checkpoint", "FrozenGenerator", "Trainer", "init_from"])
def open_checkpoint(request):
    """Write saved.ckpt, and return a function that opens it."""
    module = pcaug.AdversarialModule(build_network(), build_narrow_generator())
    path = save(module)
    return {
        "load_from_checkpoint": lambda: load(path),
        "FrozenGenerator": lambda: pcaug.FrozenGenerator(path),
        "Trainer": lambda: build_trainer().test(module, build_shapes(), ckpt_path=path),
        "init_from": lambda: module.init_from(path),
    }[request.param]


def test_a_damaged_file_is_an_error(open_checkpoint):
    content = Path("saved.ckpt").read_bytes()
    offsets = 200, len(content) // 2  # in the pickle, and in a tensor
    overwritten = [content[:start] + bytes(4000) + content[start + 4000 :] for start in offsets]
    for damaged in content[:2000], *overwritten:
        Path("saved.ckpt").write_bytes(damaged)
        with pytest.raises(ValueError, match="not a whole checkpoint"):
            open_checkpoint()


def test_non_finite_weights_are_an_error(open_checkpoint):
    name = "generator.local.0.norm.running_var"
    for value in torch.nan, torch.inf:
        rewrite("saved.ckpt", lambda c, value=value: c["state_dict"][name][0].fill_(value))
        with pytest.raises(ValueError, match="running_var holds NaN or infinity"):
            open_checkpoint()


def test_a_module_installs_the_atomic_writer():
    fitter = build_trainer()
    fitter.fit(pcaug.ClassificationModule(TinyNet(4)), build_loader(1))
    assert isinstance(fitter.strategy.checkpoint_io, SafeCheckpointIO)


def test_the_previous_checkpoint_is_intact_throughout_a_write(monkeypatch):
    SafeCheckpointIO().save_checkpoint({"epoch": 1}, "last.ckpt")
    contents_during_write = []

    def write_half(_, file):
        file.write(b"half")
        file.flush()
        contents_during_write.append(torch.load("last.ckpt"))  # the file after a SIGKILL here
        raise KeyboardInterrupt

    monkeypatch.setattr(torch, "save", write_half)
    with pytest.raises(KeyboardInterrupt):
        SafeCheckpointIO().save_checkpoint({"epoch": 2}, "last.ckpt")
    assert contents_during_write == [torch.load("last.ckpt")] == [{"epoch": 1}]
