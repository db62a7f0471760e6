"""From named columns to coordinates, normals and features."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lightning_pcaug.data.geometry import Geometry
from lightning_pcaug.names import format_names
from lightning_pcaug.structures.channels import NORMAL_CHANNELS

XYZ = ("x", "y", "z")
COLOURS = ("red", "green", "blue")
NAME_COLUMNS_HINT = "name the columns in a header or with columns=[...], x, y and z among them"

_DEGREES = ("lon", "lat", "alt")
# PCL keeps the three colours in one 32-bit column.
_PACKED = ("rgb", "rgba")
_COORDINATE = "(?:points?|pos|position|coords?|coordinates?|vertex)"
_UNIT = "(?:m|cm|mm|um|in|ft)"
# Patterns for a name's letters and digits: "X", "pos_x", "x_mm", "Normal X", ParaView's "Points:0".
_SPELLINGS = {
    **{
        axis: f"{_COORDINATE}?{axis}{_COORDINATE}?{_UNIT}?|points{number}"
        for number, axis in enumerate(XYZ)
    },
    **{
        f"n{axis}": f"(?:n|norm|normals?){axis}|{axis}normal|normals{number}"
        for number, axis in enumerate(XYZ)
    },
    **{colour: f"(?:diffuse|colou?r)?(?:{colour}|{colour[0]})" for colour in COLOURS},
    "intensity": "(?:scalar)?intensity",
    "lon": "lon|lng|long|longitude",
    "lat": "lat|latitude",
    "alt": f"(?:alt|altitude|ele|elev|elevation|height){_UNIT}?",
}
_WGS84_RADIUS, _WGS84_ECCENTRICITY_SQUARED = 6_378_137.0, 6.69437999e-3


class ColumnSelection(NamedTuple):
    """The columns to read from a file, in addition to xyz.

    An excluded point keeps its row and its values, and is marked in `Geometry.excluded`.

    Attributes:
        normals: Read normals, if the file has them.
        features: The columns to return in `Geometry.features`.
        columns: The names of all columns, for a file that names none.
        keep_degrees: Do not convert longitude and latitude to metres.
        label: The column to return unconverted in `Geometry.parts`. It may hold words.
        exclude_withheld: Exclude LAS points that have the withheld flag.
        noise_classes: Exclude LAS points whose classification is one of these codes.
        use_color_limits: Scale E57 colours by the scan's ``colorLimits``, not by their values.
        convert_feet: Convert LAS coordinates to metres if the header states feet.
    """

    normals: bool = False
    features: tuple[str, ...] = ()
    columns: tuple[str, ...] | None = None
    keep_degrees: bool = False
    label: str | None = None
    exclude_withheld: bool = False
    noise_classes: tuple[int, ...] = ()
    use_color_limits: bool = True
    convert_feet: bool = False


class ColumnIndices(NamedTuple):
    """The indices of the selected columns. ``label`` has at most one."""

    position: list[int]
    normals: list[int]
    features: list[int]
    label: list[int]


@lru_cache(maxsize=1024)
def canonicalise_name(name: str) -> str:
    """Return the one spelling under which a column's name is compared."""
    stripped = re.sub(r"[\W_]", "", name.lower())
    return next(
        (key for key, pattern in _SPELLINGS.items() if re.fullmatch(pattern, stripped)), stripped
    )


def find_coordinate_names(names: Sequence[str]) -> tuple[str, ...] | None:
    """Return which three canonical names give the position; None if ``names`` have none."""
    present = set(map(canonicalise_name, names))
    return next(filter(present.issuperset, (XYZ, _DEGREES, ("lon", "lat", "z"))), None)


def find_required_columns(names: Sequence[str], selection: ColumnSelection) -> list[int]:
    """Return the indices of the columns that `build_geometry` will use, in ascending order."""
    return sorted({index for group in find_columns(names, selection) for index in group})


def build_geometry(
    names: Sequence[str], columns: Sequence[np.ndarray], selection: ColumnSelection
) -> Geometry:
    """Return the points that ``[V]`` columns hold. Only the label column may hold text."""
    position, normals, features, label = find_columns(names, selection)
    for index in (*position, *normals, *features):
        if columns[index].dtype.kind not in "fiub":
            raise ValueError(f"has {columns[index].dtype} in {names[index]!r}, not numbers")
    for index in (*features, *label):
        if columns[index].ndim != 1:
            raise ValueError(f"has {columns[index].shape[1]} values per point in {names[index]!r}")
    vertices = _stack_columns([columns[index] for index in position])
    is_geographic = find_coordinate_names(names) != XYZ
    if is_geographic and not selection.keep_degrees:
        _convert_degrees_to_metres(vertices)
    return Geometry(
        vertices,
        normals=_stack_columns([columns[index] for index in normals]) if normals else None,
        features=_stack_features(names, columns, features, selection) if features else None,
        parts=convert_labels(columns[label[0]])[:, None] if label else None,
        up_axis="z" if is_geographic else None,
    )


def convert_labels(labels: np.ndarray) -> np.ndarray:
    """Return a writable copy of ``[V]`` stored labels, as native numbers or as ``str``."""
    if labels.dtype.kind in "SU":
        words, inverse = np.unique(labels, return_inverse=True)
        return np.array(list(map(_normalise_word, words.tolist())), str)[inverse]
    if labels.dtype.kind not in "fiub":
        raise ValueError(f"has labels of type {labels.dtype}, not numbers or text")
    return labels.astype(np.uint8 if labels.dtype.kind == "b" else labels.dtype.newbyteorder("="))


def _normalise_word(stored: str | bytes) -> str:
    word = stored.decode(errors="replace") if isinstance(stored, bytes) else stored
    # Every invalid byte decodes to this one character, which could merge two classes.
    if "\N{REPLACEMENT CHARACTER}" in word:
        raise ValueError(f"has the label {word!r}, which is not UTF-8; save it as UTF-8")
    return unicodedata.normalize("NFC", word.strip())


def find_columns(names: Sequence[str], selection: ColumnSelection) -> ColumnIndices:
    """Return the indices of the selected columns in ``names``, or raise if one is absent."""
    keys = list(map(canonicalise_name, names))

    def find_index(key: str, exact_name: str | None = None) -> int:
        indices = [index for index, other in enumerate(keys) if other == key]
        indices = [index for index in indices if names[index] == exact_name] or indices
        if len(indices) > 1:
            numbers = " and ".join(str(index + 1) for index in indices)
            spellings = list(dict.fromkeys(names[index] for index in indices))
            hint = f"; ask for one of {spellings}" if exact_name and len(spellings) > 1 else ""
            raise ValueError(f"is ambiguous: columns {numbers} are each named {key}{hint}")
        return indices[0]

    def find_named(name: str) -> int:
        key = canonicalise_name(name)
        for candidate in (key, *(_PACKED if key in COLOURS else ())):
            if candidate in keys:
                return find_index(candidate, name)
        hint = "; name its others with columns=[...]" if "" in names else ""
        raise ValueError(
            f"has no column {name!r}, only {format_names(filter(None, names), 24)}{hint}"
        )

    position = find_coordinate_names(names)
    if position is None:
        raise ValueError(f"has no x, y and z, only {format_names(filter(None, names), 24)}")
    normals = NORMAL_CHANNELS if selection.normals and set(keys).issuperset(NORMAL_CHANNELS) else ()
    return ColumnIndices(
        list(map(find_index, position)),
        list(map(find_index, normals)),
        list(map(find_named, selection.features)),
        [] if selection.label is None else [find_named(selection.label)],
    )


def _stack_columns(columns: Sequence[np.ndarray]) -> np.ndarray:
    table = np.empty((len(columns), len(columns[0])))
    with np.errstate(invalid="ignore"):  # Some writers mark no return with a signalling NaN.
        for row, column in zip(table, columns, strict=True):
            row[:] = column
    return table.T


def _stack_features(
    names: Sequence[str],
    columns: Sequence[np.ndarray],
    indices: list[int],
    selection: ColumnSelection,
) -> np.ndarray:
    """Return the ``[V, K]`` features, with colours from 0 to 1."""
    keys = list(map(canonicalise_name, selection.features))
    selected = [
        _unpack_colour(columns[index], key)
        if key in COLOURS and canonicalise_name(names[index]) != key
        else columns[index]
        for key, index in zip(keys, indices, strict=True)
    ]
    table = _stack_columns(selected)
    if colours := [index for index, key in enumerate(keys) if key in COLOURS]:
        max_value = max(np.fmax.reduce(table[:, index], initial=0) for index in colours)
        white = estimate_white_level(max_value, selected[colours[0]].dtype.kind in "iu")
        for index in colours:
            table[:, index] /= white
    return table


def estimate_white_level(max_value: float, is_integer: bool) -> int:
    """Return the value of white. Few formats state it: LAS has 16 bits, and often 8-bit values."""
    return 65535 if max_value > 256 else 255 if is_integer or max_value >= 2 else 1


def _unpack_colour(packed: np.ndarray, colour: str) -> np.ndarray:
    if packed.dtype.itemsize != 4:
        raise ValueError("has an rgb column of unknown packing; save red, green and blue columns")
    bits = packed.astype(packed.dtype.newbyteorder("=")).view(np.uint32)
    return (bits >> 8 * (2 - COLOURS.index(colour))).astype(np.uint8)


def _convert_degrees_to_metres(points: np.ndarray) -> None:
    """Convert longitude and latitude to metres east and north of their median, in place."""
    points[~points.any(axis=1)] = np.nan
    is_finite = np.isfinite(points).all(axis=1)
    if not is_finite.any():
        return
    east, north, _ = points.T
    if np.abs(north[is_finite]).max() > 90 or np.abs(east[is_finite]).max() > 360:
        raise ValueError("has a longitude or latitude that is not in degrees")
    longitude, latitude = (np.sort(axis[is_finite])[is_finite.sum() // 2] for axis in (east, north))
    curvature_term = 1 - _WGS84_ECCENTRICITY_SQUARED * np.sin(np.radians(latitude)) ** 2
    metres_per_degree = np.radians(_WGS84_RADIUS / np.sqrt(curvature_term))
    east[:] = (east - longitude + 180) % 360 - 180
    east *= metres_per_degree * np.cos(np.radians(latitude))
    north -= latitude
    north *= metres_per_degree * (1 - _WGS84_ECCENTRICITY_SQUARED) / curvature_term
