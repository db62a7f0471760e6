"""Figures of results. The file's suffix gives the format."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_pcaug.experiments.reports.metrics import format_metric_name, is_fraction
from lightning_pcaug.rendering import add_legend, format_label, save_figure

# A confusion matrix of more classes shows only the most confused ones.
MAX_CLASS_COUNT = 50
# Journals refuse the Type 3 fonts that are the default.
PAPER_STYLE: dict[Any, Any] = {"font.size": 9, "pdf.fonttype": 42, "ps.fonttype": 42}


def compute_grid_shape(count: int, max_column_count: int = 4) -> tuple[int, int]:
    """Return the numbers of rows and columns for `count` items, with rows of similar length."""
    row_count = math.ceil(count / max_column_count)
    return row_count, math.ceil(count / row_count)


def plot_confusion(counts: np.ndarray, names: Sequence[str], path: Path) -> None:
    """Plot `[true, predicted]` counts, shaded by their fraction of the true class."""
    total, shown = len(names), select_most_confused(counts, MAX_CLASS_COUNT)
    cells = counts[np.ix_(shown, shown)]
    # An escaped character takes six columns, so labels may be longer than names.
    rows = [_truncate_text(format_label(_truncate_text(names[k], 24)), 48) for k in shown]
    columns = list(rows)
    if len(shown) < total:
        cells = np.column_stack([cells, counts[shown].sum(1) - cells.sum(1)])
        columns.append("(any other)")
    fractions = cells / cells.sum(1, keepdims=True).clip(1)
    side = 3 + 0.22 * len(columns) + 0.09 * max(max(map(len, rows)) - 24, 0)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    # The longest count must fit a cell, and cells are wider if there are few columns.
    size = min(9, (22 + 140 / len(columns)) / len(str(cells.max())))
    for row, column in np.argwhere(cells).tolist():
        colour = "white" if fractions[row, column] > 0.55 else "black"
        text = axes.text(column, row, str(cells[row, column]), ha="center", va="center")
        text.set(color=colour, size=size, in_layout=False)
    axes.set_xticks(range(len(columns)), columns, rotation=90, parse_math=False)
    axes.set_yticks(range(len(rows)), rows, parse_math=False)
    axes.set(xlabel="predicted", ylabel="true")
    if len(shown) < total:
        axes.set_title(f"The {len(shown)} most confused of {total} classes")
    figure.colorbar(image, label="fraction of the true class", shrink=0.6)
    save_figure(figure, path, dpi=100, overwrite=True)


def _truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def select_most_confused(counts: np.ndarray, limit: int) -> np.ndarray:
    """Return the sorted indices of the `limit` classes that are involved in the most errors."""
    errors = counts.sum(0) + counts.sum(1) - 2 * counts.diagonal()
    return np.sort(np.argsort(-errors, kind="stable")[:limit])


def plot_robustness(
    clean: float, scores: Mapping[str, Sequence[float]], metric_name: str, path: Path
) -> None:
    """Plot each corruption's `scores` at its levels, starting from the `clean` score."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    scale, label = 1, format_label(format_metric_name(metric_name))
    if is_fraction(metric_name):
        scale, label = 100, f"{label}, %"
        axes.set_ylim(0, 102)
    lines = [
        axes.plot(scale * np.array([clean, *levels]), marker="o")[0] for levels in scores.values()
    ]
    ticks = range(1 + max(map(len, scores.values())))
    axes.set_xticks(ticks, ["clean", *map(str, ticks[1:])])
    axes.set_xlabel("level")
    axes.set_ylabel(label, parse_math=False)
    add_legend(figure, lines, list(map(format_label, scores)), loc="outside right upper")
    save_figure(figure, path, dpi=100, overwrite=True)


def plot_comparison(
    panels: Mapping[str, Mapping[str, Sequence[float]]], path: Path, overwrite: bool = False
) -> None:
    """Plot `panels[title][row label]`: each run's value, the mean and the standard deviation."""
    names = [textwrap.fill(format_label(name), 44) for name in next(iter(panels.values()))]
    row_height = max(0.42, 0.15 * max(name.count("\n") + 1 for name in names))
    margin = 0.075 * max(len(line) for name in names for line in name.splitlines() or [""])
    row_count, column_count = compute_grid_shape(len(panels))
    size = max(4.2, 0.4 + margin + 1.9 * column_count), row_count * (1 + row_height * len(names))
    with rc_context(PAPER_STYLE):
        figure = Figure(figsize=size, layout="constrained")
        grid = figure.subplots(row_count, column_count, sharey=True, squeeze=False)
        for axes in grid.flat[len(panels) :]:
            axes.remove()
        figure.set_layout_engine("constrained", wspace=0.06)
        legend = {}
        for axes, (title, groups) in zip(grid.flat, panels.items(), strict=False):
            for row, values in enumerate(groups.values()):
                if row % 2 == 0:
                    axes.axhspan(row - 0.5, row + 0.5, color="0.955", linewidth=0, zorder=0)
                if not values:
                    continue
                # Each run has its own height, so that equal values do not hide each other.
                heights = row + np.linspace(0.04, 0.36, len(values))
                (legend["one run"],) = axes.plot(values, heights, "o", color="C0", markersize=3.2)
                deviation = np.std(values, ddof=1) if len(values) > 1 else None
                style = {"fmt": "D", "color": "black", "markersize": 4, "linewidth": 1}
                mean = axes.errorbar(
                    np.mean(values), row - 0.2, xerr=deviation, capsize=2.5, **style
                )
                if deviation is not None or "mean ± standard deviation" not in legend:
                    legend["mean ± standard deviation"] = mean
            axes.set_xlabel(format_label(title), parse_math=False)
            axes.set(ylim=(len(names) - 0.5, -0.5), axisbelow=True)
            axes.margins(x=0.1)
            axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
            axes.grid(axis="x", color="0.85", linewidth=0.6)
            axes.tick_params(axis="y", length=0)
            axes.spines[["top", "right", "left"]].set_visible(False)
        for axes in grid[:, 0]:
            axes.set_yticks(range(len(names)), names, parse_math=False)
        figure.legend(legend.values(), legend, loc="outside upper right", ncols=2, frameon=False)
        save_figure(figure, path, dpi=200, overwrite=overwrite)
