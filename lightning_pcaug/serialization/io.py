"""Checkpoint files, validated on reading and written atomically."""

import zipfile
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import fsspec
import torch
from fsspec.utils import get_protocol
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import Tensor, nn

from lightning_pcaug.atomic import replace_file
from lightning_pcaug.internals import remove_compiled_prefixes


def read_checkpoint(source: Any, weights_only: bool = True) -> dict[str, Any]:
    """Load a checkpoint onto the CPU from a path, an fsspec URL or a file object.

    A dictionary that is already loaded is returned as a shallow copy.
    """
    if isinstance(source, Mapping):
        return dict(source)
    is_open = hasattr(source, "read")
    if not is_open and Path(str(source)).is_dir():
        raise ValueError(
            f"{source} is a directory: name a checkpoint file, such as a run's "
            "checkpoints/best.ckpt"
        )
    with nullcontext(source) if is_open else fsspec.open(str(source), "rb", expand=False) as file:
        try:
            start = file.tell()
            # `torch.save` writes a checksum for each tensor, which `torch.load` does not verify.
            if zipfile.is_zipfile(file) and (entry := zipfile.ZipFile(file).testzip()):
                raise ValueError(f"its entry {entry} is damaged")
            file.seek(start)
            content = torch.load(file, map_location="cpu", weights_only=weights_only)
            if not isinstance(content, dict):
                raise ValueError(f"it holds a {type(content).__name__}, not a dict")
            return content
        except Exception as error:  # damaged bytes can raise any type of exception
            raise ValueError(
                f"{source} is not a whole checkpoint of plain data: {error}"
            ) from error


def adapt_state_dict(module: nn.Module, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Return `state_dict` with the keys of `module`, compiled or not. Raise if it is non-finite."""
    own_names = {remove_compiled_prefixes(name): name for name in module.state_dict()}
    weights = {
        own_names.get(remove_compiled_prefixes(n), n): value for n, value in state_dict.items()
    }
    if name := find_non_finite(module, weights):
        raise ValueError(f"The checkpoint is unusable: {name} holds NaN or infinity")
    return weights


def find_non_finite(module: nn.Module, state_dict: Mapping[str, Any]) -> str | None:
    """Return the first key of a `state_dict` for `module` that holds NaN or infinity, if any."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for name, value in state_dict.items():
        if isinstance(value, Tensor) and value.is_floating_point():
            # Another buffer, such as a mask, may be infinite by design.
            must_be_finite = name in parameters or name.endswith(("running_mean", "running_var"))
            if (~value.isfinite() if must_be_finite else value.isnan()).any():
                return name
    return None


class SafeCheckpointIO(TorchCheckpointIO):
    """Reads with `read_checkpoint`, and writes a temporary file beside the target, then renames it.

    Lightning writes in the system's temporary directory, from which a move may not be atomic.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if get_protocol(str(path)) != "file":
            return super().save_checkpoint(checkpoint, path, storage_options)
        with replace_file(Path(str(path).removeprefix("file://"))) as file:
            torch.save(checkpoint, file)

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return read_checkpoint(path, weights_only is not False)
