"""Scene transforms that drop or reorder points."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import lightning_pcaug as pcaug
from tests.augment.scenes.helpers import (
    SURVEY_ORIGIN,
    apply_by_scene,
    make_scenes,
    split_scenes,
)

ORIGINS = pytest.mark.parametrize("origin", [None, SURVEY_ORIGIN], ids=["local", "survey"])


def get_kept_mask(before, after):
    """Return which input points remain, asserting that every field follows them in order."""
    mask = np.isin(before["row"], after["row"])
    for name, values in before.items():
        assert_array_equal(after[name], values[mask])
    return mask


@ORIGINS
def test_grid_sample_keeps_one_point_of_each_cell(device, origin):
    transform = pcaug.GridSample(0.5, return_grid_coord=True)
    for before, after in apply_by_scene(transform, make_scenes(device, origin=origin), 1):
        cells = np.floor(before["xyz"].astype(float) / 0.5)
        kept_cells = cells[get_kept_mask(before, after)]
        assert (
            len(kept_cells) == len(np.unique(cells, axis=0)) == len(np.unique(kept_cells, axis=0))
        )
        assert_array_equal(after["grid_coord"], kept_cells - cells.min(0))


def test_the_inverse_maps_each_point_to_its_cell_in_its_own_cloud(device):
    scenes = make_scenes(device)
    data = {"coord": scenes.points, "offset": scenes.offsets[1:]}
    sampled, inverse = pcaug.GridSample(0.5).sample_with_inverse(data)
    assert torch.equal((sampled["coord"][inverse] / 0.5).floor(), (scenes.points / 0.5).floor())
    assert sampled["inverse"] is inverse
    assert "inverse" not in data
    cloud_index = torch.bucketize(inverse, sampled["offset"], right=True)
    assert torch.equal(cloud_index, torch.repeat_interleave(scenes.num_points_per_cloud))


def test_a_grid_sample_that_is_not_random_is_repeatable():
    xyz = np.random.default_rng(0).random((500, 3))
    sampled, inverse = pcaug.GridSample(0.3, random=False).sample_with_inverse(xyz)
    assert isinstance(inverse, np.ndarray)
    assert_array_equal(sampled, xyz[np.sort(np.unique(xyz // 0.3, axis=0, return_index=True)[1])])


@pytest.mark.parametrize(
    ("grid_size", "value", "message"),
    [
        (1e-8, 0.5, "increase grid_size"),
        (0.1, 1e30, "increase grid_size"),
        (0.1, math.nan, "finite"),
    ],
)
def test_grid_sample_rejects_cells_that_it_cannot_index(device, grid_size, value, message):
    xyz = torch.rand(100, 3, device=device)
    xyz[40, 1] = value
    with pytest.raises(ValueError, match=message):
        pcaug.GridSample(grid_size)(xyz)


@ORIGINS
@pytest.mark.parametrize("centre", ["random", "box"])
def test_sphere_crop_keeps_the_nearest_points(device, origin, centre):
    transform = pcaug.SphereCrop(130, fraction=0.5, centre=centre)
    for before, after in apply_by_scene(transform, make_scenes(device, origin=origin), 2):
        xyz, mask = before["xyz"], get_kept_mask(before, after)
        assert mask.sum() == min(130, len(xyz) // 2)
        candidates = xyz[mask] if centre == "random" else (xyz.min(0) + xyz.max(0))[None] / 2
        distances = np.linalg.norm(xyz - candidates[:, None], axis=2)
        assert (distances[:, mask].max(1) <= distances[:, ~mask].min(1)).any()


@ORIGINS
def test_box_crop(device, origin):
    low, high = np.add([[-1, -math.inf, 0], [1.5, 0.5, 0.7]], origin or 0)
    transform = pcaug.BoxCrop(low.tolist(), high.tolist())
    for before, after in apply_by_scene(transform, make_scenes(device, origin=origin)):
        expected = ((before["xyz"] >= low) & (before["xyz"] <= high)).all(1)
        assert_array_equal(get_kept_mask(before, after), expected)


@pytest.mark.parametrize("up_axis", ["y", "z"])
def test_block_crop_keeps_a_column_around_a_point(device, up_axis):
    for before, after in apply_by_scene(
        pcaug.BlockCrop(1), make_scenes(device, up_axis=up_axis), 1
    ):
        horizontal = np.delete(before["xyz"], "xyz".index(up_axis), 1)
        columns = (np.abs(horizontal - horizontal[:, None]) <= 0.5).all(2)
        assert (columns == get_kept_mask(before, after)).all(1).any()


def test_dropout_keeps_an_exact_count_in_each_chosen_cloud(device):
    pairs = apply_by_scene(pcaug.RandomDropout(0.2), make_scenes(device))
    assert [get_kept_mask(*pair).sum() for pair in pairs] == [320, 0, 1, 200, 240, 0]
    result = pcaug.RandomDropout(0.25, p=0.3)(make_scenes(device, [10] * 500))
    sizes, counts = result.num_points_per_cloud.unique(return_counts=True)
    assert sizes.tolist() == [7, 10]
    assert abs(counts[0] / 500 - 0.3) < 0.07


def test_a_numpy_generator_is_rejected_with_the_remedy(device):
    with pytest.raises(TypeError, match=r"torch\.Generator\(\)\.manual_seed"):
        pcaug.ShufflePoints()(make_scenes(device), np.random.default_rng(0))


def test_shuffling_stays_within_each_cloud(device):
    for before, after in apply_by_scene(pcaug.ShufflePoints(), make_scenes(device), 2):
        order = after["row"].argsort()
        assert (np.diff(order) < 0).any()
        assert get_kept_mask(before, {name: values[order] for name, values in after.items()}).all()


@pytest.mark.parametrize(
    ("transform", "point_count"),
    [
        (pcaug.SphereCrop(30), 30),
        (pcaug.SphereCrop(99), 50),
        (pcaug.SphereCrop(fraction=0.3), 15),
        (pcaug.RandomDropout(0.5), 25),
        (pcaug.ShufflePoints(), 50),
        (pcaug.GridSample(0.4), None),
        (pcaug.RandomDropout(0.5, p=0.5), None),
    ],
)
def test_dense_clouds_stay_dense_if_their_sizes_must_be_equal(device, transform, point_count):
    result = transform(pcaug.Clouds(torch.rand(3, 50, 4, device=device)))
    assert len(split_scenes(result)) == 3
    assert result.is_packed if point_count is None else result.points.shape == (3, point_count, 4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pcaug.GridSample(0), "grid_size"),
        (lambda: pcaug.SphereCrop(), "max_points"),
        (lambda: pcaug.SphereCrop(5, centre="middle"), "centre must be one of"),
        (lambda: pcaug.BoxCrop([0, 0, 1], [1, 1, 0]), "low <= high"),
        (lambda: pcaug.RandomAxisRotation(max_angle=180), "radians"),
        (lambda: pcaug.ElasticDistortion([0.2], [0.4, 1.6]), "equal lengths"),
        (lambda: pcaug.RandomChoice([pcaug.Jitter()], [1, 2]), "weights"),
        (lambda: pcaug.LaserMix((3, -25)), "inclination_degrees"),
    ],
)
def test_invalid_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
