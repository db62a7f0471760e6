"""The labels of mixed clouds."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_pcaug.ops.checks import to_full_precision


class _Fields(NamedTuple):
    own: "Tensor | MixedLabels"
    partner: "Tensor | MixedLabels"
    weight: Tensor


class MixedLabels(_Fields):
    """The labels of mixed clouds: two classes for each cloud, and the weight of the second.

    Torch's `cross_entropy` and `nll_loss` accept this as a target, with all their options. For any
    other loss, `soft` returns probabilities. As for a tensor of B labels, `len` is B.

    Attributes:
        own: `[B]`, each cloud's own class index. After a second mixer, itself `MixedLabels`.
        partner: `[B]`, the class index of the cloud that it was mixed with. After a second mixer,
            itself `MixedLabels`.
        weight: `[B]`, the mixing weight of `partner`, from 0 to 1.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> labels = pcaug.MixedLabels(torch.tensor([0]), torch.tensor([2]), torch.tensor([0.25]))
        >>> labels.soft(num_classes=3)
        tensor([[0.7500, 0.0000, 0.2500]])
        >>> torch.nn.functional.cross_entropy(torch.zeros(1, 3), labels)
        tensor(1.0986)
    """

    __slots__ = ()

    @property
    def shape(self) -> torch.Size:
        """`[B]`, the shape of the labels before mixing."""
        return self.primary.shape

    @property
    def primary(self) -> Tensor:
        """`[B]`, each cloud's class before any mixing."""
        return self.own.primary if isinstance(self.own, MixedLabels) else self.own

    def soft(self, num_classes: int) -> Tensor:
        """Return the labels as `[B, num_classes]` probabilities.

        Args:
            num_classes: The number of classes.
        """
        classes, fractions = (
            torch.stack(column, 1) for column in zip(*_list_sources(self), strict=True)
        )
        probabilities = fractions.new_zeros(len(fractions), num_classes)
        return probabilities.scatter_add_(1, classes.long(), fractions)

    def size(self, dim: int | None = None) -> torch.Size | int:
        """Return `shape`, or one entry of it, as `Tensor.size` does.

        Args:
            dim: The index of the entry.
        """
        return self.shape if dim is None else self.shape[dim]

    def to(
        self,
        device: torch.device | torch.dtype | str | int | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
    ) -> "MixedLabels":
        """Return these labels on another device or in another dtype, as `Tensor.to` does.

        Args:
            device: The device. A dtype is accepted here too.
            dtype: The new type of the class indices. `weight` keeps its own.
            non_blocking: Whether the copy may be asynchronous.
        """
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        return MixedLabels(
            self.own.to(device, dtype, non_blocking),
            self.partner.to(device, dtype, non_blocking),
            self.weight.to(device, None, non_blocking),
        )

    def cpu(self) -> "MixedLabels":
        """Return these labels on the CPU."""
        return self.to("cpu")

    def cuda(
        self, device: torch.device | int | None = None, non_blocking: bool = False
    ) -> "MixedLabels":
        """Return these labels on a GPU.

        Args:
            device: The GPU. By default, the current one.
            non_blocking: Whether the copy may be asynchronous.
        """
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def long(self) -> "MixedLabels":
        """Return these labels with int64 class indices."""
        return self.to(torch.int64)

    def __len__(self) -> int:
        return len(self.weight)

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(
            "MixedLabels cannot be indexed or split: first convert them to a tensor, with "
            "labels.soft(num_classes) or labels.primary. Before indexing a PyG Batch or calling "
            "its to_data_list(), assign batch.y = batch.y.soft(num_classes)"
        )

    @classmethod
    def _make(cls, iterable: Iterable[Any]) -> Self:  # type: ignore[override]
        # `_replace` calls this, and the inherited method expects `len` to count the fields.
        return cls(*iterable)

    def __eq__(self, other: object) -> bool:
        raise TypeError(
            "MixedLabels hold two classes per cloud, so == is undefined. Compare with "
            "labels.primary, or with labels.soft(num_classes).argmax(1)"
        )

    def __ne__(self, other: object) -> bool:
        return not self == other

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Tensor:
        if function not in (F.cross_entropy, F.nll_loss):
            raise TypeError(
                f"{function.__name__} needs a tensor: pass labels.soft(num_classes) for "
                "probabilities, or labels.primary for each cloud's class before mixing"
            )
        return _compute_loss(function, *args, **(kwargs or {}))


def _list_sources(labels: MixedLabels) -> list[tuple[Tensor, Tensor]]:
    """Return `(classes, fraction)` for each source of a mix. The fractions sum to 1."""
    terms = []
    for source, fraction in (labels.own, 1 - labels.weight), (labels.partner, labels.weight):
        if isinstance(source, MixedLabels):
            terms += [(classes, fraction * inner) for classes, inner in _list_sources(source)]
        else:
            terms.append((source, fraction))
    return terms


def _compute_loss(
    loss_function: Callable[..., Tensor],
    logits: Tensor,
    labels: MixedLabels,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    **options: Any,
) -> Tensor:
    """Return torch's loss for class indices, with each source counted by its fraction.

    With soft labels torch would divide by the batch size, not by the sum of the class weights.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    losses, normalisers = [], []
    for classes, fraction in _list_sources(labels):
        classes = classes.long()
        loss = loss_function(
            logits, classes, weight, ignore_index=ignore_index, reduction="none", **options
        )
        losses.append(to_full_precision(loss) * fraction)
        is_counted = classes != ignore_index
        class_weight = 1 if weight is None else weight[classes * is_counted]
        normalisers.append(fraction * is_counted * class_weight)
    per_cloud = torch.stack(losses).sum(0)
    if reduction == "none":
        return per_cloud
    return per_cloud.sum() / (torch.stack(normalisers).sum() if reduction == "mean" else 1)
