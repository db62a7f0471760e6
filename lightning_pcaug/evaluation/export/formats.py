"""The export formats: how each serializes a program with its metadata, and how it is loaded."""

import importlib.util
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

OPSET = 18
ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
_ONNX_ERROR = "this network cannot be converted to ONNX, though a .pt2 file may work"

Network = Callable[..., Tensor]


class Format(NamedTuple):
    """The functions that convert a program to a file's content, and that content to a network."""

    encode: Callable[[ExportedProgram, Mapping[str, Any]], bytes]
    load: Callable[[bytes], Network]


def get_format(path: Path) -> Format:
    """Return the format for the suffix of `path`; raise if it is unknown or not installed."""
    if path.suffix not in (".onnx", ".pt2"):
        raise ValueError(f"{path} must end in .onnx, or in .pt2 for a torch.export program")
    if path.suffix == ".pt2":
        return Format(_encode_program, _load_program)
    if missing := [name for name in ONNX_PACKAGES if importlib.util.find_spec(name) is None]:
        raise ValueError(
            f"ONNX needs {', '.join(missing)}: install the onnx extra, with "
            "`pip install '.[onnx]'` in the project directory, or export a .pt2 file"
        )
    return Format(_encode_onnx, _load_onnx)


def _encode_program(program: ExportedProgram, metadata: Mapping[str, Any]) -> bytes:
    content = io.BytesIO()
    torch.export.save(program, content, extra_files={"metadata.json": json.dumps(metadata)})
    return content.getvalue()


def _load_program(content: bytes) -> Network:
    with _suppress_exporter_logs():
        return torch.export.load(io.BytesIO(content)).module()


def _encode_onnx(program: ExportedProgram, metadata: Mapping[str, Any]) -> bytes:
    # The inputs share one batch axis, and the exporter warns if it is named more than once.
    _, *extra_inputs = program.graph_signature.user_inputs
    dynamic_shapes = ({0: Dim("batch")}, *({0: Dim.DYNAMIC} for _ in extra_inputs))
    try:
        with _suppress_exporter_logs():
            converted = torch.onnx.export(
                program,
                dynamo=True,
                dynamic_shapes=dynamic_shapes,
                output_names=["logits"],
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ValueError(f"{_ONNX_ERROR}: {error.__cause__ or error}") from error
    assert converted is not None
    converted.model.metadata_props.update({k: json.dumps(v) for k, v in metadata.items()})
    return converted.model_proto.SerializeToString()


def _load_onnx(content: bytes) -> Network:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except Exception as error:  # Its exceptions have no narrower base class.
        raise ValueError(f"{_ONNX_ERROR}: {error}") from error

    def run_session(*inputs: Tensor) -> Tensor:
        feed = {node.name: x.numpy() for node, x in zip(session.get_inputs(), inputs, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run_session


@contextmanager
def _suppress_exporter_logs() -> Iterator[None]:
    """Suppress messages about torch's internals, such as that torchvision is not installed."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logging.disable(previous_level)
