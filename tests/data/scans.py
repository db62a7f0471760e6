"""Small data sets of scans with an intensity column, and a network that reads any channels."""

import numpy as np
import torch
from torch import nn

from lightning_pcaug import ClassificationModule, FolderDataModule
from tests.parts import build_trainer

COLUMNS = ["x", "y", "z", "intensity"]


class PooledLinear(nn.Module):
    def __init__(self, in_channels: int = 4, num_classes: int = 2):
        super().__init__()
        self.linear = nn.Linear(2 * in_channels, num_classes)

    def forward(self, points):
        return self.linear(torch.cat([points.amax(1), points.mean(1)], dim=1))


def make_scan(seed, length=1.0, intensity=1.0, point_count=100):
    """A box that is tall along z. Odd seeds are 1.5 times as large, and brighter."""
    rng = np.random.default_rng(seed)
    xyz = rng.uniform(-1, 1, (point_count, 3)) * [0.3, 0.5, 1] * (1 + seed % 2 / 2)
    values = (rng.random((point_count, 1)) + seed % 2) / 2
    return np.hstack([xyz * length, values * intensity])


def save_scan(path, scan):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, scan, delimiter=",", header=",".join(COLUMNS), comments="")
    return path


def write_scans(root, first_seed=0, **units):
    """Writes 8 training, 2 validation and 4 test scans in two classes."""
    for index, split in enumerate(["train"] * 8 + ["val"] * 2 + ["test"] * 4):
        scan = make_scan(first_seed + index, **units)
        save_scan(root / f"class{index % 2}" / split / f"{index:02}.csv", scan)
    return root


def make_data(root, **settings):
    return FolderDataModule(root, **{"num_points": 32, "features": ["intensity"], **settings})


def fit_module(data, checkpoint_path=None):
    torch.manual_seed(0)
    module, fitter = ClassificationModule(PooledLinear(data.num_channels)), build_trainer()
    fitter.fit(module, data)
    if checkpoint_path:
        fitter.save_checkpoint(checkpoint_path)
    return module


def get_test_loss(module, data, **arguments):
    return build_trainer().test(module, data, verbose=False, **arguments)[0]["test/loss"]
