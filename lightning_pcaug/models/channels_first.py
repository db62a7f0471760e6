"""Adapts networks that were written for `[B, C, N]` tensors."""

from torch import Tensor, nn

from lightning_pcaug.models.outputs import get_logits
from lightning_pcaug.serialization.specification import Serializable


class ChannelsFirst(Serializable, nn.Module):
    """Wraps a network that takes `[B, C, N]` points, so that it takes `[B, N, C]`.

    Args:
        network: The network. It returns logits, a `Prediction`, or a tuple that starts with logits.
            Per-point logits of shape `[B, num_parts, N]` are transposed too.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> segmenter = pcaug.ChannelsFirst(torch.nn.Conv1d(3, 5, kernel_size=1))
        >>> segmenter(torch.rand(2, 100, 3)).shape
        torch.Size([2, 100, 5])
    """

    capture_safe = True

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, points: Tensor, *category: Tensor) -> Tensor:
        output = self.network(points.mT.contiguous(), *category)
        logits = output[0] if isinstance(output, tuple | list) else get_logits(output)
        return logits.mT if logits.ndim == 3 and logits.shape[2] == points.shape[1] else logits
