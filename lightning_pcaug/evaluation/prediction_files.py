"""Writes a stream of predictions as CSV, and their embeddings as `.npz`."""

import csv
import itertools
import shutil
import sys
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from lightning_pcaug.atomic import create_file, create_text_file
from lightning_pcaug.data.errors import UnusableFilesError
from lightning_pcaug.evaluation.prediction import FileOutputs, FilePrediction, FileResult
from lightning_pcaug.names import decode_name, escape_formula


def write_predictions(
    predictions: Iterator[FileResult],
    csv_path: Path | None,
    embeddings_path: Path | None,
) -> None:
    """Write the CSV to a new file or to standard output, and any embeddings to a new file.

    An `UnusableFilesError` from `predictions` is raised after the other files' rows are published.
    After any other error, or if no file is usable, no file is published.
    """
    first = next(predictions)
    unusable_files_error = None
    with ExitStack() as stack:
        text = sys.stdout if csv_path is None else stack.enter_context(create_text_file(csv_path))
        archive = None
        if embeddings_path is not None:
            output = stack.enter_context(create_file(embeddings_path))
            # The system's temporary directory may be in memory.
            spool = stack.enter_context(tempfile.TemporaryFile(dir=embeddings_path.parent))
            archive = _EmbeddingArchive(output, spool)
        writer = csv.writer(text)
        writer.writerow(_format_header(first))
        try:
            for prediction in itertools.chain([first], predictions):
                writer.writerow(_format_row(prediction))
                if archive:
                    archive.append(prediction)
        except UnusableFilesError as error:
            unusable_files_error = error
        text.flush()  # Detect a full disk before the archive is published
        if archive:
            archive.finish()
    if unusable_files_error:
        raise unusable_files_error


def _format_header(result: FileResult) -> list[str]:
    names = result.values if isinstance(result, FileOutputs) else ["class", "confidence"]
    return ["file", *(escape_formula(decode_name(name)) for name in names)]


def _format_row(result: FileResult) -> list[str]:
    # Escaped bytes identify the file, which a guess at its name's encoding might not.
    file = escape_formula(bytes(result.file).decode("utf-8", "backslashreplace"))
    if isinstance(result, FileOutputs):
        return [file, *(f"{value:.7g}" for value in result.values.values())]
    return [file, escape_formula(decode_name(result.class_name)), f"{result.confidence:.4f}"]


class _EmbeddingArchive:
    """Builds an `.npz` that loads without pickle. Vectors are buffered in `spool`, on disk."""

    def __init__(self, output: IO[bytes], spool: IO[bytes]) -> None:
        self._output, self._spool = output, spool
        self._arrays: dict[str, Any] = defaultdict(list)
        self._vector_shape: tuple[int, ...] = ()

    def append(self, result: FileResult) -> None:
        assert not isinstance(result, FilePrediction)
        assert result.embedding is not None
        self._arrays["files"].append(str(result.file))
        if isinstance(result, FileOutputs):
            self._arrays["names"] = list(map(decode_name, result.values))
            self._arrays["values"].append(list(result.values.values()))
        else:
            self._arrays["classes"].append(decode_name(result.class_name))
            self._arrays["confidences"].append(result.confidence)
        self._vector_shape = result.embedding.shape
        self._spool.write(result.embedding.astype("<f4").tobytes())

    def finish(self) -> None:
        np.savez(self._output, **self._arrays)
        shape = (len(self._arrays["files"]), *self._vector_shape)
        self._spool.seek(0)
        with (
            zipfile.ZipFile(self._output, "a") as archive,
            archive.open("embeddings.npy", "w", force_zip64=True) as entry,
        ):
            header = {"descr": "<f4", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(entry, header)
            shutil.copyfileobj(self._spool, entry)
