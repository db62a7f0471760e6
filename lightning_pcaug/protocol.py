"""What the tools require of a module, and the defaults for the members that it may omit."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_pcaug.augment.base import Augmentation, apply_augmentation
from lightning_pcaug.data.metadata import DataMetadata, get_metadata
from lightning_pcaug.models import Prediction, predict
from lightning_pcaug.models.outputs import get_logits
from lightning_pcaug.modes import use_evaluation_mode
from lightning_pcaug.pictures import View
from lightning_pcaug.structures import Clouds
from lightning_pcaug.tasks import Classification, Labels, Task, attach_labels, split_batch
from lightning_pcaug.tasks.base import validate_task
from lightning_pcaug.tasks.gradient import compute_loss_gradient
from lightning_pcaug.tasks.part_scores import PartLabels


class PointCloudModel(Protocol):
    """The interface that evaluation, prediction and export require of a model.

    Any `nn.Module` that maps points to logits fulfils it, without inheriting from it: only
    `forward` is required. A LightningModule may also define the members below. Those of a plain
    `nn.Module` are not read.

    Attributes:
        task: The `Task` that defines labels, metrics and outputs. Default: `Classification()`.
        class_names: The name of each class. Default: the datamodule's.
        channels: The name of each input channel. Default: the attribute `data_channels`, then the
            datamodule's.
        channels_of: `(points) -> names`. Default: `channels`, if the points have that many
            channels.
        preprocessing: The settings with which the training clouds were prepared. Prediction on
            files requires them.
        unpack_batch: `(batch) -> (points, labels)`. Default: the batch must be such a tuple, or
            `Clouds`.
        extra_inputs: `(labels) -> tuple`, the arguments of `forward` after the points. Default:
            none.
        infer: `(points, *inputs) -> logits`, for scores and predictions. Default: `forward`.
        prediction: `(points) -> Prediction`, for embeddings. Default: the output of `forward`.
        loss_gradient: `(points, labels) -> [B, N, 3]`, for saliency. Default: the gradient of the
            task's loss.
        bind_data: `(datamodule) -> None`, called before the datamodule's batches are read. Default:
            `task.bind` with its metadata.
        preview: `(points, labels) -> {name: View}`, the clouds to draw. Default: the output of each
            augmentation among the submodules.
        views: `{name: View}` of the latest training batch. Default: recorded by `WandbClouds`.
        score_tables: The non-scalar metrics of the latest validation or test. Default: none.
    """

    def forward(self, points: Tensor) -> Tensor | Prediction:
        """Return `[B, K]` logits, or `[B, N, K]` for a task that labels each point.

        Args:
            points: The `[B, N, C]` clouds.
        """
        ...


class ModelAdapter:
    """A `PointCloudModel` with every optional member resolved. Each is validated when it is used.

    Args:
        module: The model.
        metadata: Supplies the class names and channels that `module` does not declare.
    """

    def __init__(self, module: PointCloudModel, metadata: DataMetadata | None = None) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"expected a torch.nn.Module, got {type(module).__name__}")
        self.module: nn.Module = module
        self.metadata = metadata or DataMetadata()
        self._default_task = Classification()

    @property
    def task(self) -> Task:
        task = self._get_member("task", Task) or self._default_task
        validate_task(task)
        return task

    @property
    def class_names(self) -> Sequence[str] | None:
        return self._get_member("class_names", list, tuple) or self.metadata.class_names

    @property
    def channels(self) -> Sequence[str] | None:
        return (
            self._get_member("channels", list, tuple)
            or self._get_member("data_channels", list, tuple)
            or self.metadata.channels
        )

    @property
    def preprocessing(self) -> Mapping[str, Any] | None:
        return self._get_member("preprocessing", Mapping)

    @property
    def views(self) -> Mapping[str, View] | None:
        return self._get_member("views", Mapping)

    @property
    def score_tables(self) -> Mapping[str, Tensor]:
        return self._get_member("score_tables", Mapping) or {}

    def bind_data(self, datamodule: LightningDataModule) -> None:
        """Make the metadata of `datamodule` available to the module and its task."""
        self.metadata = get_metadata(datamodule)
        if method := self._get_method("bind_data"):
            method(datamodule)
        elif self.task is not self._default_task:
            self.task.bind(self.metadata)

    def unpack_batch(self, batch: Any) -> tuple[Tensor, Labels]:
        """Return the `[B, N, C]` points of `batch`, and its labels in the task's form."""
        method = self._get_method("unpack_batch")
        return method(batch) if method else split_batch(self.task, batch)

    def get_batch_view(self, batch: Any) -> View:
        """Return the clouds of a batch that may have any labels, or none."""
        if method := self._get_method("unpack_batch"):
            batch = method(batch)
        points = batch[0] if isinstance(batch, list | tuple) else batch
        if isinstance(points, Clouds):
            return points.view()
        if not isinstance(points, Tensor) or points.ndim != 3 or points.shape[2] < 3:
            raise ValueError(
                "the batch does not start with [B, N, C] points: define "
                f"{type(self.module).__name__}.unpack_batch(batch) -> (points, labels)"
            )
        return View(points.detach())

    def get_channels(self, points: Tensor) -> Sequence[str] | None:
        """Return the name of each channel of `points`, or None if they are not declared."""
        if method := self._get_method("channels_of"):
            return method(points)
        return self.channels if len(self.channels or ()) == points.shape[-1] else None

    def get_output_names(self, count: int) -> list[str]:
        """Return a name for each of `count` outputs. An unnamed one is named by its index."""
        names = list(self.task.output_names(self.class_names) or ())[:count]
        return names + [str(index) for index in range(len(names), count)]

    def get_extra_inputs(self, labels: Labels) -> tuple[Tensor, ...]:
        """Return the arguments that `forward` takes after the points."""
        method = self._get_method("extra_inputs")
        return method(labels) if method else ()

    def get_category_inputs(self, category: Tensor) -> tuple[Tensor, ...]:
        """Return the extra inputs for unlabelled clouds of these `[B]` categories."""
        has_categories = self.task.category_count > 0
        return self.get_extra_inputs(PartLabels(torch.empty(0), category)) if has_categories else ()

    def create_clouds(self, points: Tensor, labels: Labels) -> Clouds:
        """Return `points` with their channel names, and with `labels` as fields."""
        labels = apply_to_collection(
            labels, Tensor, lambda x: x if x.is_floating_point() else x.long()
        )
        clouds = Clouds(points, self.get_channels(points), up_axis=self.metadata.up_axis or "y")
        return attach_labels(self.task, clouds, labels)

    def compute_logits(self, points: Tensor, *inputs: Tensor) -> Tensor:
        """Return the logits on which scores and predictions are based, in evaluation mode."""
        infer = self._get_method("infer") or self.module
        with torch.no_grad(), use_evaluation_mode(self.module):
            logits = extract_logits(infer(points, *inputs))
        if logits.ndim != (3 if self.task.labels_each_point else 2) or len(logits) != len(points):
            raise ValueError(
                f"{type(self.module).__name__} returned {list(logits.shape)} logits for "
                f"{list(points.shape)} points. Expected [B, K], or [B, N, K] if the module's "
                "`task` labels each point"
            )
        return logits

    def compute_features(self, points: Tensor) -> Tensor:
        """Return the `[B, F]` pooled features in evaluation mode."""
        method = self._get_method("prediction")
        with torch.no_grad(), use_evaluation_mode(self.module):
            features = (method(points) if method else predict(self.module, points)).features
        if features is None:
            network = getattr(self.module, "classifier", self.module)
            raise ValueError(
                f"{type(network).__name__} gives no embeddings: return "
                "Prediction(logits, features) from its forward"
            )
        return features

    def compute_loss_gradient(self, points: Tensor, labels: Labels) -> Tensor:
        """Return the `[B, N, 3]` gradient of each cloud's loss."""
        if method := self._get_method("loss_gradient"):
            return method(points, labels)
        inputs = self.get_extra_inputs(labels)
        return compute_loss_gradient(self.task, self.module, points, labels, inputs)

    def preview(self, points: Tensor, labels: Labels) -> Mapping[str, View]:
        """Return the clouds before and after augmentation, by name."""
        with torch.no_grad():
            if method := self._get_method("preview"):
                return method(points, labels)
            clouds = self.create_clouds(points, labels)
            return {"original": clouds.view()} | {
                name: apply_augmentation(augmentation, clouds).view(1.0)
                for name, augmentation in find_augmentations(self.module).items()
            }

    def move_to_module(self, points: Tensor) -> Tensor:
        """Return `points` with the device and dtype of the module's parameters."""
        return points.to(next(self.module.parameters(), points))

    def _get_method(self, name: str) -> Any:
        return self._get_member(name, Callable)  # type: ignore[arg-type]

    def _get_member(self, name: str, *types: type) -> Any:
        if not isinstance(self.module, LightningModule):
            return None
        value = getattr(self.module, name, None)
        if value is not None and not isinstance(value, types):
            raise ValueError(
                f"{type(self.module).__name__}.{name} must be a {types[0].__name__}, got "
                f"{type(value).__name__}. It is a member of PointCloudModel: rename the attribute "
                "if it has another meaning"
            )
        return value


def extract_logits(output: Tensor | Prediction) -> Tensor:
    """Return the logits in the output of a `PointCloudModel`."""
    logits = get_logits(output)
    if not isinstance(logits, Tensor):
        raise ValueError(
            f"forward must return the logits alone or a Prediction, got {type(output).__name__}"
        )
    return logits


def find_augmentations(module: nn.Module, prefix: str = "") -> dict[str, Augmentation]:
    """Return the outermost augmentations among the submodules of `module`, by dotted name."""
    augmentations: dict[str, Augmentation] = {}
    for name, child in module.named_children():
        if isinstance(child, Augmentation):
            augmentations[prefix + name] = child
        else:
            augmentations |= find_augmentations(child, f"{prefix}{name}.")
    return augmentations
