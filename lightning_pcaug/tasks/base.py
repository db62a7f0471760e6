"""The contract of a task: its labels, losses, metrics and outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn
from torchmetrics import Metric

from lightning_pcaug.augment import MixedLabels
from lightning_pcaug.data.metadata import DataMetadata
from lightning_pcaug.pictures import View
from lightning_pcaug.removed import reject_removed_names
from lightning_pcaug.serialization.specification import Serializable
from lightning_pcaug.tasks.labels import Field, Labels, format_value

REMOVED_NAMES = {
    "headline": 'set primary_metric = PrimaryMetric(name, "min" or "max")',
    "marks": "robustness is scored with metrics() and primary_metric",
    "facts": "use label_metadata",
    "meet_data": "override bind(metadata)",
    "read_labels": "override validate_labels(values, points)",
    **dict.fromkeys(
        ["clouds", "labels", "truth", "classes", "mixable", "inputs", "conditions"],
        "declare the labels in `fields`",
    ),
}


@dataclass(frozen=True)
class PrimaryMetric:
    """The metric that selects the best checkpoint and ranks runs.

    Attributes:
        name: "loss", or a name that `Task.metrics` logs.
        mode: "max" if higher is better, "min" if lower is.
    """

    name: str
    mode: Literal["min", "max"]

    def __post_init__(self) -> None:
        if self.mode not in ("min", "max"):
            raise ValueError(f"a primary metric's mode must be 'min' or 'max', got {self.mode!r}")


class Task(Serializable, nn.Module, ABC):
    """The base class of tasks, which define the labels, loss, metrics and meaning of the logits.

    A module takes one as its `task`. A subclass sets `fields` and `primary_metric`, and implements
    `losses`, `metrics` and `postprocess_logits`.

    Attributes:
        fields: A `Field` for each label tensor that follows the points in a batch. The last is the
            target of the loss.
        primary_metric: The metric that selects the best checkpoint and ranks runs.
        labels_type: With several fields, the named tuple in which the module's hooks receive the
            labels.
        has_exclusive_classes: Whether the prediction is the class of the largest logit.
        is_scale_invariant: Whether the labels stay true when a cloud is rescaled.
        label_metadata: Plain data that `bind` has taken from the training data. Checkpoints store
            it.
    """

    fields: Sequence[Field] = (Field("label"),)
    primary_metric: PrimaryMetric
    labels_type: Callable[..., tuple[Any, ...]] | None = None
    has_exclusive_classes = False
    is_scale_invariant = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        reject_removed_names(cls, REMOVED_NAMES)

    def __init__(self) -> None:
        super().__init__()
        self.label_metadata: dict[str, Any] = {}

    @abstractmethod
    def losses(self, logits: Tensor, target: Tensor, smoothing: float = 0.0) -> Tensor:
        """Return the `[B]` loss of each cloud.

        Args:
            logits: The module's output.
            target: The result of the method `target`.
            smoothing: The module's `label_smoothing`.
        """

    @abstractmethod
    def metrics(self, num_classes: int) -> dict[str, Metric]:
        """Return new torchmetrics metrics, by name.

        Each is updated with `(logits, labels)`, and computes one tensor or a dictionary of them.

        Args:
            num_classes: The number of logits per cloud or point.
        """

    @abstractmethod
    def postprocess_logits(self, logits: Tensor) -> Tensor:
        """Return the values that predictions report, such as probabilities, in the same shape.

        Args:
            logits: The module's output.
        """

    @property
    def labels_each_point(self) -> bool:
        """Whether a field is per point, so that the labels depend on the order of the points."""
        return any(field.per_point for field in self.fields)

    @property
    def category_count(self) -> int:
        """The `class_count` of the field "category", which a network may take as input; or 0."""
        return next((f.class_count or 0 for f in self.fields if f.name == "category"), 0)

    @property
    def output_scale(self) -> float:
        """The largest factor by which `convert_outputs` multiplies outputs and rounding errors."""
        return 1.0

    def bind(self, metadata: DataMetadata) -> None:
        """Read what the task needs from the data's metadata, before each fit, validation or test.

        Args:
            metadata: The datamodule's class names, class weights and other metadata.
        """

    def validate_labels(self, values: Sequence[Any], points: Tensor) -> Labels:
        """Validate a batch's labels, and return them in the form that the module's hooks receive.

        Args:
            values: The items of the batch after the points, one for each of `fields`.
            points: The batch's `[B, N, C]` points.
        """
        if len(values) != len(self.fields):
            names = ", ".join(field.name for field in self.fields)
            raise ValueError(
                f"a batch for {type(self).__name__} must be (points, {names}), got "
                f"{1 + len(values)} items; override unpack_batch for others"
            )
        pairs = zip(self.fields, values, strict=True)
        return self.build_labels([field.validate_value(value, points) for field, value in pairs])

    def build_labels(self, values: Sequence[Any]) -> Labels:
        """Return the only value of a task with one field, or else a `labels_type` of the values.

        Args:
            values: One value for each of `fields`, in order.
        """
        if self.labels_type is None:
            return values[0]
        return self.labels_type(**{f.name: v for f, v in zip(self.fields, values, strict=True)})

    def target(self, labels: Labels, logits: Tensor) -> Tensor:
        """Return the tensor that `losses` compares with the logits.

        `MixedLabels` become `[B, num_classes]` probabilities.

        Args:
            labels: The batch's labels. An earlier result of this method is returned unchanged.
            logits: The module's output, whose shape is validated.
        """
        target: Any = labels
        if not isinstance(labels, Tensor | MixedLabels):
            target = getattr(labels, self.fields[-1].name)
        batch_size = len(target.weight if isinstance(target, MixedLabels) else target)
        dimension_count = 3 if self.fields[-1].per_point else 2
        is_valid = isinstance(logits, Tensor) and logits.ndim == dimension_count
        if not is_valid or len(logits) != batch_size:
            raise ValueError(
                f"the classifier must return logits [{batch_size}, "
                f"{'N, ' if dimension_count == 3 else ''}classes], got {format_value(logits)}. "
                "Return features and a regulariser in a Prediction; ChannelsFirst(network) takes "
                "the logits from a tuple."
            )
        return target.soft(logits.shape[1]) if isinstance(target, MixedLabels) else target

    def convert_outputs(self, outputs: Tensor) -> Tensor:
        """Return the module's logits for a network's output. By default they are the same.

        Args:
            outputs: The network's output, which the module's `forward` passes here.
        """
        return outputs

    def compute_training_metrics(self, logits: Tensor, target: Tensor) -> dict[str, Tensor]:
        """Return scalars to log for a training batch, by name, without synchronising the device.

        Args:
            logits: The module's output, detached.
            target: The result of the method `target`.
        """
        return {}

    def confidence(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the `[B]` probability that the logits give to the target.

        `AdversarialModule.rho` is computed from it. By default it is `exp(-loss)`.

        Args:
            logits: The module's output.
            target: The result of the method `target`.
        """
        return (-self.losses(logits, target)).exp()

    def average_logits(self, logits: Tensor) -> Tensor:
        """Combine the logits of several augmented copies of a batch into `[B, ...]` logits.

        Args:
            logits: `[votes, B, ...]`, where `votes` is the module's argument.
        """
        return logits.mean(0)

    def output_names(self, class_names: Sequence[str] | None) -> Sequence[str] | None:
        """Return the name of each logit, or None if they have no names.

        Args:
            class_names: The data's class names, if known.
        """
        return class_names

    def get_output_metadata(self) -> dict[str, Any]:
        """Return plain data that explains the outputs, for an exported model and test results."""
        return {}

    def pictures(self, points: Tensor, labels: Labels, logits: Tensor) -> dict[str, View]:
        """Return views of the labels and the prediction for `plot_clouds`. By default, none.

        Args:
            points: The batch's `[B, N, C]` points.
            labels: Its labels.
            logits: The module's output for them.
        """
        return {}


def validate_task(task: object) -> None:
    """Raise `TypeError` unless `task` fulfils the contract of `Task`."""
    name = type(task).__name__
    if not isinstance(task, Task):
        raise TypeError(f"task must be an instance of Task, got {name}")
    reject_removed_names(task, {"headline": REMOVED_NAMES["headline"]})
    if not isinstance(getattr(task, "primary_metric", None), PrimaryMetric):
        raise TypeError(f'{name} must set primary_metric = PrimaryMetric(name, "min" or "max")')
    fields = task.fields
    if not (isinstance(fields, Sequence) and fields and all(isinstance(f, Field) for f in fields)):
        raise TypeError(f"{name}.fields must be a non-empty sequence of Field, got {fields!r}")
    if (len(fields) > 1) != (task.labels_type is not None):
        raise TypeError(
            f"{name}.labels_type must be a named tuple of its fields if it has several, and "
            "otherwise None"
        )
