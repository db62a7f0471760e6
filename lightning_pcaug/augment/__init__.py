"""Transforms, mixers and corruptions of point clouds, in plain PyTorch."""

from lightning_pcaug.augment import scenes
from lightning_pcaug.augment.affine import AffineMap, AffineTransform
from lightning_pcaug.augment.base import accepts_clouds, supports_packed
from lightning_pcaug.augment.compose import Compose
from lightning_pcaug.augment.corruptions import CORRUPTIONS, corrupt
from lightning_pcaug.augment.cutmix import PointCutMix
from lightning_pcaug.augment.joint import apply_jointly
from lightning_pcaug.augment.mixing import Mixer
from lightning_pcaug.augment.mixup import PointMixup, SageMix
from lightning_pcaug.augment.occlusion import Occlusion
from lightning_pcaug.augment.pairs import Pairs
from lightning_pcaug.augment.plans import Mixed, Plan
from lightning_pcaug.augment.pointwolf import PointWOLF
from lightning_pcaug.augment.rsmix import RSMix
from lightning_pcaug.augment.saliency import drop_salient_points, loss_gradient
from lightning_pcaug.augment.scenes import *  # noqa: F403
from lightning_pcaug.augment.selection import SelectionTransform
from lightning_pcaug.augment.sinpoint import SinPoint
from lightning_pcaug.augment.transform import CoordinateTransform, OrderPreserving, Transform
from lightning_pcaug.augment.transforms import (
    Jitter,
    PointDropout,
    RandomDeformation,
    RotateUp,
    Scale,
    ScaleAndShift,
    Shift,
    SmallRotation,
)
from lightning_pcaug.augment.warp import SmoothWarp
from lightning_pcaug.pictures import plot_clouds
from lightning_pcaug.structures import (
    IGNORED,
    Clouds,
    MixedLabels,
    Selection,
    concatenate_clouds,
    pack_padded,
    pad_packed,
)

__all__ = [
    "CORRUPTIONS",
    "IGNORED",
    "AffineMap",
    "AffineTransform",
    "Clouds",
    "Compose",
    "CoordinateTransform",
    "Jitter",
    "Mixed",
    "MixedLabels",
    "Mixer",
    "Occlusion",
    "OrderPreserving",
    "Pairs",
    "Plan",
    "PointCutMix",
    "PointDropout",
    "PointMixup",
    "PointWOLF",
    "RSMix",
    "RandomDeformation",
    "RotateUp",
    "SageMix",
    "Scale",
    "ScaleAndShift",
    "Selection",
    "SelectionTransform",
    "Shift",
    "SinPoint",
    "SmallRotation",
    "SmoothWarp",
    "Transform",
    "accepts_clouds",
    "apply_jointly",
    "concatenate_clouds",
    "corrupt",
    "drop_salient_points",
    "loss_gradient",
    "pack_padded",
    "pad_packed",
    "plot_clouds",
    "supports_packed",
]
__all__ += scenes.__all__
