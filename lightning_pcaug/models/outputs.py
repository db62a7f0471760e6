"""A network's outputs, and how a `Prediction` created inside `forward` reaches its caller."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node


class _Collector(threading.local):
    def __init__(self) -> None:
        self.predictions: list[Prediction] | None = None


_collector = _Collector()


@dataclass(frozen=True)
class Prediction:
    """A network's logits, with the pooled features and the extra loss term that training uses.

    A network's `forward` may return one. If it creates one but returns logits computed from it,
    training still uses that one's `features` and `regulariser`.

    Attributes:
        logits: `[B, num_classes]`, or `[B, N, num_parts]` for segmentation.
        features: `[B, F]` pooled features. `AdversarialModule` penalises their difference between a
            cloud and its augmented copy.
        regulariser: A scalar that is added to the training loss.
    """

    logits: Tensor
    features: Tensor | None = None
    regulariser: Tensor | float = 0.0

    def __post_init__(self) -> None:
        if _collector.predictions is not None:
            _collector.predictions.append(self)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.logits, self.features, self.regulariser))

    def detach(self) -> "Prediction":
        """Return a copy whose tensors are detached from the autograd graph."""
        values: list[Any] = [x.detach() if isinstance(x, Tensor) else x for x in self]
        return Prediction(*values)


def get_logits(output: Tensor | Prediction) -> Tensor:
    """Return the logits of whichever type a network's `forward` returned."""
    return output.logits if isinstance(output, Prediction) else output


@contextmanager
def collect_predictions() -> Iterator[list[Prediction]]:
    """Yield a list that receives each `Prediction` created in this thread inside the context."""
    outer, _collector.predictions = _collector.predictions, []
    try:
        yield _collector.predictions
    finally:
        _collector.predictions = outer


def find_sources(logits: Tensor, predictions: Sequence[Prediction]) -> list[Prediction]:
    """Return those of `predictions`, given in order of creation, that `logits` derive from.

    A `Prediction` that is built from an earlier one supersedes it.
    """
    for prediction in reversed(predictions):
        if prediction.logits is logits:
            return [prediction]
    if predictions and logits.grad_fn is not None:
        return _search_autograd_graph(logits.grad_fn, predictions)
    # Without an autograd graph, only shared features show that one supersedes another.
    return list({id(prediction.features): prediction for prediction in predictions}.values())


def _search_autograd_graph(root: Node, predictions: Sequence[Prediction]) -> list[Prediction]:
    """Return the first `Prediction` on each path from `root` towards the inputs."""
    index_by_node = {
        tensor.grad_fn: index
        for index, prediction in enumerate(predictions)
        for tensor in (prediction.logits, prediction.features)
        if isinstance(tensor, Tensor) and tensor.grad_fn is not None
    }
    found_indices, visited, pending = set(), {root}, [root]
    while pending:
        node = pending.pop()
        if node in index_by_node:
            found_indices.add(index_by_node[node])
            continue
        parents = {parent for parent, _ in node.next_functions if parent is not None}
        pending.extend(parents - visited)
        visited |= parents
    return [predictions[index] for index in sorted(found_indices)]
