"""PointCutMix (Zhang et al., 2021)."""

from typing import Literal, get_args

from torch import Tensor

from lightning_pcaug.augment.base import supports_packed
from lightning_pcaug.augment.draws import random_index, random_uniform
from lightning_pcaug.augment.geometry import compute_distances
from lightning_pcaug.augment.mixing import TOLERANCE, Mixer
from lightning_pcaug.augment.pairs import Pairs
from lightning_pcaug.augment.saliency import compute_radial_saliency

Mode = Literal["random", "knn", "saliency"]


class PointCutMix(Mixer):
    """Replaces some points of each cloud with their matches in another cloud of the batch.

    The matches come from `match`, which pairs the points of two clouds one-to-one at nearly the
    least total distance. The weight of the other cloud's label is the fraction of points replaced.
    A call takes points and labels, and returns `Mixed`: see `Mixer.forward`.

    Paper: PointCutMix, Zhang et al., arXiv 2101.01461.

    Args:
        mode: Which points are replaced. "random" (PointCutMix-R): any. "knn" (PointCutMix-K): those
            nearest to a random point. "saliency" (PointCutMix-S, reconstructed without official
            code): those nearest to one of the tenth of the points that affect the loss most; a call
            then needs `saliency`.
        beta: The fraction to replace is drawn from the distribution Beta(beta, beta). 1 is uniform,
            smaller values favour fractions near 0 and 1, and 0 disables mixing.
        p: The probability that a cloud is mixed, from 0 to 1.
        tolerance: The relative error allowed in the matching's cost, as in `match`. Larger is
            faster.

    Examples:
        `weight` fixes the fraction, which is otherwise drawn:

        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> points, labels = torch.rand(2, 100, 3), torch.tensor([0, 2])
        >>> mixed = pcaug.PointCutMix("knn", p=1.0)(points, labels, weight=0.25)
        >>> (mixed.points != points).any(dim=2).sum(dim=1)  # Replaced points per cloud.
        tensor([25, 25])
        >>> mixed.soft_labels(num_classes=3)
        tensor([[0.7500, 0.0000, 0.2500],
                [0.2500, 0.0000, 0.7500]])
    """

    capture_safe = True

    def __init__(
        self, mode: Mode = "knn", beta: float = 1.0, p: float = 0.5, tolerance: float = TOLERANCE
    ) -> None:
        super().__init__(beta, p, tolerance)
        if mode not in get_args(Mode):
            raise ValueError(f"mode must be one of {get_args(Mode)}, got {mode!r}")
        self.mode = mode

    @property
    def needs_saliency(self) -> bool:  # type: ignore[override]
        return self.mode == "saliency"

    def saliency(self, points: Tensor, gradient: Tensor) -> Tensor:
        """Return `[B, N]`: how much the loss would rise if each point moved to the median.

        Args:
            points: The `[B, N, C]` clouds.
            gradient: The `[B, N, 3]` gradient of the loss, from `loss_gradient`.
        """
        return compute_radial_saliency(points, gradient)

    @supports_packed
    def mix(self, pairs: Pairs) -> Tensor:
        layout = pairs.layout
        exact_count = pairs.share * layout.point_counts
        count = exact_count.round() if pairs.fixed else exact_count.floor().clamp_min(1)
        if self.mode == "random":
            scores = random_uniform(layout.shape, pairs.rng, pairs.a)
        else:
            scores = compute_distances(pairs.a, self._sample_centres(pairs), layout)
        return layout.mask_lowest(scores, count)

    def _sample_centres(self, pairs: Pairs) -> Tensor:
        layout = pairs.layout
        if not (self.needs_saliency and pairs.saliency):
            return random_index((layout.batch_size,), layout.point_counts, pairs.rng, pairs.a)
        candidate_count = layout.point_counts // 10
        rank = random_index((layout.batch_size,), candidate_count, pairs.rng, pairs.a)
        return layout.find_ranked(pairs.saliency[0], rank, candidate_count)
