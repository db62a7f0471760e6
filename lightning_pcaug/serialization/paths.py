"""Dotted paths of submodules and settings, such as `model.mixer.p`. Importable without torch."""


def join_path(path: str, name: str) -> str:
    """Return the dotted path of the attribute `name` at `path`. The root's path is empty."""
    return f"{path}.{name}" if path else name


def is_within(path: str, prefix: str) -> bool:
    """Return whether `path` is `prefix`, or is nested in it. Every path is within the root."""
    return not prefix or f"{path}.".startswith(f"{prefix}.")
