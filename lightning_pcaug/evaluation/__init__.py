"""Tools for a trained `PointCloudModel`: scores, robustness, prediction, export and previews."""

from lightning_pcaug.corruption_error import mean_corruption_error
from lightning_pcaug.evaluation.export.writing import Exported, export_model
from lightning_pcaug.evaluation.metrics import EarthMoversDistance
from lightning_pcaug.evaluation.prediction import (
    FileEmbedding,
    FileOutputs,
    FilePrediction,
    predict_files,
    stream_predictions,
)
from lightning_pcaug.evaluation.preview import draw_preview
from lightning_pcaug.evaluation.robustness import (
    compute_score,
    corruption_accuracies,
    modelnet_c_accuracies,
    saliency_accuracies,
)
from lightning_pcaug.evaluation.segmented_files import write_parts
from lightning_pcaug.evaluation.segmenting import FileParts, segment_files
from lightning_pcaug.evaluation.splits import SplitScores, evaluate_split
from lightning_pcaug.protocol import PointCloudModel

__all__ = [
    "EarthMoversDistance",
    "Exported",
    "FileEmbedding",
    "FileOutputs",
    "FileParts",
    "FilePrediction",
    "PointCloudModel",
    "SplitScores",
    "compute_score",
    "corruption_accuracies",
    "draw_preview",
    "evaluate_split",
    "export_model",
    "mean_corruption_error",
    "modelnet_c_accuracies",
    "predict_files",
    "saliency_accuracies",
    "segment_files",
    "stream_predictions",
    "write_parts",
]
