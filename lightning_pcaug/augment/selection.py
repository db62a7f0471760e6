"""The base class of transforms that drop, repeat or reorder points."""

from typing import Any

import torch

from lightning_pcaug import modes
from lightning_pcaug.augment.base import reset_inherited_flag, supports_packed
from lightning_pcaug.augment.draws import Rng
from lightning_pcaug.augment.transform import Transform
from lightning_pcaug.structures import Clouds, Selection


class SelectionTransform(Transform):
    """The base class of transforms that drop, repeat or reorder points.

    A subclass overrides `select`, and the channels and fields follow the selected points. If the
    clouds may end with unequal sizes, dense `Clouds` become packed, and a `[B, N, C]` tensor raises
    an error when they do.

    Args:
        normals: Unused, since selecting points does not change their normals.

    Attributes:
        reads_fields: Whether `select` needs per-point fields, or channels after xyz. A class that
            overrides that method may set this to False for speed. `Compose` then passes it the
            coordinates alone, and gathers the rest once for consecutive selections.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> class KeepFirstPoint(pcaug.SelectionTransform):
        ...     def select(self, clouds, rng):
        ...         offsets = torch.arange(clouds.batch_size + 1, device=clouds.points.device)
        ...         return pcaug.Selection(clouds.offsets[:-1], offsets, point_count=1)
        >>> points = torch.rand(8, 100, 3)
        >>> torch.equal(KeepFirstPoint()(points), points[:, :1])
        True
    """

    reads_fields = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        reset_inherited_flag(cls, "reads_fields", "select")

    def select(self, clouds: Clouds, rng: Rng) -> Selection:
        """Return the `Selection` of points to keep.

        Args:
            clouds: The input, which is always packed.
            rng: The `torch.Generator` to draw from, or None for torch's global one.
        """
        raise NotImplementedError(f"{type(self).__name__} must override select")

    @supports_packed
    def transform(self, clouds: Clouds, rng: Rng) -> Clouds:
        return clouds.select(call_select(self, clouds.to_packed(), rng))


def call_select(transform: SelectionTransform, clouds: Clouds, rng: Rng) -> Selection:
    """Return the validated result of `transform.select`. Offsets on a GPU are not read."""
    selection, name = transform.select(clouds, rng), type(transform).__name__
    if not isinstance(selection, Selection):
        raise TypeError(f"{name}.select must return Selection, got {type(selection).__name__}")
    index, offsets = selection.index, selection.offsets
    if index is None:
        return selection
    is_valid = index.ndim == 1 and index.dtype == torch.int64
    is_valid &= offsets.shape == (clouds.batch_size + 1,) and offsets.dtype == torch.int64
    if is_valid and modes.can_read_without_sync(offsets):
        values = offsets.tolist()
        is_valid = values == sorted(values) and (values[0], values[-1]) == (0, index.shape[0])
    if not is_valid:
        raise ValueError(
            f"{name}.select must return an int64 [T'] index and {clouds.batch_size + 1} sorted "
            f"int64 offsets from 0 to T', got {index.dtype} {list(index.shape)} and {offsets}"
        )
    return selection
