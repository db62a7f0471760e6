"""Draws a training batch before and after augmentation, by one method or by several."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from lightning_pcaug.evaluation.las_classes import add_las_class_names
from lightning_pcaug.pictures import View, find_changed_rows, format_class_name, plot_clouds
from lightning_pcaug.protocol import ModelAdapter, PointCloudModel
from lightning_pcaug.structures import Clouds
from lightning_pcaug.tasks import Labels, get_class_indices

_ORIGINAL = "original"


def draw_preview(
    module: PointCloudModel | Mapping[str, PointCloudModel],
    datamodule: LightningDataModule,
    path: Path,
    count: int = 6,
    predicted: bool = False,
) -> Path:
    """Save a picture of training clouds before and after augmentation, and return its path.

    The clouds come from the first training batch. Those that the augmentation changed, and those of
    different classes, are preferred.

    Args:
        module: The model whose augmentation is shown. With a mapping from names to models, each has
            one row, which shows its result on the same clouds.
        datamodule: The data, set up for fitting.
        path: The output image file, which must not exist.
        count: The number of clouds to show.
        predicted: Whether to also draw the model's prediction for the original clouds, if the task
            can draw one. It applies to a single model only.
    """
    modules = module if isinstance(module, Mapping) else {"": module}
    if not modules:
        raise ValueError("module must hold at least one model")
    models = {name: ModelAdapter(each) for name, each in modules.items()}
    for model in models.values():
        model.bind_data(datamodule)
    batch = next(iter(datamodule.train_dataloader()))
    if isinstance(batch, Clouds) and batch.is_packed:  # this hook makes it dense, as in training
        batch = datamodule.on_after_batch_transfer(batch, 0)
    model = next(iter(models.values()))
    points, labels = _unpack_batch(model, batch)
    if isinstance(module, Mapping):
        views, changed_rows = _preview_methods(models, batch)
        views = {_ORIGINAL: model.create_clouds(points, labels).view()} | views
    else:
        views = dict(model.preview(points, labels))
        changed_rows = find_changed_rows(views)
        if predicted:
            views = _insert_prediction(views, model, points, labels)
    rows = list(dict.fromkeys([*changed_rows, *range(len(points))]))
    task, names, titles = model.task, model.class_names or [], None
    has_classes = bool(names) or not task.labels_each_point
    if has_classes and (classes := get_class_indices(task, labels)) is not None:
        one_row_per_class = {int(classes[row]): row for row in changed_rows}.values()
        rows = list(dict.fromkeys([*one_row_per_class, *rows]))
        titles = [format_class_name(int(classes[row]), names) for row in rows[:count]]
    # Parts of different categories share colours, so only one category can have a legend.
    part_names = task.output_names(names) if task.labels_each_point and len(names) < 2 else None
    part_names = add_las_class_names(task, part_names or ())
    return plot_clouds(
        views, path, rows[:count], titles, names, overwrite=False, part_names=part_names
    )


def _unpack_batch(model: ModelAdapter, batch: object) -> tuple[Tensor, Labels]:
    points, labels = model.unpack_batch(batch)
    points = model.move_to_module(points)
    return points, move_data_to_device(labels, points.device)


def _insert_prediction(
    views: dict[str, View], model: ModelAdapter, points: Tensor, labels: Labels
) -> dict[str, View]:
    """Return `views` with the prediction in second position, if the task can draw it."""
    logits = model.compute_logits(points, *model.get_extra_inputs(labels))
    if not (prediction := model.task.pictures(points, labels, logits).get("prediction")):
        return views
    first_name = next(iter(views))
    return {first_name: views[first_name], "prediction": prediction._replace(classes=())} | views


def _preview_methods(
    models: Mapping[str, ModelAdapter], batch: object
) -> tuple[dict[str, View], list[int]]:
    """Return each model's final view, and the indices of the clouds that most models change."""
    if _ORIGINAL in models:
        raise ValueError(f"{_ORIGINAL!r} is the row of the unchanged clouds: use another name")
    results, change_counts = {}, Counter[int]()
    for name, model in models.items():
        # From equal random states, mixers after equal transforms choose the same partners.
        with torch.random.fork_rng():
            views = model.preview(*_unpack_batch(model, batch))
        *_, results[name] = views.values()
        change_counts.update(find_changed_rows(views))
    highest_count = max(change_counts.values(), default=0)
    return results, [row for row, count in change_counts.items() if count == highest_count]
