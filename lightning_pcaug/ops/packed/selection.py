"""Selection of a given number of rows in each cloud."""

import torch
from torch import Tensor

from lightning_pcaug.ops.native import extension, launch
from lightning_pcaug.ops.packed.backend import Rng, can_use_kernel, draw_seed, get_draw_options
from lightning_pcaug.ops.packed.indexing import get_cloud_index, select_masked


def mask_lowest(scores: Tensor, offsets: Tensor, counts: Tensor) -> Tensor:
    """Return the `[T]` mask of each cloud's `counts[b]` lowest `scores`, compared in float32.

    Ties go to the first rows. The kernel takes linear time; torch sorts.
    """
    scores = scores.float()
    mask = scores.new_empty(scores.shape, dtype=torch.bool)
    if can_use_kernel(scores):
        launch(extension.mask_lowest, scores, offsets, counts, mask)
        return mask
    cloud_index = get_cloud_index(offsets, len(scores))
    # With the magnitude of negative values inverted, a float's bits sort as the float does.
    bits = scores.view(torch.int32)
    ordered_bits = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    order = ordered_bits.add(cloud_index, alpha=2**32).argsort(stable=True)
    rows = torch.arange(len(scores), device=scores.device)
    return mask.scatter_(0, order, rows < (offsets[:-1] + counts)[cloud_index])


def select_lowest(scores: Tensor, offsets: Tensor, counts: Tensor) -> Tensor:
    """Return the sorted index of the rows that `mask_lowest` marks."""
    return select_masked(mask_lowest(scores, offsets, counts), offsets)[0]


def mask_random(offsets: Tensor, total: int, counts: Tensor, rng: Rng) -> Tensor:
    """Return a `[total]` mask of `counts[b]` uniformly chosen rows of each cloud."""
    if can_use_kernel(offsets):
        mask = offsets.new_empty(total, dtype=torch.bool)
        launch(extension.mask_random, offsets, counts, draw_seed(rng), mask)
        return mask
    return mask_lowest(torch.rand(total, **get_draw_options(rng, offsets.device)), offsets, counts)


def shuffle_rows(offsets: Tensor, total: int, rng: Rng) -> Tensor:
    """Return a `[total]` index that permutes the rows of each cloud uniformly."""
    if can_use_kernel(offsets):
        index = offsets.new_empty(total)
        launch(extension.shuffle_rows, offsets, draw_seed(rng), index)
        return index
    priorities = torch.randint(2**40, (total,), **get_draw_options(rng, offsets.device))
    return priorities.add(get_cloud_index(offsets, total), alpha=2**40).argsort()
