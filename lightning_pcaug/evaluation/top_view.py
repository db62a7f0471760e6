"""Draws a labelled scan from above."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lightning_pcaug.data.geometry import iterate_blocks
from lightning_pcaug.data.scenes.preparation import take_evenly
from lightning_pcaug.pictures import add_part_legend, get_part_colours

_MAX_PIXELS_PER_SIDE, _POINTS_PER_PIXEL = 1200, 1.5


def plot_top_view(
    points: np.ndarray, parts: np.ndarray, part_names: Sequence[str], up_index: int, path: Path
) -> None:
    """Write a new picture in which a pixel has the part of its highest point, shaded by height.

    Args:
        points: `[V, 3]` coordinates.
        parts: `[V]` part indices. Negative ones are not drawn.
        part_names: The name of each part index, for the legend.
        up_index: The column of `points` that is the height.
        path: The file; its suffix gives the format.
    """
    from matplotlib.colors import LightSource
    from matplotlib.figure import Figure
    from scipy.ndimage import distance_transform_edt

    from lightning_pcaug.rendering import save_figure

    axes_order, rows = [(up_index + step) % 3 for step in (1, 2, 3)], np.flatnonzero(parts >= 0)
    # Quantiles keep a few stray points from setting the scale.
    summary = points[take_evenly(rows, 1 << 14)][:, axes_order[:2]]
    low, high = np.quantile(summary, [0.001, 0.999], axis=0)
    margin = 0.02 * (high - low).max() or 1.0
    low, extent = low - margin, high - low + 2 * margin
    pixel_size = max(
        extent.max() / _MAX_PIXELS_PER_SIDE, np.sqrt(_POINTS_PER_PIXEL * extent.prod() / len(rows))
    )
    width, height = np.ceil(extent / pixel_size).astype(int)

    top_heights, top_parts = np.full(height * width, -np.inf), np.full(height * width, -1)
    for block in iterate_blocks(len(rows)):
        x, y, z = points[rows[block]][:, axes_order].T
        column, row = (x - low[0]) // pixel_size, (y - low[1]) // pixel_size
        is_inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
        pixels, z = (row * width + column)[is_inside].astype(int), z[is_inside]
        np.maximum.at(top_heights, pixels, z)
        is_top = z == top_heights[pixels]
        top_parts[pixels[is_top]] = parts[rows[block]][is_inside][is_top]

    # A small gap between points shows the nearest one.
    distances, indices = distance_transform_edt(
        top_parts.reshape(height, width) < 0, return_indices=True
    )
    nearest = (indices[0] * width + indices[1]).ravel()
    top_heights = top_heights[nearest]
    top_parts = top_parts[nearest]
    is_empty = distances.ravel() > 2
    # One repeated row and column give the gradient of a single line of pixels too.
    relief = np.pad(top_heights.reshape(height, width), (0, 1), "edge")
    shade = LightSource().hillshade(relief, dx=pixel_size, dy=-pixel_size)[:-1, :-1].reshape(-1, 1)
    colours = np.where(
        is_empty[:, None], 1, get_part_colours(top_parts) / 255 * (0.6 + 0.4 * shade)
    )

    figure = Figure(figsize=(10, 1 + 8 * min(height / width, 1.25)), layout="constrained")
    axes = figure.subplots()
    limits = low[0], low[0] + width * pixel_size, low[1], low[1] + height * pixel_size
    axes.imshow(colours.reshape(height, width, 3), origin="lower", extent=limits)
    axes.set(xlabel="xyz"[axes_order[0]], ylabel="xyz"[axes_order[1]])
    axes.ticklabel_format(style="plain", useOffset=False)
    shown = np.flatnonzero(np.bincount(parts[rows]))
    add_part_legend(figure, {part: part_names[part] for part in shown.tolist()})
    save_figure(figure, path, dpi=150, overwrite=False)
