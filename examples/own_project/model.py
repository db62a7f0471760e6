"""A plain LightningModule. Presets fill its `transforms` and `mixer` arguments."""

from collections.abc import Sequence

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import lightning_pcaug as pcaug

Batch = tuple[Tensor, Tensor]


class ShapeClassifier(LightningModule):
    def __init__(
        self,
        classifier: nn.Module,
        transforms: Sequence[nn.Module] = (),
        mixer: pcaug.Mixer | None = None,
        learning_rate: float = 0.01,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.classifier = classifier
        self.transforms = pcaug.Compose(transforms)
        self.mixer = mixer

    def forward(self, points: Tensor) -> Tensor:
        return self.classifier(points)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        points, labels = batch
        points = self.transforms(points)
        if self.mixer is not None:
            mixed = self.mixer(points, labels)
            points, labels = mixed.points, mixed.labels
        loss = cross_entropy(self(points), labels)
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.log("val/accuracy", self.compute_accuracy(*batch))

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.log("test/accuracy", self.compute_accuracy(*batch))

    def compute_accuracy(self, points: Tensor, labels: Tensor) -> Tensor:
        return (self(points).argmax(dim=1) == labels).float().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.hparams["learning_rate"])
