"""Builds optimizers and schedulers from the callables that a module was given."""

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

if TYPE_CHECKING:
    from lightning_pcaug.modules import ClassificationModule

OptimizerCallable = Callable[[Iterable], Optimizer]
Schedule = Literal["cosine"] | Callable[[Optimizer], LRScheduler] | None
Interval = Literal["step", "epoch"] | None
MIN_LR_FACTOR = 0.01


def build_classifier_optimizer(
    module: "ClassificationModule", parameters: Iterable[nn.Parameter]
) -> dict[str, Any]:
    """Return the entry of `configure_optimizers` for `module.optimizer` and `module.scheduler`."""
    groups: Iterable[Any] = parameters
    if not module.decay_norms_and_biases:
        parameters = list(parameters)
        groups = [
            {"params": [p for p in parameters if p.ndim > 1]},
            {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]
    optimizer = module.optimizer(groups)
    if (lr := getattr(module, "lr", None)) is not None:
        for group in optimizer.param_groups:
            group["lr"] = lr
    return attach_scheduler(
        module, optimizer, module.scheduler, module.scheduler_interval, module.lr_warmup
    )


def attach_scheduler(
    module: "ClassificationModule",
    optimizer: Optimizer,
    schedule: Schedule,
    interval: Interval,
    warmup_fraction: float = 0.0,
) -> dict[str, Any]:
    """Return an entry of `configure_optimizers` that holds `optimizer` and its scheduler."""
    if interval not in ("step", "epoch", None):
        raise ValueError(f"a scheduler's interval must be 'step' or 'epoch', got {interval!r}")
    if schedule is None:
        return {"optimizer": optimizer}
    config: dict[str, Any]
    if callable(schedule):
        scheduler = schedule(optimizer)
        default_interval = "step" if isinstance(scheduler, OneCycleLR | CyclicLR) else "epoch"
        config = {"scheduler": scheduler, "interval": interval or default_interval}
        if isinstance(scheduler, ReduceLROnPlateau):
            # The subclass in `lightning.pytorch.cli` has its own `monitor` argument.
            monitor = getattr(scheduler, "monitor", None)
            config["monitor"] = monitor or _select_plateau_metric(module, scheduler.mode)
    elif schedule == "cosine":
        cosine = _build_cosine_scheduler(optimizer, module.planned_steps, warmup_fraction)
        config = {"scheduler": cosine, "interval": "step"}
    else:
        raise ValueError(f"a scheduler must be 'cosine', a callable or None, got {schedule!r}")
    return {"optimizer": optimizer, "lr_scheduler": config}


def _select_plateau_metric(module: "ClassificationModule", mode: str) -> str:
    """Return the validation metric that selects checkpoints, if its direction is `mode`."""
    for callback in module.trainer.checkpoint_callbacks:
        monitor = getattr(callback, "monitor", None) or ""
        if monitor.startswith("val") and getattr(callback, "mode", None) == mode:
            return monitor
    primary_metric = module.task.primary_metric
    if mode == "max" and primary_metric.mode == "min":
        raise ValueError(
            f"ReduceLROnPlateau has mode='max', but val/loss and val/{primary_metric.name} are "
            "minimized: pass mode='min'"
        )
    return "val/loss" if mode == "min" else f"val/{primary_metric.name}"


def _build_cosine_scheduler(
    optimizer: Optimizer, get_step_count: Callable[[], float], warmup_fraction: float
) -> LambdaLR:
    def compute_lr_factor(step: int) -> float:
        # `get_step_count` starts the loader, which must wait until a resumed epoch is known.
        if step == 0:
            return MIN_LR_FACTOR if warmup_fraction else 1.0
        if not 0 < (step_count := get_step_count()) < math.inf:
            return 1.0
        if step < warmup_fraction * step_count:
            return MIN_LR_FACTOR + (1 - MIN_LR_FACTOR) * step / (warmup_fraction * step_count)
        progress = min((step / step_count - warmup_fraction) / (1 - warmup_fraction), 1)
        return MIN_LR_FACTOR + (1 - MIN_LR_FACTOR) * (1 + math.cos(math.pi * progress)) / 2

    return LambdaLR(optimizer, compute_lr_factor)
