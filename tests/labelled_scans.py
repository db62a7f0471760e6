"""Scans made of horizontal layers with one label each, and a network that labels by height."""

from pathlib import Path

import laspy
import numpy as np
import torch
from torch import nn

import lightning_pcaug as pcaug
from tests.parts import build_trainer


def make_scan(seed, labels, point_count=120):
    """Return points, y up, and their labels. The layer of `labels[0]` is the lowest."""
    layers = np.arange(point_count) % len(labels)
    points = np.random.default_rng(seed).uniform(-1, 1, (point_count, 3))
    points[:, 1] = 4 * layers + points[:, 1] / 10
    return points.round(3), np.array(labels, object)[layers]


def write_csv(path, points, labels):
    rows = (
        ",".join(map(str, [*point, label])) for point, label in zip(points, labels, strict=True)
    )
    Path(path).write_text("\n".join(["x,y,z,label", *rows, ""]))


def write_las(path, points, labels):
    las = laspy.create(point_format=6, file_version="1.4")
    las.header.scales, las.header.offsets = [0.001] * 3, [500_000, 4_000_000, 0]
    las.header.system_identifier = "test scanner"
    las.x, las.y, las.z = (points[:, [0, 2, 1]] + las.header.offsets).T
    las.classification, las.gps_time = labels.astype("u1"), np.arange(len(points)) / 7
    las.write(path)


def write_scans(root, labels, suffix=".csv", seed=0, point_count=120):
    """Write four training scans, two validation scans and three test scans."""
    write = write_csv if suffix == ".csv" else write_las
    for split, count in ("train", 4), ("val", 2), ("test", 3):
        Path(root, split).mkdir(parents=True)
        for index in range(count):
            scan = make_scan([seed, count, index], labels, point_count)
            write(Path(root, split, f"{index}{suffix}"), *scan)
    return Path(root)


def create_data(root, **options):
    return pcaug.FolderDataModule(root, **{"part_labels": "label", "num_points": 24} | options)


class LayerNet(nn.Module):
    """Gives the points of each layer, from the lowest, the output listed in `outputs`."""

    def __init__(self, outputs: list[int], num_parts: int):
        super().__init__()
        self.outputs, self.bias = outputs, nn.Parameter(torch.zeros(num_parts))

    def forward(self, points):
        height = points[..., 1] - points[..., 1].amin(1, keepdim=True)
        layers = (height / height.amax(1, keepdim=True) * (len(self.outputs) - 1)).round().long()
        return 20 * torch.eye(len(self.bias))[torch.tensor(self.outputs)[layers]] + self.bias


def fit_layer_net(data, outputs, checkpoint=None, task=None, num_parts=None):
    network = LayerNet(outputs, num_parts or data.num_parts)
    module = pcaug.ClassificationModule(network, task=task or pcaug.Segmentation())
    fitter = build_trainer()
    fitter.fit(module, data)
    if checkpoint:
        fitter.save_checkpoint(checkpoint)
    return module


def load_layer_net(checkpoint, outputs, num_parts):
    network = LayerNet(outputs, num_parts)
    return pcaug.ClassificationModule.load_from_checkpoint(checkpoint, classifier=network)


def score_test_split(module, data, **options):
    return build_trainer(**options).test(module, data, verbose=False)[0]
