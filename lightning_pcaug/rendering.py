"""Saves matplotlib figures atomically, with a glyph for each character of their labels."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.text import Text

from lightning_pcaug.atomic import create_file, replace_file
from lightning_pcaug.names import decode_name


def format_label(name: str) -> str:
    r"""Return `name` on one line, with an escape such as `\u6905` where no font has the glyph."""
    return "".join(
        character if _find_font_family(character) else ascii(character)[1:-1]
        for character in decode_name(" ".join(name.split()))
    )


def add_legend(
    figure: Figure, handles: Sequence[Artist], labels: Sequence[str], ncols: int = 1, **options: Any
) -> None:
    """Add a legend that reads row by row, and whose `labels` are plain text, never math.

    `ncols` and `options` go to `Figure.legend`, which fills one column after another.
    """
    order = sorted(range(len(labels)), key=lambda index: index % ncols)
    handles, labels = [handles[index] for index in order], [labels[index] for index in order]
    for text in figure.legend(handles, labels, ncols=ncols, **options).get_texts():
        text.set_parse_math(False)


def get_figure_format(path: Path) -> str:
    """Return the format that the suffix of `path` names, or PNG. Raises if it is not supported."""
    file_format = path.suffix[1:].lower() or "png"
    if file_format not in (formats := FigureCanvasBase.get_supported_filetypes()):
        raise ValueError(f"the suffix of {path} must be one of {', '.join(formats)}")
    return file_format


def save_figure(figure: Figure, path: Path, dpi: int, overwrite: bool) -> None:
    """Write `figure` in the format that the suffix of `path` names; PNG if it has none."""
    file_format = get_figure_format(path)
    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            fallbacks = filter(None, map(_find_font_family, text.get_text()))
            text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *fallbacks])))
    with (replace_file if overwrite else create_file)(path) as file:
        figure.savefig(file, format=file_format, dpi=dpi)


def _find_font_family(character: str) -> str | None:
    """Return an installed font family with a glyph for `character`, preferring DejaVu Sans."""
    if not character.isprintable():
        return None
    return next(
        (name for name, path in _list_fonts() if ord(character) in _read_code_points(path)), None
    )


@functools.cache
def _list_fonts() -> list[tuple[str, str]]:
    """Return the family and path of each regular font."""
    fonts = [
        (font.name, font.fname)
        for font in font_manager.fontManager.ttflist
        # Last Resort maps every character to a box.
        if (font.style, font.weight) == ("normal", 400) and "Last Resort" not in font.name
    ]
    return sorted(fonts, key=lambda font: (font[0] != "DejaVu Sans", font))


@functools.cache
def _read_code_points(font_path: str) -> frozenset[int]:
    try:
        return frozenset(font_manager.get_font(font_path).get_charmap())
    except FileNotFoundError:  # matplotlib's font list may be stale
        return frozenset()
