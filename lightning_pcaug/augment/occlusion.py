"""Removes the points that are hidden from a viewpoint."""

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_pcaug.augment.draws import Rng
from lightning_pcaug.augment.geometry import multiply, to_unit_ball
from lightning_pcaug.augment.scenes.affine import sample_rotations
from lightning_pcaug.augment.transform import Transform
from lightning_pcaug.ops.checks import check_range
from lightning_pcaug.ops.neighbours import find_nearest, gather_points
from lightning_pcaug.structures import Clouds

# The points that can hide a point: those nearest to it in the image plane.
OCCLUDER_COUNT = 16
# A point hides a cone behind it, with this depth per unit of radius. A surface therefore does not
# hide itself unless its normal is over atan(2) = 63 degrees from the line of sight.
CONE_SLOPE = 2.0


class Occlusion(Transform):
    """Views each cloud from a uniformly random direction, and removes its most hidden points.

    The projection is orthographic. Points are removed in order of their depth behind other points:
    first rear surfaces, then those seen at a grazing angle. The remaining points keep their order,
    and a dense batch stays dense.

    Args:
        fraction: The fraction of points to remove, from 0 to 1. A cloud of N points loses
            `round(fraction * N)`, and keeps at least one. About half of a closed surface is hidden.

    Examples:
        Of a sphere, about one hemisphere remains, whose mean is at half the radius:

        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> sphere = torch.nn.functional.normalize(torch.randn(2000, 3), dim=1)
        >>> visible = pcaug.Occlusion(fraction=0.5)(sphere)
        >>> len(visible), bool(0.35 < visible.mean(dim=0).norm() < 0.65)
        (1000, True)
    """

    capture_safe = True

    def __init__(self, fraction: float = 0.5) -> None:
        super().__init__()
        check_range(fraction, "fraction", 0, 1)
        self.fraction = fraction

    def transform(self, clouds: Clouds, rng: Rng) -> Clouds:
        view = multiply(to_unit_ball(clouds.xyz.detach()), sample_rotations(clouds, rng)).float()
        point_count = view.shape[1]
        kept_count = max(point_count - round(self.fraction * point_count), 1)
        order = _compute_hidden_depth(view).argsort(dim=1, stable=True)
        return clouds.take(order[:, :kept_count].sort(dim=1).values)


def _compute_hidden_depth(view: Tensor) -> Tensor:
    """Return each point's `[B, N]` greatest depth inside another's cone; negative if in none.

    `view` is `[B, N, 3]`: two coordinates in the image plane, and the distance from the viewer.
    """
    occluders = find_nearest(F.pad(view[..., :2], (0, 1)), OCCLUDER_COUNT + 1)
    x, y, depth = (view[:, :, None] - gather_points(view, occluders)).unbind(3)
    depth_in_cone = depth - CONE_SLOPE * torch.hypot(x, y)
    # The point itself and its duplicates are no occluders.
    is_duplicate = (x == 0) & (y == 0) & (depth == 0)
    return depth_in_cone.masked_fill(is_duplicate, -torch.inf).amax(2)
