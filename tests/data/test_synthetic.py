import pytest
import torch

from lightning_pcaug.data import SyntheticShapesDataModule
from tests.data.samples import compute_extents, concatenate_batches


def test_shapes_are_varied_upright_and_in_the_unit_ball():
    data = SyntheticShapesDataModule(2, 3, num_points=256)
    points, labels = concatenate_batches(data.test_dataloader())
    assert (points.shape, points.dtype, labels.dtype) == ((24, 256, 3), torch.float32, torch.int64)
    assert labels.bincount().tolist() == [3] * data.num_classes
    torch.testing.assert_close(points.mean(1), torch.zeros(24, 3))
    torch.testing.assert_close(points.norm(dim=2).amax(1), torch.ones(24))
    cylinders = compute_extents(points[labels == data.class_names.index("cylinder")])
    assert cylinders.argmax(1).tolist() == [1, 1, 1]
    assert (cylinders[:, 0] / cylinders[:, 1]).std() > 0.02


def test_test_shapes_depend_on_the_seed_alone():
    def test_points(train_per_class, seed):
        data = SyntheticShapesDataModule(train_per_class, 1, num_points=16, seed=seed)
        return concatenate_batches(data.test_dataloader())[0]

    assert torch.equal(test_points(1, seed=0), test_points(2, seed=0))
    assert not torch.equal(test_points(1, seed=0), test_points(1, seed=1))


@pytest.mark.parametrize(
    ("train_per_class", "options"), [(8, {}), (8, {"num_folds": 4}), (10, {"train_fraction": 0.8})]
)
def test_fine_tuning_on_some_classes_validates_on_no_pretraining_shape(train_per_class, options):
    def build_data(train_per_class, record=None, classes=("cone", "torus")):
        data = SyntheticShapesDataModule(
            train_per_class, 1, num_points=8, sampling="random", classes=list(classes), **options
        )
        data.restore_training_state(None, record)
        return data

    pretraining = build_data(8, classes=["box", "chair", "cone", "torus"]).split_record()
    data = build_data(train_per_class, pretraining)
    data.check_split(pretraining)
    record = data.split_record(pretraining)
    assert concatenate_batches(data.val_dataloader())[1].unique().tolist() == [0, 1]
    assert build_data(train_per_class, record).split_record(record) == record


def test_a_run_keeps_its_split_by_row_index_when_it_is_restored():
    data = SyntheticShapesDataModule(8, 1, num_points=8, classes=["cone", "torus"])
    restored = SyntheticShapesDataModule(8, 1, num_points=8, classes=["cone", "torus"])
    restored.restore_training_state(None, data.split_record())
    assert restored.compute_split_digests() == data.compute_split_digests()


def test_no_shape_is_in_both_splits():
    points = SyntheticShapesDataModule(2, 2, num_points=16).load_shapes().points
    assert len(torch.from_numpy(points).unique(dim=0)) == 32
