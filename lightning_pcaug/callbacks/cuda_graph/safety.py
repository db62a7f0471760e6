"""Decides whether a training step may be captured. A CUDA graph replays kernels, not Python.

A class declares `capture_safe = True` in its own body if its code launches the same operations at
every step, given the same public attributes. The declaration is not inherited.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.core.hooks import CheckpointHooks, DataHooks, ModelHooks
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from lightning_pcaug import internals
from lightning_pcaug.augment import Compose
from lightning_pcaug.serialization.classes import is_overridden

if TYPE_CHECKING:
    from lightning_pcaug.modules import ClassificationModule

# Of the hooks of Lightning's mixins and callbacks, only these run inside the captured step.
LIGHTNING_STEP_HOOKS = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)


def outside_training_step[Method: Callable[..., Any]](method: Method) -> Method:
    """Declare that the training step never calls `method`, so that an override allows capture."""
    method.is_outside_training_step = True  # type: ignore[attr-defined]
    return method


def is_capture_safe(instance: object) -> bool:
    """Return whether the instance's own class declares `capture_safe`, or is one of torch's."""
    cls = type(instance)
    if "capture_safe" in vars(cls):
        return bool(instance.capture_safe)  # type: ignore[attr-defined]
    if isinstance(instance, nn.Module) and parametrize.is_parametrized(instance):
        cls = parametrize.type_before_parametrizations(instance)
    namespaces = nn, parametrize, parametrizations
    return any(getattr(namespace, cls.__name__, None) is cls for namespace in namespaces)


def find_unsupported_reason(trainer: Trainer, module: "ClassificationModule") -> str | None:
    """Return why the training step cannot be one graph, or None if it can."""
    if torch.is_anomaly_enabled():
        return "anomaly detection is on"
    if not isinstance(trainer.strategy, SingleDeviceStrategy):
        return "it runs in several processes"
    if max(trainer.accumulate_grad_batches, getattr(module, "accumulate_grad_batches", 1)) > 1:
        return "gradients are accumulated"
    if getattr(module, "mix_depth", 0):
        return "the depth of mixing differs from step to step"
    if module.refocus_drop:
        return "the number of points differs from step to step"
    if getattr(trainer.precision_plugin, "scaler", None):
        return "16-mixed scales the loss on the host; bf16-mixed does not"
    if not module.capture and (name := next(_find_undeclared_code(trainer, module), None)):
        return (
            f"a graph would run {name} only once. If your code launches the same operations at "
            "every step of an epoch, pass capture=True (--model.capture true)"
        )
    return None


def _find_undeclared_code(trainer: Trainer, module: nn.Module) -> Iterator[str]:
    """Yield the names of code that runs in the step and is not declared capture-safe."""
    yield from _find_undeclared_overrides(module)
    for path, submodule in module.named_modules():
        if type(submodule) is Compose and not submodule.capture_safe:
            yield f"a function in {path}"
        is_replaced = internals.is_compiled(submodule) or "forward" in vars(submodule)
        if is_replaced or (path and not is_capture_safe(submodule)):
            yield f"{path} ({type(submodule).__name__})"
        if internals.has_hooks(submodule):
            yield f"a hook on {path or 'the module'}"
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for name in () if is_capture_safe(callback) else LIGHTNING_STEP_HOOKS:
            if is_overridden(type(callback), name, Callback):
                yield f"{type(callback).__name__}.{name}"


def _find_undeclared_overrides(module: nn.Module) -> Iterator[str]:
    """Yield the step's methods, and the properties, that an undeclared subclass defines."""
    declared_class = next(cls for cls in type(module).__mro__ if vars(cls).get("capture_safe"))
    for name in dir(type(module)):
        actual = inspect.getattr_static(module, name)
        declared = inspect.getattr_static(declared_class, name, None)
        is_step_method = inspect.isfunction(declared) and _may_run_in_step(declared_class, name)
        if actual is not declared and (is_step_method or isinstance(actual, property)):
            yield f"{type(module).__name__}.{name}"


def _may_run_in_step(module_class: type, name: str) -> bool:
    if name in ("__init__", "lr_scheduler_step"):
        return False
    if any(name in vars(hooks) for hooks in (ModelHooks, DataHooks, CheckpointHooks)):
        return name in LIGHTNING_STEP_HOOKS
    definitions = (vars(cls).get(name) for cls in module_class.__mro__)
    return not any(hasattr(method, "is_outside_training_step") for method in definitions)
