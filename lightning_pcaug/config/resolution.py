"""Resolves ordered layers to settings, each with its origin. Imports and reads nothing."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from lightning_pcaug.config.names import Config, flatten_config, get_class_name, normalise_name
from lightning_pcaug.serialization.paths import join_path


class Source(Enum):
    """The kinds of layer, from the lowest precedence to the highest."""

    DEFAULT = auto()
    CHECKPOINT = auto()
    PRESET = auto()
    FILE = auto()
    FLAG = auto()


@dataclass(frozen=True)
class Layer:
    """Settings from one source.

    Attributes:
        name: The name of the preset, file or flag.
        config: Plain data in LightningCLI's format. A key may be dotted, and one that ends in `+`
            appends to a list.
    """

    source: Source
    name: str
    config: Config

    @property
    def is_from_user(self) -> bool:
        return self.source in (Source.FILE, Source.FLAG)

    @property
    def is_explicit(self) -> bool:
        return self.is_from_user or self.source is Source.PRESET

    @property
    def values(self) -> Config:
        """The layer's settings by dotted name."""
        return {name.rstrip("+"): value for name, value in flatten_config(self.config)}


@dataclass(frozen=True)
class Setting:
    """A node in the tree of settings.

    Attributes:
        value: Plain data, a list of `Setting`, or a component's class path. None for a component
            of which only `arguments` are given.
        origin: The layer that gave `value`.
        arguments: A component's arguments or a mapping's entries; None for any other value.
        previous_owner: The component that this argument was given for, if that was replaced.
    """

    value: Any
    origin: Layer
    arguments: Mapping[str, "Setting"] | None = None
    previous_owner: "Setting | None" = field(default=None, repr=False)

    @property
    def is_component(self) -> bool:
        return self.arguments is not None and self.value is not None

    def find(self, name: str) -> "Setting | None":
        """Return the nested setting with the dotted `name`, if a layer gave it."""
        key, _, rest = name.partition(".")
        child = (self.arguments or {}).get(key)
        return child.find(rest) if child and rest else child

    def list_sources(self) -> set[Source]:
        """Return the kinds of layer that gave this setting or one nested in it."""
        children = self.value if isinstance(self.value, list) else (self.arguments or {}).values()
        return {self.origin.source}.union(*(child.list_sources() for child in children))

    def to_plain(self) -> Any:
        """Return the setting as plain data in LightningCLI's format."""
        if isinstance(self.value, list):
            return [item.to_plain() for item in self.value]
        if self.arguments is None:
            return self.value
        arguments = {key: child.to_plain() for key, child in self.arguments.items()}
        return {"class_path": self.value, "init_args": arguments} if self.value else arguments


def resolve_settings(layers: Iterable[Layer]) -> Setting:
    """Return the root of the settings that result from applying `layers` in order."""
    root = Setting(None, Layer(Source.DEFAULT, "defaults", {}), {})
    for layer in layers:
        root = _merge_value(root, layer.config, layer, "")
    return root


def _merge_value(previous: Setting | None, value: Any, layer: Layer, name: str) -> Setting:
    """Return the setting `name` after `layer` has given it `value`."""
    if isinstance(value, list | tuple):
        return Setting([_merge_value(None, item, layer, name) for item in value], layer)
    if isinstance(value, str) and previous and previous.arguments is not None:
        return _select_class(previous, value, layer, name)
    if not isinstance(value, Mapping):
        return Setting(value, layer)

    is_plain_mapping = False
    if "class_path" in value:
        setting = _select_class(previous, str(value["class_path"]), layer, name)
    elif previous and ("init_args" in value or previous.is_component or "." not in name):
        setting = previous
    else:  # a plain mapping is replaced as a whole, and a dot in its keys separates nothing
        setting, is_plain_mapping = Setting(None, layer, {}), "." in name
    entries = {key: item for key, item in value.items() if key not in ("class_path", "init_args")}
    for key, item in (entries | dict(value.get("init_args") or {})).items():
        keys = [key] if is_plain_mapping else normalise_name(str(key)).split(".")
        setting = _assign_nested(setting, keys, item, layer, name)
    return setting


def _assign_nested(
    parent: Setting, keys: list[Any], value: Any, layer: Layer, name: str
) -> Setting:
    """Return `parent`, the setting `name`, with `value` merged in at the path `keys`."""
    if isinstance(parent.value, list) and parent.value:  # an argument of the last item
        *items, last = parent.value
        return replace(parent, value=[*items, _assign_nested(last, keys, value, layer, name)])
    key, *nested_keys = keys
    if is_appended := str(key).endswith("+"):
        key = key.removesuffix("+")
    arguments = dict(parent.arguments or {})
    child, child_name = arguments.get(key), join_path(name, key)
    if nested_keys:
        child = child or Setting(None, layer, {})
        arguments[key] = _assign_nested(child, nested_keys, value, layer, child_name)
    elif is_appended:
        items = [*_list_items(child), *_list_items(_merge_value(None, value, layer, child_name))]
        arguments[key] = Setting(items, layer)
    else:
        arguments[key] = _merge_value(child, value, layer, child_name)
    return replace(parent, arguments=arguments)


def _list_items(setting: Setting | None) -> list[Setting]:
    if setting is None or setting.value is None:
        return []
    return setting.value if isinstance(setting.value, list) else [setting]


def _select_class(previous: Setting | None, class_path: str, layer: Layer, name: str) -> Setting:
    """Return a component of the class `class_path`, with the arguments that it inherits."""
    if previous is None or not previous.arguments:
        return Setting(class_path, layer, {})
    if previous.value is None or get_class_name(previous.value) == get_class_name(class_path):
        return Setting(class_path, layer, previous.arguments)
    if name not in ("model", "data") and not layer.is_from_user:
        return Setting(class_path, layer, {})

    arguments = previous.arguments
    if name.endswith(("optimizer", "scheduler")):
        # Arguments given together with a class, such as SGD's `lr`, do not suit another class.
        arguments = {
            key: child
            for key, child in arguments.items()
            if child.origin.is_from_user and name not in child.origin.values
        }
    inherited = {
        key: replace(child, previous_owner=child.previous_owner or previous)
        for key, child in arguments.items()
    }
    return Setting(class_path, layer, inherited)
