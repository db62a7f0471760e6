"""Applies augmentations to a random subset of the batch, with one draw for each cloud."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from lightning_pcaug.augment.base import supports_packed
from lightning_pcaug.augment.compose import Compose
from lightning_pcaug.augment.draws import Rng, random_uniform
from lightning_pcaug.augment.scenes.parameters import sample_mask
from lightning_pcaug.augment.transform import Transform
from lightning_pcaug.ops.checks import check_range
from lightning_pcaug.ops.packed import repeat_per_point
from lightning_pcaug.structures import Clouds, MixedLabels, concatenate_clouds
from lightning_pcaug.structures.fields import merge_field


class BranchingTransform(Transform):
    """Applies at most one of its branches to each cloud. A subclass overrides `sample_branches`."""

    def sample_branches(self, clouds: Clouds, rng: Rng) -> list[tuple[nn.Module, Tensor]]:
        """Return each branch with the `[B]` mask of the clouds that take it."""
        raise NotImplementedError

    @supports_packed
    def transform(self, clouds: Clouds, rng: Rng) -> Clouds:
        result = clouds
        for branch, mask in self.sample_branches(clouds, rng):
            result = _apply_where(branch, mask, clouds, result, rng)
        return result


class RandomApply(BranchingTransform):
    """Applies a sequence of augmentations to each cloud with probability `p`.

    The steps run on the whole batch, and each cloud then takes either its result or its input. If a
    step has its own `p` argument, using that is faster.

    Args:
        transforms: The steps, as for `Compose`. They must keep the number of clouds and add no
            field.
        p: The probability of applying all the steps to a cloud, from 0 to 1.

    Examples:
        Some of 100 clouds are scaled, and the others are unchanged:

        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> augment = pcaug.RandomApply([pcaug.Scale(2.0, 2.0)], p=0.5)
        >>> augment(torch.ones(100, 10, 3)).unique()
        tensor([1., 2.])
    """

    capture_safe = True

    def __init__(self, transforms: Sequence[nn.Module], p: float = 0.5) -> None:
        super().__init__()
        check_range(p, "p", 0, 1)
        self.branch, self.p = Compose(transforms), p

    def sample_branches(self, clouds: Clouds, rng: Rng) -> list[tuple[nn.Module, Tensor]]:
        return [(self.branch, sample_mask(clouds, self.p, rng))]


class RandomChoice(BranchingTransform):
    """Applies one of several augmentations to each cloud, chosen at random.

    Each alternative runs on the whole batch, so a mixer can take any cloud as a partner.

    Args:
        transforms: The alternatives. They must keep the number of clouds and add no field.
        weights: The relative probability of each alternative, at least 0. By default they are
            equal.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> augment = pcaug.RandomChoice([pcaug.Scale(2.0, 2.0), pcaug.Scale(3.0, 3.0)])
        >>> augment(torch.ones(100, 10, 3)).unique()
        tensor([2., 3.])
    """

    capture_safe = True

    def __init__(
        self, transforms: Sequence[nn.Module], weights: Sequence[float] | None = None
    ) -> None:
        super().__init__()
        self.branches = nn.ModuleList(Compose([step]) for step in transforms)
        if not self.branches:
            raise ValueError("transforms must hold at least one alternative")
        if weights is not None and not (
            len(weights) == len(self.branches) and min(weights) >= 0 and sum(weights) > 0
        ):
            raise ValueError(
                f"weights must be {len(self.branches)} non-negative numbers with a positive sum, "
                f"got {weights}"
            )
        self.weights = weights

    def sample_branches(self, clouds: Clouds, rng: Rng) -> list[tuple[nn.Module, Tensor]]:
        weights = self.weights or [1.0] * len(self.branches)
        draws = random_uniform((clouds.batch_size,), rng, clouds.points)
        limits = [sum(weights[:count]) / sum(weights) for count in range(len(weights) + 1)]
        masks = [(draws >= start) & (draws < end) for start, end in pairwise(limits)]
        return list(zip(self.branches, masks, strict=True))


def _apply_where(
    branch: nn.Module, mask: Tensor, clouds: Clouds, other: Clouds, rng: Rng
) -> Clouds:
    """Return `branch(clouds)` for the clouds in the `[B]` `mask`, and `other` for the rest."""
    # A single sample needs no merging. Batches always take the general path, so that the type of
    # the result, and any error, do not depend on the draws.
    if clouds.is_packed and clouds.batch_size == 1 and mask.is_cpu:
        return validate_branch(branch(clouds, rng), clouds) if mask.item() else other
    return merge_clouds(mask, validate_branch(branch(clouds, rng), clouds), other)


def validate_branch(result: Clouds, original: Clouds) -> Clouds:
    if result.batch_size != original.batch_size:
        raise ValueError(
            f"a step of RandomApply or RandomChoice changed the batch size from "
            f"{original.batch_size} to {result.batch_size}: apply it outside, with its own p"
        )
    added = result.per_point.keys() - original.per_point.keys()
    added |= result.per_cloud.keys() - original.per_cloud.keys()
    if added or result.points.shape[-1] != original.points.shape[-1]:
        raise ValueError(
            "a step of RandomApply or RandomChoice changed the channels or added the fields "
            f"{sorted(added)}, which the other clouds would lack: apply it outside"
        )
    return result


def merge_clouds(mask: Tensor, chosen: Clouds, other: Clouds) -> Clouds:
    """Return the clouds of `chosen` in `mask`, and those of `other` elsewhere."""
    per_cloud = {
        name: _merge_cloud_field(mask, values, other.per_cloud[name])
        for name, values in chosen.per_cloud.items()
    }
    # A field that a step removed, such as stale grid coordinates, is removed from every cloud.
    names = [name for name in chosen.per_point if name in other.per_point]
    if chosen.offsets is not other.offsets or chosen.points.shape != other.points.shape:
        both = [
            x.replace(per_cloud={}, per_point={name: x.per_point[name] for name in names})
            for x in (chosen, other)
        ]
        index = torch.arange(len(mask), device=mask.device) + len(mask) * ~mask
        return concatenate_clouds(both).select_clouds(index).replace(per_cloud=per_cloud)
    if chosen.offsets is not None:
        mask = repeat_per_point(mask, chosen.offsets, len(chosen.points))
    per_point = {k: _merge_rows(mask, chosen.per_point[k], other.per_point[k]) for k in names}
    points = _merge_rows(mask, chosen.points, other.points)
    return chosen.replace(points=points, per_cloud=per_cloud, per_point=per_point)


def _merge_cloud_field(mask: Tensor, chosen: object, other: object) -> object:
    if chosen is other:
        return chosen
    if isinstance(chosen, Tensor) and isinstance(other, Tensor):
        return _merge_rows(mask, chosen, other)
    if isinstance(chosen, (Tensor, MixedLabels)) and isinstance(other, (Tensor, MixedLabels)):
        return MixedLabels(other, chosen, mask.float())
    # Names and other values on the host stay with their cloud under every augmentation.
    return other


def _merge_rows(mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    if chosen is other:
        return chosen
    return merge_field(mask.view(-1, *[1] * (chosen.ndim - 1)), chosen, other)
