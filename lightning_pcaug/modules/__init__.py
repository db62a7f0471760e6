"""The LightningModules, made to be subclassed."""

from lightning_pcaug.modules.adaptpoint import AdaptPointModule
from lightning_pcaug.modules.adversarial import AdversarialModule
from lightning_pcaug.modules.classification import ClassificationModule
from lightning_pcaug.modules.cutmix import CutMixModule
from lightning_pcaug.modules.frozen import FrozenGenerator
from lightning_pcaug.serialization.fine_tuning import TransferReport, init_from
from lightning_pcaug.serialization.loading import load_module

__all__ = [
    "AdaptPointModule",
    "AdversarialModule",
    "ClassificationModule",
    "CutMixModule",
    "FrozenGenerator",
    "TransferReport",
    "init_from",
    "load_module",
]
