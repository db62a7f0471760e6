"""Ball radii that follow the number of points."""

import math
from typing import ClassVar

from torch import nn

from lightning_pcaug.ops.checks import check_positive

# The published radii are for clouds of at least this many points.
PUBLISHED_POINT_COUNT = 1024


class BallNetwork(nn.Module):
    """A network whose balls cover as many points of a sparse cloud as of a 1024-point cloud.

    Attributes:
        training_point_count: The point count that the radii are scaled for, so that they stay
            constant when a test adds or drops points. If `None`, that of each input is used.
    """

    _has_explicit_radius = False
    training_point_count: int | None = None
    run_time_attributes: ClassVar[tuple[str, ...]] = ("training_point_count",)

    def resolve_radius(self, radius: float | None, published_radius: float) -> float:
        """Return the first level's radius at 1024 points. An explicit `radius` is never scaled."""
        if radius is not None:
            check_positive(radius, "radius")
        self._has_explicit_radius = radius is not None
        return published_radius if radius is None else radius

    def get_radius_scale(
        self, level_point_count: int, stride: int = 1, max_point_count: int = PUBLISHED_POINT_COUNT
    ) -> float:
        """Return the factor, at least 1, for the radii of one level.

        Args:
            level_point_count: The number of points that reach the level.
            stride: The level receives one in `stride` of the input's points.
            max_point_count: The level receives at most this many points.
        """
        if self._has_explicit_radius:
            return 1.0
        if self.training_point_count is not None:
            level_point_count = max(self.training_point_count // stride, 1)
        published_count = min(PUBLISHED_POINT_COUNT // stride, max_point_count)
        # Points lie on a surface, so the number in a ball grows with the radius squared.
        return math.sqrt(max(published_count / level_point_count, 1))


def fix_radii(root: nn.Module, point_count: int | None) -> None:
    """Set `training_point_count` on each `BallNetwork` in `root` that has none."""
    for module in root.modules():
        if isinstance(module, BallNetwork) and module.training_point_count is None:
            module.training_point_count = point_count
