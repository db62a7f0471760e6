"""One-to-one matching of point clouds."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pcaug.ops.checks import check_clouds, check_range
from lightning_pcaug.ops.native import extension, launch, register_operator, select_kernel_device

MIN_TOLERANCE = 1e-4
MAX_POINTS = extension.MAX_POINTS


class Matching(NamedTuple):
    """The result of `match`.

    Attributes:
        index: `[B, N]` int64, a permutation for each cloud: `a[k, i]` is paired with
            `b[k, index[k, i]]`.
        distance: `[B, N]`, the distance of each pair, or its square with `squared=True`. Gradients
            reach both clouds.
        gap: `[B]`, a proven bound on the relative error, which is at most `tolerance`. With
            `cost = distance.mean(1)`, `cost <= (1 + gap) * optimum + 1e-6 * largest`, where
            `largest` is the greatest cost between any two points.
    """

    index: Tensor  # type: ignore[assignment]
    distance: Tensor
    gap: Tensor


def match(a: Tensor, b: Tensor, tolerance: float = 0.01, squared: bool = False) -> Matching:
    """Pair the points of two clouds one-to-one, at nearly the least total distance.

    Args:
        a: `[B, N, C]` clouds, with N up to 65,536. Only xyz, the first three channels, is used.
        b: Clouds with the same B and N, on the same device.
        tolerance: The largest relative excess of the total distance over the optimum; at least
            1e-4. Larger is faster.
        squared: Whether to minimise the sum of squared distances.

    Returns:
        The index of each point's match in `b`, the distances, and the proven error bound.

    Raises:
        ValueError: If a shape is wrong or a coordinate is not finite. On a GPU, coordinates are not
            checked, and such a pair gets NaN distances and a NaN gap.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> a = torch.tensor([[[0.0, 0.0, 0.0], [5.0, 0.0, 0.0]]])
        >>> b = torch.tensor([[[6.0, 0.0, 0.0], [0.0, 2.0, 0.0]]])
        >>> matching = pcaug.match(a, b)
        >>> matching.index, matching.distance
        (tensor([[1, 0]]), tensor([[2., 1.]]))
        >>> aligned = pcaug.gather_points(b, matching.index)  # b in the order of a.
    """
    a, b = prepare_coordinates(a, b, tolerance)
    if a.shape[:2] != b.shape[:2]:
        check_batches(a.shape[0], b.shape[0])
        raise ValueError(
            f"a one-to-one matching needs equal sizes, got {list(a.shape)} and {list(b.shape)}: "
            "subsample the larger clouds to the same N, e.g. with farthest_point_sample, "
            "or use emd, which takes unequal sizes"
        )
    return Matching(*solve_matching(a, b, tolerance, squared, crossed=False))


def prepare_coordinates(
    a: Tensor, b: Tensor, tolerance: float, a_is_packed: bool = False, b_is_packed: bool = False
) -> tuple[Tensor, Tensor]:
    """Validate the input of a matching or a transport, and return xyz in the solver's dtype."""
    _check_points(a, "a", a_is_packed)
    _check_points(b, "b", b_is_packed)
    check_range(tolerance, "tolerance", MIN_TOLERANCE)
    dtype = select_dtype(a, b)
    a, b = (x if (x.shape[-1], x.dtype) == (3, dtype) else x[..., :3].to(dtype) for x in (a, b))
    return a, b


def select_dtype(a: Tensor, b: Tensor) -> torch.dtype:
    """Return the dtype of the distances between `a` and `b`, which must be on one device."""
    if a.device != b.device:
        raise ValueError(f"a is on {a.device} and b on {b.device}: move them to one device")
    return torch.float64 if torch.float64 in (a.dtype, b.dtype) else torch.float32


def _check_points(points: Tensor, name: str, is_packed: bool) -> None:
    if not is_packed:
        check_clouds(points, name)
        check_point_count(points.shape[1])
    elif not isinstance(points, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(points).__name__}")
    elif points.ndim != 2 or points.shape[1] < 3 or not points.is_floating_point():
        raise ValueError(
            f"with {name}_offsets, {name} must be floating [T, C] points with xyz first, got "
            f"{points.dtype} {list(points.shape)}"
        )


def check_point_count(point_count: int) -> None:
    if point_count > MAX_POINTS:
        raise ValueError(
            f"a matching takes at most {MAX_POINTS} points per cloud, got {point_count}: "
            "subsample first, e.g. with farthest_point_sample"
        )


def count_clouds(points: Tensor, offsets: Tensor | None) -> int:
    return points.shape[0] if offsets is None else offsets.numel() - 1


def check_batches(a_count: int, b_count: int) -> None:
    if a_count != b_count:
        raise ValueError(
            f"a holds {a_count} clouds and b {b_count}: give both the same batch size, e.g. with "
            "expand, or compare each with each by pairwise_emd"
        )


def check_finite(a: Tensor, b: Tensor) -> None:
    for name, cloud in (("a", a), ("b", b)):
        if not cloud.isfinite().all():
            index = (~cloud.isfinite()).nonzero()[0].tolist()
            raise ValueError(
                f"coordinates must be finite, but {name}{index} is {cloud[*index]}"
            ) from None


def solve_matching(
    a: Tensor, b: Tensor, tolerance: float, squared: bool, crossed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Match validated coordinates. `crossed` pairs each of `a` with each of `b`, row by row."""
    return torch.ops.lightning_pcaug.match.default(a, b, float(tolerance), bool(squared), crossed)


def _allocate_outputs(
    a: Tensor, b: Tensor, _tolerance: float, _squared: bool, crossed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    shape = (a.shape[0] * b.shape[0] if crossed else a.shape[0], a.shape[1])
    return a.new_empty(shape, dtype=torch.int64), a.new_empty(shape), a.new_empty(shape[0])


def _run_solver(a: Tensor, b: Tensor, *options: Any) -> tuple[Tensor, ...]:
    input_device, device = a.device, select_kernel_device(a.device)
    if device != input_device:
        a, b = a.to(device), b.to(device)
    index, distance, gap = outputs = _allocate_outputs(a, b, *options)
    workspace = None
    if a.is_cuda:
        pair_bytes = extension.match_workspace(a.shape[1], device.index)
        workspace = a.new_empty(len(gap) * pair_bytes, dtype=torch.uint8)
    launch(extension.match, a, b, index, distance, gap, *options, workspace)
    if input_device.type != "cuda" and any(map(math.isnan, gap.tolist())):
        check_finite(a, b)
    return outputs if device == input_device else tuple(x.to(input_device) for x in outputs)


def _save_for_backward(
    ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]
) -> None:
    a, b, _, ctx.squared, ctx.crossed = inputs
    index, distance, gap = output
    ctx.mark_non_differentiable(gap)
    ctx.save_for_backward(a, b, index, distance)


def compute_cost_gradient(offset: Tensor, distance: Tensor, squared: bool) -> Tensor:
    """Return the gradient of `distance` by `offset`. Coincident points get the subgradient zero."""
    return 2 * offset if squared else offset / distance.where(distance != 0, 1)[..., None]


def _run_backward(ctx: Any, _index: Tensor, upstream: Tensor, _gap: Tensor) -> tuple[Any, ...]:
    a, b, index, distance = ctx.saved_tensors
    if ctx.crossed:
        grid = (len(a), len(b))
        index, distance, upstream = (x.unflatten(0, grid) for x in (index, distance, upstream))
        a, b = torch.broadcast_tensors(a[:, None], b)
    index = index[..., None].expand_as(a)
    offset = a - b.gather(-2, index)
    to_a = upstream[..., None] * compute_cost_gradient(offset, distance, ctx.squared)
    to_b = torch.zeros_like(to_a).scatter(-2, index, -to_a)
    if ctx.crossed:
        to_a, to_b = to_a.sum(1), to_b.sum(0)
    return to_a, to_b, None, None, None


register_operator(
    "match(Tensor a, Tensor b, float tolerance, bool squared, bool crossed)"
    " -> (Tensor, Tensor, Tensor)",
    _run_solver,
    _allocate_outputs,
    (_save_for_backward, _run_backward),
)
