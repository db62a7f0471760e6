"""Metrics between clouds, for torchmetrics."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_pcaug.ops import emd
from lightning_pcaug.ops.checks import check_range
from lightning_pcaug.ops.matching import MIN_TOLERANCE


class EarthMoversDistance(Metric):
    """A torchmetrics metric: the mean `emd` over all pairs of clouds, in all processes.

    Every pair has the same weight, regardless of the batch size and the number of points.

    Args:
        tolerance: The largest relative excess of each distance over the exact one; at least 1e-4.
        squared: Whether the cost of moving mass is the squared distance.
        **kwargs: The arguments of torchmetrics' `Metric`.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> metric = pcaug.EarthMoversDistance()
        >>> target = torch.zeros(4, 100, 3)
        >>> metric.update(target + torch.tensor([2.0, 0.0, 0.0]), target)
        >>> metric.compute()
        tensor(2.)
    """

    is_differentiable = True
    higher_is_better = False
    full_state_update = False
    plot_lower_bound = 0.0

    total: Tensor
    pair_count: Tensor

    def __init__(self, tolerance: float = 0.01, squared: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_range(tolerance, "tolerance", MIN_TOLERANCE)
        self.tolerance, self.squared = tolerance, squared
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("pair_count", torch.tensor(0), dist_reduce_fx="sum")

    def update(
        self,
        preds: Tensor,
        target: Tensor,
        preds_offsets: Tensor | Sequence[int] | None = None,
        target_offsets: Tensor | Sequence[int] | None = None,
    ) -> None:
        """Add a batch of pairs.

        Args:
            preds: `[B, N, C]` clouds, or packed `[T, C]` points.
            target: The `[B, M, C]` clouds to compare them with, or packed points.
            preds_offsets: The `[B + 1]` boundaries of the clouds, if `preds` is packed.
            target_offsets: The same for `target`.
        """
        distances = emd(
            preds,
            target,
            self.tolerance,
            self.squared,
            a_offsets=preds_offsets,
            b_offsets=target_offsets,
        )
        self.total += distances.sum()
        self.pair_count += len(distances)

    def compute(self) -> Tensor:
        return self.total / self.pair_count
