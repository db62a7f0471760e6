"""A datamodule's current preprocessing: its own settings and statistics, or a trained module's."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lightning_pcaug.data.preprocessing.settings import (
    LOAD_CALLS,
    UNLIKE_FILES,
    Preprocessing,
    Sampling,
    Up,
    parse_preprocessing,
)
from lightning_pcaug.data.preprocessing.statistics import Statistics, compute_statistics
from lightning_pcaug.data.readers import get_default_up_axis, is_cloud_directory
from lightning_pcaug.data.shapes import Shapes

DEFAULT_NUM_POINTS = 1024

# A trained module's values replace these settings, unless they are explicit.
_DEFAULTS = {"num_points", "up", "columns", "remove_outliers", "noise_classes", "input_scale"}
# The weights depend on these settings, so a trained module's values always replace them.
_REQUIRED = {"standardise", "statistics", "version"}
_FIXED_BY_FORMAT = ("up", "features", "columns", "remove_outliers", "input_scale")


class PreprocessingState:
    """Resolves a datamodule's settings from its arguments and from a trained module's.

    Args:
        arguments: The fields of `Preprocessing`, with None for those that were not given.
        has_fixed_format: Whether the data set defines its own axes and columns.
    """

    def __init__(self, arguments: Mapping[str, Any], has_fixed_format: bool) -> None:
        explicit = {name: value for name, value in arguments.items() if value is not None}
        self._explicit_names = set(explicit)
        self._has_fixed_format = has_fixed_format
        if has_fixed_format:
            if names := [name for name in _FIXED_BY_FORMAT if explicit.get(name)]:
                raise ValueError(f"this data set has a fixed format: omit {', '.join(names)}")
            self._explicit_names.update(_FIXED_BY_FORMAT)
        default = Preprocessing(DEFAULT_NUM_POINTS, remove_outliers=not has_fixed_format)
        self._own = replace(default, **explicit)
        self._trained: Preprocessing | None = None
        self._pinned: Preprocessing | None = None
        self._trained_sampling: Sampling | None = None
        self._is_loading = False
        # These describe the latest load.
        self._loaded: Preprocessing | None = None
        self._load_calls: list[Preprocessing] = []
        self._used_values: dict[str, Any] = {}
        self._loaded_up_axis: Up | None = None
        self._statistics: Statistics | None = None
        self._mismatch: str | None = None

    @property
    def settings(self) -> Preprocessing:
        """The explicit arguments, then the trained module's settings, then the defaults."""
        own, trained = self._own, self._trained
        changes: dict[str, Any] = {"statistics": self._statistics}
        if trained is not None:
            names = (_DEFAULTS - self._explicit_names) | _REQUIRED
            changes = {name: getattr(trained, name) for name in names}
            if own.input_scale:
                changes["input_scale"] = {**(trained.input_scale or {}), **own.input_scale}
        if self._trained_sampling and "sampling" not in self._explicit_names:
            changes["sampling"] = self._trained_sampling
        if self._is_loading:
            changes["statistics"] = None
        return replace(own, **changes)

    @property
    def requires_shapes(self) -> bool:
        """Whether `as_dict` depends on the shapes: their statistics scale, or they were loaded."""
        is_scaled = bool(self.settings.features) or not self.settings.normalise
        requires_statistics = is_scaled and self.settings.standardise and self._trained is None
        return not self._is_loading and (requires_statistics or self._loaded is not None)

    @property
    def matches_loaded_shapes(self) -> bool:
        """Whether `settings` would give the clouds of the latest load."""
        return self._get_load_key() == self._loaded

    def assign_settings(self, settings: Preprocessing) -> None:
        """Adopt, as the datamodule's own, the fields of ``settings`` that differ."""
        changes = {
            name: getattr(settings, name)
            for name in Preprocessing.__dataclass_fields__
            if getattr(settings, name) != getattr(self.settings, name)
        }
        self._own = replace(self._own, **changes)
        self._explicit_names |= changes.keys() & {"up", "columns"}

    def restore(self, preprocessing: Mapping[str, Any] | None, sampling: Sampling | None) -> None:
        """Adopt a trained module's settings. The module itself reports incompatible ones."""
        trained = parse_preprocessing(preprocessing)
        self._trained = trained if trained and self._is_compatible(trained) else self._pinned
        self._trained_sampling = sampling

    def pin(self, preprocessing: Mapping[str, Any] | None) -> None:
        """Adopt a trained module's settings, also where `restore` is later given none."""
        trained = parse_preprocessing(preprocessing)
        if trained and not self._is_compatible(trained):
            raise ValueError(
                f"preprocessing has channels {trained.channels} and normalise={trained.normalise}, "
                f"but the data has {self._own.channels} and normalise={self._own.normalise}"
            )
        self._trained = self._pinned = trained

    @contextmanager
    def enter_loading(self) -> Iterator[None]:
        """Omit the statistics from `settings` while shapes load; the loaders apply them."""
        self._is_loading, self._statistics, self._load_calls = True, None, []
        try:
            yield
        finally:
            self._is_loading = False

    def record_load(self, shapes: Shapes, mismatch: str | None) -> None:
        """Store the settings that loaded ``shapes``, and why they do not describe them, if so."""
        if any(call.input_scale for call in self._load_calls):
            raise ValueError(
                "load_shapes passes input_scale to load_clouds; pass it to the datamodule instead"
            )
        self._mismatch = mismatch
        names = ("up", "columns") if self._load_calls else ()
        self._used_values = {name: self._find_used_value(name) for name in names}
        self._loaded_up_axis = _find_common_up_axis(shapes.sources, self.settings)
        self._loaded = self._get_load_key()

    def ensure_statistics(self, shapes: Shapes, training_rows: np.ndarray) -> None:
        """Compute the training split's statistics, unless they or a trained module's exist."""
        if self._trained is None and self._statistics is None:
            # The benchmarks are rescaled objects, whose sizes do not apply to a user's files.
            sizes = None if self._has_fixed_format else shapes.sizes
            self._statistics = compute_statistics(
                self.settings, shapes.points, sizes, training_rows
            )

    def as_dict(self) -> dict[str, Any]:
        """Return plain data with which `load_clouds` prepares a file like the loaded shapes."""
        if self._is_loading:  # The loaders apply input_scale.
            unscaled = replace(self.settings, input_scale=None)
            return unscaled.as_dict() | {LOAD_CALLS: self._load_calls}
        settings = replace(self.settings, **self._used_values)
        if settings.up is None and self._trained is None:
            # New files of any format are taken to have the training files' axis.
            settings = replace(settings, up=self._loaded_up_axis)
        if self._has_fixed_format:  # Only the data set's own clouds are exempt from the filter.
            settings = replace(settings, remove_outliers=settings.version > 0)
        return settings.as_dict() | ({UNLIKE_FILES: self._mismatch} if self._mismatch else {})

    def _find_used_value(self, name: str) -> Any:
        """Return the ``up`` or ``columns`` of the `load_clouds` calls that applies to new files."""
        declared = getattr(self._own, name)
        values = {getattr(call, name) for call in self._load_calls}
        if declared is not None and declared not in values:
            raise ValueError(
                f"the datamodule has {name}={declared!r}, but load_shapes passes "
                f"{name}={values.pop()!r} to load_clouds; remove one of them"
            )
        if declared is None and len(values) > 1:
            self._mismatch = f"load_shapes uses several values of {name}, and none is declared"
        return values.pop() if len(values) == 1 else declared

    def _get_load_key(self) -> Preprocessing:
        """Return `settings` without statistics, and with defaults resolved as in the last load."""
        up = self.settings.up or self._used_values.get("up") or self._loaded_up_axis
        columns = self.settings.columns or self._used_values.get("columns")
        return replace(self.settings, up=up, columns=columns, statistics=None)

    def _is_compatible(self, trained: Preprocessing) -> bool:
        return (trained.channels, trained.normalise) == (self._own.channels, self._own.normalise)


def _find_common_up_axis(sources: Sequence[object] | None, settings: Preprocessing) -> Up | None:
    """Return "z" if all ``sources`` are files of z-up formats, and otherwise None."""
    if sources is None or len(sources) == 0:
        return None

    def is_z_up(path: Path) -> bool:
        is_z_up_directory = settings.follows_content_up_axis and is_cloud_directory(path)
        return is_z_up_directory or get_default_up_axis(path) == "z"

    return "z" if all(isinstance(each, Path) and is_z_up(each) for each in sources) else None
