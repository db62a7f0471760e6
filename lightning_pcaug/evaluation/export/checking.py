"""Compares an exported network with its module."""

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_pcaug.evaluation.export.formats import Network

ABSOLUTE_TOLERANCE = 1e-3
# Float32 cannot meet the absolute tolerance on logits in the thousands.
RELATIVE_TOLERANCE = 1e-5
TRACED_BATCH_SIZE = 2
CHECKED_BATCH_SIZES = (1, 3, 4)
MAX_PERTURBATIONS = 5
PERTURBATION_SCALE = 1e-4


def create_sample_clouds(num_points: int, in_channels: int) -> Tensor:
    """Return seeded ellipsoids and boxes in the unit ball, with noise in the channels after xyz."""
    rng, count = torch.Generator().manual_seed(0), sum(CHECKED_BATCH_SIZES)
    clouds = torch.randn(count, num_points, in_channels, generator=rng, dtype=torch.float32)
    xyz = clouds[..., :3]
    xyz[::2] = F.normalize(xyz[::2], dim=2)
    xyz[1::2] = F.normalize(xyz[1::2], torch.inf, dim=2) / 3**0.5
    xyz *= 0.3 + 0.7 * torch.rand(count, 1, 3, generator=rng)
    clouds[..., 3:] /= 2
    return clouds


def validate_forward(module: Network, points: Tensor, *inputs: Tensor) -> None:
    """Raise `ValueError` unless `module` maps the inputs to finite, deterministic logits."""
    try:
        logits = module(points.clone(), *inputs)
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"the module does not take {list(points.shape)} points ({error}). If it takes "
            "another shape, pass num_points or in_channels"
        ) from error
    if not logits.isfinite().all():
        raise ValueError("the module's own logits hold NaN or infinity")
    if not torch.allclose(logits, module(points.clone(), *inputs)):
        raise ValueError(
            "the module's logits differ between calls, so an export cannot be verified: "
            "make forward draw random numbers only if self.training"
        )


def compare_logits(
    module: Network, exported: Network, *inputs: Tensor, unit: float = 1.0
) -> tuple[float, int]:
    """Return the maximum difference in a logit, and the number of clouds that had a tie.

    If two neighbours are equidistant up to rounding, two runtimes may select different ones. A
    cloud that exceeds the tolerance is therefore perturbed and compared again, which removes a tie
    but not a defect. The absolute tolerance is in multiples of `unit`.

    Raises:
        ValueError: If a cloud exceeds the tolerance after every perturbation.
    """
    rng, max_difference, tie_count = torch.Generator().manual_seed(0), 0.0, 0
    for points, *extra_inputs in zip(*(x.split(CHECKED_BATCH_SIZES) for x in inputs), strict=True):
        difference, is_close = _compare_batch(module, exported, unit, points, *extra_inputs)
        tie_count += int((~is_close).sum())
        for _ in range(MAX_PERTURBATIONS):
            if is_close.all():
                break
            noise = torch.randn(points.shape, generator=rng, dtype=points.dtype)
            retry_difference, retry_is_close = _compare_batch(
                module, exported, unit, points + PERTURBATION_SCALE * noise, *extra_inputs
            )
            difference = difference.where(is_close, retry_difference)
            is_close |= retry_is_close
        if not is_close.all():
            raise ValueError(
                f"the exported logits differ from the module's by {difference.max():.3g} in a "
                f"batch of {len(points)}, and the tolerance is {ABSOLUTE_TOLERANCE * unit:.3g}. "
                "No file was written"
            )
        max_difference = max(max_difference, float(difference.max()))
    return max_difference, tie_count


def _compare_batch(
    module: Network, exported: Network, unit: float, points: Tensor, *inputs: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each cloud's maximum difference, and whether it is within the tolerance."""
    expected = module(points.clone(), *inputs)
    try:
        actual = exported(points, *inputs)
    except Exception as error:  # Each runtime has its own exception classes.
        raise ValueError(
            f"the export fails on a batch of {len(points)}, so no file was written: {error}"
        ) from error
    if actual.shape != expected.shape or expected.shape[:1] != points.shape[:1]:
        raise ValueError(
            f"for a batch of {len(points)}, the module returns {list(expected.shape)} logits and "
            f"the exported network {list(actual.shape)}: forward must keep the batch axis"
        )
    difference = (actual - expected).abs().flatten(1).amax(1)
    tolerance = RELATIVE_TOLERANCE * expected.abs().flatten(1).amax(1)
    return difference, difference <= tolerance.clamp_min(ABSOLUTE_TOLERANCE * unit)
