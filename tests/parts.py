"""Small networks and subclasses, as a user would write them."""

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_pcaug as pcaug


class TinyNet(nn.Module):
    def __init__(self, num_classes: int, width: int = 16):
        super().__init__()
        self.features = nn.Sequential(nn.Conv1d(3, width, 1), nn.BatchNorm1d(width), nn.ReLU())
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(width, num_classes))

    def forward(self, points):
        return self.head(self.features(points.mT).amax(2))


class EightWays(TinyNet):
    """Takes no num_classes."""

    def __init__(self):
        super().__init__(8)


class TinyGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self.move = nn.Linear(3, 3)

    def forward(self, points):
        return points + 0.1 * self.move(points + 0.1 * torch.randn_like(points)).tanh()


class DoubledLoss(pcaug.CutMixModule):
    def __init__(self, factor: float = 2.0, **kwargs):
        super().__init__(**kwargs)
        self.save_hyperparameters()
        self.factor = factor

    def loss(self, logits, target):
        return self.factor * super().loss(logits, target)


class SelfContained(pcaug.CutMixModule):
    def __init__(self, **kwargs):
        super().__init__(classifier=EightWays(), **kwargs)


class NoMixer(pcaug.ClassificationModule):
    pass


class ConstantGeneratorLoss(pcaug.AdversarialModule):
    def generator_loss(self, clean, augmented, target):
        return 7 + 0 * augmented.logits.sum()


class BareData(LightningDataModule):
    """Declares no class names, and has no validation loader."""

    def train_dataloader(self):
        return build_loader(classes=5)

    def test_dataloader(self):
        return build_loader(classes=5)


def build_narrow_generator(**options):
    return pcaug.PointAugmentGenerator(displacement_widths=(8, 8), **options)


def build_loader(batches=4, size=6, classes=4):
    rng = torch.Generator().manual_seed(0)
    points = torch.randn(batches * size, 24, 3, generator=rng)
    return DataLoader(TensorDataset(points, torch.arange(len(points)) % classes), size)


def build_shapes(**options):
    defaults = {
        "train_per_class": 5,
        "test_per_class": 2,
        "num_points": 24,
        "batch_size": 8,
        "val_fraction": 0.2,
    }
    return pcaug.SyntheticShapesDataModule(**defaults | options)


def build_trainer(**options):
    disabled_features = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    return Trainer(
        **disabled_features | {"max_epochs": 1, "accelerator": "cpu", "devices": 1} | options
    )


class OwnGenerator(pcaug.AdversarialModule):
    def __init__(self, **kwargs):
        super().__init__(generator=build_narrow_generator(matrix_bound=0.9, drop=0), **kwargs)


class CutMixModule(pcaug.CutMixModule):
    """A subclass with the same name as the built-in class."""


class Wrapper(pcaug.Transform):
    def __init__(self, untyped=None, typed: nn.Module | None = None, text: str = ""):
        super().__init__()

    def move(self, xyz, rng):
        return xyz, None
