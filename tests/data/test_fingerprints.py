"""Copies whose coordinates were rounded, the leak check, and the digests of the splits."""

import shutil
import warnings

import numpy as np
import pytest
import trimesh

from lightning_pcaug.data import FolderDataModule
from lightning_pcaug.data.geometry import Geometry
from lightning_pcaug.data.splitting.fingerprints import compute_fingerprint, find_matches
from lightning_pcaug.data.splitting.rules import decode_ids
from tests.data.samples import create_box, export_mesh, format_rows, write_file

pytestmark = pytest.mark.filterwarnings("ignore:.*unlike the training")


def draw_points(seed, count=200):
    return np.random.default_rng(seed).normal(size=(count, 3))


def compute_fingerprints(clouds):
    return np.stack([compute_fingerprint(Geometry(np.float64(cloud))) for cloud in clouds])


def is_match(first, second):
    first, second = (compute_fingerprint(geometry)[None] for geometry in (first, second))
    [forward], [backward] = find_matches(first, second), find_matches(second, first)
    assert forward == backward
    return forward


def format_values(values, template):
    return np.char.mod(template, values).astype(np.float64)


@pytest.mark.parametrize("template", ["%.2f", "%.3f", "%.4f", "%.6f", "%.8f", "%g", "%.4e"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (300, 0), (10, 500)])
def test_rounded_text_matches_its_source_and_nothing_else(template, dtype, scale, offset):
    sources = [(draw_points(seed) * scale + offset).astype(dtype) for seed in range(12)]
    copies = compute_fingerprints(format_values(source[::-1], template) for source in sources)
    assert (
        find_matches(copies, compute_fingerprints(sources[:6])).tolist() == [True] * 6 + [False] * 6
    )


def test_survey_coordinates_keep_their_precision():
    points = draw_points(0) + np.array([5e5, 5e6, 100])
    assert is_match(Geometry(points), Geometry(points.round(3)))
    assert not is_match(Geometry(points), Geometry(points.round(3) + np.array([0.01, 0, 0])))


@pytest.mark.parametrize(
    "change",
    [
        lambda points: points * 1.0001,
        lambda points: points * [-1, 1, 1],
        lambda points: points[:, [1, 0, 2]],
        lambda points: points[1:],
        lambda points: points + 1e-3 * draw_points(1),
        lambda points: np.vstack([points[1:], [0.1, 0.2, 0.3]]),
    ],
    ids=["scaled", "mirrored", "swapped", "shorter", "jittered", "one point moved"],
)
def test_similar_clouds_do_not_match(change):
    points = draw_points(0)
    assert not is_match(Geometry(points), Geometry(change(points)))
    assert not is_match(Geometry(points), Geometry(change(points).round(5)))


@pytest.mark.parametrize(
    ("first", "second"), [(1, 1.001), (1.002, 1.003), (100, 100.1), (101, 101.2), (0.5, 0.52)]
)
def test_boxes_with_round_dimensions_do_not_match(first, second):
    meshes = [create_box((length, 2 * first, 4 * first)) for length in (first, second)]
    assert not is_match(*(Geometry(mesh.vertices, mesh.faces) for mesh in meshes))


def test_many_samples_of_one_surface_do_not_match():
    clouds = draw_points(0, 2000 * 64).reshape(2000, 64, 3)
    clouds /= np.linalg.norm(clouds, axis=2, keepdims=True)
    assert not find_matches(
        compute_fingerprints(clouds[:1000].round(3)), compute_fingerprints(clouds[1000:])
    ).any()


def build_data(root, **settings):
    return FolderDataModule(root, **{"num_points": 16, "val_fraction": 0, **settings})


def write_scans(directory, seeds, suffix=".npy"):
    directory.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        if suffix == ".npy":
            np.save(directory / f"{seed}.npy", draw_points(seed))
        else:
            np.savetxt(directory / f"{seed}{suffix}", draw_points(seed), "%.4f")


def count_trained(data):
    return len(data.train_dataloader().dataset)


@pytest.mark.parametrize("scale", [0.01, 1, 250])
@pytest.mark.parametrize(
    "mesh", [create_box(), trimesh.creation.icosphere(2)], ids=["box", "sphere"]
)
def test_a_mesh_in_training_as_stl_and_in_test_as_obj_is_found(tmp_path, mesh, scale):
    mesh = mesh.copy().apply_transform(trimesh.transformations.euler_matrix(1, 2, 3))
    mesh.apply_scale(scale)
    write_scans(tmp_path / "train/desk", range(2))
    write_file(tmp_path / "train/desk/copy.stl", export_mesh(mesh, "stl"))
    write_file(tmp_path / "test/desk/copy.obj", export_mesh(mesh, "obj", digits=6))
    with pytest.warns(UserWarning, match=r"left out 1 shape.*test split.*copy\.stl"):
        assert count_trained(build_data(tmp_path)) == 2


@pytest.fixture
def root(tmp_path):
    """Scan 3 is in training as NPY, and in test as rounded text."""
    write_scans(tmp_path / "root/train/desk", range(4))
    write_scans(tmp_path / "root/test/desk", [3, 4], ".txt")
    return tmp_path / "root"


def test_a_rounded_copy_is_not_trained_on_unless_duplicates_are_kept(root):
    data, with_duplicates = build_data(root), build_data(root, keep_split_duplicates=True)
    with pytest.warns(UserWarning, match=r"left out 1 shape.*up to rounding.*3\.npy"):
        assert count_trained(data) == 3
    assert count_trained(with_duplicates) == 4
    for each in (data, with_duplicates):
        each.check_split(each.split_record())


def test_a_released_checkpoint_keeps_its_copy_with_a_warning(root):
    record = build_data(root, keep_split_duplicates=True).split_record()
    del record["fingerprints"]
    data = build_data(root)
    data.restore_training_state(None, record)
    with pytest.warns(UserWarning, match=r"3\.npy.*test score may be too high"):
        assert count_trained(data) == 4
    data.check_split(data.split_record(record))


def test_rounded_copies_change_no_drawn_split(tmp_path):
    for suffix in (".npy", ".txt"):
        write_scans(tmp_path / "desk", range(40), suffix)
    with pytest.warns(UserWarning, match="up to rounding"):
        record = build_data(tmp_path, val_fraction=0.2).split_record()
    kept = build_data(tmp_path, val_fraction=0.2, keep_split_duplicates=True).split_record()
    assert (record["test"], record["validation"]) == (kept["test"], kept["validation"])
    assert set(decode_ids(record["training"])) < set(decode_ids(kept["training"]))


def test_the_leak_check_finds_a_rounded_copy_of_any_earlier_runs_shape(tmp_path):
    write_scans(tmp_path / "first/train/desk", range(3))
    write_scans(tmp_path / "second/train/desk", range(3, 6))
    record = build_data(tmp_path / "second").split_record(
        build_data(tmp_path / "first").split_record()
    )
    write_scans(tmp_path / "third/test/desk", [6], ".txt")
    build_data(tmp_path / "third").check_split(record)
    write_scans(tmp_path / "third/test/desk", [0, 5], ".txt")
    with pytest.raises(ValueError, match=r"holds 2 shape.*0\.txt.*5\.txt"):
        build_data(tmp_path / "third").check_split(record)


def write_tables(directory, seeds, feature_seed=0, labels=None):
    for seed in seeds:
        columns = [draw_points(seed), draw_points([seed, feature_seed, 1])[:, 0]]
        columns.append(np.arange(200) % 2 if labels is None else labels)
        write_file(
            directory / f"{seed}.csv", "x,y,z,heat,label\n" + format_rows(np.column_stack(columns))
        )


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize(("before", "after"), [(None, ["heat"]), (["heat"], None)])
def test_other_features_do_not_hide_a_leak(tmp_path, before, after, is_released):
    write_tables(tmp_path / "desk", range(30))
    record = build_data(tmp_path, features=before).split_record()
    if is_released:
        del record["fingerprints"]
    build_data(tmp_path, features=after).check_split(record)
    with pytest.raises(ValueError, match=r"test split holds \d+ shape.*use seed=0"):
        build_data(tmp_path, features=after, seed=1).check_split(record)


def test_shapes_that_differ_only_in_features_are_not_copies(tmp_path):
    for index, split in enumerate(["train", "train", "test"]):
        write_tables(tmp_path / f"{split}/desk/{index}", [0], feature_seed=index)
    data = build_data(tmp_path, features=["heat"])
    with warnings.catch_warnings(action="error"):
        assert count_trained(data) == 2
    data.check_split(data.split_record())


def list_changed_splits(before, data):
    return [name for name, value in data.compute_split_digests().items() if value != before[name]]


def test_digests_follow_class_labels_but_not_paths_or_sampling(tmp_path):
    write_tables(tmp_path / "a/train/desk", [0, 1, 2])
    write_tables(tmp_path / "a/train/lamp", [3, 4])
    write_tables(tmp_path / "a/test/desk", [5, 6])
    before, root = build_data(tmp_path / "a").compute_split_digests(), tmp_path / "b"
    shutil.move(tmp_path / "a", root)
    (root / "train/desk/0.csv").rename(root / "train/desk/9.csv")
    assert list_changed_splits(before, build_data(root, num_points=9, features=["heat"])) == []
    (root / "train/desk/1.csv").rename(root / "train/lamp/1.csv")
    assert list_changed_splits(before, build_data(root)) == ["training"]


def test_digests_follow_the_label_of_every_point(tmp_path):
    write_tables(tmp_path / "train", [0, 1])
    write_tables(tmp_path / "test", [2])
    before = build_data(tmp_path, part_labels="label").compute_split_digests()
    assert (
        list_changed_splits(before, build_data(tmp_path, part_labels="label", num_points=9)) == []
    )
    write_tables(tmp_path / "test", [2], labels=np.r_[1, 0, np.arange(198) % 2])
    assert list_changed_splits(before, build_data(tmp_path, part_labels="label")) == ["test"]


def test_digests_follow_the_points_that_a_subclass_changes(root):
    class ScaledDataModule(FolderDataModule):
        def load_shapes(self):
            shapes = super().load_shapes()
            return shapes._replace(points=shapes.points * self.factor)

    digests = []
    for factor in (1, 2, 3):
        data = ScaledDataModule(root, keep_split_duplicates=True)
        data.factor = factor
        digests.append(data.compute_split_digests()["test"])
    assert len(set(digests)) == 3
