"""The base of generators that learn from the measured effect of their random draws."""

from abc import ABC, abstractmethod
from typing import Protocol

from torch import Tensor

from lightning_pcaug.augment.base import Augmentation, accepts_clouds, apply_dense
from lightning_pcaug.augment.draws import Rng
from lightning_pcaug.structures import Clouds
from lightning_pcaug.structures.adapters import Batch


class GeneratorSample(Protocol):
    """The result of `SamplingGenerator.sample`: any object with these two members."""

    @property
    def clouds(self) -> Clouds:
        """The augmented clouds."""
        ...

    def compute_loss(self, loss_increase: Tensor) -> Tensor:
        """Return the generator's loss, given the `[B]` measured increases of the classifier's."""
        ...


class SamplingGenerator(Augmentation, ABC):
    """The base of generators that define their own loss. A subclass implements `sample`.

    In each step, `AdversarialModule` calls `sample` once, and trains the classifier on the result.
    It then passes each cloud's increase of the classifier's loss to the sample's `compute_loss`.
    No gradient flows through the classifier, so the augmentation need not be differentiable.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> from types import SimpleNamespace
        >>> class LearnedMirror(pcaug.SamplingGenerator):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.logit = torch.nn.Parameter(torch.zeros(()))
        ...
        ...     def sample(self, clouds, rng=None):
        ...         choice = torch.distributions.Bernoulli(logits=self.logit)
        ...         is_mirrored = choice.sample([clouds.batch_size])
        ...         signs = 1 - 2 * is_mirrored[:, None, None]
        ...         return SimpleNamespace(
        ...             clouds=clouds.with_points(signs * clouds.points),
        ...             compute_loss=lambda loss_increase: (
        ...                 loss_increase * choice.log_prob(is_mirrored)
        ...             ).mean(),
        ...         )
        >>> LearnedMirror()(torch.ones(100, 10, 3)).unique()
        tensor([-1.,  1.])
    """

    @abstractmethod
    def sample(self, clouds: Clouds, rng: Rng = None) -> GeneratorSample:
        """Augment a batch. Return an object with `clouds` and `compute_loss(loss_increase)`.

        Args:
            clouds: A dense batch. In training, its fields hold the labels.
            rng: The `torch.Generator` to draw from. By default, torch's global one.
        """

    @accepts_clouds
    def forward[Input: Batch](self, points: Input, rng: Rng = None) -> Input:
        """Return the augmented clouds of one `sample`, in the type of `points`.

        Args:
            points: One cloud or a batch, of any type that a `Transform` takes.
            rng: The `torch.Generator` to draw from. By default, torch's global one.
        """
        clouds, restore = self.convert_input(points)
        return restore(apply_dense(lambda dense: self.sample(dense, rng).clouds, clouds))
