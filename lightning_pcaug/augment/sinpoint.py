"""SinPoint (CSBJian/SinPoint, 2024): a sine wave along each axis."""

import torch
from torch import Tensor

from lightning_pcaug.augment.draws import Rng, random_uniform
from lightning_pcaug.augment.transform import CoordinateTransform
from lightning_pcaug.ops.checks import check_range
from lightning_pcaug.structures import Clouds


class SinPoint(CoordinateTransform):
    """Deforms each cloud by a random sine wave along each axis.

    Each coordinate `x` moves to `x + A * sin(w * x)`, where `x` is measured from the cloud's mean,
    in standard deviations of all its coordinates. Each cloud and axis has its own `A` and `w`. The
    method is that of the repository CSBJian/SinPoint (2024).

    Args:
        amplitude: The largest `A`, in standard deviations; at least 0. `A` is drawn uniformly from
            `-amplitude` to `amplitude`.
        frequency: The largest `w`, in radians per standard deviation; at least 0. `w` is drawn
            likewise. The surface can fold over itself if `amplitude * frequency` exceeds 1.
        normals: Whether channels 3 to 5 are normals, which are then updated with the surface. By
            default the channel names decide.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> points = torch.randn(1000, 3)  # The standard deviation is about 1.
        >>> displacement = pcaug.SinPoint(amplitude=0.2)(points) - points
        >>> bool(0 < displacement.abs().max() < 0.25)
        True
    """

    capture_safe = True

    def __init__(
        self, amplitude: float = 0.5, frequency: float = 2.5, normals: bool | None = None
    ) -> None:
        super().__init__(normals)
        check_range(amplitude, "amplitude", 0)
        check_range(frequency, "frequency", 0)
        self.amplitude, self.frequency = amplitude, frequency

    def compute_coordinates(self, clouds: Clouds, rng: Rng) -> tuple[Tensor, Tensor]:
        xyz, layout, shape = clouds.xyz, clouds.layout, (clouds.batch_size, 3)
        amplitude = layout.expand(random_uniform(shape, rng, xyz, -self.amplitude, self.amplitude))
        frequency = layout.expand(random_uniform(shape, rng, xyz, -self.frequency, self.frequency))
        centred = xyz - layout.expand(layout.mean(xyz))
        deviation = layout.expand(layout.std(centred).clamp_min(1e-12)[:, None])
        phase = frequency * centred / deviation
        jacobian = torch.diag_embed(1 + amplitude * frequency * phase.cos())
        moved = xyz + deviation * amplitude * phase.sin()
        return moved, jacobian[None] if clouds.is_packed else jacobian
