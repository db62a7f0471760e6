"""Reference implementations of the segmentation networks: see textbook.py."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F

from lightning_pcaug.models import Prediction
from lightning_pcaug.models.pointnet2 import MULTI_SCALE_FOR_PARTS, SINGLE_SCALE
from tests.models import textbook
from tests.models.textbook import EdgeConv, SetAbstraction, TNet, Unit, build_units, gather_rows


class Segmenter(nn.Module):
    def forward(self, points, category):
        return self.predict(points, category).logits

    def predict(self, points, category):
        logits, *rest = self.compute_outputs(points, F.one_hot(category, 16).to(points))
        return Prediction(logits.mT, *rest)


def concatenate_per_cloud(per_point, *per_cloud):
    size = per_point.shape[2]
    return torch.cat([per_point, *(x[..., None].expand(-1, -1, size) for x in per_cloud)], 1)


class PointNetSegmenter(Segmenter):
    def __init__(self):
        super().__init__()
        self.input_transform, self.local = TNet(3, 3), build_units(3, 64, 128, 128)
        self.feature_transform, self.middle = TNet(128, 128), Unit(128, 512)
        self.widest, self.joined = Unit(512, 2048, slope=1.0), Unit(4944, 256)
        self.head = nn.Sequential(*build_units(256, 256, 128), nn.Conv1d(128, 50, 1))

    def compute_outputs(self, points, category):
        levels = [(points @ self.input_transform(points.mT)).mT]
        for layer in self.local:
            levels.append(layer(levels[-1]))
        matrix = self.feature_transform(levels[-1])
        levels.append(self.middle((levels[-1].mT @ matrix).mT))
        levels.append(self.widest.norm(self.widest.linear(levels[-1])))
        pooled = levels[-1].max(2).values
        x = self.joined(concatenate_per_cloud(torch.cat(levels[1:], 1), pooled, category))
        error = matrix @ matrix.mT - torch.eye(128, device=x.device)
        return self.head(x), pooled, 0.001 * error.norm(dim=(1, 2)).mean()


def upsample(xyz, features, targets, squared=True):
    squares = (targets[:, :, None] - xyz[:, None]).square().sum(3)
    squares, index = squares.topk(min(3, xyz.shape[1]), largest=False)
    weights = 1 / ((squares if squared else squares.clamp_min(1e-40).sqrt()) + 1e-8)
    weights = weights / weights.sum(2, keepdim=True)
    return (gather_rows(features.mT, index) * weights[..., None]).sum(2).mT


class PointNet2Segmenter(Segmenter):
    def __init__(self, dropout=0.5, multi_scale=False, centres=(512, 128)):
        super().__init__()
        fine, coarse = MULTI_SCALE_FOR_PARTS if multi_scale else SINGLE_SCALE
        self.fine = SetAbstraction(centres[0], fine, 3)
        self.coarse = SetAbstraction(centres[1], coarse, self.fine.outputs)
        self.encoder = build_units(3 + self.coarse.outputs, 256, 512, 1024)
        self.coarse_joined = Unit(1536 if multi_scale else 1280, 256)
        self.to_coarse = build_units(256, 256)
        self.to_fine = build_units(576 if multi_scale else 384, 256, 128)
        self.points_joined = Unit(150, 128)
        self.to_points = build_units(128, 128) if multi_scale else build_units(128, 128, 128)
        self.head = nn.Sequential(Unit(128, 128), nn.Dropout(dropout), nn.Conv1d(128, 50, 1))

    def compute_outputs(self, points, category):
        fine_xyz, fine = self.fine(points, points)
        coarse_xyz, coarse = self.coarse(fine_xyz, fine)
        pooled = self.encoder(torch.cat([coarse_xyz, coarse], 2).mT).max(2).values
        x = self.to_coarse(self.coarse_joined(concatenate_per_cloud(coarse.mT, pooled)))
        x = self.to_fine(torch.cat([fine.mT, upsample(coarse_xyz, x, fine_xyz)], 1))
        x = torch.cat([points.mT, points.mT, upsample(fine_xyz, x, points)], 1)
        return self.head(
            self.to_points(self.points_joined(concatenate_per_cloud(x, category)))
        ), pooled


def build_leaky_unit(inputs, outputs, dims=1):
    return Unit(inputs, outputs, dims, 0.2, bias=False)


class DeepEdgeConv(EdgeConv):
    def __init__(self, inputs, hidden, outputs, k):
        super().__init__(inputs, hidden, k)
        self.second = build_leaky_unit(hidden, outputs, 2)

    def forward(self, x):
        return self.second(self.edges(x)).max(3).values


class DGCNNSegmenter(Segmenter):
    def __init__(self, dropout=0.5, k=40):
        super().__init__()
        self.input_transform = textbook.TNet(3, 3)
        self.input_transform.encoder = nn.Sequential(
            DeepEdgeConv(3, 64, 128, k), build_leaky_unit(128, 1024)
        )
        hidden = (build_leaky_unit(*step, 0) for step in pairwise([1024, 512, 256]))
        self.input_transform.hidden = nn.Sequential(*hidden)
        blocks = DeepEdgeConv(3, 64, 64, k), DeepEdgeConv(64, 64, 64, k), EdgeConv(64, 64, k)
        self.edges, self.embedding = nn.ModuleList(blocks), build_leaky_unit(192, 1024)
        self.category, self.joined = build_leaky_unit(16, 64, 0), build_leaky_unit(1280, 256)
        self.head = nn.Sequential(
            *(
                nn.Dropout(dropout),
                build_leaky_unit(256, 256),
                nn.Dropout(dropout),
                build_leaky_unit(256, 128),
            ),
            nn.Conv1d(128, 50, 1, bias=False),
        )

    def compute_outputs(self, points, category):
        levels = [(points @ self.input_transform(points.mT)).mT]
        for layer in self.edges:
            levels.append(layer(levels[-1]))
        local = torch.cat(levels[1:], 1)
        pooled = self.embedding(local).max(2).values
        return self.head(
            self.joined(concatenate_per_cloud(local, pooled, self.category(category)))
        ), pooled
