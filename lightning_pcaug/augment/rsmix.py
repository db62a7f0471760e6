"""RSMix (Lee et al., 2021): rigid subset mix."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_pcaug.augment.base import supports_packed
from lightning_pcaug.augment.draws import random_index, random_uniform
from lightning_pcaug.augment.geometry import compute_relative_distances
from lightning_pcaug.augment.mixing import Mixer
from lightning_pcaug.augment.pairs import Pairs
from lightning_pcaug.ops.checks import check_range


class RSMix(Mixer):
    """Replaces a ball of each cloud with a ball of another cloud, translated to the same centre.

    Both pieces keep their shape, and no matching is needed. Inserted points are dropped or repeated
    to equal the removed ones in number. The weight of the other cloud's label is the fraction of
    points replaced. A call takes points and labels, and returns `Mixed`: see `Mixer.forward`.

    Paper: RSMix (rigid subset mix), Lee et al., 2021.

    Args:
        beta: The balls' radius, as a fraction of their cloud's radius, is drawn from the
            distribution Beta(beta, beta). 1 is uniform, and 0 disables mixing.
        p: The probability that a cloud is mixed, from 0 to 1.
        max_share: The largest fraction of a cloud's points in a ball, from 0 to 1. A fuller ball
            keeps those nearest to its centre.
        knn: Whether the draw sets the number of points in a ball, instead of its radius. A ball
            then holds the draw times `max_share` of the points.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> points, labels = torch.rand(2, 100, 3), torch.tensor([0, 1])
        >>> mixed = pcaug.RSMix(p=1.0)(points, labels, weight=0.3)
        >>> mixed.source.sum(dim=1)  # Replaced points per cloud.
        tensor([30., 30.])
        >>> mixed.soft_labels(num_classes=2)
        tensor([[0.7000, 0.3000],
                [0.3000, 0.7000]])
    """

    capture_safe = True
    needs_matching = False

    def __init__(
        self, beta: float = 1.0, p: float = 0.5, max_share: float = 0.5, knn: bool = False
    ) -> None:
        super().__init__(beta, p)
        check_range(max_share, "max_share", 0, 1)
        self.max_share, self.knn = max_share, knn

    @supports_packed
    def mix(self, pairs: Pairs) -> tuple[Tensor, Pairs]:
        layout, rng = pairs.layout, pairs.rng
        own_centre, partner_centre = random_index(
            (2, layout.batch_size), layout.point_counts, rng, pairs.a
        )
        is_removed = self._mask_ball(pairs, pairs.a, own_centre)
        is_inserted = self._mask_ball(pairs, pairs.b, partner_centre)
        # The inserted points replace the removed ones in random order, and repeat if too few.
        order = layout.argsort(random_uniform(layout.shape, rng, pairs.a) - is_inserted.float())
        inserted_count = layout.expand(layout.sum(is_inserted).clamp_min(1))
        rank = (layout.cumsum(is_removed) - 1) % inserted_count
        translation = layout.gather(pairs.a, own_centre) - layout.gather(pairs.b, partner_centre)
        pairs = pairs.reordered(layout.take(order, rank))
        xyz = pairs.b[..., :3] + layout.expand(translation[:, :3])
        return is_removed, replace(pairs, b=torch.cat([xyz, pairs.b[..., 3:]], -1))

    def _mask_ball(self, pairs: Pairs, points: Tensor, centre_index: Tensor) -> Tensor:
        layout = pairs.layout
        distances = compute_relative_distances(points, centre_index, layout)
        max_count = self.max_share * layout.point_counts // 1
        if pairs.fixed:
            count = (pairs.share * layout.point_counts).round()
        elif self.knn:
            count = ((pairs.share * max_count).ceil() + 1).clamp_max(max_count)
        else:
            count = layout.sum(distances <= layout.expand(pairs.share)).clamp_max(max_count)
        return layout.mask_lowest(distances, count)
