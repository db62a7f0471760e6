"""Scores a validation or test split, or collects its clouds, for any `PointCloudModel`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch import Tensor

from lightning_pcaug.protocol import ModelAdapter
from lightning_pcaug.serialization.classes import is_overridden
from lightning_pcaug.structures import Clouds
from lightning_pcaug.structures.batching import concatenate_clouds
from lightning_pcaug.tasks import Labels, MetricSet

Split = Literal["validation", "test"]
_DELEGATED_METHODS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
    "on_load_checkpoint",
    "load_state_dict",
)


class TaskScorer:
    """Accumulates the loss and the metrics of a model's task over batches."""

    def __init__(self, model: ModelAdapter) -> None:
        self._model = model
        self._metrics: MetricSet | None = None

    def update(self, points: Tensor, labels: Labels) -> None:
        task = self._model.task
        logits = self._model.compute_logits(points, *self._model.get_extra_inputs(labels))
        if self._metrics is None:
            self._metrics = MetricSet(task.metrics(logits.shape[-1]), logits.device)
        loss = task.losses(logits, task.target(labels, logits)).mean()
        self._metrics.update(logits, labels, loss)

    def compute(self) -> dict[str, Tensor]:
        return self._metrics.compute() if self._metrics else {}


class SplitScores(NamedTuple):
    """The result of `evaluate_split`.

    Attributes:
        metrics: The logged values, such as `test/accuracy`.
        tables: The non-scalar metrics, such as `confusion`.
    """

    metrics: Mapping[str, float]
    tables: Mapping[str, Tensor]


def evaluate_split(
    module: LightningModule,
    trainer: Trainer,
    datamodule: LightningDataModule,
    split: Split = "test",
    ckpt_path: str | Path | None = None,
) -> SplitScores:
    """Score any LightningModule on the test or validation split, and return its metrics.

    It runs the module's `test_step` or `validation_step`. If the module does not define that step,
    it computes the metrics of the module's task.

    Args:
        module: A LightningModule that fulfils `PointCloudModel`.
        trainer: The trainer that runs the evaluation.
        datamodule: The data.
        split: "test" or "validation".
        ckpt_path: A checkpoint whose weights are loaded first. By default the current weights are
            scored.
    """
    model = ModelAdapter(module)
    if not is_overridden(type(module), f"{split}_step", LightningModule):
        module = _SplitScorer(model, "test" if split == "test" else "val")
    run = trainer.test if split == "test" else trainer.validate
    results = run(
        module, datamodule=datamodule, ckpt_path=ckpt_path, verbose=False, weights_only=True
    )
    return SplitScores(results[0] if results else {}, ModelAdapter(module).score_tables)


def collect_split(model: ModelAdapter, datamodule: LightningDataModule, split: Split) -> Clouds:
    """Return all clouds of a split on the CPU, as the module's step would receive them."""
    batches: list[Clouds] = []
    reader = _SplitReader(model, lambda *batch: batches.append(model.create_clouds(*batch)))
    trainer = Trainer(accelerator="cpu", devices=1, logger=False, enable_progress_bar=False)
    run = trainer.test if split == "test" else trainer.validate
    run(reader, datamodule=datamodule, verbose=False)
    if not batches:
        raise ValueError(f"the {split} split has no shapes to score")
    return concatenate_clouds(batches)


class _SplitReader(LightningModule):
    """Calls `step(points, labels)` for each batch, after the batch hooks of `model`."""

    def __init__(self, model: ModelAdapter, step: Callable[[Tensor, Labels], None]) -> None:
        super().__init__()
        self.model, self.module, self._step = model, model.module, step
        for name in _DELEGATED_METHODS:
            setattr(self, name, getattr(model.module, name))

    def setup(self, stage: str) -> None:
        self.model.bind_data(self.trainer.datamodule)  # type: ignore[attr-defined]

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._step(*self.model.unpack_batch(batch))

    validation_step = test_step


class _SplitScorer(_SplitReader):
    """Logs the metrics of the model's task as `<prefix>/<name>`."""

    def __init__(self, model: ModelAdapter, prefix: str) -> None:
        scorer = TaskScorer(model)
        super().__init__(model, scorer.update)
        self._scorer, self._prefix = scorer, prefix
        self.score_tables: dict[str, Tensor] = {}

    def on_test_epoch_end(self) -> None:
        for name, value in self._scorer.compute().items():
            if value.ndim == 0:
                self.log(f"{self._prefix}/{name}", value, sync_dist=True)
            else:
                self.score_tables[name] = value.cpu()

    on_validation_epoch_end = on_test_epoch_end
