"""The columns that a comparison can have, and those that it has by default."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median_low

from lightning_pcaug.corruption_error import PUBLISHED_DGCNN
from lightning_pcaug.experiments.reports.metrics import (
    Mode,
    format_metric_name,
    get_mode,
    is_fraction,
)
from lightning_pcaug.experiments.results.pooling import Row
from lightning_pcaug.experiments.results.scores import SOURCES, CurveKey, format_robustness_name

_SIGNIFICANT_DIGITS = 4


@dataclass(frozen=True)
class Column:
    """A column that shows the score `name`, multiplied by `scale`.

    Attributes:
        mode: Whether the minimum or the maximum is best; None if no value is marked as the best.
        decimal_count: The number of decimals; by default it follows the magnitude of the values.
        is_default: Whether the column is shown unless it repeats another.
        is_plotted: Whether the default figure has a panel for it.
        curve: For the column of one corruption, the curve whose levels it averages.
        is_renamed: Whether the user chose `title`.
    """

    title: str
    name: str
    mode: Mode | None = None
    decimal_count: int | None = None
    scale: float = 1
    is_default: bool = False
    is_plotted: bool = False
    curve: CurveKey | None = None
    is_renamed: bool = False

    @property
    def short_title(self) -> str:
        """The title without its percent sign, or the metric that a corruption is scored by."""
        if self.is_renamed:
            return self.title
        suffix = f" {format_metric_name(self.curve.metric)}" if self.curve else ""
        return self.title.removesuffix(suffix).removesuffix(", %")

    def get_values(self, row: Row) -> list[float]:
        if self.curve:
            return [fmean(levels) for _, *levels in self.get_curves(row)]
        return [self.scale * value for value in row.get_values(self.name)]

    def get_curves(self, row: Row) -> list[list[float]]:
        """Return each replicate's clean score, followed by its score at each severity level."""
        curves = (scores.curves[self.curve] for scores in row.scores if self.curve in scores.curves)
        return [[self.scale * value for value in curve] for curve in curves]

    def count_decimals(self, rows: Sequence[Row]) -> int:
        """Return one number of decimals for all `rows`, which an outlier does not change."""
        if self.decimal_count is not None:
            return self.decimal_count
        sizes = [abs(v) for row in rows for v in self.get_values(row) if v and math.isfinite(v)]
        return max(0, _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(median_low(sizes or [1]))))


def _build_percent_column(
    title: str, name: str, is_default: bool = False, is_plotted: bool = False
) -> Column:
    return Column(f"{title}, %", name, "max", 1, 100, is_default, is_plotted)


_VALIDATION_COLUMNS = (
    _build_percent_column("best val", "best val/accuracy"),
    _build_percent_column("its mean class", "best val/mean_class_accuracy"),
    _build_percent_column("best val mIoU", "best val/instance_miou"),
    _build_percent_column("its class mIoU", "best val/class_miou"),
    _build_percent_column("its part mIoU", "best val/part_miou"),
    _build_percent_column("last val", "val/accuracy"),
    _build_percent_column("last val mIoU", "val/instance_miou"),
    _build_percent_column("last val part mIoU", "val/part_miou"),
)
_TEST_COLUMNS = (
    _build_percent_column("test", "test/accuracy", True, True),
    _build_percent_column("test mean class", "test/mean_class_accuracy", True, True),
    _build_percent_column("test mIoU", "test/instance_miou", True, True),
    _build_percent_column("test class mIoU", "test/class_miou", True, True),
    _build_percent_column("test part mIoU", "test/part_miou", True, True),
    _build_percent_column("test point accuracy", "test/point_accuracy", True),
    _build_percent_column("test mIoU of sampled points", "sampled test/instance_miou", True),
)
# A scene has no instances or categories, so its only mIoU is `part_miou`.
_SCENE_TITLES = {
    "best val/part_miou": "best val mIoU, %",
    "val/part_miou": "last val mIoU, %",
    "test/part_miou": "test mIoU, %",
}
# Each method trains on other clouds, so these have no best value.
_TRAINING_COLUMNS = (
    Column("minutes", "minutes", decimal_count=1),
    Column("train, %", "train_epoch/accuracy", decimal_count=1, scale=100),
    Column("train point accuracy, %", "train_epoch/point_accuracy", decimal_count=1, scale=100),
    Column("train MAE", "train_epoch/mae"),
    Column("loss", "train_epoch/loss", decimal_count=2),
    Column("generator loss", "train_epoch/generator_loss", decimal_count=2),
)


def list_columns(rows: Sequence[Row]) -> list[Column]:
    """Return the columns for which some row has a value."""
    names = {name for row in rows for scores in row.scores for name in scores.values}
    keys = dict.fromkeys(key for row in rows for scores in row.scores for key in scores.curves)
    validation, *tests = (
        _list_robustness_columns(names, [key for key in keys if key.source == source])
        for source in SOURCES
    )
    columns = [
        *_list_validation_columns(rows),
        *validation,
        *_TEST_COLUMNS,
        *_list_custom_test_columns(rows),
        *(column for group in tests for column in group),
        *_TRAINING_COLUMNS,
    ]
    titles = {} if any(name.endswith("/instance_miou") for name in names) else _SCENE_TITLES
    unique: dict[object, Column] = {}
    for column in columns:
        title = titles.get(column.name, column.title)
        unique.setdefault(column.curve or column.name, replace(column, title=title))
    return [column for column in unique.values() if column.curve or column.name in names]


def select_informative_columns(columns: Sequence[Column], rows: Sequence[Row]) -> list[Column]:
    """Return the default columns, except a test metric that equals an earlier one in every run."""
    selected: dict[object, Column] = {}
    for column in (column for column in columns if column.is_default):
        values = tuple(tuple(f"{v:.5g}" for v in column.get_values(row)) for row in rows)
        is_test_fraction = column.name.startswith("test/") and is_fraction(column.name)
        selected.setdefault(values if is_test_fraction else column, column)
    return list(selected.values() or columns)


def _list_validation_columns(rows: Sequence[Row]) -> list[Column]:
    """Return the built-in columns, and those of the rows' primary and monitored metrics."""
    columns = {column.name: column for column in _VALIDATION_COLUMNS}
    for identity in (row.identity for row in rows):
        for metric in filter(None, (identity.primary_metric, identity.monitor)):
            title, name = format_metric_name(metric.name), f"best {metric.name}"
            column = columns.get(name, Column(f"best {title}", name, metric.mode))
            is_primary = metric == identity.primary_metric
            columns[name] = replace(
                column, is_default=True, is_plotted=column.is_plotted or is_primary
            )
            if is_primary:
                columns.setdefault(metric.name, Column(f"last {title}", metric.name, metric.mode))
    return list(columns.values())


def _list_custom_test_columns(rows: Sequence[Row]) -> list[Column]:
    """Return a column for every test metric of the runs that have no primary accuracy or mIoU."""
    columns = []
    for row in rows:
        primary, mode = row.identity.primary_metric or ("", None)
        test_name = primary.replace("val", "test", 1)
        for scores in row.scores:
            if is_fraction(primary) and test_name in scores.values:
                continue
            for name in (name for name in scores.values if name.startswith("test")):
                column = Column(format_metric_name(name), name, get_mode(name))
                if name == test_name:
                    column = replace(column, mode=mode, is_default=True, is_plotted=True)
                elif name.startswith((f"{test_name}/", "test/mae/")) or name.count("/") < 2:
                    column = replace(column, is_default=name != "test/loss")
                columns.append(column)
    return columns


def _list_robustness_columns(names: set[str], keys: Sequence[CurveKey]) -> list[Column]:
    """Return the columns of one source of robustness results, whose curves have these `keys`."""
    columns = []
    for source, metric, mode in dict.fromkeys((key.source, key.metric, key.mode) for key in keys):
        mean = _build_robustness_column(f"{source}corrupted", f"{source}corrupted", metric, mode)
        columns.append(replace(mean, is_plotted=True))
        for name in f"{source}mCE", f"{source}published mCE":
            columns.append(Column(name, name, "min", 2, is_default=True))
        matches = filter(None, (re.match(rf"{source}drop/(\d+)", name) for name in names))
        for count in sorted({int(match[1]) for match in matches}):
            title = f"{source.strip()}, {count} dropped".removeprefix(", ")
            columns.append(_build_robustness_column(title, f"{source}drop/{count}", metric, mode))
        for key in (key for key in keys if key.metric == metric):
            title = source + _format_corruption_name(key, keys)
            column = _build_robustness_column(title, title, metric, mode)
            is_in_mean = key.corruption in PUBLISHED_DGCNN and mean.name in names
            is_shown = not is_in_mean
            columns.append(replace(column, curve=key, is_default=is_shown, is_plotted=is_shown))
    return columns


def _build_robustness_column(title: str, name: str, metric: str, mode: Mode) -> Column:
    if is_fraction(metric):
        return _build_percent_column(title, name, is_default=True)
    title = f"{title} {format_metric_name(metric)}"
    return Column(title, format_robustness_name(name, metric), mode, is_default=True)


def _format_corruption_name(key: CurveKey, keys: Sequence[CurveKey]) -> str:
    """Return the corruption's name, numbered if other definitions have that name too."""
    definitions = [*dict.fromkeys(k.definition for k in keys if k.corruption == key.corruption)]
    if len(definitions) == 1:
        return key.corruption
    return f"{key.corruption} (version {definitions.index(key.definition) + 1})"
