"""Labels and scores for every point of a file, from the logits of its sample."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torchmetrics import Metric

from lightning_pcaug.augment import IGNORED
from lightning_pcaug.data.geometry import iterate_blocks
from lightning_pcaug.data.labels import LabelledShape
from lightning_pcaug.models.checks import check_finite_logits
from lightning_pcaug.models.set_abstraction import interpolate_features
from lightning_pcaug.ops.checks import disable_autocast
from lightning_pcaug.tasks.part_scores import ConfusionPartIoU, PartIoU, PartLabels, count_confusion

SAMPLED_PREFIX = "sampled_"


def interpolate_likeliest(
    xyz: Tensor, probabilities: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """Interpolate `[1, N, K]` probabilities to `[1, V, 3]` targets; return their max and argmax."""
    with disable_autocast(xyz):
        return interpolate_features(xyz, probabilities, targets)[0].max(1)


def prefix_sampled_scores(scores: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the scalars among `scores`, with `SAMPLED_PREFIX` before their names."""
    return {SAMPLED_PREFIX + name: value for name, value in scores.items() if value.ndim == 0}


def propagate_parts(
    logits: Tensor, allowed: Tensor, sample: np.ndarray, points: np.ndarray, is_valid: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give each point the likeliest part, by the probabilities of its three nearest sampled points.

    Args:
        logits: `[N, parts]`, of the sample.
        allowed: `[parts]`, true for the parts that may be predicted.
        sample: `[N, 3]` coordinates of the sample, in the frame of `points`.
        points: `[V, 3]` coordinates.
        is_valid: `[V]`, false for the rows that get `IGNORED`.

    Returns:
        The `[V]` int32 part indices, and their `[V]` float32 probabilities.
    """
    check_finite_logits(logits)
    (candidates,) = allowed.cpu().nonzero(as_tuple=True)
    probabilities = logits.detach().float().cpu()[None, :, candidates].softmax(2)
    # Survey coordinates lose their detail in float32 until they are centred.
    centre = sample.mean(0)
    scale = np.abs(sample - centre).max()

    def normalise_points(xyz: np.ndarray) -> Tensor:
        return torch.from_numpy((xyz - centre) / scale).float()[None]

    sample_xyz = normalise_points(sample)
    parts, confidence = np.full(len(points), IGNORED, np.int32), np.zeros(len(points), np.float32)
    for block in iterate_blocks(len(points)):
        rows = block.start + np.flatnonzero(is_valid[block])
        if len(rows):
            targets = normalise_points(points[rows])
            maxima, indices = interpolate_likeliest(sample_xyz, probabilities, targets)
            parts[rows], confidence[rows] = candidates[indices].numpy(), maxima.numpy()
    return parts, confidence


class FilePartIoU(Metric):
    """`PartIoU` on every point of the test files, and on their samples as `sampled_*`.

    It holds one file at a time, and sums counts across processes.

    Args:
        category_parts: The parts over which a shape of each category is scored.
        shapes: The shapes of this process's batches, in order; None for one that has no file.
        map_parts: Converts the data's part indices to the model's.
        predictable: `[categories, parts]`, true for the parts that prediction may assign.
    """

    full_state_update = False
    higher_is_better = True
    mismatch_count: Tensor

    def __init__(
        self,
        category_parts: Sequence[Sequence[int]],
        shapes: Iterator[LabelledShape | None],
        map_parts: Callable[[Tensor], Tensor],
        predictable: Tensor,
    ) -> None:
        super().__init__()
        self.sampled = PartIoU(category_parts, predictable.shape[1])
        self.complete = ConfusionPartIoU(category_parts, predictable.shape[1])
        self._shapes, self._map_parts, self._predictable = shapes, map_parts, predictable
        self.add_state("mismatch_count", torch.tensor(0), "sum")

    def update(self, logits: Tensor, labels: PartLabels) -> None:
        self.sampled.update(logits, labels)
        rows = zip(logits, labels.parts.cpu(), labels.category.tolist(), strict=True)
        for shape_logits, sample_parts, category in rows:
            shape = next(self._shapes, None)
            if shape is None or not torch.equal(self._map_array(shape.sample_parts), sample_parts):
                self.mismatch_count += 1
                continue
            allowed = self._predictable[category]
            masked = unmasked = self._count_confusion(shape, shape_logits, allowed)
            if not allowed.all():
                unmasked = self._count_confusion(shape, shape_logits, torch.ones_like(allowed))
            self.complete.update(category, masked, unmasked)

    def compute(self) -> dict[str, Any]:
        sampled = self.sampled.compute()
        if self.mismatch_count:
            rank_zero_warn(
                "the test scores are of the sampled points only: a subclass or hook changed the "
                f"points or labels of {int(self.mismatch_count)} shape(s), which therefore do not "
                "match their files"
            )
            return sampled
        return self.complete.compute() | prefix_sampled_scores(sampled)

    def _map_array(self, parts: np.ndarray) -> Tensor:
        return self._map_parts(torch.from_numpy(parts).long())

    def _count_confusion(self, shape: LabelledShape, logits: Tensor, allowed: Tensor) -> Tensor:
        """Return the `[true, predicted]` counts over the labelled points of `shape`."""
        predicted, _ = propagate_parts(
            logits, allowed, shape.sample, shape.points, shape.parts != IGNORED
        )
        part_count = len(allowed)
        counts = torch.zeros(part_count, part_count, dtype=torch.int64)
        for block in iterate_blocks(len(predicted)):
            truth = self._map_array(shape.parts[block])
            counts += count_confusion(truth, torch.from_numpy(predicted[block]), part_count)
        return counts
