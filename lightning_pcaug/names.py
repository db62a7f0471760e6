"""Users' class and file names, as text in output files."""

import re
from collections.abc import Iterable
from itertools import islice

# Python represents an undecodable byte b of a file name as the lone surrogate U+DC00 + b.
_ESCAPED_BYTES = re.compile("[\udc80-\udcff]+")


def decode_name(name: str) -> str:
    """Return `name` as valid Unicode: undecoded bytes are read as UTF-8, or else as Latin-1."""
    return _ESCAPED_BYTES.sub(_decode_bytes, name)


def _decode_bytes(match: re.Match[str]) -> str:
    raw_bytes = match[0].encode(errors="surrogateescape")
    try:
        return raw_bytes.decode()
    except UnicodeDecodeError:
        return raw_bytes.decode("latin-1")


def format_names(names: Iterable[object], limit: int = 5) -> str:
    """Return the first ``limit`` names, separated by commas, for a message."""
    texts = [decode_name(str(name)) for name in islice(names, limit + 1)]
    return ", ".join(texts[:limit]) + (", ..." if len(texts) > limit else "")


def escape_formula(cell: str) -> str:
    """Prefix an apostrophe to a table cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
