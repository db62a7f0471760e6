"""Smooth random deformation of scenes."""

from collections.abc import Sequence

from torch import Tensor

from lightning_pcaug.augment.base import supports_packed
from lightning_pcaug.augment.draws import Rng
from lightning_pcaug.augment.normals import map_normals, move_points
from lightning_pcaug.augment.scenes.parameters import sample_mask
from lightning_pcaug.augment.transform import Transform
from lightning_pcaug.ops.checks import check_positive, check_range
from lightning_pcaug.ops.packed import displace_points, sample_lattices
from lightning_pcaug.structures import Clouds


class ElasticDistortion(Transform):
    """Displaces points by a smooth random vector field, and updates their normals.

    The field is Gaussian noise on a regular lattice, smoothed and interpolated at each point. The
    defaults apply two such distortions and suit rooms in metres: they move points by about 4 and 17
    cm per axis. A lattice covers its cloud's bounding box, so larger scenes need larger spacings.

    Args:
        spacings: For each distortion, the distance between lattice nodes, in the unit of the
            coordinates; above 0. A larger spacing gives a smoother field.
        magnitudes: For each distortion, the factor that multiplies the smoothed noise. The standard
            deviation of the displacement is about a tenth of it, in the unit of the coordinates.
        p: The probability of distorting each cloud, from 0 to 1.
        normals: Whether channels 3 to 5 are normals, which are then updated with the surface. By
            default the channel names decide.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> room = torch.rand(10_000, 3) * 5
        >>> distort = pcaug.ElasticDistortion(spacings=[0.2], magnitudes=[0.4], p=1.0)
        >>> bool(0.03 < (distort(room) - room).std() < 0.05)
        True
    """

    def __init__(
        self,
        spacings: Sequence[float] = (0.2, 0.8),
        magnitudes: Sequence[float] = (0.4, 1.6),
        p: float = 0.95,
        normals: bool | None = None,
    ) -> None:
        super().__init__(normals)
        if len(spacings) != len(magnitudes):
            raise ValueError(
                f"spacings and magnitudes must have equal lengths, got {spacings} and {magnitudes}"
            )
        for spacing in spacings:
            check_positive(spacing, "each of spacings")
        check_range(p, "p", 0, 1)
        self.spacings, self.magnitudes, self.p = spacings, magnitudes, p

    @supports_packed
    def transform(self, clouds: Clouds, rng: Rng) -> Clouds:
        is_applied = sample_mask(clouds, self.p, rng).float()
        for spacing, magnitude in zip(self.spacings, self.magnitudes, strict=True):
            clouds = self._distort_clouds(clouds, spacing, magnitude * is_applied, rng)
        return clouds

    def _distort_clouds(
        self, clouds: Clouds, spacing: float, magnitude: Tensor, rng: Rng
    ) -> Clouds:
        xyz, offsets = clouds.xyz.flatten(0, -2), clouds.get_offsets()
        lattices = sample_lattices(xyz, offsets, spacing, rng)
        moved = None

        # One pass over the lattice gives both the coordinates and the normals.
        def update_normals(normals: Tensor) -> Tensor:
            nonlocal moved
            rows = normals.flatten(0, -2).float()
            moved, updated = displace_points(xyz, rows, offsets, lattices, magnitude)
            assert updated is not None
            return updated.view(normals.shape)

        clouds = map_normals(clouds, update_normals, self.normals)
        if moved is None:
            moved, _ = displace_points(xyz, None, offsets, lattices, magnitude)
        return move_points(clouds, moved.view(*clouds.points.shape[:-1], 3))
