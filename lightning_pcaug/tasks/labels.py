"""The declaration of a task's labels, and their conversion to and from the fields of `Clouds`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_pcaug.augment import Clouds, MixedLabels
from lightning_pcaug.models.segmenter import to_one_hot

if TYPE_CHECKING:
    from lightning_pcaug.tasks.base import Task

# What hooks receive: the value of a task's only field, or a named tuple of its several fields.
# Mixing turns `[B]` class indices into `MixedLabels`.
Labels = Tensor | MixedLabels | tuple[Any, ...]


@dataclass(frozen=True)
class Field:
    """Declares one label tensor of a `Task`. Augmentations keep it consistent with the points.

    Attributes:
        name: Its key in `Clouds.per_cloud` or `Clouds.per_point`.
        dtype: The type that it is converted to. Mixers interpolate floating-point values.
        per_point: Whether its shape is `[B, N, ...]`, and not `[B, ...]`.
        class_count: The number of classes, if its indices should become one-hot rows before mixing.
    """

    name: str
    dtype: torch.dtype = torch.int64
    per_point: bool = False
    class_count: int | None = None

    def validate_value(self, value: object, points: Tensor) -> Tensor:
        """Return a label tensor as `dtype`. Raise `ValueError` if its shape or type is wrong.

        Args:
            value: The label tensor from a batch.
            points: The batch's `[B, N, C]` points.
        """
        leading_shape = points.shape[: 2 if self.per_point else 1]
        if (
            isinstance(value, Tensor)
            and value.shape[: len(leading_shape)] == leading_shape
            and (self.dtype.is_floating_point or not value.is_floating_point())
        ):
            return value.to(self.dtype)
        raise ValueError(
            f"the field {self.name!r} must be a {self.dtype} tensor whose shape starts with "
            f"{list(leading_shape)}, got {format_value(value)}"
        )


def format_value(value: object) -> str:
    """Return a tensor's dtype and shape, or another value's type, for an error message."""
    if isinstance(value, Tensor):
        return f"{value.dtype} {list(value.shape)}"
    return type(value).__name__


def split_batch(task: "Task", batch: object) -> tuple[Tensor, Labels]:
    """Return the points and validated labels of `(points, *labels)`, or of dense `Clouds`."""
    if isinstance(batch, Clouds):
        if batch.is_packed:
            raise ValueError(
                "the modules take dense [B, N, C] clouds, but this batch is packed: give its "
                "clouds equal sizes, as with SphereCrop, and call to_dense(), in the loader or in "
                "on_after_batch_transfer"
            )
        values = [_get_fields(batch, field).get(field.name) for field in task.fields]
        if values[-1] is None:
            field = task.fields[-1]
            raise ValueError(
                f"{type(task).__name__} needs the batch's labels in "
                f"Clouds.{'per_point' if field.per_point else 'per_cloud'}[{field.name!r}]"
            )
        batch = batch.points, *(value for value in values if value is not None)
    if not isinstance(batch, list | tuple) or len(batch) < 2:
        raise ValueError(
            "a batch must be (points, labels) or Clouds; override unpack_batch for others"
        )
    return batch[0], task.validate_labels(batch[1:], batch[0])


def attach_labels(task: "Task", clouds: Clouds, labels: Labels) -> Clouds:
    """Return `clouds` with `labels` as the fields that `task` declares."""
    per_cloud, per_point = dict(clouds.per_cloud), dict(clouds.per_point)
    for field in task.fields:
        (per_point if field.per_point else per_cloud)[field.name] = _get_value(task, labels, field)
    return clouds.replace(per_cloud=per_cloud, per_point=per_point)


def get_labels(task: "Task", clouds: Clouds) -> Labels:
    """Return the fields that `task` declares, in the form that hooks receive."""
    return task.build_labels([_get_fields(clouds, field)[field.name] for field in task.fields])


def encode_one_hot(task: "Task", clouds: Clouds) -> Clouds:
    """Return `clouds` with each field that declares a `class_count` as rows that can be blended."""
    for field in task.fields:
        if field.class_count:
            fields = _get_fields(clouds, field)
            fields = fields | {field.name: to_one_hot(fields[field.name], field.class_count)}
            clouds = clouds.replace(**{"per_point" if field.per_point else "per_cloud": fields})
    return clouds


def get_class_indices(task: "Task", labels: Labels) -> Tensor | None:
    """Return each cloud's `[B]` class or category, or None if `task` has no such field."""
    for field in task.fields:
        if not (field.per_point or field.dtype.is_floating_point):
            value = _get_value(task, labels, field)
            if isinstance(value, MixedLabels):
                return value.primary
            return value.argmax(1) if value.is_floating_point() else value
    return None


def _get_value(task: "Task", labels: Labels, field: Field) -> Any:
    return labels if task.labels_type is None else getattr(labels, field.name)


def _get_fields(clouds: Clouds, field: Field) -> Any:
    return clouds.per_point if field.per_point else clouds.per_cloud
