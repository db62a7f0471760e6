"""A batch of point clouds with their channel names and fields."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lightning_pcaug.ops.checks import convert_offsets, to_full_precision
from lightning_pcaug.ops.packed import (
    expand_ranges,
    gather_rows,
    get_offsets,
    replace_columns,
    select_columns,
)
from lightning_pcaug.pictures import View
from lightning_pcaug.structures import validation
from lightning_pcaug.structures.channels import FIELD_NAMES, Role, find_channels
from lightning_pcaug.structures.fields import index_field, map_field
from lightning_pcaug.structures.layout import Layout, get_layout

IGNORED = -1
"""The part label of a point that the loss and the metrics exclude."""

Axis = Literal["x", "y", "z"]


class Selection(NamedTuple):
    """The points that a `SelectionTransform` keeps, in their new order.

    Attributes:
        index: The int64 `[T']` rows to keep of the packed `[T, C]` points, or None to keep all.
        offsets: The int64 `[B + 1]` boundaries of the clouds in `index`, from 0 to `T'`.
        per_point: `[T', ...]` fields to add, such as grid coordinates.
        point_count: The new size of every cloud, if equal sizes stay equal. A dense batch then
            stays dense.
    """

    index: Tensor | None  # type: ignore[assignment]
    offsets: Tensor
    per_point: Mapping[str, Tensor] = {}
    point_count: int | None = None


# Not frozen, because Lightning's precision plugins cannot convert a frozen dataclass.
@dataclass(eq=False)
class Clouds:
    """A batch of point clouds, with fields that augmentations keep aligned with the points.

    A dense batch has B clouds of N points with C channels each, as `[B, N, C]`. A packed batch has
    clouds of any sizes, concatenated to `[T, C]`, and `offsets` that delimit them. A field is a
    named value for each cloud or for each point, such as a label.

    Methods return new `Clouds`, which share unchanged tensors with the original.

    Attributes:
        points: Floating-point `[B, N, C]`, or `[T, C]` with `offsets`. The first channels are xyz.
        channels: A name for each channel. Augmentations treat "nx", "ny", "nz" as a normal, "red",
            "green", "blue" as a colour, and "intensity" as a LiDAR intensity.
        per_cloud: Fields by name, such as "label": `[B, ...]` tensors, or lists with one item per
            cloud.
        per_point: Fields by name: `[B, N, ...]` or `[T, ...]` tensors. "normal" is rotated with the
            surface. "parts" holds part labels, which colour pictures and are `IGNORED` for the
            points that a corruption adds.
        offsets: `[B + 1]` integers from 0 to T, where cloud `i` is
            `points[offsets[i] : offsets[i + 1]]`. None for a dense batch.
        up_axis: The vertical axis: "x", "y" or "z".

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> clouds = pcaug.Clouds(
        ...     torch.rand(30, 3),
        ...     per_cloud={"label": torch.tensor([4, 7])},
        ...     per_point={"parts": torch.randint(5, (30,))},
        ...     offsets=[0, 10, 30],
        ... )
        >>> clouds.num_points_per_cloud
        tensor([10, 20])
        >>> cropped = pcaug.SphereCrop(max_points=8)(clouds).to_dense()
        >>> cropped.points.shape, cropped.per_point["parts"].shape
        (torch.Size([2, 8, 3]), torch.Size([2, 8]))
    """

    points: Tensor
    channels: Sequence[str] | None = None
    per_cloud: Mapping[str, Any] = field(default_factory=dict)
    per_point: Mapping[str, Tensor] = field(default_factory=dict)
    offsets: Tensor | None = None
    up_axis: Axis = "y"

    def __post_init__(self) -> None:
        validation.validate_up_axis(self.up_axis)
        validation.validate_points(self.points, self.channels, self.offsets is not None)
        if self.offsets is not None:
            self.offsets = convert_offsets(self.offsets, self.points)
        if self.per_cloud or self.per_point:
            validation.validate_fields(self.per_cloud, self.per_point, self.batch_size, self.points)

    @classmethod
    def from_sample_unchecked(
        cls, points: Tensor, channels: Sequence[str] | None = None, up_axis: Axis = "y"
    ) -> "Clouds":
        """Return a packed batch of one cloud, without validating the arguments.

        Args:
            points: Floating-point `[N, C]` points.
            channels: A name for each channel.
            up_axis: The vertical axis.
        """
        offsets = torch.tensor([0, points.shape[0]], dtype=torch.int64, device=points.device)
        result = object.__new__(cls)
        result.points, result.channels, result.offsets = points, channels, offsets
        result.per_cloud, result.per_point, result.up_axis = {}, {}, up_axis
        return result

    @property
    def is_packed(self) -> bool:
        """Whether the points are `[T, C]` with `offsets`, and not `[B, N, C]`."""
        return self.offsets is not None

    @property
    def batch_size(self) -> int:
        """The number of clouds, B."""
        return self.points.shape[0] if self.offsets is None else self.offsets.shape[0] - 1

    @property
    def num_points_per_cloud(self) -> Tensor:
        """`[B]` point counts."""
        return self.get_offsets().diff()

    @property
    def xyz(self) -> Tensor:
        """The first three channels, in float32 unless they are float64."""
        points = self.points
        return to_full_precision(points if points.shape[-1] == 3 else select_columns(points, 0, 3))

    @property
    def up_index(self) -> int:
        """The channel index of `up_axis`: 0, 1 or 2."""
        return "xyz".index(self.up_axis)

    @property
    def layout(self) -> Layout:
        """Per-cloud operations that work on dense and packed batches alike.

        For example, `layout.mean(xyz)` is each cloud's `[B, 3]` mean, and `layout.expand(values)`
        broadcasts `[B, ...]` values to the points.
        """
        return get_layout(self.points, self.offsets)

    def get_offsets(self) -> Tensor:
        """Return `offsets`, or for a dense batch the offsets that it has when packed."""
        if self.offsets is not None:
            return self.offsets
        return torch.arange(self.batch_size + 1, device=self.points.device) * self.points.shape[1]

    def replace(self, **changes: Any) -> "Clouds":
        """Return a copy with some attributes replaced.

        Args:
            **changes: New values, by attribute name. Shapes are validated, but the values of
                `offsets` are not, and it must be a tensor.
        """
        if unknown := [name for name in changes if name not in vars(self)]:
            raise TypeError(f"Clouds has no attribute {', '.join(unknown)}")
        result = self.replace_unchecked(**changes)
        points = result.points
        if "points" in changes or "channels" in changes or "offsets" in changes:
            validation.validate_points(points, result.channels, result.offsets is not None)
        validation.validate_fields(result.per_cloud, result.per_point, result.batch_size, points)
        return result

    def replace_unchecked(self, **changes: Any) -> "Clouds":
        """Return a copy with some attributes replaced, without validating them.

        Args:
            **changes: New values, by attribute name.
        """
        result = object.__new__(type(self))
        result.__dict__.update({**self.__dict__, **changes})
        return result

    def with_points(self, points: Tensor) -> "Clouds":
        """Return these clouds with new values for their points, and the same fields.

        Args:
            points: The new points, in the same order. If the number of channels differs, the result
                has no channel names.
        """
        shape = self.points.shape
        if points.shape == shape and points.is_floating_point():
            return self.replace_unchecked(points=points)
        if self.is_packed and points.shape[0] != shape[0]:
            raise ValueError(f"points must be [{shape[0]}, C], got {list(points.shape)}")
        channels = self.channels if points.shape[-1:] == shape[-1:] else None
        return self.replace(points=points, channels=channels)

    def with_fields(self, **per_point: Tensor) -> "Clouds":
        """Return these clouds with added or replaced per-point fields.

        Args:
            **per_point: `[B, N, ...]` or `[T, ...]` tensors, by field name.
        """
        validation.validate_fields({}, per_point, self.batch_size, self.points)
        return self.replace_unchecked(per_point={**self.per_point, **per_point})

    def get_attribute(self, role: Role) -> Tensor | None:
        """Return the normals, colours or intensities from the channels or a field, or None.

        Args:
            role: "normal", "colour" or "intensity".
        """
        if (channels := find_channels(self.channels, role)) is not None:
            return select_columns(self.points, channels.start, channels.stop)
        for name in FIELD_NAMES[role]:
            if name in self.per_point:
                values = self.per_point[name]
                return values if values.ndim == self.points.ndim else values[..., None]
        return None

    def with_attribute(self, role: Role, values: Tensor) -> "Clouds":
        """Return these clouds with their normals, colours or intensities replaced.

        Args:
            role: "normal", "colour" or "intensity". The clouds must already have it.
            values: The new values, in the shape that `get_attribute` returns.
        """
        if (channels := find_channels(self.channels, role)) is not None:
            return self.with_points(replace_columns(self.points, channels.start, values))
        for name in FIELD_NAMES[role]:
            if name in self.per_point:
                if values.shape != (shape := self.per_point[name].shape):
                    values = values.reshape(shape)
                return self.replace_unchecked(per_point={**self.per_point, name: values})
        raise ValueError(f"the clouds have no {role} channels, and no field {FIELD_NAMES[role]}")

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Clouds":
        """Return these clouds with a function applied to every tensor, in a fixed order.

        Args:
            function: Receives the points, each field and the offsets. It must keep their shapes.
        """
        return self.replace_unchecked(
            points=function(self.points),
            per_cloud={name: map_field(item, function) for name, item in self.per_cloud.items()},
            per_point={name: function(values) for name, values in self.per_point.items()},
            offsets=map_field(self.offsets, function),
        )

    def to(
        self,
        device: torch.device | torch.dtype | str | int | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
    ) -> "Clouds":
        """Return these clouds on another device or in another dtype, as `Tensor.to` does.

        Args:
            device: The device. A dtype is accepted here too.
            dtype: The new type of the floating-point tensors. Other tensors keep theirs.
            non_blocking: Whether the copy may be asynchronous.
        """
        if isinstance(device, torch.dtype):
            return self.to(None, device, non_blocking)
        return self.map_tensors(
            lambda x: x.to(device, dtype if x.is_floating_point() else None, non_blocking)
        )

    def pin_memory(self) -> "Clouds":
        """Return these clouds in pinned memory. `DataLoader(pin_memory=True)` calls this."""
        return self.map_tensors(lambda tensor: tensor.pin_memory())

    def to_packed(self) -> "Clouds":
        """Return these clouds as `[T, C]` points with offsets."""
        if self.is_packed:
            return self
        return self._map_points(lambda values: values.flatten(0, 1), self.get_offsets())

    def to_dense(self) -> "Clouds":
        """Return these clouds as `[B, N, C]` points. They must have equal sizes."""
        if self.offsets is None:
            return self
        sizes = self.num_points_per_cloud.unique().tolist()
        if len(sizes) > 1 or sizes == [0]:
            raise ValueError(
                f"clouds of {sizes[0]} to {sizes[-1]} points cannot be a dense [B, N, C] batch: "
                "keep them packed, as Clouds or a jagged tensor, or crop them to one size"
            )
        shape = self.batch_size, sizes[0]
        return self._map_points(lambda values: values.unflatten(0, shape), None)

    def take(self, index: Tensor, layout: Layout | None = None) -> "Clouds":
        """Return some points of each cloud, with their per-point fields.

        Args:
            index: `[B, M]` indices, which start at 0 in each cloud.
            layout: The layout of the result, for clouds that keep unequal numbers of points.
                `index` then has one entry for each of its points.
        """
        source = self.layout
        if layout is not None:
            return self._map_points(lambda x: source.take(x, index, layout), layout.offsets)
        if (
            self.is_packed
            and not ((index >= 0) & (index < self.num_points_per_cloud[:, None])).all()
        ):
            raise IndexError(f"index is out of range for sizes {self.num_points_per_cloud}")
        result = self._map_points(lambda values: source.gather(values, index), None)
        return result.to_packed() if self.is_packed else result

    def select(self, selection: Selection) -> "Clouds":
        """Return some rows of the packed points, with their per-point fields.

        Args:
            selection: The rows, and the new boundaries of the clouds.
        """
        index, offsets, new_fields, point_count = selection
        result = self.to_packed()
        if index is not None:
            result = result._map_points(lambda values: gather_rows(values, index), offsets)
        if new_fields:
            result = result.with_fields(**new_fields)
        if self.is_packed or point_count is None:
            return result
        shape = self.batch_size, point_count
        return result._map_points(lambda values: values.unflatten(0, shape), None)

    def select_clouds(self, index: Tensor) -> "Clouds":
        """Return some of the clouds, with all their fields.

        Args:
            index: A one-dimensional tensor of cloud indices.
        """
        rows, offsets = index, None
        if self.offsets is not None:
            counts = self.num_points_per_cloud[index]
            rows, offsets = expand_ranges(self.offsets[:-1][index], counts), get_offsets(counts)
        per_cloud = {name: index_field(values, index) for name, values in self.per_cloud.items()}
        return self._map_points(lambda x: gather_rows(x, rows), offsets, per_cloud=per_cloud)

    def unbind(self) -> list["Clouds"]:
        """Return each cloud as a batch of one."""
        indices = torch.arange(self.batch_size, device=self.points.device)
        return [self.select_clouds(index) for index in indices[:, None]]

    def view(self, source: Tensor | float = 0.0, classes: tuple[Tensor, ...] = ()) -> View:
        """Return these clouds for `plot_clouds`, coloured by the field "parts" if they have it.

        Args:
            source: The partner's mixing weight, from 0 to 1, which sets the colour: one number, or
                one per point.
            classes: `[B]` class indices for the captions: one tensor, or two for mixed clouds.
        """
        points, parts = self.points.detach(), self.per_point.get("parts")
        if self.up_axis != "y":  # A cyclic permutation of the axes is a rotation.
            points = points[..., :3].roll(1 - self.up_index, -1)
        if self.offsets is not None:
            # A `View` is dense, so the smaller clouds repeat their points.
            counts = self.num_points_per_cloud[:, None]
            size = max(int(counts.max()), 1)
            index = torch.arange(size, device=counts.device) * counts // size
            points, source, parts = (
                map_field(values, lambda x: self.layout.gather(x, index))
                for values in (points, source, parts)
            )
        return View(points, source, classes, parts)

    def _map_points(
        self, function: Callable[[Tensor], Tensor], offsets: Tensor | None, **changes: Any
    ) -> "Clouds":
        per_point = {name: function(values) for name, values in self.per_point.items()}
        points = function(self.points)
        return self.replace_unchecked(
            points=points, per_point=per_point, offsets=offsets, **changes
        )
