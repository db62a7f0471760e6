"""The base of transforms, mixers and generators, and the contract for calling any of them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor, nn

from lightning_pcaug.augment.draws import Rng
from lightning_pcaug.augment.plans import Mixed
from lightning_pcaug.internals import unwrap_compiled
from lightning_pcaug.serialization.classes import find_imported, get_library_base, is_overridden
from lightning_pcaug.serialization.specification import Serializable
from lightning_pcaug.structures import Clouds, concatenate_clouds
from lightning_pcaug.structures.adapters import Batch, convert_to_clouds
from lightning_pcaug.structures.records import Graph


class Augmentation(Serializable, nn.Module):
    """The base of transforms, mixers and generators.

    Attributes:
        channels: The channel names to assume for an input that has none, such as a plain tensor. A
            LightningModule of this package sets them from its data.
        mixes_clouds: Whether the clouds of a batch are combined, so that a single `[N, C]` cloud is
            an error.
        applies_separately: Whether `apply_jointly` calls it once for each input. This suits a step
            that drops or reorders points and moves none.
    """

    channels: Sequence[str] | None = None
    mixes_clouds: ClassVar[bool] = False
    applies_separately: ClassVar[bool] = False
    run_time_attributes: ClassVar[tuple[str, ...]] = ("channels",)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # A user's own constructor may take a tensor, such as a matrix or a template cloud.
        if any(map(_is_batch, args)) and not is_overridden(cls, "__init__", get_library_base(cls)):
            raise TypeError(
                f"{cls.__name__}(...) takes settings, but got point clouds. Create the "
                f"augmentation first and then call it: augment = {cls.__name__}(...); "
                "augment(points)"
            )
        return super().__new__(cls, *args, **kwargs)

    def convert_input(self, data: Batch) -> tuple[Clouds, Callable[[Clouds], Any]]:
        """Return `data` as `Clouds`, and the function that converts a result to its type."""
        clouds, restore, is_sample = convert_to_clouds(data, self.channels)
        if is_sample:
            for module in self.modules():
                if isinstance(module, Augmentation) and module.mixes_clouds:
                    raise ValueError(
                        f"{type(module).__name__} mixes the clouds of a batch, but got one cloud "
                        f"of shape {list(clouds.points.shape)}. Pass the collated batch: a PyG "
                        "Batch, a dict with 'offset', or Clouds(points, offsets=batch.ptr)"
                    )
        return clouds, restore

    def extra_repr(self) -> str:
        return self.format_settings()


def _is_batch(value: object) -> bool:
    if isinstance(value, (Tensor, np.ndarray)):
        return value.ndim >= 2
    return isinstance(value, (Clouds, Graph))  # A dict has the methods of `Graph` too.


def accepts_clouds[Function: Callable[..., Any]](function: Function) -> Function:
    """Declare that a function or a `forward` method takes and returns `Clouds`.

    `Compose` passes an undeclared callable a `[B, N, C]` tensor, without fields. An override of a
    decorated method needs the decorator again.

    Args:
        function: A callable with the arguments `(clouds, rng=None)`.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> @pcaug.accepts_clouds
        ... def keep_first_two(clouds, rng=None):
        ...     return clouds.take(torch.arange(2).expand(clouds.batch_size, 2))
        >>> parts = torch.tensor([[5, 6, 7]])
        >>> clouds = pcaug.Clouds(torch.rand(1, 3, 3), per_point={"parts": parts})
        >>> pcaug.Compose([keep_first_two])(clouds).per_point["parts"]
        tensor([[5, 6]])
    """
    function.accepts_clouds = True  # type: ignore[attr-defined]
    return function


def supports_packed[Function: Callable[..., Any]](method: Function) -> Function:
    """Declare that a `transform` or `mix` method handles packed batches as well as dense ones.

    An undeclared method receives only dense batches, so it is called once per cloud if the clouds
    differ in size. An override of a decorated method needs the decorator again.

    Args:
        method: An override of `Transform.transform` or `Mixer.mix`.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> class Negate(pcaug.Transform):
        ...     @pcaug.supports_packed
        ...     def transform(self, clouds, rng):
        ...         print(clouds.points.shape)
        ...         return clouds.with_points(-clouds.points)
        >>> result = Negate()(pcaug.Clouds(torch.rand(30, 3), offsets=[0, 10, 30]))
        torch.Size([30, 3])
    """
    method.supports_packed = True  # type: ignore[attr-defined]
    return method


def reset_inherited_flag(cls: type, flag_name: str, method_name: str) -> None:
    """Set a flag of `cls` to True if it overrides the method that the inherited flag describes."""
    nearest = next(vars(x) for x in cls.__mro__ if {flag_name, method_name} & vars(x).keys())
    if flag_name not in nearest:
        setattr(cls, flag_name, True)


def reject_pyg_transform(step: object) -> None:
    """Raise if `step` is one of PyG's transforms, which take neither a tensor nor `Clouds`."""
    if isinstance(step, find_imported("torch_geometric.transforms.BaseTransform") or ()):
        raise TypeError(
            f"{type(step).__name__} is a PyG transform, which needs a PyG Data. Put it and this "
            "package's transforms in PyG's own Compose: "
            "torch_geometric.transforms.Compose([pyg_transform, pcaug.Compose([...])])"
        )


def apply_dense(function: Callable[[Clouds], Clouds], clouds: Clouds) -> Clouds:
    """Apply a `function` of dense clouds to either layout.

    Clouds of unequal sizes are passed one at a time, since padding would change their statistics.
    """
    if not clouds.is_packed:
        return function(clouds)
    is_uniform = len(clouds.num_points_per_cloud.unique()) == 1
    chunks = [clouds] if is_uniform else clouds.unbind()
    results = [function(x.to_dense()).to_packed() if len(x.points) else x for x in chunks]
    return results[0] if is_uniform else concatenate_clouds(results)


def apply_augmentation(
    step: Callable[..., Any], clouds: Clouds, rng: Rng = None, preserves_point_order: bool = False
) -> Clouds:
    """Call a transform, a mixer, a generator or a function of `[B, N, C]` points on `clouds`.

    Args:
        step: The callable.
        clouds: Its input.
        rng: Passed on to augmentations, and to callables that accept `Clouds`.
        preserves_point_order: Whether `step` is known to return its points in their order.
    """
    inner = unwrap_compiled(step)
    function = inner.forward if isinstance(inner, nn.Module) else inner
    if getattr(function, "accepts_clouds", False) or getattr(inner, "mixes_clouds", False):
        result = step(clouds) if rng is None else step(clouds, rng=rng)
        return validate_clouds(
            result.clouds if isinstance(result, Mixed) else result, inner, clouds
        )
    preserves_point_order |= getattr(inner, "preserves_point_order", False)
    if clouds.per_point and not preserves_point_order:
        raise ValueError(
            f"{get_name(inner)} receives only the points, so the per-point fields "
            f"{list(clouds.per_point)} cannot follow them. If it keeps the order of the points, "
            "wrap it in OrderPreserving(...) or give it the attribute preserves_point_order = "
            "True. Otherwise decorate the function or its forward with @accepts_clouds, or "
            "override Transform.transform. Use Compose in place of nn.Sequential"
        )
    arguments = (rng,) if isinstance(inner, Augmentation) and rng is not None else ()
    return apply_dense(partial(_apply_to_points, step, arguments), clouds)


def _apply_to_points(
    step: Callable[..., Any], arguments: tuple[Rng, ...], clouds: Clouds
) -> Clouds:
    # The copy protects the caller's batch from a step that works in place.
    points = step(clouds.points.clone(), *arguments)
    if not isinstance(points, Tensor) or points.ndim != 3 or len(points) != clouds.batch_size:
        actual = list(points.shape) if isinstance(points, Tensor) else type(points).__name__
        raise TypeError(
            f"{get_name(unwrap_compiled(step))} must return one [{clouds.batch_size}, N, C] "
            f"tensor of points, got {actual}"
        )
    return clouds.with_points(points)


def validate_clouds(result: object, source: object, original: Clouds) -> Clouds:
    """Return the `result` of the callable `source`, which must be `Clouds`.

    It keeps the up axis of `original`, even if `source` constructed new `Clouds` without one.
    """
    if not isinstance(result, Clouds):
        raise TypeError(
            f"{get_name(source)} must return Clouds, got {type(result).__name__}: "
            "use clouds.with_points(points) or clouds.take(index)"
        )
    return (
        result if result.up_axis == original.up_axis else result.replace(up_axis=original.up_axis)
    )


def get_name(step: object) -> str:
    """Return the name of a function or method, or else of the class of `step`."""
    return getattr(step, "__qualname__", type(step).__name__)
