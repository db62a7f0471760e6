"""Modules and networks that use no base class of this library."""

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional as F

import lightning_pcaug as pcaug


class OwnModule(LightningModule):
    """Has only `forward` and a training step."""

    def __init__(self, num_classes: int = 8):
        super().__init__()
        self.encoder, self.head = nn.Linear(3, 16), nn.Linear(16, num_classes)

    def forward(self, points):
        return self.head(self.encoder(points).relu().amax(1))

    def training_step(self, batch, batch_idx):
        points, labels = batch
        return F.cross_entropy(self(points), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


class AugmentingModule(OwnModule):
    def __init__(self, num_classes: int = 8):
        super().__init__(num_classes)
        self.transforms = pcaug.Compose([pcaug.ScaleAndShift(2, 2, 0)])
        self.mixer = pcaug.PointCutMix(p=1)

    def training_step(self, batch, batch_idx):
        points, labels = batch
        mixed = self.mixer(self.transforms(points), labels)
        return F.cross_entropy(self(mixed.points), mixed.labels)


class TinySegmenter(nn.Module):
    def __init__(self, num_parts: int, num_categories: int):
        super().__init__()
        self.points = nn.Linear(3, num_parts)
        self.category = nn.Linear(num_categories, num_parts)

    def forward(self, points, category):
        return self.points(points) + self.category(category)[:, None]
