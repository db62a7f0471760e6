"""Trains a generator of hard clouds against the classifier (PointAugment)."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pcaug import internals
from lightning_pcaug.augment import Clouds, Mixer
from lightning_pcaug.augment.base import apply_augmentation
from lightning_pcaug.callbacks.cuda_graph.safety import outside_training_step
from lightning_pcaug.callbacks.optimization import AdversarialOptimization
from lightning_pcaug.models import EdgeConvGenerator, Prediction, SamplingGenerator
from lightning_pcaug.models.generators import disable_head_dropping
from lightning_pcaug.models.sampling_generator import GeneratorSample
from lightning_pcaug.modes import disable_running_stats, freeze_parameters, use_evaluation_mode
from lightning_pcaug.modules import losses, manual_optimization
from lightning_pcaug.modules.classification import ClassificationModule
from lightning_pcaug.modules.cutmix import CutMixModule
from lightning_pcaug.modules.optimization import (
    Interval,
    OptimizerCallable,
    Schedule,
    attach_scheduler,
    build_classifier_optimizer,
)
from lightning_pcaug.modules.replay import Replay
from lightning_pcaug.modules.validation import GradientPathCheck, check_labels_unchanged
from lightning_pcaug.ops import emd
from lightning_pcaug.ops.checks import check_count, check_range
from lightning_pcaug.pictures import View
from lightning_pcaug.serialization.classes import is_overridden
from lightning_pcaug.tasks import Labels

HARDNESS_WEIGHT, RHO_SCALE = 15.0, 1.2


class AdversarialModule(CutMixModule):
    """Trains a classifier together with a generator, which is a network that augments clouds.

    The generator turns clouds P into augmented clouds P'. The classifier's losses on them are L and
    L'. Each step updates the generator, and then the classifier on both P and P'. The generator
    minimises `L' + hardness_weight * |1 - exp(L' - rho * L)|`, which favours clouds that are harder
    by a factor `rho`. A `SamplingGenerator` has its own loss instead.

    Paper: PointAugment, Li et al., arXiv 2002.10876.

    Args:
        classifier: Any network from `[B, N, C]` points to logits.
        generator: Any network from points to points; by default `EdgeConvGenerator()`. One that
            accepts `Clouds` finds the labels in their fields. One without weights, such as a
            transform, supplies P' and is not trained.
        mixer: A `Mixer` that is applied to each batch before the generator. By default, none.
        generator_optimizer: A function from the generator's parameters to its optimizer.
        generator_scheduler: The generator's learning rate schedule, in the form of `scheduler`. By
            default the rate is constant.
        hardness_weight: The weight of the generator's term whose minimum is at `L' = rho * L`. At
            the published value of 1, the generator is rewarded for easier clouds.
        rho_scale: The factor in `rho = rho_scale * exp(p)`, where `p` is the probability that the
            classifier gives to the true class of P.
        feature_weight: The weight, in the classifier's loss, of the mean squared difference between
            the pooled features of P and P'.
        emd_weight: The weight, in the generator's loss, of the earth mover's distance between P and
            P'.
        replay_batches: The number of augmented batches that are stored, to be trained on again
            within the same epoch. 0 disables this replay.
        replay_share: The fraction of each batch that is replaced by stored clouds, from 0 to 1.
        gradient_clip_val: The largest gradient norm of each network. None disables clipping.
        accumulate_grad_batches: The number of batches whose gradients are accumulated for each
            update.
        label_smoothing: The total probability that the target gives to the other classes, from 0 to
            0.5.
        generator_scheduler_interval: When the generator's scheduler is stepped, as for
            `scheduler_interval`.
        **kwargs: The arguments of `CutMixModule` and `ClassificationModule`.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> module = pcaug.AdversarialModule(pcaug.PointNet(4), pcaug.SymmetryGenerator())
        >>> module.generate(torch.rand(4, 64, 3)).shape
        torch.Size([4, 64, 3])
    """

    capture_safe = True
    _default_mixer_class = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if is_overridden(cls, "configure_optimizers", AdversarialModule):
            cls.configure_optimizers = manual_optimization.keep_monitors(cls.configure_optimizers)  # type: ignore[method-assign]

    def __init__(
        self,
        classifier: nn.Module,
        generator: nn.Module | None = None,
        mixer: Mixer | None = None,
        generator_optimizer: OptimizerCallable = torch.optim.Adam,
        generator_scheduler: Schedule = None,
        hardness_weight: float = HARDNESS_WEIGHT,
        rho_scale: float = RHO_SCALE,
        feature_weight: float = 10.0,
        emd_weight: float = 0.0,
        replay_batches: int = 10,
        replay_share: float = 0.25,
        gradient_clip_val: float | None = None,
        accumulate_grad_batches: int = 1,
        label_smoothing: float = 0.2,
        generator_scheduler_interval: Interval = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            classifier,
            mixer,
            label_smoothing=label_smoothing,
            gradient_clip_val=gradient_clip_val,
            **kwargs,
        )
        if self.mix_depth:
            raise ValueError(
                "a generator needs whole clouds, so mix_depth must be 0: mix the input instead "
                "(--config pointmixup)"
            )
        check_range(replay_batches, "replay_batches", 0)
        check_range(replay_share, "replay_share", 0, 1)
        check_count(accumulate_grad_batches, "accumulate_grad_batches")
        self.automatic_optimization = False
        self.generator = EdgeConvGenerator() if generator is None else generator
        self.generator_optimizer = generator_optimizer
        self.generator_scheduler = generator_scheduler
        self.generator_scheduler_interval = generator_scheduler_interval
        self.hardness_weight, self.rho_scale = hardness_weight, rho_scale
        self.feature_weight, self.emd_weight = feature_weight, emd_weight
        self.replay, self.replay_batches, self.replay_share = Replay(), replay_batches, replay_share
        self.accumulate_grad_batches = accumulate_grad_batches
        if not is_overridden(type(self), "configure_optimizers", AdversarialModule):
            self.lr = getattr(self, "lr", None)
        self._generator_batch: Clouds | None = None
        self._generator_sample: GeneratorSample | None = None
        self._gradient_path_check = GradientPathCheck()
        self._has_warned_about_features = False
        if isinstance(self.generator, SamplingGenerator):
            self._reject_hardness_settings()

    def _reject_hardness_settings(self) -> None:
        """Raise if a setting or an override changes the loss that `SamplingGenerator` replaces."""
        defaults = {"hardness_weight": HARDNESS_WEIGHT, "rho_scale": RHO_SCALE, "emd_weight": 0}
        names = [name for name, default in defaults.items() if getattr(self, name) != default]
        for name in "generator_loss", "shape_loss", "rho":
            if is_overridden(self, name, AdversarialModule):
                names.append(f"{type(self).__name__}.{name}")
        if names:
            raise ValueError(
                f"{type(self.generator).__name__} has its own loss, so {' and '.join(names)} "
                "would have no effect. Use EdgeConvGenerator (--config edgeconv-hardness)"
            )

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        points, labels = self.augment(*self.unpack_batch(batch))
        points, labels = self.replay.mix_in(points, labels, self.replay_batches, self.replay_share)
        runs_backward = not internals.is_backward_skipped(self.trainer)
        is_update_step = runs_backward and (
            (batch_idx + 1) % self.accumulate_grad_batches == 0 or self.trainer.is_last_batch
        )
        # The classifier does not change between the phases, so one clean pass serves both.
        clean = self.prediction(points, labels)
        target = self.task.target(labels, clean.logits)
        self.report(**self.task.compute_training_metrics(clean.logits.detach(), target))

        # Generator phase. A mixer's or transform's weights are trained in the classifier phase.
        if isinstance(self.generator, SamplingGenerator):
            # Its loss needs no gradient through the classifier, so one P' serves both phases.
            generated = self._generate_for_batch(points, labels).detach()
            augmented = self.prediction(generated, labels)
            self._backward_sample(clean, augmented, target, runs_backward)
            if is_update_step:
                self.update_generator()
        else:
            if runs_backward:
                self._backward_generator(points.detach(), labels, clean.detach(), target.detach())
            if is_update_step:
                self.update_generator()
            with torch.no_grad():
                generated = self._generate_for_batch(points, labels)
            augmented = self.prediction(generated, labels)

        # Classifier phase, on P and P'.
        loss = self.classifier_loss(clean, augmented, target)
        if runs_backward:
            self.manual_backward(loss / self.accumulate_grad_batches)
        if is_update_step:
            self.update_classifier()

        self.replay.add(generated, labels)
        self.report(loss=loss)
        original = self.clouds(points, labels).view()
        self.views = {"original": original, "generated": self.clouds(generated, labels).view(1.0)}
        self.report_difficulty(points, generated, clean.logits, augmented.logits, target)
        return loss.detach().clone()

    def _backward_generator(
        self, points: Tensor, labels: Labels, clean: Prediction, target: Tensor
    ) -> None:
        """Accumulate the generator's gradients, with all other parameters frozen."""
        labels = apply_to_collection(labels, Tensor, Tensor.detach)
        generated = self._generate_for_batch(points, labels)
        if self.augmenting:
            self._gradient_path_check.observe(self.generator, points, generated)
        if not generated.requires_grad:
            return
        with freeze_parameters(self, excluded=self.adversary()), disable_running_stats(self):
            augmented = self.prediction(generated, labels)
            loss = self.generator_loss(clean, augmented, target)
            loss = loss + self.shape_loss(points, generated)
            self.manual_backward(loss / self.accumulate_grad_batches)
        self.report(generator_loss=loss)

    def _backward_sample(
        self, clean: Prediction, augmented: Prediction, target: Tensor, runs_backward: bool
    ) -> None:
        """Accumulate the gradients of a `SamplingGenerator`, for the latest call of `generate`."""
        sample, self._generator_sample = self._generator_sample, None
        if sample is None or not runs_backward:
            return
        loss = sample.compute_loss(self._compute_increase(clean.logits, augmented.logits, target))
        if loss.requires_grad:
            self.manual_backward(loss / self.accumulate_grad_batches)
        self.report(generator_loss=loss)

    @torch.no_grad()
    def _compute_increase(self, clean: Tensor, augmented: Tensor, target: Tensor) -> Tensor:
        """Return each cloud's L' - L, `[B]`, from the logits of P and P'."""
        return self.each_loss(augmented, target) - self.each_loss(clean, target)

    def _generate_for_batch(self, points: Tensor, labels: Labels) -> Tensor:
        """Call `generate`, which takes only points, so that the generator receives `labels`."""
        self._generator_batch = self.clouds(points, labels)
        try:
            return self.generate(points)
        finally:
            self._generator_batch = None

    def generate(self, points: Tensor) -> Tensor:
        """Return the generator's output. In a training step, it also receives the labels.

        Args:
            points: The `[B, N, C]` clouds, after the transforms and the mixer.
        """
        if not self.augmenting:
            return points
        batch = self._generator_batch
        # An override may pass other clouds than the batch's, to which the labels do not apply.
        if batch is not None and batch.points.shape == points.shape:
            clouds = batch.with_points(points)
        else:
            clouds = Clouds(points, self.channels_of(points), up_axis=self._up_axis)
            if self.task.labels_each_point:  # The order of the points must still be checked.
                clouds = clouds.with_fields(original_points=points.detach())
        if isinstance(self.generator, SamplingGenerator) and batch is not None:
            self._generator_sample = self.generator.sample(clouds)
            generated = self._generator_sample.clouds
        else:
            generated = apply_augmentation(self.generator, clouds, preserves_point_order=True)
        check_labels_unchanged(self.generator, clouds, generated)
        return generated.points

    def generator_loss(self, clean: Prediction, augmented: Prediction, target: Tensor) -> Tensor:
        """Return the term of the generator's loss that depends on the classifier, as a scalar.

        Args:
            clean: The classifier's prediction for the generator's input.
            augmented: Its prediction for the generator's output.
            target: The result of `task.target` for the batch.
        """
        before, after = (self.each_loss(x.logits, target) for x in (clean, augmented))
        rho = self.rho(clean.logits, target)
        hardness = losses.compute_hardness_loss(before, after, rho, self.hardness_weight)
        return hardness + augmented.regulariser

    def shape_loss(self, points: Tensor, generated: Tensor) -> Tensor | float:
        """Return the term of the generator's loss that depends only on the clouds, as a scalar.

        By default it is `emd_weight` times their mean `emd`.

        Args:
            points: The generator's `[B, N, C]` input.
            generated: Its output.
        """
        return self.emd_weight * emd(points, generated).mean() if self.emd_weight else 0.0

    def classifier_loss(self, clean: Prediction, augmented: Prediction, target: Tensor) -> Tensor:
        """Return the loss that the classifier minimises, as a scalar.

        Args:
            clean: The classifier's prediction for the generator's input.
            augmented: Its prediction for the generator's output.
            target: The result of `task.target` for the batch.
        """
        loss = self.loss(clean.logits, target) + self.loss(augmented.logits, target)
        feature_term = self._compute_feature_term(clean, augmented)
        return loss + clean.regulariser + augmented.regulariser + feature_term

    def _compute_feature_term(self, clean: Prediction, augmented: Prediction) -> Tensor | float:
        if clean.features is not None and augmented.features is not None:
            loss = losses.compute_feature_loss(clean.features, augmented.features)
            return self.feature_weight * loss
        if self.feature_weight and not self._has_warned_about_features:
            self._has_warned_about_features = True
            name = type(internals.unwrap_compiled(self.classifier)).__name__
            rank_zero_warn(
                f"{name} gives no features, so feature_weight={self.feature_weight} has no effect. "
                "Return Prediction(logits, features) from its forward, or set feature_weight=0"
            )
        return 0.0

    def each_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the `[B]` value of `loss` for each cloud alone, which the generator's loss uses.

        Args:
            logits: The classifier's logits.
            target: The result of `task.target` for the batch.
        """
        if not is_overridden(self, "loss", ClassificationModule):
            return self.task.losses(logits, target, self.label_smoothing)
        return torch.stack(list(map(self.loss, logits.split(1), target.split(1))))

    def rho(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the `[B]` intended ratios of each augmented cloud's loss to the original's.

        Args:
            logits: The classifier's logits for the generator's input.
            target: The result of `task.target` for the batch.
        """
        return self.rho_scale * self.task.confidence(logits.detach(), target).exp()

    def adversary(self) -> nn.Module:
        """Return the submodule that the generator's optimizer trains."""
        return self.generator

    def update_generator(self) -> None:
        """Step the generator's optimizer, if there is one, without advancing `global_step`."""
        optimizer, other = manual_optimization.split_optimizers(self, self.adversary())
        if optimizer is not None:
            manual_optimization.step_uncounted(self.trainer, optimizer, other)

    def update_classifier(self) -> None:
        """Step the classifier's optimizer."""
        _, optimizer = manual_optimization.split_optimizers(self, self.adversary())
        optimizer.step()
        optimizer.zero_grad()

    def report_difficulty(
        self, points: Tensor, generated: Tensor, clean: Tensor, augmented: Tensor, target: Tensor
    ) -> None:
        """Log the mean increase of the loss as `train/hardness`, with `train/rho` and `train/emd`.

        Args:
            points: The generator's `[B, N, C]` input.
            generated: Its output.
            clean: The logits for `points`.
            augmented: The logits for `generated`.
            target: The result of `task.target` for the batch.
        """
        points, clean = points.detach(), clean.detach()
        loss_increase = self._compute_increase(clean, augmented, target)
        self.report(hardness=loss_increase.mean(), rho=self.rho(clean, target).mean())
        if generated.shape[1] == points.shape[1]:
            self.report(emd=lambda: emd(points, generated).mean())

    @outside_training_step
    def preview(self, points: Tensor, labels: Labels) -> dict[str, View]:
        self.views = {}
        augmented, labels = self.augment(points, labels)
        views = self.views or {"original": View(points), "augmented": View(augmented, 1.0)}
        with (
            torch.no_grad(),
            use_evaluation_mode(self.generator),
            disable_head_dropping(self.generator),
        ):
            generated = self._generate_for_batch(augmented.detach(), labels)
        self._generator_sample = None
        return views | {"generated": self.clouds(generated, labels).view(1.0)}

    @outside_training_step
    @manual_optimization.keep_monitors
    def configure_optimizers(self) -> Any:
        adversary_parameters = set(self.adversary().parameters())
        other_parameters = [p for p in self.parameters() if p not in adversary_parameters]
        entries = [build_classifier_optimizer(self, other_parameters)]
        if adversary_parameters:
            # Torch rejects an empty list of parameters, but accepts an empty group.
            parameters = list(self.generator.parameters())
            optimizer = self._build_generator_optimizer(parameters or [{"params": []}])
            schedule, interval = self.generator_scheduler, self.generator_scheduler_interval
            entries.append(attach_scheduler(self, optimizer, schedule, interval))
        schedulers = [entry["lr_scheduler"] for entry in entries if "lr_scheduler" in entry]
        return [entry["optimizer"] for entry in entries], schedulers

    def _build_generator_optimizer(self, parameters: Iterable) -> Optimizer:
        return self.generator_optimizer(parameters)

    def _build_optimization_callback(self) -> AdversarialOptimization:
        has_own_step = is_overridden(type(self), "training_step", AdversarialModule)
        return AdversarialOptimization(self, checks_returned_loss=has_own_step)

    def planned_steps(self) -> float:
        batch_count, epoch_count = self.trainer.num_training_batches, self.trainer.max_epochs or -1
        limits = [self.trainer.max_steps]
        if math.isfinite(batch_count):
            limits.append(math.ceil(batch_count / self.accumulate_grad_batches) * epoch_count)
        return min((limit for limit in limits if limit > 0), default=-1)

    def networks(self) -> list[nn.Module]:
        return [self.classifier, self.generator]
