"""The settings that determine which crops a scan becomes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, cast, get_args

from lightning_pcaug.data.preprocessing import UNLIKE_FILES, Preprocessing, Up
from lightning_pcaug.data.readers import ColumnSelection
from lightning_pcaug.ops.checks import check_choice, check_positive
from lightning_pcaug.structures.clouds import Axis

DEFAULT_GRID_SIZE = 0.35
HEIGHT_CHANNELS = ("height_above_surface", "height_above_ground")


@dataclass(frozen=True)
class ScenePreprocessing(Preprocessing):
    """`Preprocessing` for a model that was trained on crops of scans.

    Attributes:
        grid_size: The edge length of the grid's cells, in metres.
    """

    grid_size: float = DEFAULT_GRID_SIZE

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self.grid_size, "grid_size")
        check_choice(self.get_up_axis(""), "up", get_args(Axis))

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Return the settings that `as_dict` gave."""
        arguments = {name: value for name, value in stored.items() if name != UNLIKE_FILES}
        return cast(Self, super().from_dict(arguments))

    def as_dict(self) -> dict[str, Any]:
        """Return the settings as plain data, which `load_clouds` rejects."""
        reason = "SceneDataModule cuts crops from scans, as segment_files does"
        return super().as_dict() | {UNLIKE_FILES: reason}

    def get_up_axis(self, suffix: str) -> Up:
        """Return the up axis, which is z by default in every format."""
        return self.up or "z"

    @property
    def column_selection(self) -> ColumnSelection:
        """The columns to read. An xyz factor in ``input_scale`` replaces a LAS header's unit."""
        has_factor = "xyz" in (self.input_scale or {})
        return super().column_selection._replace(convert_feet=not has_factor)

    @property
    def channels(self) -> tuple[str, ...]:
        """The name of each channel of a crop."""
        return (*super().channels, *HEIGHT_CHANNELS)


def is_scene_preprocessing(stored: Mapping[str, Any] | None) -> bool:
    """Return whether a module's or datamodule's ``preprocessing`` is a `ScenePreprocessing`."""
    return stored is not None and {"grid_size", UNLIKE_FILES} <= stored.keys()
