import sys

import pytest
import torch

import lightning_pcaug as pcaug
from tests.parts import build_shapes, build_trainer

load = pcaug.ClassificationModule.load_from_checkpoint


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def build_network(**options):
    return pcaug.DGCNN(8, **{"widths": [4, 4], "embedding": 8, "head_widths": [8]} | options)


def save(module, path="saved.ckpt", weights_only=False):
    """Save `module` without training it."""
    saver = build_trainer()
    saver.strategy.connect(module)
    module.trainer = saver
    saver.save_checkpoint(path, weights_only)
    return path


def fit_and_save(module, data=None, path="saved.ckpt", **options):
    fitter = build_trainer(
        limit_train_batches=1, limit_val_batches=1, num_sanity_val_steps=0, **options
    )
    fitter.fit(module, data or build_shapes())
    fitter.save_checkpoint(path)
    return path


def rewrite(path, change):
    """Apply `change` to the checkpoint at `path`."""
    checkpoint = torch.load(path)
    change(checkpoint)
    torch.save(checkpoint, path)
    return path


def specify(class_path, **arguments):
    return {"class_path": class_path, "init_args": arguments}


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
