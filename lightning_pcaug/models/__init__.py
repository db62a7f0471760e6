"""Classifiers, generators, and the fast layers that they are made of."""

from lightning_pcaug.models.adaptpoint import AdaptPointGenerator
from lightning_pcaug.models.channels_first import ChannelsFirst
from lightning_pcaug.models.classifier import Classifier, Level
from lightning_pcaug.models.dela import DeLA, DeLASegmenter
from lightning_pcaug.models.dgcnn import DGCNN, DGCNNSegmenter
from lightning_pcaug.models.discriminator import Discriminator
from lightning_pcaug.models.edgeconv import DeepEdgeConv, EdgeConv
from lightning_pcaug.models.generators import EdgeConvGenerator, Generator, PointAugmentGenerator
from lightning_pcaug.models.outputs import Prediction
from lightning_pcaug.models.pointnet import PointNet, PointNetSegmenter
from lightning_pcaug.models.pointnet2 import PointNet2, PointNet2Segmenter
from lightning_pcaug.models.pointnext import PointNeXt, PointNeXtSegmenter
from lightning_pcaug.models.pointwise import Pointwise, PooledPointwise
from lightning_pcaug.models.prediction import predict
from lightning_pcaug.models.refocusing import influence, refocused
from lightning_pcaug.models.rscnn import RSCNN
from lightning_pcaug.models.sampling_generator import SamplingGenerator
from lightning_pcaug.models.segmenter import Segmenter
from lightning_pcaug.models.set_abstraction import SetAbstraction
from lightning_pcaug.models.symmetry import SymmetryGenerator, SymmetrySample

__all__ = [
    "DGCNN",
    "RSCNN",
    "AdaptPointGenerator",
    "ChannelsFirst",
    "Classifier",
    "DGCNNSegmenter",
    "DeLA",
    "DeLASegmenter",
    "DeepEdgeConv",
    "Discriminator",
    "EdgeConv",
    "EdgeConvGenerator",
    "Generator",
    "Level",
    "PointAugmentGenerator",
    "PointNeXt",
    "PointNeXtSegmenter",
    "PointNet",
    "PointNet2",
    "PointNet2Segmenter",
    "PointNetSegmenter",
    "Pointwise",
    "PooledPointwise",
    "Prediction",
    "SamplingGenerator",
    "Segmenter",
    "SetAbstraction",
    "SymmetryGenerator",
    "SymmetrySample",
    "influence",
    "predict",
    "refocused",
]
