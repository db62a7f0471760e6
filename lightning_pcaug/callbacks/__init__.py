"""Callbacks for W&B pictures and for a run's checkpoints."""

from lightning_pcaug.callbacks.checkpoints import BestCheckpoint, LastCheckpoint
from lightning_pcaug.callbacks.clouds import WandbClouds

__all__ = ["BestCheckpoint", "LastCheckpoint", "WandbClouds"]
