"""Part labels, and the intersection over union by which ShapeNetPart is scored."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric


class PartLabels(NamedTuple):
    """The labels of a batch for `Segmentation`. Mixing converts both to probabilities.

    Attributes:
        parts: `[B, N]` part indices, with `IGNORED` for unlabelled points; or `[B, N, num_parts]`
            probabilities.
        category: `[B]` object category indices, all 0 for data without categories; or
            `[B, num_categories]` probabilities.
    """

    parts: Tensor
    category: Tensor


def build_category_mask(category_parts: Sequence[Sequence[int]], num_parts: int) -> Tensor:
    """Return a `[categories, num_parts]` mask of the parts that belong to each category."""
    table = torch.zeros(len(category_parts), num_parts, dtype=torch.bool)
    for row, parts in zip(table, category_parts, strict=True):
        row[list(parts)] = True
    return table


def mask_other_categories(logits: Tensor, allowed: Tensor) -> Tensor:
    """Return `[B, N, parts]` logits with -inf where the `[B, parts]` mask `allowed` is false."""
    return logits.masked_fill(~allowed[:, None], -torch.inf)


def _compute_shape_iou(predicted: Tensor, parts: Tensor, allowed: Tensor) -> Tensor:
    """Return each shape's mean IoU over its `allowed` parts, or NaN if no point is labelled.

    A part that is in neither the truth nor the prediction scores 1.
    """
    is_labelled = parts >= 0

    def count_parts(labels: Tensor, mask: Tensor) -> Tensor:
        zeros = torch.zeros_like(allowed, dtype=torch.int64)
        return zeros.scatter_add_(1, labels.clamp_min(0), mask.long())

    intersection = count_parts(parts, predicted == parts)
    union = count_parts(parts, is_labelled) + count_parts(predicted, is_labelled) - intersection
    return _average_iou(intersection, union, allowed)


def compute_part_iou(confusion: Tensor) -> Tensor:
    """Return each part's IoU from `[true, predicted]` counts; NaN for a part in neither."""
    intersection, union = _count_overlap(confusion)
    return intersection / union


def count_confusion(parts: Tensor, predicted: Tensor, part_count: int) -> Tensor:
    """Return the `[true, predicted]` counts of the points whose int64 `parts` are not ignored."""
    cells = (parts * part_count + predicted).clamp_min(0).flatten()
    counts = parts.new_zeros(part_count**2).index_add_(0, cells, (parts >= 0).flatten().long())
    return counts.view(part_count, part_count)


def compute_pooled_scores(confusion: Tensor) -> dict[str, Tensor]:
    """Return `part_miou`, over the parts in the truth, `point_accuracy` and `confusion` itself."""
    return {
        "part_miou": compute_part_iou(confusion)[confusion.any(1)].mean(),
        "point_accuracy": confusion.trace() / confusion.sum(),
        "confusion": confusion,
    }


def _count_overlap(confusion: Tensor) -> tuple[Tensor, Tensor]:
    intersection = confusion.diagonal(dim1=-2, dim2=-1)
    return intersection, confusion.sum(-1) + confusion.sum(-2) - intersection


def _average_iou(intersection: Tensor, union: Tensor, allowed: Tensor) -> Tensor:
    iou = (intersection / union).where(union > 0, 1)
    return ((iou * allowed).sum(-1) / allowed.sum(-1)).where(union.any(-1), torch.nan)


class PartIoU(Metric):
    """The mean intersection over union (mIoU) of part segmentation, as ShapeNetPart is scored.

    Update it with `[B, N, num_parts]` logits and `PartLabels`. Each point is predicted as the
    likeliest part of its shape's category. A shape's mIoU is the mean over those parts, where a
    part that is neither present nor predicted scores 1. `compute` returns:

    - `instance_miou`: the mean over shapes.
    - `class_miou`: the mean over categories of the mean over their shapes.
    - `unmasked_instance_miou`: `instance_miou` when a point may get a part of any category.
    - `by_category`: `[2, num_categories]`, the shape counts and the mean mIoUs.
    - `part_miou`: the IoU of each part over all points of all shapes, averaged over the parts in
      the labels.
    - `point_accuracy`, and `confusion`: the `[true, predicted]` point counts.

    Args:
        category_parts: The part indices of each category.
        num_parts: The number of logits per point.
        **kwargs: The arguments of torchmetrics' `Metric`.
    """

    full_state_update = False
    higher_is_better = True
    allowed: Tensor
    sums: Tensor
    shapes: Tensor
    counts: Tensor

    def __init__(
        self, category_parts: Sequence[Sequence[int]], num_parts: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.register_buffer(
            "allowed", build_category_mask(category_parts, num_parts), persistent=False
        )
        categories = len(category_parts)
        self.add_state("sums", torch.zeros(categories, 2), "sum")  # masked, unmasked
        self.add_state("shapes", torch.zeros(categories, dtype=torch.int64), "sum")
        self.add_state("counts", torch.zeros(num_parts, num_parts, dtype=torch.int64), "sum")

    def update(self, logits: Tensor, labels: PartLabels) -> None:
        parts, category = labels
        allowed = self.allowed[category]
        predicted = mask_other_categories(logits, allowed).argmax(2)
        masked = _compute_shape_iou(predicted, parts, allowed)
        unmasked = _compute_shape_iou(logits.argmax(2), parts, allowed)
        self._add_shape_scores(category, torch.stack([masked, unmasked], 1))
        self.counts += count_confusion(parts, predicted, len(self.counts))

    def _add_shape_scores(self, category: Tensor, scores: Tensor) -> None:
        self.sums.index_add_(0, category, scores.nan_to_num().to(self.sums))
        self.shapes.index_add_(0, category, scores[:, 0].isfinite().long())

    def compute(self) -> dict[str, Tensor]:
        instance, unmasked = self.sums.sum(0) / self.shapes.sum()
        by_category = self.sums[:, 0] / self.shapes
        return {
            "instance_miou": instance,
            "class_miou": by_category.nanmean(),
            "unmasked_instance_miou": unmasked,
            "by_category": torch.stack([self.shapes.to(by_category), by_category]),
            **compute_pooled_scores(self.counts),
        }


class ConfusionPartIoU(PartIoU):
    """`PartIoU` from one shape's `[true, predicted]` counts at a time, masked and unmasked."""

    def update(self, category: int, masked: Tensor, unmasked: Tensor) -> None:  # type: ignore[override]
        confusion = torch.stack([masked, unmasked]).to(self.counts)
        # A part that no sample holds is not among the category's, but counts where it occurs.
        scored_parts = self.allowed[category] | confusion[0].any(1)
        scores = _average_iou(*_count_overlap(confusion), scored_parts)
        self._add_shape_scores(self.shapes.new_tensor([category]), scores[None])
        self.counts += confusion[0]
