"""Part labels: where files store them, and how they map to dense indices."""

from lightning_pcaug.data.labels.mapping import PartMapping, parse_ignored_labels
from lightning_pcaug.data.labels.sources import Label, LabelledShape, LabelSource, find_valid_points

__all__ = [
    "Label",
    "LabelSource",
    "LabelledShape",
    "PartMapping",
    "find_valid_points",
    "parse_ignored_labels",
]
