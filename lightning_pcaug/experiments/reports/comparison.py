"""The comparison of finished runs: a table, notes on it, and figures."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lightning_pcaug.atomic import create_file, replace_file
from lightning_pcaug.experiments.reports.columns import Column, list_columns
from lightning_pcaug.experiments.reports.metrics import format_metric_name, is_fraction
from lightning_pcaug.experiments.reports.notes import list_notes
from lightning_pcaug.experiments.reports.selection import (
    TableLayout,
    select_layout,
    select_rows,
)
from lightning_pcaug.experiments.reports.tables import (
    Score,
    escape_markdown,
    format_csv_table,
    format_latex_table,
    format_markdown_table,
)
from lightning_pcaug.experiments.results.baselines import add_corruption_errors
from lightning_pcaug.experiments.results.labels import label_rows
from lightning_pcaug.experiments.results.loading import load_runs
from lightning_pcaug.experiments.results.pooling import Row, list_override_rows, pool_runs

TABLE_SUFFIXES = (".md", ".csv", ".tex")


@dataclass(frozen=True)
class Comparison:
    """A table of pooled runs. `str` gives it as Markdown without bold, followed by the notes.

    Attributes:
        has_default_columns: If true, a CSV file has all columns and the figure only the main ones.
    """

    rows: list[Row]
    layout: TableLayout
    notes: list[str]
    has_default_columns: bool

    @property
    def columns(self) -> list[Column]:
        return self.layout.columns

    def __str__(self) -> str:
        table = format_markdown_table(*self._format_cells(marks_best=False))
        return "\n\n".join([table, *self.notes])

    def write(
        self,
        paths: Iterable[str | Path] = (),
        overwrite: bool = False,
        *,
        curves: Iterable[str | Path] = (),
    ) -> None:
        """Write the table to each path with one of `TABLE_SUFFIXES`, and the figure to the others.

        The figure of severity curves is written to each of `curves`. Without `overwrite`, a failure
        removes the files written so far, which would block a rerun.
        """
        writers = [
            (path, self._write_table if path.suffix in TABLE_SUFFIXES else self._write_figure)
            for path in map(Path, paths)
        ]
        with ExitStack() as rollback:
            for path, write_file in [*writers, *((Path(p), self._write_curves) for p in curves)]:
                write_file(path, overwrite)
                if not overwrite:
                    rollback.callback(path.unlink)
            rollback.pop_all()

    def list_curve_columns(self) -> list[Column]:
        """Return the corruptions among the selected columns, or else all that were scored."""
        selected = [] if self.has_default_columns else [c for c in self.columns if c.curve]
        return selected or [column for column in list_columns(self.rows) if column.curve]

    def _write_table(self, path: Path, overwrite: bool) -> None:
        if path.suffix == ".csv":
            # Spreadsheets need the byte-order mark to read names that are not ASCII.
            text = "\N{BYTE ORDER MARK}" + format_csv_table(*self._compute_statistics())
        elif path.suffix == ".tex":
            text = self._format_latex() + "\n"
        else:
            table = format_markdown_table(*self._format_cells())
            text = "\n\n".join([table, *map(escape_markdown, self.notes)]) + "\n"
        with (replace_file if overwrite else create_file)(path) as file:
            file.write(text.encode("utf-8", "backslashreplace"))

    def _format_latex(self) -> str:
        """Return the table with percent signs moved from its titles to a comment, for a caption."""
        header, body = self._format_cells()
        titles = [c.title if c.scale == 1 else c.short_title for c in self.columns]
        header[-len(titles) :] = titles
        has_percentages = any(column.scale != 1 for column in self.columns)
        units = ["Accuracies and mIoUs are percentages."] if has_percentages else []
        modes = [column.mode for column in self.columns]
        return format_latex_table(header, body, modes, [*units, *self.notes])

    def _write_figure(self, path: Path, overwrite: bool) -> None:
        from lightning_pcaug.experiments.reports.figures import plot_comparison  # slow to import

        main_columns = [c for c in self.columns if c.is_plotted and self.has_default_columns]
        panels = {
            column.title: {row.label: column.get_values(row) for row in self.rows}
            for column in main_columns or self.columns
        }
        plot_comparison(panels, path, overwrite)

    def _write_curves(self, path: Path, overwrite: bool) -> None:
        from lightning_pcaug.experiments.reports import curves  # slow to import

        panels = []
        for column in self.list_curve_columns():
            assert column.curve is not None
            metric = column.curve.metric
            axis_label = format_metric_name(metric) + (", %" if is_fraction(metric) else "")
            values = {row.label: column.get_curves(row) for row in self.rows}
            panels.append(curves.Panel(column.short_title, axis_label, values))
        if not panels:
            raise ValueError(
                "severity curves need robustness results: run pcaug robustness on the checkpoints, "
                "or the study with --robustness true"
            )
        curves.plot_curves(panels, path, overwrite)

    def _format_cells(self, marks_best: bool = True) -> tuple[list[str], list[list[Any]]]:
        header = [self.layout.label_title]
        cells: list[Sequence[object]] = [[row.label for row in self.rows]]
        if self.layout.count_title:
            header.append(self.layout.count_title)
            cells.append([len(row.scores) for row in self.rows])
        header += [column.title for column in self.columns]
        cells += [_format_scores(self.rows, column, marks_best) for column in self.columns]
        return header, [list(row) for row in zip(*cells, strict=True)]

    def _compute_statistics(self) -> tuple[list[str], list[list[Any]]]:
        full_layout = select_layout(self.rows, ["all"])
        header = [self.layout.label_title, str(self.layout.count_title or full_layout.count_title)]
        body: list[list[Any]] = [[row.label, len(row.scores)] for row in self.rows]
        for column in full_layout.columns if self.has_default_columns else self.columns:
            header += [f"{column.title} ({statistic})" for statistic in ("mean", "sd", "n")]
            for cells, values in zip(body, map(column.get_values, self.rows), strict=True):
                mean = float(np.mean(values)) if values else None
                deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
                cells += [mean, deviation, len(values)]
        return header, body


def compare_runs(
    directories: Iterable[str | Path],
    baseline: str | None = None,
    *,
    columns: Sequence[str] | None = None,
    rows: Sequence[str] | None = None,
) -> Comparison:
    """Compare finished runs in a table, as `pcaug compare` does.

    Runs that differ only in their seed form one row, with the mean and standard deviation of each
    score.

    Args:
        directories: Run directories, or directories that contain them at any depth.
        baseline: The label of the row that the mean corruption error (mCE) is relative to. By
            default, each network's row with the preset `conventional`.
        columns: The columns in order, each as `NAME` or `TITLE: NAME`. "corruptions" adds a column
            for each corruption, "default" the default columns, and "all" every column.
        rows: The rows in order, each as `LABEL` or `NEW LABEL: LABEL`. By default all.

    Returns:
        The comparison. `str(comparison)` is a Markdown table with notes, and
            `comparison.write(paths)` saves it as `.md`, `.csv` or `.tex`, or as a figure.
    """
    pooled = pool_runs(load_runs(map(Path, directories)))
    label_rows(pooled)
    shown = [each for row in pooled for each in (row, *list_override_rows(row))]
    selected = select_rows(shown, rows or ())
    if baseline in selected:
        baseline = selected[baseline].label
    baseline_rows = add_corruption_errors(shown, baseline)
    for label, row in selected.items():
        row.label = label
    shown = list(selected.values()) or shown
    notes = list_notes(shown, baseline_rows, is_baseline_explicit=baseline is not None)
    return Comparison(shown, select_layout(shown, columns or ["default"]), notes, not columns)


def _format_scores(rows: Sequence[Row], column: Column, marks_best: bool) -> list[Score]:
    """Return a column's cells. Means that are equal as printed are all marked, unless all are."""
    number_format, scores = f"z.{column.count_decimals(rows)}f", []
    for row in rows:
        values = column.get_values(row)
        suffix = f" ± {np.std(values, ddof=1):{number_format}}" if len(values) > 1 else ""
        if 0 < len(values) < len(row.scores):
            suffix += f" ({len(values)} of {len(row.scores)})"
        scores.append(Score(format(np.mean(values), number_format) if values else "", suffix))
    means = {score.mean for score in scores if score.mean}
    if not (marks_best and column.mode and len(means) > 1):
        return scores
    finite_means = [mean for mean in means if math.isfinite(float(mean))]
    best = (max if column.mode == "max" else min)(finite_means, key=float, default=None)
    return [score._replace(is_best=score.mean == best) for score in scores]
