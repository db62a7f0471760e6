"""Applies one draw of a transform to several inputs that share a coordinate system."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from lightning_pcaug.augment.affine import AffineTransform, call_sample_affine
from lightning_pcaug.augment.base import Augmentation, apply_augmentation, get_name
from lightning_pcaug.augment.compose import Compose
from lightning_pcaug.augment.draws import Rng
from lightning_pcaug.augment.fusion import is_fusable
from lightning_pcaug.augment.normals import move_points
from lightning_pcaug.augment.scenes.attributes import AttributeTransform, find_attribute
from lightning_pcaug.augment.scenes.choice import BranchingTransform, merge_clouds, validate_branch
from lightning_pcaug.internals import unwrap_compiled
from lightning_pcaug.ops.packed import get_cloud_index, select_masked
from lightning_pcaug.serialization.classes import is_overridden
from lightning_pcaug.structures import Clouds, Selection
from lightning_pcaug.structures.adapters import Batch, convert_to_clouds
from lightning_pcaug.structures.channels import FIELD_NAMES

Step = Callable[..., Any]

# The per-point field of a union that says which input each point belongs to.
INPUT_INDEX = "apply_jointly_input"


def apply_jointly(transform: Step, *inputs: Batch, rng: Rng = None) -> tuple[Any, ...]:
    """Apply a transform with the same random parameters to several inputs.

    This keeps an input aligned with its target, as in shape completion. Cloud `i` of each input is
    transformed together with cloud `i` of the others:

    - An affine map is computed from the first input alone, so `Centre` reveals nothing about a
      target.
    - A deformation or a crop treats the clouds as one, and so uses the same centre, radius, anchors
      or region for all.
    - Per-point noise is independent at every point.
    - Dropout, grid sampling and shuffling are applied to each input separately.

    Args:
        transform: A transform, a `Compose`, or any other step that `Compose` takes, except a mixer.
        *inputs: Batches with equal numbers of clouds, or single clouds, of any type that a
            `Transform` takes. Their point counts may differ.
        rng: The `torch.Generator` to draw from. By default, torch's global one.

    Returns:
        One result for each input, of its type.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> complete = torch.rand(8, 1024, 3)
        >>> partial = complete[:, :256]
        >>> partial, complete = pcaug.apply_jointly(pcaug.RandomRotation(), partial, complete)
        >>> torch.allclose(partial, complete[:, :256], atol=1e-5)
        True
    """
    if not callable(transform) or isinstance(transform, type):
        raise TypeError(
            "the first argument of apply_jointly must be a transform instance or a function, "
            f"got {get_name(transform)}"
        )
    if not inputs:
        raise TypeError("apply_jointly needs at least one input after the transform")
    if mixer := _find_submodule(transform, "mixes_clouds"):
        raise ValueError(
            f"{mixer} mixes different clouds of a batch, so it cannot be applied jointly: "
            "remove it from the transform"
        )
    channels = transform.channels if isinstance(transform, Augmentation) else None
    conversions = [convert_to_clouds(data, channels) for data in inputs]
    batches = [conversion.clouds for conversion in conversions]
    _check_equal([batch.batch_size for batch in batches], "number of clouds")
    _check_equal([str(batch.points.device) for batch in batches], "device")
    results = _apply_step(transform, batches, rng)
    return tuple(x.restore(result) for x, result in zip(conversions, results, strict=True))


def _apply_step(step: Step, batches: list[Clouds], rng: Rng) -> list[Clouds]:
    step = unwrap_compiled(step)
    if isinstance(step, Compose) and _is_unmodified(step, Compose):
        return _apply_sequence(step, batches, rng)
    if isinstance(step, BranchingTransform) and _is_unmodified(step, BranchingTransform):
        return _apply_branches(step, batches, rng)
    if getattr(step, "applies_separately", False):
        return [apply_augmentation(step, batch, rng) for batch in batches]
    _check_equal([batch.up_axis for batch in batches], "up_axis (Compose can set it)")
    if isinstance(step, AffineTransform) and is_fusable(step):
        affine = call_sample_affine(step, batches[0], rng)
        return [move_points(x, affine.apply(x), affine.get_normal_matrix()) for x in batches]
    if isinstance(step, AttributeTransform) and _is_unmodified(step, AttributeTransform):
        return _adjust_attribute(step, batches, rng)
    return _apply_to_union(step, batches, rng)


def _apply_sequence(sequence: Compose, batches: list[Clouds], rng: Rng) -> list[Clouds]:
    results = [batch.replace(up_axis=sequence.up_axis or batch.up_axis) for batch in batches]
    for step in sequence.transforms:
        results = _apply_step(step, results, rng)
    return [x.replace(up_axis=batch.up_axis) for x, batch in zip(results, batches, strict=True)]


def _apply_branches(step: BranchingTransform, batches: list[Clouds], rng: Rng) -> list[Clouds]:
    results = list(batches)
    for branch, mask in step.sample_branches(batches[0], rng):
        for index, chosen in enumerate(_apply_step(branch, batches, rng)):
            validate_branch(chosen, batches[index])
            results[index] = merge_clouds(mask, chosen, results[index])
    return results


def _adjust_attribute(step: AttributeTransform, batches: list[Clouds], rng: Rng) -> list[Clouds]:
    """Apply `step` to the inputs that have its attribute, in a channel or in a field."""
    role, results = step.attribute, list(batches)
    field = FIELD_NAMES[role][0]
    reduced = {
        index: batch.replace(points=batch.xyz, channels=None, per_point={field: values})
        for index, batch in enumerate(batches)
        if (values := find_attribute(batch, role)) is not None
    }
    adjusted = _apply_to_union(step, list(reduced.values()), rng) if reduced else []
    for index, batch in zip(reduced, adjusted, strict=True):
        results[index] = batches[index].with_attribute(role, batch.per_point[field])
    return results


def _apply_to_union(step: Step, batches: list[Clouds], rng: Rng) -> list[Clouds]:
    """Call `step` once, on clouds that each hold the points of all inputs."""
    if name := _find_submodule(step, "applies_separately"):
        raise ValueError(
            f"{name} must be applied to each input separately, but is inside {get_name(step)}, "
            "which receives all inputs as one cloud: make it a step of Compose"
        )
    union = _build_union(batches)
    result = apply_augmentation(step, union, rng)
    if INPUT_INDEX not in result.per_point or result.batch_size != union.batch_size:
        raise ValueError(
            f"{get_name(step)} must keep the batch size and the per-point fields to be applied "
            "jointly: return clouds.with_points(points) or clouds.take(index)"
        )
    result = result.to_packed()
    return [_extract_input(result, index, batch, union) for index, batch in enumerate(batches)]


def _build_union(batches: list[Clouds]) -> Clouds:
    """Join corresponding clouds. Channels and per-point fields that an input lacks are zero."""
    packed = [batch.to_packed() for batch in batches]
    widest = max(packed, key=lambda batch: batch.points.shape[1])
    for batch in packed:
        if (width := batch.points.shape[1]) > 3:
            names = [x.channels and list(x.channels[:width]) for x in (batch, widest)]
            _check_equal(names, f"names for their first {width} channels")
    width = widest.points.shape[1]
    points = torch.cat([F.pad(x.points, (0, width - x.points.shape[1])) for x in packed])
    sizes = [len(batch.points) for batch in packed]
    input_index = torch.repeat_interleave(torch.tensor(sizes, device=points.device))
    fields = {INPUT_INDEX: input_index}
    for name, like in {k: values for x in packed for k, values in x.per_point.items()}.items():
        zeros = like.new_zeros(like.shape[1:])
        columns = [x.per_point.get(name, zeros.expand(len(x.points), *zeros.shape)) for x in packed]
        _check_equal([list(values.shape[1:]) for values in columns], f"shape per point in {name!r}")
        fields[name] = torch.cat(columns)

    cloud_index = torch.cat([get_cloud_index(x.get_offsets(), len(x.points)) for x in packed])
    offsets = torch.stack([batch.get_offsets() for batch in packed]).sum(0)
    union = packed[0].replace(
        points=points, channels=widest.channels, per_point=fields, offsets=offsets
    )
    union = union.select(Selection(cloud_index.argsort(stable=True), offsets))
    return union if any(batch.is_packed for batch in batches) else union.to_dense()


def _extract_input(result: Clouds, index: int, original: Clouds, union: Clouds) -> Clouds:
    """Return input `index` of the packed `result`, without what `union` added to `original`."""
    mask = result.per_point[INPUT_INDEX] == index
    result = result.select(Selection(*select_masked(mask, result.get_offsets())))
    points, channels = result.points, result.channels
    if (width := original.points.shape[-1]) < union.points.shape[-1]:
        points, channels = points[:, :width], original.channels
    per_point = {
        name: values.to(original.per_point.get(name, values).dtype)
        for name, values in result.per_point.items()
        if name in original.per_point or name not in union.per_point
    }
    result = result.replace(
        points=points.to(original.points.dtype),
        channels=channels,
        per_point=per_point,
        per_cloud=result.per_cloud if index == 0 else original.per_cloud,
    )
    sizes = result.num_points_per_cloud.unique().tolist()
    return result if original.is_packed or len(sizes) > 1 or sizes == [0] else result.to_dense()


def _is_unmodified(step: nn.Module, base: type) -> bool:
    return not any(is_overridden(step, method, base) for method in ("forward", "transform"))


def _find_submodule(step: Step, flag: str) -> str | None:
    """Return the name of `step` or of a module inside it whose attribute `flag` is true."""
    modules = step.modules() if isinstance(step, nn.Module) else ()
    return next((get_name(module) for module in modules if getattr(module, flag, False)), None)


def _check_equal(values: Sequence[object], description: str) -> None:
    if any(value != values[0] for value in values):
        raise ValueError(f"the inputs of apply_jointly must have the same {description}: {values}")
