"""The base of the built-in classifiers: stages, a pooling and a head."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_pcaug.models.outputs import Prediction
from lightning_pcaug.models.pointwise import Pointwise
from lightning_pcaug.models.radii import BallNetwork
from lightning_pcaug.ops.checks import check_clouds, check_count, check_range
from lightning_pcaug.serialization.specification import Serializable


class Level(NamedTuple):
    """The points and features between two stages of a `Classifier` or `Segmenter`.

    Attributes:
        xyz: The `[B, M, 3]` coordinates of the M points that remain.
        features: Their `[B, M, D]` features. Before the first stage, all channels of the input.
        regulariser: A scalar that the stage adds to the training loss, if any.
        ordered: Whether the points are in the order of farthest-point sampling, so that the next
            stage can subsample them by taking the first ones.
        neighbours: The `[B, M, k]` indices of each point's nearest neighbours, if the next stage
            can reuse them.
    """

    xyz: Tensor
    features: Tensor
    regulariser: Tensor | None = None
    ordered: bool = False
    neighbours: Tensor | None = None


Stage = Callable[[Level], Level]
Visitor = Callable[[list[Level]], list[Level]]


class Encoder(Serializable, nn.Module):
    """The base of classifiers and segmenters: a sequence of stages."""

    _visitors: tuple[Visitor, ...] = ()

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        check_range(in_channels, "in_channels", 3)
        self.in_channels = in_channels

    def stages(self) -> Sequence[Stage]:
        """Return the network's stages in order: functions from one `Level` to the next."""
        raise NotImplementedError

    def encode(self, points: Tensor, depth: int | None = None) -> list[Level]:
        """Return the input as a `Level`, followed by the output of each stage.

        Args:
            points: The `[B, N, in_channels]` clouds.
            depth: The number of stages to run. By default, all.
        """
        check_clouds(points, channel_count=self.in_channels)
        if points.shape[2] != self.in_channels:
            raise ValueError(
                f"{type(self).__name__} was built with in_channels={self.in_channels}, "
                f"but the points are {list(points.shape)}"
            )
        return self.run_stages([self.build_input_level(points)], depth)

    def build_input_level(self, points: Tensor) -> Level:
        """Return the level that the first stage receives.

        Args:
            points: The `[B, N, in_channels]` clouds.
        """
        return Level(points[..., :3], points)

    def run_stages(self, levels: Sequence[Level], depth: int | None = None) -> list[Level]:
        """Return `levels`, followed by the outputs of the stages that have not run yet.

        Args:
            levels: The levels so far, from `encode`.
            depth: The total number of stages after which to stop. By default, all.
        """
        levels = list(levels)
        for stage in self.stages()[len(levels) - 1 : depth]:
            levels.append(stage(levels[-1]))
            for visit in self._visitors:
                levels = visit(levels)
        return levels

    @contextmanager
    def after_each_stage(self, visit: Visitor) -> Iterator[None]:
        """Return a context manager inside which a function can replace the levels.

        Args:
            visit: Called after each stage with the levels so far. It returns those to continue
                from.
        """
        previous = self._visitors
        self._visitors = (*previous, visit)
        try:
            yield
        finally:
            self._visitors = previous


class Classifier(Encoder):
    """The base class of networks from `[B, N, in_channels]` points to `[B, num_classes]` logits.

    Any `nn.Module` from points to logits can be trained. This class divides a network into stages,
    a pooling and a head, so that `CutMixModule` can also mix features between stages. A subclass
    implements `stages` and `pool`, and sets `head` and `feature_width`.

    Args:
        num_classes: The number of classes, which is the number of logits.
        in_channels: The number of channels of each point: 3 for xyz, 6 with normals.

    Attributes:
        head: Maps the pooled features to logits.
        feature_width: The number of pooled features, which `extract_features` returns.
    """

    head: nn.Module
    feature_width: int

    def __init__(self, num_classes: int, in_channels: int) -> None:
        super().__init__(in_channels)
        check_count(num_classes, "num_classes")

    def pool(self, levels: Sequence[Level]) -> Tensor:
        """Return the `[B, feature_width]` features that the head reads.

        Args:
            levels: The input and the output of every stage.
        """
        raise NotImplementedError

    def forward(self, points: Tensor) -> Tensor:
        return self.predict(points).logits

    def extract_features(self, points: Tensor) -> Tensor:
        """Return the `[B, feature_width]` pooled features, without running the head.

        Args:
            points: The `[B, N, in_channels]` clouds.
        """
        return self.pool(self.encode(points))

    def predict(self, points: Tensor) -> Prediction:
        """Return the logits with the pooled features, and the regulariser if there is one.

        Args:
            points: The `[B, N, in_channels]` clouds.
        """
        return self.finish(self.encode(points, depth=0))

    def finish(self, levels: Sequence[Level]) -> Prediction:
        """Run the remaining stages, the pooling and the head, and return the `Prediction`.

        Args:
            levels: The result of `encode`, which the caller may have modified.
        """
        levels = self.run_stages(levels)
        features = self.pool(levels)
        return Prediction(self.head(features), features, sum_regularisers(levels))


def apply_to_features(layer: nn.Module, level: Level) -> Level:
    """Apply `layer` to a level's features, and keep its coordinates."""
    return Level(level.xyz, layer(level.features))


def sum_regularisers(levels: Sequence[Level]) -> Tensor | float:
    terms = [level.regulariser for level in levels if level.regulariser is not None]
    return sum(terms[1:], terms[0]) if terms else 0.0


class TwoLevelEncoder(BallNetwork, Encoder):
    """Applies two set abstractions, then pools the coarse centres together with their features."""

    fine: Any
    coarse: nn.Module
    encoder: nn.Module
    # The input channel at which the first level's features begin.
    first_feature = 3

    def stages(self) -> Sequence[Stage]:
        return [self._apply_fine_stage, self._apply_coarse_stage]

    def pool(self, levels: Sequence[Level]) -> Tensor:
        return self.encoder(torch.cat([levels[-1].xyz, levels[-1].features], 2))

    def _apply_fine_stage(self, level: Level) -> Level:
        first = self.first_feature
        extra = level.features[..., first:] if self.in_channels > first else None
        scale = self.get_radius_scale(level.xyz.shape[1])
        xyz, features = self.fine(level.xyz, extra, radius_scale=scale)
        return Level(xyz, features, ordered=True)

    def _apply_coarse_stage(self, level: Level) -> Level:
        scale = self.get_radius_scale(level.xyz.shape[1], max_point_count=self.fine.centres)
        xyz, features = self.coarse(level.xyz, level.features, level.ordered, radius_scale=scale)
        return Level(xyz, features, ordered=True)


def build_head(
    in_channels: int,
    num_classes: int,
    dropout: float,
    slope: float = 0,
    biases: tuple[bool, bool] = (True, True),
    widths: Sequence[int] = (512, 256),
) -> nn.Sequential:
    """Return the papers' common head: hidden layers with dropout after each, then the classes.

    `biases` says whether the first hidden layer has a bias, and whether the later ones do.
    """
    sizes = [in_channels, *widths]
    layers: list[nn.Module] = []
    for channels in pairwise(sizes):
        layers += [Pointwise(*channels, slope, biases[1 if layers else 0]), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(sizes[-1], num_classes))
