"""Random training crops, and their mixing on the device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from lightning_pcaug.augment import LaserMix, PolarMix
from lightning_pcaug.augment.base import apply_augmentation
from lightning_pcaug.data.loading.parallel import map_in_threads
from lightning_pcaug.data.metadata import DataMetadata
from lightning_pcaug.data.scenes.crops import convert_to_input, gather_crops
from lightning_pcaug.data.scenes.settings import ScenePreprocessing
from lightning_pcaug.data.scenes.splitting import Region
from lightning_pcaug.ops import packed
from lightning_pcaug.structures.clouds import IGNORED, Clouds

# A crop's centre is one of this many uniformly drawn points, chosen by the weights of their parts.
_CANDIDATE_COUNT = 32

type CropBatch = tuple[Tensor, Tensor]


@dataclass(eq=False)
class TrainingCrops:
    """A loader of random crops; or with a mixer, of the packed `Clouds` that `mix_and_crop` takes.

    Each pass draws its seed from torch's generator, which the modules seed for each epoch.

    Attributes:
        regions: The training split.
        metadata: That of the datamodule.
        settings: How the scans were prepared, with the split's statistics.
        part_weights: ``[parts]``, the relative probability that a point is a crop's centre.
        part_fields: ``[parts]`` arrays, of which a mixer receives each point's entry as a field.
        mixer: The scene mixer, if there is one.
        batch_size: Crops in a batch.
        batch_count: Batches in a pass.
        rank: This process's index, which gives it other crops under the same seed.
        num_workers: Threads that prepare batches in advance.
    """

    regions: Sequence[Region]
    metadata: DataMetadata
    settings: ScenePreprocessing
    part_weights: np.ndarray
    part_fields: dict[str, np.ndarray]
    mixer: nn.Module | None
    batch_size: int
    batch_count: int
    rank: int
    num_workers: int

    def __post_init__(self) -> None:
        self._ends = np.cumsum([region.stop for region in self.regions])
        steps = self.mixer.modules() if self.mixer else ()
        self._needs_sweeps = any(isinstance(step, PolarMix | LaserMix) for step in steps)
        for region in self.regions if self._needs_sweeps else ():
            if not region.source.surrounds_origin:
                raise ValueError(
                    "PolarMix and LaserMix need sweeps with the sensor at the origin, but "
                    f"{region.source.file} does not surround its origin: use Mix3D"
                )

    def __len__(self) -> int:
        return self.batch_count

    def __iter__(self) -> Iterator[CropBatch | Clouds]:
        seed = int(torch.randint(2**62, ()))
        rngs = (np.random.default_rng([seed, self.rank, step]) for step in range(len(self)))
        yield from map_in_threads(self._build_batch, rngs, self.num_workers)

    def _build_batch(self, rng: np.random.Generator) -> CropBatch | Clouds:
        # Mix3D may merge every pair of crops.
        count = self.batch_size * (1 if self.mixer is None or self._needs_sweeps else 2)
        gather = self._gather_sweep if self._needs_sweeps else self._gather_crop
        samples = [gather(*self._draw_centre(rng)) for _ in range(count)]
        points, parts, centres = (np.concatenate(arrays) for arrays in zip(*samples, strict=True))
        if self.mixer is None:
            shape = count, self.settings.num_points
            return tuple(torch.from_numpy(x).unflatten(0, shape) for x in (points, parts))
        fields = {"parts": parts} | {
            name: np.where(parts == IGNORED, IGNORED, values[parts])
            for name, values in self.part_fields.items()
        }
        return Clouds(
            torch.from_numpy(points),
            self.settings.channels,
            per_cloud={"centre": torch.from_numpy(centres)},
            per_point={name: torch.from_numpy(values) for name, values in fields.items()},
            offsets=packed.get_offsets(torch.tensor([len(sample[0]) for sample in samples])),
        )

    def _draw_centre(self, rng: np.random.Generator) -> tuple[Region, int]:
        region = self.regions[self._ends.searchsorted(rng.integers(self._ends[-1]), "right")]
        rows = rng.integers(region.stop, size=_CANDIDATE_COUNT)
        parts = region.get_parts(rows)
        weights = np.where(parts == IGNORED, 1e-9, self.part_weights[parts])
        return region, int(rng.choice(rows, p=weights / weights.sum()))

    def _gather_crop(self, region: Region, centre_row: int) -> tuple[np.ndarray, ...]:
        """Return a centred crop's ``[N, C]`` points, ``[N]`` parts and ``[1, 3]`` centre."""
        scan, point_count = region.scan, self.settings.num_points
        rows = scan.find_nearest(scan.points[centre_row, :2], point_count)
        parts = np.full(point_count, IGNORED)
        parts[: len(rows)] = region.get_parts(rows)
        return gather_crops(self.settings, scan, [rows])[0], parts, np.zeros((1, 3), np.float32)

    def _gather_sweep(self, region: Region, centre_row: int) -> tuple[np.ndarray, ...]:
        """As `_gather_crop`, for all points of the region, with the sensor at the origin."""
        points = region.scan.points.copy()
        points[:, :3] += region.scan.origin
        points = convert_to_input(self.settings, points)
        return points, region.get_parts(np.arange(region.stop)), points[centre_row, None, :3]


def mix_and_crop(
    scenes: Clouds, mixer: nn.Module | None, batch_size: int, point_count: int
) -> CropBatch:
    """Mix a batch of `TrainingCrops`, and keep the points horizontally nearest to each centre."""
    if mixer is not None:
        scenes = apply_augmentation(mixer, scenes).to_packed()
    xyz, offsets = scenes.xyz.clone(), scenes.get_offsets()
    centres = scenes.per_cloud["centre"].clone()
    xyz[:, 1], centres[:, 1] = 0, 0
    counts = offsets.diff().clamp_max(point_count)
    rows = packed.select_lowest(
        packed.get_squared_distances(xyz, offsets, centres), offsets, counts
    )

    # A crop of fewer points repeats them, without their labels.
    starts, counts = packed.get_offsets(counts)[:-1][:batch_size, None], counts[:batch_size, None]
    indices = torch.arange(point_count, device=rows.device)
    rows = rows[(starts + indices % counts.clamp_min(1)).clamp_max(len(rows) - 1)]
    points, parts = scenes.points[rows], scenes.per_point["parts"][rows]
    points[..., :3] -= points[..., :3].mean(1, keepdim=True)
    return points, parts.masked_fill(indices >= counts, IGNORED)
