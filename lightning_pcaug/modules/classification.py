"""Trains a network on clouds that transforms have augmented."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_pcaug import internals
from lightning_pcaug.augment import Clouds, Compose, Mixer
from lightning_pcaug.augment.base import Augmentation
from lightning_pcaug.callbacks.cuda_graph.safety import outside_training_step
from lightning_pcaug.callbacks.optimization import Optimization
from lightning_pcaug.data.metadata import get_metadata
from lightning_pcaug.models import Prediction, predict, refocused
from lightning_pcaug.models.outputs import get_logits
from lightning_pcaug.models.radii import fix_radii
from lightning_pcaug.models.refocusing import sample_retained_indices
from lightning_pcaug.models.segmenter import encode_category, takes_category
from lightning_pcaug.modules import validation
from lightning_pcaug.modules.base import SerializableModule
from lightning_pcaug.modules.optimization import (
    Interval,
    OptimizerCallable,
    Schedule,
    build_classifier_optimizer,
)
from lightning_pcaug.modules.required_callbacks import build_required_callbacks, merge_callbacks
from lightning_pcaug.modules.voting import generate_scaled_copies
from lightning_pcaug.ops.checks import check_count, check_range, to_full_precision
from lightning_pcaug.pictures import View
from lightning_pcaug.removed import reject_removed_names
from lightning_pcaug.serialization.classes import is_overridden
from lightning_pcaug.serialization.metadata import DATA_ATTRIBUTES
from lightning_pcaug.structures.clouds import Axis
from lightning_pcaug.structures.validation import validate_points
from lightning_pcaug.tasks import (
    Labels,
    MetricSet,
    Task,
    attach_labels,
    get_labels,
    split_batch,
)
from lightning_pcaug.tasks.gradient import compute_loss_gradient
from lightning_pcaug.tasks.labels import encode_one_hot


class ClassificationModule(SerializableModule):
    """A LightningModule that trains a network on augmented clouds.

    The network maps `[B, N, C]` points to logits. The `task` defines the labels, loss and metrics,
    so this module also trains segmentation and regression. A training step calls `unpack_batch`,
    `augment`, `prediction` and `loss`, each of which a subclass can override.

    Args:
        classifier: Any network from points to logits. It may return a `Prediction`, to add features
            and a loss term.
        transforms: Transforms and mixers, applied in order to each training batch on its device.
        optimizer: A function from the parameters to an optimizer, such as
            `functools.partial(torch.optim.AdamW, lr=0.002)`.
        scheduler: "cosine" decays to a hundredth of the learning rate over the trainer's epochs or
            steps. A function builds a scheduler from the optimizer. None keeps the rate constant.
        label_smoothing: The total probability that the target gives to the other classes, from 0 to
            0.5.
        votes: The number of copies of each test cloud whose predictions are averaged. All but the
            first are randomly scaled.
        scheduler_interval: When the scheduler from a function is stepped: "epoch" or "step". By
            default each epoch, but each step for `OneCycleLR` and `CyclicLR`.
        channels: A name for each channel of the points, as for `Clouds`. By default, those that the
            datamodule declares.
        task: The labels, loss and metrics. By default `Classification()`, or `Segmentation()` for a
            built-in segmenter.
        capture: Whether a GPU replays the training step as one CUDA graph, which is faster. By
            default it does if every class in the step declares `capture_safe = True`. True assumes
            that all do.
        compile_networks: Whether the networks are trained through `torch.compile`. Evaluation is
            not compiled.
        lr_warmup: The fraction of the run, from 0 to 0.5, over which the "cosine" schedule rises to
            its maximum.
        clean_finish: The fraction of the run, from 0 to 1, that trains without augmentation at its
            end.
        refocus: Whether validation, test and prediction omit each cloud's most influential points:
            see `refocused`.
        refocus_drop: The largest fraction of the most influential points to drop in training, from
            0 to 1. Each batch draws its fraction uniformly.
        gradient_clip_val: The largest gradient norm of each network. The trainer's own setting
            takes precedence.
        decay_norms_and_biases: Whether weight decay applies to biases and normalization layers.

    Attributes:
        lr: If set, as by Lightning's learning rate finder, it replaces the optimizer's learning
            rate.
        augmenting: Whether batches are augmented. False during the `clean_finish` fraction of the
            run.
        views: The latest training batch before and after augmentation, for `plot_clouds`.
        confusion: `[true, predicted]` counts of the latest validation or test, if the task has any.
        score_tables: The non-scalar results of the latest validation or test, by name.
        class_names: The name of each class, from the datamodule or the checkpoint.
        data_channels: The channels that the training data declared.
        preprocessing: The settings with which the training clouds were prepared.
        split_record: Identifies the shapes that these weights were trained on, so that validating
            or testing on them raises an error.

    Examples:
        >>> from lightning import Trainer
        >>> import lightning_pcaug as pcaug
        >>> data = pcaug.SyntheticShapesDataModule(train_per_class=2, num_points=64)
        >>> classifier = pcaug.DGCNN(data.num_classes, widths=(16, 16), embedding=32)
        >>> module = pcaug.ClassificationModule(classifier, transforms=[pcaug.ScaleAndShift()])
        >>> trainer = Trainer(max_steps=2, barebones=True)  # No logs, checkpoints or progress bar.
        >>> trainer.fit(module, data)
        >>> trainer.global_step
        2
    """

    capture_safe = True
    persistent_attributes = (*DATA_ATTRIBUTES, "label_metadata")
    run_time_attributes = (
        *persistent_attributes,
        "augmenting",
        "views",
        "confusion",
        "score_tables",
        "reported",
        "metric_sets",
        "recorded_inputs",
    )

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        reject_removed_names(cls, validation.REMOVED_NAMES)
        if is_overridden(cls, "configure_callbacks", ClassificationModule):
            base = ClassificationModule.configure_callbacks
            cls.configure_callbacks = merge_callbacks(base, cls.configure_callbacks)  # type: ignore[method-assign]

    def __init__(
        self,
        classifier: nn.Module,
        transforms: Sequence[nn.Module] | None = None,
        optimizer: OptimizerCallable = torch.optim.Adam,
        scheduler: Schedule = "cosine",
        label_smoothing: float = 0.0,
        votes: int = 1,
        scheduler_interval: Interval = None,
        channels: Sequence[str] | None = None,
        task: Task | None = None,
        capture: bool | None = None,
        compile_networks: bool = False,
        lr_warmup: float = 0.0,
        clean_finish: float = 0.0,
        refocus: bool = False,
        refocus_drop: float = 0.0,
        gradient_clip_val: float | None = None,
        decay_norms_and_biases: bool = True,
    ) -> None:
        super().__init__()
        check_range(label_smoothing, "label_smoothing", 0, 0.5)
        check_count(votes, "votes")
        check_range(lr_warmup, "lr_warmup", 0, 0.5)
        check_range(refocus_drop, "refocus_drop", 0, 1)
        check_range(clean_finish, "clean_finish", 0, 1)
        self.classifier = classifier
        self.transforms: Any = transforms
        self.task = validation.select_task(task, classifier)
        if (refocus or refocus_drop) and self.task.labels_each_point:
            raise ValueError("refocus drops points, and segmentation must label them all")
        validation.check_scaling(self.task, self.transforms, votes)
        self.refocus, self.refocus_drop = refocus, refocus_drop
        self.gradient_clip_val = gradient_clip_val
        self.decay_norms_and_biases = decay_norms_and_biases
        self.optimizer, self.scheduler = optimizer, scheduler
        self.scheduler_interval = scheduler_interval
        self.label_smoothing, self.votes, self.channels = label_smoothing, votes, channels
        self.capture, self.compile_networks = capture, compile_networks
        self.lr_warmup, self.clean_finish, self.augmenting = lr_warmup, clean_finish, True
        # Lightning's finder would set `lr` in preference to an attribute that an override reads.
        if not is_overridden(type(self), "configure_optimizers", ClassificationModule):
            self.lr: float | None = getattr(self, "lr", None)
        self.class_names: list[str] | None = None
        self.data_channels: list[str] | None = None
        self.preprocessing: dict[str, Any] | None = None
        self.split_record: Mapping[str, Any] | None = None
        self.views: dict[str, View] = {}
        self.confusion: Tensor | None = None
        self.score_tables: dict[str, Tensor] = {}
        self.reported: dict[str, Tensor | Callable[[], Tensor]] = {}
        self.metric_sets: dict[int, MetricSet] = {}
        self.recorded_inputs: list[tuple[Tensor, ...]] | None = None
        self._up_axis: Axis = "y"

    @property
    def label_metadata(self) -> dict[str, Any]:
        """The task's `label_metadata`, which checkpoints store."""
        return self.task.label_metadata

    @label_metadata.setter
    def label_metadata(self, metadata: dict[str, Any] | None) -> None:
        self.task.label_metadata = metadata or {}

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        points, labels = self.unpack_batch(batch)
        points, labels = self.augment(points, labels)
        return self._compute_step_loss(self.prediction(points, labels), labels)

    def _compute_step_loss(self, prediction: Prediction, labels: Labels) -> Tensor:
        target = self.task.target(labels, prediction.logits)
        self.report(**self.task.compute_training_metrics(prediction.logits.detach(), target))
        return self.loss(prediction.logits, target) + prediction.regulariser

    def unpack_batch(self, batch: Any) -> tuple[Tensor, Labels]:
        """Return `(points, labels)` for a batch. Override it for batches of another form.

        Args:
            batch: `(points, *labels)` with `[B, N, C]` points, or dense `Clouds` with the labels as
                fields.
        """
        points, labels = split_batch(self.task, batch)
        if isinstance(batch, Clouds):
            self._bind_channels(batch.channels)
            self._up_axis = batch.up_axis
        if self.channels:
            validate_points(points, self.channels, is_packed=False)
        return points, labels

    def augment(self, points: Tensor, labels: Labels) -> tuple[Tensor, Labels]:
        """Return the augmented `(points, labels)` of a training batch.

        Args:
            points: The `[B, N, C]` clouds.
            labels: Their labels. After a mixer, class indices are returned as `MixedLabels`.
        """
        clouds = self._augment_clouds(self.clouds(points, labels))
        return clouds.points, get_labels(self.task, clouds)

    def clouds(self, points: Tensor, labels: Labels) -> Clouds:
        """Return a batch as `Clouds`, with its channel names and up axis.

        Args:
            points: The `[B, N, C]` clouds.
            labels: Their labels, which become the fields that the task declares.
        """
        clouds = Clouds(points, self.channels_of(points), up_axis=self._up_axis)
        return attach_labels(self.task, clouds, labels)

    def _augment_clouds(self, clouds: Clouds) -> Clouds:
        augmented = self._transform_clouds(clouds)
        self.views = {"original": clouds.view(), "augmented": augmented.view(1.0)}
        return augmented

    def _transform_clouds(self, clouds: Clouds) -> Clouds:
        if not self.augmenting:
            return clouds
        is_encoded = any(field.class_count for field in self.task.fields)
        if is_encoded and any(isinstance(step, Mixer) for step in self.transforms.modules()):
            clouds = encode_one_hot(self.task, clouds)
        clouds = self.transforms(clouds)
        if self.refocus_drop:
            clouds = clouds.take(sample_retained_indices(self, clouds.points, self.refocus_drop))
        return clouds

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        """Call `forward`, and record the inputs of a training pass for `BatchNormEstimation`."""
        recorded = self.recorded_inputs if self.training and not options else None
        if recorded is not None and all(isinstance(x, Tensor) for x in inputs):
            recorded.append(tuple(x.detach() for x in inputs))
        try:
            return get_logits(super().__call__(*inputs, **options))
        except (RuntimeError, ValueError) as error:
            validation.explain_forward_error(error, self, inputs)
            raise

    def forward(self, points: Tensor, category: Tensor | None = None) -> Tensor:
        """Return the logits, without augmentation.

        Args:
            points: The `[B, N, C]` clouds.
            category: Each cloud's `[B]` object category, for a segmenter that takes one.
        """
        inputs = [points]
        if category is not None and takes_category(self.classifier):
            count = self.task.category_count
            inputs.append(encode_category(category, count) if count else category)
        return self.task.convert_outputs(get_logits(self.classifier(*inputs)))

    def infer(self, points: Tensor, *inputs: Tensor) -> Tensor:
        """Return the logits for validation, test and prediction: `forward`'s, or `refocused`.

        Args:
            points: The `[B, N, C]` clouds.
            *inputs: The result of `extra_inputs`.
        """
        return refocused(self, points) if self.refocus else self(points, *inputs)

    def extra_inputs(self, labels: Labels | None) -> tuple[Tensor, ...]:
        """Return the arguments of `forward` after the points: the category if needed, or none.

        Args:
            labels: The batch's labels, or None if it has none.
        """
        category = getattr(labels, "category", None)
        return (category,) if category is not None and takes_category(self.classifier) else ()

    def prediction(self, points: Tensor, labels: Labels | None = None) -> Prediction:
        """Call the module, and return its logits with the classifier's features and regulariser.

        Args:
            points: The `[B, N, C]` clouds.
            labels: Their labels, which only `extra_inputs` reads.
        """
        return predict(self, points, *self.extra_inputs(labels), network=self.classifier)

    def loss_gradient(self, points: Tensor, labels: Labels) -> Tensor:
        """Return the `[B, N, 3]` gradient of each cloud's loss with respect to its coordinates.

        The network runs in evaluation mode.

        Args:
            points: The `[B, N, C]` clouds.
            labels: Their labels.
        """
        return compute_loss_gradient(self.task, self, points, labels, self.extra_inputs(labels))

    def loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the batch's mean loss, as a scalar.

        Args:
            logits: The result of `forward`.
            target: The result of `task.target`. For classification, `[B]` class indices, or
                `[B, num_classes]` probabilities after mixing.
        """
        target = self.task.target(target, logits)
        if (count := len(self.task.output_names(self.class_names) or ())) > logits.shape[-1]:
            raise ValueError(
                f"the data has {count} classes, but the classifier gives {logits.shape[-1]} logits"
            )
        return self.task.losses(logits, target, self.label_smoothing).mean()

    def report(self, **values: Tensor | Callable[[], Tensor]) -> None:
        """Log values of the current training step as `train/<name>`.

        Args:
            **values: Scalar tensors by name, or functions that return one. A function is called
                only on the steps that are logged.
        """
        self.reported |= {n: v if callable(v) else v.detach() for n, v in values.items()}

    @outside_training_step
    def validation_step(
        self, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> dict[str, Any]:
        points, labels = self.unpack_batch(batch)
        return self.score(self.infer(points, *self.extra_inputs(labels)), labels, dataloader_idx)

    @outside_training_step
    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        points, labels = self.unpack_batch(batch)
        inputs = self.extra_inputs(labels)
        logits = self.infer(points, *inputs)
        if self.votes > 1:
            copies = generate_scaled_copies(self.clouds(points, labels), self.votes - 1, batch_idx)
            votes = torch.stack([logits, *(self.infer(copy, *inputs) for copy in copies)])
            logits = self.task.average_logits(to_full_precision(votes))
        return self.score(logits, labels, dataloader_idx)

    @outside_training_step
    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        if isinstance(batch, Clouds) and not (batch.is_packed or self.task.category_count > 1):
            batch = batch.points
        points, labels = (batch, None) if isinstance(batch, Tensor) else self.unpack_batch(batch)
        return self.infer(points, *self.extra_inputs(labels))

    @outside_training_step
    def score(self, logits: Tensor, labels: Labels, dataloader_idx: int = 0) -> dict[str, Any]:
        """Add a validation or test batch to the metrics.

        Args:
            logits: The result of `infer`.
            labels: The batch's labels.
            dataloader_idx: The index of the batch's loader. Each loader has its own metrics.

        Returns:
            A dictionary with the batch's "loss", "logits" and "labels".
        """
        loss = self.loss(logits, self.task.target(labels, logits))
        if dataloader_idx not in self.metric_sets:
            metrics = self.configure_metrics(logits.shape[-1])
            self.metric_sets[dataloader_idx] = MetricSet(metrics, logits.device)
        self.metric_sets[dataloader_idx].update(logits, labels, loss)
        return {"loss": loss, "logits": logits, "labels": labels}

    @outside_training_step
    def configure_metrics(self, num_classes: int) -> dict[str, Metric]:
        """Return new metrics for one split, by the names under which they are logged.

        Args:
            num_classes: The number of logits per cloud or point.
        """
        return self.task.metrics(num_classes)

    @outside_training_step
    def configure_optimizers(self) -> Any:
        return build_classifier_optimizer(self, self.parameters())

    @outside_training_step
    def configure_callbacks(self) -> Sequence[Callback] | Callback:
        return build_required_callbacks(self, self._build_optimization_callback())

    def _build_optimization_callback(self) -> Optimization:
        return Optimization(self)

    def planned_steps(self) -> float:
        """Return the `global_step` at which training ends; not positive if that is unknown."""
        return self.trainer.estimated_stepping_batches

    @outside_training_step
    def preview(self, points: Tensor, labels: Labels) -> dict[str, View]:
        """Return views of a batch before and after augmentation, for `plot_clouds`.

        Args:
            points: The `[B, N, C]` clouds.
            labels: Their labels.
        """
        self.views = {}
        augmented, _ = self.augment(points, labels)
        return self.views or {"original": View(points), "augmented": View(augmented, 1.0)}

    def networks(self) -> list[nn.Module]:
        """Return the trainable submodules, which `compile_networks` compiles."""
        return [self.classifier]

    def channels_of(self, points: Tensor) -> Sequence[str] | None:
        """Return the declared channel names, or None if their number does not match the points.

        Args:
            points: The `[B, N, C]` clouds.
        """
        declared = self.channels or self.data_channels
        return declared if declared and len(declared) == points.shape[-1] else None

    @outside_training_step
    def bind_data(self, data: object) -> None:
        """Read the data's channels, up axis and label metadata. A `Trainer` calls this itself.

        Args:
            data: A datamodule, or its `DataMetadata`.

        Raises:
            ValueError: If the data's classes or channels differ from those of training.
        """
        metadata = get_metadata(data)
        validation.check_trained_names("classes", self.class_names, metadata.class_names)
        self._bind_channels(metadata.channels)
        self._up_axis = metadata.up_axis or "y"
        self.task.bind(metadata)
        self.task.to(self.device)
        fix_radii(self, metadata.num_points)
        for submodule in self.modules():
            if isinstance(submodule, Augmentation):
                submodule.channels = self.channels or self.data_channels or submodule.channels

    def _bind_channels(self, channels: Sequence[str] | None) -> None:
        validation.check_trained_names("channels", self.data_channels, channels)
        if channels and not self.data_channels:
            self.data_channels = list(channels)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == internals.HOOK_NAME_ATTRIBUTE:  # About 50 times in each step.
            vars(self)[name] = value
            return
        if name == "transforms" and type(value) is not Compose:
            value = Compose([value] if callable(value) else value or ())
        super().__setattr__(name, value)
