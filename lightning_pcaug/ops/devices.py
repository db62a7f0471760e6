"""Selects the GPU paths of the ops, and gives tensors the memory layout that those need."""

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_pcaug.ops.native import has_kernels


def on_gpu(tensor: Tensor) -> bool:
    """Return whether `tensor` is on a GPU that runs the extension."""
    return tensor.is_cuda and has_kernels(tensor.device)


def allows_tf32() -> bool:
    """Return whether torch's own float32 products may use tensor cores."""
    matmul = torch.backends.cuda.matmul
    # From torch 2.9, reading the older setting raises once the newer one has been used.
    precision = getattr(matmul, "fp32_precision", None)
    return matmul.allow_tf32 if precision is None else precision == "tf32"


def pad_channels(rows: Tensor) -> Tensor:
    """Pad `[..., C]` with zeros to a multiple of four channels, which kernels read at once."""
    missing = -rows.shape[-1] % 4
    return F.pad(rows, (0, missing)) if missing else rows


def align_rows(rows: Tensor) -> Tensor:
    """Return `rows` in contiguous float32, at an address that is a multiple of 16 bytes."""
    rows = rows.float().contiguous()
    return rows.clone() if rows.data_ptr() % 16 else rows
