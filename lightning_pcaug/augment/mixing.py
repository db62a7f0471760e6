"""The base of mixers: pairing, matching and the drawing of mixing weights."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from lightning_pcaug.augment.base import Augmentation, accepts_clouds
from lightning_pcaug.augment.draws import Rng, random_beta, random_uniform
from lightning_pcaug.augment.pairs import Pairs, call_mix, check_weights
from lightning_pcaug.augment.plans import Mixed, Plan
from lightning_pcaug.augment.search import match_points
from lightning_pcaug.ops.checks import check_range, to_full_precision
from lightning_pcaug.ops.matching import MIN_TOLERANCE
from lightning_pcaug.structures import Clouds, MixedLabels
from lightning_pcaug.structures.adapters import Batch
from lightning_pcaug.structures.validation import validate_fields

# Looser than the default of `match`: mixing trains as well with it, and matches in half the time.
TOLERANCE = 0.1


class Mixer(Augmentation, ABC):
    """The base class of mixers, which combine each cloud with another cloud of its batch.

    The other cloud is called the partner. A mixing weight is the partner's contribution, from 0 to
    1. A subclass overrides `mix` to choose that weight for each point. This class pairs the clouds,
    matches their points, and mixes points, fields and labels.

    Args:
        beta: Each cloud's intended mixing weight, `pairs.share`, is drawn from the distribution
            Beta(beta, beta). 1 is uniform, and 0 disables mixing.
        p: The probability that a cloud is mixed, from 0 to 1.
        tolerance: The relative error allowed in the matching's cost, as in `match`. Larger is
            faster.

    Attributes:
        needs_matching: Whether `pairs.b` is reordered so that its points match those of `pairs.a`.
        needs_saliency: Whether `mix` reads `pairs.saliency`, which costs one more backward pass per
            training step. True by default in a subclass that overrides `saliency`.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> class ReplaceLowest(pcaug.Mixer):
        ...     def mix(self, pairs):
        ...         rank = pairs.a[..., 1].argsort(dim=1).argsort(dim=1)
        ...         return rank < pairs.share[:, None] * rank.shape[1]
        >>> mixer = ReplaceLowest(p=1.0)
        >>> mixed = mixer(torch.rand(2, 100, 3), torch.tensor([0, 1]), weight=0.25)
        >>> mixed.soft_labels(num_classes=2)
        tensor([[0.7500, 0.2500],
                [0.2500, 0.7500]])
    """

    mixes_clouds = True
    needs_matching = True
    needs_saliency = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        is_declared = any("needs_saliency" in vars(x) for x in cls.__mro__ if x is not Mixer)
        if cls.saliency is not Mixer.saliency and not is_declared:
            cls.needs_saliency = True

    def __init__(self, beta: float = 1.0, p: float = 0.5, tolerance: float = TOLERANCE) -> None:
        super().__init__()
        check_range(beta, "beta", 0)
        check_range(p, "p", 0, 1)
        check_range(tolerance, "tolerance", MIN_TOLERANCE)
        self.beta, self.p, self.tolerance = beta, p, tolerance

    @abstractmethod
    def mix(self, pairs: Pairs) -> Tensor | tuple[Tensor, Pairs]:
        """Return the partner's `[B, N]` mixing weight at each point: a mask, or values in [0, 1].

        To reorder or translate the partner's points, return `(weights, pairs)` with a new `b`.

        Args:
            pairs: The clouds, their partners and the intended mixing weights.
        """

    def saliency(self, points: Tensor, gradient: Tensor) -> Tensor:
        """Return `[B, N]` scores of how much each point affects the loss.

        By default a score is the root mean square of the point's gradient.

        Args:
            points: The `[B, N, C]` clouds.
            gradient: The `[B, N, 3]` gradient of the loss, from `loss_gradient`.
        """
        return gradient.square().mean(-1).sqrt()

    @accepts_clouds
    def forward(
        self,
        points: Batch,
        labels: Tensor | MixedLabels | None = None,
        saliency: Tensor | None = None,
        weight: Tensor | float | None = None,
        rng: Rng = None,
        groups: Tensor | None = None,
    ) -> Mixed:
        """Mix a batch. A batch of one cloud is returned unchanged, with mixing weight 0.

        Args:
            points: A `[B, N, C]` tensor, or a batch of any other type that a `Transform` takes.
                Channels and fields follow their points.
            labels: `[B]` class indices. By default, the per-cloud field "label", if there is one.
            saliency: `[B, N]` scores from the method `saliency`, if the mixer needs them. By
                default, the per-point field "saliency".
            weight: The partner's mixing weight in the clouds that are mixed, from 0 to 1: one
                number or `[B]`. By default it is drawn.
            rng: The `torch.Generator` to draw from. By default, torch's global one.
            groups: `[B]` integers; only clouds of one group are paired. A cloud that is alone in
                its group is not mixed.

        Returns:
            The mixed points and labels, with the `Plan` that produced them.
        """
        clouds, restore = (
            (points, None) if isinstance(points, Clouds) else self.convert_input(points)
        )
        if labels is not None:
            labels = _convert_labels(labels, clouds)
            clouds = clouds.replace_unchecked(per_cloud={**clouds.per_cloud, "label": labels})
        if saliency is None:
            saliency = clouds.per_point.get("saliency")
        # An override of `draw` receives a dense batch as a tensor.
        takes_tensor = type(self).draw is not Mixer.draw and not clouds.is_packed
        plan = self.draw(clouds.points if takes_tensor else clouds, saliency, weight, rng, groups)
        return Mixed(plan.apply(clouds), plan, restore)

    def draw(
        self,
        points: Batch,
        saliency: Tensor | None = None,
        weight: Tensor | float | None = None,
        rng: Rng = None,
        groups: Tensor | None = None,
    ) -> Plan:
        """Return the `Plan` for mixing a batch, without applying it.

        A dense batch causes no device synchronisation.

        Args:
            points: The batch, as for `forward`.
            saliency: `[B, N]` scores, if the mixer needs them.
            weight: The partner's mixing weight, as for `forward`.
            rng: The `torch.Generator` to draw from. By default, torch's global one.
            groups: `[B]` integers; only clouds of one group are paired.
        """
        clouds = points if isinstance(points, Clouds) else self.convert_input(points)[0]
        points, layout = clouds.points, clouds.layout
        batch_size, is_packed = layout.batch_size, clouds.is_packed
        self._check_inputs(layout.shape, batch_size, saliency, groups)
        if is_packed:  # Empty clouds form their own groups.
            is_empty = (clouds.num_points_per_cloud == 0).long()
            groups = is_empty if groups is None else 2 * groups + is_empty
        partner = _assign_partners(random_uniform((batch_size,), rng, points).argsort(), groups)
        # Unmixed clouds keep this index, so it must be within the partner's size.
        index = _resample_partners(clouds, partner) if is_packed else layout.get_local_index()
        is_disabled = self.p == 0 or (self.beta == 0 and weight is None)
        if is_disabled or batch_size < 2 or points.shape[0] == 0:
            source = torch.zeros_like(index, dtype=torch.bool)
            return Plan(partner, index, source, None, clouds.offsets)

        is_mixed = random_uniform((batch_size,), rng, points) < self.p
        if groups is not None:
            is_mixed = is_mixed & (partner != torch.arange(batch_size, device=points.device))
        if weight is None:
            weights = random_beta(batch_size, self.beta, rng, points).clamp_min(1e-30)
        else:
            weights = _convert_weight(weight, batch_size, points.device)
            is_mixed = is_mixed & (weights > 0)
        is_mixed = layout.expand(is_mixed)

        rows = index if is_packed else None
        partner_points = layout.take_from(points, partner, rows)
        scores = None if saliency is None else (saliency, layout.take_from(saliency, partner, rows))
        pairs = Pairs(
            points, partner_points, index, weights, weight is not None, scores, rng, clouds.offsets
        )
        if self.needs_matching:
            # A cloud that is not mixed is matched with itself, which takes no time.
            targets = partner_points.where(is_mixed[..., None], points)
            pairs = pairs.reordered(match_points(points, targets, self.tolerance, layout))

        source, moved_pairs = call_mix(self.mix, pairs)
        source, offset = source.masked_fill(~is_mixed, 0), None
        check_weights(source, type(self).__name__)
        if moved_pairs is not None:
            pairs = moved_pairs
            unmoved = layout.take_from(points[..., :3], partner, pairs.index)
            offset = (to_full_precision(pairs.b[..., :3]) - unmoved) * is_mixed[..., None]
        return Plan(partner, pairs.index.where(is_mixed, index), source, offset, clouds.offsets)

    def _check_inputs(
        self,
        shape: tuple[int, ...],
        batch_size: int,
        saliency: Tensor | None,
        groups: Tensor | None,
    ) -> None:
        if groups is not None and groups.shape != (batch_size,):
            raise ValueError(f"groups must be [{batch_size}], got {list(groups.shape)}")
        if self.needs_saliency and saliency is None:
            raise ValueError(
                f"this {type(self).__name__} needs saliency=mixer.saliency(points, "
                "loss_gradient(classifier, points, labels)), or the per-point field 'saliency'"
            )
        if saliency is not None and saliency.shape != shape:
            raise ValueError(f"saliency must be {list(shape)}, got {list(saliency.shape)}")


def _assign_partners(order: Tensor, groups: Tensor | None) -> Tensor:
    """Return each cloud's predecessor in one cycle through the batch, or its group, in `order`."""
    if groups is None:
        return torch.empty_like(order).scatter_(0, order, order.roll(1))
    sorted_groups, permutation = groups[order].sort(stable=True)
    order = order[permutation]
    last_in_group = torch.searchsorted(sorted_groups, sorted_groups, right=True) - 1
    previous = order.roll(1).where(sorted_groups == sorted_groups.roll(1), order[last_in_group])
    return torch.empty_like(order).scatter_(0, order, previous)


def _resample_partners(clouds: Clouds, partner: Tensor) -> Tensor:
    """Return the per-point index that resamples each partner evenly to its cloud's size."""
    layout, counts = clouds.layout, clouds.num_points_per_cloud
    return layout.get_local_index() * layout.expand(counts[partner]) // layout.expand(counts)


def _convert_weight(weight: Tensor | float, batch_size: int, device: torch.device) -> Tensor:
    if isinstance(weight, int | float) and 0 <= weight <= 1:
        return torch.full((batch_size,), weight, dtype=torch.float32, device=device)
    weights = torch.as_tensor(weight, dtype=torch.float32)
    if weights.shape not in ((), (batch_size,)) or not ((weights >= 0) & (weights <= 1)).all():
        raise ValueError(f"weight must be one or {batch_size} numbers in [0, 1], got {weight}")
    return weights.to(device).expand(batch_size)


def _convert_labels(labels: Tensor | MixedLabels, clouds: Clouds) -> Tensor | MixedLabels:
    batch_size = clouds.batch_size
    if isinstance(labels, MixedLabels):
        validate_fields({"labels": labels}, {}, batch_size, clouds.points)
        return labels
    labels = torch.as_tensor(labels, device=clouds.points.device)
    if labels.shape == (batch_size, 1) and not labels.is_floating_point():
        return labels[:, 0]  # The HDF5 files of ModelNet store them so.
    if labels.shape != (batch_size,) or labels.is_floating_point():
        raise ValueError(
            f"labels must be [{batch_size}] class indices, got {labels.dtype} "
            f"{list(labels.shape)}; pass other labels as fields of Clouds"
        )
    return labels
