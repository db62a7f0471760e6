"""Plots clouds to a file, coloured by part or by mixing weight. Needs no display."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_pcaug.names import decode_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

OWN_COLOUR, PARTNER_COLOUR = (31, 119, 180), (255, 127, 14)
_CAPTION_WIDTH = 24  # characters
_GREY = np.uint8(170)
# Used cyclically, so consecutive parts of one category have different colours.
_PART_COLOURS = np.array(
    [
        *(OWN_COLOUR, PARTNER_COLOUR, (0, 150, 110), (200, 40, 50), (140, 90, 190)),
        *((225, 200, 30), (120, 75, 55), (240, 130, 200), (40, 200, 220), (30, 30, 70)),
        *((140, 200, 70), (160, 200, 255), (255, 195, 140), (0, 80, 40), (130, 0, 70)),
        *((200, 175, 255), (125, 125, 0), (255, 0, 200), (0, 0, 230), (130, 245, 190)),
    ],
    dtype=np.uint8,
)


class View(NamedTuple):
    """Clouds to plot.

    Attributes:
        points: `[B, N, C]`.
        source: Each point's colour, from blue (0) to orange (1): `[B, N]`, or one number.
        classes: The `[B]` class indices, if known. For mixes, those of the partners follow.
        parts: `[B, N]` part labels or `[B, N, parts]` soft labels, which override `source`.
    """

    points: Tensor
    source: Tensor | float = 0.0
    classes: tuple[Tensor, ...] = ()
    parts: Tensor | None = None

    def get_coloured_points(self, row: int) -> np.ndarray:
        """Return one cloud as `[N, 6]`: xyz, then RGB from 0 to 255."""
        xyz = self.points[row, :, :3].detach().float().cpu()
        if self.parts is not None:
            parts = self.parts[row].detach().cpu()
            if parts.is_floating_point():
                parts = parts.argmax(1).where(parts.any(1), -1)
            return np.hstack([xyz.numpy(), get_part_colours(parts.numpy())])
        source = torch.as_tensor(self.source).detach().float().cpu().expand(self.points.shape[:2])
        limits = torch.tensor([OWN_COLOUR, PARTNER_COLOUR]).float()
        return torch.cat([xyz, limits[0].lerp(limits[1], source[row, :, None]).round()], 1).numpy()

    def format_caption(self, row: int, class_names: Sequence[str]) -> str:
        """Return one cloud's class, or both classes of a mix with their mixing weights."""
        names = [format_class_name(int(labels[row]), class_names) for labels in self.classes]
        if len(names) < 2:
            return "".join(names)
        weight = float(torch.as_tensor(self.source)[row].float().mean())
        if weight == 0:
            return "not mixed"
        percent = round(100 * weight)
        return f"{100 - percent}% {names[0]} + {percent}% {names[1]}"


def get_part_colours(parts: np.ndarray) -> np.ndarray:
    """Return `[N, 3]` uint8 colours for `[N]` part labels; grey for negative ones."""
    return np.where(parts[:, None] < 0, _GREY, _PART_COLOURS[parts % len(_PART_COLOURS)])


def format_class_name(label: int, class_names: Sequence[str]) -> str:
    is_named = 0 <= label < len(class_names)
    return decode_name(str(class_names[label])) if is_named else f"class {label}"


def find_changed_rows(views: Mapping[str, View]) -> list[int]:
    """Return the indices of the clouds whose last view differs from their first."""
    first, last = (list(views.values())[end].points for end in (0, -1))
    if first.shape != last.shape:
        return list(range(len(last)))
    return (first != last).flatten(1).any(1).nonzero()[:, 0].tolist()


def plot_clouds(
    views: Mapping[str, View | Tensor],
    path: str | Path,
    rows: Sequence[int] | None = None,
    titles: Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
    overwrite: bool = True,
    part_names: Sequence[str] | None = None,
) -> Path:
    """Save a picture of clouds as a grid, and return its path. It needs no display.

    The grid has a row for each entry of `views`, and a column for each cloud.

    Args:
        views: `[B, N, C]` clouds with y up, by row title. `Mixed.views(points)` returns such a
            mapping, and `Clouds.view()` converts other inputs to an entry.
        path: The output file. Its suffix, such as ".png", sets the format.
        rows: The indices in the batch of the clouds to show. By default, the first six.
        titles: A title for each column.
        class_names: The name of each class, for captions of the class and the mixing weight.
        overwrite: Whether to replace an existing file. Otherwise it raises `FileExistsError`.
        part_names: The name of each part, for a legend of their colours.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> points = torch.randn(1, 256, 3)
        >>> views = {"before": points, "after": pcaug.PointWOLF()(points)}
        >>> pcaug.plot_clouds(views, "pointwolf.png").is_file()
        True
    """
    from matplotlib.figure import Figure

    from lightning_pcaug.rendering import format_label, save_figure

    named_views = {name: v if isinstance(v, View) else View(v) for name, v in views.items()}
    if rows is None:
        rows = range(min(6, *(len(view.points) for view in named_views.values())))
    height = len(named_views) * (2 if class_names is None else 2.25) + 0.2
    figure = Figure(figsize=(2 * len(rows) + 0.3, height), layout="constrained")
    grid = figure.subplots(len(named_views), len(rows), squeeze=False)
    for column, row in enumerate(rows):
        clouds = [view.get_coloured_points(row) for view in named_views.values()]
        projections = [cloud[:, :3] @ _CAMERA for cloud in clouds]
        limit = 1.05 * max(np.abs(xyz[:, :2]).max() for xyz in projections) or 1
        for axes, cloud, xyz in zip(grid[:, column], clouds, projections, strict=True):
            order = xyz[:, 2].argsort()
            # Far points fade, as a depth cue.
            fade = np.linspace(0.6, 0, len(order))[:, None]
            colours = cloud[order, 3:] / 255 * (1 - fade) + fade
            size = np.clip(3000 / len(order), 0.5, 9)
            axes.scatter(*xyz[order, :2].T, c=colours.clip(0, 1), s=size, linewidths=0)
            axes.set(xlim=(-limit, limit), ylim=(-limit, limit), xticks=[], yticks=[])
            axes.set(aspect="equal", frame_on=False)
        captions = [
            "" if class_names is None else view.format_caption(row, class_names)
            for view in named_views.values()
        ]
        if titles:
            captions[0] = titles[column]
        for axes, caption in zip(grid[:, column], captions, strict=True):
            axes.set_title(_wrap_caption(format_label(caption)), fontsize=10, parse_math=False)
    for axes, name in zip(grid[:, 0], named_views, strict=True):
        axes.set_ylabel(format_label(name), parse_math=False)
    if part_names:
        add_part_legend(figure, dict(enumerate(part_names)))
    save_figure(figure, Path(path), dpi=100, overwrite=overwrite)
    return Path(path)


def add_part_legend(figure: "Figure", names: Mapping[int, str]) -> None:
    """Add a legend below a figure of constrained layout, with these names by part index."""
    from matplotlib.patches import Patch

    from lightning_pcaug.rendering import add_legend, format_label

    handles = [Patch(color=colour / 255) for colour in get_part_colours(np.array(list(names)))]
    labels = list(map(format_label, names.values()))
    entry_inches = 0.7 + 0.08 * max(map(len, labels), default=0)
    column_count = max(1, int(figure.get_figwidth() / entry_inches))
    add_legend(
        figure, handles, labels, loc="outside lower center", ncols=column_count, frameon=False
    )


def _wrap_caption(caption: str) -> str:
    """Return `caption` in lines that fit a panel, split first between the classes of a mix."""
    segments = re.split(r" (?=\+ \d+% )", caption) if len(caption) > _CAPTION_WIDTH else [caption]
    return "\n".join(textwrap.fill(segment, _CAPTION_WIDTH) for segment in segments)


def _build_camera_matrix(azimuth: float, elevation: float) -> np.ndarray:
    """Return the matrix whose columns point right, up and towards the viewer."""
    right = np.array([np.cos(azimuth), 0, -np.sin(azimuth)])
    towards = np.array(
        [
            np.sin(azimuth) * np.cos(elevation),
            np.sin(elevation),
            np.cos(azimuth) * np.cos(elevation),
        ]
    )
    return np.stack([right, np.cross(towards, right), towards], 1)


_CAMERA = _build_camera_matrix(np.radians(35), np.radians(20))
