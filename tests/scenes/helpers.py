import laspy
import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import nn

from lightning_pcaug import ClassificationModule, SceneDataModule, Segmentation

SURVEY_ORIGIN = np.array([650_000.0, 6_860_000.0, 30.0])


def generate_tile(seed=0, size=24, count=3000):
    """Return sloping ground (code 2) with a flat roof (code 6) that is 5 m above it."""
    rng = np.random.default_rng(seed)
    xy = rng.uniform(-size / 2, size / 2, (count, 2))
    is_roof = (np.abs(xy - 1) < 4).all(1)
    return np.c_[xy, 0.05 * xy[:, 0] + 5 * is_roof].round(2), np.where(is_roof, 6, 2)


def write_las(path, xyz, codes, origin=SURVEY_ORIGIN, point_format=6, **fields):
    path.parent.mkdir(parents=True, exist_ok=True)
    header = laspy.LasHeader(version="1.4", point_format=point_format)
    header.offsets, header.scales = np.array(origin, float), np.full(3, 0.01)
    header.vlrs.append(laspy.VLR("LASF_Projection", 2112, "", b'PROJCS["Lambert-93"]\0'))
    data = laspy.LasData(header)
    data.x, data.y, data.z = (xyz + origin).T
    data.classification = codes
    for name, values in fields.items():
        data[name] = values
    data.write(path, laz_backend=laspy.LazBackend.Lazrs)
    return path


def write_tiles(root, names=("train/a", "train/b", "test/c"), **options):
    for seed, name in enumerate(names):
        write_las(root / f"{name}.las", *generate_tile(seed), **options)
    return root


def build_data(root, **arguments):
    return SceneDataModule(
        root, **{"grid_size": 0.5, "num_points": 256, "steps_per_epoch": 3} | arguments
    )


class HeightNet(nn.Module):
    """A linear map of each point's last channel, the height above the ground.

    Its initial weights separate the roof of `generate_tile` from the ground.
    """

    def __init__(self, num_parts: int = 2):
        super().__init__()
        self.linear = nn.Linear(1, num_parts)
        self.linear.weight.data[:, 0] = torch.arange(num_parts)
        self.linear.bias.data[:] = -1.2 * torch.arange(num_parts)

    def forward(self, points):
        return self.linear(points[..., -1:])


def build_trainer(**arguments):
    defaults = {"accelerator": "cpu", "max_epochs": 1, "logger": False}
    disabled_features = {
        f"enable_{name}": False for name in ("checkpointing", "progress_bar", "model_summary")
    }
    return Trainer(**defaults | disabled_features | arguments)


def fit_module(data, **trainer_arguments):
    module = ClassificationModule(HeightNet(data.num_parts), task=Segmentation(primary="part_miou"))
    trainer = build_trainer(**trainer_arguments)
    trainer.fit(module, data)
    return module, trainer
