"""The loss and the metrics of a whole split, which torchmetrics reduces across processes."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torchmetrics import MeanMetric, Metric

from lightning_pcaug.tasks.labels import Labels


class MetricSet:
    """Accumulates `metrics`, and the mean loss, over the batches of one loader."""

    def __init__(self, metrics: Mapping[str, Metric], device: torch.device) -> None:
        self._loss = MeanMetric(nan_strategy="disable").to(device)
        self._metrics = {name: metric.to(device) for name, metric in metrics.items()}

    def update(self, logits: Tensor, labels: Labels, loss: Tensor | None = None) -> None:
        """Add a batch. `loss` is its mean loss."""
        if loss is not None:
            self._loss.update(loss.float().expand(len(logits)))
        for metric in self._metrics.values():
            metric.update(logits, labels)

    def compute(self) -> dict[str, Tensor]:
        """Return the results by name. A metric that computes a dictionary adds its entries."""
        values = {"loss": self._loss.compute()} if self._loss.update_called else {}
        for name, metric in self._metrics.items():
            value = metric.compute()
            values |= value if isinstance(value, Mapping) else {name: value}
        return values
