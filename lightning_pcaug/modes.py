"""Queries of the execution mode, and contexts that run a network without modifying it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, distributed, nn


def can_read_without_sync(tensor: Tensor) -> bool:
    """Return False if reading the values would stall a GPU or split a compiled graph."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def has_other_processes() -> bool:
    return distributed.is_available() and distributed.is_initialized()


@contextmanager
def freeze_parameters(network: nn.Module, excluded: nn.Module | None = None) -> Iterator[None]:
    """Disable gradients for the parameters of `network`, except those of `excluded`."""
    excluded_ids = set() if excluded is None else set(map(id, excluded.parameters()))
    frozen = [p for p in network.parameters() if p.requires_grad and id(p) not in excluded_ids]
    for parameter in frozen:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(True)


@contextmanager
def use_evaluation_mode(network: nn.Module) -> Iterator[None]:
    """Set evaluation mode, and restore each submodule's own mode afterwards."""
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def find_tracking_norms(network: nn.Module) -> list[nn.Module]:
    """Return the normalization layers that currently update running statistics."""
    return [m for m in network.modules() if m.training and vars(m).get("track_running_stats")]


@contextmanager
def disable_running_stats(network: nn.Module) -> Iterator[None]:
    """Make norms in training mode use batch statistics, and not update the running ones."""
    norms = find_tracking_norms(network)
    for norm in norms:
        vars(norm)["track_running_stats"] = False
    try:
        yield
    finally:
        for norm in norms:
            vars(norm)["track_running_stats"] = True
