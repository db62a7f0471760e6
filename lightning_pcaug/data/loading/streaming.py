"""Preparing many files in parallel, as a stream of results and failures."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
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
from lightning_pcaug.data.loading.listing import list_input_files
from lightning_pcaug.data.loading.parallel import map_in_parallel
from lightning_pcaug.data.preprocessing import (
    Preprocessing,
    Up,
    check_cloud_range,
    prepare_cloud,
)
from lightning_pcaug.data.readers import is_cloud_directory, list_cloud_files, read_geometry

# Parsing this many bytes takes as long as starting a worker.
_BYTES_PER_WORKER = 4_000_000
# Parsing this many bytes takes as long as sampling one shape.
_BYTES_PER_SAMPLING = 50_000
# The number of points in the results of one chunk of files, at most.
_POINTS_PER_CHUNK = 1 << 18


class FileFailure(NamedTuple):
    """A file that cannot be used, and the cause as text that follows its name."""

    path: Path
    cause: str


class FileCloud(NamedTuple):
    """A file and its `[N, C]` float32 network input."""

    path: Path
    points: np.ndarray


def load_clouds(
    paths: Sequence[str | Path] | str | Path,
    preprocessing: Mapping[str, Any],
    *,
    up: Up | None = None,
    columns: Sequence[str] | None = None,
    input_scale: Mapping[str, float] | None = None,
    allow_out_of_range: bool = False,
) -> tuple[list[Path], torch.Tensor]:
    """Read files, and prepare them as network input exactly as a datamodule prepares its own.

    Args:
        paths: Mesh or point files, and directories to search recursively.
        preprocessing: The attribute `preprocessing` of a datamodule or of a trained module.
        up: The up axis of these files, if it differs from the training files'.
        columns: The column names of files that have none, if they differ from the training files'.
        input_scale: Factors that convert to the training files' units, by feature name or "xyz".
        allow_out_of_range: Whether a file far outside the training range gives a warning instead of
            an error.

    Returns:
        The paths of the S files, in the order given with each directory sorted, and their
            `[S, N, C]` float32 clouds.

    Raises:
        UnusableFilesError: If any file is missing or unusable. It lists each, with the cause.

    Examples:
        >>> import numpy as np
        >>> import lightning_pcaug as pcaug
        >>> np.savetxt("scan.xyz", np.random.rand(500, 3))
        >>> files, points = pcaug.load_clouds("scan.xyz", pcaug.Preprocessing(64).as_dict())
        >>> points.shape
        torch.Size([1, 64, 3])
    """
    settings = Preprocessing.for_files(preprocessing, up, columns, input_scale, allow_out_of_range)
    files = list_input_files(paths)
    clouds = np.empty((len(files), settings.num_points, len(settings.channels)), np.float32)
    failures = []
    for index, result in enumerate(stream_clouds(files, settings)):
        if isinstance(result, FileFailure):
            failures.append(result)
        else:
            clouds[index] = result.points
    if failures:
        raise UnusableFilesError(failures)
    return files, torch.from_numpy(clouds)


def stream_clouds(
    files: Sequence[Path], settings: Preprocessing
) -> Generator[FileCloud | FileFailure]:
    """Yield the network input or the failure of each file, in order and in bounded memory.

    After the last file, warns of removed points and of files that are unlike the training data.
    """
    preparation_warnings = PreparationWarnings(files)
    prepare = partial(_prepare_input, settings=settings)
    with closing(map_files(prepare, files, settings.num_points)) as results:
        for index, result in enumerate(results):
            if isinstance(result, FileFailure):
                yield result
                continue
            points, removed_counts, range_message = result
            preparation_warnings.add_file(index, removed_counts, range_message)
            yield FileCloud(files[index], points)
    preparation_warnings.emit_warnings()


def map_files[Result](
    function: Callable[[Path], Result], files: Sequence[Path], points_per_result: int
) -> Generator[Result | FileFailure]:
    """Yield `function(file)` for each file, or its failure, under a progress bar.

    `function` may run in worker processes, so it and its results must be picklable.
    `points_per_result` limits how many results are held at once.
    """
    if not files:
        return
    work_bytes = sum(_get_file_size(file) + _BYTES_PER_SAMPLING for file in files)
    results = map_in_parallel(
        partial(_catch_failure, function),
        files,
        max_workers=work_bytes // _BYTES_PER_WORKER,
        max_chunk_size=min(16, 1 + _POINTS_PER_CHUNK // points_per_result),
    )
    with closing(results):
        yield from tqdm(results, "Preparing shapes", len(files), unit="file", disable=None)


def get_format_suffix(path: Path) -> str:
    """Return the lower-case suffix that names the format of a file or a cloud directory."""
    return ".npy" if is_cloud_directory(path) else path.suffix.lower()


def _prepare_input(
    path: Path, settings: Preprocessing
) -> tuple[np.ndarray, dict[str, int], str | None]:
    geometry = read_geometry(path, settings.column_selection)
    prepared = prepare_cloud(settings, geometry, get_format_suffix(path), overwrite=True)
    range_message = check_cloud_range(settings, prepared.cloud, prepared.size)
    points = settings.scale(prepared.cloud[: settings.num_points])
    return points, prepared.removed._asdict(), range_message


def _catch_failure[Result](function: Callable[[Path], Result], path: Path) -> Result | FileFailure:
    try:
        return function(path)
    except Exception as error:  # Parsers raise errors of every type on damaged files.
        return FileFailure(path, describe_error(error))


def _get_file_size(path: Path) -> int:
    try:
        return sum(file.stat().st_size for file in list_cloud_files(path))
    except OSError:  # Reading the file reports the cause.
        return 0
