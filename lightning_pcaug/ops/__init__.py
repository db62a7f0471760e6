"""Geometry operations on batches of clouds. Only this package touches the compiled extension."""

from lightning_pcaug.ops.chamfer import chamfer_distance
from lightning_pcaug.ops.distances import emd, pairwise_emd
from lightning_pcaug.ops.matching import Matching, match
from lightning_pcaug.ops.native import build_report
from lightning_pcaug.ops.neighbours import ball_query, gather_points, knn
from lightning_pcaug.ops.sampling import farthest_point_sample

__all__ = [
    "Matching",
    "ball_query",
    "build_report",
    "chamfer_distance",
    "emd",
    "farthest_point_sample",
    "gather_points",
    "knn",
    "match",
    "pairwise_emd",
]
