"""The gradient of a task's loss with respect to the points, from which saliency is computed."""

from collections.abc import Sequence

from torch import Tensor, nn

from lightning_pcaug.augment.saliency import compute_point_gradient
from lightning_pcaug.tasks.base import Task
from lightning_pcaug.tasks.labels import Labels


def compute_loss_gradient(
    task: Task, network: nn.Module, points: Tensor, labels: Labels, inputs: Sequence[Tensor]
) -> Tensor:
    """Return the `[B, N, 3]` gradient of each cloud's loss for `network(points, *inputs)`."""

    def compute_losses(logits: Tensor) -> Tensor:
        # Autograd cannot save a tensor that was created in inference mode.
        return task.losses(logits, task.target(labels, logits).clone())

    return compute_point_gradient(network, points, compute_losses, inputs)
