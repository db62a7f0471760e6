"""How a trained module's preprocessing and split apply to a datamodule and its loaders.

Each function accepts any datamodule or loader, and skips one that does not record its splits.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import numpy as np
from torch.utils.data import DataLoader

from lightning_pcaug.data.batching import BatchLoader
from lightning_pcaug.data.labels import LabelledShape
from lightning_pcaug.data.metadata import DataMetadata, get_metadata
from lightning_pcaug.data.preprocessing import Preprocessing, parse_preprocessing
from lightning_pcaug.data.scenes.evaluation_crops import EvaluationCrops
from lightning_pcaug.data.scenes.splitting import check_regions
from lightning_pcaug.data.scenes.training_crops import TrainingCrops
from lightning_pcaug.data.splitting.rules import SplitRecord


@runtime_checkable
class SplitProvider(Protocol):
    """A datamodule that can reproduce, record and check the splits of a training run."""

    def restore_training_state(
        self, preprocessing: Mapping[str, Any] | None, split_record: SplitRecord | None
    ) -> None:
        """Prepare and split the data as a trained module's was. None restores the defaults."""

    def split_record(self, earlier: SplitRecord | None = None) -> SplitRecord | None:
        """Return plain data that identifies the training shapes, and those in ``earlier``."""

    def check_split(self, record: SplitRecord, names: Sequence[str]) -> None:
        """Raise `ValueError` if the named splits hold a training shape of ``record``."""

    def compute_split_digests(self) -> dict[str, str]:
        """Return a digest of the shapes and labels of each split."""


def restore_training_state(
    datamodule: object, preprocessing: Mapping[str, Any] | None, split_record: SplitRecord | None
) -> None:
    """Give ``datamodule`` a module's ``preprocessing`` and ``split_record``.

    A new fit passes ``preprocessing=None``, so that the statistics are computed again.
    """
    if (provider := _get_provider(datamodule)) is not None:
        provider.restore_training_state(preprocessing, split_record)


def record_split(datamodule: object, earlier: SplitRecord | None) -> SplitRecord | None:
    """Return the record of weights with the record ``earlier`` that train on ``datamodule``."""
    provider = _get_provider(datamodule)
    return earlier if provider is None else provider.split_record(earlier)


def compute_split_digests(datamodule: object) -> dict[str, str]:
    """Return a digest for each split, or none if ``datamodule`` is not a `SplitProvider`."""
    provider = _get_provider(datamodule)
    return {} if provider is None else provider.compute_split_digests()


def check_leakage(
    datamodule: object, split_record: SplitRecord | None, split_names: Sequence[str]
) -> None:
    """Raise `ValueError` if the named splits hold a training shape of ``split_record``."""
    if split_record and (provider := _get_provider(datamodule)) is not None:
        provider.check_split(split_record, split_names)


def check_loader_leakage(loader: object, split_record: SplitRecord | None) -> None:
    """Apply `check_leakage` to a validation or test loader, with or without its datamodule."""
    if split_record and isinstance(loader, BatchLoader) and loader.check_split is not None:
        loader.check_split(split_record)
    if split_record and isinstance(loader, EvaluationCrops):
        check_regions(loader.name, loader.split, split_record)


def get_loader_metadata(loader: object) -> DataMetadata:
    """Return the metadata of a loader's datamodule, with the preprocessing of its dataset."""
    if isinstance(loader, TrainingCrops | EvaluationCrops):
        return loader.metadata
    if not isinstance(loader, DataLoader):
        return DataMetadata()
    metadata = get_metadata(loader.datamodule if isinstance(loader, BatchLoader) else None)
    preprocessing = getattr(loader.dataset, "preprocessing", None)
    if isinstance(preprocessing, Mapping):
        return replace(metadata, preprocessing=preprocessing)
    return metadata


def iterate_labelled_shapes(
    loader: object,
) -> Iterator[LabelledShape | None] | EvaluationCrops | None:
    """Return all points and labels of each shape that an evaluation loader yields in this process.

    The result is None if the shapes have no labelled files, and an item is None if its shape has
    none. For scans it is the loader itself, which reads their files.
    """
    if isinstance(loader, EvaluationCrops):
        return loader
    if not isinstance(loader, BatchLoader):
        return None
    rows = loader.dataset.rows[list(loader.sampler)].tolist()
    return loader.datamodule.read_labelled_shapes(rows)


def check_preprocessing(
    preprocessing: Mapping[str, Any] | None, trained_preprocessing: Mapping[str, Any] | None
) -> None:
    """Compare the ``preprocessing`` of some data with that of a trained module.

    A different ``num_points`` or ``up`` may be intended, and is a warning. A different scale is
    an error.
    """
    actual, trained = parse_preprocessing(preprocessing), parse_preprocessing(trained_preprocessing)
    if trained is None or actual is None or trained.channels != actual.channels:
        return
    if actual.normalise != trained.normalise:
        raise ValueError(
            f"the model was trained with normalise={trained.normalise}, and this data has "
            f"normalise={actual.normalise}, so a score would be wrong"
        )
    if not np.allclose(_get_mean_and_scale(actual), _get_mean_and_scale(trained), atol=0):
        raise ValueError(
            "this data is scaled by other statistics than the model's training data, so a score "
            "would be wrong. Pass the datamodule to the Trainer, or call "
            "data.follow_preprocessing(module.preprocessing) before creating its loaders"
        )
    differences = [
        f"{name}={value!r} (training: {trained_value!r})"
        for name, value, trained_value in [
            ("num_points", actual.num_points, trained.num_points),
            ("up", actual.up or "y", trained.up or "y"),
        ]
        if value != trained_value
    ]
    if differences:
        warnings.warn(
            f"this data is prepared with {' and '.join(differences)}; unless that is intended, "
            "scores will be too low",
            stacklevel=2,
        )


def _get_provider(datamodule: object) -> SplitProvider | None:
    """Return ``datamodule`` if it is a `SplitProvider`. A partial one would hide leakage."""
    if isinstance(datamodule, SplitProvider):
        return datamodule
    if callable(getattr(datamodule, "split_record", None)):
        raise TypeError(
            f"{type(datamodule).__name__} has split_record, so it must implement the rest of "
            "SplitProvider: restore_training_state, check_split and compute_split_digests"
        )
    return None


def _get_mean_and_scale(settings: Preprocessing) -> list[float]:
    if settings.statistics is None:
        return [0.0] * len(settings.channels) + [1.0] * len(settings.channels)
    return [*settings.statistics.mean, *settings.statistics.scale]
