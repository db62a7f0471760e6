"""Transforms and mixers for scenes: large clouds of unequal sizes, usually in packed batches."""

from lightning_pcaug.augment.scenes.affine import (
    Centre,
    RandomAxisRotation,
    RandomFlip,
    RandomRotation,
)
from lightning_pcaug.augment.scenes.attributes import AttributeDropout, IntensityJitter
from lightning_pcaug.augment.scenes.choice import RandomApply, RandomChoice
from lightning_pcaug.augment.scenes.colour import (
    ChromaticAutoContrast,
    ChromaticJitter,
    ChromaticTranslation,
    HueSaturationTranslation,
    NormaliseColour,
    RandomColourJitter,
    RandomGrayscale,
)
from lightning_pcaug.augment.scenes.elastic import ElasticDistortion
from lightning_pcaug.augment.scenes.mixers import LaserMix, Mix3D, PolarMix
from lightning_pcaug.augment.scenes.presets import build_augmentation
from lightning_pcaug.augment.scenes.selection import (
    BlockCrop,
    BoxCrop,
    GridSample,
    RandomDropout,
    ShufflePoints,
    SphereCrop,
)

__all__ = [
    "AttributeDropout",
    "BlockCrop",
    "BoxCrop",
    "Centre",
    "ChromaticAutoContrast",
    "ChromaticJitter",
    "ChromaticTranslation",
    "ElasticDistortion",
    "GridSample",
    "HueSaturationTranslation",
    "IntensityJitter",
    "LaserMix",
    "Mix3D",
    "NormaliseColour",
    "PolarMix",
    "RandomApply",
    "RandomAxisRotation",
    "RandomChoice",
    "RandomColourJitter",
    "RandomDropout",
    "RandomFlip",
    "RandomGrayscale",
    "RandomRotation",
    "ShufflePoints",
    "SphereCrop",
    "build_augmentation",
]
