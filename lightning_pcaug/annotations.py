"""Makes a class's signatures readable when its annotations name types that are not imported."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any


def quote_unresolved_annotations(cls: type) -> None:
    """Turn into strings the annotations of each method of `cls` that has an undefined name in one.

    From Python 3.14, `inspect.signature` raises `NameError` for an unquoted type that is imported
    under `TYPE_CHECKING`. Lightning and jsonargparse call it too, and both accept strings.
    """
    for parent in cls.__mro__:
        _quote_own_methods(parent)


@functools.cache
def _quote_own_methods(cls: type) -> None:
    for method in filter(inspect.isfunction, vars(cls).values()):
        _quote_if_unresolved(inspect.unwrap(method))


def _quote_if_unresolved(function: Callable[..., Any]) -> None:
    if sys.version_info >= (3, 14):
        from annotationlib import Format, get_annotations

        try:
            get_annotations(function)
        except NameError:
            function.__annotations__ = get_annotations(function, format=Format.STRING)
