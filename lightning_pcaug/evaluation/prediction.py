"""Predicts the per-cloud outputs of mesh and point files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_pcaug.data.errors import UnusableFilesError
from lightning_pcaug.data.loading import FileCloud, FileFailure, list_input_files, stream_clouds
from lightning_pcaug.data.preprocessing import Preprocessing, Up
from lightning_pcaug.evaluation.loading import ModelSource, Paths, get_file_settings, load_model
from lightning_pcaug.models.checks import check_finite_logits
from lightning_pcaug.ops.checks import check_count
from lightning_pcaug.protocol import ModelAdapter


class FilePrediction(NamedTuple):
    """The predicted class of a file, from `predict_files`.

    Attributes:
        file: The file's path.
        class_name: The name of the most probable class.
        confidence: Its probability, from 0 to 1.
    """

    file: Path
    class_name: str
    confidence: float


class FileEmbedding(NamedTuple):
    """The predicted class and the features of a file, from `predict_files(embeddings=True)`.

    Attributes:
        file: The file's path.
        class_name: The name of the most probable class.
        confidence: Its probability, from 0 to 1.
        embedding: The `[F]` float32 pooled features, which are the input of the network's head.
    """

    file: Path
    class_name: str
    confidence: float
    embedding: np.ndarray


class FileOutputs(NamedTuple):
    """The outputs for a file, from `predict_files`, for regression or multi-label classification.

    Attributes:
        file: The file's path.
        values: Each output of `Task.postprocess_logits`, by name.
        embedding: The `[F]` float32 pooled features, if they were requested.
    """

    file: Path
    values: dict[str, float]
    embedding: np.ndarray | None = None


FileResult = FilePrediction | FileEmbedding | FileOutputs


def stream_predictions(
    checkpoint: ModelSource,
    paths: Paths,
    up: Up | None = None,
    batch_size: int = 32,
    trust: bool = False,
    columns: Sequence[str] | None = None,
    embeddings: bool = False,
    input_scale: Mapping[str, float] | None = None,
    allow_out_of_range: bool = False,
) -> Iterator[FileResult]:
    """Yield a prediction for each mesh or point file, with only a few batches in memory.

    Files are prepared as the training data was. A result is a `FilePrediction` if the task assigns
    one class to each cloud, and otherwise `FileOutputs`. For segmentation, use `segment_files`.

    Args:
        checkpoint: A checkpoint's path, which is loaded onto a GPU if there is one, or a
            `PointCloudModel` with `preprocessing` and `class_names`.
        paths: Mesh or point files, and directories to search recursively.
        up: The up axis of these files, if it differs from the training files'.
        batch_size: The number of clouds in each forward pass.
        trust: Whether to import and instantiate any class that the checkpoint names. This can run
            arbitrary code.
        columns: The column names of files that have none, if they differ from the training files'.
        embeddings: Whether to include the pooled features. A `FilePrediction` then becomes a
            `FileEmbedding`.
        input_scale: Factors that convert to the training files' units, by feature name or `"xyz"`.
        allow_out_of_range: Whether a file far outside the training range gives a warning instead of
            an error.

    Raises:
        UnusableFilesError: After all usable files have been yielded, if there were others. It lists
            each, with the cause.
    """
    check_count(batch_size, "batch_size")
    model = load_model(checkpoint, trust)
    settings = get_file_settings(model, up, columns, input_scale, allow_out_of_range)
    if model.task.labels_each_point:
        raise ValueError("this module labels each point: call segment_files")
    return (
        result
        for batch in _stream_batches(list_input_files(paths), settings, batch_size)
        for result in _predict_batch(model, batch, embeddings)
    )


def _copy_signature[**P, R](
    source: Callable[P, object],
) -> Callable[[Callable[..., R]], Callable[P, R]]:
    """Return a decorator that declares the parameters of `source`, to `inspect` and to mypy."""
    return wraps(source, assigned=())


@_copy_signature(stream_predictions)
def predict_files(*args: Any, **kwargs: Any) -> list[FileResult]:
    """Return a list with a prediction for each mesh or point file.

    Call it as `predict_files("best.ckpt", "scans/")`. If any file is unusable, it raises
    `UnusableFilesError` and returns nothing; `stream_predictions` first yields the other results.

    Args:
        *args: The positional arguments of `stream_predictions`: the checkpoint, then the paths.
        **kwargs: Its keyword arguments, such as `up` and `embeddings`.
    """
    return list(stream_predictions(*args, **kwargs))


def _stream_batches(
    files: Sequence[Path], settings: Preprocessing, batch_size: int
) -> Iterator[list[FileCloud]]:
    """Yield the usable files in batches, then raise `UnusableFilesError` if there were others."""
    batch, failures = [], []
    with closing(stream_clouds(files, settings)) as results:
        for result in results:
            if isinstance(result, FileFailure):
                failures.append(result)
                continue
            batch.append(result)
            if len(batch) == batch_size:
                yield batch
                batch = []
    if batch:
        yield batch
    if failures:
        raise UnusableFilesError(failures)


def _predict_batch(
    model: ModelAdapter, batch: Sequence[FileCloud], embeddings: bool
) -> Iterator[FileResult]:
    files, clouds = zip(*batch, strict=True)
    points = model.move_to_module(torch.from_numpy(np.stack(clouds)))
    logits = model.compute_logits(points).float()
    if model.task.has_exclusive_classes and model.class_names:
        # The head may have more outputs than the data has classes.
        logits = logits[:, : len(model.class_names)]
    check_finite_logits(logits)
    outputs = model.task.postprocess_logits(logits).cpu()
    names = model.get_output_names(outputs.shape[1])
    features = model.compute_features(points).float().cpu().numpy() if embeddings else None
    for row, (file, values) in enumerate(zip(files, outputs, strict=True)):
        embedding = None if features is None else features[row]
        if model.task.has_exclusive_classes:
            prediction = FilePrediction(file, names[values.argmax()], float(values.max()))
            yield prediction if embedding is None else FileEmbedding(*prediction, embedding)
        else:
            yield FileOutputs(file, dict(zip(names, values.tolist(), strict=True)), embedding)
