"""Tables as Markdown, CSV and LaTeX."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lightning_pcaug.experiments.reports.metrics import Mode
from lightning_pcaug.names import decode_name, escape_formula

# pdfLaTeX typesets Greek letters only as these commands.
_GREEK_COMMANDS = (
    *("alpha", "beta", "gamma", "delta", "epsilon", "zeta", "eta", "theta", "iota", "kappa"),
    *("lambda", "mu", "nu", "xi", "pi", "rho", "sigma", "tau", "upsilon", "phi", "chi", "psi"),
    *("omega", "Gamma", "Delta", "Theta", "Lambda", "Xi", "Pi", "Sigma", "Phi", "Psi", "Omega"),
)


def _find_greek_letter(command: str) -> str:
    case = "CAPITAL" if command.istitle() else "SMALL"
    return unicodedata.lookup(f"GREEK {case} LETTER {command.upper().replace('LAMBDA', 'LAMDA')}")


_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"},
    # After `\\`, LaTeX would parse these as arguments of that command.
    **{"[": "{[}", "]": "{]}", "*": "{*}"},
    **{_find_greek_letter(name): rf"$\{name}$" for name in _GREEK_COMMANDS},
    **{"≤": r"$\leq$", "≥": r"$\geq$", "≈": r"$\approx$", "²": r"\textsuperscript{2}"},
}
_LATEX_ARROWS = {"max": r"~$\uparrow$", "min": r"~$\downarrow$", None: ""}


class Score(NamedTuple):
    """A cell with a formatted `mean`, which is bold if it `is_best`, and the text after it."""

    mean: str
    suffix: str = ""
    is_best: bool = False


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a table whose columns are aligned, so that it is readable in a terminal."""
    cells = [[_format_markdown_cell(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def _format_markdown_cell(cell: object) -> str:
    if isinstance(cell, Score):
        return (f"**{cell.mean}**" if cell.is_best else cell.mean) + cell.suffix
    return escape_markdown(str(cell))


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\|*`<>\[\]&~$]|\b_|_\b", r"\\\g<0>", _format_cell(text))


def _format_cell(cell: object) -> str:
    return decode_name(" ".join(str(cell).split()))


def format_latex_table(
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    modes: Sequence[Mode | None] = (),
    comments: Iterable[str] = (),
) -> str:
    """Return a `tabular` environment for the booktabs package.

    Args:
        header: The column titles.
        rows: The cells.
        modes: The direction of each of the last columns, which an arrow after its title shows.
        comments: Lines that precede the table and are not typeset.
    """
    titles = list(map(_format_latex_cell, header))
    for index, mode in enumerate(modes, len(titles) - len(modes)):
        titles[index] += _LATEX_ARROWS[mode]
    head, *body = (
        " & ".join(cells) + r" \\"
        for cells in (titles, *(map(_format_latex_cell, row) for row in rows))
    )
    lines = [f"% {_format_cell(comment)}" for comment in comments]
    lines += [rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}", r"\toprule", head, r"\midrule"]
    return "\n".join([*lines, *body, r"\bottomrule", r"\end{tabular}"])


def _format_latex_cell(cell: object) -> str:
    if isinstance(cell, Score):
        mean = cell.mean.replace("-", "$-$")
        suffix = cell.suffix.replace(" ± ", r"\,$\pm$\,")
        return (rf"\textbf{{{mean}}}" if cell.is_best else mean) + (
            rf"{{\scriptsize{suffix}}}" if suffix else ""
        )
    text = unicodedata.normalize("NFC", _format_cell(cell)).translate(str.maketrans(_LATEX_ESCAPES))
    # Braces prevent ligatures, such as the dash for `--`.
    return re.sub(r"(?<=[-!?`'])(?=[-`'])", "{}", text)


def format_csv_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(
        [escape_formula(decode_name(cell)) if isinstance(cell, str) else cell for cell in row]
        for row in (header, *rows)
    )
    return text.getvalue()


def format_percent(fraction: float) -> str:
    return f"{100 * fraction:.1f}"
