"""Isolated and flagged points do not reach a cloud, and real parts do."""

import laspy
import numpy as np
import pytest
import torch

from lightning_pcaug.data import (
    FolderDataModule,
    ModelNet40DataModule,
    Preprocessing,
    SyntheticShapesDataModule,
    load_clouds,
)
from lightning_pcaug.data.geometry import Geometry
from lightning_pcaug.data.preprocessing import prepare_cloud
from tests.data.samples import compute_extents, compute_input, concatenate_batches, write_hdf5

DIRECTION = np.array([2, -1, 2]) / 3


def make_sphere(point_count, seed=0):
    points = np.random.default_rng(seed).normal(size=(point_count, 3))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def make_uneven_strip(point_count):
    """A strip of radius 1 whose points are concentrated at one end, as near a scanner."""
    x, y = np.random.default_rng(0).random((2, point_count))
    return np.stack([2 * x**4 - 1, 0.2 * y - 0.1, 0 * x], axis=1)


def prepare_points(points, **settings):
    return prepare_cloud(Preprocessing(64, **settings), Geometry(points))


def write_las(path, points, withheld_count=0, noise_count=0):
    scan = laspy.create(point_format=6, file_version="1.4")
    scan.header.scales = [0.001] * 3
    scan.xyz = points + 100
    indices = np.arange(len(points))
    scan.withheld = indices < withheld_count
    scan.classification = np.where(indices >= len(points) - noise_count, 7, 2)
    path.parent.mkdir(parents=True, exist_ok=True)
    scan.write(path)
    return path


@pytest.mark.parametrize("distance", [2, 3, 8, 1e30])
@pytest.mark.parametrize("make_points", [make_sphere, make_uneven_strip])
def test_one_isolated_point_changes_nothing(make_points, distance):
    points = make_points(20_000)
    expected = prepare_points(points)
    for direction in (DIRECTION, [-1, 0, 0]):
        actual = prepare_points(np.insert(points, 777, distance * np.array(direction), axis=0))
        assert np.array_equal(actual.cloud, expected.cloud)
        assert (actual.removed.outliers, expected.removed.outliers) == (1, 0)


@pytest.mark.parametrize("sampling", ["farthest", "random"])
@pytest.mark.parametrize(("point_count", "outlier_count"), [(200, 3), (1024, 12), (40_000, 50)])
def test_several_isolated_points_are_removed_and_counted(point_count, outlier_count, sampling):
    points = make_sphere(point_count) + 5e6
    outliers = make_sphere(outlier_count, seed=1) * np.linspace(2, 9, outlier_count)[:, None]
    outliers[1] = outliers[0] + 0.01
    actual = prepare_points(np.vstack([outliers + 5e6, points]), sampling=sampling)
    assert np.array_equal(actual.cloud, prepare_points(points, sampling=sampling).cloud)
    assert actual.removed.outliers == outlier_count


@pytest.mark.parametrize(
    "part",
    [
        np.linspace(1, 4, 8)[:, None] * DIRECTION,
        np.linspace(1, 10, 200)[:, None] * DIRECTION,
        0.1 * make_sphere(20) + 4 * DIRECTION,
    ],
    ids=["sparse antenna", "long pole", "detached ball"],
)
def test_thin_and_detached_parts_are_kept(part):
    points = np.vstack([make_sphere(20_000), part])
    actual = prepare_points(points)
    assert actual.removed.outliers == 0
    assert np.array_equal(actual.cloud, prepare_points(points, remove_outliers=False).cloud)


def test_load_clouds_reports_outliers_unless_the_settings_have_no_version(tmp_path):
    np.save(tmp_path / "scan.npy", np.vstack([make_sphere(500), [[9, 0, 0]]]))
    preprocessing = SyntheticShapesDataModule(num_points=64).preprocessing
    with pytest.warns(UserWarning, match=r"1 isolated point.*scan\.npy"):
        _, clouds = load_clouds(tmp_path, preprocessing)
    assert compute_extents(clouds[0]).min() > 1.7
    _, clouds = load_clouds(tmp_path, {"num_points": 64, "up": "y"})
    assert compute_extents(clouds[0]).min() < 0.25


@pytest.mark.filterwarnings("ignore:.*ModelNet")
def test_published_sets_keep_their_clouds_and_own_hdf5_sets_do_not(tmp_path):
    clouds = np.stack([make_sphere(256, seed) for seed in range(4)])
    clouds[:, 5] = [9, 0, 0]
    write_hdf5(tmp_path, clouds)
    published, _ = concatenate_batches(
        ModelNet40DataModule(tmp_path, num_points=64).test_dataloader()
    )
    assert compute_extents(published)[:, 1:].max() < 0.25
    with pytest.warns(UserWarning, match="8 isolated point"):
        loader = FolderDataModule(
            tmp_path, num_points=64, keep_split_duplicates=True
        ).test_dataloader()
    assert compute_extents(concatenate_batches(loader)[0]).min() > 1.7


def test_flagged_las_points_are_excluded_and_counted(tmp_path):
    points = make_sphere(300)
    # Too many and too close together to be outliers.
    flagged = make_sphere(60, seed=1) + 80
    clean = write_las(tmp_path / "clean.las", points)
    noisy = write_las(
        tmp_path / "noisy.las", np.vstack([flagged[:40], points, flagged[40:]]), 40, 20
    )
    preprocessing = Preprocessing(64).as_dict()
    with pytest.warns(UserWarning, match=r"60 .*withheld.*noisy\.las"):
        _, clouds = load_clouds([clean, noisy], preprocessing)
    assert torch.equal(clouds[0], clouds[1])
    with pytest.warns(UserWarning, match="40 .*withheld"):
        _, clouds = load_clouds(noisy, preprocessing | {"noise_classes": []})
    assert compute_extents(clouds[0]).max() < 1
    only_withheld = write_las(tmp_path / "withheld.las", np.vstack([flagged, points]), 60)
    assert compute_extents(load_clouds(only_withheld, {"num_points": 64})[1][0]).max() < 1


@pytest.mark.filterwarnings("ignore:.*(isolated|withheld)")
def test_filtering_changes_no_shape_id_or_split(tmp_path):
    for index in range(12):
        points = np.vstack([make_sphere(200, index), [[9, 0, 0]], make_sphere(5, 99)])
        write_las(tmp_path / f"class{index % 2}/{index}.las", points, 5, 5)
    unfiltered = FolderDataModule(tmp_path, num_points=32)
    unfiltered.follow_preprocessing({"num_points": 32, "up": "y"})
    assert FolderDataModule(tmp_path, num_points=32).split_record() == unfiltered.split_record()


@pytest.mark.parametrize("suffix", [".las", ".laz", ".e57"])
def test_las_and_e57_are_z_up_unless_stated(suffix):
    geometry = Geometry(make_sphere(100) * [1, 1, 5])

    def get_longest_axis(settings, suffix):
        return np.ptp(compute_input(settings, geometry, suffix), axis=0).argmax()

    assert get_longest_axis(Preprocessing(64), suffix) == 1
    assert get_longest_axis(Preprocessing(64, up="modelnet"), suffix) == 1
    assert get_longest_axis(Preprocessing(64), ".ply") == 2
    assert get_longest_axis(Preprocessing(64, up="y"), suffix) == 2
    assert get_longest_axis(Preprocessing.from_dict({"num_points": 64}), suffix) == 2


def test_a_las_data_set_saves_its_axis_for_files_of_other_formats(tmp_path):
    path = write_las(tmp_path / "root/pole/test/0.las", make_sphere(100) * [1, 1, 5])
    np.save(tmp_path / "export.npy", laspy.read(path).xyz)
    data = FolderDataModule(tmp_path / "root", num_points=64)
    batch, _ = concatenate_batches(data.test_dataloader())
    assert compute_extents(batch[0]).argmax() == 1
    torch.testing.assert_close(load_clouds(tmp_path / "export.npy", data.preprocessing)[1], batch)
