"""The task of predicting numbers for each cloud."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import Metric

from lightning_pcaug.data.metadata import DataMetadata
from lightning_pcaug.ops.checks import to_full_precision
from lightning_pcaug.tasks.base import PrimaryMetric, Task
from lightning_pcaug.tasks.labels import Field, Labels, format_value

_NUMERIC_TARGETS_HINT = (
    "FolderDataModule needs annotations_file and target_column, and target_type='numeric' for "
    "whole numbers"
)


class Regression(Task):
    """The task of predicting K numbers, the targets, for each cloud.

    Labels and the module's outputs are `[B, K]`, in the targets' own units. The network learns
    targets standardised by `mean` and `std`, under the Huber loss, and the module converts its
    outputs back. The metrics are `mae`, `rmse`, `r2` and `nmae`, each averaged over the targets.
    The primary one is `nmae`, the mean absolute error divided by `std`, which has no unit.

    Args:
        mean: The mean of each target. Pass both this and `std`, or neither. By default they come
            from the datamodule's `target_statistics`; training on other data requires them.
        std: The standard deviation of each target, above 0.

    Examples:
        >>> import lightning_pcaug as pcaug
        >>> task = pcaug.Regression(mean=[20.0], std=[5.0])
        >>> module = pcaug.ClassificationModule(pcaug.PointNet(num_classes=1), task=task)
        >>> module.task.primary_metric
        PrimaryMetric(name='nmae', mode='min')
    """

    capture_safe = True
    fields = (Field("label", torch.float32),)
    primary_metric = PrimaryMetric("nmae", "min")
    is_scale_invariant = False
    target_mean: Tensor
    target_std: Tensor

    def __init__(
        self, mean: Sequence[float] | None = None, std: Sequence[float] | None = None
    ) -> None:
        super().__init__()
        if (mean is None) != (std is None):
            raise ValueError(f"pass both mean and std, or neither, got mean={mean} and std={std}")
        self._has_explicit_statistics = mean is not None
        for name, values, default in ("target_mean", mean, 0), ("target_std", std, 1):
            buffer = torch.tensor(default if values is None else values, dtype=torch.float32)
            # Pretrained weights must not replace the constructor's arguments.
            self.register_buffer(name, buffer, persistent=not self._has_explicit_statistics)
        if not (self.target_std > 0).all():
            raise ValueError(f"std must be positive, got {std}")

    @property
    def output_scale(self) -> float:
        return float(self.target_std.max())

    def bind(self, metadata: DataMetadata) -> None:
        if self.label_metadata:  # Trained weights depend on their statistics.
            return
        self.label_metadata = {"target_names": list(metadata.class_names or ())}
        if (statistics := metadata.target_statistics) and not self._has_explicit_statistics:
            self._set_buffer("target_mean", statistics["mean"])
            self._set_buffer("target_std", [std or 1 for std in statistics["std"]])

    def check_statistics(self) -> None:
        """Raise `ValueError` unless the constructor, the data or a checkpoint has given `std`."""
        if not self._has_explicit_statistics and self.target_std.ndim == 0:
            raise ValueError(
                "Regression cannot standardise the targets, since their statistics are unknown. "
                "Pass Regression(mean=[...], std=[...]) with one value for each target, computed "
                "on the training split; or give Trainer.fit a datamodule with target_statistics. "
                + _NUMERIC_TARGETS_HINT
            )

    @torch.inference_mode(False)  # A test binds and loads in that mode, and training may follow.
    def _set_buffer(self, name: str, values: Tensor | list[float]) -> None:
        setattr(self, name, torch.as_tensor(values).to(self.get_buffer(name), copy=True))

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        """Resize the statistics to the number of targets, and keep `bind` from replacing them."""
        self.label_metadata = self.label_metadata or {"target_names": []}
        for name in "target_mean", "target_std":
            if prefix + name in state_dict:
                self._set_buffer(name, state_dict[prefix + name])
        super()._load_from_state_dict(state_dict, prefix, *args)

    def validate_labels(self, values: Sequence[Any], points: Tensor) -> Tensor:
        labels = values[0] if len(values) == 1 else None
        is_valid = isinstance(labels, Tensor) and labels.is_floating_point() and labels.numel()
        if labels is None or not is_valid or labels.shape[:1] != points.shape[:1]:
            raise ValueError(
                f"a batch for Regression must be (points, [{len(points)}, K] floats), got "
                f"{', '.join(map(format_value, values))} after the points. {_NUMERIC_TARGETS_HINT}"
            )
        return labels.reshape(len(points), -1).float()

    def convert_outputs(self, outputs: Tensor) -> Tensor:
        return to_full_precision(outputs) * self.target_std + self.target_mean

    def target(self, labels: Labels, logits: Tensor) -> Tensor:
        target = super().target(labels, logits)
        target = target.reshape(len(target), -1)
        if target.shape != logits.shape:
            raise ValueError(
                f"the data has {target.shape[1]} target(s), but the network gives "
                f"{logits.shape[1]} outputs: pass num_classes={target.shape[1]}"
            )
        return target

    def losses(self, logits: Tensor, target: Tensor, smoothing: float = 0.0) -> Tensor:
        errors = (to_full_precision(logits) - target) / self.target_std
        return F.huber_loss(errors, torch.zeros_like(errors), reduction="none").mean(1)

    def compute_training_metrics(self, logits: Tensor, target: Tensor) -> dict[str, Tensor]:
        return {"mae": (logits - target).abs().mean()}

    def metrics(self, num_classes: int) -> dict[str, Metric]:
        names = self.label_metadata.get("target_names") or map(str, range(num_classes))
        return {"errors": RegressionScores(list(names), self.target_std)}

    def postprocess_logits(self, logits: Tensor) -> Tensor:
        return logits


class RegressionScores(Metric):
    """`mae`, `rmse` and `r2` averaged over the targets; with several, also `mae/<name>` and so on.

    There is no `r2` if a target is constant in the split. `nmae` is the mean of each target's `mae`
    divided by its `target_std`.
    """

    full_state_update = False
    sums: Tensor
    count: Tensor
    target_std: Tensor

    def __init__(self, target_names: Sequence[str], target_std: Tensor) -> None:
        super().__init__()
        self.target_names = target_names
        self.register_buffer("target_std", target_std, persistent=False)
        # In float32, the variance of targets with a large mean, such as years, would cancel.
        self.add_state("sums", torch.zeros(4, len(target_names), dtype=torch.float64), "sum")
        self.add_state("count", torch.tensor(0), "sum")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        labels = labels.double().reshape(logits.shape)
        errors = logits.double() - labels
        self.sums += torch.stack([errors.abs(), errors.square(), labels, labels.square()]).sum(1)
        self.count += len(labels)

    def compute(self) -> dict[str, Tensor]:
        absolute_error, squared_error, mean, mean_square = self.sums / self.count
        scores = {"mae": absolute_error, "rmse": squared_error.sqrt()}
        variance = mean_square - mean.square()
        if (variance > 1e-13 * mean_square).all():
            scores["r2"] = 1 - squared_error / variance
        results = {name: values.mean().float() for name, values in scores.items()}
        results["nmae"] = (absolute_error / self.target_std).mean().float()
        if len(self.target_names) > 1:
            for name, values in scores.items():
                keys = (f"{name}/{target_name}" for target_name in self.target_names)
                results |= dict(zip(keys, values.float(), strict=True))
        return results
