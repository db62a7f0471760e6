"""Detects, in microseconds, a change to anything that a recorded graph holds as a constant."""

import inspect
import operator
from itertools import chain
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer

from lightning_pcaug import internals
from lightning_pcaug.callbacks.cuda_graph.safety import is_capture_safe

if TYPE_CHECKING:
    from lightning_pcaug.modules import ClassificationModule


class GraphGuard:
    """Guards a module's attributes, submodules, hooks and weight addresses, and its optimizers."""

    def __init__(self, trainer: Trainer, module: "ClassificationModule") -> None:
        self._trainer, self._module = trainer, module
        # A subclass's own attributes, such as counters, matter only if its code is in the step.
        self._guards_all_attributes = module.capture or is_capture_safe(module)
        declared_classes = (cls for cls in type(module).__mro__ if vars(cls).get("capture_safe"))
        self._setting_names = {"training", "augmenting"}.union(
            *(inspect.signature(cls.__init__).parameters for cls in declared_classes)  # type: ignore[misc]
        )
        submodules = list(module.modules())
        self._namespaces = [space for m in submodules for space in internals.get_namespaces(m)]
        self._namespaces += map(vars, submodules[1:])
        self._tensors = [*module.parameters(), *module.buffers()]
        self._objects, self._values = self._get_objects(), self._get_values()

    def is_unchanged(self) -> bool:
        objects = self._get_objects()
        return (
            len(objects) == len(self._objects)
            and all(map(operator.is_, objects, self._objects))
            and self._get_values() == self._values
        )

    def _get_objects(self) -> list[object]:
        """Return what is compared by identity."""
        values = (namespace.values() for namespace in self._namespaces)
        objects = list(chain.from_iterable(filter(None, values)))
        # `load_state_dict` replaces an optimizer's state and groups, so they are looked up again.
        for optimizer in self._trainer.optimizers:
            objects += optimizer.param_groups
            objects += chain.from_iterable(map(dict.values, optimizer.state.values()))
        return objects

    def _get_values(self) -> list[Any]:
        """Return what is compared by equality."""
        settings = [
            (name, value)
            for name, value in chain(vars(self._module).items(), self._module.hparams.items())
            if isinstance(value, int | float | str) and self._is_guarded(name)
        ]
        groups = [
            {name: value for name, value in group.items() if name not in ("params", "lr")}
            for optimizer in self._trainer.optimizers
            for group in optimizer.param_groups
        ]
        return [settings, groups, [(t.data_ptr(), t.requires_grad) for t in self._tensors]]

    def _is_guarded(self, name: str) -> bool:
        is_public = not name.startswith("_")
        return name in self._setting_names or (self._guards_all_attributes and is_public)
