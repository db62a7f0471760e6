"""A sequence of augmentations."""

import textwrap
import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_pcaug.augment.base import apply_augmentation, reject_pyg_transform, supports_packed
from lightning_pcaug.augment.draws import Rng
from lightning_pcaug.augment.fusion import apply_fused, is_fusable
from lightning_pcaug.augment.mixing import Mixer
from lightning_pcaug.augment.transform import Transform
from lightning_pcaug.structures.adapters import Batch
from lightning_pcaug.structures.clouds import Axis, Clouds
from lightning_pcaug.structures.validation import validate_up_axis


class Compose(Transform):
    """Applies a sequence of transforms, mixers, generators and functions, in order.

    It takes any input that a `Transform` takes, and returns the same type. It returns only the
    batch, so with a mixer the labels must be one of the batch's fields: in `Clouds`, a dict or a
    PyG `Batch`.

    Args:
        transforms: The steps. A plain function or `nn.Module` receives a `[B, N, C]` tensor and
            returns one; if the input has per-point fields, wrap it in `OrderPreserving`.
        up_axis: The vertical axis for all steps: "x", "y" or "z". By default it is that of the
            input: `up_axis` for `Clouds`, "z" for a Pointcept dict, and otherwise "y".

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> augment = pcaug.Compose([pcaug.Centre(), pcaug.Scale(2.0, 2.0)], up_axis="z")
        >>> augment(torch.tensor([[1.0, 1.0, 5.0], [3.0, 3.0, 6.0]]))
        tensor([[-2., -2.,  0.],
                [ 2.,  2.,  2.]])

        With a mixer, class indices become `MixedLabels`, which `cross_entropy` accepts:

        >>> augment = pcaug.Compose([pcaug.RotateUp(), pcaug.PointCutMix()])
        >>> clouds = pcaug.Clouds(torch.rand(8, 256, 3), per_cloud={"label": torch.arange(8)})
        >>> isinstance(augment(clouds).per_cloud["label"], pcaug.MixedLabels)
        True
    """

    def __init__(self, transforms: Sequence[nn.Module] = (), up_axis: Axis | None = None) -> None:
        super().__init__()
        if callable(transforms) and not isinstance(transforms, Iterable):
            raise TypeError(
                f"transforms must be a list, as in Compose([first, second]), got {transforms!r}"
            )
        if up_axis is not None:
            validate_up_axis(up_axis)
        self.transforms: Sequence[Callable[..., Any]] = transforms
        self.up_axis = up_axis

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "transforms":
            value = tuple(value)
            for step in value:
                if isinstance(step, type) or not callable(step):
                    raise TypeError(f"transforms must be instances or functions, got {step!r}")
                reject_pyg_transform(step)
            # Only modules are registered, so adding a function does not rename any weight.
            self.networks = nn.ModuleList(step for step in value if isinstance(step, nn.Module))
        super().__setattr__(name, value)

    def get_init_args(self) -> dict[str, Any]:
        if type(self) is not Compose:
            return super().get_init_args()
        return {"transforms": list(self.transforms), "up_axis": self.up_axis}

    def __repr__(self) -> str:
        lines = [textwrap.indent(f"{step!r},", "  ") for step in self.transforms]
        steps = "\n".join(["[", *lines, "]"]) if lines else "[]"
        options = "" if self.up_axis is None else f", up_axis={self.up_axis!r}"
        return f"{type(self).__name__}({steps}{options})"

    @property
    def capture_safe(self) -> bool:
        """Whether every step is a module. Only a module can declare that it is capture-safe."""
        return len(self.networks) == len(self.transforms)

    def convert_input(self, data: Batch) -> tuple[Clouds, Callable[[Clouds], Any]]:
        conversion = super().convert_input(data)
        is_array_batch = isinstance(data, Tensor | np.ndarray) and data.ndim == 3
        if is_array_batch and any(isinstance(module, Mixer) for module in self.modules()):
            warnings.warn(
                "this Compose has a mixer, but a tensor or array holds no labels to mix. If the "
                "clouds have labels, pass Clouds(points, per_cloud={'label': labels}), or call "
                "the mixer separately, as mixer(points, labels)",
                stacklevel=2,
            )
        return conversion

    @supports_packed
    def transform(self, clouds: Clouds, rng: Rng) -> Clouds:
        if self.up_axis is not None:  # `forward` restores the up axis of the input.
            clouds = clouds.replace(up_axis=self.up_axis)
        # On small dense batches, multiplying the maps costs as much as applying them.
        if not clouds.is_packed:
            for step in self.transforms:
                clouds = apply_augmentation(step, clouds, rng)
            return clouds
        for can_fuse, steps in groupby(self.transforms, is_fusable):
            if can_fuse:
                clouds = apply_fused(list(steps), clouds, rng)  # type: ignore[arg-type]
            else:
                for step in steps:
                    clouds = apply_augmentation(step, clouds, rng).to_packed()
        return clouds
