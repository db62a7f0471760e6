"""Assignment of points to the cells of a regular grid that is anchored at the origin."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_pcaug.ops.native import extension, launch
from lightning_pcaug.ops.packed.backend import Rng, can_use_kernel, draw_seed, get_draw_options
from lightning_pcaug.ops.packed.indexing import get_cloud_index, repeat_per_point
from lightning_pcaug.ops.packed.values import get_bounds

MAX_AXIS_BITS = 31
MAX_KEY_BITS = 63


class CellKeys(NamedTuple):
    """Each point's cell, relative to its cloud's lowest cell along each axis.

    Attributes:
        keys: int64 `[T]`, with x in the highest bits and z in the lowest.
        bits: The number of bits of x, y and z.
    """

    keys: Tensor
    bits: tuple[int, int, int]


def get_cell_keys(xyz: Tensor, offsets: Tensor, grid_size: float) -> CellKeys:
    """Return the cells `floor(xyz / grid_size)`, computed in float64.

    Raises:
        ValueError: If a coordinate is not finite, or the cells do not fit in an int64 key.
    """
    xyz = xyz.detach()
    # CUDA multiplies by the reciprocal of a Python divisor, which moves points on cell boundaries.
    divisor = xyz.new_full((1,), grid_size, dtype=torch.float64)
    first_cell, last_cell = (torch.stack(get_bounds(xyz, offsets)) / divisor).floor()
    bits = _count_bits((last_cell - first_cell).amax(0).tolist(), len(first_cell), grid_size)
    _, y_bits, z_bits = bits
    if can_use_kernel(xyz):
        keys = offsets.new_empty(xyz.shape[0])
        launch(extension.get_cell_keys, xyz, offsets, grid_size, first_cell, y_bits, z_bits, keys)
        return CellKeys(keys, bits)
    cells = (xyz / divisor).floor_().sub_(repeat_per_point(first_cell, offsets, len(xyz)))
    x, y, z = cells.long().unbind(1)
    return CellKeys(z.add(y, alpha=2**z_bits).add_(x, alpha=2 ** (y_bits + z_bits)), bits)


def _count_bits(spans: list[float], cloud_count: int, grid_size: float) -> tuple[int, int, int]:
    if not all(map(math.isfinite, spans)):
        raise ValueError("grid sampling needs finite coordinates: remove points with NaN or inf")
    x_bits, y_bits, z_bits = bits = [int(span).bit_length() for span in spans]
    if max(bits) > MAX_AXIS_BITS or sum(bits) + cloud_count.bit_length() > MAX_KEY_BITS:
        shape = " x ".join(f"{span + 1:.3g}" for span in spans)
        raise ValueError(
            f"grid_size={grid_size} gives {shape} cells, too many to index in 64 bits: increase "
            "grid_size, or crop distant points first"
        )
    return x_bits, y_bits, z_bits


def unpack_cell_keys(keys: Tensor, bits: tuple[int, int, int]) -> Tensor:
    """Return the int64 `[T, 3]` cell coordinates of `keys`."""
    _, y_bits, z_bits = bits
    if can_use_kernel(keys):
        cells = keys.new_empty(keys.shape[0], 3)
        launch(extension.unpack_cell_keys, keys, y_bits, z_bits, cells)
        return cells
    x, y, z = keys >> (y_bits + z_bits), (keys >> z_bits) & (2**y_bits - 1), keys & (2**z_bits - 1)
    return torch.stack([x, y, z], 1)


def choose_per_cell(
    cells: CellKeys,
    offsets: Tensor,
    is_random: bool,
    rng: Rng,
    representatives: Tensor | None = None,
) -> Tensor:
    """Return the `[T]` mask of one point in each occupied cell: a uniform choice, or the first.

    If given, int64 `[T]` `representatives` receives the row chosen for each point's cell.
    """
    keys = cells.keys
    mask = torch.empty_like(keys, dtype=torch.bool)
    if can_use_kernel(keys):
        seed = draw_seed(rng) if is_random else 0
        launch(extension.choose_per_key, keys, offsets, is_random, seed, mask, representatives)
        return mask
    keys, order = keys.add(get_cloud_index(offsets, len(keys)), alpha=2 ** sum(cells.bits)).sort()
    cell_index = (keys != torch.cat([keys[:1], keys[:-1]])).cumsum(0)
    # A candidate is a random priority in the high 32 bits, and a row in the low ones.
    candidates = order
    if is_random:
        priorities = torch.randint(2**31, keys.shape, **get_draw_options(rng, keys.device))
        candidates = order.add(priorities, alpha=2**32)
    winners = torch.full_like(keys, 2**63 - 1).scatter_reduce_(0, cell_index, candidates, "amin")
    chosen_rows = winners[cell_index] & 0xFFFFFFFF
    if representatives is not None:
        representatives.scatter_(0, order, chosen_rows)
    return mask.scatter_(0, order, chosen_rows == order)
