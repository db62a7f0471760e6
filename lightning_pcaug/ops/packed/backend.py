"""Chooses between the CPU kernels and torch, and gives each its random numbers."""

from typing import overload

import torch
from torch import Tensor

Rng = torch.Generator | None


def can_use_kernel(*tensors: Tensor | None) -> bool:
    """Return whether `tensors` are on the CPU, need no gradient and are not being traced."""
    for tensor in tensors:
        if tensor is not None and (tensor.requires_grad or not tensor.is_cpu):
            return False
    return not torch.compiler.is_compiling()


@overload
def match_dtype(parameters: Tensor, values: Tensor) -> Tensor: ...
@overload
def match_dtype(parameters: None, values: Tensor) -> None: ...
def match_dtype(parameters: Tensor | None, values: Tensor) -> Tensor | None:
    """Return `parameters` in the dtype of `values`, without the cost of a call if they have it."""
    if parameters is None or parameters.dtype == values.dtype:
        return parameters
    return parameters.to(values.dtype)


def validate_rng(rng: object) -> None:
    if rng is not None and not isinstance(rng, torch.Generator):
        raise TypeError(
            f"rng must be a torch.Generator or None, not {type(rng).__name__}: "
            "use torch.Generator().manual_seed(seed). A transform takes no labels; to pass them "
            "with the points, use Clouds(points, per_cloud={'label': labels})"
        )


def draw_seed(rng: Rng) -> int:
    """Draw the seed of a kernel's counter-based random numbers."""
    validate_rng(rng)
    device = "cpu" if rng is None else rng.device
    return torch.randint(2**63 - 1, (1,), generator=rng, device=device).tolist()[0]


def get_draw_options(rng: Rng, device: torch.device) -> dict:
    """Return the keyword arguments with which `torch.rand` and its relatives draw on `device`.

    An `rng` of another device seeds a new generator, so that no per-point draw is transferred.
    """
    if rng is None:
        # Under torch.compile, a dynamic shape does not go with an explicit generator=None.
        return {"device": device}
    validate_rng(rng)
    if rng.device.type != device.type:
        rng = torch.Generator(device).manual_seed(draw_seed(rng))
    return {"device": device, "generator": rng}
