"""The earth mover's distance between clouds of any two sizes, and between sets of clouds."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_pcaug.ops import matching
from lightning_pcaug.ops.transport import compute_transport_cost

# Matched points per call of the solver: a bound on its outputs' memory, and the step of progress.
_POINTS_PER_CALL_ON_CPU = 2**20
_POINTS_PER_CALL_ON_GPU = 2**23
_PROGRESS_DELAY_SECONDS = 2.0


def emd(
    a: Tensor,
    b: Tensor,
    tolerance: float = 0.01,
    squared: bool = False,
    *,
    a_offsets: Tensor | Sequence[int] | None = None,
    b_offsets: Tensor | Sequence[int] | None = None,
) -> Tensor:
    """Return the `[B]` earth mover's distances (EMD) between corresponding clouds.

    Each cloud has a total mass of 1, spread equally over its points. The EMD is the least mean
    distance over which one cloud's mass must move to become the other's.

    For dense clouds of one size it is the mean of `match(a, b).distance`. Unequal sizes and packed
    clouds have the same error bound, but are solved on the CPU even if they are on a GPU. Gradients
    reach both clouds, with the assignment of mass treated as constant.

    Args:
        a: `[B, N, C]` clouds, or packed `[T, C]` points with `a_offsets`. A cloud has from 1 to
            65,536 points. Only xyz, the first three channels, is used.
        b: The same number of clouds, of any sizes, dense or packed, on the same device.
        tolerance: The largest relative excess of the result over the exact EMD; at least 1e-4.
            Larger is faster.
        squared: Whether the cost of moving is the squared distance.
        a_offsets: `[B + 1]`, from 0 to T: cloud i is `a[a_offsets[i] : a_offsets[i + 1]]`.
        b_offsets: The same for a packed `b`.

    Raises:
        ValueError: In the same cases as `match`, except for unequal sizes; or if offsets are
            invalid or a cloud is empty.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> a = torch.tensor([[[0.0, 0.0, 0.0]]])
        >>> b = torch.tensor([[[1.0, 0.0, 0.0], [3.0, 0.0, 0.0]]])
        >>> pcaug.emd(a, b)  # Half of the mass moves by 1, and half by 3.
        tensor([2.])
    """
    a, b = matching.prepare_coordinates(
        a, b, tolerance, a_offsets is not None, b_offsets is not None
    )
    a_bounds, b_bounds = _move_offsets_to_cpu(a_offsets), _move_offsets_to_cpu(b_offsets)
    matching.check_batches(matching.count_clouds(a, a_bounds), matching.count_clouds(b, b_bounds))
    if a.ndim == b.ndim == 3:
        return _compute_dense_costs(a, b, tolerance, squared, crossed=False)
    return compute_transport_cost(a, b, tolerance, squared, a_offsets=a_bounds, b_offsets=b_bounds)


def pairwise_emd(
    a: Tensor, b: Tensor, tolerance: float = 0.01, squared: bool = False, progress: bool = True
) -> Tensor:
    """Return the `[A, B]` matrix of `emd` between every cloud of `a` and every cloud of `b`.

    The matrix is computed in tiles, so memory beyond the result does not grow with A or B. If
    gradients are required, every pair's assignment is stored for the backward pass.

    Args:
        a: `[A, N, C]` clouds. Only xyz, the first three channels, is used.
        b: `[B, M, C]` clouds, on the same device.
        tolerance: The largest relative excess of each result over the exact EMD; at least 1e-4.
        squared: Whether the cost of moving is the squared distance.
        progress: Whether to show a progress bar after two seconds, if stderr is a terminal.
    """
    a, b = matching.prepare_coordinates(a, b, tolerance)
    solves_on_gpu = a.is_cuda and a.shape[1] == b.shape[1]
    if not solves_on_gpu:
        matching.check_finite(a, b)
    height, width = _choose_tile_shape(len(a), len(b), max(a.shape[1], b.shape[1]), solves_on_gpu)
    rows, columns = a.split(height), b.split(width)
    shows_progress = progress and len(rows) * len(columns) > 1
    tiles = []
    with tqdm(
        desc="EMD",
        total=len(a) * len(b),
        unit="pair",
        delay=_PROGRESS_DELAY_SECONDS,
        disable=None if shows_progress else True,  # None: unless stderr is a terminal.
    ) as bar:
        for row, column in itertools.product(rows, columns):
            costs = _compute_dense_costs(row, column, tolerance, squared, crossed=True)
            tiles.append(costs.view(len(row), len(column)))
            if solves_on_gpu and not bar.disable:
                torch.cuda.current_stream(a.device).synchronize()
            bar.update(len(costs))
    step = len(columns)
    return torch.cat([torch.cat(tiles[k : k + step], 1) for k in range(0, len(tiles), step)])


def _move_offsets_to_cpu(offsets: Tensor | Sequence[int] | None) -> Tensor | None:
    return None if offsets is None else torch.as_tensor(offsets, device="cpu")


def _compute_dense_costs(
    a: Tensor, b: Tensor, tolerance: float, squared: bool, crossed: bool
) -> Tensor:
    if a.shape[1] == b.shape[1]:
        return matching.solve_matching(a, b, tolerance, squared, crossed)[1].mean(1)
    return compute_transport_cost(a, b, tolerance, squared, crossed=crossed)


def _choose_tile_shape(
    row_count: int, column_count: int, point_count: int, on_gpu: bool
) -> tuple[int, int]:
    """Return the height and width of a nearly square tile with enough pairs to fill the device."""
    if on_gpu:
        pair_count = _POINTS_PER_CALL_ON_GPU // point_count
    else:
        pair_count = max(_POINTS_PER_CALL_ON_CPU // point_count, 4 * torch.get_num_threads())
    height = max(min(row_count, math.isqrt(pair_count)), 1)
    width = max(min(column_count, pair_count // height), 1)
    return pair_count // width, width
