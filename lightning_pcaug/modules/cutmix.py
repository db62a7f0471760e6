"""Trains a classifier on mixed clouds."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_pcaug.augment import Clouds, Mixer, PointCutMix
from lightning_pcaug.callbacks.cuda_graph.safety import outside_training_step
from lightning_pcaug.modules.classification import ClassificationModule
from lightning_pcaug.modules.stage_mixing import StageMixing, validate_stage_mixing
from lightning_pcaug.ops.checks import check_range
from lightning_pcaug.pictures import View
from lightning_pcaug.tasks import Labels, get_class_indices, get_labels
from lightning_pcaug.tasks.labels import encode_one_hot


class CutMixModule(ClassificationModule):
    """A `ClassificationModule` that mixes the clouds of each training batch, after the transforms.

    It computes saliency for a mixer that needs it, and can mix inside the network.

    Args:
        classifier: Any network from points to logits.
        mixer: Any `Mixer`. By default, `PointCutMix()`.
        within_class: Whether only clouds of the same class, or object category, are mixed.
        mix_depth: The largest number of the classifier's stages that run before mixing. Each batch
            draws a number from 0 to this; 0 mixes the input. Above 0, `classifier` must be a
            `Classifier`.
        **kwargs: The arguments of `ClassificationModule`, such as `transforms` and `optimizer`.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> module = pcaug.CutMixModule(pcaug.PointNet(num_classes=4), pcaug.PointCutMix(p=1.0))
        >>> points, labels = module.augment(torch.rand(4, 64, 3), torch.arange(4))
        >>> labels.soft(num_classes=4).shape
        torch.Size([4, 4])
    """

    capture_safe = True
    _default_mixer_class: type[Mixer] | None = PointCutMix
    # Inside `training_step` with `mix_depth`: the number of stages after which this batch is mixed.
    _stage_index: int | None = None

    def __init__(
        self,
        classifier: nn.Module,
        mixer: Mixer | None = None,
        within_class: bool = False,
        mix_depth: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(classifier, **kwargs)
        if mixer is None and self._default_mixer_class is not None:
            mixer = self._default_mixer_class()
        self.mixer, self.within_class, self.mix_depth = mixer, within_class, mix_depth
        check_range(mix_depth, "mix_depth", 0)
        if mix_depth:
            validate_stage_mixing(classifier, mixer, mix_depth)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        if not self.mix_depth or self.mixer is None:
            return super().training_step(batch, batch_idx)
        network = validate_stage_mixing(self.classifier, self.mixer, self.mix_depth)
        self._stage_index = 0
        try:
            points, labels = self.augment(*self.unpack_batch(batch))
            mixing = StageMixing(self.mixer, self._stage_index, self._get_mixer_options(labels))
        finally:
            self._stage_index = None
        with network.after_each_stage(mixing):
            prediction = self.prediction(points, labels)
        if mixing.plan is not None:
            labels = mixing.plan.combine(labels)
        return self._compute_step_loss(prediction, labels)

    def _augment_clouds(self, clouds: Clouds) -> Clouds:
        if self.mixer is None or not self.augmenting:
            return super()._augment_clouds(clouds)
        if not self.mix_depth:
            clouds = self._transform_clouds(clouds)
        elif self._stage_index is None:
            raise ValueError(
                f"mix_depth={self.mix_depth} mixes inside the network, which only "
                "CutMixModule.training_step can do. Call super().training_step and override "
                "augment, prediction or loss, or set mix_depth=0"
            )
        else:
            clouds = super()._augment_clouds(clouds)
            self._stage_index = int(torch.randint(self.mix_depth + 1, ()))
            if self._stage_index:
                return clouds
        labels = get_labels(self.task, clouds)
        saliency = self.saliency(clouds.points, labels)
        clouds = encode_one_hot(self.task, clouds)
        mixed = self.mixer(clouds, None, saliency, **self._get_mixer_options(labels))
        self.views = mixed.views(clouds)
        return mixed.clouds

    def _get_mixer_options(self, labels: Labels) -> dict[str, Tensor]:
        if not self.within_class:
            return {}
        if (groups := get_class_indices(self.task, labels)) is None:
            raise ValueError(
                f"within_class needs a class for each cloud, and {type(self.task).__name__} has "
                "no per-cloud integer field"
            )
        return {"groups": groups}

    def saliency(self, points: Tensor, labels: Labels) -> Tensor | None:
        """Return `[B, N]` scores of each point's effect on the loss, or None if none are needed.

        Args:
            points: The `[B, N, C]` clouds, before mixing.
            labels: Their labels.
        """
        if self.mixer is None or not getattr(self.mixer, "needs_saliency", False):
            return None
        return self.mixer.saliency(points, self.loss_gradient(points, labels))

    @outside_training_step
    def preview(self, points: Tensor, labels: Labels) -> dict[str, View]:
        """Return views of a batch before and after augmentation, mixed as if `mix_depth` were 0.

        Args:
            points: The `[B, N, C]` clouds.
            labels: Their labels.
        """
        mix_depth, self.mix_depth = self.mix_depth, 0
        try:
            return super().preview(points, labels)
        finally:
            self.mix_depth = mix_depth
