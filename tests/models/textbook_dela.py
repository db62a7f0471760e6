"""A reference implementation of DeLA, on `[B, N, C]` rows as in its paper: see textbook.py."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F

from lightning_pcaug.models import Prediction
from tests.models import textbook
from tests.models.textbook import farthest_point_sample, gather_rows


def find_neighbours(xyz, queries, k):
    distances = torch.cdist(queries.detach(), xyz.detach())
    return distances.topk(min(k, xyz.shape[1]), largest=False).indices


def apply_to_rows(layer, x):
    return layer(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


class Unit(textbook.Unit):
    def __init__(self, inputs, outputs, slope=0.0):
        super().__init__(inputs, outputs, 0, slope, bias=False)

    def forward(self, x):
        return apply_to_rows(super().forward, x)


class NeighbourMaximum(Unit):
    def forward(self, x, neighbours, centre_indices=None):
        y = self.linear(x)
        own = y if centre_indices is None else gather_rows(y, centre_indices)
        return apply_to_rows(self.norm, gather_rows(y, neighbours).max(2).values - own)


class FeedForward(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.hidden, self.output = nn.Linear(width, 2 * width), Unit(2 * width, width, slope=1)

    def forward(self, x, _neighbours):
        return self.output(F.relu(self.hidden(x)))


class Block(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.layers = nn.ModuleList([FeedForward(width)])
        for index in range(depth):
            self.layers.append(NeighbourMaximum(width, width))
            if index % 2:
                self.layers.append(FeedForward(width))

    def forward(self, x, neighbours):
        for layer in self.layers:
            x = x + layer(x, neighbours)
        return x


class PositionEncoding(nn.Module):
    def __init__(self, inputs, hidden_widths, outputs):
        super().__init__()
        self.offset_statistics = nn.BatchNorm1d(1, affine=False)
        self.first = Unit(inputs, hidden_widths[0])
        self.hidden = nn.Sequential(*(Unit(*step) for step in pairwise(hidden_widths)))
        self.output = nn.Linear(hidden_widths[-1], outputs, bias=False)

    def forward(self, points, centres, neighbours, height=False):
        edges = gather_rows(points, neighbours)
        offsets = edges[..., :3] - centres[:, :, None]
        farthest, statistics = offsets[:, :, -1], self.offset_statistics
        statistics(farthest.reshape(1, 1, -1))
        deviation = farthest.std() if self.training else statistics.running_var.sqrt()
        channels = [offsets / deviation, edges[..., 3:]]
        if height:
            lowest = points[..., 1].amin(1)[:, None, None]
            channels.append((edges[..., 1] - lowest)[..., None] / (10 * deviation))
        return self.output(self.hidden(self.first(torch.cat(channels, 3)))).max(2).values


class FirstStage(nn.Module):
    def __init__(self, in_channels, width, depth, position_widths):
        super().__init__()
        self.position = PositionEncoding(in_channels + 1, position_widths, width)
        self.norm, self.block = nn.BatchNorm1d(width), Block(width, depth)


class LaterStage(nn.Module):
    def __init__(self, inputs, width, depth, position_widths, pooled_width):
        super().__init__()
        self.skip, self.pooling = Unit(inputs, width, slope=1), NeighbourMaximum(inputs, width)
        self.position = PositionEncoding(3, position_widths, pooled_width)
        self.projection, self.block = Unit(pooled_width, width, slope=1), Block(width, depth)


class Encoder(nn.Module):
    def __init__(self, in_channels, widths, depths, strides, k, position_widths):
        super().__init__()
        self.strides, self.k = strides, k
        self.blocks = nn.ModuleList(
            [FirstStage(in_channels, widths[0], depths[0], position_widths)]
        )
        for (inputs, width), depth in zip(pairwise(widths), depths[1:], strict=True):
            self.blocks.append(LaterStage(inputs, width, depth, position_widths, widths[0]))

    def forward(self, *inputs):
        return self.predict(*inputs).logits

    def encode(self, points):
        """Return each stage's xyz and features. Farthest points are sampled once."""
        first, xyz, is_ordered = self.blocks[0], points[..., :3], self.strides[0] > 1
        if is_ordered:
            xyz = gather_rows(
                xyz, farthest_point_sample(xyz.detach(), xyz.shape[1] // self.strides[0])
            )
        neighbours = find_neighbours(xyz, xyz, self.k)
        inputs = find_neighbours(points[..., :3], xyz, self.k) if is_ordered else neighbours
        x = apply_to_rows(first.norm, first.position(points, xyz, inputs, height=True))
        levels = [(xyz, first.block(x, neighbours))]
        for stage, stride in zip(self.blocks[1:], self.strides[1:], strict=True):
            xyz, x = levels[-1]
            count = xyz.shape[1] // stride
            if is_ordered:
                indices = torch.arange(count, device=x.device).expand(len(x), -1)
            else:
                indices, is_ordered = farthest_point_sample(xyz.detach(), count), True
            x = stage.skip(gather_rows(x, indices)) + stage.pooling(
                x, gather_rows(neighbours, indices), indices
            )
            xyz = gather_rows(xyz, indices)
            neighbours = find_neighbours(xyz, xyz, self.k)
            x = x + stage.projection(stage.position(xyz, xyz, neighbours))
            levels.append((xyz, stage.block(x, neighbours)))
        return levels


class DeLA(Encoder):
    def __init__(
        self,
        classes=40,
        in_channels=3,
        dropout=0.5,
        widths=(96, 192, 384),
        depths=(4, 4, 4),
        strides=(1, 4, 4),
        k=20,
        position_widths=(24, 48),
        embedding=2048,
        head_widths=(512, 256),
    ):
        super().__init__(in_channels, widths, depths, strides, k, position_widths)
        self.embedding, self.head = Unit(widths[-1], embedding), nn.Sequential()
        for step in pairwise([embedding, *head_widths]):
            self.head.extend([Unit(*step), nn.Dropout(dropout)])
        self.head.append(nn.Linear(head_widths[-1], classes))

    def predict(self, points):
        features = self.embedding(self.encode(points)[-1][1]).max(1).values
        return Prediction(self.head(features), features)


class DeLASegmenter(Encoder):
    def __init__(
        self,
        in_channels=3,
        widths=(96, 192, 320, 512),
        depths=(4, 4, 4, 4),
        stride=3,
        k=20,
        position_widths=(24, 48),
        head_width=320,
    ):
        strides = [1] + [stride] * (len(widths) - 1)
        super().__init__(in_channels, widths, depths, strides, k, position_widths)
        self.stage_norms = nn.ModuleList(map(nn.BatchNorm1d, widths))
        self.projections = nn.ModuleList(nn.Linear(w, head_width, bias=False) for w in widths)
        self.category = nn.Linear(16, head_width, bias=False)
        self.norm, self.head = nn.BatchNorm1d(head_width), nn.Linear(head_width, 50)

    def predict(self, points, category):
        levels = self.encode(points)
        x = self.category(F.one_hot(category, 16).to(points))[:, None]
        for index in reversed(range(len(levels))):
            xyz, features = levels[index]
            x = x + self.projections[index](apply_to_rows(self.stage_norms[index], features))
            if index:
                x = gather_rows(x, find_neighbours(xyz, levels[index - 1][0], 1)[..., 0])
        return Prediction(self.head(F.relu(apply_to_rows(self.norm, x))), levels[-1][1].amax(1))
