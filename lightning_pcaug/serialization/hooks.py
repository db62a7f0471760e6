"""Distinguishes the forward hooks that are part of a network from those that only observe it."""

from collections import Counter

from torch import nn

from lightning_pcaug import internals
from lightning_pcaug.serialization.specification import iterate_modules

# Each hook as the dotted path of its module and the id of its handle.
type Hooks = set[tuple[str, int]]


class HookTracker:
    """A hook is part of the network unless `wandb.watch` added it, or it was added during a run."""

    def __init__(self) -> None:
        self._observer_hooks: Hooks = set()
        # The network's hooks at the start of the current `Trainer` run; None between runs.
        self._initial_hooks: Hooks | None = None

    def start_run(self, root: nn.Module) -> None:
        # These are stored, since W&B's handles are unavailable after `wandb.finish`.
        self._observer_hooks |= _find_wandb_hooks(root)
        self._initial_hooks = _find_hooks(root) - self._observer_hooks

    def end_run(self, root: nn.Module) -> None:
        self._observer_hooks = _find_hooks(root) - self._find_network_hooks(root)
        self._initial_hooks = None

    def add_submodule(self, submodule: nn.Module, path: str) -> None:
        """Count the existing hooks of a `submodule` that is assigned during a run as its own."""
        if self._initial_hooks is not None:
            self._initial_hooks |= _find_hooks(submodule, path) - self._observer_hooks

    def count_network_hooks(self, root: nn.Module) -> Counter[str]:
        """Return the number of forward hooks that are part of the network, by path."""
        return Counter(path for path, _ in self._find_network_hooks(root))

    def _find_network_hooks(self, root: nn.Module) -> Hooks:
        hooks = _find_hooks(root) - self._observer_hooks - _find_wandb_hooks(root)
        return hooks if self._initial_hooks is None else hooks & self._initial_hooks


def count_forward_hooks(root: nn.Module) -> dict[str, int]:
    """Return the number of forward hooks on each module in `root` that has any, by path."""
    return dict(Counter(path for path, _ in sorted(_find_hooks(root))))


def _find_hooks(root: nn.Module, root_path: str = "") -> Hooks:
    return {
        (path, hook_id)
        for path, module in iterate_modules(root, root_path)
        for hook_id in internals.get_forward_hook_ids(module)
    }


def _find_wandb_hooks(root: nn.Module) -> Hooks:
    wandb_ids = internals.get_wandb_hook_ids(root)
    return {(path, hook_id) for path, hook_id in _find_hooks(root) if hook_id in wandb_ids}
