"""Checks that the components given to a module fulfil their contracts."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from lightning_pcaug.augment import Clouds, Scale, ScaleAndShift
from lightning_pcaug.internals import unwrap_compiled
from lightning_pcaug.models import Classifier, Generator, Segmenter
from lightning_pcaug.modes import find_tracking_norms
from lightning_pcaug.tasks import Classification, Segmentation, Task, validate_task

REMOVED_NAMES = {
    "prediction_with_mixing": "override prediction, which training_step calls while it mixes",
    "meet_data": "override bind_data(data), or the task's bind(metadata)",
    "upkeep": "return callbacks from configure_callbacks",
    "default_mixer": "pass `mixer` to the constructor",
    "make_generator_optimizer": "pass `generator_optimizer` to the constructor",
    "meet_split": "the datamodule follows module.split_record in restore_training_state",
}
# A generator that has had no gradient by then is unlikely to be skipping batches at random.
STEPS_BEFORE_GRADIENT_WARNING = 50


def select_task(task: Task | None, classifier: nn.Module) -> Task:
    """Return `task` after checking it against `classifier`, or the default task for that."""
    classifier = unwrap_compiled(classifier)
    if task is None:
        return Segmentation() if isinstance(classifier, Segmenter) else Classification()
    validate_task(task)
    if task.labels_each_point and isinstance(classifier, Classifier):
        raise ValueError(
            f"{type(classifier).__name__} labels whole clouds, but the task labels each point: "
            "use a Segmenter, as a classifier preset gives with segmentation"
        )
    return task


def check_scaling(task: Task, transforms: Any, votes: int) -> None:
    """Reject voting, and warn of scale transforms, if the labels may depend on a cloud's size."""
    if task.is_scale_invariant:
        return
    reason = f"which changes any target of {type(task).__name__} that depends on size"
    if votes > 1:
        raise ValueError(f"votes={votes} averages over rescaled clouds, {reason}: set votes=1")
    for transform in transforms.modules():
        if isinstance(transform, Scale | ScaleAndShift):
            rank_zero_warn(f"{type(transform).__name__} rescales the clouds, {reason}")


def check_trained_names(
    kind: str, trained: Sequence[str] | None, actual: Sequence[str] | None
) -> None:
    """Raise if the data's `actual` class or channel names differ from the `trained` ones."""
    if trained and actual is not None and list(actual) != list(trained):
        raise ValueError(
            f"the model was trained on other {kind} than this data has, so a score would be "
            f"wrong. Model: {', '.join(trained)}. Data: {', '.join(actual)}."
        )


def explain_forward_error(error: Exception, module: nn.Module, inputs: Sequence[Any]) -> None:
    """Add a note to `error`, from `module(*inputs)`, for each common mistake that may apply."""
    points = next(iter(inputs), None)
    if not isinstance(points, Tensor) or points.ndim != 3:
        return
    if isinstance(error, ValueError) and len(points) == 1 and find_tracking_norms(module):
        error.add_note(
            "This training batch holds one cloud, too few for batch norm: pass drop_last=True to "
            "the DataLoader, with a batch_size of at least 2"
        )
    if type(error) is RuntimeError and any(isinstance(m, nn.Conv1d) for m in module.modules()):
        error.add_note(
            f"The classifier receives [B, N, C] points, here {list(points.shape)}. If it expects "
            "[B, C, N], pass ChannelsFirst(network)"
        )


def check_labels_unchanged(generator: nn.Module, clouds: Clouds, generated: Clouds) -> None:
    """Raise if `generator` replaced a label field, as dropping points or mixing clouds does."""
    name = type(unwrap_compiled(generator)).__name__
    if any(generated.per_point.get(key) is not value for key, value in clouds.per_point.items()):
        raise ValueError(
            "P and P' share their part labels, so the generator must keep the points in order, "
            f"and {name} does not: make it a transform"
        )
    if any(generated.per_cloud.get(key) is not value for key, value in clouds.per_cloud.items()):
        raise ValueError(
            f"P and P' share their labels, but the generator {name} changes them: pass a mixer as "
            "`mixer` or in `transforms`"
        )


class GradientPathCheck:
    """Detects a generator whose trainable parameters never receive a gradient.

    A generator may skip a batch by returning its points unchanged, and a built-in one by `drop`.
    """

    def __init__(self) -> None:
        self._has_had_gradient = False
        self._step_count = 0

    def observe(self, generator: nn.Module, points: Tensor, generated: Tensor) -> None:
        """Check the output `generated` of one training step for the input `points`."""
        self._has_had_gradient |= generated.requires_grad
        if self._has_had_gradient or not any(p.requires_grad for p in generator.parameters()):
            return
        name = type(unwrap_compiled(generator)).__name__
        message = (
            f"the output of the generator {name} has no gradient path to its parameters, so they "
            "are not trained. Remove detach(), no_grad() or non-differentiable operations, or "
            "freeze it with requires_grad_(False)"
        )
        may_drop = any(isinstance(m, Generator) and m.drop for m in generator.modules())
        if not (may_drop or torch.equal(generated, points)):
            raise ValueError(message)
        self._step_count += 1
        if self._step_count == STEPS_BEFORE_GRADIENT_WARNING:
            rank_zero_warn(message)
