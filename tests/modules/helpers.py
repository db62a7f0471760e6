"""Networks, callbacks and functions that the tests of the modules share."""

import torch
from lightning.pytorch import Callback, seed_everything
from torch import nn

import lightning_pcaug as pcaug
from tests.parts import TinyGenerator, TinyNet, build_loader, build_trainer

AUTOMATIC_MODULES = [pcaug.ClassificationModule, pcaug.CutMixModule]
MODULES = [*AUTOMATIC_MODULES, pcaug.AdversarialModule]


class FirstPoint(nn.Module):
    """The logits are the first point."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, points):
        return self.scale * points[:, 0]


class RegularisedNet(pcaug.Classifier):
    """A small network of the built-in kind, with a large regulariser."""

    def __init__(self, num_classes=4):
        super().__init__(num_classes, 3)
        self.local, self.head = nn.Linear(3, 8), nn.Linear(8, num_classes)

    def stages(self):
        return [self.apply_local]

    def apply_local(self, level):
        features = self.local(level.features)
        return pcaug.Level(level.xyz, features, 600 + features.square().mean())

    def pool(self, levels):
        return levels[-1].features.amax(1)


class LearningRateRecorder(Callback):
    def __init__(self):
        self.history = []

    def on_train_batch_start(self, trainer, *_):
        self.history.append([optimizer.param_groups[0]["lr"] for optimizer in trainer.optimizers])


def build_module(module_class, classifier=None, **options):
    if issubclass(module_class, pcaug.AdversarialModule):
        options = {"generator": TinyGenerator()} | options
    return module_class(classifier=TinyNet(8) if classifier is None else classifier, **options)


def build_small_dgcnn(num_classes=8):
    return pcaug.DGCNN(num_classes, k=4, widths=[8, 8], embedding=16, head_widths=[8])


def build_small_generator(**options):
    return pcaug.PointAugmentGenerator(widths=(8, 8, 16), displacement_widths=(8, 8), **options)


def fit_seeded(build, data=None, **options):
    seed_everything(0, verbose=False)
    module = build()
    build_trainer(**options).fit(module, data or build_loader())
    return module


def flatten_weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def get_training_loss(module):
    return module.trainer.callback_metrics["train/loss"]
