"""A plain datamodule, which generates its clouds."""

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, TensorDataset

# The half-axes of each class's ellipsoid.
HALF_AXES = {"ball": (1.0, 1.0, 1.0), "disc": (1.0, 0.2, 1.0), "rod": (0.2, 1.0, 0.2)}


class Ellipsoids(LightningDataModule):
    def __init__(self, cloud_count: int = 96, num_points: int = 128, batch_size: int = 16) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.cloud_count, self.num_points, self.batch_size = cloud_count, num_points, batch_size
        # Optional: `pcaug` names its results and sizes the classifier by these.
        self.class_names = list(HALF_AXES)
        self.num_classes = len(HALF_AXES)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.generate_split(seed=0), self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.generate_split(seed=1), self.batch_size)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.generate_split(seed=2), self.batch_size)

    def generate_split(self, seed: int) -> TensorDataset:
        rng = torch.Generator().manual_seed(seed)
        labels = torch.arange(self.cloud_count) % self.num_classes
        directions = torch.randn(self.cloud_count, self.num_points, 3, generator=rng)
        half_axes = torch.tensor(list(HALF_AXES.values()))[labels, None]
        return TensorDataset(torch.nn.functional.normalize(directions, dim=2) * half_axes, labels)
