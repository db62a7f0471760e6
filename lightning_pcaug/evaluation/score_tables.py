"""Converts the non-scalar metrics of a split to tables with named rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_pcaug.names import decode_name
from lightning_pcaug.protocol import ModelAdapter
from lightning_pcaug.tasks.part_scores import compute_part_iou


class ScoreTable(NamedTuple):
    """A score for each class or part.

    Attributes:
        name: The table's key in W&B.
        json_key: The key of its scores in a result file.
        header: The column names.
        rows: Each starts with a name and ends with the score, a fraction.
    """

    name: str
    json_key: str
    header: list[str]
    rows: list[list[Any]]


def get_confusion(model: ModelAdapter, metrics: Mapping[str, Tensor]) -> Tensor | None:
    """Return the `[true, predicted]` counts, if the task has exclusive classes and counts them."""
    return metrics.get("confusion") if model.task.has_exclusive_classes else None


def build_score_tables(model: ModelAdapter, metrics: Mapping[str, Tensor]) -> list[ScoreTable]:
    """Return the tables for `by_category` and `confusion`, as far as `metrics` has them."""
    tables = []
    if "by_category" in metrics:
        counts, scores = metrics["by_category"]
        rows = _build_class_rows(model.class_names or (), counts, scores)
        tables.append(
            ScoreTable("per_class", "per_category_miou", ["class", "shapes", "mIoU"], rows)
        )
    if (confusion := get_confusion(model, metrics)) is not None:
        build_table = _build_part_table if model.task.labels_each_point else _build_class_table
        tables.append(build_table(model, confusion))
    return tables


def _build_class_table(model: ModelAdapter, confusion: Tensor) -> ScoreTable:
    counts = confusion.sum(1)
    scores = confusion.diagonal().double() / counts
    rows = _build_class_rows(model.get_output_names(len(counts)), counts, scores)
    return ScoreTable("per_class", "per_class_accuracy", ["class", "shapes", "accuracy"], rows)


def _build_class_rows(names: Sequence[str], counts: Tensor, scores: Tensor) -> list[list[Any]]:
    return [
        [decode_name(names[index]) if index < len(names) else str(index), int(count), float(score)]
        for index, (count, score) in enumerate(zip(counts, scores, strict=True))
        if count
    ]


def _build_part_table(model: ModelAdapter, confusion: Tensor) -> ScoreTable:
    """Return the IoU of each part that occurs in the truth or in the prediction."""
    names = map(decode_name, model.get_output_names(len(confusion)))
    codes = model.task.get_output_metadata().get("part_codes", range(len(confusion)))
    counts, ious = confusion.sum(1).tolist(), compute_part_iou(confusion).tolist()
    columns = zip(names, map(str, codes), counts, ious, strict=True)
    rows = [list(row) for row in columns if not math.isnan(row[-1])]
    return ScoreTable("per_part", "per_part_iou", ["part", "label", "points", "IoU"], rows)
