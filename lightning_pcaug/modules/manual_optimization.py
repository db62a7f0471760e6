"""Two optimizers under manual optimization, with a correct `global_step` and loss scale."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor, nn


def split_optimizers(
    module: LightningModule, adversary: nn.Module
) -> tuple[LightningOptimizer | None, LightningOptimizer]:
    """Return the optimizers of `adversary` and of the other parameters, in any configured order.

    An adversary without parameters needs no optimizer.
    """
    optimizers: Any = module.optimizers()
    adversary_ids = set(map(id, adversary.parameters()))
    if not isinstance(optimizers, list):
        if not adversary_ids:
            return None, optimizers
    elif len(optimizers) == 2:
        for first, second in optimizers, optimizers[::-1]:
            first_ids, second_ids = (set(map(id, _get_parameters(o))) for o in (first, second))
            if first_ids <= adversary_ids and not second_ids & adversary_ids:
                return first, second
    raise ValueError(
        f"{type(module).__name__}.configure_optimizers must give two optimizers, one for the "
        "generator's parameters alone and one for the classifier's. For other schemes, override "
        "update_generator and update_classifier too."
    )


def step_uncounted(
    trainer: Trainer, optimizer: LightningOptimizer, other: LightningOptimizer
) -> None:
    """Step `optimizer` without advancing `global_step`. `other` may hold accumulated gradients."""
    trainable = [parameter for parameter in _get_parameters(optimizer) if parameter.requires_grad]
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if not trainable or (scaler and all(parameter.grad is None for parameter in trainable)):
        return
    # A skipped layer gets the same update as one whose output was multiplied by zero.
    for parameter in trainable:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    scaled_gradients = [p.grad for p in _get_parameters(other) if scaler and p.grad is not None]
    previous_scale = scaler.get_scale() if scaler and scaled_gradients else 1.0
    # The strategy unscales and clips the gradients, and may change the loss scale.
    trainer.strategy.optimizer_step(optimizer.optimizer, lambda: None)
    optimizer.zero_grad()
    if scaler and scaled_gradients and (ratio := scaler.get_scale() / previous_scale) != 1:
        for gradient in scaled_gradients:
            gradient.mul_(ratio)


def _get_parameters(optimizer: LightningOptimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def keep_monitors(configure_optimizers: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Store each "monitor" on its scheduler: under manual optimization, Lightning discards it."""

    def move_monitors(entry: Any) -> None:
        if isinstance(entry, dict) and "monitor" in entry:
            scheduler: Any = entry.get("scheduler", entry.get("lr_scheduler"))
            scheduler = scheduler["scheduler"] if isinstance(scheduler, dict) else scheduler
            scheduler.monitor = entry.pop("monitor")
        if isinstance(entry, dict | list | tuple):
            for item in entry.values() if isinstance(entry, dict) else entry:
                move_monitors(item)

    @functools.wraps(configure_optimizers)
    def wrapper(module: Any) -> Any:
        configuration = configure_optimizers(module)
        move_monitors(configuration)
        return configuration

    return wrapper
