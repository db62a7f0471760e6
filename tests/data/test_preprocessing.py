import numpy as np
import pytest

from lightning_pcaug.data.geometry import Geometry
from lightning_pcaug.data.preprocessing import Preprocessing, prepare_cloud
from tests.data.samples import NORMALS, POINTS, compute_input, compute_spacing_variation, create_box


@pytest.mark.parametrize("sampling", ["farthest", "random"])
def test_meshes_are_sampled_by_area(sampling):
    # A triangle at z = 0, and one of nine times its area at z = 1.
    vertices = np.array([[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [3, 0, 1], [0, 3, 1]])
    faces = np.array([[0, 0, 1], [0, 1, 2], [3, 4, 5]])
    cloud = compute_input(Preprocessing(20_000, sampling=sampling), Geometry(vertices, faces))
    cloud = (cloud - cloud.min(0)) / np.ptp(cloud[:, 2])
    large = cloud[cloud[:, 2] > 0.5]
    assert len(large) / len(cloud) == pytest.approx(0.9, abs=0.01)
    assert large[:, :2].sum(1).max() <= 3.001
    assert large[:, :2].mean(0) == pytest.approx([1, 1], abs=0.02)


def test_mesh_normals_point_out_of_their_face_after_rotation():
    mesh = create_box()
    cloud = compute_input(
        Preprocessing(500, normals=True, up="z"), Geometry(mesh.vertices, mesh.faces)
    )
    points, normals = cloud[:, :3], cloud[:, 3:]
    np.testing.assert_allclose((points * normals).sum(1), (normals @ points.T).max(1), atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(normals, axis=1), 1, atol=1e-6)


def test_a_scan_is_subsampled_over_its_whole_length():
    scan = np.linspace(0, 1, 50_000)[:, None] * np.ones(3)
    # The normals carry each point's position in the scan through the normalisation.
    normals = np.stack([scan[:, 0], np.sqrt(1 - scan[:, 0] ** 2), 0 * scan[:, 0]], axis=1)
    positions = compute_input(Preprocessing(2000, normals=True), Geometry(scan, normals=normals))[
        :, 3
    ]
    assert len(np.unique(positions)) == 2000
    assert np.histogram(positions, 4, (0, 1))[0] == pytest.approx([500] * 4, abs=70)


def test_a_small_file_keeps_every_point():
    cloud = compute_input(Preprocessing(100), Geometry(POINTS))
    assert set(np.unique(cloud, axis=0, return_counts=True)[1]) == {2, 3}
    assert len(np.unique(cloud, axis=0)) == len(POINTS)


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e9, 0), (1, 5e6)])
def test_scale_and_offset_do_not_matter(scale, offset):
    mesh, settings = create_box(), Preprocessing(32)
    for vertices, faces in [(POINTS, None), (mesh.vertices, mesh.faces)]:
        moved = compute_input(settings, Geometry(vertices * scale + offset, faces))
        np.testing.assert_allclose(
            moved, compute_input(settings, Geometry(vertices, faces)), atol=1e-6
        )


@pytest.mark.parametrize("up", ["x", "y", "z"])
def test_the_up_axis_becomes_y_by_a_rotation(up):
    geometry = Geometry(POINTS, normals=NORMALS)
    before = compute_input(Preprocessing(32, normals=True), geometry)
    after = compute_input(Preprocessing(32, normals=True, up=up), geometry)
    np.testing.assert_allclose(after[:, 1::3], before[:, "xyz".index(up) :: 3], atol=1e-6)
    assert np.linalg.det(after[:3, :3]) == pytest.approx(np.linalg.det(before[:3, :3]), rel=1e-3)


@pytest.mark.parametrize(
    ("faces", "sampling"), [(None, "random"), (create_box().faces, "farthest")]
)
def test_the_seed_fixes_the_draw(faces, sampling):
    geometry = Geometry(POINTS, faces)
    first, again, other = (
        compute_input(Preprocessing(8, seed=seed, sampling=sampling), geometry)
        for seed in (0, 0, 1)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def make_uneven_sheet(count, seed=0):
    """Points on a square, far denser along one edge, as near a scanner."""
    x, y = np.random.default_rng(seed).random((2, count))
    return np.stack([x**4, y, 1 + 0 * x], axis=1)


def test_farthest_sampling_is_the_default():
    for geometry in (
        Geometry(create_box().vertices, create_box().faces),
        Geometry(make_uneven_sheet(5000)),
    ):
        assert compute_spacing_variation(compute_input(Preprocessing(256), geometry)) < 0.18
        assert (
            compute_spacing_variation(
                compute_input(Preprocessing(256, sampling="random"), geometry)
            )
            > 0.45
        )


def test_samples_equal_those_of_the_reference_algorithm_in_any_stored_order():
    points = make_uneven_sheet(300)
    indices = [np.linalg.norm(points - points.mean(0), axis=1).argmax()]
    while len(indices) < 20:
        indices.append(np.linalg.norm(points[:, None] - points[indices], axis=2).min(1).argmax())
    expected = points[indices] - points[indices].mean(0)
    for stored in (points, points[::-1], points[points[:, 0].argsort()]):
        cloud = compute_input(Preprocessing(20, normalise=False), Geometry(stored))
        np.testing.assert_allclose(cloud, expected, atol=1e-6)


def test_a_large_scan_keeps_its_sparse_parts():
    dense, sparse = make_uneven_sheet(200_000) * 0.01, np.random.default_rng(1).random((100, 3)) + 1
    cloud = compute_input(Preprocessing(64, normalise=False), Geometry(np.vstack([dense, sparse])))
    assert len(np.unique(cloud.round(2), axis=0)) == 64
    assert (
        compute_spacing_variation(
            compute_input(Preprocessing(256), Geometry(dense * [1, 1, 0] + 1))
        )
        < 0.18
    )


def test_every_prefix_of_a_cloud_sampled_by_regions_is_spread(monkeypatch):
    monkeypatch.setattr("lightning_pcaug.data.preprocessing.sampling._MAX_SAMPLES_PER_REGION", 100)
    points = np.random.default_rng(0).random((2001, 3)) * [1, 1, 0]
    cloud = compute_input(Preprocessing(399, normalise=False), Geometry(points))
    assert len(np.unique(cloud, axis=0)) == 399
    assert compute_spacing_variation(cloud) < 0.3
    assert np.histogram2d(*cloud[:100, :2].T, bins=2)[0].min() > 18


def test_size_is_kept_on_request():
    mesh = create_box((10, 20, 40))
    cloud = compute_input(
        Preprocessing(256, normalise=False), Geometry(mesh.vertices + 5e6, mesh.faces)
    )
    np.testing.assert_allclose(np.ptp(cloud, axis=0), [10, 20, 40], rtol=1e-5)
    np.testing.assert_allclose(cloud.mean(0), 0, atol=1e-4)


def test_features_follow_their_points_and_are_neither_rotated_nor_scaled():
    settings = Preprocessing(32, True, up="x", features=["a", "b", "c"], normalise=False)
    mesh = create_box()
    for vertices, faces in [(POINTS, None), (mesh.vertices, mesh.faces)]:
        cloud = compute_input(settings, Geometry(vertices, faces, NORMALS, features=10 * vertices))
        source = (cloud[:, 6:] - cloud[:, 6:].mean(0)) / 10
        np.testing.assert_allclose(cloud[:, :3], source[:, [1, 0, 2]] * [-1, 1, 1], atol=1e-5)


@pytest.mark.parametrize("sampling", ["farthest", "random"])
@pytest.mark.parametrize(
    "missing", [np.zeros((128, 3)), np.zeros((1, 3)), [[np.nan] * 3, [1, np.inf, 1]]]
)
def test_rows_with_no_return_are_dropped_and_counted(missing, sampling):
    valid, settings = POINTS / 10 + [0, 0, 2], Preprocessing(32, sampling=sampling)
    clean, incomplete = (
        prepare_cloud(settings, Geometry(x)) for x in (valid, np.vstack([missing, valid]))
    )
    assert np.array_equal(incomplete.cloud, clean.cloud)
    assert (incomplete.id, incomplete.removed.dropped, clean.removed.dropped) == (
        clean.id,
        len(missing),
        0,
    )


def test_one_point_at_the_origin_of_a_shape_is_valid():
    assert (
        prepare_cloud(
            Preprocessing(8), Geometry(np.vstack([abs(POINTS), [0, 0, 0]]))
        ).removed.dropped
        == 0
    )


def test_settings_of_format_1_keep_random_sampling():
    settings = Preprocessing.from_dict({"num_points": 8, "normals": False, "seed": 3, "up": "y"})
    expected = POINTS[np.random.default_rng(3).choice(40, 8, replace=False)]
    expected -= expected.mean(0)
    expected /= np.linalg.norm(expected, axis=1).max()
    np.testing.assert_allclose(compute_input(settings, Geometry(POINTS)), expected, atol=1e-6)
    assert Preprocessing.from_dict(settings.as_dict()) == settings
    assert Preprocessing.from_dict({"num_points": 8}).sampling == "farthest"


@pytest.mark.parametrize(
    "settings",
    [
        {"features": "intensity"},
        {"features": ["X"]},
        {"features": ["nx", "ny", "nz"]},
        {"features": ["colour", "r"]},
        {"columns": ["a", "b", "c"]},
    ],
)
def test_bad_names_are_refused(settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))} must"):
        Preprocessing(8, **settings)
