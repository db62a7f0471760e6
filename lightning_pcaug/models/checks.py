"""Checks on a network's output."""

from torch import Tensor


def check_finite_logits(logits: Tensor) -> None:
    """Raise `ValueError` if a logit is NaN or +infinity, or a row has no finite logit.

    A logit of -infinity, as for a masked class, is allowed.
    """
    if not logits.amax(-1).isfinite().all():
        raise ValueError(
            "the model's logits hold NaN or infinity, so its weights or the input are unusable: "
            "try an earlier checkpoint"
        )
