"""What a datamodule must provide, and what any datamodule can declare."""

import dataclasses

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError

from lightning_pcaug import ClassificationModule
from lightning_pcaug.data import (
    DataMetadata,
    FolderDataModule,
    PointCloudDataModule,
    Shapes,
    SyntheticShapesDataModule,
    contract,
    get_metadata,
    load_clouds,
)
from lightning_pcaug.data.preprocessing import normalise
from lightning_pcaug.tasks import Field, PrimaryMetric, Task
from tests.data.samples import concatenate_batches
from tests.data.scans import PooledLinear, fit_module, make_data, write_scans
from tests.data.test_splits import build_data, write_numbered_scans
from tests.parts import build_trainer

POINTS = normalise(np.random.default_rng(0).normal(size=(20, 8, 3)))
LABELS, IS_TEST = np.arange(20) % 2, np.arange(20) >= 16
TARGETS = np.random.default_rng(1).random((20, 3))


def build_custom_data(class_names=None, settings=(), **fields):
    class Custom(PointCloudDataModule):
        all_class_names = class_names

        def load_shapes(self):
            return Shapes(**{"points": POINTS, "labels": LABELS, "is_test": IS_TEST} | fields)

    return Custom(num_points=8, **dict(settings))


def build_foreign_data(**attributes):
    data = LightningDataModule()
    vars(data).update(attributes)
    return data


def test_metadata_of_a_built_in_datamodule_is_complete_and_frozen():
    data = SyntheticShapesDataModule(2, 1, parts=True, num_points=64, balance="loss")
    metadata = get_metadata(data)
    assert metadata.class_names == tuple(data.class_names)
    assert (metadata.channels, metadata.num_points) == (("x", "y", "z"), 64)
    assert len(metadata.class_weights) == len(metadata.part_names) == 17
    assert metadata.preprocessing == data.preprocessing
    assert contract.get_loader_metadata(data.test_dataloader()) == metadata
    with pytest.raises(dataclasses.FrozenInstanceError):
        metadata.num_points = 32


def test_a_foreign_datamodule_supplies_plain_attributes_or_a_metadata_object():
    expected = DataMetadata(class_names=("0", "1"), class_weights=(0.5, 2.0))
    # A channel count, a transform and the files' up axis are not metadata.
    unrelated = {"channels": 3, "preprocessing": torch.nn.Identity(), "up_axis": 2}
    weights = torch.tensor([0.5, 2])
    plain = build_foreign_data(class_names=np.arange(2), class_weights=weights, **unrelated)
    assert get_metadata(plain) == expected
    assert get_metadata(build_foreign_data(data_metadata=expected)) == expected
    assert get_metadata(None) == get_metadata(LightningDataModule()) == DataMetadata()


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"class_names": "chair"}, "DataMetadata.class_names must be a sequence of str"),
        ({"class_weights": ["high"]}, "DataMetadata.class_weights must be a sequence of float"),
        ({"part_layout": {"part_names": []}}, "with part_names and category_parts"),
        ({"data_metadata": {}}, "data_metadata must be a DataMetadata, got dict"),
    ],
)
def test_invalid_metadata_is_named(attributes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        get_metadata(build_foreign_data(**attributes))


@pytest.mark.parametrize(
    ("fields", "requirement"),
    [
        ({"points": POINTS[0]}, r"points as a non-empty \[S, N, C\] float.*float32 \[8, 3\]"),
        ({"labels": LABELS[1:]}, r"labels as \[20\] class indices"),
        ({"labels": TARGETS[:, 0]}, r"labels as .* or \[20, K\] floats, got float64 \[20\]"),
        ({"labels": LABELS + 1}, "labels from 0 to 1, .*got 1 to 2"),
        ({"labels": TARGETS}, "labels with 2 columns, one for each of class_names"),
        ({"is_test": np.arange(4)}, r"is_test as a \[20\] bool array, got int64 \[4\]"),
        ({"is_validation": IS_TEST.astype(int)}, r"is_validation as a \[20\] bool"),
        ({"parts": np.zeros((20, 9), int)}, r"parts as a \[20, 8\] integer"),
    ],
)
def test_invalid_shapes_are_an_error_that_names_the_contract(fields, requirement):
    with pytest.raises(ValueError, match=f"Custom.load_shapes must return Shapes.{requirement}"):
        build_custom_data(["a", "b"], **fields).setup()


def test_load_shapes_must_exist_and_return_shapes():
    with pytest.raises(NotImplementedError, match="must define load_shapes"):
        PointCloudDataModule().setup()
    data = build_custom_data()
    data.load_shapes = lambda: (POINTS, LABELS, IS_TEST)
    with pytest.raises(ValueError, match=r"must return a Shapes\(.*got tuple"):
        data.setup()


def test_tensors_and_other_precisions_are_converted():
    data = build_custom_data(points=torch.tensor(POINTS).double(), labels=LABELS.astype("u1"))
    points, labels = concatenate_batches(data.test_dataloader())
    assert (points.dtype, labels.dtype) == (torch.float32, torch.int64)


@pytest.mark.parametrize("class_names", [None, ["width", "height", "mass"]])
def test_float_targets_stay_with_their_shapes(class_names):
    data = build_custom_data(class_names, {"val_fraction": 0.25}, labels=TARGETS)
    assert (data.class_names, data.num_classes) == (class_names, class_names and 3)
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    assert [len(loader.dataset) for loader in loaders] == [12, 4, 4]
    points, labels = concatenate_batches(batch for loader in loaders for batch in loader)
    rows = (points.numpy()[:, None] == POINTS).all(axis=(2, 3)).argmax(axis=1)
    assert torch.equal(labels, torch.tensor(TARGETS[rows], dtype=torch.float32))
    corrected = build_custom_data(class_names, {"val_fraction": 0.25}, labels=TARGETS + 1)
    assert corrected.compute_split_digests()["test"] != data.compute_split_digests()["test"]


@pytest.mark.parametrize("settings", [{"balance": "loss"}, {"classes": ["width"]}])
def test_class_settings_reject_float_targets(settings):
    with pytest.raises(ValueError, match=r"need \[S\] class indices"):
        build_custom_data(["width", "height", "mass"], settings, labels=TARGETS).setup()


class MeanSquaredRegression(Task):
    fields = (Field("target", torch.float32),)
    primary_metric = PrimaryMetric("error", "min")

    def losses(self, logits, target, smoothing=0.0):
        return (logits - target).square().mean(1)

    def metrics(self, num_classes):
        return {"error": MeanSquaredError()}

    def postprocess_logits(self, logits):
        return logits


def test_a_module_trains_and_is_tested_on_float_targets():
    data = build_custom_data(labels=TARGETS)
    module = ClassificationModule(PooledLinear(3, 3), task=MeanSquaredRegression())
    build_trainer().fit(module, data)
    expected = (module(torch.from_numpy(POINTS[16:])).detach().numpy() - TARGETS[16:]) ** 2
    [scores] = build_trainer().test(module, data, verbose=False)
    assert scores["test/error"] == pytest.approx(expected.mean(), rel=1e-5)


def test_a_datamodule_without_class_names_trains():
    assert fit_module(build_custom_data()).class_names is None


def test_trainer_predict_uses_the_test_split_with_the_modules_preprocessing(tmp_path):
    root = write_scans(tmp_path)
    module = fit_module(make_data(root, up="z", num_points=16)).eval()
    logits = torch.cat(
        build_trainer().predict(module, FolderDataModule(root, features=["intensity"]))
    )
    test_directories = sorted(root.glob("*/test"))
    expected = module(load_clouds(test_directories, module.preprocessing)[1])
    torch.testing.assert_close(logits, expected)


def test_a_loader_is_checked_for_the_shapes_that_it_was_created_with(tmp_path):
    root = write_numbered_scans(write_numbered_scans(tmp_path, "a", range(1, 9)), "b", [9, 10, 11])
    record = build_data(root).split_record()
    data = build_data(root, test_fraction=0.9)
    loader = data.test_dataloader()
    data.test_fraction = 0.2
    contract.restore_training_state(data, None, record)
    contract.check_loader_leakage(data.test_dataloader(), record)
    with pytest.raises(ValueError, match="that this checkpoint trained on"):
        contract.check_loader_leakage(loader, record)


def test_foreign_data_keeps_the_record_and_a_partial_provider_is_an_error():
    record, data = build_custom_data().split_record(), LightningDataModule()
    contract.restore_training_state(data, None, record)
    contract.check_leakage(data, record, ["test"])
    contract.check_loader_leakage(DataLoader([]), record)
    assert contract.record_split(data, record) is record
    with pytest.raises(TypeError, match="must implement the rest of SplitProvider"):
        contract.check_leakage(build_foreign_data(split_record=dict), record, ["test"])


def test_testing_after_a_fit_does_not_load_the_shapes_again():
    data, module = build_custom_data(["a", "b"]), ClassificationModule(PooledLinear(3))
    build_trainer().fit(module, data)
    data.load_shapes = pytest.fail
    build_trainer().test(module, data, verbose=False)


def test_removed_names_are_errors_that_give_their_replacements(tmp_path):
    with pytest.raises(TypeError, match=r"published.*keep_split_duplicates"):
        FolderDataModule(tmp_path, published=True)
    with pytest.raises(TypeError, match=r"published.*keep_split_duplicates"):
        type("Old", (FolderDataModule,), {"published": True})
    with pytest.raises(TypeError, match=r"follow_split.*restore_training_state"):
        type("Old", (FolderDataModule,), {"follow_split": lambda self, record: None})


def test_a_checkpoint_with_the_published_argument_rebuilds_its_datamodule(tmp_path):
    path = tmp_path / "model.ckpt"
    fit_module(make_data(write_scans(tmp_path / "root"), keep_split_duplicates=True), path)
    checkpoint = torch.load(path)
    arguments = checkpoint["datamodule_hyper_parameters"]
    arguments["published"] = arguments.pop("keep_split_duplicates")
    torch.save(checkpoint, path)
    data = FolderDataModule.load_from_checkpoint(path, batch_size=3)
    assert (data.keep_split_duplicates, data.batch_size, data.num_points) == (True, 3, 32)
