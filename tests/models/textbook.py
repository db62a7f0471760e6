"""Reference implementations of the networks, with `[B, C, N]` convolutions as in their papers.

Parameters have the same names as in the fast networks, so `copy_weights` can match them.
"""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F

from lightning_pcaug.models import Prediction
from lightning_pcaug.models.pointnet2 import MULTI_SCALE, SINGLE_SCALE

LINEAR = {0: nn.Linear, 1: nn.Conv1d, 2: nn.Conv2d}


def copy_weights(fast, reference):
    shapes = {name: value.shape for name, value in reference.state_dict().items()}
    reference.load_state_dict({n: v.view(shapes[n]) for n, v in fast.state_dict().items()})
    return reference


def knn(x, k):
    """`x` is [B, C, N]."""
    squares = x.square().sum(1, keepdim=True)
    return (2 * x.mT @ x - squares - squares.mT).topk(min(k, x.shape[2])).indices


def gather_rows(values, index):
    return values[
        torch.arange(len(values), device=index.device).view(-1, *[1] * (index.ndim - 1)), index
    ]


def farthest_point_sample(xyz, count):
    nearest = torch.full_like(xyz[..., 0], torch.inf)
    indices = [torch.zeros(len(xyz), dtype=torch.int64, device=xyz.device)]
    for _ in range(min(count, xyz.shape[1]) - 1):
        nearest = nearest.minimum((xyz - gather_rows(xyz, indices[-1])[:, None]).square().sum(2))
        indices.append(nearest.argmax(1))
    return torch.stack(indices, 1)


def ball_query(xyz, centres, radius, k):
    size = xyz.shape[1]
    squares = (
        centres.square().sum(2)[..., None] - 2 * centres @ xyz.mT + xyz.square().sum(2)[:, None]
    )
    index = torch.arange(size, device=xyz.device).where(squares <= radius**2, size)
    index = index.sort().values[..., :k]
    return index.where(index < size, index[..., :1])


class Unit(nn.Module):
    def __init__(self, inputs, outputs, dims=1, slope=0.0, bias=True):
        super().__init__()
        self.linear = LINEAR[dims](inputs, outputs, *[1] * (dims > 0), bias=bias)
        self.norm = (nn.BatchNorm2d if dims == 2 else nn.BatchNorm1d)(outputs)
        self.slope = slope

    def forward(self, x):
        x = self.norm(self.linear(x))
        if self.slope == 1:
            return x
        return F.leaky_relu(x, self.slope) if self.slope else F.relu(x)


def build_units(*widths, dims=1):
    return nn.Sequential(*(Unit(*step, dims) for step in pairwise(widths)))


def build_head(inputs, classes, slope=0.0, biases=(True, True), dropout=0.5):
    first, second = Unit(inputs, 512, 0, slope, biases[0]), Unit(512, 256, 0, slope, biases[1])
    return nn.Sequential(
        first, nn.Dropout(dropout), second, nn.Dropout(dropout), nn.Linear(256, classes)
    )


class Classifier(nn.Module):
    def forward(self, points):
        return self.predict(points).logits


class TNet(nn.Module):
    def __init__(self, inputs, size):
        super().__init__()
        self.encoder = build_units(inputs, 64, 128, 1024)
        self.hidden = build_units(1024, 512, 256, dims=0)
        self.output, self.size = nn.Linear(256, size * size), size

    def forward(self, x):
        flat = self.output(self.hidden(self.encoder(x).max(2).values))
        return flat.view(-1, self.size, self.size) + torch.eye(self.size, device=x.device)


class PointNet(Classifier):
    def __init__(self, classes=40, dropout=0.3):
        super().__init__()
        self.input_transform, self.local = TNet(3, 3), build_units(3, 64, 64)
        self.feature_transform, self.encoder = TNet(64, 64), build_units(64, 64, 128, 1024)
        self.head = build_head(1024, classes, dropout=dropout)

    def predict(self, points):
        x = self.local((points @ self.input_transform(points.mT)).mT)
        matrix = self.feature_transform(x)
        features = self.encoder((x.mT @ matrix).mT).max(2).values
        error = matrix @ matrix.mT - torch.eye(64, device=x.device)
        return Prediction(self.head(features), features, 0.001 * error.norm(dim=(1, 2)).mean())


class EdgeConv(Unit):
    def __init__(self, inputs, outputs, k=20):
        super().__init__(2 * inputs, outputs, 2, 0.2, bias=False)
        self.k = k

    def forward(self, x, neighbours=None):
        return self.edges(x, neighbours).max(3).values

    def edges(self, x, neighbours=None):
        rows = x.mT.contiguous()
        others = gather_rows(rows, knn(x, self.k) if neighbours is None else neighbours)
        own = rows[:, :, None].expand_as(others)
        edges = torch.cat([others - own, own], 3).permute(0, 3, 1, 2).contiguous()
        return super().forward(edges)


class DGCNN(Classifier):
    def __init__(self, classes=40, dropout=0.5):
        super().__init__()
        self.edges = nn.ModuleList(EdgeConv(*step) for step in pairwise([3, 64, 64, 128, 256]))
        self.embedding = Unit(512, 1024, 1, 0.2, bias=False)
        self.head = build_head(2048, classes, 0.2, (False, True), dropout)

    def predict(self, points):
        levels = [points.mT]
        for layer in self.edges:
            levels.append(layer(levels[-1]))
        x = self.embedding(torch.cat(levels[1:], 1))
        features = torch.cat([x.max(2).values, x.mean(2)], 1)
        return Prediction(self.head(features), features)


class SmallDGCNN(Classifier):
    def __init__(self, classes):
        super().__init__()
        self.edges = nn.ModuleList(EdgeConv(*step, k=10) for step in pairwise([3, 32, 32, 64]))
        self.embedding = Unit(128, 384, 1, 0.2, bias=False)
        hidden = Unit(384, 256, 0, 0.2, bias=False)
        self.head = nn.Sequential(hidden, nn.Identity(), nn.Linear(256, classes))

    def forward(self, points):
        levels = [points.mT]
        for layer in self.edges:
            levels.append(layer(levels[-1]))
        return self.head(self.embedding(torch.cat(levels[1:], 1)).amax(2))


class Scale(nn.Module):
    def __init__(self, radius, k, widths, inputs):
        super().__init__()
        self.first, self.rest = Unit(3 + inputs, widths[0], 2), build_units(*widths, dims=2)
        self.radius, self.k = radius, k

    def forward(self, xyz, features, centres):
        index = ball_query(xyz, centres, self.radius, self.k)
        x = gather_rows(xyz, index) - centres[:, :, None]
        if features is not None:
            x = torch.cat([x, gather_rows(features, index)], 3)
        return self.rest(self.first(x.permute(0, 3, 2, 1))).max(2).values.mT


class SetAbstraction(nn.Module):
    def __init__(self, centres, scales, inputs=0):
        super().__init__()
        self.scales = nn.ModuleList(Scale(*scale, inputs) for scale in scales)
        self.centres, self.outputs = centres, sum(widths[-1] for *_, widths in scales)

    def forward(self, xyz, features=None):
        centres = gather_rows(xyz, farthest_point_sample(xyz.detach(), self.centres))
        return centres, torch.cat([scale(xyz, features, centres) for scale in self.scales], 2)


class TwoLevels(Classifier):
    def predict(self, points):
        features = self.encoder(torch.cat(self.coarse(*self.fine(points)), 2).mT).max(2).values
        return Prediction(self.head(features), features)


class PointNet2(TwoLevels):
    def __init__(self, classes=40, dropout=0.5, multi_scale=False, centres=(512, 128)):
        super().__init__()
        fine, coarse = MULTI_SCALE if multi_scale else SINGLE_SCALE
        self.fine = SetAbstraction(centres[0], fine)
        self.coarse = SetAbstraction(centres[1], coarse, self.fine.outputs)
        self.encoder = build_units(3 + self.coarse.outputs, 256, 512, 1024)
        self.head = build_head(1024, classes, dropout=dropout)


class RelationShapeConv(nn.Module):
    def __init__(self, centres, radius, k, inputs, hidden, outputs, lift=None):
        super().__init__()
        width = lift or 3 + inputs
        self.relation, self.weights = Unit(10, hidden, 2), nn.Conv2d(hidden, width, 1)
        self.lift = Unit(3 + inputs, lift, 2) if lift else nn.Identity()
        self.norm, self.output = nn.BatchNorm2d(width), Unit(width, outputs)
        self.centres, self.radius, self.k = centres, radius, k

    def forward(self, xyz, features=None):
        centre_indices = farthest_point_sample(xyz.detach(), self.centres)
        centres = gather_rows(xyz, centre_indices)
        ball = ball_query(xyz, centres, self.radius, self.k)
        padding = F.pad(ball[..., 1:] == ball[..., :1], (1, 0))
        index = torch.cat(
            [centre_indices[..., None], ball.where(~padding, centre_indices[..., None])], 2
        )
        grouped = gather_rows(xyz, index).permute(0, 3, 1, 2).contiguous()
        own = centres.mT[..., None].expand_as(grouped)
        x = grouped - own
        weights = self.weights(
            self.relation(torch.cat([x.norm(dim=1, keepdim=True), own, grouped, x], 1))
        )
        if features is not None:
            x = torch.cat([x, gather_rows(features, index).permute(0, 3, 1, 2)], 1)
        pooled = F.relu(self.norm(weights * self.lift(x))).max(3).values
        return centres, self.output(pooled).mT


class RSCNN(TwoLevels):
    def __init__(self, classes=40, dropout=0.5, centres=(512, 128)):
        super().__init__()
        self.fine = RelationShapeConv(centres[0], 0.23, 48, 0, 64, 128, lift=16)
        self.coarse = RelationShapeConv(centres[1], 0.32, 64, 128, 128, 512)
        self.encoder = Unit(515, 1024)
        self.head = build_head(1024, classes, 0, (False, False), dropout)


class Generator(nn.Module):
    """Computes M and D, then drops them, with the default bounds."""

    def __init__(self, edgeconv: bool):
        super().__init__()
        self.local = EdgeConv(3, 64) if edgeconv else build_units(3, 64, 64)
        self.encoder = nn.Sequential(
            EdgeConv(64, 128) if edgeconv else Unit(64, 128), Unit(128, 1024)
        )
        self.matrix_head = nn.Sequential(build_units(2048, 512, 256, dims=0), nn.Linear(256, 9))
        parts = {
            "first": Unit(1152, 1024),
            "hidden": build_units(1024, 512, 64),
            "output": nn.Conv1d(64, 3, 1),
        }
        self.displacement_head = nn.ModuleDict(parts)

    def forward(self, points, rng=None, parts=(True, True)):
        batch, size, _ = points.shape

        def draw_noise(*shape):
            return 0.02 * torch.randn(
                shape, generator=rng, device=rng.device if rng else points.device
            ).to(points)

        local = self.local(points.mT)
        summary = self.encoder(local).max(2).values
        change = self.matrix_head(torch.cat([summary, draw_noise(batch, 1024)], 1)).view(-1, 3, 3)
        x = torch.cat(
            [local, draw_noise(batch, size, 64).mT, summary[..., None].expand(-1, -1, size)], 1
        )
        for layer in self.displacement_head.values():
            x = layer(x)
        moved = points + points @ (0.25 * change.tanh()) if parts[0] else points
        moved = moved + 0.06 * x.mT.tanh() if parts[1] else moved
        return moved * (points.norm(dim=2).amax(1) / moved.norm(dim=2).amax(1)).view(-1, 1, 1)


class AdversarialStep:
    """PointAugment's two phases, each with its own passes over P and P'."""

    def __init__(self, module):
        self.module = module
        networks = module.generator, module.classifier
        self.optimizers = [
            torch.optim.Adam(network.parameters(), fused=True) for network in networks
        ]

    def __call__(self, points, labels, parts):
        module = self.module
        for phase, loss in enumerate((module.generator_loss, module.classifier_loss)):
            if phase == 0 and not any(parts):
                continue
            with torch.set_grad_enabled(phase == 0):
                generated = module.generator(points, parts=parts)
            predictions = map(module.classifier.predict, (points, generated))
            module.zero_grad()
            loss(*predictions, labels).backward()
            self.optimizers[phase].step()
