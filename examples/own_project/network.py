"""A plain torch network."""

from torch import Tensor, nn


class MaxPoolNetwork(nn.Module):
    """Maps `[B, N, 3]` points to `[B, num_classes]` logits."""

    def __init__(self, num_classes: int = 3, width: int = 64) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(3, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        )
        self.head = nn.Linear(width, num_classes)

    def forward(self, points: Tensor) -> Tensor:
        return self.head(self.encoder(points).amax(dim=1))
