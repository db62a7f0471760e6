"""Validates resolved settings against their classes, converts their types and adds defaults.

jsonargparse converts the user's values. A checkpoint's values never reach it: `serialization`
validates them, without importing anything.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from os import PathLike
from typing import Any, Union

from jsonargparse import ArgumentError, ArgumentParser

from lightning_pcaug.config import classes
from lightning_pcaug.config.classes import Parameter
from lightning_pcaug.config.errors import UsageError, create_unknown_flag_error
from lightning_pcaug.config.names import Config, parse_list
from lightning_pcaug.config.resolution import Layer, Setting, Source, resolve_settings
from lightning_pcaug.serialization.declared_types import DeclaredType
from lightning_pcaug.serialization.instantiation import validate_specification
from lightning_pcaug.serialization.paths import join_path


@dataclass
class Converter:
    """Converts the settings of one command to plain data, as `config.yaml` holds it.

    Attributes:
        trust: Whether a checkpoint may name any class.
        deferred: The names of the arguments that get a value later, unless a layer gives one.
        discarded: By name, the arguments that the chosen classes do not accept.
    """

    trust: bool = False
    deferred: Collection[str] = ()
    discarded: dict[str, Setting] = field(default_factory=dict)

    def convert(self, setting: Setting, declared_type: Any, name: str) -> Any:
        """Convert the setting `name`, which is an argument of type `declared_type`."""
        item_type = DeclaredType(declared_type).get_item_type()
        # A flag has added an item to a checkpoint's list or mapping.
        is_extended = setting.list_sources() > {Source.CHECKPOINT}
        if isinstance(setting.value, list) and (is_extended or classes.get_base_classes(item_type)):
            return [self.convert(item, item_type, name) for item in setting.value]
        bases = classes.get_base_classes(declared_type)
        if declared_type is Any and setting.is_component:
            bases = {object: 0}
        if bases and setting.value is None and setting.arguments:
            raise UsageError(f"--{name} has arguments but no class: pass --{name} CLASS")
        if is_extended and setting.value is None and setting.arguments:
            return {
                k: self.convert(v, item_type, f"{name}.{k}") for k, v in setting.arguments.items()
            }
        is_text = isinstance(setting.value, str) and setting.origin.source is not Source.CHECKPOINT
        if not (bases and (setting.is_component or is_text)):
            return self._convert_value(setting, declared_type, name)
        return self._convert_class_name(setting, declared_type, bases, name)

    def _convert_class_name(
        self, setting: Setting, declared_type: Any, bases: Mapping[type, int], name: str
    ) -> Any:
        """Convert a setting whose value may name a subclass of `bases`."""
        if setting.origin.source is Source.CHECKPOINT:
            self._validate_saved({"class_path": setting.value}, declared_type, name)
        try:
            cls = classes.find_class(setting.value, tuple(bases))
        except LookupError as error:
            if any(not child.previous_owner for child in (setting.arguments or {}).values()):
                raise UsageError(f"--{name}: {error}") from error
            # The text may be a value, such as the scheduler "cosine" or a function's path.
            text = replace(setting, arguments=None)
            return self._convert_value(text, declared_type, name, reason=str(error))
        skipped_count = next(count for base, count in bases.items() if issubclass(cls, base))
        component = self._convert_component(setting, cls, skipped_count, name)
        # Some arguments, such as a file that the component opens, need trust whatever their type.
        if saved := {
            key: child.to_plain()
            for key, child in (setting.arguments or {}).items()
            if key in component["init_args"] and child.list_sources() == {Source.CHECKPOINT}
        }:
            specification = {"class_path": component["class_path"], "init_args": saved}
            self._validate_saved(specification, declared_type, name)
        return component

    def convert_arguments(
        self, setting: Setting, parameters: Mapping[str, Parameter], name: str
    ) -> Config:
        """Convert the arguments of the setting `name`, in the order of `parameters`."""
        given, converted = dict(self._select_arguments(setting, parameters, name)), {}
        for key, parameter in parameters.items():
            child_name = join_path(name, key)
            child = _apply_default_class(given.get(key), parameter)
            if child and self._may_restore(child, parameter, child_name):
                converted[key] = self.convert(child, parameter.type, child_name)
            elif child_name in self.deferred:
                continue
            elif parameter.is_required:
                raise UsageError(f"--{child_name} is required by {setting.value}")
            elif parameter.default is not classes.NOT_PLAIN:
                converted[key] = parameter.default
        return converted

    def _convert_component(
        self, setting: Setting, cls: type, skipped_count: int, name: str
    ) -> Config:
        parameters = classes.get_flag_parameters(cls, skipped_count)
        arguments = dict(setting.arguments or {})
        # As in LightningCLI, the names under `dict_kwargs` are not validated.
        extra = (arguments.pop("dict_kwargs").arguments or {}) if "dict_kwargs" in arguments else {}
        unchecked = {key: Parameter(Any, None) for key in extra if key not in parameters}
        setting = replace(setting, arguments={**extra, **arguments})
        converted = self.convert_arguments(setting, parameters | unchecked, name)
        component: Config = {
            "class_path": classes.get_shortest_import_path(cls),
            "init_args": converted,
        }
        if unchecked:
            component["dict_kwargs"] = {key: converted.pop(key) for key in unchecked}
        return component

    def _may_restore(self, setting: Setting, parameter: Parameter, name: str) -> bool:
        """Return False for a path that a checkpoint gives to a callback or a strategy.

        Any other text could be an output path too. Without `trust`, it raises `ValueError` unless
        it is the default, a choice that the type lists, or a `monitor` or `mode`.
        """
        is_component_argument = name.startswith("trainer.") and name.count(".") > 1
        if not is_component_argument or not _has_saved_text(setting):
            return True
        declared = DeclaredType(parameter.type)
        types = [*declared.classes, *DeclaredType(declared.get_item_type()).classes]
        if any(issubclass(cls, PathLike) for cls in types):
            return False
        is_choice = setting.value in declared.get_literals() or any(
            issubclass(cls, Enum) and str(setting.value) in cls.__members__ for cls in types
        )
        is_default = setting.to_plain() == parameter.default
        if self.trust or is_choice or is_default or name.endswith((".monitor", ".mode")):
            return True
        raise ValueError(
            f"the checkpoint's {name} is {setting.to_plain()!r}, and text could be an output "
            "path. Pass --config with its run's config.yaml, or --trust_checkpoint true."
        )

    def _validate_saved(self, value: Any, declared_type: Any, name: str) -> None:
        if not self.trust:
            validate_specification(value, declared_type, name)

    def _select_arguments(
        self, setting: Setting, parameters: Collection[str], name: str
    ) -> Iterator[tuple[str, Setting]]:
        """Yield the arguments that are among `parameters`, and discard or refuse the others."""
        for key, child in (setting.arguments or {}).items():
            child_name = join_path(name, key)
            if key in parameters:
                yield key, child
            elif child.origin.source in (Source.DEFAULT, Source.PRESET) or _is_inherited(
                key, child
            ):
                self.discarded[child_name] = child
            elif child.origin.source is Source.CHECKPOINT:
                raise ValueError(
                    f"the checkpoint has {child_name}, which its class does not accept"
                )
            else:
                known_names = [join_path(name, known) for known in parameters]
                raise create_unknown_flag_error(child_name, known_names)

    def _convert_value(
        self, setting: Setting, declared_type: Any, name: str, reason: str = ""
    ) -> Any:
        value = setting.to_plain()
        if Source.CHECKPOINT in setting.list_sources():
            self._validate_saved(value, declared_type, name)
            return value
        parser = ArgumentParser(exit_on_error=False)
        parser.add_argument("--value", type=_prefer_int(declared_type))
        candidates = [value]
        if isinstance(value, str) and setting.origin.source is Source.FLAG and not reason:
            # Where both a string and a list are valid, `a,b` is a list but `a, b` is a string.
            is_list = len(parse_list([value], is_free_text=True)) > 1
            prefers_list = is_list and list in DeclaredType(declared_type).classes
            candidates.insert(0 if prefers_list else 1, parse_list([value]))
        for candidate in candidates:
            with suppress(ArgumentError):
                parsed = parser.parse_object({"value": candidate})
                return classes.dump_namespace(parser, parsed)["value"]
        reason = reason or f"expected {classes.format_type(declared_type)}, got {value!r}"
        raise UsageError(f"--{name}: {reason}")


def _has_saved_text(setting: Setting) -> bool:
    """Return whether a checkpoint gave `setting` a string at any depth, other than a class path."""
    if isinstance(setting.value, list):
        return any(map(_has_saved_text, setting.value))
    if setting.arguments is not None:
        return any(map(_has_saved_text, setting.arguments.values()))
    return isinstance(setting.value, str) and setting.origin.source is Source.CHECKPOINT


def _is_inherited(key: str, argument: Setting) -> bool:
    """Return whether `argument` was given for a class that a later layer replaced."""
    owner = argument.previous_owner
    if owner is None:
        return False
    if not argument.origin.is_from_user or owner.origin.source is Source.CHECKPOINT:
        return True
    try:  # a name that neither class accepts is mistyped
        return key in classes.get_flag_parameters(classes.find_class(owner.value, (object,)))
    except LookupError:
        return True


def _apply_default_class(setting: Setting | None, parameter: Parameter) -> Setting | None:
    """Return `setting` on top of the parameter's default component, unless it names a class."""
    has_default_class = isinstance(parameter.default, dict) and "class_path" in parameter.default
    if not (has_default_class and setting and setting.arguments and setting.value is None):
        return setting
    default = resolve_settings([Layer(Source.DEFAULT, "defaults", parameter.default)])
    return replace(default, arguments={**(default.arguments or {}), **setting.arguments})


def _prefer_int(declared_type: Any) -> Any:
    """A union's first match wins, and 1 batch must not become 1.0, which means all batches."""
    members = DeclaredType(declared_type).members
    if int not in members or float not in members:
        return declared_type
    return Union[tuple(sorted(members, key=lambda member: member is not int))]  # noqa: UP007
