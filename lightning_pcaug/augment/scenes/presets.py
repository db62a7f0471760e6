"""Builds the augmentation of a preset, without importing Lightning."""

from collections.abc import Sequence
from pathlib import Path

import yaml
from torch import nn

from lightning_pcaug.augment.compose import Compose
from lightning_pcaug.serialization.instantiation import instantiate

PRESET_DIRECTORY = Path(__file__).parents[2] / "configs"


def build_augmentation(name: str, channels: Sequence[str] | None = None) -> Compose:
    """Return a preset's transforms, mixer and generator, in that order, as one `Compose`.

    The result does not include what the preset's LightningModule does. A generator is untrained, a
    mixer mixes only the input points, and a mixer that needs saliency reads it from the per-point
    field "saliency".

    Args:
        name: A preset for scenes in metres with z up: "indoor" (with colours from 0 to 255),
            "driving" or "aerial". Or a preset of `pcaug fit` that has an augmentation, such as
            "robust" or "wolfmix".
        channels: The channel names to assume for plain tensors and arrays, such as
            `["x", "y", "z", "nx", "ny", "nz"]`.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> augment = pcaug.build_augmentation("aerial")
        >>> [type(step).__name__ for step in augment.transforms]
        ['Centre', 'RandomAxisRotation', 'Scale', 'RandomFlip', 'Jitter']
        >>> batch = {"coord": torch.rand(300, 3), "offset": torch.tensor([100, 300])}
        >>> augment(batch)["coord"].shape
        torch.Size([300, 3])
    """
    paths = {path.stem: path for path in sorted(PRESET_DIRECTORY.glob("*/*.yaml"))}
    specifications = _read_steps(paths[name]) if name in paths else None
    if specifications is None:
        choices = [choice for choice, path in paths.items() if _read_steps(path) is not None]
        raise ValueError(f"{name!r} is not a preset with an augmentation: use {', '.join(choices)}")
    steps = [instantiate(specification, nn.Module, name) for specification in specifications]
    augmentation = steps[0] if len(steps) == 1 and isinstance(steps[0], Compose) else Compose(steps)
    augmentation.channels = channels
    return augmentation


def _read_steps(path: Path) -> list[dict] | None:
    """Return the specifications of a preset's augmentations, or None if it does not set any."""
    arguments = yaml.safe_load(path.read_text()).get("model", {}).get("init_args", {})
    components = [arguments.get(key) for key in ("mixer", "generator")]
    steps = [component for component in components if component and "class_path" in component]
    if not steps and "transforms" not in arguments:
        return None
    return [*arguments.get("transforms", []), *steps]
