"""Loads the compiled extension, and decides where its kernels run."""

import functools
import importlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

if TYPE_CHECKING:
    from lightning_pcaug import _C as extension
else:
    try:
        extension = importlib.import_module("lightning_pcaug._C")
    except ModuleNotFoundError as error:
        raise ImportError(
            f"lightning_pcaug was imported from {Path(__file__).parents[1]}, which holds no "
            "compiled extension. A source checkout hides the installed package: run from "
            "another directory, or install the checkout with `pip install -e .`."
        ) from error

_ABSENT = torch.empty(0, dtype=torch.float32, device="cpu")
_REBUILD_COMMAND = "PCAUG_CUDA=FETCH pip install --force-reinstall --no-deps ."


@functools.cache
def get_unsupported_reason(device: torch.device) -> str:
    """Return why the extension cannot run on `device`, with the remedy; empty if it can."""
    if device.type == "cpu":
        return ""
    if device.type != "cuda" or torch.version.hip:
        return "kernels exist only for CPUs and NVIDIA GPUs"
    if not extension.CUDA_BUILD:
        return f"the package was built without nvcc; in a checkout, run `{_REBUILD_COMMAND}`"
    if error := extension.cuda_obstacle(device.index):
        return (
            f'CUDA reports "{error}" for the kernels ({extension.CUDA_BUILD}); update the NVIDIA '
            f"driver, or rebuild in a checkout with `{_REBUILD_COMMAND}` (see docs/installing.md "
            "for GPUs and drivers that need CUDA 12)"
        )
    return ""


@functools.cache
def select_kernel_device(device: torch.device) -> torch.device:
    """Return `device` if the extension runs there; otherwise the CPU, with one warning."""
    if reason := get_unsupported_reason(device):
        warnings.warn(
            f"Tensors on {device} are matched and sampled on the CPU: {reason}.", stacklevel=2
        )
        return torch.device("cpu")
    return device


def has_kernels(device: torch.device) -> bool:
    return not get_unsupported_reason(device)


# What torch.compiler.assume_constant_result sets; calling it would import the whole compiler.
has_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_exporting() -> bool:
    """Return whether `torch.export` is recording a program, which cannot use the kernels."""
    # Some torch releases also report exporting under `torch.compile`.
    if torch.compiler.is_dynamo_compiling():
        return False
    return torch.compiler.is_exporting()


def on_cpu_in_float32(tensor: Tensor) -> bool:
    """Return whether the kernels that exist only for the CPU take `tensor`."""
    return tensor.is_cpu and tensor.dtype == torch.float32 and not is_exporting()


def launch(kernel: Callable[..., None], first: Tensor, *others: Any) -> None:
    """Call a kernel on torch's threads or current stream. Outputs must be contiguous."""
    present = [_ABSENT if x is None else x for x in (first, *others)]
    arguments = [to_dlpack(x.contiguous()) if isinstance(x, Tensor) else x for x in present]
    if first.is_cuda:
        kernel(*arguments, torch.cuda.current_stream(first.device).cuda_stream)
    else:
        kernel(*arguments, torch.get_num_threads())


def register_operator(
    schema: str,
    implementation: Callable[..., Any],
    allocate_outputs: Callable[..., Any],
    autograd: tuple[Callable[..., Any], Callable[..., Any]] | None = None,
) -> None:
    """Define a torch operator. `torch.compile` traces it by calling `allocate_outputs`.

    `autograd` is the pair `(setup_context, backward)`.
    """
    name, parenthesis, signature = schema.partition("(")
    name = f"lightning_pcaug::{name}"
    torch.library.define(name, parenthesis + signature)
    torch.library.impl(name, "default", implementation)
    torch.library.register_fake(name, allocate_outputs)
    if autograd:
        torch.library.register_autograd(name, autograd[1], setup_context=autograd[0])


def build_report() -> dict[str, str]:
    """Return which kernels were built and which each device will use, as `pcaug info` prints."""
    report = {
        "torch": torch.__version__,
        "CUDA kernels": extension.CUDA_BUILD or "not built",
        "cpu": f"CPU solver, {extension.instruction_set()}, {torch.get_num_threads()} threads",
    }
    if torch.backends.mps.is_available():
        report["mps"] = f"CPU solver, because {get_unsupported_reason(torch.device('mps'))}"
    if not torch.backends.cuda.is_built():
        report["cuda"] = "unused, because this torch has no CUDA; for a GPU, install a CUDA build"
        return report
    for index in range(max(torch.cuda.device_count(), 1)):
        report[f"cuda:{index}"] = _get_gpu_status(torch.device("cuda", index))
    return report


def _get_gpu_status(device: torch.device) -> str:
    try:
        torch.ones(1, device=device)
    except RuntimeError as error:
        summary = str(error).partition("\n")[0]
        return (
            f'unused, because torch reports "{summary}"; if there is a GPU, update its driver or '
            "install a build of torch that supports both"
        )
    name = torch.cuda.get_device_name(device)
    if reason := get_unsupported_reason(device):
        return f"CPU solver for {name}, because {reason}"
    return f"CUDA kernel on {name}"
