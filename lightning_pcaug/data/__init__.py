"""Datamodules, and the preparation of single files for prediction."""

from lightning_pcaug.data.base import PointCloudDataModule
from lightning_pcaug.data.datasets.folder import FolderDataModule
from lightning_pcaug.data.datasets.modelnet import ModelNet40DataModule
from lightning_pcaug.data.datasets.modelnet_c import ModelNetC, ModelNetCDataModule
from lightning_pcaug.data.datasets.scanobjectnn import ScanObjectNNDataModule
from lightning_pcaug.data.datasets.shapenetpart import ShapeNetPartDataModule
from lightning_pcaug.data.datasets.synthetic import SyntheticShapesDataModule
from lightning_pcaug.data.errors import UnusableFilesError
from lightning_pcaug.data.loading import load_clouds
from lightning_pcaug.data.metadata import DataMetadata, get_metadata
from lightning_pcaug.data.preprocessing import OutOfRangeError, Preprocessing
from lightning_pcaug.data.scenes.datamodule import SceneDataModule
from lightning_pcaug.data.scenes.synthetic import SyntheticSceneDataModule
from lightning_pcaug.data.shapes import Shapes

__all__ = [
    "DataMetadata",
    "FolderDataModule",
    "ModelNet40DataModule",
    "ModelNetC",
    "ModelNetCDataModule",
    "OutOfRangeError",
    "PointCloudDataModule",
    "Preprocessing",
    "ScanObjectNNDataModule",
    "SceneDataModule",
    "ShapeNetPartDataModule",
    "Shapes",
    "SyntheticSceneDataModule",
    "SyntheticShapesDataModule",
    "UnusableFilesError",
    "get_metadata",
    "load_clouds",
]
