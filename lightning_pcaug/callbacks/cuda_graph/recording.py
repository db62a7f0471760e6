"""The inputs and outputs of a recorded step."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_pcaug.callbacks.cuda_graph.optimizers import DeviceLearningRates
from lightning_pcaug.structures import Clouds

if TYPE_CHECKING:
    from lightning_pcaug.modules import ClassificationModule


class Recording:
    """The tensors that a graph reads and writes, and the attributes that the step set."""

    def __init__(
        self,
        module: "ClassificationModule",
        batch: Any,
        outputs: Any,
        learning_rates: DeviceLearningRates,
        update_count: int,
        log_calls: list[Callable[[], None]],
    ) -> None:
        self.update_count, self.log_calls = update_count, log_calls
        self._module, self._learning_rates = module, learning_rates
        self._inputs, self._outputs = list_tensors(batch), outputs
        self._views, self._reported = module.views, module.reported
        self._recorded_inputs = module.recorded_inputs
        self._gradients = [(p, p.grad) for p in module.parameters() if p.grad is not None]

    def load_inputs(self, batch: Any) -> None:
        """Copy `batch` and the current learning rates into the graph's tensors."""
        for static, new in zip(self._inputs, list_tensors(batch), strict=True):
            static.copy_(new)
        self._learning_rates.update()

    def publish_outputs(self) -> Any:
        """Set the module's attributes as an eager step would, and return the step's outputs."""
        module = self._module
        module.views, module.reported = self._views, dict(self._reported)
        if module.recorded_inputs is not None:
            module.recorded_inputs = self._recorded_inputs
        if any(parameter.grad is not gradient for parameter, gradient in self._gradients[:1]):
            for parameter, gradient in self._gradients:
                parameter.grad = gradient
        return apply_to_collection(self._outputs, Tensor, Tensor.clone)


def map_tensors(batch: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Return `batch` with `function` applied to each of its tensors, in a fixed order."""

    def convert(value: Tensor | Clouds) -> Tensor | Clouds:
        return value.map_tensors(function) if isinstance(value, Clouds) else function(value)

    return apply_to_collection(batch, (Tensor, Clouds), convert)


def list_tensors(batch: Any) -> list[Tensor]:
    tensors: list[Tensor] = []

    def append_tensor(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(batch, append_tensor)
    return tensors
