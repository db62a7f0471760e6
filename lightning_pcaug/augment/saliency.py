"""The influence of each point on a network's loss."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_pcaug.modes import freeze_parameters, use_evaluation_mode
from lightning_pcaug.ops.checks import check_clouds, check_count, check_range, to_full_precision
from lightning_pcaug.structures import Clouds

_cross_entropy = partial(F.cross_entropy, reduction="none")


def loss_gradient(
    classifier: nn.Module,
    points: Tensor,
    labels: Tensor,
    losses: Callable[[Tensor, Tensor], Tensor] = _cross_entropy,
    inputs: Sequence[Tensor] = (),
) -> Tensor:
    """Return the gradient of each cloud's loss with respect to its coordinates.

    The classifier runs in evaluation mode, and its parameters receive no gradient. `Mixer.saliency`
    converts the result to one score per point.

    Args:
        classifier: A network from points to logits.
        points: The `[B, N, C]` clouds.
        labels: Their `[B]` class indices.
        losses: A function from logits and labels to `[B]` losses. By default, the cross-entropy.
        inputs: Further arguments of `classifier`, after the points.

    Returns:
        The `[B, N, 3]` gradient.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> points, labels = torch.rand(2, 64, 3), torch.tensor([0, 1])
        >>> pcaug.loss_gradient(pcaug.PointNet(num_classes=2), points, labels).shape
        torch.Size([2, 64, 3])
    """
    check_clouds(points)

    def compute_losses(logits: Tensor) -> Tensor:
        return losses(logits, (labels if labels.ndim > 2 else labels.long()).clone())

    return compute_point_gradient(classifier, points, compute_losses, inputs)


def compute_point_gradient(
    network: nn.Module,
    points: Tensor,
    compute_losses: Callable[[Tensor], Tensor],
    inputs: Sequence[Tensor] = (),
) -> Tensor:
    """Return `loss_gradient` for any function from logits to `[B]` losses.

    Under `torch.inference_mode`, `compute_losses` must clone the tensors that it uses.
    """
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        use_evaluation_mode(network),
        freeze_parameters(network),
    ):
        points = points.detach().clone().requires_grad_()
        output = network(points, *map(Tensor.clone, inputs))
        logits = output if isinstance(output, Tensor) else output.logits
        loss = compute_losses(to_full_precision(logits)).sum()
        return to_full_precision(torch.autograd.grad(loss, points)[0][..., :3])


def compute_radial_saliency(points: Tensor, gradient: Tensor) -> Tensor:
    """Return `[B, N]`: how much the loss would rise if each point moved to its cloud's median."""
    xyz = to_full_precision(points[..., :3])
    # On a GPU, `median` raises an error in deterministic mode.
    outward = xyz - xyz.sort(1).values[:, None, (xyz.shape[1] - 1) // 2]
    return -outward.norm(dim=2) * (outward * gradient).sum(2)


def drop_salient_points(
    classifier: nn.Module, points: Tensor, labels: Tensor, count: int, step: int = 5
) -> Tensor:
    """Remove the points that a classifier depends on most, to test its robustness.

    A point's saliency is the increase of the loss, estimated from the gradient, if the point moved
    to its cloud's median.

    Args:
        classifier: A network from points to logits.
        points: The `[B, N, C]` clouds.
        labels: Their `[B]` class indices.
        count: The number of points to remove from each cloud, from 0 to N - 1.
        step: The number of points to remove before the saliency is computed again; at least 1.

    Returns:
        The `[B, N - count, C]` remaining points, in their original order.

    Examples:
        >>> import torch
        >>> import lightning_pcaug as pcaug
        >>> points, labels = torch.rand(2, 64, 3), torch.tensor([0, 1])
        >>> classifier = pcaug.PointNet(num_classes=2)
        >>> pcaug.drop_salient_points(classifier, points, labels, count=10).shape
        torch.Size([2, 54, 3])
    """

    def compute_gradient(clouds: Clouds) -> Tensor:
        return loss_gradient(classifier, clouds.points, labels)

    return remove_salient_points(Clouds(points), compute_gradient, count, step).points


def remove_salient_points(
    clouds: Clouds, compute_gradient: Callable[[Clouds], Tensor], count: int, step: int
) -> Clouds:
    """Apply `drop_salient_points` to dense clouds with fields, given the gradient of their loss."""
    check_range(count, "count", 0, clouds.points.shape[1] - 1)
    check_count(step, "step")
    final_size = clouds.points.shape[1] - count
    while (size := clouds.points.shape[1]) > final_size:
        scores = compute_radial_saliency(clouds.points, compute_gradient(clouds))
        kept = scores.argsort(dim=1, stable=True)[:, : max(size - step, final_size)]
        clouds = clouds.take(kept.sort().values)
    return clouds
