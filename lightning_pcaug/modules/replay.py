"""Replay of earlier augmented clouds, which damps the oscillation of the two networks."""

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_pcaug.augment.draws import random_uniform
from lightning_pcaug.callbacks.cuda_graph.recording import list_tensors
from lightning_pcaug.tasks import Labels


class Replay(nn.Module):
    """A ring buffer of the latest augmented clouds and their labels, on their device."""

    capture_safe = True

    def __init__(self) -> None:
        super().__init__()
        self._storage: list[Tensor] = []
        self._added_count, self._batch_count = torch.zeros((), dtype=torch.int64), 0

    def clear(self) -> None:
        self._added_count.zero_()

    def mix_in(
        self, points: Tensor, labels: Labels, batch_count: int, fraction: float
    ) -> tuple[Tensor, Labels]:
        """Replace the last `fraction` of a batch by stored rows, once `batch_count` are stored."""
        replaced_count = int(fraction * len(points))
        if not (batch_count and replaced_count):
            return points, labels
        tensors = list_tensors((points, labels))
        if not self._is_compatible(tensors) or batch_count != self._batch_count:
            self._storage = [x.new_zeros(batch_count * len(x), *x.shape[1:]) for x in tensors]
            self._added_count = points.new_zeros((), dtype=torch.int64)
            self._batch_count = batch_count
        capacity = len(self._storage[0])
        rows = random_uniform((capacity,), None, points).argsort()[:replaced_count]
        is_full = self._added_count >= capacity
        stored_tensors = iter(self._storage)

        def replace_rows(new: Tensor) -> Tensor:
            replayed = next(stored_tensors)[rows].where(is_full, new[-replaced_count:])
            return torch.cat([new[:-replaced_count], replayed])

        return apply_to_collection((points, labels), Tensor, replace_rows)

    def add(self, points: Tensor, labels: Labels) -> None:
        if self._is_compatible(tensors := list_tensors((points, labels))):
            offsets = torch.arange(len(points), device=points.device)
            rows = (self._added_count + offsets) % len(self._storage[0])
            for new, stored in zip(tensors, self._storage, strict=True):
                stored[rows] = new.detach().to(stored.dtype)
            self._added_count += len(points)

    def _is_compatible(self, tensors: list[Tensor]) -> bool:
        """Return whether `tensors` have the shapes and device of the stored rows."""
        return len(tensors) == len(self._storage) and all(
            (new.shape[1:], new.device) == (old.shape[1:], old.device) and len(new) <= len(old)
            for new, old in zip(tensors, self._storage, strict=True)
        )
