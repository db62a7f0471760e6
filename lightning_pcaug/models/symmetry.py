"""A generator that learns which rotations and reflections keep each shape's label."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_pcaug.augment.compose import Compose
from lightning_pcaug.augment.draws import Rng, random_choice
from lightning_pcaug.augment.geometry import fit_unit_ball, multiply
from lightning_pcaug.augment.normals import move_points
from lightning_pcaug.augment.warp import SmoothWarp
from lightning_pcaug.models.edgeconv import EdgeConv
from lightning_pcaug.models.pointwise import PooledPointwise, build_zero_linear
from lightning_pcaug.models.sampling_generator import SamplingGenerator
from lightning_pcaug.ops.checks import check_range, check_widths, to_full_precision
from lightning_pcaug.structures import Clouds, MixedLabels
from lightning_pcaug.structures.layout import get_layout

SYMMETRY_COUNT = 8
# Class indices from this one on share the offsets of earlier classes.
MAX_CLASS_COUNT = 1024
# Multiplies the offsets and the log temperature, so that Adam moves them faster than the network.
GAIN = 5.0


class SymmetrySample(NamedTuple):
    """The result of `SymmetryGenerator.sample`: augmented clouds, and the terms of its loss.

    Attributes:
        clouds: The augmented clouds.
        probabilities: `[B, 8]`, the probability of each symmetry for each cloud.
        predicted_increase: `[B]`, the predicted increase of the classifier's loss under the
            symmetry that was drawn.
        entropy_loss: A scalar with the value 0, whose gradient adjusts the temperature.
    """

    clouds: Clouds
    probabilities: Tensor
    predicted_increase: Tensor
    entropy_loss: Tensor

    def compute_loss(self, loss_increase: Tensor) -> Tensor:
        """Return the generator's loss: the squared error of its prediction, plus `entropy_loss`.

        Args:
            loss_increase: `[B]`, the classifier's loss on each augmented cloud minus its loss on
                the original.
        """
        return F.mse_loss(self.predicted_increase, loss_increase.detach()) + self.entropy_loss


class SymmetryGenerator(SamplingGenerator):
    """Deforms each cloud, then applies a rotation or reflection that tends to keep its label.

    There are eight symmetries: the rotations by multiples of 90 degrees about the up axis through
    the cloud's mean, each with and without a reflection. An EdgeConv network predicts how much each
    would increase the classifier's loss, from the shape and its class. One is drawn from the
    softmax of the negated predictions, at a learned temperature. `AdversarialModule` trains it.

    Args:
        transforms: The random deformation that precedes the symmetry. By default, `[SmoothWarp()]`.
        perplexity: The effective number of symmetries that each cloud draws from, from 1 to 8. The
            temperature is trained until the mean entropy of the choice is `log(perplexity)`.
        k: The number of nearest neighbours of each point. A cloud with fewer points uses all.
        widths: The widths of the two EdgeConv layers and of the per-cloud features.
        normals: Whether channels 3 to 5 are normals, which are then updated with the surface. By
            default the channel names decide.

    Examples:
        Before training, all symmetries are equally likely. None changes the heights:

        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> points = torch.rand(4, 64, 3)
        >>> sample = pcaug.SymmetryGenerator(transforms=[]).sample(pcaug.Clouds(points))
        >>> sample.probabilities.unique()
        tensor([0.1250])
        >>> torch.allclose(sample.clouds.points[..., 1], points[..., 1], atol=1e-6)
        True
    """

    capture_safe = True
    matrices: Tensor

    def __init__(
        self,
        transforms: Sequence[nn.Module] | None = None,
        perplexity: float = 4.5,
        k: int = 10,
        widths: tuple[int, int, int] = (16, 32, 128),
        normals: bool | None = None,
    ) -> None:
        super().__init__()
        check_range(perplexity, "perplexity", 1, SYMMETRY_COUNT)
        check_widths(widths, "widths", min_count=3)
        self.transforms = Compose(
            [SmoothWarp(normals=normals)] if transforms is None else transforms
        )
        self.perplexity, self.normals = perplexity, normals
        first_width, second_width, cloud_width = widths
        self.encoder = nn.Sequential(
            EdgeConv(3, first_width, k),
            EdgeConv(first_width, second_width, k),
            PooledPointwise(second_width, cloud_width),
        )
        self.head = nn.Sequential(
            nn.Linear(cloud_width, cloud_width),
            nn.ReLU(),
            build_zero_linear(cloud_width, SYMMETRY_COUNT),
        )
        self.shared_offsets = nn.Parameter(torch.zeros(SYMMETRY_COUNT))
        self.class_offsets = nn.Parameter(torch.zeros(MAX_CLASS_COUNT, SYMMETRY_COUNT))
        self.log_temperature = nn.Parameter(torch.zeros(()))
        matrices = torch.stack([_build_symmetries(up_index) for up_index in range(3)])
        self.register_buffer("matrices", matrices, persistent=False)

    def sample(self, clouds: Clouds, rng: Rng = None) -> SymmetrySample:
        """Return the augmented clouds, with the terms of the generator's loss.

        Args:
            clouds: A dense batch. Its per-cloud field "label" or "category" is read if present.
            rng: The `torch.Generator` to draw from. By default, torch's global one.
        """
        predictions = self.predict_increases(clouds)
        temperature = (GAIN * self.log_temperature.detach()).exp()
        probabilities = (-predictions.detach() / temperature).softmax(1)
        choice = random_choice(probabilities, rng, get_layout(probabilities))
        excess_entropy = torch.special.entr(probabilities).sum(1).mean() - math.log(self.perplexity)
        # The term contributes its gradient to the loss, but not its value.
        entropy_loss = excess_entropy * (self.log_temperature - self.log_temperature.detach())

        clouds = self.transforms(clouds, rng)
        matrix = self.matrices[clouds.up_index][choice]
        centre = clouds.xyz.mean(1, keepdim=True)
        xyz = centre + multiply(clouds.xyz - centre, matrix)
        clouds = move_points(clouds, xyz, matrix, self.normals)
        predicted_increase = predictions.gather(1, choice[:, None])[:, 0]
        return SymmetrySample(clouds, probabilities, predicted_increase, entropy_loss)

    def predict_increases(self, clouds: Clouds) -> Tensor:
        """Return the `[B, 8]` predicted increase of the classifier's loss under each symmetry.

        Args:
            clouds: A dense batch.
        """
        xyz = fit_unit_ball(clouds.points.detach()).xyz.to(self.matrices.dtype)
        offsets: Tensor = self.shared_offsets
        if (class_index := _get_class_index(clouds)) is not None:
            offsets = offsets + F.embedding(class_index % MAX_CLASS_COUNT, self.class_offsets)
        return to_full_precision(self.head(self.encoder(xyz))) + GAIN * offsets


def _build_symmetries(up_index: int) -> Tensor:
    """Return the `[8, 3, 3]` signed permutations that keep the up axis, the identity first."""
    horizontal = [index for index in range(3) if index != up_index]
    matrices = []
    for axes, signs in itertools.product(
        [horizontal, horizontal[::-1]], itertools.product([1.0, -1.0], repeat=2)
    ):
        matrix = torch.eye(3)
        matrix[horizontal] = torch.eye(3)[axes] * torch.tensor(signs)[:, None]
        matrices.append(matrix)
    return torch.stack(matrices)


def _get_class_index(clouds: Clouds) -> Tensor | None:
    """Return the `[B]` integer field "label" or "category", as it was before any mixing."""
    labels = clouds.per_cloud.get("label", clouds.per_cloud.get("category"))
    if isinstance(labels, MixedLabels):
        labels = labels.primary
    if labels is None or labels.ndim != 1 or labels.is_floating_point():
        return None
    return labels.long()
