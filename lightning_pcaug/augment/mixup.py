"""Mixers that interpolate between each point and its match."""

import torch
from torch import Tensor

from lightning_pcaug.augment.base import supports_packed
from lightning_pcaug.augment.draws import random_choice
from lightning_pcaug.augment.geometry import compute_relative_distances
from lightning_pcaug.augment.mixing import TOLERANCE, Mixer
from lightning_pcaug.augment.pairs import Pairs
from lightning_pcaug.ops.checks import check_positive


class PointMixup(Mixer):
    """Moves every point of each cloud part of the way to its match in another cloud.

    The matches come from `match`. The fraction of the way is the same for all points of a cloud,
    and is the weight of the other cloud's label. A call takes points and labels, and returns
    `Mixed`: see `Mixer.forward`.

    Paper: PointMixup, Chen et al., 2020.

    Args:
        beta: The fraction is `min(u, 1 - u)`, with `u` drawn from the distribution Beta(beta,
            beta). 1 is uniform, smaller values favour fractions near 0, and 0 disables mixing.
        p: The probability that a cloud is mixed, from 0 to 1.
        tolerance: The relative error allowed in the matching's cost, as in `match`. Larger is
            faster.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> points = torch.stack([torch.zeros(100, 3), torch.ones(100, 3)])
        >>> mixed = pcaug.PointMixup()(points, torch.tensor([0, 1]), weight=0.25)
        >>> mixed.points[:, 0]  # The first point of each cloud.
        tensor([[0.2500, 0.2500, 0.2500],
                [0.7500, 0.7500, 0.7500]])
        >>> mixed.soft_labels(num_classes=2)
        tensor([[0.7500, 0.2500],
                [0.2500, 0.7500]])
    """

    capture_safe = True

    def __init__(self, beta: float = 1.0, p: float = 1.0, tolerance: float = TOLERANCE) -> None:
        super().__init__(beta, p, tolerance)

    @supports_packed
    def mix(self, pairs: Pairs) -> Tensor:
        weight = pairs.share if pairs.fixed else pairs.share.minimum(1 - pairs.share)
        return pairs.layout.expand(weight)


class SageMix(Mixer):
    """Interpolates between two matched clouds, and preserves one salient region of each.

    A point is salient if it has a large effect on the classifier's loss. One point is drawn from
    each cloud, by saliency. Points near the cloud's own move little, and those near the other
    cloud's move most of the way to their matches.

    A call takes points, labels and `saliency`, and returns `Mixed`: see `Mixer.forward`. Its
    `weight` sets the prior mixing weight, which the two regions adjust for each point.
    `CutMixModule` computes the saliency itself.

    Paper: SageMix, Lee et al., 2022.

    Args:
        sigma: The standard deviation of the Gaussian around each drawn point, in radii of its
            cloud; above 0. The paper uses 0.3 for DGCNN and 2.0 for PointNet.
        beta: The prior mixing weight is drawn from the distribution Beta(beta, beta). 1 is uniform,
            smaller values favour weights near 0 and 1, and 0 disables mixing.
        p: The probability that a cloud is mixed, from 0 to 1.
        tolerance: The relative error allowed in the matching's cost, as in `match`. Larger is
            faster.

    Examples:
        Each point has its own mixing weight, and their mean weights the label:

        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> points, labels = torch.rand(4, 64, 3), torch.arange(4)
        >>> mixer, classifier = pcaug.SageMix(), pcaug.PointNet(num_classes=4)
        >>> saliency = mixer.saliency(points, pcaug.loss_gradient(classifier, points, labels))
        >>> mixed = mixer(points, labels, saliency=saliency)
        >>> torch.allclose(mixed.source.mean(dim=1), mixed.labels.weight)
        True
    """

    capture_safe = True
    needs_saliency = True

    def __init__(
        self, sigma: float = 0.3, beta: float = 0.2, p: float = 1.0, tolerance: float = TOLERANCE
    ) -> None:
        super().__init__(beta, p, tolerance)
        check_positive(sigma, "sigma")
        self.sigma = sigma

    @supports_packed
    def mix(self, pairs: Pairs) -> Tensor:
        assert pairs.saliency is not None
        layout = pairs.layout
        own_centre = random_choice(pairs.saliency[0], pairs.rng, layout)
        separation = pairs.b - layout.expand(layout.gather(pairs.a, own_centre))
        scores = pairs.saliency[1] * separation[..., :3].float().norm(dim=-1)
        partner_centre = random_choice(scores, pairs.rng, layout)
        own_distances = compute_relative_distances(pairs.a, own_centre, layout)
        partner_distances = compute_relative_distances(pairs.b, partner_centre, layout)
        # The ratio of the two Gaussians as a logarithm, which cannot underflow far from both.
        log_ratio = (own_distances**2 - partner_distances**2) / (2 * self.sigma**2)
        return torch.sigmoid(layout.expand(pairs.share.logit()) + log_ratio)
