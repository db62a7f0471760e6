"""Fused optimizers, which update all weights in a few kernels and can be captured."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer


def fuse_optimizer(optimizer: Optimizer, include_sgd: bool) -> bool:
    """Select torch's fused update where the user selected none. Return whether all groups have it.

    Fused SGD needs the same weights to have gradients at every step, as they do under capture.
    """
    if type(optimizer) not in ((Adam, AdamW, SGD) if include_sgd else (Adam, AdamW)):
        return False
    for group in optimizer.param_groups:
        is_default = (
            group["fused"] is None and group["foreach"] is None and not group["differentiable"]
        )
        if is_default and all(map(_is_fusable, group["params"])):
            group["fused"] = True
            for parameter in group["params"]:
                if "step" in (state := optimizer.state.get(parameter, {})):
                    state["step"] = state["step"].to(parameter.device, torch.float32)
    return all(group["fused"] for group in optimizer.param_groups)


def _is_fusable(parameter: torch.Tensor) -> bool:
    is_plain = type(parameter) is torch.nn.Parameter and parameter.is_contiguous()
    return is_plain and parameter.is_floating_point() and (parameter.is_cpu or parameter.is_cuda)


def initialize_missing_momentum(optimizer: Optimizer) -> None:
    """Give zero momentum to unfrozen weights: fused SGD needs it for all of a group, or none."""
    for group in optimizer.param_groups:
        if not (isinstance(optimizer, SGD) and group["fused"] and group["momentum"]):
            continue
        trainable = [parameter for parameter in group["params"] if parameter.requires_grad]
        missing = [p for p in trainable if "momentum_buffer" not in optimizer.state.get(p, {})]
        if len(missing) < len(trainable):
            for parameter in missing:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


class DeviceLearningRates:
    """Learning rates on the device, so that a scheduler changes them without a new recording."""

    def __init__(self, optimizers: Sequence[Optimizer], device: torch.device) -> None:
        self._groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._rates = [torch.zeros((), dtype=torch.float32, device=device) for _ in self._groups]

    def update(self) -> None:
        for group, rate in zip(self._groups, self._rates, strict=True):
            rate.fill_(group["lr"])

    @contextmanager
    def install(self) -> Iterator[None]:
        """Have the optimizers read these tensors. Schedulers and checkpoints keep their floats."""
        self.update()
        saved_groups = [dict(group) for group in self._groups]
        for group, rate in zip(self._groups, self._rates, strict=True):
            group.update(lr=rate, capturable=True)
        try:
            yield
        finally:
            for group, saved in zip(self._groups, saved_groups, strict=True):
                group.clear()
                group.update(saved)
