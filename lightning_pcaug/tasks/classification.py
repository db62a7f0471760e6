"""The task of assigning one class to each cloud."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import Metric

from lightning_pcaug.data.metadata import DataMetadata
from lightning_pcaug.ops.checks import to_full_precision
from lightning_pcaug.tasks.base import PrimaryMetric, Task
from lightning_pcaug.tasks.labels import format_value


class SoftmaxTask(Task):
    """The base of tasks whose logits are those of mutually exclusive classes."""

    has_exclusive_classes = True
    class_weights: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("class_weights", None, persistent=False)

    def postprocess_logits(self, logits: Tensor) -> Tensor:
        return to_full_precision(logits).softmax(-1)

    def average_logits(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1).logsumexp(0)

    def compute_training_metrics(self, logits: Tensor, target: Tensor) -> dict[str, Tensor]:
        """Return the accuracy on labelled clouds or points. A mix counts as its largest class."""
        if target.is_floating_point():
            weights, classes = target.max(-1)
            is_labelled = weights > 0
        else:
            classes, is_labelled = target, target >= 0
        is_correct = (logits.argmax(-1) == classes) & is_labelled
        name = "point_accuracy" if self.labels_each_point else "accuracy"
        return {name: is_correct.sum() / is_labelled.sum().clamp_min(1)}

    def compute_cross_entropy(self, logits: Tensor, target: Tensor, smoothing: float) -> Tensor:
        """Return `[B]` losses for `[B]` class indices or `[B, classes]` soft labels.

        As in the papers, `smoothing` is the total probability of the other classes.
        """
        logits, class_count = to_full_precision(logits), logits.shape[1]
        uniform_weight = smoothing * class_count / max(class_count - 1, 1)
        losses = F.cross_entropy(logits, target, reduction="none", label_smoothing=uniform_weight)
        if (weights := self.class_weights) is None:
            return losses
        # Weight by the true classes only: torch's `weight` would also scale the smoothing term.
        return losses * (
            (target * weights).sum(1) if target.is_floating_point() else weights[target]
        )


class Classification(SoftmaxTask):
    """The task of assigning one class to each cloud. It is the modules' default.

    Labels are `[B]` class indices, and logits are `[B, num_classes]`. The loss is the
    cross-entropy, weighted by the datamodule's `class_weights` if it has any. The metrics are
    `accuracy`, which is the primary one, and `mean_class_accuracy`.
    """

    capture_safe = True
    primary_metric = PrimaryMetric("accuracy", "max")

    def bind(self, metadata: DataMetadata) -> None:
        weights = metadata.class_weights
        self.class_weights = None if weights is None else torch.tensor(weights)

    def validate_labels(self, values: Sequence[Any], points: Tensor) -> Tensor:
        if len(values) != 1:
            raise ValueError(
                "a batch must be (points, labels); override unpack_batch for others. If it holds "
                "part labels, pass task=Segmentation() (--config segmentation)"
            )
        (labels,) = values
        if isinstance(labels, Tensor) and labels.shape[1:] == (0,):
            raise ValueError(
                "the data has no labels: put the files in a directory for each class, or pass "
                "annotations_file. `pcaug predict` classifies unlabelled files"
            )
        is_integer = isinstance(labels, Tensor) and not labels.is_floating_point()
        if not is_integer or labels.numel() != len(points):
            raise ValueError(
                f"labels must be [{len(points)}] integers, got {format_value(labels)}. Numeric "
                "targets need task=Regression() (--config regression)"
            )
        return labels.reshape(-1).long()

    def losses(self, logits: Tensor, target: Tensor, smoothing: float = 0.0) -> Tensor:
        return self.compute_cross_entropy(logits, target, smoothing)

    def confidence(self, logits: Tensor, target: Tensor) -> Tensor:
        probabilities = self.postprocess_logits(logits)
        if target.is_floating_point():
            return (probabilities * target).sum(1)
        return probabilities.gather(1, target[:, None])[:, 0]

    def metrics(self, num_classes: int) -> dict[str, Metric]:
        return {"classes": ClassScores(num_classes)}


class ClassScores(Metric):
    """Accuracy, mean class accuracy and the `[true, predicted]` counts behind them."""

    full_state_update = False
    counts: Tensor

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros(num_classes, num_classes, dtype=torch.int64), "sum")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        # In deterministic mode, torchmetrics' own count allocates batch x classes² elements.
        cells = labels * len(self.counts) + logits.argmax(1)
        self.counts.view(-1).index_add_(0, cells, torch.ones_like(cells))

    def compute(self) -> dict[str, Tensor]:
        counts = self.counts.clone()
        return {
            "accuracy": counts.trace() / counts.sum(),
            # A class with no shapes in the split has no accuracy, even if it was predicted.
            "mean_class_accuracy": (counts.diagonal() / counts.sum(1)).nanmean(),
            "confusion": counts,
        }
