"""A reference implementation of PointNeXt-S: see textbook.py."""

import torch
from torch import nn
from torch.nn import functional as F

from lightning_pcaug.models import Prediction
from tests.models import textbook
from tests.models.textbook import Unit, ball_query, build_head, farthest_point_sample, gather_rows
from tests.models.textbook_parts import Segmenter, concatenate_per_cloud, upsample


def build_unbiased_unit(inputs, outputs, dims=1, slope=0.0):
    return Unit(inputs, outputs, dims, slope, bias=False)


class Block(nn.Module):
    def __init__(self, width, radius, layers):
        super().__init__()
        self.radius, self.first = radius, build_unbiased_unit(3 + width, width, 2)
        hidden = [build_unbiased_unit(width, width, 2) for _ in range(layers - 2)]
        self.rest = nn.Sequential(*hidden, build_unbiased_unit(width, 2 * width, 2, slope=1.0))
        self.skip = nn.Conv1d(width, 2 * width, 1)

    def forward(self, xyz, x):
        centre_indices = farthest_point_sample(xyz.detach(), xyz.shape[1] // 2)
        centres = gather_rows(xyz, centre_indices)
        ball = ball_query(xyz, centres, self.radius, 32)
        offsets = (gather_rows(xyz, ball) - centres[:, :, None]) / self.radius
        edges = torch.cat([offsets, gather_rows(x.mT, ball)], 3).permute(0, 3, 1, 2).contiguous()
        pooled = self.rest(self.first(edges)).max(3).values
        return centres, F.relu(pooled + self.skip(gather_rows(x.mT, centre_indices).mT))


def encode(network, points, height):
    above = points[..., 1:2] - points[..., 1:2].min(1, keepdim=True).values
    levels = [(points, network.stem(torch.cat([points, above], 2).mT if height else points.mT))]
    for block in network.blocks:
        levels.append(block(*levels[-1]))
    return levels


class PointNeXt(textbook.Classifier):
    def __init__(self, classes=40, dropout=0.5, height=False):
        super().__init__()
        self.height, self.stem = height, nn.Conv1d(3 + height, 32, 1)
        self.blocks = nn.ModuleList(Block(32 * 2**n, 0.15 * 1.5**n, 2) for n in range(4))
        self.encoder = nn.Sequential(build_unbiased_unit(515, 512), build_unbiased_unit(512, 512))
        self.head = build_head(512, classes, biases=(False, False), dropout=dropout)

    def predict(self, points):
        xyz, x = encode(self, points, self.height)[-1]
        features = self.encoder(torch.cat([xyz.mT, x], 1)).max(2).values
        return Prediction(self.head(features), features)


class PointNeXtSegmenter(Segmenter):
    def __init__(self, dropout=0.5):
        super().__init__()
        self.stem = nn.Conv1d(4, 32, 1)
        self.blocks = nn.ModuleList(Block(32 * 2**n, 0.1 * 2.5**n, 3) for n in range(4))
        self.summaries = nn.ModuleList([nn.Conv1d(256, 64, 1), nn.Conv1d(512, 128, 1)])
        self.upward = nn.ModuleList(
            nn.Sequential(build_unbiased_unit(3 * width, width), build_unbiased_unit(width, width))
            for width in (256, 128, 64)
        )
        self.points_joined = build_unbiased_unit(96 + 192 + 16, 32)
        self.to_points = build_unbiased_unit(32, 32)
        self.joined = build_unbiased_unit(96, 96)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Conv1d(96, 50, 1))

    def compute_outputs(self, points, category):
        levels = encode(self, points, height=True)
        maxima = [F.relu(self.summaries[n](levels[3 + n][1])).max(2).values for n in (0, 1)]
        xyz, x = levels[4]
        for block, (fine_xyz, fine) in zip(self.upward, levels[3:0:-1], strict=True):
            xyz, x = fine_xyz, block(torch.cat([fine, upsample(xyz, x, fine_xyz, False)], 1))
        x = torch.cat([levels[0][1], upsample(xyz, x, points, False)], 1)
        x = self.to_points(self.points_joined(concatenate_per_cloud(x, *maxima, category)))
        x = self.joined(concatenate_per_cloud(x, x.max(2).values, x.mean(2)))
        return self.head(x), torch.cat(maxima, 1)
