"""Which classes, shapes and points training sees."""

import numpy as np
import pytest
import torch

from lightning_pcaug.data import (
    FolderDataModule,
    PointCloudDataModule,
    Shapes,
    SyntheticShapesDataModule,
    load_clouds,
)
from lightning_pcaug.data.preprocessing import normalise
from tests.data.samples import POINTS, concatenate_batches, format_rows, write_boxes, write_file
from tests.data.test_base import NumberedDataModule, attach_rank, get_shape_numbers


def test_classes_are_chosen_and_labelled_in_the_order_given():
    whole = SyntheticShapesDataModule(2, 1, num_points=8)
    data = SyntheticShapesDataModule(2, 1, num_points=8, classes=["torus", "box"])
    assert (data.class_names, data.num_classes) == (["torus", "box"], 2)
    points, labels = concatenate_batches(data.test_dataloader())
    assert labels.tolist() == [1, 0]
    assert torch.equal(points, concatenate_batches(whole.test_dataloader())[0][[0, 7]])
    with pytest.raises(ValueError, match="classes names sofa; the data has box, chair"):
        SyntheticShapesDataModule(classes=["sofa"]).setup()


def test_directories_of_other_classes_are_not_read(tmp_path):
    write_boxes(tmp_path / "test/lamp", 2)
    write_file(tmp_path / "test/desk/broken.off", "")
    assert concatenate_batches(FolderDataModule(tmp_path, classes=["lamp"]).test_dataloader())[
        1
    ].tolist() == [
        0,
        0,
    ]


def test_balanced_sampling_gives_each_class_half_and_reaches_every_shape():
    loader = NumberedDataModule(batch_size=4, val_fraction=0, balance="sampling").train_dataloader()
    seen = set()
    for epoch in range(10):
        loader.sampler.set_epoch(epoch)
        assert concatenate_batches(loader)[1].bincount().tolist() == [20, 20]
        seen.update(get_shape_numbers(loader))
    assert seen == set(range(40))


def test_class_weights_balance_the_loss():
    class Named(NumberedDataModule):
        class_names = ("many", "few", "none")

    assert Named().class_weights is None
    assert Named(val_fraction=0, balance="loss").class_weights == pytest.approx([2 / 3, 2, 1])


def test_training_draws_new_points_from_the_pool_each_epoch(tmp_path, device):
    for directory, scale in [("train/a", 1), ("train/b", 2), ("test/a", 3)]:
        write_file(
            tmp_path / directory / "scan.csv",
            "x,y,z,w\n" + format_rows(POINTS[:, [0, 1, 2, 0]] * scale),
        )
    settings = {"num_points": 8, "pool_points": 16, "val_fraction": 0, "features": ["w"]}

    def load_first_shape(epoch):
        data = attach_rank(FolderDataModule(tmp_path, num_workers=1, **settings), 0, 1, device)
        loader = data.train_dataloader()
        loader.sampler.set_epoch(epoch)
        points, labels = concatenate_batches(loader)
        assert points.device.type == device.type
        return [tuple(point) for point in points[labels == 0][0].tolist()]

    data = FolderDataModule(tmp_path, **settings)
    epochs = [load_first_shape(epoch) for epoch in range(12)]
    assert load_first_shape(1) == epochs[1] != epochs[2]
    assert {len(set(points)) for points in epochs} == {8}
    data.setup()
    pool = data.settings.scale(data.load_shapes().points[1])
    assert set().union(*epochs) == set(map(tuple, pool.tolist()))
    assert data.train_dataloader().dataset[0][0].shape == (8, 4)
    without_pool = {**data.preprocessing, "pool_points": None}
    for preprocessing in (data.preprocessing, without_pool):
        clouds = load_clouds(tmp_path / "test", preprocessing)[1]
        assert torch.equal(concatenate_batches(data.test_dataloader())[0], clouds)


class CustomDataModule(PointCloudDataModule):
    def __init__(self, postprocess, **kwargs):
        super().__init__(num_points=40, **kwargs)
        self.postprocess = postprocess
        self.hparams.pop("postprocess")

    def load_shapes(self):
        points = self.postprocess(np.stack([POINTS] * 4)).astype("f4")
        return Shapes(points, np.arange(4) % 2, np.zeros(4, bool))


class ModifiedDataModule(FolderDataModule):
    def load_shapes(self):
        return self.change(super().load_shapes())


def centre_points(points):
    return points - points.mean(1, keepdims=True)


def build_modified_data(root, change):
    write_boxes(root / "desk", 4)
    data = ModifiedDataModule(root, num_points=40)
    data.change = change
    return data


def swap_in_place(shapes):
    shapes.points[:] = shapes.points[..., ::-1].copy()
    return shapes


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda root: CustomDataModule(normalise), None),
        (lambda root: CustomDataModule(centre_points, normalise=False), None),
        (
            lambda root: build_modified_data(root, lambda shapes: shapes.take(np.array([2, 0]))),
            None,
        ),
        (lambda root: CustomDataModule(centre_points), "not scaled to the unit ball"),
        (lambda root: CustomDataModule(lambda points: points + 9, normalise=False), "not centred"),
        (
            lambda root: CustomDataModule(lambda points: normalise(points[:, :9])),
            r"of shape \(9, 3\)",
        ),
        (
            lambda root: build_modified_data(root, swap_in_place),
            "ModifiedDataModule.load_shapes changes the clouds",
        ),
    ],
)
def test_files_are_prepared_as_a_subclass_prepares_its_shapes_or_refused(tmp_path, make, cause):
    data, file = make(tmp_path), write_file(tmp_path / "new.csv", format_rows())
    data.setup()
    if cause:
        with pytest.raises(ValueError, match=f"cannot be prepared as the training data.*{cause}"):
            load_clouds(file, data.preprocessing)
    else:
        radius = load_clouds(file, data.preprocessing)[1][0].norm(dim=1).max()
        expected = data.settings.scale(data.load_shapes().points[0])
        assert radius == pytest.approx(np.linalg.norm(expected, axis=1).max())
