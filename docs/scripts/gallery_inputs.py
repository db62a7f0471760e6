"""The variables that the calls in gallery.yaml use."""

from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import nn

import lightning_pcaug as pcaug
from lightning_pcaug.data.scenes.synthetic import _generate_blocks
from lightning_pcaug.pictures import OWN_COLOUR, PARTNER_COLOUR

TRAINING_STEPS = 60
TILE_METRES = 45
SENSOR_HEIGHT_METRES = 12
MIXING_COLOURS = torch.tensor([OWN_COLOUR, PARTNER_COLOUR]) / 255
# By LAS classification code: car, ground, tree and building.
SCENE_COLOURS = {
    1: (0.2, 0.35, 0.75),
    2: (0.72, 0.68, 0.55),
    5: (0.25, 0.5, 0.25),
    6: (0.7, 0.3, 0.25),
}
SCENE_INTENSITIES = {1: 0.8, 2: 0.5, 5: 0.2, 6: 0.65}


def build_shape(class_name: str) -> pcaug.Clouds:
    """Return a batch of one built-in shape, with its label, parts and normals."""
    data = pcaug.SyntheticShapesDataModule(1, 0, parts=True, normals=True, num_points=2048)
    shapes = data.load_shapes()
    label = data.all_class_names.index(class_name)
    points = torch.from_numpy(shapes.points[[label]])
    parts = torch.from_numpy(shapes.parts[[label]]).long()
    return pcaug.Clouds(
        points[..., :3],
        per_cloud={"label": torch.tensor([label])},
        per_point={"parts": parts - parts.min(), "normal": points[..., 3:]},
    )


def build_pair(first: pcaug.Clouds, second: pcaug.Clouds) -> pcaug.Clouds:
    """Return both shapes, with colour channels that a mixer mixes together with the points."""
    xyz = torch.cat([first.points, second.points])
    points = torch.cat([xyz, MIXING_COLOURS[:, None].expand_as(xyz)], 2)
    labels = torch.cat([first.per_cloud["label"], second.per_cloud["label"]])
    return pcaug.Clouds(points, ("x", "y", "z", "red", "green", "blue"), {"label": labels})


def build_scene(seed: int) -> pcaug.Clouds:
    """Return a built-in aerial tile, whose origin is a sensor above its centre."""
    xyz, codes = map(np.concatenate, zip(*_generate_blocks(seed, TILE_METRES), strict=True))
    xyz -= (TILE_METRES / 2, TILE_METRES / 2, SENSOR_HEIGHT_METRES)
    fields = {
        "segment": torch.from_numpy(codes).long(),
        "colour": torch.tensor([SCENE_COLOURS[code] for code in codes]),
        "intensity": torch.tensor([[SCENE_INTENSITIES[code]] for code in codes]),
    }
    points, offsets = torch.from_numpy(xyz).float(), torch.tensor([0, len(xyz)])
    return pcaug.Clouds(points, per_point=fields, offsets=offsets, up_axis="z")


def tint_scene(scene: pcaug.Clouds, colour: torch.Tensor) -> pcaug.Clouds:
    """Return `scene` in `colour`, with pale ground and dark cars."""
    segment = scene.per_point["segment"][:, None]
    colours = torch.where(segment == 2, 0.6 + 0.4 * colour, colour)
    return scene.with_attribute("colour", torch.where(segment == 1, 0.5 * colour, colours))


def fit_module(module: pcaug.ClassificationModule) -> None:
    data = pcaug.SyntheticShapesDataModule(num_points=128, batch_size=16, val_fraction=0)
    trainer = Trainer(max_steps=TRAINING_STEPS, accelerator="cpu", barebones=True)
    trainer.fit(module, data)
    module.eval()


def build_classifier() -> nn.Module:
    return pcaug.DGCNN(8, k=10, widths=(16, 32), embedding=64, head_widths=(64,))


def build_namespace() -> dict[str, Any]:
    """Return the variables. `train` trains each class of generator once, and then reuses it."""
    trained_generators: dict[type, nn.Module] = {}

    def train_generator(generator: nn.Module) -> nn.Module:
        if type(generator) not in trained_generators:
            if isinstance(generator, pcaug.AdaptPointGenerator):
                discriminator = pcaug.Discriminator(widths=(16, 32, 128), head_widths=(64, 32, 15))
                fit_module(pcaug.AdaptPointModule(build_classifier(), generator, discriminator))
            else:
                optimizer = partial(torch.optim.Adam, lr=0.01)
                fit_module(
                    pcaug.AdversarialModule(
                        build_classifier(), generator, generator_optimizer=optimizer
                    )
                )
            trained_generators[type(generator)] = generator
        return trained_generators[type(generator)]

    torch.manual_seed(0)
    classifier = build_classifier()
    fit_module(pcaug.ClassificationModule(classifier))
    chair = build_shape("chair")
    pair = build_pair(chair, build_shape("torus"))
    tiles = [tint_scene(build_scene(seed), colour) for seed, colour in enumerate(MIXING_COLOURS)]
    return {
        "pcaug": pcaug,
        "chair": chair,
        "points": chair.points,
        "labels": chair.per_cloud["label"],
        "pair": pair,
        "saliency": pair.xyz[..., 1].clamp_min(0) ** 2,
        "scene": build_scene(0),
        "scenes": pcaug.concatenate_clouds(tiles),
        "classifier": classifier,
        "train": train_generator,
        "narrow": {"widths": (16, 32, 128), "displacement_widths": (32, 16)},
    }
