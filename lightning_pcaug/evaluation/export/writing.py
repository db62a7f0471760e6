"""Exports a checkpoint or a module to a verified file."""

import copy
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_pcaug.atomic import check_output_paths, create_file
from lightning_pcaug.data.preprocessing import UNLIKE_FILES, Preprocessing
from lightning_pcaug.evaluation.export.checking import (
    TRACED_BATCH_SIZE,
    compare_logits,
    create_sample_clouds,
    validate_forward,
)
from lightning_pcaug.evaluation.export.formats import get_format
from lightning_pcaug.evaluation.export.tracing import LogitsNetwork, trace_network
from lightning_pcaug.evaluation.loading import ModelSource, load_model
from lightning_pcaug.modes import use_evaluation_mode
from lightning_pcaug.names import decode_name
from lightning_pcaug.ops.checks import check_count, check_range
from lightning_pcaug.protocol import ModelAdapter


class Exported(NamedTuple):
    """The result of `export_model`.

    Attributes:
        path: The file that was written.
        cloud_shape: The number of points and of channels, `(N, C)`, that the exported model takes.
        difference: The maximum difference between its logits and the module's, on sample clouds.
        ties: The number of sample clouds on which the two agreed only after a small perturbation of
            the points, as happens when distances tie.
    """

    path: Path
    cloud_shape: tuple[int, int]
    difference: float
    ties: int


def export_model(
    checkpoint: ModelSource,
    path: str | Path,
    num_points: int | None = None,
    in_channels: int | None = None,
    trust: bool = False,
    without_refocus: bool = False,
) -> Exported:
    """Export a module's `forward` to ONNX or `torch.export`, and verify the result.

    The exported model maps float32 `[B, N, C]` points to logits, for any B and fixed N and C. A
    segmenter that takes the category has a second input, `[B]` int64. No file is written unless its
    logits agree with the module's on sample clouds.

    Args:
        checkpoint: A checkpoint's path, or a `PointCloudModel`, which is not modified.
        path: The output file, which must not exist: `.onnx`, or `.pt2` for a `torch.export`
            program.
        num_points: N. By default, the number of points in training.
        in_channels: C, if `forward` takes other channels than the training data had.
        trust: Whether to import and instantiate any class that the checkpoint names. This can run
            arbitrary code.
        without_refocus: Whether to export the network without refocusing if the module has
            `refocus=True`. Otherwise such a module raises an error.
    """
    path = Path(path)
    file_format = get_format(path)
    check_output_paths(path)
    model = load_model(checkpoint, trust, "cpu")
    if getattr(model.module, "refocus", False) and not without_refocus:
        raise ValueError(
            "this module has refocus=True, which keeps a different number of points of each cloud "
            "and cannot be exported. To export the plain network, whose results differ from "
            "those of predict, pass without_refocus=True (--without_refocus true)"
        )
    shape = _get_cloud_shape(model, num_points, in_channels)
    clouds = create_sample_clouds(*shape)
    categories = torch.arange(len(clouds)) % max(model.task.category_count, 1)
    inputs = clouds, *model.get_category_inputs(categories)
    traced_inputs = [tensor[:TRACED_BATCH_SIZE] for tensor in inputs]
    network = LogitsNetwork(_convert_to_cpu_float32(model.module))
    with torch.no_grad(), use_evaluation_mode(network):
        validate_forward(network, *traced_inputs)
        program = trace_network(network, *traced_inputs)
        content = file_format.encode(program, _build_metadata(model, clouds))
        exported, unit = file_format.load(content), model.task.output_scale
        difference, tie_count = compare_logits(network, exported, *inputs, unit=unit)
    with create_file(path) as file:
        file.write(content)
    return Exported(path, shape, difference, tie_count)


def _convert_to_cpu_float32(module: nn.Module) -> nn.Module:
    weights = (x for x in chain(module.parameters(), module.buffers()) if x.is_floating_point())
    if all(x.is_cpu and x.dtype == torch.float32 for x in weights):
        return module
    return copy.deepcopy(module).to("cpu", torch.float32)


def _get_cloud_shape(
    model: ModelAdapter, num_points: int | None, in_channels: int | None
) -> tuple[int, int]:
    if num_points is None:
        num_points = (model.preprocessing or {}).get("num_points")
    if num_points is None:
        raise ValueError(
            "the module has no `preprocessing` that gives the number of points in a training "
            "cloud: pass num_points (--num_points)"
        )
    if in_channels is None:
        network = getattr(model.module, "classifier", model.module)
        in_channels = len(model.channels) if model.channels else getattr(network, "in_channels", 3)
    check_count(num_points, "num_points")
    check_range(in_channels, "in_channels", 3)
    return num_points, in_channels


def _build_metadata(model: ModelAdapter, clouds: Tensor) -> dict[str, Any]:
    _, num_points, in_channels = clouds.shape
    channels, preprocessing = model.get_channels(clouds), model.preprocessing or {}
    if preprocessing and UNLIKE_FILES not in preprocessing:
        # Add the defaults of the settings that an older checkpoint lacks.
        preprocessing = Preprocessing.from_dict(preprocessing).as_dict()
    if channels is None and in_channels == 3:
        channels = ["x", "y", "z"]
    return {
        **model.task.get_output_metadata(),
        "class_names": model.class_names and list(map(decode_name, model.class_names)),
        "channels": channels and list(channels),
        "preprocessing": {**preprocessing, "num_points": num_points},
    }
