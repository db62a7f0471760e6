"""The base of the datamodules whose clouds are prepared by this package."""

import numpy as np

from lightning_pcaug.data.base import PointCloudDataModule
from lightning_pcaug.data.shapes import Shapes
from lightning_pcaug.data.splitting.identity import compute_cloud_ids
from lightning_pcaug.serialization.classes import is_overridden


class BuiltInDataModule(PointCloudDataModule):
    """A datamodule whose `_read_shapes` prepares clouds as `load_clouds` prepares new files.

    An override of `load_shapes` may select, reorder and relabel those shapes. If it changes their
    clouds, prediction on files is refused.
    """

    _prepared_cloud_ids: np.ndarray | None = None

    def load_shapes(self) -> Shapes:
        """Return all shapes, with the splits that the data set defines or draws."""
        shapes = self._read_shapes()
        if self._has_custom_shapes:  # Hashing reads every point, so it is skipped otherwise.
            self._prepared_cloud_ids = compute_cloud_ids(shapes.points)
        return shapes

    def _read_shapes(self) -> Shapes:
        raise NotImplementedError

    @property
    def _has_custom_shapes(self) -> bool:
        return is_overridden(self, "load_shapes", BuiltInDataModule)

    def _describe_preprocessing_mismatch(self, shapes: Shapes) -> str | None:
        if not self._has_custom_shapes:
            return None
        if self._prepared_cloud_ids is None:
            return super()._describe_preprocessing_mismatch(shapes)
        is_unchanged = np.isin(compute_cloud_ids(shapes.points), self._prepared_cloud_ids).all()
        return None if is_unchanged else "changes the clouds that it inherits"
