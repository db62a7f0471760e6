"""Mixing between a network's stages (manifold mixup)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lightning_pcaug.augment import Mixer, Plan
from lightning_pcaug.internals import unwrap_compiled
from lightning_pcaug.models import Classifier, Level


class StageMixing:
    """Mixes a batch's levels after `depth` stages, and never if `depth` is 0.

    Attributes:
        plan: How the batch was mixed, or None before that.
    """

    def __init__(self, mixer: Mixer, depth: int, mixer_options: Mapping[str, Any]) -> None:
        self.mixer, self.depth, self.mixer_options = mixer, depth, mixer_options
        self.plan: Plan | None = None

    @torch.compiler.disable
    def __call__(self, levels: list[Level]) -> list[Level]:
        if len(levels) != self.depth + 1:
            return levels
        xyz = levels[-1].xyz
        if self.plan is None:  # A second pass in the same step must agree with the same labels.
            self.plan = self.mixer.draw(xyz.detach(), **self.mixer_options)
        mixed = self.plan.apply(xyz)
        # A network may read all levels that share these points, as DGCNN's pooling does.
        return [
            Level(mixed, self.plan.carry(x.features), x.regulariser) if x.xyz is xyz else x
            for x in levels
        ]


def validate_stage_mixing(network: nn.Module, mixer: Mixer | None, depth: int) -> Classifier:
    """Return the uncompiled `network`. Raise unless `mixer` can mix after `depth` of its stages."""
    network = unwrap_compiled(network)
    if not isinstance(network, Classifier):
        raise ValueError(
            f"mix_depth mixes between the stages of a Classifier, and {type(network).__name__} is "
            "not one: leave it at 0 to mix the input (--config pointmixup)"
        )
    if depth > (stage_count := len(network.stages())):
        raise ValueError(
            f"mix_depth is {depth}, but {type(network).__name__} has {stage_count} stages"
        )
    if not isinstance(mixer, Mixer) or mixer.needs_saliency:
        raise ValueError("mix_depth needs a Mixer that works without saliency, such as PointMixup")
    return network
