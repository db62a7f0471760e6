"""Builds mixed scenes from segments: runs of points that each come from one source scene.

Segments are held as packed `Clouds`, so that each can have its own rotation and range of ids.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_pcaug.augment.draws import Rng, random_uniform
from lightning_pcaug.augment.scenes.selection import GRID_COORD
from lightning_pcaug.ops import packed
from lightning_pcaug.structures import Clouds, Selection

# The index of some rows of a packed batch, and their offsets.
Rows = tuple[Tensor, Tensor]


def sample_partners(clouds: Clouds, rng: Rng) -> tuple[Tensor, Tensor]:
    """Return each scene's `[B]` partner, and the inverse: the scene that receives its points.

    The partners form one random cycle, so a scene is its own partner only in a batch of one.
    """
    order = random_uniform((clouds.batch_size,), rng, clouds.points).argsort()
    partners = torch.empty_like(order).scatter_(0, order, order.roll(1))
    return partners, partners.argsort()


def assemble_segments(
    clouds: Clouds, kept: Rows, received: Sequence[Rows], partners: Tensor
) -> Clouds:
    """Return for each scene its own `kept` rows, then each of its partner's `received` rows."""
    indices, kept_offsets = [kept[0]], kept[1]
    starts, counts = [kept_offsets[:-1]], [kept_offsets.diff()]
    for index, offsets in received:
        starts.append(offsets[partners] + sum(map(len, indices)))
        counts.append(offsets.diff()[partners])
        indices.append(index)
    segment_starts, segment_counts = (torch.stack(x, 1).flatten() for x in (starts, counts))
    order = packed.expand_ranges(segment_starts, segment_counts)
    rows = packed.gather_rows(torch.cat(indices), order)
    return clouds.replace(per_cloud={}).select(Selection(rows, packed.get_offsets(segment_counts)))


def separate_instances(ids: Tensor, offsets: Tensor, first_segments: Tensor, ignore: int) -> Tensor:
    """Shift each segment's instance `ids` above those of the earlier segments of its scene.

    Negative ids and `ignore` are unchanged. Dtypes under 32 bits become int64, to avoid overflow.
    """
    if ids.numel() != len(ids):
        raise ValueError(f"instance ids must be one number per point, got {list(ids.shape)}")
    dtype = ids.dtype if ids.element_size() >= 4 else torch.int64
    values = ids.flatten().long()
    # With `ignore` inside every range, no shifted id can equal it.
    maxima = torch.segment_reduce(
        values.double(), "max", offsets=offsets, unsafe=True, initial=max(ignore, -1)
    )
    range_starts = packed.get_offsets(maxima.long() + 1)[:-1]
    segments = torch.arange(len(range_starts), device=ids.device)
    scenes = torch.bucketize(segments, first_segments, right=True) - 1
    shifts = packed.repeat_per_point(
        range_starts - range_starts[first_segments[scenes]], offsets, len(ids)
    )
    is_instance = (values >= 0) & (values != ignore)
    return (values + shifts * is_instance).to(dtype).view(ids.shape)


def join_segments(segments: Clouds, first_segments: Tensor, per_cloud: dict) -> Clouds:
    """Return the scenes that start at `first_segments`, without their sources' grid coordinates."""
    offsets = segments.get_offsets()
    return segments.replace(
        offsets=torch.cat([offsets[first_segments], offsets[-1:]]),
        per_cloud=per_cloud,
        per_point={name: x for name, x in segments.per_point.items() if name != GRID_COORD},
    )
