"""The description of a datamodule's batches that a module is configured from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, NotRequired, TypedDict

from lightning_pcaug.data.labels import Label

# The attributes that stand in for `data_metadata`. One of another type is ignored: datamodules
# commonly use these names for a channel count, a range or a transform.
_ATTRIBUTE_TYPES: dict[str, Any] = {
    "class_names": object,
    "channels": Iterable,
    "num_points": Integral,
    "class_weights": object,
    "target_statistics": Mapping,
    "part_layout": object,
    "preprocessing": Mapping,
}


class PartLayout(TypedDict):
    """The parts of a segmentation data set, as plain data that checkpoints store.

    Attributes:
        part_names: The name of each part index.
        category_parts: The part indices of each category.
        part_labels: Where files store their labels, as in `FolderDataModule`.
        part_codes: For each part, the labels that denote it in the files.
        ignore_label: The labels of points that have no part.
        file_parts: The indices of the parts that occur at any point of the files.
    """

    part_names: list[str]
    category_parts: list[list[int]]
    part_labels: NotRequired[str | None]
    part_codes: NotRequired[list[list[Label]]]
    ignore_label: NotRequired[list[Label]]
    file_parts: NotRequired[list[int]]


class TargetStatistics(TypedDict):
    """The mean and the standard deviation of each numeric target, in the training split."""

    mean: list[float]
    std: list[float]


@dataclass(frozen=True)
class DataMetadata:
    """The class names, channels and other metadata that a datamodule declares about its batches.

    Modules and evaluation functions read it. Any `LightningDataModule` can provide one as its
    attribute `data_metadata`. Otherwise its attributes with the names of these fields are used,
    except `up_axis`, which might describe its files and not its batches. A field is None if it is
    not declared.

    Attributes:
        class_names: The name of each class index, or of each column of `[B, K]` labels.
        channels: The name of each channel of the points.
        num_points: The number of points in each cloud.
        class_weights: The loss weight of each class, or of each part for segmentation.
        part_layout: For segmentation, a dict with "part_names", and "category_parts": the part
            indices of each category.
        preprocessing: The result of `Preprocessing.as_dict`, with which new files are prepared for
            prediction.
        up_axis: The axis that points up in the batches.
        target_statistics: For `[B, K]` labels, the `mean` and `std` of each column.

    Examples:
        >>> from lightning import LightningDataModule
        >>> import lightning_pcaug as pcaug
        >>> class MyData(LightningDataModule):
        ...     data_metadata = pcaug.DataMetadata(class_names=["oak", "pine"], up_axis="z")
        >>> pcaug.get_metadata(MyData()).class_names
        ('oak', 'pine')
    """

    class_names: tuple[str, ...] | None = None
    channels: tuple[str, ...] | None = None
    num_points: int | None = None
    class_weights: tuple[float, ...] | None = None
    part_layout: PartLayout | None = None
    preprocessing: Mapping[str, Any] | None = None
    up_axis: Literal["x", "y", "z"] | None = None
    target_statistics: TargetStatistics | None = None

    def __post_init__(self) -> None:
        for name, item_type in ("class_names", str), ("channels", str), ("class_weights", float):
            object.__setattr__(self, name, _convert_items(name, getattr(self, name), item_type))
        if self.up_axis not in (None, "x", "y", "z"):
            raise ValueError(f"DataMetadata.up_axis must be 'x', 'y' or 'z', got {self.up_axis!r}")
        layout = self.part_layout
        if layout is not None and not (
            isinstance(layout, Mapping) and layout.keys() >= PartLayout.__required_keys__
        ):
            raise ValueError(
                "DataMetadata.part_layout must be a dict with part_names and category_parts, "
                f"got {layout!r}"
            )

    @property
    def part_names(self) -> tuple[str, ...] | None:
        """The name of each part index, for segmentation."""
        return None if self.part_layout is None else tuple(self.part_layout["part_names"])


def get_metadata(datamodule: object) -> DataMetadata:
    """Return the `DataMetadata` that a datamodule declares.

    A `PointCloudDataModule` loads its shapes if a field depends on them.

    Args:
        datamodule: Any datamodule. For None, every field of the result is None.
    """
    declared = getattr(datamodule, "data_metadata", None)
    if isinstance(declared, DataMetadata):
        return declared
    if declared is not None:
        raise TypeError(
            f"{type(datamodule).__name__}.data_metadata must be a DataMetadata, "
            f"got {type(declared).__name__}"
        )
    values: dict[str, Any] = {name: getattr(datamodule, name, None) for name in _ATTRIBUTE_TYPES}
    return DataMetadata(**{k: v for k, v in values.items() if isinstance(v, _ATTRIBUTE_TYPES[k])})


def _convert_items[Item](name: str, items: Any, item_type: type[Item]) -> tuple[Item, ...] | None:
    if items is None:
        return None
    message = f"DataMetadata.{name} must be a sequence of {item_type.__name__}, got {items!r}"
    if isinstance(items, str):
        raise TypeError(message)
    try:
        return tuple(map(item_type, items))
    except (TypeError, ValueError):
        raise TypeError(message) from None
