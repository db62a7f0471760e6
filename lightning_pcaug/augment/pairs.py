"""The input of `Mixer.mix`, and the contract for its result."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_pcaug import modes
from lightning_pcaug.augment.base import get_name
from lightning_pcaug.augment.draws import Rng
from lightning_pcaug.structures.layout import Layout, get_layout


@dataclass(frozen=True)
class Pairs:
    """The input of `Mixer.mix`: each cloud of a batch, with the partner to mix it with.

    It includes the clouds that will be left unmixed. If `mix` is decorated with `supports_packed`
    and the batch is packed, `[B, N]` below is `[T]`, and each partner is resampled to the size of
    its cloud.

    Attributes:
        a: `[B, N, C]` clouds. `mix` must not change them.
        b: `[B, N, C]` partners, reordered so that `b[k, i]` is the match of `a[k, i]`.
        index: `[B, N]`, the index that each point of `b` has in its own cloud.
        share: `[B]`, the intended mixing weight of the partner, from 0 to 1.
        fixed: Whether `share` is the caller's `weight`, and not a random draw.
        saliency: `[B, N]` scores for `a` and for `b`, if the mixer needs them.
        rng: The `torch.Generator` that `mix` should draw from, or None for torch's global one.
        offsets: The `[B + 1]` boundaries of packed clouds, or None if they are dense.
    """

    a: Tensor
    b: Tensor
    index: Tensor
    share: Tensor
    fixed: bool
    saliency: tuple[Tensor, Tensor] | None
    rng: Rng
    offsets: Tensor | None = None

    @property
    def layout(self) -> Layout:
        """Per-cloud operations that work on dense and packed pairs alike."""
        return get_layout(self.a, self.offsets)

    def reordered(self, index: Tensor) -> "Pairs":
        """Return these pairs with `b[k, index[k, i]]` as the counterpart of `a[k, i]`.

        Args:
            index: `[B, N]` indices of points of `b`. They may repeat.
        """
        take = self.layout.take
        saliency = self.saliency and (self.saliency[0], take(self.saliency[1], index))
        return replace(
            self, b=take(self.b, index), index=take(self.index, index), saliency=saliency
        )


def call_mix(mix: Callable[[Pairs], Any], pairs: Pairs) -> tuple[Tensor, Pairs | None]:
    """Return the validated per-point weights from `mix`, and its new pairs if it returned any."""
    if pairs.offsets is not None and not getattr(mix, "supports_packed", False):
        return _mix_each_pair(mix, pairs)
    old_a_version, old_b_version = _get_versions(pairs)
    result = mix(pairs)
    a_version, b_version = _get_versions(pairs)
    weights, new_pairs = (
        result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    )
    if not isinstance(weights, Tensor) or not isinstance(new_pairs, (Pairs, type(None))):
        raise TypeError(
            f"{get_name(mix)} must return a tensor of weights, or (weights, pairs), "
            f"got {type(result).__name__}"
        )
    is_a_replaced = new_pairs is not None and new_pairs.a is not pairs.a
    if is_a_replaced or a_version != old_a_version:
        raise ValueError(
            f"{get_name(mix)} changed pairs.a, but only pairs.b can be moved: apply a Transform "
            "before the mixer, or move pairs.b the opposite way"
        )
    if new_pairs is None and b_version != old_b_version:
        raise ValueError(f"{get_name(mix)} changed pairs.b, so it must return (weights, pairs)")
    if weights.shape == pairs.index.shape:
        return weights, new_pairs
    sizes = zip(reversed(weights.shape), reversed(pairs.index.shape), strict=False)
    if weights.ndim > pairs.index.ndim or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"{get_name(mix)} must return {list(pairs.index.shape)} weights, or [B, 1] for one "
            f"per cloud, got {list(weights.shape)}"
        )
    return weights.expand(pairs.index.shape), new_pairs


def check_weights(weights: Tensor, mixer_name: str) -> None:
    """Raise unless `weights` are in [0, 1]. On a GPU this is a device-side assertion."""
    if weights.dtype == torch.bool:
        return
    message = f"{mixer_name}.mix must return weights from 0 to 1"
    if not modes.can_read_without_sync(weights):
        # NaN passes: it comes from non-finite points, which the loss reports more clearly.
        torch._assert_async(~((weights < 0) | (weights > 1)).any(), message)
        return
    lowest, highest = weights.detach().aminmax()
    if not 0 <= float(lowest) <= float(highest) <= 1:
        raise ValueError(f"{message}, got values from {lowest:g} to {highest:g}")


def _get_versions(pairs: Pairs) -> list[int | None]:
    """Return autograd's counts of in-place changes to `a` and `b`, where it keeps them."""
    if torch.compiler.is_compiling():
        return [None, None]
    return [None if points.is_inference() else points._version for points in (pairs.a, pairs.b)]


def _mix_each_pair(mix: Callable[[Pairs], Any], pairs: Pairs) -> tuple[Tensor, Pairs | None]:
    """Call a `mix` of dense pairs on packed ones, one pair at a time."""
    assert pairs.offsets is not None
    boundaries = pairs.offsets.tolist()
    weights, partners, indices, is_moved = [], [], [], False
    for cloud, share in enumerate(pairs.share[:, None]):
        rows = None, slice(boundaries[cloud], boundaries[cloud + 1])
        if boundaries[cloud] == boundaries[cloud + 1]:
            continue
        saliency = pairs.saliency and (pairs.saliency[0][rows], pairs.saliency[1][rows])
        a, b, index = pairs.a[rows], pairs.b[rows], pairs.index[rows]
        pair = Pairs(a, b, index, share, pairs.fixed, saliency, pairs.rng)
        pair_weights, new_pair = call_mix(mix, pair)
        is_moved |= new_pair is not None
        weights.append(pair_weights[0])
        partners.append((new_pair or pair).b[0])
        indices.append((new_pair or pair).index[0])
    new_pairs = replace(pairs, b=torch.cat(partners), index=torch.cat(indices))
    return torch.cat(weights), new_pairs if is_moved else None
