"""The batch structure that every augmentation takes."""

from lightning_pcaug.structures.batching import concatenate_clouds, pack_padded, pad_packed
from lightning_pcaug.structures.clouds import IGNORED, Clouds, Selection
from lightning_pcaug.structures.labels import MixedLabels

__all__ = [
    "IGNORED",
    "Clouds",
    "MixedLabels",
    "Selection",
    "concatenate_clouds",
    "pack_padded",
    "pad_packed",
]
