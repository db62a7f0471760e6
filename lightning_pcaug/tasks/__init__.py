"""Tasks: the labels, loss and metrics with which a module trains."""

from lightning_pcaug.tasks.base import PrimaryMetric, Task
from lightning_pcaug.tasks.base import validate_task as validate_task
from lightning_pcaug.tasks.classification import Classification
from lightning_pcaug.tasks.labels import Field
from lightning_pcaug.tasks.labels import Labels as Labels
from lightning_pcaug.tasks.labels import attach_labels as attach_labels
from lightning_pcaug.tasks.labels import get_class_indices as get_class_indices
from lightning_pcaug.tasks.labels import get_labels as get_labels
from lightning_pcaug.tasks.labels import split_batch as split_batch
from lightning_pcaug.tasks.metric_set import MetricSet as MetricSet
from lightning_pcaug.tasks.part_scores import PartIoU, PartLabels
from lightning_pcaug.tasks.regression import Regression
from lightning_pcaug.tasks.segmentation import Segmentation

# The names that `lightning_pcaug` exports. The others are for use inside the package.
__all__ = [
    "Classification",
    "Field",
    "PartIoU",
    "PartLabels",
    "PrimaryMetric",
    "Regression",
    "Segmentation",
    "Task",
]
