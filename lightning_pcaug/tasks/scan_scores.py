"""Labels and scores for every point of a scan, from the logits of overlapping crops."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torchmetrics import Metric

from lightning_pcaug.data.scenes.crops import Crop, count_core_rows
from lightning_pcaug.data.scenes.evaluation_crops import EvaluationCrops
from lightning_pcaug.data.scenes.preparation import iterate_file_slabs
from lightning_pcaug.data.scenes.scan import Scan
from lightning_pcaug.data.scenes.settings import ScenePreprocessing
from lightning_pcaug.data.scenes.splitting import Region
from lightning_pcaug.models.checks import check_finite_logits
from lightning_pcaug.structures import IGNORED
from lightning_pcaug.tasks.file_scores import interpolate_likeliest, prefix_sampled_scores
from lightning_pcaug.tasks.part_scores import PartLabels, compute_pooled_scores, count_confusion

# Classes are layered, as grass is on the ground, so a vertical offset counts for more.
_AXIS_WEIGHTS = np.array([1, 1, 3], np.float32)


class ScanVotes:
    """Sums the probabilities of a scan's crops, weighted towards the centre of each.

    Args:
        scan: The scan.
        allowed: `[parts]`, true for the parts that may be predicted.
    """

    def __init__(self, scan: Scan, allowed: Tensor) -> None:
        self.scan, self._candidates = scan, allowed.cpu().nonzero()[:, 0]
        self._sums = torch.zeros(len(scan.points), len(self._candidates), dtype=torch.float16)

    def add_crops(self, crops: Sequence[Crop], logits: Tensor) -> None:
        """Add the `[B, N, parts]` logits of B crops."""
        check_finite_logits(logits)
        probabilities = logits.detach().float().cpu().mT[:, self._candidates].softmax(1).mT
        for crop, values in zip(crops, probabilities, strict=True):
            votes = values[: len(crop.rows)] * torch.from_numpy(crop.weights)[:, None]
            rows = torch.from_numpy(crop.rows)
            self._sums[rows] += votes

    def propagate_parts(
        self, settings: ScenePreprocessing, vertices: np.ndarray, is_valid: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `file_scores.propagate_parts`, for the `[V, 3]` points of the scan's file."""
        scan, count = self.scan, len(vertices)
        parts, confidence = np.full(count, IGNORED, np.int32), np.zeros(count, np.float32)
        for rows, xyz in iterate_file_slabs(settings, vertices, is_valid, scan.origin):
            sources = scan.find_strips(xyz[:, 0].min() - 1, xyz[:, 0].max() + 1)
            source_xyz, target_xyz = (
                torch.from_numpy(each * _AXIS_WEIGHTS)[None]
                for each in (scan.points[sources, :3], xyz)
            )
            sums = self._sums[None, sources].float()
            probabilities = sums / sums.sum(2, keepdim=True)
            maxima, indices = interpolate_likeliest(source_xyz, probabilities, target_xyz)
            parts[rows] = self._candidates[indices].numpy()
            confidence[rows] = maxima.clamp_max(1).numpy()
        return parts, confidence


class CropIoU(Metric):
    """`compute_pooled_scores` of the labelled points of all crops.

    Args:
        allowed: `[parts]`, true for the parts that may be predicted.
    """

    full_state_update = False
    higher_is_better = True
    allowed: Tensor
    counts: Tensor

    def __init__(self, allowed: Tensor) -> None:
        super().__init__()
        self.register_buffer("allowed", allowed, persistent=False)
        self.add_state("counts", torch.zeros(len(allowed), len(allowed), dtype=torch.int64), "sum")

    def update(self, logits: Tensor, labels: PartLabels) -> None:
        predicted = logits.masked_fill(~self.allowed, -torch.inf).argmax(2)
        self.counts += count_confusion(labels.parts, predicted, len(self.allowed))

    def compute(self) -> dict[str, Tensor]:
        return compute_pooled_scores(self.counts)


class ScanIoU(CropIoU):
    """`CropIoU` as `sampled_*`, and the same scores of the labels that prediction gives the files.

    It holds one scan at a time, and sums counts across processes.

    Args:
        allowed: As for `CropIoU`.
        crops: The loader of this process's batches.
        map_parts: Converts the data's part indices to the model's.
    """

    file_counts: Tensor
    unscored_count: Tensor

    def __init__(
        self, allowed: Tensor, crops: EvaluationCrops, map_parts: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__(allowed)
        self._crops, self._batches, self._map_parts = crops, crops.iterate_batches(), map_parts
        self._votes: ScanVotes | None = None
        self._scored_row_count = 0
        self.add_state("file_counts", torch.zeros_like(self.counts), "sum")
        self.add_state("unscored_count", torch.tensor(len(crops.regions)), "sum")

    def update(self, logits: Tensor, labels: PartLabels) -> None:
        super().update(logits, labels)
        if (batch := next(self._batches, None)) is None:
            return
        region, crops = batch
        expected_parts = self._map_parts(self._crops.get_core_parts(region, crops))
        if not torch.equal(expected_parts, labels.parts.cpu()):
            self._batches = iter(())
            return
        self._votes = self._votes or ScanVotes(region.scan, self.allowed)
        self._votes.add_crops(crops, logits)
        self._scored_row_count += count_core_rows(crops)
        if self._scored_row_count == region.stop:
            self._score_file(region, self._votes)
            self._votes, self._scored_row_count = None, 0

    def compute(self) -> dict[str, Any]:
        sampled = super().compute()
        if self.unscored_count:
            rank_zero_warn(
                f"the test scores are of the sampled points only: {int(self.unscored_count)} "
                "scan(s) had batches that were skipped, or changed by a subclass or hook"
            )
            return sampled
        return compute_pooled_scores(self.file_counts) | prefix_sampled_scores(sampled)

    def _score_file(self, region: Region, votes: ScanVotes) -> None:
        geometry = self._crops.read_file(region)
        assert geometry.parts is not None
        is_valid = geometry.parts[:, 0] != IGNORED
        predicted, _ = votes.propagate_parts(self._crops.settings, geometry.vertices, is_valid)
        truth = torch.from_numpy(region.part_indices[geometry.parts[is_valid, 0]]).long()
        counts = count_confusion(
            self._map_parts(truth), torch.from_numpy(predicted[is_valid]), len(self.allowed)
        )
        self.file_counts += counts.to(self.file_counts)
        self.unscored_count -= 1
