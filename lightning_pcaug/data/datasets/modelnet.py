"""ModelNet40 and ModelNet10 (Wu et al., 3D ShapeNets, CVPR 2015)."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lightning_pcaug.data.datasets.built_in import BuiltInDataModule
from lightning_pcaug.data.datasets.distributions import (
    MODELNET40_CLASSES,
    Distribution,
    find_distribution,
)
from lightning_pcaug.data.datasets.download import download_archive
from lightning_pcaug.data.datasets.hdf5 import has_official_format
from lightning_pcaug.data.shapes import Shapes

HDF5_NAME = "modelnet40_ply_hdf5_2048"
HDF5_SHA256 = "f01b8189281fae5790e39deb9f3eca86e446b771bdc665c6ad05f28d039b20e7"
HDF5_URLS = (
    "https://huggingface.co/datasets/Msun/modelnet40/resolve/"
    f"d5dc795541800feeb7a4b3bd3142729a0d2adf7a/{HDF5_NAME}.zip",
    "https://github.com/ma-xu/pointMLP-pytorch/releases/download/"
    f"Modenet40_dataset/{HDF5_NAME}.zip",
)


class ModelNet40DataModule(BuiltInDataModule):
    """A datamodule for the ModelNet40 or ModelNet10 shape classification benchmark.

    A batch is `(points, labels)`, with `[B, N, C]` points and `[B]` class indices. It reads the
    HDF5, the mesh and the resampled-text distributions, and gives all the same orientation.

    Args:
        root: The data set's directory or its parent, which may be read-only. By default
            ModelNet40's HDF5 distribution (435 MB) is downloaded to the user's cache directory.
        modelnet10: Whether to use ModelNet10 if `root` holds both, as the resampled-text
            distribution does.
        **kwargs: The arguments of `PointCloudDataModule`, such as `num_points` and `batch_size`.
    """

    keep_split_duplicates = True
    has_fixed_format = True

    def __init__(
        self, root: str | Path | None = None, *, modelnet10: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if modelnet10 and root is None:
            raise ValueError("only ModelNet40 is downloaded; set root to a copy of ModelNet10")
        self.settings = replace(self.settings, up="modelnet")
        self.root = None if root is None else Path(root).expanduser().resolve()
        self.modelnet10 = modelnet10

    @cached_property
    def _distribution(self) -> Distribution:
        root = self.root or download_archive(HDF5_NAME, HDF5_URLS, HDF5_SHA256)
        return find_distribution(root, self.modelnet10)

    @property
    def all_class_names(self) -> list[str]:
        """The name of each label."""
        return list(MODELNET40_CLASSES if self.root is None else self._distribution.class_names)

    @property
    def is_official_hdf5(self) -> bool:
        """Whether this is the HDF5 distribution on which published figures were measured."""
        import h5py

        first_test_file = self._distribution.directory / "ply_data_test0.h5"
        if self.class_names != list(MODELNET40_CLASSES) or not first_test_file.is_file():
            return False
        with h5py.File(first_test_file, locking=False) as stored:
            is_as_published = self.settings.sampling != "random" and self.settings.normalise
            return is_as_published and has_official_format(stored) and len(stored["data"]) == 2048

    def _read_shapes(self) -> Shapes:
        """Return the official training and test splits."""
        return self._distribution.load(self.settings)
