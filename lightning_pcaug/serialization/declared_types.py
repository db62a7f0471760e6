"""The values that a constructor argument's annotation admits."""

import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, get_args, get_origin

from torch import nn

_ABSTRACT_CONTAINERS = (Iterable, Collection, Sequence, Mapping)


class DeclaredType:
    """An annotation, as the members of a union.

    Attributes:
        members: The members, or the annotation alone if it is not a union.
        classes: The class of each member that has one, such as `list` for `list[int]`.
    """

    def __init__(self, annotation: Any) -> None:
        self.members = _get_union_members(annotation)
        origins = [get_origin(member) or member for member in self.members]
        self.classes = [o for o in origins if isinstance(o, type) and o is not types.NoneType]

    def admits(self, builtin_type: type) -> bool:
        """Return whether a `str`, `list`, `tuple` or `set` is valid as it is."""
        return any(
            cls in (Any, object, builtin_type)
            or (cls in _ABSTRACT_CONTAINERS and issubclass(builtin_type, cls))
            for cls in self.classes
        )

    def admits_component(self, cls: type) -> bool:
        """Return whether `cls` extends a declared class. `Callable` admits modules; `Any`, none."""
        bases = {nn.Module if base is Callable else base for base in self.classes} - {object}
        return not bases.isdisjoint(cls.__mro__)

    def admits_factory(self, cls: type) -> bool:
        """Return whether `Callable[..., X]` or `type[X]` is declared, and `cls` extends `X`."""
        results = [get_args(m)[-1:] for m in self.members if get_origin(m) in (Callable, type)]
        return any(DeclaredType(*result).admits_component(cls) for result in results if result)

    def is_callable(self) -> bool:
        """Return whether a member is a callable, a class or a module."""
        return any(cls in (Callable, type) or issubclass(cls, nn.Module) for cls in self.classes)

    def is_dict(self) -> bool:
        """Return whether only a dictionary is valid, so that its keys have no special meaning."""
        return self.classes in ([dict], [Mapping])

    def get_literals(self) -> list[Any]:
        """Return the values that `Literal` members list."""
        return [value for m in self.members if get_origin(m) is Literal for value in get_args(m)]

    def get_item_type(self) -> Any:
        """Return the union of the containers' element types, or of a mapping's value type."""
        item_types: list[Any] = []
        for member in self.members:
            if get_origin(member) in (dict, Mapping):
                item_types += get_args(member)[1:]
            elif get_origin(member) not in (Callable, type, Literal):
                item_types += [item for item in get_args(member) if item is not Ellipsis]
        return typing.Union[tuple(item_types)] if item_types else Any  # noqa: UP007


def _get_union_members(annotation: Any) -> list[Any]:
    if isinstance(annotation, typing.TypeAliasType):
        return _get_union_members(annotation.__value__)
    if get_origin(annotation) in (typing.Union, types.UnionType):
        return [member for option in get_args(annotation) for member in _get_union_members(option)]
    return [annotation]
