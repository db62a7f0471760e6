"""RS-CNN (Liu et al., Relation-Shape CNN, 2019), single scale."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_pcaug.models.classifier import Classifier, TwoLevelEncoder, build_head
from lightning_pcaug.models.norms import compute_edge_maximum
from lightning_pcaug.models.pointwise import Pointwise, PooledPointwise, linear
from lightning_pcaug.models.set_abstraction import choose_centres
from lightning_pcaug.ops.checks import to_full_precision
from lightning_pcaug.ops.edges import Edges
from lightning_pcaug.ops.neighbours import ball_query, gather_points

PUBLISHED_RADIUS = 0.23


class RelationShapeConv(nn.Module):
    """`max_j ReLU(BN(w_ij * f_j))` around each centre, then a point-wise layer.

    The weights w_ij come from the relation `[|d|, x_i, x_j, d]`, where d = x_j - x_i, and f_j is
    `[d, features_j]`, first lifted to `lift` channels if that is given.
    """

    capture_safe = True

    def __init__(
        self,
        centres: int,
        radius: float,
        k: int,
        in_channels: int,
        hidden: int,
        out_channels: int,
        lift: int | None = None,
    ) -> None:
        super().__init__()
        self.centres, self.radius, self.k = centres, radius, k
        width = lift or 3 + in_channels
        self.relation = Pointwise(10, hidden)
        self.weights = nn.Linear(hidden, width)
        self.lift = Pointwise(3 + in_channels, lift) if lift else None
        self.norm = nn.BatchNorm1d(width)
        self.output = Pointwise(width, out_channels)

    def find_neighbours(self, xyz: Tensor, ordered: bool, radius_scale: float = 1.0) -> Tensor:
        """Return `[B, M, 1 + k]` indices: a centre, then its ball, padded with the centre."""
        centre = choose_centres(xyz, self.centres, ordered)[..., None]
        centres = gather_points(xyz, centre[..., 0])
        ball = ball_query(xyz, centres, self.radius * radius_scale, self.k)
        first, rest = ball[..., :1], ball[..., 1:]
        return torch.cat([centre, first, rest.where(rest != first, centre)], 2)

    def forward(
        self, xyz: Tensor, features: Tensor | None, ordered: bool = False, radius_scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        neighbours = self.find_neighbours(xyz, ordered, radius_scale)
        grouped = gather_points(xyz, neighbours)
        centres = grouped[:, :, :1]
        offsets = grouped - centres
        relation = [offsets.norm(dim=3, keepdim=True), centres.expand_as(grouped), grouped, offsets]
        hidden = self.relation(torch.cat(relation, 3))
        weights = to_full_precision(linear(hidden, self.weights.weight, self.weights.bias))
        source = to_full_precision(xyz if features is None else torch.cat([xyz, features], 2))
        centre_term = F.pad(-centres[:, :, 0].to(source.dtype), (0, source.shape[2] - 3))
        edges = Edges(source, neighbours, weights, centre_term)
        if self.lift is not None:
            values = Edges(source, neighbours, own=centre_term).values().to(xyz.dtype)
            lifted = to_full_precision(self.lift(values)).flatten(1, 2)
            edge_indices = torch.arange(lifted.shape[1], device=xyz.device)
            edge_indices = edge_indices.view(neighbours.shape[1:])
            edges = Edges(lifted, edge_indices.expand_as(neighbours), weights)
        pooled = compute_edge_maximum(edges, self.norm, 0.0)
        return centres[:, :, 0], self.output(pooled.to(xyz.dtype))


class RSCNN(TwoLevelEncoder, Classifier):
    """The Relation-Shape CNN classifier, from `[B, N, in_channels]` points to class logits.

    This is the single-scale network. The default radii suit clouds of radius 1.

    Paper: Liu et al., 2019.

    Args:
        num_classes: The number of classes, which is the number of logits.
        in_channels: The number of channels of each point: 3 for xyz, 6 with normals.
        dropout: The dropout probability after both hidden layers of the head.
        centres: The number of points that each of the two stages keeps, or all if it receives
            fewer.
        radius: The ball radius of the first stage, in the unit of the coordinates. That of the
            second is proportional. By default 0.23, increased for fewer than 1024 points.
    """

    capture_safe = True

    def __init__(
        self,
        num_classes: int = 40,
        in_channels: int = 3,
        dropout: float = 0.5,
        centres: tuple[int, int] = (512, 128),
        radius: float | None = None,
    ) -> None:
        super().__init__(num_classes, in_channels)
        radius = self.resolve_radius(radius, PUBLISHED_RADIUS)
        coarse_radius = 0.32 * (radius / PUBLISHED_RADIUS)
        self.fine = RelationShapeConv(centres[0], radius, 48, in_channels - 3, 64, 128, lift=16)
        self.coarse = RelationShapeConv(centres[1], coarse_radius, 64, 128, 128, 512)
        self.encoder = PooledPointwise(515, 1024)
        self.feature_width = 1024
        self.head = build_head(self.feature_width, num_classes, dropout, biases=(False, False))
