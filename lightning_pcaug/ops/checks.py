"""Input rules that every op, transform and network shares."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def check_clouds(points: Tensor, name: str = "points", channel_count: int | None = None) -> None:
    """Raise unless `points` is a floating `[B, N, C]` tensor with N >= 1 and C >= 3.

    A shape with few points and many channels is rejected as transposed, unless C equals the
    declared `channel_count`.
    """
    if not isinstance(points, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(points).__name__}")
    shape = list(points.shape)
    if points.ndim != 3:
        advice = f": add the batch axis with {name}[None]" if points.ndim == 2 else ""
        raise ValueError(f"{name} must be [B, N, C] with xyz first, got {shape}{advice}")
    if shape[2] != channel_count and 3 <= shape[1] <= 16 and shape[2] > max(shape[1], 9):
        raise ValueError(
            f"{name} must be [B, N, C], got {shape}: use {name}.transpose(1, 2), or declare the "
            f"channels if there are {shape[2]}"
        )
    if shape[1] < 1 or shape[2] < 3:
        raise ValueError(f"{name} needs at least one point and three channels (xyz), got {shape}")
    if not points.is_floating_point():
        raise ValueError(f"{name} must be floating point, got {points.dtype}: use {name}.float()")


def convert_offsets(
    offsets: Tensor | Sequence[int], points: Tensor, name: str = "offsets"
) -> Tensor:
    """Return `offsets` as int64 on the device of `points`, after checking their values."""
    offsets = torch.as_tensor(offsets)
    if offsets.ndim != 1 or offsets.is_floating_point() or offsets.dtype == torch.bool:
        raise ValueError(
            f"{name} must be [B + 1] integers, got {offsets.dtype} {list(offsets.shape)}"
        )
    values = offsets.tolist()
    if values != sorted(values):
        raise ValueError(f"{name} must be sorted in ascending order, got {offsets}")
    if len(values) < 2 or values[0] != 0 or values[-1] != points.shape[0]:
        raise ValueError(
            f"{name} must start at 0 and end at the point count, {len(points)}, got {offsets}"
        )
    if offsets.device != points.device or offsets.dtype != torch.int64:
        offsets = offsets.to(points.device, torch.int64)
    return offsets.contiguous()


def check_count(count: int, name: str) -> None:
    check_range(count, name, 1)


def check_widths(widths: Sequence[int], name: str, min_count: int = 1) -> None:
    if len(widths) < min_count or any(width < 1 for width in widths):
        raise ValueError(f"{name} needs {min_count} or more widths above 0, got {list(widths)}")


def check_labels(labels: Tensor, kind: str, count: int) -> None:
    if len(invalid := labels[(labels < 0) | (labels >= count)]):
        raise ValueError(f"a {kind} label is {int(invalid[0])}, but they run from 0 to {count - 1}")


def check_range(value: float, name: str, low: float, high: float = math.inf) -> None:
    if not low <= value <= high:
        limits = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise ValueError(f"{name} must be {limits}, got {value}")


def check_choice(value: object, name: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_positive(value: float, name: str) -> None:
    if not value > 0:
        raise ValueError(f"{name} must be above 0, got {value}")


def to_full_precision(tensor: Tensor) -> Tensor:
    """Return `tensor` in float32, unless it is float64 already."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def disable_autocast(tensor: Tensor) -> torch.autocast:
    """Return a context in which products on `tensor`'s device keep their precision."""
    return torch.autocast(tensor.device.type, enabled=False)
