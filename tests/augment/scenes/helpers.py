from itertools import pairwise

import numpy as np
import torch
from torch.nn import functional as F

from lightning_pcaug import Clouds

COUNTS = (400, 0, 1, 250, 300, 0)
SURVEY_ORIGIN = (651_234.5, 6_861_234.25, 80.0)


def make_scenes(device="cpu", counts=COUNTS, up_axis="z", origin=None):
    """Return packed clouds whose field "row" is each point's row in this batch."""
    total = sum(counts)
    points = (torch.rand(total, 3) - 0.5) * torch.tensor([4, 3, 2])
    if origin is not None:
        points = points.double() + torch.tensor(origin, dtype=torch.float64)
    per_point = {
        "normal": F.normalize(torch.randn(total, 3)),
        "color": torch.rand(total, 3) * 0.5 + 0.25,
        "strength": torch.rand(total, 1) + 1,
        "segment": torch.randint(5, (total,)),
        "instance": torch.randint(-1, 4, (total,)),
        "row": torch.arange(total),
    }
    per_cloud = {"name": [f"scene {index}" for index in range(len(counts))]}
    offsets = np.cumsum([0, *counts])
    return Clouds(points, None, per_cloud, per_point, offsets, up_axis).to(device)


def split_scenes(clouds):
    """Return each cloud as a dict of NumPy arrays, with its coordinates under "xyz"."""
    clouds = clouds.to_packed()
    fields = {"xyz": clouds.points, **clouds.per_point}
    return [
        {name: values[begin:end].cpu().numpy() for name, values in fields.items()}
        for begin, end in pairwise(clouds.offsets.tolist())
    ]


def apply_by_scene(transform, clouds, min_points=0):
    """Return the input and output of each cloud that has at least `min_points`."""
    pairs = zip(split_scenes(clouds), split_scenes(transform(clouds)), strict=True)
    return [(before, after) for before, after in pairs if len(before["xyz"]) >= min_points]


def fit_affine(inputs, outputs, tolerance=1e-4):
    """Return the matrix and translation that map `inputs` to `outputs`, asserting that they do."""
    inputs, outputs = inputs.astype(float), outputs.astype(float)
    matrix = np.linalg.lstsq(inputs - inputs.mean(0), outputs - outputs.mean(0))[0]
    translation = outputs.mean(0) - inputs.mean(0) @ matrix
    np.testing.assert_allclose(inputs @ matrix + translation, outputs, rtol=0, atol=tolerance)
    return matrix, translation
