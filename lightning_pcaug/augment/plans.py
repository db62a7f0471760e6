"""The parameters that a mixer has drawn, and their application to points, labels and features."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_pcaug.augment.normals import map_normals, move_points
from lightning_pcaug.ops.checks import to_full_precision
from lightning_pcaug.pictures import View
from lightning_pcaug.structures import Clouds, MixedLabels
from lightning_pcaug.structures.adapters import Batch, convert_to_clouds
from lightning_pcaug.structures.fields import (
    convert_like,
    convert_to_tensor,
    index_field,
    is_sequence,
    merge_field,
)
from lightning_pcaug.structures.layout import get_layout


@dataclass(frozen=True)
class Plan:
    """The random choices of a mixer for one batch, from `Mixer.draw`.

    Its methods mix points, labels and features in the same way. Its shapes do not depend on the
    random draws. For a packed batch, `[B, N]` below is `[T]`. Each mixed cloud keeps its point
    count.

    Attributes:
        partner: `[B]`, the index of the cloud that each was paired with; its own if there was no
            other.
        index: `[B, N]`, for each point, the index of its counterpart in the partner.
        source: `[B, N]`, the partner's mixing weight at each point, from 0 to 1; a boolean mask if
            points are replaced.
        offset: `[B, N, 3]`, the translation of the partner's points, if any.
        cloud_offsets: The `offsets` of a packed batch.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> points = torch.rand(2, 100, 3)
        >>> plan = pcaug.PointCutMix(p=1.0).draw(points, weight=0.25)
        >>> mixed_points = plan.apply(points)
        >>> plan.combine(torch.tensor([0.0, 8.0]))  # Regression targets.
        tensor([2., 6.])
    """

    partner: Tensor
    index: Tensor
    source: Tensor
    offset: Tensor | None
    cloud_offsets: Tensor | None = None

    @property
    def weight(self) -> Tensor:
        """`[B]`, the mixing weight of the partner's label: the mean of `source`. 0 if not mixed."""
        return get_layout(self.source, self.cloud_offsets).mean(to_full_precision(self.source))

    def carry(self, per_point: Tensor) -> Tensor:
        """Return per-point values, mixed in the same way as their points.

        At an interpolated point, floats are interpolated. Other types take the value of the cloud
        with the larger mixing weight.

        Args:
            per_point: `[B, N, ...]` values, such as part labels or features.
        """
        if isinstance(per_point, np.ndarray):
            return convert_like(self.carry(convert_to_tensor(per_point)), per_point)
        if per_point.shape[: self.source.ndim] != self.source.shape:
            raise ValueError(
                f"expected {list(self.source.shape)} values or rows, got {list(per_point.shape)}"
            )
        layout = get_layout(self.source, self.cloud_offsets)
        return _blend_values(
            per_point, layout.take_from(per_point, self.partner, self.index), self.source
        )

    def combine(self, per_cloud: Any) -> Any:
        """Return per-cloud values, mixed by `weight`.

        Floats are interpolated, and class indices become `MixedLabels`. Values that are not
        numbers, such as a list of names, are returned unchanged.

        Args:
            per_cloud: `[B, ...]` values, such as labels.
        """
        if not isinstance(per_cloud, Tensor) and _holds_numbers(per_cloud):
            per_cloud = torch.as_tensor(per_cloud, device=self.partner.device)
        if not isinstance(per_cloud, (Tensor, MixedLabels)):
            return per_cloud
        others = index_field(per_cloud, self.partner)
        if isinstance(per_cloud, Tensor) and per_cloud.is_floating_point():
            return _blend_values(per_cloud, others, self.weight)
        return MixedLabels(per_cloud, others, self.weight)

    def apply[Input: Batch](self, points: Input) -> Input:
        """Return the mixed batch in the type of `points`, with all its fields mixed.

        Args:
            points: The batch that the plan was drawn for, or another of the same point counts.
        """
        if not isinstance(points, Clouds):
            clouds, restore, _ = convert_to_clouds(points)
            return restore(self.apply(clouds))
        clouds = points
        mixed: Any = clouds.replace_unchecked(
            points=self.carry(clouds.points),
            per_cloud={name: self.combine(values) for name, values in clouds.per_cloud.items()},
            per_point={name: self.carry(values) for name, values in clouds.per_point.items()},
        )
        if self.offset is not None:
            mixed = move_points(mixed, mixed.points[..., :3] + self.source[..., None] * self.offset)
        if self.source.is_floating_point():
            mixed = map_normals(mixed, self._normalise_interpolated)
        return mixed

    def _normalise_interpolated(self, normals: Tensor) -> Tensor:
        is_interpolated = (self.source > 0) & (self.source < 1)
        return F.normalize(normals, dim=-1).where(is_interpolated[..., None], normals)


@dataclass(frozen=True)
class Mixed:
    """The result of calling a mixer: mixed points, mixed labels, and how they were mixed.

    Attributes:
        clouds: The mixed clouds with their fields. The labels are the per-cloud field "label".
        plan: The mixer's random choices.
        restore: The function that converts `clouds` to the type of the mixer's input.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> mixed = pcaug.PointCutMix()(torch.rand(8, 256, 3), torch.arange(8) % 4)
        >>> mixed.points.shape
        torch.Size([8, 256, 3])
        >>> logits = torch.zeros(8, 4)  # In training: classifier(mixed.points).
        >>> torch.nn.functional.cross_entropy(logits, mixed.labels)
        tensor(1.3863)
    """

    clouds: Clouds
    plan: Plan
    restore: Callable[[Clouds], Any] | None = field(default=None, repr=False)

    @property
    def data(self) -> Any:
        """The mixed batch in the type of the mixer's input, such as a PyG `Batch`."""
        return self.clouds if self.restore is None else self.restore(self.clouds)

    @property
    def points(self) -> Tensor:
        """The mixed points: `[B, N, C]`, or `[T, C]` if packed."""
        return self.clouds.points

    @property
    def labels(self) -> MixedLabels:
        """The classes of each cloud and its partner, and the partner's mixing weight."""
        if "label" not in self.clouds.per_cloud:
            raise KeyError(
                "the mixer was called without labels: pass labels=, or Clouds with the per-cloud "
                f"field 'label'. The per-cloud fields {list(self.clouds.per_cloud)} were mixed: "
                "read them from mixed.data"
            )
        return self.clouds.per_cloud["label"]

    @property
    def partner(self) -> Tensor:
        """`[B]`, the index of the cloud that each was paired with."""
        return self.plan.partner

    @property
    def index(self) -> Tensor:
        """`[B, N]`, for each point, the index of its counterpart in the partner."""
        return self.plan.index

    @property
    def weight(self) -> Tensor:
        """`[B]`, the mixing weight of the partner's label. 0 if the cloud was not mixed."""
        return self.plan.weight

    @property
    def source(self) -> Tensor:
        """`[B, N]`, the partner's mixing weight at each point, in floating point."""
        return to_full_precision(self.plan.source)

    def soft_labels(self, num_classes: int) -> Tensor:
        """Return the mixed labels as `[B, num_classes]` probabilities.

        Args:
            num_classes: The number of classes.
        """
        return self.labels.soft(num_classes)

    def carry(self, per_point: Tensor) -> Tensor:
        """Return per-point values, mixed in the same way as their points: see `Plan.carry`.

        Args:
            per_point: `[B, N, ...]` values, such as part labels.
        """
        return self.plan.carry(per_point)

    def views(self, original: Batch) -> dict[str, View]:
        """Return the original clouds, their partners and the mixed clouds, for `plot_clouds`.

        Args:
            original: The batch that was passed to the mixer.
        """
        labels = self.clouds.per_cloud.get("label")
        classes: tuple[Tensor, ...] = ()
        if isinstance(labels, MixedLabels):
            sources = labels.own, labels.partner
            classes = tuple(x.primary if isinstance(x, MixedLabels) else x for x in sources)
        if not isinstance(original, Clouds):
            original = convert_to_clouds(original, self.clouds.channels).clouds
        own, partner = original.view(0.0, classes[:1]), self.plan.partner
        parts = None if own.parts is None else own.parts[partner]
        return {
            "original": own,
            "partner": View(own.points[partner], 1.0, classes[1:], parts),
            "mix": self.clouds.view(self.source.detach(), classes),
        }


def _holds_numbers(per_cloud: object) -> bool:
    if isinstance(per_cloud, np.ndarray):
        return per_cloud.ndim > 0 and per_cloud.dtype.kind in "biuf"
    if not (isinstance(per_cloud, (list, tuple)) and is_sequence(per_cloud)):
        return False
    return all(isinstance(x, (int, float, np.number)) for x in per_cloud)


def _blend_values(own: Tensor, partner: Tensor, source: Tensor) -> Tensor:
    source = source.view(source.shape + (1,) * (own.ndim - source.ndim))
    if not source.is_floating_point():
        return merge_field(source.bool(), partner, own)
    dominant = merge_field(source > 0.5, partner, own)
    if not own.is_floating_point():
        return dominant
    return dominant.where((source == 0) | (source == 1), own.lerp(partner, source.to(own.dtype)))
