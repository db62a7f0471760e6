"""Scene mixers. Labels are not blended, but follow their points like any per-point field."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_pcaug.augment.base import supports_packed
from lightning_pcaug.augment.draws import Rng, random_index, random_uniform
from lightning_pcaug.augment.normals import move_points
from lightning_pcaug.augment.scenes.affine import build_axis_rotation
from lightning_pcaug.augment.scenes.parameters import sample_mask
from lightning_pcaug.augment.scenes.segments import (
    assemble_segments,
    join_segments,
    sample_partners,
    separate_instances,
)
from lightning_pcaug.augment.transform import Transform
from lightning_pcaug.ops import packed
from lightning_pcaug.ops.checks import check_range
from lightning_pcaug.structures import Clouds
from lightning_pcaug.structures.fields import index_field


def _get_sensor_axes(clouds: Clouds) -> tuple[Tensor, ...]:
    """Return the `[T]` forward, left and up coordinates: x, y and z if z is up."""
    columns = clouds.xyz.detach().unbind(1)
    return tuple(columns[(clouds.up_index + step) % 3] for step in (1, 2, 3))


class SceneMixer(Transform):
    """The base of mixers that combine whole regions of scenes, without matching points.

    The field "grid_coord" is removed, since the scenes' grids differ: mix before `GridSample`.

    Args:
        p: The probability of mixing each scene.
        instance_field: The per-point field of instance ids, if there is one. Ids from different
            sources are shifted apart.
        ignore_instance: The id of points outside any instance. It and negative ids are kept.
    """

    mixes_clouds = True

    def __init__(self, p: float, instance_field: str, ignore_instance: int) -> None:
        super().__init__()
        check_range(p, "p", 0, 1)
        self.p, self.instance_field, self.ignore_instance = p, instance_field, ignore_instance

    def merge_segments(self, segments: Clouds, first_segments: Tensor, per_cloud: dict) -> Clouds:
        """Join consecutive `segments` into scenes, which start at `[B']` `first_segments`."""
        if self.instance_field in segments.per_point:
            ids = segments.per_point[self.instance_field]
            ids = separate_instances(
                ids, segments.get_offsets(), first_segments, self.ignore_instance
            )
            segments = segments.with_fields(**{self.instance_field: ids})
        return join_segments(segments, first_segments, per_cloud)


class Mix3D(SceneMixer):
    """Merges consecutive pairs of scenes in a batch: 0 with 1, 2 with 3, and so on.

    Points are not moved, so put `Centre` first to make the scenes overlap. Per-point labels follow
    their points. Each merged pair becomes one scene, with the per-cloud fields of its first, so the
    batch shrinks. An odd last scene is not merged. The field "grid_coord" is removed, so put
    `GridSample` afterwards.

    Paper: Mix3D, Nekrasov et al., arXiv 2110.02210.

    Args:
        p: The probability of merging each pair, from 0 to 1.
        instance_field: The name of the per-point field of instance ids, if there is one. Ids are
            shifted so that instances from different scenes stay distinct.
        ignore_instance: The id of points that belong to no instance. It is never shifted, nor is a
            negative id.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> batch = {
        ...     "coord": torch.rand(5, 3),
        ...     "instance": torch.tensor([0, 1, 0, 1, -1]),
        ...     "offset": torch.tensor([2, 5]),
        ... }
        >>> mixed = pcaug.Mix3D(p=1.0)(batch)
        >>> mixed["offset"], mixed["instance"]
        (tensor([5]), tensor([ 0,  1,  2,  3, -1]))
    """

    def __init__(
        self, p: float = 0.8, instance_field: str = "instance", ignore_instance: int = -1
    ) -> None:
        super().__init__(p, instance_field, ignore_instance)

    @supports_packed
    def transform(self, clouds: Clouds, rng: Rng) -> Clouds:
        is_first = ~sample_mask(clouds, self.p, rng)
        is_first[::2] = True
        first_scenes = is_first.nonzero()[:, 0]
        per_cloud = {name: index_field(x, first_scenes) for name, x in clouds.per_cloud.items()}
        mixed = self.merge_segments(clouds.to_packed(), first_scenes, per_cloud)
        has_equal_sizes = self.p == 0 or (self.p == 1 and clouds.batch_size % 2 == 0)
        return mixed.to_dense() if has_equal_sizes and not clouds.is_packed else mixed


class PolarMix(SceneMixer):
    """Swaps half of each LiDAR sweep with another sweep's, and pastes in that sweep's objects.

    The sensor must be at the origin. The other sweep, the partner, comes from the same batch. The
    swapped half spans the azimuths from `a` to `a + 180` degrees, with `a` drawn uniformly from
    -180 to 0. The partner's points of `classes` are added three times: unmoved, rotated about the
    up axis by 0 to 120 degrees, and rotated by 120 to 240 degrees.

    Per-point labels follow their points. The field "grid_coord" is removed, so put `GridSample`
    afterwards.

    Paper: PolarMix, Xiao et al., 2022.

    Args:
        classes: The labels of the objects to paste. If empty, only the halves are swapped.
        label_field: The name of the per-point field of labels.
        swap_p: The probability that a mixed scene has its half swapped, from 0 to 1.
        p: The probability of mixing each scene, from 0 to 1.
        instance_field: The name of the per-point field of instance ids, if there is one. Ids are
            shifted so that instances from different scenes stay distinct.
        ignore_instance: The id of points that belong to no instance. It is never shifted, nor is a
            negative id.

    Examples:
        The first sweep receives three copies of the second's point of class 9:

        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> batch = {
        ...     "coord": torch.randn(4, 3),
        ...     "segment": torch.tensor([0, 0, 1, 9]),
        ...     "offset": torch.tensor([2, 4]),
        ... }
        >>> mixed = pcaug.PolarMix(classes=[9], swap_p=0.0)(batch)
        >>> mixed["segment"], mixed["offset"]
        (tensor([0, 0, 9, 9, 9, 1, 9]), tensor([5, 7]))
    """

    def __init__(
        self,
        classes: Sequence[int],
        label_field: str = "segment",
        swap_p: float = 0.5,
        p: float = 1.0,
        instance_field: str = "instance",
        ignore_instance: int = -1,
    ) -> None:
        super().__init__(p, instance_field, ignore_instance)
        check_range(swap_p, "swap_p", 0, 1)
        self.classes, self.label_field, self.swap_p = classes, label_field, swap_p

    @supports_packed
    def transform(self, clouds: Clouds, rng: Rng) -> Clouds:
        clouds = clouds.to_packed()
        offsets, total = clouds.get_offsets(), len(clouds.points)
        partners, receivers = sample_partners(clouds, rng)
        is_mixed = sample_mask(clouds, self.p, rng)
        is_swapped = is_mixed & sample_mask(clouds, self.swap_p, rng)
        start, first, second = random_uniform((3, clouds.batch_size), rng, clouds.points)

        # The sector is a half-plane. A zero normal makes it empty.
        forward, left, _ = _get_sensor_axes(clouds)
        azimuth = -math.pi * start
        normals = torch.stack([-azimuth.sin(), azimuth.cos()]) * is_swapped

        def mask_sector(normals: Tensor) -> Tensor:
            a, b = (packed.repeat_per_point(row, offsets, total) for row in normals)
            return (forward * a).addcmul_(left, b) > 0

        is_pasted = self._mask_classes(clouds)
        is_pasted &= packed.repeat_per_point(is_mixed[receivers], offsets, total)
        kept = packed.select_masked(~mask_sector(normals), offsets)
        received = packed.select_masked(mask_sector(normals[:, receivers]) | is_pasted, offsets)
        pasted = packed.select_masked(is_pasted, offsets)
        segments = assemble_segments(clouds, kept, [received, pasted, pasted], partners)

        zero = torch.zeros_like(first)
        angles = torch.stack([zero, zero, first, 1 + second], 1).flatten() * (2 * math.pi / 3)
        matrix = build_axis_rotation(angles.to(forward.dtype)[:, None], clouds.up_index)
        xyz = packed.apply_affine(segments.xyz, segments.get_offsets(), matrix)
        first_segments = torch.arange(0, segments.batch_size, 4, device=offsets.device)
        segments = move_points(segments, xyz, matrix)
        return self.merge_segments(segments, first_segments, dict(clouds.per_cloud))

    def _mask_classes(self, clouds: Clouds) -> Tensor:
        if not self.classes:
            return clouds.points.new_zeros(len(clouds.points), dtype=torch.bool)
        labels = clouds.per_point.get(self.label_field)
        if labels is None or labels.numel() != len(clouds.points):
            shapes = {name: list(values.shape) for name, values in clouds.per_point.items()}
            raise ValueError(
                f"PolarMix needs one label per point in label_field={self.label_field!r}, but the "
                f"per-point fields are {shapes}"
            )
        classes = torch.tensor(self.classes).to(labels.device, non_blocking=True)
        return torch.isin(labels.flatten().long(), classes)


class LaserMix(SceneMixer):
    """Interleaves two LiDAR sweeps, by taking bands of inclination alternately from each.

    The sensor must be at the origin. A point's inclination is its angle above the horizontal, as
    seen from there. The top band is the sweep's own, and the other sweep comes from the same batch.

    Per-point labels follow their points. The field "grid_coord" is removed, so put `GridSample`
    afterwards.

    Paper: LaserMix, Kong et al., 2023.

    Args:
        inclination_degrees: The sensor's lowest and highest inclination, in degrees. This range is
            divided into equal bands, and points outside it belong to the outer ones. The default is
            that of the KITTI data set.
        band_counts: The possible numbers of bands, each at least 2. Each scene draws one uniformly.
        p: The probability of mixing each scene, from 0 to 1.
        instance_field: The name of the per-point field of instance ids, if there is one. Ids are
            shifted so that instances from different scenes stay distinct.
        ignore_instance: The id of points that belong to no instance. It is never shifted, nor is a
            negative id.

    Examples:
        Each sweep keeps its high point, and takes the other's low point:

        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> high, low = [10.0, 0.0, 0.0], [10.0, 0.0, -4.0]
        >>> batch = {
        ...     "coord": torch.tensor([high, low, high, low]),
        ...     "segment": torch.tensor([1, 1, 2, 2]),
        ...     "offset": torch.tensor([2, 4]),
        ... }
        >>> pcaug.LaserMix(band_counts=[2])(batch)["segment"]
        tensor([1, 2, 2, 1])
    """

    def __init__(
        self,
        inclination_degrees: Sequence[float] = (-25.0, 3.0),
        band_counts: Sequence[int] = (3, 4, 5, 6),
        p: float = 1.0,
        instance_field: str = "instance",
        ignore_instance: int = -1,
    ) -> None:
        super().__init__(p, instance_field, ignore_instance)
        if len(inclination_degrees) != 2 or not inclination_degrees[0] < inclination_degrees[1]:
            raise ValueError(f"inclination_degrees must be (low, high), got {inclination_degrees}")
        if not band_counts or min(band_counts) < 2:
            raise ValueError(f"band_counts must be numbers of at least 2, got {band_counts}")
        self.inclination_degrees, self.band_counts = inclination_degrees, band_counts

    @supports_packed
    def transform(self, clouds: Clouds, rng: Rng) -> Clouds:
        clouds = clouds.to_packed()
        offsets = clouds.get_offsets()
        partners, receivers = sample_partners(clouds, rng)
        forward, left, up = _get_sensor_axes(clouds)
        choices = torch.tensor(self.band_counts, dtype=up.dtype).to(up.device, non_blocking=True)
        band_counts = choices[random_index((clouds.batch_size,), len(choices), rng, up)]
        # A single band is all of the scene's own points.
        band_counts = band_counts.where(sample_mask(clouds, self.p, rng), 1)

        low, high = map(math.radians, self.inclination_degrees)
        inclination = up.contiguous().atan2((forward * forward).addcmul_(left, left).sqrt_())
        band_position = ((high - inclination) / (high - low)).clamp_(0, 1 - 1e-6)[:, None]

        def mask_odd_bands(band_counts: Tensor) -> Tensor:
            bands = packed.scale_and_shift(band_position, offsets, band_counts[:, None])
            return bands[:, 0].int().bitwise_and_(1).bool()

        kept = packed.select_masked(~mask_odd_bands(band_counts), offsets)
        received = packed.select_masked(mask_odd_bands(band_counts[receivers]), offsets)
        segments = assemble_segments(clouds, kept, [received], partners)
        first_segments = torch.arange(0, segments.batch_size, 2, device=offsets.device)
        return self.merge_segments(segments, first_segments, dict(clouds.per_cloud))
