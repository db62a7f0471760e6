"""Calls any network for its `Prediction`."""

import inspect
from typing import Any

from torch import Tensor, nn

from lightning_pcaug.annotations import quote_unresolved_annotations
from lightning_pcaug.internals import unwrap_compiled
from lightning_pcaug.models.classifier import Classifier
from lightning_pcaug.models.outputs import Prediction, collect_predictions, find_sources
from lightning_pcaug.models.segmenter import Segmenter


def predict(model: nn.Module, *inputs: Any, network: nn.Module | None = None) -> Prediction:
    """Call a network, and return its logits as a `Prediction`.

    The result has the features and regulariser of the `Prediction` that the logits were computed
    from during the call, if there was one.

    Args:
        model: A network, or a module that wraps one.
        *inputs: The points, and any further arguments of `model`.
        network: The network inside `model`, which error messages name.

    Raises:
        ValueError: If it is ambiguous which `Prediction` belongs to the logits.
    """
    network = unwrap_compiled(model if network is None else network)
    with collect_predictions() as predictions:
        output = model(*inputs)
    if isinstance(output, Prediction):
        return output
    sources = find_sources(output, predictions) if isinstance(output, Tensor) else []
    if len(sources) > 1:
        raise ValueError(
            f"{type(network).__name__} creates {len(sources)} Predictions for one output, so its "
            "features and regulariser are ambiguous: return Prediction(logits, features, "
            "regulariser) from its forward"
        )
    if sources:
        return Prediction(output, sources[0].features, sources[0].regulariser)
    if network.training and not predictions:
        _check_unused_predict(type(network))
    return Prediction(output)


def _check_unused_predict(network_class: type) -> None:
    """Raise if the class has a `predict` method whose regulariser training might be missing."""
    method = getattr(network_class, "predict", None)
    if not inspect.isfunction(method) or method in (Classifier.predict, Segmenter.predict):
        return
    quote_unresolved_annotations(network_class)
    return_type = method.__annotations__.get("return", Prediction)
    if return_type is Prediction or str(return_type).rpartition(".")[2] == "Prediction":
        raise ValueError(
            f"{network_class.__name__}.forward does not call its method predict. If predict "
            "returns a Prediction, return that from forward. If it is unrelated to training, "
            "annotate its return type, as in `def predict(self, points) -> Tensor`, or pass "
            "nn.Sequential(network)"
        )
