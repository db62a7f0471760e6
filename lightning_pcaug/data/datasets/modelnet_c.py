"""ModelNet-C's own files (Ren et al., 2022): ModelNet40's test split, corrupted."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from lightning_pcaug.augment.corruptions import CORRUPTIONS, LEVELS
from lightning_pcaug.data.datasets.distributions import MODELNET40_CLASSES
from lightning_pcaug.data.datasets.hdf5 import read_raw_clouds
from lightning_pcaug.data.errors import UnusableFilesError
from lightning_pcaug.data.metadata import DataMetadata
from lightning_pcaug.data.preprocessing import Preprocessing
from lightning_pcaug.data.samplers import EvaluationSampler
from lightning_pcaug.names import format_names

PUBLISHED_SHAPE = (2468, 1024, 3)


class ModelNetC:
    """Reads the 36 files of ModelNet-C: ModelNet40's test split, clean and corrupted.

    Pass it to `modelnet_c_accuracies`. Clouds are returned exactly as stored, without
    preprocessing.

    Args:
        root: The directory `modelnet_c`, or its parent.
        class_names: ModelNet40's class names, in the order of the model's outputs. The labels are
            converted to this order.

    Attributes:
        clean: The `[S, N, 3]` uncorrupted clouds.
        labels: Their `[S]` class indices.
    """

    def __init__(self, root: str | Path, class_names: Sequence[str] = MODELNET40_CLASSES) -> None:
        if sorted(class_names) != sorted(MODELNET40_CLASSES):
            raise ValueError(
                "ModelNet-C has ModelNet40's classes, but the model has "
                f"{format_names(class_names)}"
            )
        self._label_mapping = np.array(
            [list(class_names).index(name) for name in MODELNET40_CLASSES]
        )
        root = Path(root).expanduser()
        self.directory = root / "modelnet_c" if (root / "modelnet_c").is_dir() else root
        files = [
            self._get_path(),
            *(self._get_path(name, level) for name in CORRUPTIONS for level in LEVELS),
        ]
        if absent := [file.name for file in files if not file.is_file()]:
            raise FileNotFoundError(
                f"{self.directory} lacks {len(absent)} of ModelNet-C's 36 files: "
                f"{format_names(absent)}. "
                "https://github.com/jiawei-ren/ModelNet-C says where to get modelnet_c.zip."
            )
        self.clean, self.labels = self._read_file(self._get_path())

    def corrupted(self, name: str, level: int) -> Tensor:
        """Return the `[S, N, 3]` clouds of one corrupted file.

        Args:
            name: One of `CORRUPTIONS`.
            level: The severity, from 1 to 5.
        """
        points, labels = self._read_file(file := self._get_path(name, level))
        if not torch.equal(labels, self.labels):
            raise ValueError(f"{file} has other labels than clean.h5, so it holds other shapes")
        return points

    def _get_path(self, name: str = "", level: int = 0) -> Path:
        stem = f"{name.replace('drop_', 'dropout_')}_{level - 1}" if name else "clean"
        return self.directory / f"{stem}.h5"

    def _read_file(self, file: Path) -> tuple[Tensor, Tensor]:
        try:
            points, labels = read_raw_clouds(file)
            if not np.isin(labels, range(len(MODELNET40_CLASSES))).all():
                raise ValueError(f"has labels from {labels.min()} to {labels.max()}, not 0 to 39")
        except (OSError, ValueError) as error:
            raise UnusableFilesError([(file, str(error))]) from error
        return torch.from_numpy(points), torch.from_numpy(self._label_mapping[labels])


class ModelNetCDataModule(LightningDataModule):
    """A datamodule that tests on one file of ModelNet-C, the corrupted ModelNet40 test split.

    A batch is `(points, labels)`, with `[B, N, 3]` points as stored and `[B]` class indices. There
    is no training or validation split. `pcaug robustness` scores all the files.

    Args:
        root: The directory `modelnet_c`, or its parent.
        corruption: One of `CORRUPTIONS`. By default, the clean clouds.
        level: The severity, from 1 to 5. Required with `corruption`.
        batch_size: The number of shapes in a batch, per process.
        classes: ModelNet40's class names in the order of the model's outputs, if that is not the
            standard order.
    """

    def __init__(
        self,
        root: str | Path,
        corruption: str | None = None,
        level: int | None = None,
        batch_size: int = 32,
        classes: list[str] | None = None,
    ) -> None:
        super().__init__()
        is_clean = corruption is None and level is None
        if not (is_clean or (corruption in CORRUPTIONS and level in LEVELS)):
            raise ValueError(
                f"corruption must be one of {', '.join(CORRUPTIONS)}, together with a level from "
                f"1 to 5, got corruption={corruption!r} and level={level}"
            )
        self.corruption, self.level, self.batch_size = corruption, level, batch_size
        class_names = tuple(classes or MODELNET40_CLASSES)
        self.files = ModelNetC(root, class_names)
        settings = Preprocessing(self.files.clean.shape[1], up="modelnet")
        self.data_metadata = DataMetadata(
            class_names, settings.channels, settings.num_points, preprocessing=settings.as_dict()
        )

    def test_dataloader(self) -> DataLoader[Any]:
        """Return a loader that yields each shape once, under `corruption`."""
        points = self.files.clean
        if self.corruption and self.level:
            points = self.files.corrupted(self.corruption, self.level)
        dataset: Any = TensorDataset(points, self.files.labels)
        sampler = EvaluationSampler(dataset, "test", self.trainer)
        return DataLoader(dataset, self.batch_size, sampler=sampler)

    def predict_dataloader(self) -> DataLoader[Any]:
        """Return a loader of the test shapes, for `trainer.predict`."""
        return self.test_dataloader()

    def train_dataloader(self) -> NoReturn:
        """Raise `ValueError`, as `val_dataloader` does."""
        raise ValueError("ModelNet-C has only a test split: train and validate on ModelNet40")

    val_dataloader = train_dataloader
