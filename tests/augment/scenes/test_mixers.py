"""Scene mixers, checked through the field "row", which gives each output point's source."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import lightning_pcaug as pcaug
from tests.augment.scenes.helpers import fit_affine, make_scenes, split_scenes

SWEEP_COUNTS = (400, 250, 300)
MIXERS = [pcaug.Mix3D(p=1), pcaug.PolarMix([1, 2], swap_p=1), pcaug.LaserMix()]


def find_partner(sources, own, mixed):
    (partner,) = [x for x in sources if x is not own and np.isin(mixed["row"], x["row"]).any()]
    return partner


def get_sensor_coordinates(scene, up_axis):
    return np.roll(scene["xyz"], 2 - "xyz".index(up_axis), 1).astype(float)


def test_mix3d_concatenates_consecutive_pairs(device):
    scenes = make_scenes(device, [5, 3, 0, 1, 4])
    mixed = pcaug.Mix3D(p=1)(scenes)
    assert mixed.offsets.tolist() == [0, 8, 9, 13]
    assert mixed.per_cloud["name"] == ["scene 0", "scene 2", "scene 4"]
    assert torch.equal(mixed.points, scenes.points)
    assert pcaug.Mix3D(p=1)(torch.rand(4, 10, 3, device=device)).shape == (2, 20, 3)


def test_mix3d_draws_for_each_pair(device):
    sizes = pcaug.Mix3D(p=0.7)(make_scenes(device, [1, 2] * 400)).num_points_per_cloud
    assert abs(float((sizes == 3).sum()) / 400 - 0.7) < 0.08
    assert (sizes == 1).sum() == (sizes == 2).sum()


@pytest.mark.parametrize("up_axis", ["y", "z"])
def test_lasermix_alternates_bands_of_inclination(device, up_axis):
    scenes = make_scenes(device, SWEEP_COUNTS, up_axis)
    sources = split_scenes(scenes)

    def mask_even_bands(scene, band_count):
        x, y, z = get_sensor_coordinates(scene, up_axis).T
        inclination = np.degrees(np.arctan2(z, np.hypot(x, y)))
        return np.digitize(inclination, np.linspace(20, -30, band_count + 1)[1:-1]) % 2 == 0

    results = split_scenes(pcaug.LaserMix((-30, 20), (3, 4))(scenes))
    for own, mixed in zip(sources, results, strict=True):
        partner = find_partner(sources, own, mixed)
        candidates = [
            [*own["row"][mask_even_bands(own, n)], *partner["row"][~mask_even_bands(partner, n)]]
            for n in (3, 4)
        ]
        assert mixed["row"].tolist() in candidates
        assert_array_equal(mixed["xyz"], scenes.points.cpu()[mixed["row"]])


@pytest.mark.parametrize("up_axis", ["y", "z"])
def test_polarmix_swaps_a_half_that_includes_straight_ahead(device, up_axis):
    scenes = make_scenes(device, SWEEP_COUNTS, up_axis)
    sources = split_scenes(scenes)
    results = split_scenes(pcaug.PolarMix([], swap_p=1)(scenes))
    for own, mixed in zip(sources, results, strict=True):
        partner = find_partner(sources, own, mixed)
        x, y, _ = np.concatenate([get_sensor_coordinates(s, up_axis) for s in (own, partner)]).T
        is_swapped = np.r_[
            ~np.isin(own["row"], mixed["row"]), np.isin(partner["row"], mixed["row"])
        ]
        azimuth = np.arctan2(y, x)
        low, high = azimuth[is_swapped].min(), azimuth[is_swapped].max()
        assert np.pi - 0.15 < high - low < np.pi
        assert_array_equal(is_swapped, (azimuth >= low) & (azimuth <= high))


def test_polarmix_pastes_three_rotated_copies(device):
    scenes = make_scenes(device, SWEEP_COUNTS)
    sources = split_scenes(scenes)
    results = split_scenes(pcaug.PolarMix([1, 3], swap_p=0)(scenes))
    angles = []
    for own, mixed in zip(sources, results, strict=True):
        partner = find_partner(sources, own, mixed)
        is_pasted = np.isin(partner["segment"], [1, 3])
        assert_array_equal(mixed["row"], [*own["row"], *np.tile(partner["row"][is_pasted], 3)])
        assert_array_equal(mixed["xyz"][: len(own["xyz"])], own["xyz"])
        xyz, normals, ids = (
            np.split(mixed[k][len(own["xyz"]) :], 3) for k in ("xyz", "normal", "instance")
        )
        assert len(np.unique(ids)) == 3 * 4 + 1
        for copy in range(3):
            matrix, _ = fit_affine(partner["xyz"][is_pasted], xyz[copy])
            assert_allclose(matrix[2], [0, 0, 1], atol=1e-5)
            assert_allclose(normals[copy], partner["normal"][is_pasted] @ matrix, atol=1e-5)
            angles.append((np.degrees(np.arctan2(matrix[0, 1], matrix[0, 0])) + 1e-3) % 360)
    assert (np.reshape(angles, (3, 3)) < [0.01, 120, 240]).all()
    assert min(angles[2::3]) > 120
    assert np.ptp(angles[1::3]) > 1


@pytest.mark.parametrize("mixer", [pcaug.PolarMix([1], p=0.3), pcaug.LaserMix(p=0.3)])
def test_scenes_that_are_not_mixed_are_unchanged(device, mixer):
    scenes = make_scenes(device, [60] * 200)
    pairs = zip(split_scenes(scenes), split_scenes(mixer(scenes)), strict=True)
    names = ("xyz", "row", "instance")
    is_unchanged = [all(np.array_equal(a[name], b[name]) for name in names) for a, b in pairs]
    assert abs(np.mean(is_unchanged) - 0.7) < 0.11


@pytest.mark.parametrize("mixer", MIXERS)
def test_instances_stay_distinct_and_fields_follow(device, mixer):
    scenes = make_scenes(device)
    scenes = scenes.with_fields(grid_coord=scenes.points.long())
    source_ids, segments = (scenes.per_point[k].cpu().numpy() for k in ("instance", "segment"))
    for mixed in split_scenes(mixer(scenes)):
        assert "grid_coord" not in mixed
        assert_array_equal(mixed["segment"], segments[mixed["row"]])
        assert_array_equal(mixed["instance"] == -1, source_ids[mixed["row"]] == -1)
        source_scenes = np.searchsorted(scenes.offsets.tolist(), mixed["row"], side="right")
        triples = np.stack([mixed["instance"], source_scenes, source_ids[mixed["row"]]], 1)
        triples = np.unique(triples[mixed["instance"] >= 0], axis=0)
        assert len(triples) == len(np.unique(triples[:, 0]))


@pytest.mark.parametrize(
    ("ignore", "dtype", "ids", "expected"),
    [
        (-1, torch.int32, [0, 2, 0, -1], [0, 2, 3, -1]),
        (0, torch.int64, [0, 2, 0, 1], [0, 2, 0, 4]),
        (255, torch.uint8, [255, 200, 54, 255], [255, 200, 310, 255]),
    ],
)
def test_instance_ids_avoid_the_ignored_id_and_overflow(ignore, dtype, ids, expected):
    ids = torch.tensor(ids, dtype=dtype)
    batch = {"coord": torch.rand(4, 3), "offset": torch.tensor([2, 4]), "instance": ids}
    mixed = pcaug.Mix3D(p=1, ignore_instance=ignore)(batch)
    assert (mixed["instance"].tolist(), mixed["offset"].tolist()) == (expected, [4])


def test_polarmix_names_a_missing_label_field():
    with pytest.raises(ValueError, match=r"label_field='y'.*segment"):
        pcaug.PolarMix([1], label_field="y")(make_scenes())
