"""Rejects a subclass that defines a removed hook, which would otherwise be ignored."""

from collections.abc import Mapping


def reject_removed_names(subject: object, replacements: Mapping[str, str]) -> None:
    """Raise `TypeError` if a class or instance has an attribute named in `replacements`."""
    class_name = (subject if isinstance(subject, type) else type(subject)).__name__
    for name, replacement in replacements.items():
        if hasattr(subject, name):
            raise TypeError(f"{class_name} defines {name}, which has been removed: {replacement}")
