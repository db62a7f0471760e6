import h5py
import numpy as np
import pytest

from lightning_pcaug.data import FolderDataModule, ModelNet40DataModule, load_clouds
from lightning_pcaug.data.preprocessing import normalise
from tests.data.samples import write_file, write_hdf5
from tests.disk import limit_file_size

# A rod of 8:1:1, stored from one end to the other.
ROD = np.mgrid[1:9:16j, 0:1:2j, 0:1:2j].reshape(3, -1).T


def make_rods(count=4, start=0):
    return np.stack([ROD * (1 + number) for number in range(start, start + count)])


def write_set(path, data, label=None, **others):
    with h5py.File(path, "w") as file:
        file.update(data=data, label=np.arange(len(data)) % 2 if label is None else label, **others)


@pytest.mark.parametrize("sampling", ["farthest", "random"])
@pytest.mark.parametrize("kind", [FolderDataModule, ModelNet40DataModule])
def test_a_set_in_scan_order_is_subsampled_over_its_length(tmp_path, kind, sampling):
    data = kind(write_hdf5(tmp_path, make_rods()), num_points=16, sampling=sampling)
    assert data.class_names == ["bed", "chair"]
    size = np.ptp(data.load_shapes().points, axis=1)
    np.testing.assert_allclose(size / size[:, 1:2], [[8, 1, 1]] * 8, rtol=0.15)


def test_format_1_runs_keep_the_first_points(tmp_path):
    data = ModelNet40DataModule(
        write_hdf5(tmp_path, make_rods()), num_points=16, sampling="format-1"
    )
    np.testing.assert_allclose(data.load_shapes().points[0], normalise(ROD[:16]), atol=1e-6)


def test_bare_files_are_split_by_their_names_and_classes_are_the_labels(tmp_path):
    for index, name in enumerate(["training_objects.h5", "test_objects.h5", "Val0.hdf5"]):
        write_set(tmp_path / name, make_rods(2, 2 * index), [10.0, 2.0])
    data = FolderDataModule(tmp_path, num_points=8)
    assert data.class_names == ["2", "10"]
    shapes = data.load_shapes()
    assert shapes.labels.tolist() == [1, 0] * 3
    assert shapes.sources[shapes.is_validation.argmax()] == "Val0.hdf5[0]"
    assert (shapes.is_test.sum(), shapes.is_validation.sum()) == (2, 2)


def test_one_file_has_its_splits_drawn(tmp_path):
    write_set(tmp_path / "objects.h5", make_rods(200))
    for root in (tmp_path, tmp_path / "objects.h5"):
        assert 25 < len(FolderDataModule(root, num_points=8).test_dataloader().dataset) < 55


def test_a_shape_in_a_set_is_prepared_and_known_as_its_own_file_is(tmp_path):
    rng = np.random.default_rng(0)
    clouds = rng.normal(size=(2, 50, 7))
    clouds[..., 3:6] /= np.linalg.norm(clouds[..., 3:6], axis=2, keepdims=True)
    write_set(tmp_path / "test.h5", clouds)
    write_file(tmp_path / "files/desk/a.bin", clouds[1].astype("f4").tobytes())
    columns = ["x", "y", "z", "nx", "ny", "nz", "heat"]
    settings = {"num_points": 9, "up": "z", "normals": True}
    named = {**settings, "columns": columns, "features": ["heat"]}
    data = FolderDataModule(tmp_path / "test.h5", **named)
    shapes = data.load_shapes()
    [cloud] = load_clouds(tmp_path / "files", data.preprocessing)[1]
    np.testing.assert_allclose(shapes.points[1], cloud, atol=1e-6)
    assert FolderDataModule(tmp_path / "files", **named).load_shapes().ids[0] == shapes.ids[1]
    unnamed = FolderDataModule(tmp_path / "test.h5", **settings).load_shapes()
    np.testing.assert_array_equal(unnamed.points, shapes.points[..., :6])


@pytest.mark.parametrize("kind", [FolderDataModule, ModelNet40DataModule])
def test_six_columns_are_read(tmp_path, kind):
    write_set(write_hdf5(tmp_path, make_rods()) / "ply_data_train0.h5", np.tile(make_rods(), 2))
    assert kind(tmp_path, num_points=16).load_shapes().points.shape == (8, 16, 3)


def test_padding_is_dropped_and_counted(tmp_path):
    write_set(tmp_path / "train.h5", np.pad(make_rods(2), [(0, 0), (0, 100), (0, 0)]))
    with pytest.warns(UserWarning, match="dropped 200 row"):
        size = np.ptp(FolderDataModule(tmp_path, num_points=16).load_shapes().points[0], axis=0)
    assert size / size[1] == pytest.approx([8, 1, 1])


@pytest.mark.parametrize(
    ("files", "names", "cause"),
    [
        ({"train.h5": [0, 1], "extra.h5": [0, 1]}, None, "either every name says"),
        ({"train.h5": [0.5, 1]}, None, "not whole numbers"),
        ({"train.h5": [0, 1, 1]}, None, r"not \[S, N, 3\+\], \[S\]"),
        ({"train.h5": [1, 2]}, "rod\nbar", "labels 0 to 1, but the files have 1 to 2"),
    ],
)
def test_ambiguous_sets_are_refused(tmp_path, files, names, cause):
    for name, labels in files.items():
        write_set(tmp_path / name, make_rods(2), labels)
    if names:
        write_file(tmp_path / "shape_names.txt", names)
    with pytest.raises(ValueError, match=cause):
        FolderDataModule(tmp_path, num_points=8).setup()


def test_a_full_cache_disk_is_not_attributed_to_the_files(tmp_path):
    with h5py.File(tmp_path / "train.h5", "w") as file:
        file.update(data=np.random.default_rng(0).random((200, 32, 3)), label=np.zeros(200, "u1"))
    data = FolderDataModule(tmp_path, num_points=32, val_fraction=0)
    with pytest.warns(UserWarning, match="could not cache"), limit_file_size(1000):
        data.setup()
    assert len(data.train_dataloader().dataset) == 200
