"""The task of assigning a part to each point."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, Literal

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_pcaug import modes
from lightning_pcaug.augment import IGNORED
from lightning_pcaug.data.labels import Label, LabelledShape, parse_ignored_labels
from lightning_pcaug.data.metadata import DataMetadata
from lightning_pcaug.data.scenes.evaluation_crops import EvaluationCrops
from lightning_pcaug.data.scenes.settings import is_scene_preprocessing
from lightning_pcaug.models.segmenter import to_one_hot
from lightning_pcaug.ops.checks import check_choice, check_count, check_labels
from lightning_pcaug.pictures import View
from lightning_pcaug.tasks.base import PrimaryMetric
from lightning_pcaug.tasks.classification import SoftmaxTask
from lightning_pcaug.tasks.file_scores import FilePartIoU
from lightning_pcaug.tasks.labels import Field, Labels, format_value
from lightning_pcaug.tasks.part_matching import Layout, fit_layout, get_part_codes, match_parts
from lightning_pcaug.tasks.part_scores import (
    PartIoU,
    PartLabels,
    build_category_mask,
    mask_other_categories,
)
from lightning_pcaug.tasks.scan_scores import CropIoU, ScanIoU

# The source of all points of a test split, whose batches hold samples or crops.
type TestFiles = Iterator[LabelledShape | None] | EvaluationCrops | None


class Segmentation(SoftmaxTask):
    """The task of assigning a part, or a class of a scene, to each point.

    A batch is `(points, category, parts)` or `(points, parts)`, with `[B]` object categories and
    `[B, N]` part indices. Logits are `[B, N, num_parts]`, and the loss is the cross-entropy. The
    metrics are those of `PartIoU`.

    The built-in datamodules declare their parts. With a plain `DataLoader`, pass `num_parts` or
    `category_parts`. A datamodule numbers only the parts in its own files, so the task maps those
    indices to a trained model's outputs, by the labels in the files or by name.

    Args:
        num_parts: The number of parts, for data without categories.
        category_parts: The part indices of each category, such as `[[0, 1], [2, 3, 4]]`.
        ignore_label: The label, or labels, of points that the loss and the metrics exclude.
        primary: The metric that selects the best checkpoint. "instance_miou" is the mean of each
            shape's mIoU. "part_miou" is computed over all points together, and is the only mIoU for
            scenes.

    Examples:
        >>> import lightning_pcaug as pcaug
        >>> segmenter = pcaug.PointNeXtSegmenter(num_parts=5, num_categories=2)
        >>> task = pcaug.Segmentation(category_parts=[[0, 1], [2, 3, 4]])
        >>> module = pcaug.ClassificationModule(segmenter, task=task)
        >>> module.task.part_names
        ['0', '1', '2', '3', '4']
    """

    capture_safe = True
    primary_metric = PrimaryMetric("instance_miou", "max")
    labels_type = PartLabels
    # `[data parts + 1]`: the model's index for each part of the data, followed by `IGNORED`.
    _model_indices: Tensor | None

    def __init__(
        self,
        num_parts: int | None = None,
        category_parts: Sequence[Sequence[int]] | None = None,
        ignore_label: int | Sequence[int] = IGNORED,
        primary: Literal["instance_miou", "part_miou"] = "instance_miou",
    ) -> None:
        super().__init__()
        check_choice(primary, "primary", ("instance_miou", "part_miou"))
        if primary == "part_miou":  # Otherwise a subclass may have its own `primary_metric`.
            self.primary_metric = PrimaryMetric(primary, "max")
        if category_parts is not None:
            if not category_parts or not all(parts and min(parts) >= 0 for parts in category_parts):
                raise ValueError(f"each category needs parts from 0 up, got {category_parts}")
            num_parts = max(num_parts or 0, 1 + max(map(max, category_parts)))
        self._explicit_layout: dict[str, Any] = {}
        if num_parts is not None:
            check_count(num_parts, "num_parts")
            self._explicit_layout = {
                "part_names": [str(part) for part in range(num_parts)],
                "category_parts": [list(parts) for parts in category_parts or [range(num_parts)]],
            }
        if not all(isinstance(label, int) for label in parse_ignored_labels(ignore_label)):
            raise ValueError(
                f"ignore_label must be integers, as in a batch, got {ignore_label!r}. "
                "FolderDataModule's ignore_label takes words and NaN."
            )
        self.ignore_label = ignore_label
        self._data_category_parts: list[set[int]] = []
        self._test_shapes: TestFiles = None
        self._has_scenes = False
        self.register_buffer("_model_indices", None, persistent=False)

    @property
    def fields(self) -> Sequence[Field]:  # type: ignore[override]
        """The per-cloud field "category" and the per-point field "parts"."""
        layout = self.label_metadata or self._explicit_layout
        return (
            Field("category", class_count=len(layout.get("category_parts", ())) or None),
            Field("parts", per_point=True, class_count=len(layout.get("part_names", ())) or None),
        )

    @property
    def part_names(self) -> list[str]:
        """The name of the part that each logit stands for."""
        return self._layout["part_names"]

    @property
    def part_codes(self) -> list[Label]:
        """The label in the training files for each logit; the lowest, if several were merged."""
        return [codes[0] for codes in get_part_codes(self._layout)]

    @property
    def category_parts(self) -> list[list[int]]:
        """For each category, the indices of the parts that it had in training."""
        return self._layout["category_parts"]

    @property
    def _layout(self) -> dict[str, Any]:
        if not (self.label_metadata or self._explicit_layout):
            raise ValueError(
                "the data does not say what its parts are: give the datamodule part labels, or "
                "pass task=Segmentation(num_parts=...) or Segmentation(category_parts=...)"
            )
        return self.label_metadata or self._explicit_layout

    @property
    def _scored_parts(self) -> list[list[int]]:
        """`category_parts`, with the parts that only the current data has in a category."""
        pairs = zip_longest(self.category_parts, self._data_category_parts, fillvalue=())
        return [sorted({*trained, *current}) for trained, current in pairs]

    def bind(self, metadata: DataMetadata) -> None:
        self._model_indices, self._data_category_parts = None, []
        self._has_scenes = is_scene_preprocessing(metadata.preprocessing)
        weights: Sequence[float] | None = metadata.class_weights
        if layout := metadata.part_layout:
            explicit_count = len(self._explicit_layout.get("part_names", ()))
            self.label_metadata = self.label_metadata or fit_layout(layout, explicit_count)
            indices = self._match_data(layout)
            self._data_category_parts = [
                {indices[part] for part in parts} - {IGNORED} for parts in layout["category_parts"]
            ]
            if "part_codes" in layout or indices != list(range(len(indices))):
                self._model_indices = torch.tensor([*indices, IGNORED])
            if weights is not None:
                weight_by_part = dict(zip(indices, weights, strict=True))
                weights = [weight_by_part.get(part, 1.0) for part in range(len(self.part_names))]
        if weights is not None and len(weights) != len(self.part_names):
            raise ValueError(
                f"the data has {len(weights)} class_weights, but segmentation needs one for each "
                f"of the {len(self.part_names)} parts"
            )
        self.class_weights = None if weights is None else torch.tensor(weights)

    def store_category_parts(self) -> None:
        """Add to `category_parts` the parts that the current training data has in each category."""
        # Replacing an attribute makes a captured training step record its graph again.
        if self.label_metadata and self._scored_parts != self.category_parts:
            self.label_metadata = self.label_metadata | {"category_parts": self._scored_parts}

    def set_test_shapes(self, shapes: TestFiles) -> None:
        """Make `metrics` score every point of the test files, and not only those in the batches.

        Args:
            shapes: The labelled shapes or the crops of scenes, in the order of the batches. None
                scores the batches alone.
        """
        self._test_shapes = shapes

    def _match_data(self, layout: Layout) -> list[int]:
        """Return `match_parts`, with `IGNORED` for the labels in this task's `ignore_label`."""
        ignored = set(parse_ignored_labels(self.ignore_label)) - {IGNORED}
        pairs = zip(match_parts(self.label_metadata, layout), get_part_codes(layout), strict=True)
        return [IGNORED if ignored.issuperset(codes) else index for index, codes in pairs]

    def _map_parts(self, parts: Tensor) -> Tensor:
        """Convert a batch's int64 labels to the model's part indices, or `IGNORED`."""
        indices = self._model_indices
        if indices is not None:
            if modes.can_read_without_sync(parts):
                check_labels(parts[parts != IGNORED], "part", len(indices) - 1)
            return indices.to(parts.device)[parts]
        is_ignored = torch.zeros_like(parts, dtype=torch.bool)
        for label in parse_ignored_labels(self.ignore_label):
            is_ignored |= parts == label
        if modes.can_read_without_sync(parts):
            check_labels(parts[~is_ignored], "part", len(self.part_names))
        return parts.masked_fill(is_ignored, IGNORED)

    def output_names(self, class_names: Sequence[str] | None) -> Sequence[str] | None:
        return self.part_names if self.label_metadata or self._explicit_layout else None

    def get_output_metadata(self) -> dict[str, Any]:
        return {
            "part_names": self.part_names,
            "part_codes": self.part_codes,
            "category_parts": self.category_parts,
        }

    def validate_labels(self, values: Sequence[Any], points: Tensor) -> PartLabels:
        *categories, parts = values
        is_integer = isinstance(parts, Tensor) and not parts.is_floating_point()
        if len(categories) > 1 or not is_integer or parts.shape != points.shape[:2]:
            raise ValueError(
                "a batch must be (points, category, parts) or (points, parts), where parts are "
                f"{list(points.shape[:2])} integers; the last here is {format_value(parts)}. "
                "A FolderDataModule needs part_labels"
            )
        if not categories and len(self.category_parts) > 1:
            raise ValueError("the task has categories: a batch must be (points, category, parts)")
        category = categories[0].reshape(-1) if categories else parts.new_zeros(len(parts))
        if len(category) != len(points) or category.is_floating_point():
            raise ValueError(f"the category must be [{len(points)}] integers")
        parts = self._map_parts(parts.long())
        if modes.can_read_without_sync(parts):
            check_labels(category, "category", len(self.category_parts))
        return PartLabels(parts, category.long())

    def target(self, labels: Labels, logits: Tensor) -> Tensor:
        """Return `[B, N]` part indices, or `[B, N, num_parts]` probabilities for mixed clouds.

        Args:
            labels: The batch's `PartLabels`, or an earlier result of this method.
            logits: The module's output, whose shape is validated.
        """
        target: Any = labels.parts if isinstance(labels, PartLabels) else labels
        expected = [*target.shape[:2], len(self.part_names)]
        actual = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        if actual != expected:
            raise ValueError(
                f"the network must return logits {expected}, one for each point and part, got "
                f"{actual}. The command line fills in its argument num_parts, and "
                "ChannelsFirst(network) takes the logits from a tuple or from [B, parts, N]."
            )
        return target

    def losses(self, logits: Tensor, target: Tensor, smoothing: float = 0.0) -> Tensor:
        if target.is_floating_point():
            # A blend with an ignored point is weighted by its labelled fraction.
            weights = target.sum(2)
            target = target / weights.clamp_min(1e-12)[..., None]
        else:
            weights, target = target >= 0, target.clamp_min(0)
        losses = self.compute_cross_entropy(logits.flatten(0, 1), target.flatten(0, 1), smoothing)
        return (losses.view(weights.shape) * weights).sum(1) / weights.sum(1).clamp_min(1)

    def confidence(self, logits: Tensor, target: Tensor) -> Tensor:
        target = to_one_hot(target, logits.shape[2])
        probabilities = self.postprocess_logits(logits)
        return (probabilities * target).sum((1, 2)) / target.sum((1, 2)).clamp_min(1)

    def metrics(self, num_classes: int) -> dict[str, Metric]:
        predictable = build_category_mask(self.category_parts, num_classes)
        if isinstance(self._test_shapes, EvaluationCrops):
            return {"parts": ScanIoU(predictable[0], self._test_shapes, self._map_parts)}
        if self._has_scenes:
            return {"parts": CropIoU(predictable[0])}
        if self._test_shapes is None:
            return {"parts": PartIoU(self._scored_parts, num_classes)}
        metric = FilePartIoU(self._scored_parts, self._test_shapes, self._map_parts, predictable)
        return {"parts": metric}

    def pictures(self, points: Tensor, labels: Labels, logits: Tensor) -> dict[str, View]:
        assert isinstance(labels, PartLabels)
        predicted = self.within_category(logits, labels).argmax(2)
        classes = () if self._has_scenes else (labels.category,)
        return {
            "truth": View(points, 0.0, classes, labels.parts),
            "prediction": View(points, 0.0, classes, predicted),
        }

    def allowed(self, category: Tensor) -> Tensor:
        """Return a `[B, num_parts]` mask of the parts that belong to each cloud's category.

        Args:
            category: The `[B]` category indices.
        """
        mask = build_category_mask(self._scored_parts, len(self.part_names))
        return mask.to(category.device)[category]

    def within_category(self, logits: Tensor, labels: PartLabels) -> Tensor:
        """Return the logits with `-inf` for the parts that are not in each cloud's category.

        Args:
            logits: The `[B, N, num_parts]` logits.
            labels: The batch's labels, whose `category` is read.
        """
        return mask_other_categories(logits, self.allowed(labels.category))
