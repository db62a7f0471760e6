"""The seven corruptions of ModelNet-C (Ren et al., 2022), relative to each cloud's own size."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_pcaug.augment.affine import AffineMap
from lightning_pcaug.augment.draws import (
    Rng,
    random_choice,
    random_index,
    random_normal,
    random_uniform,
)
from lightning_pcaug.augment.geometry import (
    build_rotation_matrix,
    compute_bounding_ball,
    compute_distances,
    to_unit_ball,
)
from lightning_pcaug.augment.normals import move_points
from lightning_pcaug.augment.search import find_nearest_points
from lightning_pcaug.augment.transforms import ScaleAndShift
from lightning_pcaug.ops.checks import to_full_precision
from lightning_pcaug.structures import IGNORED, Clouds
from lightning_pcaug.structures.adapters import Batch, convert_to_clouds
from lightning_pcaug.structures.layout import Layout

LEVELS = range(1, 6)
MAX_CLUSTER_COUNT = 7


def scale_count(count: int, point_count: int | Tensor) -> Tensor:
    """Return a `count` that was defined for 1024 points, scaled to `point_count` points."""
    return (count * torch.as_tensor(point_count).double() / 1024).round().long()


def _scale_layout(layout: Layout, count: int) -> Layout:
    """Return the layout with a scaled `count` per cloud: at least 1, unless the cloud is empty."""
    sizes = torch.as_tensor(layout.point_counts)
    return layout.resize(scale_count(count, sizes).clamp_min(1).minimum(sizes))


def _scale_clouds(clouds: Clouds, level: int, rng: Rng) -> Clouds:
    limit, layout = 1.5 + 0.1 * level, clouds.layout
    centre, radius = compute_bounding_ball(clouds.points, layout)
    clouds = ScaleAndShift(1 / limit, limit, 0)(clouds, rng)
    return move_points(clouds, centre + radius * to_unit_ball(clouds.points, layout))


def _jitter_clouds(clouds: Clouds, level: int, rng: Rng) -> Clouds:
    xyz = clouds.xyz
    _, radius = compute_bounding_ball(xyz, clouds.layout)
    return move_points(clouds, xyz + 0.01 * level * radius * random_normal(xyz.shape, rng, xyz))


def _rotate_clouds(clouds: Clouds, level: int, rng: Rng) -> Clouds:
    xyz, limit = clouds.xyz, math.radians(6 * level)
    angles = random_uniform((clouds.batch_size, 3), rng, xyz, -limit, limit)
    matrix = build_rotation_matrix(angles.to(xyz.dtype))
    centre, _ = compute_bounding_ball(xyz, clouds.layout)
    rotated = AffineMap(matrix).apply(clouds.with_points(xyz - centre))
    return move_points(clouds, centre + rotated, matrix)


def _keep_lowest_scores(clouds: Clouds, scores: Tensor, target: Layout) -> Clouds:
    """Return as many points as `target` has, in ascending order of `scores`."""
    layout = clouds.layout
    index = layout.take(layout.argsort(scores), target.get_local_index(), target)
    return clouds.take(index, target)


def _drop_global(clouds: Clouds, level: int, rng: Rng) -> Clouds:
    scores = random_uniform(clouds.layout.shape, rng, clouds.points)
    return _keep_lowest_scores(clouds, scores, _scale_layout(clouds.layout, 896 - 128 * level))


def _assign_clusters(layout: Layout, rng: Rng, like: Tensor) -> Tensor:
    """Return the cluster of each point of `layout`. Each cloud has 1 to 7 clusters."""
    cluster_counts = 1 + random_index((layout.batch_size,), MAX_CLUSTER_COUNT, rng, like)
    return random_index(layout.shape, layout.expand(cluster_counts), rng, like)


def _drop_local(clouds: Clouds, level: int, rng: Rng) -> Clouds:
    points, layout = clouds.points, clouds.layout
    dropped_counts = scale_count(100 * level, layout.point_counts)
    dropped_layout = layout.resize(dropped_counts)
    clusters = _assign_clusters(dropped_layout, rng, points)
    is_dropped = points.new_zeros(layout.shape, dtype=torch.bool)
    for cluster in range(MAX_CLUSTER_COUNT):
        centre_index = random_choice((~is_dropped).float(), rng, layout)
        distances = compute_distances(points, centre_index, layout)
        distances = distances.masked_fill(is_dropped, math.inf)
        is_dropped |= layout.mask_lowest(distances, dropped_layout.sum(clusters == cluster))
    kept_layout = layout.resize(layout.point_counts - dropped_counts)
    return _keep_lowest_scores(clouds, is_dropped.byte(), kept_layout)


def _add_global(clouds: Clouds, level: int, rng: Rng) -> Clouds:
    added_layout = _scale_layout(clouds.layout, 10 * level)
    directions = F.normalize(random_normal((*added_layout.shape, 3), rng, clouds.points), dim=-1)
    lengths = random_uniform((*added_layout.shape, 1), rng, clouds.points) ** (1 / 3)
    return _append_points(clouds, directions * lengths, added_layout)


def _add_local(clouds: Clouds, level: int, rng: Rng) -> Clouds:
    points, layout = clouds.points, clouds.layout
    added_layout = _scale_layout(layout, 100 * level)
    clusters = _assign_clusters(added_layout, rng, points)
    shape = clouds.batch_size, MAX_CLUSTER_COUNT
    centre_index = random_index(shape, clouds.num_points_per_cloud[:, None], rng, points)
    sigmas = random_uniform(shape, rng, points, 0.075, 0.125)
    cloud_index = added_layout.expand(torch.arange(clouds.batch_size, device=points.device))
    centres = layout.gather(to_unit_ball(points, layout), centre_index)[cloud_index, clusters]
    noise = sigmas[cloud_index, clusters, None] * random_normal(centres.shape, rng, points)
    added = centres + noise
    added = added / added.square().sum(-1, keepdim=True).clamp_min(1)
    return _append_points(clouds, added, added_layout)


def _append_points(clouds: Clouds, unit_xyz: Tensor, added_layout: Layout) -> Clouds:
    """Append points, given in radii from each cloud's centre.

    Each takes its channels and fields from the nearest existing point, but has no part label.
    """
    xyz, layout = clouds.xyz, clouds.layout
    centre = layout.mean(xyz)
    radius = layout.amax((xyz - layout.expand(centre)).norm(dim=-1))[:, None]
    added = added_layout.expand(centre) + added_layout.expand(radius) * unit_xyz
    target = layout.resize(torch.as_tensor(layout.point_counts + added_layout.point_counts))
    joined = layout.concatenate(xyz, added, target)
    if clouds.points.shape[-1] == 3 and not clouds.per_point:
        return clouds.replace(points=joined, offsets=target.offsets)
    nearest = find_nearest_points(xyz, layout, added, added_layout)
    result = clouds.take(layout.concatenate(layout.get_local_index(), nearest, target), target)
    if (parts := result.per_point.get("parts")) is not None:
        is_added = target.get_local_index() >= target.expand(clouds.num_points_per_cloud)
        parts[is_added] = 0 if parts.is_floating_point() else IGNORED
    return move_points(result, joined)


_FUNCTIONS: dict[str, Callable[[Clouds, int, Rng], Clouds]] = {
    "scale": _scale_clouds,
    "jitter": _jitter_clouds,
    "rotate": _rotate_clouds,
    "drop_global": _drop_global,
    "drop_local": _drop_local,
    "add_global": _add_global,
    "add_local": _add_local,
}
CORRUPTIONS = tuple(_FUNCTIONS)
"""The names of the seven corruptions that `corrupt` applies."""


def corrupt[Input: Batch](points: Input, name: str, level: int, rng: Rng = None) -> Input:
    """Apply one of the seven corruptions of the ModelNet-C robustness benchmark.

    Lengths are in radii of each cloud, where the radius is the greatest distance from the mean.
    Counts are for 1024 points, and proportional for other sizes.

    - "scale": scales each axis by a factor of up to `1.5 + 0.1 * level`, or down by the same, then
      restores the mean and radius.
    - "jitter": adds Gaussian noise with a standard deviation of `0.01 * level`.
    - "rotate": rotates about the mean, by up to `6 * level` degrees about each axis.
    - "drop_global": keeps `896 - 128 * level` random points.
    - "drop_local": removes `100 * level` points, in 1 to 7 clusters.
    - "add_global": adds `10 * level` points, uniformly within the radius.
    - "add_local": adds `100 * level` points, in 1 to 7 clusters on the surface.

    Paper: ModelNet-C, Ren et al., 2022.

    Args:
        points: One cloud or a batch, of any type that a `Transform` takes.
        name: The corruption. `CORRUPTIONS` holds the seven names.
        level: The severity, an integer from 1 to 5.
        rng: The `torch.Generator` to draw from. By default, torch's global one.

    Returns:
        The corrupted clouds, in the type of `points`.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> points = torch.rand(1024, 3)
        >>> [len(pcaug.corrupt(points, "drop_local", level)) for level in range(1, 6)]
        [924, 824, 724, 624, 524]
        >>> len(pcaug.corrupt(points, "add_global", level=5))
        1074
    """
    clouds, restore, _ = convert_to_clouds(points)
    if name not in _FUNCTIONS:
        raise ValueError(f"name must be one of {CORRUPTIONS}, got {name!r}")
    if level not in LEVELS:
        raise ValueError(f"level must be an integer from 1 to 5, got {level}")
    if len(clouds.points) == 0:
        return restore(clouds)
    result = _FUNCTIONS[name](clouds.with_points(to_full_precision(clouds.points)), level, rng)
    return restore(result.with_points(result.points.to(clouds.points.dtype)))
