"""Every use of another library's private names. `tests/test_internals.py` tests each."""

import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

_COMPILED = "_orig_mod"
# Lightning assigns this attribute of a LightningModule before and after every hook.
HOOK_NAME_ATTRIBUTE = "_current_fx_name"


def unwrap_compiled(value: Any) -> Any:
    """Return the module inside a `torch.compile` wrapper, or else `value`."""
    return get_submodules(value).get(_COMPILED, value) if isinstance(value, nn.Module) else value


def remove_compiled_prefixes(name: str) -> str:
    """Return a weight's `name` without the prefixes of `torch.compile` wrappers."""
    return name.replace(f"{_COMPILED}.", "")


def is_compiled(module: nn.Module) -> bool:
    return (
        unwrap_compiled(module) is not module or vars(module).get("_compiled_call_impl") is not None
    )


def is_converted_norm(module: Any) -> bool:
    """Return whether `sync_batchnorm` substituted `module` for a batch norm, or reverted it."""
    return type(module).__name__ in ("SyncBatchNorm", "_BatchNormXd")


def get_submodules(module: nn.Module) -> dict[str, Any]:
    """Return the direct submodules. Unlike `named_children`, this keeps duplicates."""
    return vars(module).get("_modules", {})


def get_forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def get_forward_hook_ids(module: nn.Module) -> list[int]:
    """Return the id of the handle of each of `get_forward_hooks`."""
    return [*module._forward_pre_hooks, *module._forward_hooks]


def get_wandb_hook_ids(root: nn.Module) -> set[int]:
    """Return the handle ids of the hooks that the active W&B run's `watch` added in `root`."""
    names = [name for m in root.modules() for name in vars(m).get("_wandb_hook_names", ())]
    run = getattr(sys.modules.get("wandb"), "run", None)
    if not names or run is None:
        return set()
    handles = run._torch._hook_handles
    return {handles[name].id for name in names if name in handles}


def has_hooks(module: nn.Module) -> bool:
    """Return whether `module`, or one of its own parameters, has a forward or backward hook."""
    parameter_hooks = [p._backward_hooks for p in module.parameters(recurse=False)]
    return any([*_get_hook_dictionaries(module), *parameter_hooks])


def get_namespaces(module: nn.Module) -> list[dict[Any, Any]]:
    """Return the dictionaries, beside `vars`, of a module's submodules, tensors and hooks."""
    return [module._modules, module._parameters, module._buffers, *_get_hook_dictionaries(module)]


def _get_hook_dictionaries(module: nn.Module) -> list[dict[int, Any]]:
    forward = [module._forward_pre_hooks, module._forward_hooks]
    return [*forward, module._backward_pre_hooks, module._backward_hooks]


def get_configured_arguments() -> dict[str, Any]:
    """Return the config's arguments for the module that a LightningCLI is constructing."""
    from lightning.pytorch.core.mixins.hparams_mixin import _given_hyperparameters

    return dict(_given_hyperparameters.get() or {})


def use_hyperparameters(hyperparameters: dict[str, Any]) -> AbstractContextManager[None]:
    """Make `save_hyperparameters` store this plain data, as it does under a LightningCLI."""
    from lightning.pytorch.core.mixins.hparams_mixin import _given_hyperparameters_context

    instantiator = "lightning.pytorch.cli.instantiate_module"
    return _given_hyperparameters_context(hyperparameters, instantiator)


def allow_unused_parameters(strategy: Any) -> None:
    """Set DDP's `find_unused_parameters`, for backward passes that skip some parameters."""
    strategy._ddp_kwargs["find_unused_parameters"] = True


def is_logging_step(trainer: Any) -> bool:
    """Return whether the loggers will receive this batch's values."""
    return trainer._logger_connector.should_update_logs


def is_backward_skipped(trainer: Any) -> bool:
    """Return whether this epoch only updates batch norm, as after stochastic weight averaging."""
    return trainer.fit_loop._skip_backward


def get_optimization_loop(trainer: Any) -> Any:
    """Return the loop whose `run` passes one batch to `training_step` and the optimizers."""
    loop = trainer.fit_loop.epoch_loop
    is_automatic = trainer.lightning_module.automatic_optimization
    return loop.automatic_optimization if is_automatic else loop.manual_optimization


def add_global_steps(trainer: Any, step_count: int) -> None:
    """Advance `global_step` for updates that bypassed the optimization loop."""
    loop = get_optimization_loop(trainer)
    is_automatic = trainer.lightning_module.automatic_optimization
    progress = loop.optim_progress.optimizer.step if is_automatic else loop.optim_step_progress
    for tracker in progress.total, progress.current:
        tracker.ready = tracker.completed = tracker.completed + step_count


def restart_training_loader(trainer: Any, skipped_batch_count: int = 0) -> None:
    """Recreate the epoch's iterator, as Lightning does in every epoch but the first."""
    fetcher = iter(trainer.fit_loop._data_fetcher)
    for _ in range(skipped_batch_count):
        next(fetcher)
    fetcher.fetched = 0  # The loop adds its count of completed batches.


def get_training_position(checkpoint: dict[str, Any]) -> tuple[int, int]:
    """Return a checkpoint's completed epochs, and the completed batches of the next epoch."""
    loop = checkpoint["loops"]["fit_loop"]
    started_epoch_count = loop["epoch_progress"]["current"]["started"]
    batches = loop["epoch_loop.batch_progress"]
    batch_count = batches["current"]["processed"]
    is_complete = batches["is_last_batch"] and batch_count == batches["current"]["ready"]
    if is_complete or not started_epoch_count:
        return started_epoch_count, 0
    return started_epoch_count - 1, batch_count


def get_loader_states(checkpoint: dict[str, Any]) -> list[Any]:
    """Return the saved states of the training loaders that are stateful."""
    return checkpoint["loops"]["fit_loop"]["state_dict"].get("combined_loader", [])


def restore_training_loader(trainer: Any, states: list[Any]) -> None:
    trainer.fit_loop._combined_loader._load_state_dicts(states)
    restart_training_loader(trainer)


def rewind_to_epoch(checkpoint: dict[str, Any], epoch: int) -> None:
    """Edit `checkpoint` to resume at the start of `epoch`, wherever in it it was saved."""
    loop = checkpoint["loops"]["fit_loop"]
    batches = loop["epoch_loop.batch_progress"]
    if batches["total"]["completed"] < batches["total"]["processed"]:  # Saved at a batch's end.
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += 1
    batches["is_last_batch"] = True
    for counts, value in (
        (loop["epoch_progress"]["total"], epoch),
        (loop["epoch_progress"]["current"], epoch),
        (batches["total"], batches["total"]["processed"]),
        (batches["current"], 0),
    ):
        counts.update(dict.fromkeys(counts, value))


def resume_from_batch(trainer: Any, batch_count: int) -> None:
    """At the start of a rewound epoch, mark `batch_count` batches as complete."""
    loop = trainer.fit_loop.epoch_loop
    trainer.fit_loop._restarting = False
    loop.restarting = batch_count > 0  # Otherwise `reset` sets the count to zero.
    loop.batch_progress.is_last_batch = False
    loop.batch_progress.current.increment_by(batch_count)
    loop.update_restart_stage()

    def reset_without_warning() -> None:
        # `reset` warns that the loader cannot resume, but the caller has already positioned it.
        del loop.reset
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            loop.reset()

    loop.reset = reset_without_warning
