"""Loads the model that prediction and export use, and its settings for preparing files."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

import torch

from lightning_pcaug.data.preprocessing import Preprocessing, Up
from lightning_pcaug.data.scenes.settings import ScenePreprocessing, is_scene_preprocessing
from lightning_pcaug.protocol import ModelAdapter, PointCloudModel
from lightning_pcaug.serialization.loading import load_module

ModelSource = str | Path | PointCloudModel
Paths = Sequence[str | Path] | str | Path


def get_default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def load_model(source: ModelSource, trust: bool, device: str | None = None) -> ModelAdapter:
    """Adapt a module, or load one from a checkpoint without its training-only components.

    A checkpoint is loaded onto `device`, by default a GPU if there is one.
    """
    if isinstance(source, str | PathLike):
        device = device or get_default_device()
        source = load_module(source, map_location=device, trust=trust, for_inference=True)
    return ModelAdapter(source)


def get_file_settings(
    model: ModelAdapter,
    up: Up | None,
    columns: Sequence[str] | None,
    input_scale: Mapping[str, float] | None,
    allow_out_of_range: bool,
) -> Preprocessing:
    """Return the model's training preprocessing, with these overrides for new files."""
    if model.preprocessing is None:
        raise ValueError(
            f"{type(model.module).__name__} has no `preprocessing`, so files cannot be prepared as "
            "its training data was. Give the datamodule a `preprocessing`, such as "
            "Preprocessing(num_points=1024, up='z').as_dict(); `pcaug fit` stores it in the "
            "checkpoint. In Python, set the module's .preprocessing and .class_names, and pass "
            "the module"
        )
    cls = ScenePreprocessing if is_scene_preprocessing(model.preprocessing) else Preprocessing
    return cls.for_files(model.preprocessing, up, columns, input_scale, allow_out_of_range)
