"""The terms of the adversarial losses. L and L' are the losses of clean and augmented clouds."""

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_pcaug.ops.checks import to_full_precision


def compute_hardness_loss(clean: Tensor, augmented: Tensor, rho: Tensor, weight: float) -> Tensor:
    """Return the mean of `L' + weight * |1 - exp(L' - rho * L)|` over `[B]` losses.

    Only L' gets a gradient. Harder clouds are rewarded only when `weight` is above 1.
    """
    return (augmented + weight * compute_hardness_gap(clean, augmented, rho)).mean()


def compute_hardness_gap(clean: Tensor, augmented: Tensor, rho: Tensor | float) -> Tensor:
    """Return `|1 - exp(L' - rho * L)|`, which is 0 where L' = rho * L."""
    return torch.expm1((augmented - (rho * clean).detach()).clamp_max(10)).abs()


def compute_feature_loss(clean: Tensor, augmented: Tensor) -> Tensor:
    """Return the mean squared difference of `[B, F]` features."""
    return F.mse_loss(to_full_precision(augmented), to_full_precision(clean))
