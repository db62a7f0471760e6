"""A smooth random deformation that mostly changes a shape's proportions along its axes."""

import torch
from torch import Tensor

from lightning_pcaug.augment.draws import Rng, random_normal
from lightning_pcaug.augment.geometry import compute_radius, fit_unit_ball, multiply
from lightning_pcaug.augment.normals import has_normals
from lightning_pcaug.augment.transform import CoordinateTransform
from lightning_pcaug.ops.checks import check_range
from lightning_pcaug.structures import Clouds

FREQUENCIES = (3, 6)
BASIS_SIZE = 2 + 2 * len(FREQUENCIES)


class SmoothWarp(CoordinateTransform):
    """Stretches and bends each cloud by random smooth functions of its coordinates.

    The cloud is centred and scaled to radius 1. Each coordinate `u` then contributes to the
    displacement along each axis a sum of `u`, `u**2`, `sin(w * u) / w` and `cos(w * u) / w` for `w`
    of 3 and 6, with Gaussian coefficients. The result is scaled back to the cloud's radius and
    position, so the effect does not depend on the unit.

    Args:
        sigma: The standard deviation, at least 0, of the coefficients by which a coordinate moves
            itself. These stretch and compress sections of the shape, and keep its axis-aligned
            faces flat.
        cross_sigma: The standard deviation, at least 0, of the coefficients by which a coordinate
            moves the other two. These shear and bend the shape.
        normals: Whether channels 3 to 5 are normals, which are then updated with the surface. By
            default the channel names decide.

    Examples:
        With `cross_sigma=0`, a horizontal plane is deformed but stays horizontal:

        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> plane = torch.rand(1000, 3) * torch.tensor([1.0, 0.0, 1.0])
        >>> result = pcaug.SmoothWarp(cross_sigma=0.0)(plane)
        >>> torch.allclose(result, plane), bool(result[:, 1].std() < 1e-6)
        (False, True)
    """

    capture_safe = True

    def __init__(
        self, sigma: float = 0.18, cross_sigma: float = 0.045, normals: bool | None = None
    ) -> None:
        super().__init__(normals)
        check_range(sigma, "sigma", 0)
        check_range(cross_sigma, "cross_sigma", 0)
        self.sigma, self.cross_sigma = sigma, cross_sigma

    def compute_coordinates(self, clouds: Clouds, rng: Rng) -> tuple[Tensor, Tensor | None]:
        layout = clouds.layout
        unit, centre, radius = fit_unit_ball(clouds.points, layout)
        identity = torch.eye(3, device=unit.device)
        sigma = self.cross_sigma + (self.sigma - self.cross_sigma) * identity
        # Indexed by cloud, basis function, input coordinate and output coordinate.
        coefficients = sigma * random_normal((clouds.batch_size, BASIS_SIZE, 3, 3), rng, unit)
        basis = _evaluate_basis(unit)
        if clouds.is_packed:
            moved = unit + (basis[..., None] * layout.expand(coefficients)).sum((1, 2))
        else:
            moved = unit + multiply(basis.flatten(2), coefficients.flatten(1, 2))
        xyz = centre + moved * (radius / compute_radius(moved, layout))
        if not has_normals(clouds, self.normals):
            return xyz, None
        slopes = _differentiate_basis(unit)
        jacobian = identity + (slopes[..., None] * layout.expand(coefficients)).sum(-3)
        return xyz, jacobian[None] if clouds.is_packed else jacobian


def _evaluate_basis(unit: Tensor) -> Tensor:
    """Return the `[..., BASIS_SIZE, 3]` basis functions of `[..., 3]` coordinates."""
    sines = [(frequency * unit).sin() / frequency for frequency in FREQUENCIES]
    cosines = [(frequency * unit).cos() / frequency for frequency in FREQUENCIES]
    return torch.stack([unit, unit.square(), *sines, *cosines], -2)


def _differentiate_basis(unit: Tensor) -> Tensor:
    """Return the derivatives of `_evaluate_basis`, in the same shape."""
    sines = [(frequency * unit).cos() for frequency in FREQUENCIES]
    cosines = [-(frequency * unit).sin() for frequency in FREQUENCIES]
    return torch.stack([torch.ones_like(unit), 2 * unit, *sines, *cosines], -2)
