"""A network that classifies clouds as real or generated."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_pcaug.models.pointwise import apply_pooled_linear, linear
from lightning_pcaug.ops.checks import check_widths, disable_autocast
from lightning_pcaug.serialization.specification import Serializable


class SpectralLinear(nn.Linear):
    """A linear map divided by its greatest singular value, as a power iteration estimates it.

    Torch's own parametrization cannot be pickled, so it fails in spawned processes.
    """

    capture_safe = True
    direction: Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        self.register_buffer("direction", F.normalize(torch.randn(in_features), dim=0))
        for _ in range(15):
            self.normalise_weight()

    def normalise_weight(self) -> Tensor:
        """Return the normalised weight. In training mode, also store one power iteration."""
        with disable_autocast(self.weight):
            with torch.no_grad():
                left = F.normalize(self.weight @ self.direction, dim=0)
                right = F.normalize(left @ self.weight, dim=0)
                if self.training:
                    self.direction.copy_(right)
            return self.weight / (left @ self.weight @ right)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.normalise_weight(), self.bias)


class Discriminator(Serializable, nn.Module):
    """A network that tells real clouds from generated ones, for `AdaptPointModule`.

    It is a PointNet with spectral normalisation. It reads the xyz of `[B, N, C]` points, and
    returns `[B]` logits that are high for real clouds.

    Args:
        widths: The widths of the point-wise layers. The last is max-pooled over the points.
        head_widths: The widths of the head's hidden layers. The last has no activation.
        dropout: The dropout probability after each hidden layer of the head except the last.
    """

    capture_safe = True

    def __init__(
        self,
        widths: Sequence[int] = (64, 128, 1024),
        head_widths: Sequence[int] = (512, 256, 15),
        dropout: float = 0.4,
    ) -> None:
        super().__init__()
        check_widths(widths, "widths")
        check_widths(head_widths, "head_widths")
        *local, self.pooled = (SpectralLinear(*channels) for channels in pairwise([3, *widths]))
        *hidden, last = (
            SpectralLinear(*channels) for channels in pairwise([widths[-1], *head_widths])
        )
        self.local = nn.Sequential(*(x for layer in local for x in (layer, nn.ReLU())))
        self.head = nn.Sequential(
            *(x for layer in hidden for x in (layer, nn.ReLU(), nn.Dropout(dropout))),
            last,
            SpectralLinear(head_widths[-1], 1),
        )

    def forward(self, points: Tensor) -> Tensor:
        pooled = apply_pooled_linear(self.local(points[..., :3]), self.pooled.normalise_weight())
        return self.head((pooled + self.pooled.bias).relu())[:, 0]
