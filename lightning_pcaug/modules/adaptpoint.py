"""AdaptPoint (Wang et al., 2023): adversarial augmentation that a discriminator keeps plausible."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from lightning_pcaug.models import AdaptPointGenerator, Discriminator, Prediction
from lightning_pcaug.modes import freeze_parameters
from lightning_pcaug.modules import losses
from lightning_pcaug.modules.adversarial import AdversarialModule
from lightning_pcaug.ops.checks import check_positive, check_range, to_full_precision

REAL_LABEL, FAKE_LABEL = 0.9, 0.1


class AdaptPointModule(AdversarialModule):
    """An `AdversarialModule` with AdaptPoint's losses, and a discriminator for realistic clouds.

    The generator learns to make clouds that are harder to classify, but that the discriminator
    takes for real. The classifier's loss is that of the generated clouds alone.

    Paper: AdaptPoint, Wang et al., 2023.

    Args:
        classifier: Any network from `[B, N, C]` points to logits.
        generator: Any network from points to points. By default, `AdaptPointGenerator()`.
        discriminator: Any network from points to `[B]` logits that are high for real clouds; by
            default `Discriminator()`. It is a second parameter group of the generator's optimizer.
        discriminator_lr: The discriminator's learning rate.
        hardness_weight: The weight of the generator's term whose minimum is where the loss on
            generated clouds is `rho_scale` times that on the originals.
        rho_scale: The intended ratio of the two losses, above 0.
        feature_weight: The weight, in the classifier's loss, of the mean squared difference between
            the pooled features of original and generated clouds.
        replay_share: The fraction of each batch that is replaced by earlier generated clouds, from
            0 to 1.
        **kwargs: The arguments of `AdversarialModule`.
    """

    capture_safe = True

    def __init__(
        self,
        classifier: nn.Module,
        generator: nn.Module | None = None,
        discriminator: nn.Module | None = None,
        discriminator_lr: float = 4e-4,
        hardness_weight: float = 1.0,
        rho_scale: float = 3.0,
        feature_weight: float = 0.0,
        replay_share: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            classifier,
            AdaptPointGenerator() if generator is None else generator,
            hardness_weight=hardness_weight,
            rho_scale=rho_scale,
            feature_weight=feature_weight,
            replay_share=replay_share,
            **kwargs,
        )
        check_range(discriminator_lr, "discriminator_lr", 0)
        check_positive(rho_scale, "rho_scale")
        self.discriminator = Discriminator() if discriminator is None else discriminator
        self.discriminator_lr = discriminator_lr

    def generator_loss(self, clean: Prediction, augmented: Prediction, target: Tensor) -> Tensor:
        before, after = (self.loss(x.logits, target) for x in (clean, augmented))
        return self.hardness_weight * losses.compute_hardness_gap(before, after, self.rho_scale)

    def shape_loss(self, points: Tensor, generated: Tensor) -> Tensor:
        """Add the binary cross-entropy of `discriminator(generated)` against the label "real".

        The discriminator's own loss contributes its gradient, but not its value.

        Args:
            points: The generator's `[B, N, C]` input.
            generated: Its output.
        """
        with freeze_parameters(self.discriminator):
            adversarial_loss = self._compute_discriminator_loss(generated, REAL_LABEL)
        real_loss = self._compute_discriminator_loss(points.detach(), REAL_LABEL)
        fake_loss = self._compute_discriminator_loss(generated.detach(), FAKE_LABEL)
        discriminator_loss = (real_loss + fake_loss) / 2
        self.report(discriminator_loss=discriminator_loss)
        loss = super().shape_loss(points, generated) + adversarial_loss
        return loss + (discriminator_loss - discriminator_loss.detach())

    def classifier_loss(self, clean: Prediction, augmented: Prediction, target: Tensor) -> Tensor:
        loss = self.loss(augmented.logits, target) + augmented.regulariser
        if not self.feature_weight:  # P then needs no backward pass
            return loss
        return loss + self._compute_feature_term(clean, augmented)

    def rho(self, logits: Tensor, target: Tensor) -> Tensor:
        return logits.new_full((len(logits),), self.rho_scale)

    def adversary(self) -> nn.Module:
        return nn.ModuleList([self.generator, self.discriminator])

    def _build_generator_optimizer(self, parameters: Iterable) -> Optimizer:
        optimizer = super()._build_generator_optimizer(parameters)
        group = {"params": list(self.discriminator.parameters()), "lr": self.discriminator_lr}
        optimizer.add_param_group(group)
        return optimizer

    def _compute_discriminator_loss(self, points: Tensor, target: float) -> Tensor:
        logits = to_full_precision(self.discriminator(points))
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, target))
