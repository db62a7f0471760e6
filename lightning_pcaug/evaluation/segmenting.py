"""Labels every point of mesh and point files with its part."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm.auto import tqdm

from lightning_pcaug.data.errors import (
    PreparationWarnings,
    UnusableFilesError,
    describe_error,
)
from lightning_pcaug.data.geometry import Geometry
from lightning_pcaug.data.labels import Label, LabelSource, find_valid_points
from lightning_pcaug.data.loading import (
    decode_class_name,
    get_format_suffix,
    list_input_files,
)
from lightning_pcaug.data.preprocessing import (
    Prepared,
    Preprocessing,
    Up,
    check_cloud_range,
    prepare_cloud,
)
from lightning_pcaug.data.readers import ColumnSelection, read_geometry
from lightning_pcaug.data.scenes.crops import count_core_rows, gather_crops, iterate_crop_batches
from lightning_pcaug.data.scenes.preparation import (
    check_scan_range,
    count_removed_points,
    prepare_scan,
)
from lightning_pcaug.data.scenes.scan import Scan
from lightning_pcaug.data.scenes.settings import ScenePreprocessing
from lightning_pcaug.evaluation.loading import ModelSource, Paths, get_file_settings, load_model
from lightning_pcaug.names import format_names
from lightning_pcaug.protocol import ModelAdapter
from lightning_pcaug.structures import IGNORED
from lightning_pcaug.tasks import Segmentation
from lightning_pcaug.tasks.file_scores import propagate_parts
from lightning_pcaug.tasks.part_scores import build_category_mask
from lightning_pcaug.tasks.scan_scores import ScanVotes


class FileParts(NamedTuple):
    """The predicted part of each of a file's V points or mesh vertices, in the file's order.

    Attributes:
        file: The file's path.
        points: The `[V, 3]` float64 coordinates, as the file stores them.
        parts: The `[V]` labels, in the form that the training files use: int32 codes, or words. A
            point with no LiDAR return, or one marked as withheld or noise, has -1 or the empty
            word. If -1 is a part's code, such a point has one less than the lowest code.
        confidence: `[V]`, the probability of the predicted part.
    """

    file: Path
    points: np.ndarray
    parts: np.ndarray
    confidence: np.ndarray


def segment_files(
    checkpoint: ModelSource,
    paths: Paths,
    category: str | None = None,
    up: Up | None = None,
    columns: Sequence[str] | None = None,
    trust: bool = False,
    input_scale: Mapping[str, float] | None = None,
    allow_out_of_range: bool = False,
) -> Iterator[FileParts]:
    """Label every point of mesh or point files, and yield a `FileParts` for each file.

    The network receives a sample of each file's points, prepared as in training; a scene's sample
    is divided into overlapping crops. Each point of the file then takes the probabilities of its
    three nearest sampled points.

    Args:
        checkpoint: A checkpoint's path, which is loaded onto a GPU if there is one, or a
            `PointCloudModel` with `preprocessing` and a `Segmentation` task.
        paths: Mesh or point files, and directories to search recursively.
        category: The object category of all files, for a model with several. By default, the name
            of each file's nearest parent directory that is one.
        up: The up axis of these files, if it differs from the training files'.
        columns: The column names of files that have none, if they differ from the training files'.
        trust: Whether to import and instantiate any class that the checkpoint names. This can run
            arbitrary code.
        input_scale: Factors that convert to the training files' units, by feature name or `"xyz"`.
        allow_out_of_range: Whether a file far outside the training range gives a warning instead of
            an error.

    Raises:
        UnusableFilesError: After all usable files have been yielded, if there were others. It lists
            each, with the cause.
    """
    model = load_model(checkpoint, trust)
    settings = get_file_settings(model, up, columns, input_scale, allow_out_of_range)
    segmenter = FileSegmenter(model, settings, paths, category)

    def build_result(file: Path, indices: np.ndarray, confidence: np.ndarray) -> FileParts:
        labels = decode_parts(indices, segmenter.task.part_codes)
        return FileParts(file, read_coordinates(file, settings), labels, confidence)

    return segmenter.map_predictions(build_result)


class _PreparedFile(NamedTuple):
    """A file that was read without error.

    Attributes:
        predict_parts: Runs the network, and returns each point's part index and confidence.
        range_message: The result of the comparison with the training data.
        removed_counts: As for `warn_removed_points`.
    """

    predict_parts: Callable[[], tuple[np.ndarray, np.ndarray]]
    range_message: str | None
    removed_counts: dict[str, int]


class FileSegmenter:
    """A model and the files that it labels. The constructor validates the files' categories.

    Attributes:
        task: The model's task.
        files: The files in `paths`, excluding label files.
    """

    def __init__(
        self, model: ModelAdapter, settings: Preprocessing, paths: Paths, category: str | None
    ) -> None:
        if not isinstance(task := model.task, Segmentation):
            raise ValueError(
                f"labelling points needs a Segmentation task, got {type(task).__name__}. "
                "For a task that labels whole clouds, call predict_files"
            )
        self.task, self._model, self._settings = task, model, settings
        source = task.label_metadata.get("part_labels")
        self.files = list_input_files(paths, LabelSource(source) if source else None)
        names = model.class_names or []
        self._categories = {file: _find_category(file, category, names) for file in self.files}
        self._allowed = build_category_mask(self.task.category_parts, len(self.task.part_names))

    def map_predictions[Result](
        self, function: Callable[[Path, np.ndarray, np.ndarray], Result]
    ) -> Iterator[Result]:
        """Yield `function(file, part_indices, confidence)` for each file that can be used.

        Raises:
            UnusableFilesError: After the last file. Lists those that could not be read, and
                those for which `function` failed.
        """
        problems, preparation_warnings = [], PreparationWarnings(self.files)
        for index, file in enumerate(tqdm(self.files, "Labelling", unit="file", disable=None)):
            try:
                predict_parts, message, counts = self._prepare_file(file)
            except Exception as error:  # A damaged file can make a parser raise any exception.
                problems.append((file, describe_error(error)))
                continue
            preparation_warnings.add_file(index, counts, message)
            prediction = predict_parts()
            del predict_parts  # It holds the file's points, which `function` may read again.
            try:
                result = function(file, *prediction)
            except OSError:  # Such as a full disk, on which the other files would fail too.
                raise
            except Exception as error:
                problems.append((file, describe_error(error)))
                continue
            yield result
        preparation_warnings.emit_warnings()
        if problems:
            raise UnusableFilesError(problems)

    def _prepare_file(self, file: Path) -> _PreparedFile:
        settings = self._settings
        geometry = read_geometry(file, settings.column_selection)
        if isinstance(settings, ScenePreprocessing):
            is_valid = find_valid_points(geometry)
            scan, _ = prepare_scan(settings, geometry, is_valid)
            return _PreparedFile(
                partial(self._predict_scan, settings, scan, geometry.vertices, is_valid),
                check_scan_range(settings, scan),
                count_removed_points(geometry, is_valid),
            )
        prepared = prepare_cloud(settings, geometry, get_format_suffix(file))
        return _PreparedFile(
            partial(self._predict_shape, geometry, prepared, self._categories[file]),
            check_cloud_range(settings, prepared.cloud, prepared.size),
            prepared.removed._asdict(),
        )

    def _predict_scan(
        self, settings: ScenePreprocessing, scan: Scan, vertices: np.ndarray, is_valid: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        model, votes = self._model, ScanVotes(scan, self._allowed[0])
        options: dict[str, Any] = {"unit": "point", "unit_scale": True, "leave": False}
        with tqdm(
            desc="Sampled points", total=len(scan.points), disable=None, **options
        ) as progress:
            for crops in iterate_crop_batches(scan, settings.num_points):
                batch = gather_crops(settings, scan, [crop.rows for crop in crops])
                points = model.move_to_module(torch.from_numpy(batch))
                inputs = model.get_category_inputs(points.new_zeros(len(crops), dtype=torch.int64))
                votes.add_crops(crops, model.compute_logits(points, *inputs))
                progress.update(count_core_rows(crops))
        return votes.propagate_parts(settings, vertices, is_valid)

    def _predict_shape(
        self, geometry: Geometry, prepared: Prepared, category: int
    ) -> tuple[np.ndarray, np.ndarray]:
        model, point_count = self._model, self._settings.num_points
        cloud = torch.from_numpy(self._settings.scale(prepared.cloud[:point_count]))
        points = model.move_to_module(cloud[None])
        inputs = model.get_category_inputs(torch.tensor([category], device=points.device))
        (logits,) = model.compute_logits(points, *inputs)
        sample, is_valid = prepared.chosen.vertices[:point_count], find_valid_points(geometry)
        return propagate_parts(logits, self._allowed[category], sample, geometry.vertices, is_valid)


def decode_parts(indices: np.ndarray, codes: Sequence[Label]) -> np.ndarray:
    """Return the label for each part index. See `FileParts.parts` for `IGNORED`."""
    numbers = [code for code in codes if isinstance(code, int)]
    # IGNORED is -1, so it selects the last entry.
    if len(numbers) < len(codes):
        return np.array([*map(str, codes), ""])[indices]
    unlabelled = min(numbers) - 1 if IGNORED in numbers else IGNORED
    return np.array([*numbers, unlabelled], np.int32)[indices]


def read_coordinates(file: Path, settings: Preprocessing) -> np.ndarray:
    """Return a file's `[V, 3]` coordinates as stored: longitude and latitude stay in degrees."""
    selection = ColumnSelection(columns=settings.column_selection.columns, keep_degrees=True)
    return read_geometry(file, selection).vertices


def _find_category(file: Path, category: str | None, names: Sequence[str]) -> int:
    if category is not None and category not in names:
        raise ValueError(
            f"the category {category!r} is none of the model's: {format_names(names, 50)}"
        )
    directory_names = map(decode_class_name, Path(os.path.abspath(file)).parents)
    name = category or next((name for name in directory_names if name in names), None)
    if name is None and len(names) > 1:
        raise ValueError(
            f"no directory of {file} names its category: pass category (--category), as one of "
            f"{format_names(names, 50)}"
        )
    return 0 if name is None else names.index(name)
