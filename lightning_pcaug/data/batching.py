"""One split of a data set as a view of its tensors, and the loader that gathers its batches."""

import copy
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_pcaug.data.loading.parallel import map_in_threads
from lightning_pcaug.data.preprocessing import Preprocessing
from lightning_pcaug.data.shapes import Shapes
from lightning_pcaug.data.splitting.rules import SplitRecord

if TYPE_CHECKING:
    from lightning_pcaug.data.base import PointCloudDataModule

# Points and labels, then any parts.
Batch = tuple[torch.Tensor, ...]


class SplitDataset(Dataset[Batch]):
    """The shapes at ``rows``, whose arrays are not copied. Items and batches are scaled.

    With ``pool_points``, a training batch has a random subset of each shape's points. An item,
    and any other batch, has the first ``num_points``.

    Attributes:
        preprocessing: That of the datamodule, when it created this split.
    """

    preprocessing: dict[str, Any] | None = None

    def __init__(
        self, shapes: Shapes, rows: np.ndarray, settings: Preprocessing, is_training: bool
    ) -> None:
        if settings.pool_points not in (None, shapes.points.shape[1]):
            raise ValueError(
                f"pool_points is {settings.pool_points}, but the shapes have "
                f"{shapes.points.shape[1]} points"
            )
        sample_size = settings.pool_points and settings.num_points
        self.subset_size = sample_size if is_training else None
        kept = None if is_training else sample_size
        self.points = _wrap_array(shapes.points[:, :kept])
        self.parts = None if shapes.parts is None else _wrap_array(shapes.parts[:, :kept])
        self.labels, self.rows = _wrap_array(shapes.labels), _wrap_array(rows)
        self.scaling = list(map(_wrap_array, settings.get_scaling(self.points.shape[2]) or ()))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Batch:
        row = int(self.rows[index])
        item = (
            self._scale_points(self.points[row, : self.subset_size].clone()),
            self.labels[row].clone(),
        )
        if self.parts is None:
            return item
        return *item, self.parts[row, : self.subset_size].to(torch.int64, copy=True)

    def to(self, device: torch.device) -> "SplitDataset":
        """Return this split on ``device``, to which only its own rows are copied."""
        if device == self.points.device:
            return self
        split = copy.copy(self)
        split.points = self.points[self.rows].to(device)
        split.labels = self.labels[self.rows].to(device)
        split.parts = None if self.parts is None else self.parts[self.rows].to(device)
        split.rows = torch.arange(len(self), device=device)
        split.scaling = [each.to(device) for each in self.scaling]
        return split

    def gather_rows(self, indices: torch.Tensor) -> Batch:
        """Return a copy of the stored values at ``indices [B]``, on this split's device."""
        rows = _take_rows(self.rows, indices)
        tensors = self.points, self.labels, self.parts
        return tuple(_take_rows(tensor, rows) for tensor in tensors if tensor is not None)

    def build_batch(self, gathered: Batch, rng: torch.Generator) -> Batch:
        """Return the batch for a result of `gather_rows`: its points subsampled and scaled."""
        points, labels, *parts = gathered
        if self.subset_size:
            keys = torch.rand(points.shape[:2], generator=rng, device=points.device)
            subset = keys.argsort(dim=1)[:, : self.subset_size]
            points = points.take_along_dim(subset[..., None], dim=1)
            parts = [each.gather(1, subset) for each in parts]
        return self._scale_points(points), labels, *(each.long() for each in parts)

    def _scale_points(self, points: torch.Tensor) -> torch.Tensor:
        return (points - self.scaling[0]) * self.scaling[1] if self.scaling else points


class BatchLoader(DataLoader[Batch]):
    """A loader that gathers each batch in one operation, from a copy of a split on ``device``.

    An epoch's order is copied to the device once, so no batch waits for the host. The
    ``num_workers`` workers are threads that gather rows in advance, which hides the disk latency
    of memory-mapped points. Unlike processes, they need no main guard and no copy of the data.

    Args:
        dataset: The split.
        device: Where the split is stored and batches are gathered.
        datamodule: The datamodule that created this loader.
        check_split: Raises if a split record has trained on these shapes; None for training.
        **kwargs: The arguments of `DataLoader`.
    """

    dataset: SplitDataset

    def __init__(
        self,
        dataset: SplitDataset,
        device: torch.device,
        datamodule: "PointCloudDataModule",
        check_split: Callable[[SplitRecord], None] | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(dataset, **kwargs)
        self.device = device
        self.datamodule = datamodule
        self.check_split = check_split

    def check_worker_number_rationality(self) -> None:
        """Omit torch's warning on the number of worker processes: these workers are threads."""

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        # As a generator, this draws the order at the first batch: after Lightning sets the epoch.
        assert self.batch_sampler is not None
        split, batches = self._device_split, list(self.batch_sampler)
        order = torch.from_numpy(np.concatenate(batches)).to(self.device, non_blocking=True)
        rng = torch.Generator(self.device).manual_seed(getattr(self.sampler, "epoch_seed", 0))
        batch_indices = order.split([len(batch) for batch in batches])
        for gathered in map_in_threads(split.gather_rows, batch_indices, self.num_workers):
            batch = split.build_batch(gathered, rng)
            # Pinning stays on this thread: on another, it would invalidate a CUDA graph capture.
            if self.pin_memory and torch.cuda.is_available():
                batch = tuple(each.pin_memory() for each in batch)
            yield batch

    @cached_property
    def _device_split(self) -> SplitDataset:
        return self.dataset.to(self.device)


def select_storage_device(
    dataset: SplitDataset, device: torch.device, num_workers: int
) -> torch.device:
    """Return ``device`` if it is a GPU with four times the split's size free, or else the CPU."""
    is_resident = (
        device.type == "cuda"
        and num_workers == 0
        and len(dataset) * dataset.points[0].nbytes < torch.cuda.mem_get_info(device)[0] / 4
    )
    return device if is_resident else torch.device("cpu")


def _wrap_array(array: np.ndarray) -> torch.Tensor:
    """Return a tensor that shares the array's memory, which may be a read-only mapping."""
    # Torch warns of read-only arrays. Batches are copies, so this one is never written.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(array)


def _take_rows(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    if tensor.is_cpu:
        # NumPy copies on this thread; torch would wake its pool, which stalls on a busy machine.
        return torch.from_numpy(tensor.numpy()[rows.numpy()])
    return tensor[rows]
