"""The figure of severity curves: a panel for each corruption, and a line for each method."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from lightning_pcaug.experiments.reports.figures import PAPER_STYLE, compute_grid_shape
from lightning_pcaug.rendering import add_legend, format_label, save_figure

# The markers distinguish the lines in grey print. Their count is coprime to that of the 10 colours.
_MARKERS = "os^Dv<>PX"


class Panel(NamedTuple):
    """One corruption. `curves[row label]` holds each run's clean score, then that of each level."""

    title: str
    axis_label: str
    curves: Mapping[str, Sequence[Sequence[float]]]


def plot_curves(panels: Sequence[Panel], path: Path, overwrite: bool = False) -> None:
    """Plot each row's mean, in a band of one standard deviation. One metric has one scale."""
    labels = [textwrap.fill(format_label(label), 36) for label in panels[0].curves]
    row_count, column_count = compute_grid_shape(len(panels))
    width = max(3.6, 0.6 + 1.9 * column_count)
    entry_width = 0.6 + 0.07 * max(len(line) for label in labels for line in label.split("\n"))
    legend_row_count, legend_column_count = compute_grid_shape(
        len(labels), max(1, int(width / entry_width))
    )
    legend_height = 0.2 * legend_row_count * max(label.count("\n") + 1 for label in labels)
    has_one_metric = len({panel.axis_label for panel in panels}) == 1
    with rc_context(PAPER_STYLE):
        figure = Figure((width, 0.3 + 1.9 * row_count + legend_height), layout="constrained")
        grid = figure.subplots(row_count, column_count, sharey=has_one_metric, squeeze=False)
        lines: dict[int, Line2D] = {}
        for index, (axes, panel) in enumerate(zip(grid.flat, panels, strict=False)):
            lines |= _draw_panel(axes, panel)
            if index % column_count == 0 or not has_one_metric:
                axes.set_ylabel(format_label(panel.axis_label), parse_math=False)
            if index + column_count >= len(panels):
                axes.set_xlabel("severity")
        for axes in grid.flat[len(panels) :]:
            axes.remove()
        add_legend(
            figure,
            [lines[index] for index in sorted(lines)],
            [labels[index] for index in sorted(lines)],
            loc="outside upper center",
            ncols=legend_column_count,
            frameon=False,
        )
        save_figure(figure, path, dpi=200, overwrite=overwrite)


def _draw_panel(axes: Axes, panel: Panel) -> dict[int, Line2D]:
    """Return the line of each row that has curves, by the row's index."""
    lines = {}
    for index, curves in enumerate(panel.curves.values()):
        if not curves:
            continue
        mean, colour = np.mean(curves, 0), f"C{index}"
        levels, marker = range(len(mean)), _MARKERS[index % len(_MARKERS)]
        (lines[index],) = axes.plot(mean, color=colour, marker=marker, markersize=3.5, lw=1.2)
        if len(curves) > 1:
            deviation = np.std(curves, 0, ddof=1)
            band = mean - deviation, mean + deviation
            axes.fill_between(levels, *band, color=colour, alpha=0.15, linewidth=0)
    ticks = levels[:: math.ceil(len(levels) / 8)]
    axes.set_xticks(ticks, ["clean", *map(str, ticks[1:])])
    axes.set_title(textwrap.fill(format_label(panel.title), 26), size=10, parse_math=False)
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.grid(axis="y", color="0.88", linewidth=0.6)
    axes.spines[["top", "right"]].set_visible(False)
    return lines
