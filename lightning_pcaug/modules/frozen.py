"""A trained generator as an ordinary transform."""

from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from lightning_pcaug.augment import Clouds, Transform
from lightning_pcaug.augment.base import apply_augmentation, supports_packed
from lightning_pcaug.augment.draws import Rng
from lightning_pcaug.serialization.loading import load_generator


class FrozenGenerator(Transform):
    """Applies a trained generator as a transform, with its weights fixed and in evaluation mode.

    The checkpoints of a run that uses it contain the generator, so they load without the file
    `checkpoint`.

    Args:
        checkpoint: The path of an `AdversarialModule` checkpoint, from which the generator is
            loaded.
        generator: The generator network. It is required without `checkpoint`. With one, it receives
            the stored weights, and is needed only if the checkpoint cannot instantiate its class.
        trust: Whether to import and instantiate any class that the checkpoint names. This can run
            arbitrary code.

    Examples:
        >>> import lightning_pcaug as pcaug
        >>> generator = pcaug.EdgeConvGenerator(widths=(16, 32, 128))
        >>> frozen = pcaug.FrozenGenerator(generator=generator).train()
        >>> generator.training, any(weight.requires_grad for weight in frozen.parameters())
        (False, False)
    """

    capture_safe = True
    trusted_only_arguments = ("checkpoint", "trust")

    def __init__(
        self,
        checkpoint: str | Path | None = None,
        generator: nn.Module | None = None,
        trust: bool = False,
    ) -> None:
        super().__init__()
        if checkpoint is not None:
            generator = load_generator(checkpoint, generator, trust)
        if generator is None:
            raise ValueError("FrozenGenerator needs a checkpoint or a generator")
        self.generator = generator.requires_grad_(False).eval()

    def get_init_args(self) -> dict[str, Any]:
        return {"generator": self.generator}

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @supports_packed
    @torch.no_grad()
    def transform(self, clouds: Clouds, rng: Rng) -> Clouds:
        return apply_augmentation(self.generator, clouds, rng, preserves_point_order=True)
