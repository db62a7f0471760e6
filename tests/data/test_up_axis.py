"""The default up axis of files whose contents imply one."""

import numpy as np
import pytest

from lightning_pcaug import FolderDataModule, Preprocessing, load_clouds


def write_geographic_pole(path, rng):
    longitude, latitude, altitude = rng.random((3, 200))
    table = np.column_stack([8 + longitude / 1e5, 47 + latitude / 1e5, 20 * altitude])
    np.savetxt(path.with_suffix(".csv"), table, "%.10f", ",", header="lon,lat,alt", comments="")
    return path.with_suffix(".csv")


def write_directory_pole(path, rng):
    path.mkdir()
    np.save(path / "coord.npy", rng.random((200, 3)) * [1, 1, 20])
    return path


def get_longest_axis(cloud):
    return "xyz"[np.ptp(np.asarray(cloud), axis=0).argmax()]


def write_poles(root, write_pole):
    rng = np.random.default_rng(0)
    for class_name in "ab":
        (root / class_name).mkdir()
        for index in range(6):
            write_pole(root / class_name / str(index), rng)


@pytest.mark.parametrize("write_pole", [write_geographic_pole, write_directory_pole])
def test_a_pole_is_upright_unless_up_is_given(tmp_path, write_pole):
    write_poles(tmp_path, write_pole)
    # The datamodules share a cache.
    for up, expected_axis in (None, "y"), ("y", "z"), ("z", "y"), (None, "y"):
        data = FolderDataModule(tmp_path, up=up, num_points=32, batch_size=2)
        points, _ = next(iter(data.train_dataloader()))
        assert get_longest_axis(points[0]) == expected_axis


@pytest.mark.parametrize("write_pole", [write_geographic_pole, write_directory_pole])
@pytest.mark.parametrize(("version", "expected_axis"), [(0, "z"), (1, "z"), (2, "y")])
def test_stored_preprocessing_keeps_its_default(tmp_path, write_pole, version, expected_axis):
    path = write_pole(tmp_path / "pole", np.random.default_rng(0))
    _, clouds = load_clouds([path], Preprocessing(32, version=version).as_dict())
    assert get_longest_axis(clouds[0]) == expected_axis


def test_new_files_take_the_up_axis_of_the_training_directories(tmp_path):
    write_poles(tmp_path, write_directory_pole)
    data = FolderDataModule(tmp_path, num_points=32, batch_size=2)
    data.setup("fit")
    np.save(tmp_path / "new.npy", np.random.default_rng(1).random((200, 3)) * [1, 1, 20])
    _, clouds = load_clouds([tmp_path / "new.npy"], data.preprocessing)
    assert get_longest_axis(clouds[0]) == "y"
