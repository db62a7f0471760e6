"""The settings that determine which cloud a file becomes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np

from lightning_pcaug.data.arguments import parse_names
from lightning_pcaug.data.preprocessing.statistics import Statistics
from lightning_pcaug.data.readers import LAS_NOISE_CLASSES, ColumnSelection, get_default_up_axis
from lightning_pcaug.data.readers.columns import (
    COLOURS,
    XYZ,
    canonicalise_name,
    find_coordinate_names,
)
from lightning_pcaug.ops.checks import check_choice, check_range
from lightning_pcaug.serialization.migrations import migrate_preprocessing
from lightning_pcaug.structures.channels import NORMAL_CHANNELS

Up = Literal["x", "y", "z", "modelnet"]
Sampling = Literal["farthest", "random", "format-1"]

VERSION = 2
MAX_POINTS = 1_000_000
# The key under which a datamodule says why files cannot be prepared like its own shapes.
UNLIKE_FILES = "unlike_files"
# Inside `load_shapes`, the key of a list to which each `load_clouds` call adds its settings.
LOAD_CALLS = "load_calls"

# These settings apply after `prepare_cloud`, so they do not affect cached clouds.
_SCALING_FIELDS = ("standardise", "input_scale", "statistics")
_COLOUR_WORDS = ("colour", "color", "rgb")


@dataclass(frozen=True)
class Preprocessing:
    """The settings with which a mesh or point file is converted to a network's input.

    A checkpoint stores them, so that prediction prepares new files as the training files were
    prepared.

    Attributes:
        num_points: The number of points in each cloud, from 2 to 1,000,000.
        normals: Whether unit normals are added as channels 3 to 5.
        seed: The seed for sampling points.
        up: The axis that points up in the files. None means z in LAS and E57 files, cloud
            directories and files of longitude and latitude, and y in others. "modelnet" is as
            None, except that it swaps y and z in OFF meshes.
        sampling: How points are chosen: "farthest" spreads them evenly, and "random" does not.
            "format-1", for old checkpoints, is as "random", except that it takes the first points
            of an HDF5 cloud.
        features: The names of the file columns that follow xyz and the normals. "colour" stands for
            red, green and blue.
        normalise: Whether each cloud is scaled to radius 1. It is centred in either case.
        columns: The names of all columns, for files that name none.
        pool_points: The number of points stored for each shape, if training draws subsets of
            `num_points` from them.
        remove_outliers: Whether a few isolated points are removed from a point file.
        noise_classes: The LAS classification codes whose points are excluded.
        standardise: Whether `statistics` scale the features, and the coordinates if `normalise` is
            false.
        input_scale: Factors that convert the files' units, by feature name or `"xyz"`.
        allow_out_of_range: Whether input far outside the training range gives a warning instead of
            an error. It is not stored.
        statistics: The means, scales and ranges of the training split, once a datamodule has
            computed them.
        version: The version of these rules, which old checkpoints keep. Below 2, y is the default
            up axis of cloud directories and of longitude and latitude. 0 also reads withheld LAS
            points and ignores an E57 file's colour limits.
    """

    num_points: int
    normals: bool = False
    seed: int = 0
    up: Up | None = None
    sampling: Sampling = "farthest"
    features: Sequence[str] = ()
    normalise: bool = True
    columns: Sequence[str] | None = None
    pool_points: int | None = None
    remove_outliers: bool = True
    noise_classes: Sequence[int] = LAS_NOISE_CLASSES
    standardise: bool = True
    input_scale: Mapping[str, float] | None = field(default=None, hash=False)
    allow_out_of_range: bool = False
    statistics: Statistics | None = field(default=None, hash=False)
    version: int = VERSION

    def __post_init__(self) -> None:
        if not 2 <= self.num_points <= MAX_POINTS:
            raise ValueError(f"num_points must be from 2 to {MAX_POINTS:,}, got {self.num_points}")
        if not self.num_points <= self.kept_points <= MAX_POINTS:
            raise ValueError(
                f"pool_points must be from num_points to {MAX_POINTS:,}, got {self.pool_points}"
            )
        check_range(self.seed, "seed", 0)
        if self.up is not None:
            check_choice(self.up, "up", get_args(Up))
        check_choice(self.sampling, "sampling", get_args(Sampling))
        object.__setattr__(self, "features", _parse_features(self.features))
        object.__setattr__(self, "noise_classes", tuple(map(int, self.noise_classes)))
        object.__setattr__(self, "input_scale", _parse_input_scale(self.input_scale, self.features))
        if self.columns is not None:
            object.__setattr__(self, "columns", parse_names("columns", self.columns))
            if find_coordinate_names(self.columns) is None:
                raise ValueError(
                    f"columns must include x, y and z, or lon, lat and alt; got {self.columns}"
                )

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Preprocessing":
        """Return the settings that a dictionary describes.

        Args:
            stored: The result of `as_dict`, from this release or an earlier one.
        """
        if UNLIKE_FILES in stored:
            raise ValueError(
                f"files cannot be prepared as the training data was: {stored[UNLIKE_FILES]}. "
                "Prepare them with that code and call the module, or state what it does through "
                "the datamodule's settings, such as normalise=False"
            )
        if stored.get("version", 0) > VERSION:
            raise ValueError(
                f"this preprocessing has version {stored['version']}, and this release reads up to "
                f"{VERSION}: upgrade lightning_pcaug"
            )
        arguments = migrate_preprocessing(stored)
        arguments.pop(LOAD_CALLS, None)
        if arguments.get("statistics"):
            arguments["statistics"] = Statistics(**arguments["statistics"])
        return cls(**arguments)

    @classmethod
    def for_files(
        cls,
        stored: Mapping[str, Any],
        up: Up | None = None,
        columns: Sequence[str] | None = None,
        input_scale: Mapping[str, float] | None = None,
        allow_out_of_range: bool = False,
    ) -> "Preprocessing":
        """Return stored settings for new files, with each given argument replacing its value.

        Args:
            stored: The result of `as_dict`.
            up: The up axis of the new files.
            columns: Their column names, if they have none.
            input_scale: Factors that convert their units, by feature name or "xyz".
            allow_out_of_range: Whether input far outside the training range gives only a warning.
        """
        settings = cls.from_dict(stored)
        settings = replace(
            settings,
            up=up or settings.up,
            columns=columns or settings.columns,
            input_scale={**(settings.input_scale or {}), **(input_scale or {})},
            allow_out_of_range=allow_out_of_range,
        )
        if LOAD_CALLS in stored:
            stored[LOAD_CALLS].append(settings)
        return settings

    def as_dict(self) -> dict[str, Any]:
        """Return the settings as plain data."""
        stored = {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}
        del stored["allow_out_of_range"]
        return stored

    def get_cache_key(self, suffixes: Iterable[str]) -> dict[str, Any]:
        """Return the settings that affect cached clouds, as plain data.

        Args:
            suffixes: The lower-case suffixes of the cached files.
        """
        key = {k: v for k, v in self.as_dict().items() if k not in _SCALING_FIELDS}
        up_axes = sorted({self.get_up_axis(suffix) for suffix in set(suffixes)})
        return key | {"up": up_axes, "forces_y_up": self.up == "y"}

    @property
    def follows_content_up_axis(self) -> bool:
        """Whether an up axis that a file's contents imply replaces that of `get_up_axis`."""
        return self.up in (None, "modelnet") and self.version >= 2

    def get_up_axis(self, suffix: str) -> Up:
        """Return the up axis of a file.

        Args:
            suffix: The file's lower-case suffix, such as ".las".
        """
        if self.up is not None and (self.up != "modelnet" or suffix == ".off"):
            return self.up
        return get_default_up_axis(suffix) if self.version > 0 else "y"

    @property
    def channels(self) -> tuple[str, ...]:
        """The name of each channel of a prepared cloud."""
        return (*XYZ, *(NORMAL_CHANNELS if self.normals else ()), *self.features)

    @property
    def kept_points(self) -> int:
        """The number of points stored for each shape: `pool_points`, or else `num_points`."""
        return self.num_points if self.pool_points is None else self.pool_points

    @property
    def cloud_shape(self) -> tuple[int, int]:
        """The shape of a stored cloud: `kept_points`, and the number of channels."""
        return self.kept_points, len(self.channels)

    @property
    def feature_slice(self) -> slice:
        """The channels that hold the features."""
        return slice(6 if self.normals else 3, len(self.channels))

    @cached_property
    def unit_factors(self) -> np.ndarray:
        """`[C]`, the factor of `input_scale` for each channel."""
        names = ("xyz",) * 3 + self.channels[3:]
        return np.array([(self.input_scale or {}).get(name, 1.0) for name in names])

    @property
    def column_selection(self) -> ColumnSelection:
        """The columns to read from a file."""
        return ColumnSelection(
            self.normals,
            tuple(self.features),
            None if self.columns is None else tuple(self.columns),
            exclude_withheld=self.version > 0,
            noise_classes=tuple(self.noise_classes),
            use_color_limits=self.version > 0,
        )

    def get_scaling(self, channel_count: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Return float32 `(offset, factor)` for `(points - offset) * factor`, or None.

        None means that the points are used unchanged.

        Args:
            channel_count: The number of channels. Those after `channels` are left unchanged.
        """
        own_count = len(self.channels)
        if channel_count < own_count:
            return None
        offset, factor = np.zeros(channel_count), np.ones(channel_count)
        factor[:own_count] = self.unit_factors
        if self.normalise:
            factor[:3] = 1
        if self.statistics is not None:
            offset[:own_count] = np.divide(self.statistics.mean, self.unit_factors)
            factor[:own_count] /= self.statistics.scale
        if not offset.any() and (factor == 1).all():
            return None
        return offset.astype(np.float32), factor.astype(np.float32)

    def scale(self, clouds: np.ndarray) -> np.ndarray:
        """Return clouds with `input_scale` and `statistics` applied, as the network takes them.

        Args:
            clouds: `[..., C]` sampled and centred clouds.
        """
        scaling = self.get_scaling(clouds.shape[-1])
        return clouds if scaling is None else (clouds - scaling[0]) * scaling[1]


def parse_preprocessing(stored: Mapping[str, Any] | None) -> Preprocessing | None:
    """Return the settings in a `preprocessing`, which may hold other keys or be unrelated."""
    if not isinstance(stored, Mapping) or "num_points" not in stored:
        return None
    names = {each.name for each in fields(Preprocessing)}
    return Preprocessing.from_dict({name: stored[name] for name in stored if name in names})


def _parse_features(names: Sequence[str]) -> tuple[str, ...]:
    features = tuple(
        each
        for name in parse_names("features", names)
        for each in (COLOURS if name.lower() in _COLOUR_WORDS else [name])
    )
    keys = list(map(canonicalise_name, features))
    if len(set(keys)) < len(keys) or {"", *XYZ, *NORMAL_CHANNELS}.intersection(keys):
        raise ValueError(
            "features must be distinct names other than the coordinates and the normals, "
            f"which normals=True adds; got {list(names)}"
        )
    return features


def _parse_input_scale(
    factors: Mapping[str, float] | None, features: Sequence[str]
) -> dict[str, float] | None:
    names = ["xyz", *features]
    for name, factor in (factors or {}).items():
        if name not in names or not 0 < factor < np.inf:
            raise ValueError(
                f"input_scale must map names in {names} to positive factors, got {name!r}: {factor}"
            )
    return {name: float(factor) for name, factor in (factors or {}).items()} or None
