"""The input rules of `Clouds`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from lightning_pcaug.ops.checks import check_clouds
from lightning_pcaug.structures.fields import is_sequence
from lightning_pcaug.structures.labels import MixedLabels


def validate_up_axis(up_axis: str) -> None:
    if up_axis not in ("x", "y", "z"):
        raise ValueError(f"up_axis must be 'x', 'y' or 'z', got {up_axis!r}")


def validate_points(points: Tensor, channels: Sequence[str] | None, is_packed: bool) -> None:
    if not isinstance(points, Tensor):
        raise TypeError(f"points must be a torch.Tensor, not {type(points).__name__}")
    if is_packed:
        if points.ndim != 2 or points.shape[1] < 3 or not points.is_floating_point():
            raise ValueError(
                "with offsets, points must be floating-point [T, C] with xyz first, "
                f"got {points.dtype} {list(points.shape)}"
            )
    elif points.ndim == 2:
        raise ValueError(
            f"points must be [B, N, C], got {list(points.shape)}: pass offsets= for a packed "
            "batch (PyG's batch.ptr), or points[None] for a single cloud"
        )
    else:
        check_clouds(points, channel_count=None if channels is None else len(channels))
    if channels is not None and len(channels) != points.shape[-1]:
        raise ValueError(
            f"the channels are declared as {', '.join(channels)}, but the points have "
            f"{points.shape[-1]}: name each, as in channels=['x', 'y', 'z', 'intensity']"
        )


def validate_sample(points: Tensor, name: str, channels: Sequence[str] | None = None) -> None:
    """Raise unless the 2-D `points` are floating-point `[N, C]`, and do not look transposed."""
    point_count, width = points.shape
    if width < 3 or not points.is_floating_point():
        raise ValueError(
            f"{name} must be floating-point [N, C] with xyz first, got {points.dtype} "
            f"{list(points.shape)}"
        )
    if channels is None and 3 <= point_count <= 16 and width > max(point_count, 9):
        raise ValueError(
            f"{name} must be [N, C], got {list(points.shape)}: use {name}.T, or declare the "
            f"channels if there are {width}"
        )


def validate_fields(
    per_cloud: Mapping[str, Any],
    per_point: Mapping[str, Tensor],
    batch_size: int,
    points: Tensor,
) -> None:
    for name, values in per_cloud.items():
        if isinstance(values, MixedLabels):
            values = values.weight
        if isinstance(values, Tensor) and values.shape[:1] != (batch_size,):
            raise ValueError(f"{name} must be [{batch_size}, ...], got {list(values.shape)}")
        if not isinstance(values, Tensor) and is_sequence(values) and len(values) != batch_size:
            raise ValueError(f"{name} must have {batch_size} items, got {len(values)}")
    point_shape = points.shape[:-1]
    for name, values in per_point.items():
        if not isinstance(values, Tensor):
            raise TypeError(f"per-point field {name} must be a tensor, not {type(values).__name__}")
        if values.shape[: len(point_shape)] != point_shape:
            expected = ", ".join(map(str, point_shape))
            raise ValueError(f"{name} must be [{expected}, ...], got {list(values.shape)}")
