"""`pcaug compare`."""

from collections.abc import Sequence
from pathlib import Path

from lightning_pcaug.atomic import check_output_paths, find_unused_path
from lightning_pcaug.cli.parser import CommandParser
from lightning_pcaug.config.errors import UsageError
from lightning_pcaug.experiments.reports.comparison import TABLE_SUFFIXES, compare_runs

BASELINE_HELP = "the label of the row that mCE is relative to (conventional)"
COLUMNS_HELP = (
    "the columns in order, each NAME or 'TITLE: NAME'; 'corruptions' is one for each corruption, "
    "and 'all' is every column (the informative ones)"
)


def run_compare(argv: Sequence[str]) -> None:
    suffixes = ", ".join(TABLE_SUFFIXES)
    parser = CommandParser("compare", description="Tabulates finished runs, pooled over seeds.")
    parser.add_argument(
        "directories", nargs="+", type=Path, help="run directories, or directories of them"
    )
    parser.add_argument(
        "--plot", type=Path, help="the figure, a new .png or .pdf file (comparison.png, numbered)"
    )
    parser.add_argument(
        "--curves", type=Path, help="also write the severity curves to this new .png or .pdf file"
    )
    parser.add_argument("--baseline", metavar="LABEL", help=BASELINE_HELP)
    parser.add_list_flag("columns", is_free_text=True, help=COLUMNS_HELP)
    parser.add_list_flag(
        "rows", is_free_text=True, help="the rows in order, each LABEL or 'NEW LABEL: LABEL' (all)"
    )
    parser.add_argument(
        "--table",
        type=Path,
        action="append",
        default=[],
        help=f"also write the table to this {suffixes} file; may be repeated",
    )
    options = parser.parse(argv)
    for path in options.table:
        if path.suffix not in TABLE_SUFFIXES:
            raise UsageError(f"--table takes a file ending in {suffixes}, got {path}")
    paths = [*options.table, options.plot or find_unused_path(Path("comparison.png"))]
    curves = [options.curves] if options.curves else []
    check_output_paths(*paths, *curves)
    comparison = compare_runs(
        options.directories, options.baseline, columns=options.columns, rows=options.rows
    )
    print(comparison, flush=True)
    comparison.write(paths, curves=curves)
    print(f"\nWrote {', '.join(map(str, paths + curves))}")
