"""Scores under corruptions and after the removal of salient points.

Every score is the primary metric of the model's task: accuracy, unless the model has another task.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_pcaug.augment import CORRUPTIONS, Clouds
from lightning_pcaug.augment.corruptions import LEVELS, scale_count
from lightning_pcaug.augment.saliency import remove_salient_points
from lightning_pcaug.data import ModelNetC, SceneDataModule
from lightning_pcaug.evaluation.corruptions import Corruptions, corrupt_chunks, resolve_corruptions
from lightning_pcaug.evaluation.splits import TaskScorer
from lightning_pcaug.protocol import ModelAdapter, PointCloudModel
from lightning_pcaug.structures.clouds import Axis
from lightning_pcaug.tasks import Labels, Task, get_labels

# A fixed chunk size makes the corrupted clouds independent of the batch size.
_CORRUPTION_CHUNK_SIZE = 256
_POINTS_PER_SALIENCY_STEP = 5


def check_corruptible(datamodule: object) -> None:
    """Raise `ValueError` for data whose batches cannot be corrupted as its files would be."""
    if isinstance(datamodule, SceneDataModule):
        raise ValueError(
            "robustness does not score scenes: a corrupted crop would keep its clean heights above "
            "the ground, so scores would be too high. Corrupt the files, and run pcaug test on them"
        )


def list_skipped_corruptions(task: Task) -> list[str]:
    """Return the benchmark's corruptions that would change the labels of `task`."""
    return [] if task.is_scale_invariant else ["scale"]


def compute_score(
    classifier: PointCloudModel, points: Tensor, labels: Labels, batch_size: int = 32
) -> float:
    """Return a model's primary metric on some clouds: the accuracy, unless it has another task.

    Args:
        classifier: The model that is scored.
        points: `[S, N, C]` clouds, on the classifier's device.
        labels: `[S]` class indices, or the labels of the classifier's task.
        batch_size: The number of clouds in each forward pass.
    """
    model = ModelAdapter(classifier)
    return _score_clouds(model, [model.create_clouds(points, labels)], batch_size)


def corruption_accuracies(
    classifier: PointCloudModel,
    points: Tensor,
    labels: Labels,
    seed: int = 0,
    batch_size: int = 32,
    channels: Sequence[str] | None = None,
    *,
    corruptions: Corruptions | None = None,
    up_axis: Axis = "y",
) -> dict[str, list[float]]:
    """Score a model under each corruption, at each severity level.

    The score is the task's primary metric, which is the accuracy for classification.

    Args:
        classifier: The model that is scored.
        points: `[S, N, C]` clouds, on the classifier's device.
        labels: `[S]` class indices, or the labels of the classifier's task.
        seed: The seed of the corruptions. Equal seeds give equal corrupted clouds, for any
            classifier and batch size.
        batch_size: The number of clouds in each forward pass.
        channels: The name of each channel; by default those that the classifier declares.
        corruptions: Names from `CORRUPTIONS`, "occlusion", "rotate_z" and "rotate_so3". Or a
            mapping from your own names to a transform or a function of `[B, N, C]` points, or to a
            list with one such step for each level. By default `CORRUPTIONS`, without "scale" if the
            task is not scale invariant.
        up_axis: The vertical axis of `points`.

    Returns:
        For each corruption's name, the score at each level. `mean_corruption_error` summarises it.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> classifier = pcaug.DGCNN(num_classes=4, widths=(16,), embedding=32)
        >>> points, labels = torch.rand(4, 64, 3), torch.arange(4)
        >>> scores = pcaug.corruption_accuracies(classifier, points, labels, corruptions=["jitter"])
        >>> list(scores), len(scores["jitter"])
        (['jitter'], 5)
    """
    model = ModelAdapter(classifier)
    if corruptions is None:
        skipped = list_skipped_corruptions(model.task)
        corruptions = [name for name in CORRUPTIONS if name not in skipped]
    steps = resolve_corruptions(corruptions)
    clouds = model.create_clouds(points, labels)
    clouds = clouds.replace(channels=channels or clouds.channels, up_axis=up_axis)
    chunks = list(_split_clouds(clouds, _CORRUPTION_CHUNK_SIZE))

    def generate_clouds(name: str, level: int) -> Iterable[Clouds]:
        return corrupt_chunks(chunks, steps[name][level - 1], name, level, seed)

    level_counts = {name: len(steps[name]) for name in steps}
    return _score_corruptions(model, level_counts, generate_clouds, batch_size)


def modelnet_c_accuracies(
    classifier: PointCloudModel,
    files: ModelNetC,
    batch_size: int = 32,
    *,
    corruptions: Iterable[str] = CORRUPTIONS,
) -> dict[str, list[float]]:
    """Score a model on ModelNet-C's published files, as `corruption_accuracies` does on any.

    Args:
        classifier: The model that is scored, trained on ModelNet40.
        files: The benchmark's files.
        batch_size: The number of clouds in each forward pass.
        corruptions: The names of the corruptions to score, from `CORRUPTIONS`.

    Returns:
        For each corruption's name, the accuracy at each of the five levels.
    """
    model = ModelAdapter(classifier)

    def read_clouds(name: str, level: int) -> Iterable[Clouds]:
        points = model.move_to_module(files.corrupted(name, level))
        return [model.create_clouds(points, files.labels.to(points.device))]

    level_counts = dict.fromkeys(corruptions, len(LEVELS))
    return _score_corruptions(model, level_counts, read_clouds, batch_size)


def saliency_accuracies(
    classifier: PointCloudModel,
    points: Tensor,
    labels: Labels,
    counts: Sequence[int] = (100, 200),
    chooser: PointCloudModel | None = None,
    batch_size: int = 32,
) -> dict[int, float]:
    """Score a model after removing the points that affect its loss most.

    Points are removed as in `drop_salient_points`. The score is the task's primary metric.

    Args:
        classifier: The model that is scored.
        points: `[S, N, C]` clouds, on the models' device.
        labels: `[S]` class indices, or the labels of the classifier's task.
        counts: The numbers of points to remove, for clouds of 1024 points; proportional for other
            sizes. The saliency is computed again after every 5 of 1024.
        chooser: The model whose gradients select the points; by default `classifier`.
        batch_size: The number of clouds in each forward pass.

    Returns:
        The score for each of `counts`.
    """
    model = ModelAdapter(classifier)
    saliency_model = model if chooser is None else ModelAdapter(chooser)

    def compute_gradient(clouds: Clouds) -> Tensor:
        return saliency_model.compute_loss_gradient(clouds.points, get_labels(model.task, clouds))

    point_count = points.shape[1]
    step = max(int(scale_count(_POINTS_PER_SALIENCY_STEP, point_count)), 1)
    batches = list(_split_clouds(model.create_clouds(points, labels), batch_size))
    scores, removed_count = {}, 0
    for count in sorted(counts):
        additional_count = int(scale_count(count, point_count)) - removed_count
        batches = [
            remove_salient_points(batch, compute_gradient, additional_count, step)
            for batch in tqdm(batches, f"Drop {count}", disable=None)
        ]
        removed_count += additional_count
        scores[count] = _score_clouds(model, batches, batch_size)
    return scores


def _score_corruptions(
    model: ModelAdapter,
    level_counts: Mapping[str, int],
    get_clouds: Callable[[str, int], Iterable[Clouds]],
    batch_size: int,
) -> dict[str, list[float]]:
    """Return the score of `get_clouds(name, level)`, for each corruption and level."""
    scores: dict[str, list[float]] = {name: [] for name in level_counts}
    cases = [(name, index + 1) for name, count in level_counts.items() for index in range(count)]
    for name, level in tqdm(cases, "Corruptions", disable=None if cases else True):
        scores[name].append(_score_clouds(model, get_clouds(name, level), batch_size))
    return scores


def _score_clouds(model: ModelAdapter, chunks: Iterable[Clouds], batch_size: int) -> float:
    scorer = TaskScorer(model)
    for chunk in chunks:
        # The clouds of a packed chunk may differ in size, and a network takes dense batches.
        for batch in map(
            Clouds.to_dense, _split_clouds(chunk, 1 if chunk.is_packed else batch_size)
        ):
            scorer.update(batch.points, get_labels(model.task, batch))
    return float(scorer.compute()[model.task.primary_metric.name])


def _split_clouds(clouds: Clouds, size: int) -> Iterator[Clouds]:
    for index in torch.arange(clouds.batch_size, device=clouds.points.device).split(size):
        yield clouds.select_clouds(index)
