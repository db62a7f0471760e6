"""Writes predicted parts as additional columns of the input file, or as a new PLY file."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_pcaug.atomic import check_output_paths, create_file
from lightning_pcaug.data.geometry import iterate_blocks
from lightning_pcaug.data.loading import get_format_suffix
from lightning_pcaug.data.preprocessing import Preprocessing
from lightning_pcaug.data.readers import SUFFIXES
from lightning_pcaug.data.readers.las import LAS_SUFFIXES
from lightning_pcaug.data.scenes.settings import ScenePreprocessing
from lightning_pcaug.data.writers import can_store_text, get_output_suffixes, write_with_columns
from lightning_pcaug.data.writers.las import get_max_classification
from lightning_pcaug.evaluation.las_classes import add_las_class_names, has_classification_labels
from lightning_pcaug.evaluation.loading import Paths
from lightning_pcaug.evaluation.segmenting import (
    FileParts,
    FileSegmenter,
    decode_parts,
    read_coordinates,
)
from lightning_pcaug.evaluation.top_view import plot_top_view
from lightning_pcaug.pictures import get_part_colours
from lightning_pcaug.protocol import ModelAdapter
from lightning_pcaug.structures import IGNORED
from lightning_pcaug.tasks import Segmentation

_PLY_TYPES = {"<f8": "double", "u1": "uchar", "<i4": "int", "<f4": "float"}
_PLY_COLUMNS = {
    **dict.fromkeys(["x", "y", "z"], "<f8"),
    **dict.fromkeys(["red", "green", "blue"], "u1"),
    "part": "<i4",
    "confidence": "<f4",
}


def write_segmented_files(
    model: ModelAdapter,
    settings: Preprocessing,
    paths: Paths,
    output: Path,
    category: str | None,
    picture: Path | None = None,
) -> list[Path]:
    """Write a copy of each file with the columns `part` and `confidence`; return the new paths.

    `output` is a file if it has the suffix of a point format, and otherwise a directory. A scene
    model that was trained on LAS's `classification` also sets that field of a LAS or LAZ output.
    `picture` is a new image file, for a view of the only input from above.
    """
    segmenter = FileSegmenter(model, settings, paths, category)
    segmenter.files = list(dict.fromkeys(segmenter.files))
    targets = _plan_output_paths(segmenter.files, output)
    check_output_paths(*targets.values(), picture)
    if picture is not None:
        from lightning_pcaug.rendering import get_figure_format

        get_figure_format(picture)  # A wrong suffix must fail before the labelling.
        if len(targets) > 1:
            raise ValueError(f"a picture shows one file, but there are {len(targets)} inputs")
    codes = segmenter.task.part_codes
    has_words = any(isinstance(code, str) for code in codes)

    def keeps_format(file: Path) -> bool:
        return targets[file].suffix.lower() != ".ply" or file.suffix.lower() == ".ply"

    def needs_indices(file: Path) -> bool:
        return has_words and not (keeps_format(file) and can_store_text(file))

    def write_file(file: Path, indices: np.ndarray, confidence: np.ndarray) -> Path:
        parts = indices if needs_indices(file) else decode_parts(indices, codes)
        if keeps_format(file):
            new_columns = {"part": parts, "confidence": confidence}
            sets_codes = _can_set_classification(file, segmenter.task, settings)
            selection, new_codes = settings.column_selection, parts if sets_codes else None
            write_with_columns(file, targets[file], new_columns, selection, new_codes)
        else:
            result = FileParts(file, read_coordinates(file, settings), parts, confidence)
            with create_file(targets[file]) as stream:
                write_parts(result, stream)
        if picture is not None:
            up = settings.get_up_axis(get_format_suffix(file))
            up_index = "xyz".index("z" if up == "modelnet" else up)
            names = add_las_class_names(segmenter.task, segmenter.task.part_names)
            plot_top_view(read_coordinates(file, settings), indices, names, up_index, picture)
        return targets[file]

    if any(map(needs_indices, segmenter.files)):
        legend = ", ".join(f"{index} = {code}" for index, code in enumerate(codes))
        rank_zero_info(f"In formats that hold no text, part is an index: {legend}")
    return list(segmenter.map_predictions(write_file))


def write_parts(result: FileParts, stream: BinaryIO) -> None:
    """Write a segmentation as binary PLY, with each point's colour by part, part and confidence.

    PLY cannot store text, so labels that are words are written as indices, which the header's
    comments list.

    Args:
        result: One result of `segment_files`.
        stream: A file that is open for binary writing.
    """
    parts, comments = result.parts, []
    if parts.dtype.kind == "U":
        words = np.unique(parts[parts != ""])
        parts = np.where(parts == "", IGNORED, words.searchsorted(parts))
        comments = [f"comment part {index} {word!a}" for index, word in enumerate(words.tolist())]
    properties = [f"property {_PLY_TYPES[kind]} {name}" for name, kind in _PLY_COLUMNS.items()]
    header = ["ply", "format binary_little_endian 1.0", *comments, f"element vertex {len(parts)}"]
    stream.write("\n".join([*header, *properties, "end_header\n"]).encode())
    for block in iterate_blocks(len(parts)):
        colours = get_part_colours(parts[block])
        columns = [*result.points[block].T, *colours.T, parts[block], result.confidence[block]]
        stream.write(np.rec.fromarrays(columns, dtype=list(_PLY_COLUMNS.items())).tobytes())


def _can_set_classification(file: Path, task: Segmentation, settings: Preprocessing) -> bool:
    """Return whether a scene model's labels are classification codes that fit this LAS file."""
    is_las_scene = isinstance(settings, ScenePreprocessing) and file.suffix.lower() in LAS_SUFFIXES
    if not (is_las_scene and has_classification_labels(task)):
        return False
    max_code = get_max_classification(file)
    if all(code in range(max_code + 1) for code in task.part_codes):
        return True
    rank_zero_warn(
        f"the classification of {file} holds codes up to {max_code}, but the model has "
        f"{task.part_codes}: that field is unchanged, and the labels are in the dimension `part`"
    )
    return False


def _plan_output_paths(files: Sequence[Path], output: Path) -> dict[Path, Path]:
    """Return each file's output path. In a directory, the files keep their relative paths."""
    if output.suffix.lower() in SUFFIXES and not output.is_dir():
        if len(files) > 1:
            raise ValueError(
                f"output {output} names one file, but there are {len(files)} inputs: "
                "name a directory"
            )
        suffixes = dict.fromkeys(filter(None, [*get_output_suffixes(files[0]), ".ply"]))
        if output.suffix.lower() not in suffixes:
            raise ValueError(
                f"cannot write {files[0]} as {output.suffix}: output must end in "
                f"{' or '.join(suffixes)}, or name a directory"
            )
        return {files[0]: output}
    root = os.path.commonpath([os.path.dirname(os.path.abspath(file)) for file in files])
    copies = {file: output / os.path.relpath(file, root) for file in files}
    converted = [file for file in files if not get_output_suffixes(file)]
    targets = copies | {file: copies[file].with_suffix(".ply") for file in converted}
    use_counts = Counter(targets.values())
    # Such as chair.obj beside chair.stl.
    colliding = [file for file in converted if use_counts[targets[file]] > 1]
    return targets | {file: copies[file].with_name(f"{file.name}.ply") for file in colliding}
