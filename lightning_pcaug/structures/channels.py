"""The names under which normals, colours and intensities are stored, as channels or as fields."""

from collections.abc import Sequence
from typing import Literal

Role = Literal["normal", "colour", "intensity"]

NORMAL_CHANNELS = ("nx", "ny", "nz")

FIELD_NAMES: dict[Role, tuple[str, ...]] = {
    "normal": ("normal", "normals"),
    "colour": ("color", "colour", "colors", "colours", "rgb"),
    "intensity": ("intensity", "strength"),
}

# For each of a role's channels, the accepted spellings: lowercase, without separators.
_CHANNEL_SPELLINGS: dict[Role, list[tuple[str, ...]]] = {
    "normal": [
        (f"n{a}", f"norm{a}", f"normal{a}", f"normals{a}", f"{a}normal", f"normals{index}")
        for index, a in enumerate("xyz")
    ],
    "colour": [
        tuple(
            prefix + name
            for prefix in ("", "color", "colour", "diffuse")
            for name in (colour, colour[0])
        )
        for colour in ("red", "green", "blue")
    ],
    "intensity": [("intensity", "scalarintensity", "strength")],
}


def find_channels(channels: Sequence[str] | None, role: Role) -> slice | None:
    """Return the range of `channels` that has this role, or None if they do not include it."""
    if role not in _CHANNEL_SPELLINGS:
        raise ValueError(f"role must be one of {tuple(_CHANNEL_SPELLINGS)}, got {role!r}")
    if channels is None or len(channels) <= 3:
        return None
    names = [_normalise_name(name) for name in channels]
    spellings = _CHANNEL_SPELLINGS[role]
    matches = [[i for i in range(3, len(names)) if names[i] in accepted] for accepted in spellings]
    if not all(matches):
        return None
    for start in matches[0]:
        if all(start + step in indices for step, indices in enumerate(matches)):
            return slice(start, start + len(spellings))
    raise ValueError(
        f"the {role} channels must be consecutive and in the order "
        f"{', '.join(accepted[0] for accepted in spellings)}, got channels={list(channels)}"
    )


def _normalise_name(name: str) -> str:
    name = name.lower()
    for separator in "_ .:-":
        name = name.replace(separator, "")
    return name
