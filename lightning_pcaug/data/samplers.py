"""The order of a split's shapes in each process and epoch."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from torch.utils.data import DistributedSampler

from lightning_pcaug.data.batching import SplitDataset


@dataclass
class PassCounter:
    """The number of passes started over a training split, by samplers with no epoch set."""

    count: int = 0


# Both samplers extend DistributedSampler because Lightning replaces any other kind with one
# that pads the shards with repeats.


class TrainingSampler(DistributedSampler[int]):
    """Equal shards of an order that depends only on the seed and the epoch.

    The order holds each shape once or, if ``balanced``, each class equally often. Until
    `set_epoch` is called, each pass takes the next epoch from ``passes``, which a datamodule's
    loaders share. The seed is that of ``seed_everything``, or else ``default_seed``.
    """

    def __init__(
        self,
        split: SplitDataset,
        trainer: Trainer | None,
        default_seed: int,
        balanced: bool,
        passes: PassCounter,
    ) -> None:
        seed = int(os.environ.get("PL_GLOBAL_SEED", default_seed))
        super().__init__(split, *_get_shard(split, "training", trainer), seed=seed, drop_last=True)
        self.labels, self.balanced = split.labels[split.rows].numpy(), balanced
        self._passes: PassCounter | None = passes
        if trainer is not None and not trainer.state.stopped:
            # Lightning cannot set the epoch of a wrapped loader, so count from its current one.
            # On resuming, trainer.current_epoch is still one behind.
            progress: Any = trainer.fit_loop.epoch_progress.current  # Its declared type is a base.
            self._passes = PassCounter(progress.processed)

    def set_epoch(self, epoch: int) -> None:
        """Use the order of ``epoch`` for every pass until the next call."""
        self.epoch, self._passes = epoch, None

    @property
    def epoch_seed(self) -> int:
        """The seed for this process's point subsets in the current epoch."""
        sequence = np.random.SeedSequence([self.seed, self.epoch, self.rank, 1])
        return int(sequence.generate_state(1)[0])

    def __iter__(self) -> Iterator[int]:
        if self._passes is not None:
            self.epoch = self._passes.count
            self._passes.count += 1
        # PyTorch seeds with seed + epoch, which gives seed 1 the orders of seed 0, an epoch early.
        rng = np.random.default_rng([self.seed, self.epoch])
        order = rng.permutation(len(self.labels))
        if self.balanced:
            classes = [order[self.labels[order] == label] for label in np.unique(self.labels)]
            class_size = -(-len(order) // len(classes))
            order = rng.permutation(np.concatenate([np.resize(c, class_size) for c in classes]))
        return iter(order[self.rank : self.total_size : self.num_replicas].tolist())


class EvaluationSampler(DistributedSampler[int]):
    """Shards in stored order that together hold each shape exactly once."""

    def __init__(self, split: SplitDataset, split_name: str, trainer: Trainer | None) -> None:
        super().__init__(split, *_get_shard(split, split_name, trainer), shuffle=False)
        self.shard = range(self.rank, len(split), self.num_replicas)

    def __iter__(self) -> Iterator[int]:
        return iter(self.shard)

    def __len__(self) -> int:
        return len(self.shard)


def _get_shard(dataset: SplitDataset, split_name: str, trainer: Trainer | None) -> tuple[int, int]:
    """Return the world size and this process's rank, if the split has shapes for every process."""
    world_size, rank = (1, 0) if trainer is None else (trainer.world_size, trainer.global_rank)
    minimum = 2 if split_name == "training" else 1  # Batch norm cannot train on a single shape.
    if len(dataset) < minimum * world_size:
        hint = "; add shapes, or set val_fraction to 0" if split_name == "validation" else ""
        raise ValueError(
            f"the {split_name} split has {len(dataset)} shape(s), and each of {world_size} "
            f"process(es) needs at least {minimum}{hint}"
        )
    return world_size, rank
