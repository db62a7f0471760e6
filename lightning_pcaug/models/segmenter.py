"""The base of the built-in segmenters: an encoder's stages, then a per-point decoder."""

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_pcaug import modes
from lightning_pcaug.annotations import quote_unresolved_annotations
from lightning_pcaug.internals import unwrap_compiled
from lightning_pcaug.models.channels_first import ChannelsFirst
from lightning_pcaug.models.classifier import Encoder, Level, sum_regularisers
from lightning_pcaug.models.outputs import Prediction
from lightning_pcaug.ops.checks import check_labels, check_range


class Segmenter(Encoder):
    """The base class of networks that label each point with a part.

    It maps `[B, N, in_channels]` points, and optionally each cloud's object category, to
    `[B, N, num_parts]` logits. A subclass implements `stages` and `decode`, and sets `head`.

    Args:
        num_parts: The number of part labels, which is the number of logits per point.
        num_categories: The number of object categories. Each cloud's category is the second
            argument of a call. 0 builds a network that takes only the points.
        in_channels: The number of channels of each point: 3 for xyz, 6 with normals.

    Attributes:
        head: Maps the per-point features from `decode` to logits.
    """

    head: nn.Module

    def __init__(self, num_parts: int, num_categories: int, in_channels: int) -> None:
        super().__init__(in_channels)
        if num_parts < 1:
            raise ValueError(
                f"num_parts is {num_parts}, as for data that has no part labels: a "
                "FolderDataModule needs part_labels, and the built-in solids parts=True"
            )
        check_range(num_categories, "num_categories", 0)
        self.num_categories = num_categories

    def decode(self, levels: Sequence[Level], category: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `[B, N, D]` features that the head reads, and `[B, F]` pooled features.

        Args:
            levels: The input and the output of every stage.
            category: `[B, num_categories]`: one-hot, or probabilities for mixed clouds.
        """
        raise NotImplementedError

    def forward(self, points: Tensor, category: Tensor | None = None) -> Tensor:
        """Return the `[B, N, num_parts]` logits.

        Args:
            points: The `[B, N, in_channels]` clouds.
            category: `[B]` category indices or `[B, num_categories]` probabilities. Required unless
                `num_categories` is 0.
        """
        return self.predict(points, category).logits

    def predict(self, points: Tensor, category: Tensor | None = None) -> Prediction:
        """Return the logits with the pooled features, and the regulariser if there is one.

        Args:
            points: The `[B, N, in_channels]` clouds.
            category: Each cloud's category, as for `forward`.
        """
        return self.finish(self.encode(points, depth=0), category)

    def finish(self, levels: Sequence[Level], category: Tensor | None = None) -> Prediction:
        """Run the remaining stages, the decoder and the head, and return the `Prediction`.

        Args:
            levels: The result of `encode`, which the caller may have modified.
            category: Each cloud's category, as for `forward`.
        """
        category = self._encode_category(category, levels[0].features)
        levels = self.run_stages(levels)
        per_point, pooled = self.decode(levels, category)
        return Prediction(self.head(per_point), pooled, sum_regularisers(levels))

    def _encode_category(self, category: Tensor | None, points: Tensor) -> Tensor:
        batch_size, category_count = points.shape[0], self.num_categories
        if category_count == 0:
            return points.new_zeros(batch_size, 0)
        if category is None:
            raise ValueError(
                f"{type(self).__name__} was built with num_categories={category_count}, so it "
                "needs each cloud's category after the points; num_categories=0 builds one that "
                "does not"
            )
        encoded = encode_category(category, category_count)
        if encoded.shape != (batch_size, category_count):
            raise ValueError(
                f"the category must be [{batch_size}] integers or [{batch_size}, {category_count}] "
                f"soft labels, got {category.dtype} {list(category.shape)}"
            )
        return encoded.to(points.dtype)


def to_one_hot(labels: Tensor, class_count: int) -> Tensor:
    """Return `[...]` indices as `[..., class_count]` rows, which are zero for an ignored index.

    Soft labels are returned unchanged.
    """
    if labels.is_floating_point():
        return labels
    return (labels[..., None] == torch.arange(class_count, device=labels.device)).float()


def encode_category(category: Tensor, category_count: int) -> Tensor:
    """Return `to_one_hot` of `[B]` categories, after checking their range if that needs no sync."""
    if not category.is_floating_point() and modes.can_read_without_sync(category):
        check_labels(category, "category", category_count)
    return to_one_hot(category, category_count)


def takes_category(network: nn.Module) -> bool:
    """Return whether `network` is given each cloud's category after the points.

    The documented rule: the second argument of `forward` is required, or is named `category`.
    """
    network = unwrap_compiled(network)
    if isinstance(network, ChannelsFirst):
        return takes_category(network.network)
    if isinstance(network, Segmenter):
        return network.num_categories > 0
    quote_unresolved_annotations(type(network))
    _, *parameters = inspect.signature(type(network).forward).parameters.values()
    if len(parameters) < 2:
        return False
    second = parameters[1]
    is_required = second.default is second.empty and second.kind is second.POSITIONAL_OR_KEYWORD
    return is_required or second.name == "category"
