"""The transforms that the scene benchmark compares, in this library and in each importable peer."""

import importlib
import importlib.util
import runpy
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import torch

from lightning_pcaug import augment
from lightning_pcaug.augment import scenes

Steps = dict[str, Callable]

FIELDS = ["coord", "color", "normal", "segment", "instance"]
SWEEP_FIELDS = ["coord", "strength", "segment"]
THING_CLASSES = list(range(1, 9))
POINTCEPT_CONFIGS = {
    "indoor": "configs/scannet/semseg-pt-v3m1-0-base.py",
    "driving": "configs/semantic_kitti/semseg-pt-v2m2-0-base.py",
}


def load_pointcept() -> SimpleNamespace | None:
    """Load Pointcept's transforms alone: its `datasets` package imports compiled extensions."""
    if (specification := importlib.util.find_spec("pointcept")) is None:
        print("Pointcept is not on PYTHONPATH")
        return None
    root = Path(specification.submodule_search_locations[0]).parent
    try:
        return SimpleNamespace(
            root=root, **runpy.run_path(root / "pointcept/datasets/transform.py")
        )
    except ImportError as error:
        print(f"Pointcept cannot be imported: {error}")
        return None


def load_torch_pointcloud() -> SimpleNamespace | None:
    # It imports PyG 2.8, which decorates classes with a function that torch 2.16 has removed.
    if not hasattr(torch.jit, "script"):
        torch.jit.script = lambda definition: definition
    try:
        return importlib.import_module("torch_pointcloud.transforms")
    except ImportError as error:
        print(f"torch-pointcloud cannot be imported: {error}")
        return None


def build_pointcept_pipeline(pointcept: SimpleNamespace, preset: str) -> Callable:
    """Return Pointcept's training pipeline, without `ToTensor` and the slow `Collect`."""
    steps = runpy.run_path(pointcept.root / POINTCEPT_CONFIGS[preset])["data"]["train"]["transform"]
    return pointcept.Compose([x for x in steps if x["type"] not in ("ToTensor", "Collect")])


def build_our_steps(point_count: int) -> Steps:
    colour = {"p": 1.0, "max_value": 255.0}
    return {
        "centre": scenes.Centre(),
        "rotate": scenes.RandomAxisRotation(),
        "tilt about the box centre": scenes.RandomAxisRotation("x", 0.05, "box"),
        "scale": augment.Scale(0.9, 1.1),
        "flip": scenes.RandomFlip(p=1.0),
        "jitter": augment.Jitter(0.005, 0.02),
        "elastic distortion": scenes.ElasticDistortion(p=1.0),
        "grid sample": scenes.GridSample(0.02, return_grid_coord=True),
        "sphere crop": scenes.SphereCrop(point_count // 2),
        "box crop": scenes.BoxCrop([0.2, 0.2, -1], [99, 99, 1]),
        "dropout": scenes.RandomDropout(0.2),
        "shuffle": scenes.ShufflePoints(),
        "auto contrast": scenes.ChromaticAutoContrast(**colour),
        "colour translation": scenes.ChromaticTranslation(**colour),
        "colour noise": scenes.ChromaticJitter(0.05, **colour),
        "brightness, contrast, saturation": scenes.RandomColourJitter(**colour),
        "hue and saturation": scenes.HueSaturationTranslation(),
        "greyscale": scenes.RandomGrayscale(p=1.0),
        "colour dropout": scenes.AttributeDropout("colour", 0.2, p=1.0),
        "normalise colour": scenes.NormaliseColour(),
    }


def build_pointcept_steps(peer: SimpleNamespace, point_count: int) -> Steps:
    return {
        "centre": peer.CenterShift(),
        "rotate": peer.RandomRotate(center=[0, 0, 0], p=1),
        "tilt about the box centre": peer.RandomRotate([-1 / 64, 1 / 64], axis="x", p=1),
        "scale": peer.RandomScale([0.9, 1.1]),
        "flip": peer.RandomFlip(p=1),
        "jitter": peer.RandomJitter(0.005, 0.02),
        "elastic distortion": lambda data: peer.ElasticDistortion.elastic_distortion(
            peer.ElasticDistortion.elastic_distortion(data["coord"], 0.2, 0.4), 0.8, 1.6
        ),
        "grid sample": peer.GridSample(0.02, return_grid_coord=True),
        "sphere crop": peer.SphereCrop(point_count // 2),
        "dropout": peer.RandomDropout(0.2, 1),
        "shuffle": peer.ShufflePoint(),
        "auto contrast": peer.ChromaticAutoContrast(p=1),
        "colour translation": peer.ChromaticTranslation(p=1),
        "colour noise": peer.ChromaticJitter(p=1, std=0.05),
        "brightness, contrast, saturation": peer.RandomColorJitter(0.4, 0.4, 0.2, p=1),
        "hue and saturation": peer.HueSaturationTranslation(),
        "greyscale": peer.RandomColorGrayScale(p=1),
        "colour dropout": peer.RandomDropColor(0.2, 1),
        "normalise colour": peer.NormalizeColor(),
    }


def build_torch_pointcloud_steps(peer: SimpleNamespace, point_count: int) -> Steps:
    colour = {"keys": "color", "int_color": True, "p": 1.0}
    box_mask = peer.BoxMask("coord", (0.2, 0.2, -1, 99, 99, 1), dst_keys="mask")
    centre = [peer.Shift("coord", "bbox", axes=[0, 1]), peer.Shift("coord", "min", axes=[2])]
    return {
        "centre": peer.Compose(centre),
        "rotate": peer.RandomRotate("coord", vector_keys="normal"),
        "tilt about the box centre": peer.RandomRotate(
            "coord", (-3, 3), axis=0, center="bbox", vector_keys="normal"
        ),
        "scale": peer.RandomScale("coord", (0.9, 1.1)),
        "flip": peer.RandomFlip(["coord", "normal"], p=1.0),
        "jitter": peer.RandomJitter("coord", 0.005, 0.02),
        "elastic distortion": peer.RandomElasticDistortion("coord", (0.2, 0.8), (0.4, 1.6)),
        "grid sample": peer.Voxelize(
            "coord", "first", 0.02, "fnv", "first", FIELDS[1:], None, "grid", random_first=True
        ),
        "sphere crop": peer.SphereCrop("coord", 1e3, point_count // 2, FIELDS, "random_point"),
        "box crop": peer.Compose([box_mask, peer.ApplyMask(FIELDS, "mask")]),
        "dropout": peer.RandomDropout(FIELDS, (0.2, 0.2)),
        "shuffle": peer.ShufflePoint(FIELDS),
        "auto contrast": peer.RandomColorAutoContrast(**colour),
        "colour translation": peer.RandomColorShift(**colour),
        "brightness, contrast, saturation": peer.RandomColorJitter(**colour),
        "greyscale": peer.RandomColorGrayScale(**colour),
        "normalise colour": peer.Divide("color", 255),
    }


def build_our_mixers() -> Steps:
    return {
        "Mix3D": scenes.Mix3D(p=1.0),
        "PolarMix": scenes.PolarMix(THING_CLASSES, swap_p=1.0),
        "LaserMix": scenes.LaserMix(),
    }


def build_torch_pointcloud_mixers(peer: SimpleNamespace) -> Steps:
    """Return functions of a list of scenes, which give as many scenes as our mixers do."""
    mix3d = peer.Mix3D(SWEEP_FIELDS)
    polar = peer.PolarMix(SWEEP_FIELDS, THING_CLASSES, swap_ratio=1.0, pos_key="coord")
    laser = peer.LaserMix(SWEEP_FIELDS, (3, 4, 5, 6), (-25.0, 3.0), pos_key="coord")
    return {
        "Mix3D": lambda batch: list(map(mix3d, batch[::2], batch[1::2])),
        "PolarMix": lambda batch: list(map(polar, batch, batch[1:] + batch[:1])),
        "LaserMix": lambda batch: list(map(laser, batch, batch[1:] + batch[:1])),
    }
