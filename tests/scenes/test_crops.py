import numpy as np
import pytest

from lightning_pcaug.data import OutOfRangeError
from lightning_pcaug.data.geometry import Geometry
from lightning_pcaug.data.scenes import preparation
from lightning_pcaug.data.scenes.crops import gather_crops, iterate_crop_batches
from lightning_pcaug.data.scenes.scan import get_max_radius
from lightning_pcaug.data.scenes.settings import ScenePreprocessing
from tests.scenes.helpers import SURVEY_ORIGIN, generate_tile

SETTINGS = ScenePreprocessing(256, grid_size=0.5)


def prepare_points(xyz, settings=SETTINGS, features=None):
    geometry = Geometry(xyz, features=features)
    return preparation.prepare_scan(settings, geometry, np.ones(len(xyz), bool))


def generate_irregular_points():
    """Return a tile with a mast of more points than a crop, and with distant stray points."""
    mast = np.c_[np.zeros((400, 2)), np.arange(400.0)]
    strays = [[900, -40, 0], [-5e4, 3e5, 0], [-9e7, 0, 0]]
    return np.concatenate([generate_tile()[0], mast, strays]) + SURVEY_ORIGIN


def test_grid_sampling_keeps_one_point_of_each_cell_at_survey_coordinates():
    xyz = generate_tile()[0] + SURVEY_ORIGIN
    scan, rows = prepare_points(xyz)
    assert (
        len(rows) == len(np.unique(xyz // 0.5, axis=0)) == len(np.unique(xyz[rows] // 0.5, axis=0))
    )
    np.testing.assert_allclose((scan.points[:, :3] + scan.origin) * 0.5, xyz[rows], 0, 1e-5)


def test_the_nearest_points_are_those_of_an_exhaustive_search():
    scan, _ = prepare_points(generate_irregular_points())
    for centre in [*scan.points[::97, :2], scan.points[-1, :2]]:
        squares = np.square(scan.points[:, :2] - centre).sum(1)
        expected = np.sort(squares[squares <= get_max_radius(100) ** 2])[:100]
        np.testing.assert_array_equal(np.sort(squares[scan.find_nearest(centre, 100)]), expected)


@pytest.mark.parametrize("count", [1, 3, None])
def test_the_cores_of_the_crops_hold_each_point_once(count):
    scan, _ = prepare_points(generate_irregular_points()[:count])
    crops = [crop for batch in iterate_crop_batches(scan, 256) for crop in batch]
    cores = np.concatenate([crop.rows[crop.is_core] for crop in crops])
    assert sorted(cores) == list(range(len(scan.points)))
    assert all(len(np.unique(crop.rows)) == len(crop.rows) <= 256 for crop in crops)
    assert len(crops) <= 8 + 3 * len(scan.points) / 256


def test_the_height_is_above_sloping_ground():
    xyz, codes = generate_tile(size=90, count=20_000)
    scan, rows = prepare_points(xyz)
    metres = np.expm1(scan.points[:, -1]) / 4 * SETTINGS.grid_size
    # The ground rises by 4.5 m.
    assert np.median(metres[codes[rows] == 2]) < 0.5
    np.testing.assert_allclose(metres[codes[rows] == 6], 5, atol=0.7)


def test_heights_do_not_depend_on_the_slab_size(monkeypatch):
    x, y = np.mgrid[:300, :40].reshape(2, -1) / 2 + 0.25
    xyz = np.c_[x, y, np.sin(x / 9) + 6 * ((x // 10 + y // 10) % 3 == 0)]
    expected, _ = prepare_points(xyz)
    monkeypatch.setattr(preparation, "_SLAB_SIZE", 500)
    np.testing.assert_allclose(prepare_points(xyz)[0].points, expected.points, atol=1e-3)


def test_intensity_does_not_depend_on_the_gain():
    xyz, settings = generate_tile()[0], ScenePreprocessing(256, features=["intensity"])
    intensity = np.random.default_rng(0).integers(100, size=(len(xyz), 1))
    expected, actual = (prepare_points(xyz, settings, gain * intensity)[0] for gain in (0.01, 600))
    np.testing.assert_array_equal(actual.points, expected.points)


def test_crops_are_centred_in_metres_with_y_up_for_any_up_axis():
    xyz = generate_tile()[0]
    scan, rows = prepare_points(xyz[:, [1, 2, 0]], ScenePreprocessing(256, up="y", grid_size=0.5))
    (crop,) = gather_crops(SETTINGS, scan, [np.arange(256)])
    expected = xyz[rows[:256]][:, [1, 2, 0]]
    np.testing.assert_allclose(crop[:, :3], expected - expected.mean(0), atol=1e-4)


def test_a_scan_in_millimetres_is_refused_until_it_is_scaled():
    xyz = generate_tile()[0] * 1000
    with pytest.raises(OutOfRangeError, match=r"too sparse.*input_scale"):
        preparation.check_scan_range(SETTINGS, prepare_points(xyz)[0])
    settings = ScenePreprocessing(256, input_scale={"xyz": 0.001})
    assert preparation.check_scan_range(settings, prepare_points(xyz, settings)[0]) is None
