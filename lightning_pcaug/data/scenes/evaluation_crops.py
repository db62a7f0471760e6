"""The batches that score each sampled point of a validation or test split once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lightning_pcaug.data.geometry import Geometry
from lightning_pcaug.data.labels import LabelSource
from lightning_pcaug.data.metadata import DataMetadata
from lightning_pcaug.data.scenes.crops import (
    Crop,
    gather_crops,
    iterate_core_batches,
    iterate_crop_batches,
)
from lightning_pcaug.data.scenes.settings import ScenePreprocessing
from lightning_pcaug.data.scenes.splitting import Region
from lightning_pcaug.structures.clouds import IGNORED


@dataclass(eq=False)
class EvaluationCrops:
    """A loader of ``(points, parts)`` in which only the core of each crop is labelled.

    Attributes:
        name: The split's name.
        split: Its regions. Each process takes whole ones.
        metadata: That of the datamodule.
        settings: How the scans were prepared, with the training split's statistics.
        labels: Where the files store their labels.
        rank: This process's index.
        world_size: The number of processes.
    """

    name: str
    split: Sequence[Region]
    metadata: DataMetadata
    settings: ScenePreprocessing
    labels: LabelSource
    rank: int
    world_size: int

    @property
    def regions(self) -> Sequence[Region]:
        """The regions of this process."""
        return self.split[self.rank :: self.world_size]

    def __len__(self) -> int:
        return max(self._batch_count, 1)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        point_count, channel_count = self.settings.cloud_shape
        for region, crops in self.iterate_batches():
            points = gather_crops(self.settings, region.scan, [crop.rows for crop in crops])
            yield torch.from_numpy(points), self.get_core_parts(region, crops)
        if not self.regions:  # A process without a batch would not join the metrics' reduction.
            points = np.random.default_rng(0).random((1, point_count, channel_count), np.float32)
            yield torch.from_numpy(points), torch.full((1, point_count), IGNORED)

    def iterate_batches(self) -> Iterator[tuple[Region, list[Crop]]]:
        """Yield the region and the crops of each batch."""
        for region in self.regions:
            for crops in iterate_crop_batches(region.scan, self.settings.num_points, region.start):
                yield region, crops

    def get_core_parts(self, region: Region, crops: Sequence[Crop]) -> Tensor:
        """Return the ``[B, N]`` labels of a batch."""
        parts = np.full((len(crops), self.settings.num_points), IGNORED)
        for row, crop in zip(parts, crops, strict=True):
            row[np.flatnonzero(crop.is_core)] = region.get_parts(crop.rows[crop.is_core])
        return torch.from_numpy(parts)

    def read_file(self, region: Region) -> Geometry:
        """Return the file's points, whose ``parts`` are indices into ``region.part_indices``."""
        selection = self.settings.column_selection
        return self.labels.read_labelled(region.source.file, selection)[0]

    @cached_property
    def _batch_count(self) -> int:
        return sum(
            1
            for region in self.regions
            for _ in iterate_core_batches(region.scan, self.settings.num_points, region.start)
        )
