import io
import shutil

import numpy as np
import pytest
import torch

from lightning_pcaug.data import FolderDataModule
from lightning_pcaug.data.geometry import Geometry
from lightning_pcaug.data.splitting.identity import compute_shape_id
from lightning_pcaug.data.splitting.rules import SplitRule, draw_held_out
from lightning_pcaug.serialization.migrations import get_format_1_split
from tests.data.samples import POINTS, create_box, export_mesh, format_rows, write_file
from tests.data.writers import encode_pcd

SPLITS = ("training", "validation", "test")
UNSCALED = {"standardise": False, "allow_out_of_range": True}


def write_numbered_scans(root, name, numbers):
    """Scans whose length along x, once loaded, is their number."""
    for number in numbers:
        write_file(root / name / f"{number}.xyz", format_rows(make_numbered_scan(number), " "))
    return root


def make_numbered_scan(number):
    return np.array([[0, 1, 1], [number, 1, 1], [0.5, 2, 1]])


def build_data(root, **settings):
    return FolderDataModule(root, **{"num_points": 3, "normalise": False, **UNSCALED, **settings})


def get_splits_by_number(data):
    """The splits that each scan's number is in."""
    actual = {}
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    for name, loader in zip(SPLITS, loaders, strict=True):
        for points, _ in loader.dataset if loader else ():
            actual.setdefault(round(np.ptp(points[:, 0].numpy())), set()).add(name)
    return actual


def get_split_numbers(data, name):
    return {number for number, splits in get_splits_by_number(data).items() if name in splits}


@pytest.fixture
def root(tmp_path):
    return write_numbered_scans(
        write_numbered_scans(tmp_path / "root", "desk", range(1, 61)), "lamp", range(61, 121)
    )


def test_adding_removing_renaming_and_copying_move_no_shape(root):
    before = get_splits_by_number(build_data(root))
    write_numbered_scans(root, "desk", range(200, 210))
    write_numbered_scans(root, "bed", range(300, 320))
    (root / "desk/7.xyz").unlink()
    for number in range(61, 91):
        (root / f"lamp/{number}.xyz").rename(root / f"lamp/new {number}.xyz")
        write_file(
            root / f"desk/copy of {number}.pcd",
            encode_pcd(make_numbered_scan(number)[::-1].astype("f4")),
        )
    after = get_splits_by_number(build_data(root))
    del before[7]
    assert {number: after[number] for number in before} == before
    assert all(len(splits) == 1 for splits in after.values())


def test_the_split_follows_the_seed_but_not_how_points_are_sampled(root):
    expected = get_splits_by_number(build_data(root))
    assert (
        get_splits_by_number(build_data(root, num_points=9, sampling="random", pool_points=12))
        == expected
    )
    assert get_splits_by_number(build_data(root, seed=1)) != expected
    assert get_split_numbers(build_data(root, val_fraction=0.5), "test") == get_split_numbers(
        build_data(root), "test"
    )


def test_features_do_not_move_the_split(root):
    plain = build_data(root).load_shapes()
    for file in root.rglob("*.xyz"):
        write_file(file, "x y z heat\n" + file.read_text().replace("\n", " 7\n"))
    assert np.array_equal(build_data(root, features=["heat"]).load_shapes().is_test, plain.is_test)


def test_each_class_gives_about_its_fraction_and_the_two_draws_are_independent():
    labels, ids = np.arange(40_000) % 2, np.arange(40_000, dtype=np.uint64) << np.uint64(32)
    test, validation = (
        draw_held_out(n, labels, ids, SplitRule("shape", 0, 0.1, 0.2), None) for n in SPLITS[:0:-1]
    )
    assert np.bincount(labels, test) / 20_000 == pytest.approx([0.2, 0.2], abs=0.01)
    assert validation[~test].mean() == pytest.approx(0.1, abs=0.01)


def test_ids_never_change():
    assert compute_shape_id(Geometry(POINTS)) == 0x42ADBAB5EE6BFBF6
    assert compute_shape_id(Geometry(POINTS, features=POINTS)) == 0x42ADBAB53CA82358
    assert (
        compute_shape_id(Geometry(create_box().vertices, create_box().faces)) == 0xA099A98183D8AC37
    )


def test_small_objects_at_one_survey_position_differ():
    assert compute_shape_id(Geometry(POINTS / 100 + 5e6)) != compute_shape_id(
        Geometry(POINTS / 99 + 5e6)
    )


def test_a_mesh_is_one_shape_in_every_format(tmp_path):
    for suffix in ("off", "obj", "stl", "ply", "glb"):
        write_file(tmp_path / f"desk/a.{suffix}", export_mesh(create_box(), suffix))
    assert len(set(build_data(tmp_path).load_shapes().ids)) == 1


@pytest.mark.parametrize("seed", range(5))
def test_a_small_class_is_both_trained_and_tested(tmp_path, seed):
    actual = get_splits_by_number(
        build_data(
            write_numbered_scans(
                write_numbered_scans(tmp_path, "desk", [1, 2, 3]), "lamp", [4, 5, 6]
            ),
            seed=seed,
        )
    )
    assert set.union(*(actual[number] for number in (1, 2, 3))) >= {"training", "test"}


def test_a_record_pins_a_class_too_small_for_a_stable_draw(tmp_path):
    data = build_data(
        write_numbered_scans(
            write_numbered_scans(tmp_path, "desk", range(1, 6)), "lamp", range(6, 11)
        ),
        val_fraction=0.01,
    )
    before, record = get_splits_by_number(data), data.split_record()
    write_numbered_scans(tmp_path, "desk", range(11, 40))
    with pytest.raises(ValueError, match="that this checkpoint trained on"):
        build_data(tmp_path, val_fraction=0.01, seed=1).check_split(record)
    grown = build_data(tmp_path, val_fraction=0.01)
    assert {number: get_splits_by_number(grown)[number] for number in before} != before
    grown.restore_training_state(None, record)
    grown.check_split(record)
    assert {number: get_splits_by_number(grown)[number] for number in before} == before


@pytest.mark.parametrize(
    ("change", "remedy"), [({"seed": 1}, "seed=0"), ({"test_fraction": 0.6}, "test_fraction=0.2")]
)
def test_scoring_on_trained_shapes_is_refused_with_the_remedy(root, change, remedy):
    stream = io.BytesIO()
    torch.save(build_data(root).split_record(), stream)
    record = torch.load(io.BytesIO(stream.getvalue()), weights_only=True)
    build_data(root, num_points=5).check_split(record)
    changed = build_data(root, **change)
    changed.restore_training_state(None, record)
    with pytest.raises(ValueError, match=rf"test split holds \d+ shape.*\.xyz.*use {remedy} as"):
        changed.check_split(record, ["test"])


def test_a_trained_shape_is_recognised_in_another_directory_under_another_name(root, tmp_path):
    data, other = build_data(root), write_numbered_scans(tmp_path / "other", "test/desk", [500])
    record = data.split_record()
    build_data(other).check_split(record)
    write_file(
        other / "test/desk/fresh.csv",
        format_rows(make_numbered_scan(min(get_split_numbers(data, "training")))),
    )
    with pytest.raises(ValueError, match=r"holds 1 shape.*fresh\.csv.*remove them from"):
        build_data(other).check_split(record)


def test_a_record_includes_what_earlier_runs_trained_on(root):
    record = build_data(root, val_fraction=0).split_record()
    record = build_data(root, train_fraction=0.1).split_record(earlier=record)
    with pytest.raises(ValueError, match="validation split holds"):
        build_data(root).check_split(record)


def test_a_copy_of_a_scored_shape_is_not_trained_on_unless_duplicates_are_kept(tmp_path):
    for directory, numbers in [("train", [1, 2, 3, 4]), ("val", [4, 5]), ("test", [3, 6])]:
        write_numbered_scans(tmp_path, f"{directory}/desk", numbers)
    with pytest.warns(UserWarning, match=r"left out 1 shape.*train/desk/[34]\.xyz"):
        actual = get_splits_by_number(build_data(tmp_path))
    assert (actual[3], actual[4]) == ({"test"}, {"validation"})
    with_duplicates = build_data(tmp_path, keep_split_duplicates=True)
    assert get_splits_by_number(with_duplicates)[3] == {"training", "test"}
    with_duplicates.check_split(with_duplicates.split_record())
    shutil.copytree(tmp_path / "train", tmp_path / "test", dirs_exist_ok=True)
    with (
        pytest.warns(UserWarning, match="left out"),
        pytest.raises(ValueError, match="nothing to train on"),
    ):
        build_data(tmp_path).setup()


def test_a_format_1_run_keeps_its_split_and_its_sampling(tmp_path):
    write_numbered_scans(
        write_numbered_scans(tmp_path, "desk", range(10, 20)), "lamp", range(20, 30)
    )
    write_file(tmp_path / "desk/0 unread by format 1.pcd", encode_pcd(make_numbered_scan(99)))
    data, record = build_data(tmp_path), get_format_1_split({"root": str(tmp_path)})
    data.setup()
    data.restore_training_state(None, record)
    with pytest.warns(UserWarning, match="left out 1 file"):
        data.check_split(record, ["test"])
    # As the release that wrote format 1 splits this directory.
    assert get_split_numbers(data, "test") == {16, 29, 14, 22}
    assert get_split_numbers(data, "validation") == {27, 12}
    assert data.preprocessing["sampling"] == "format-1"


@pytest.mark.parametrize("change", [{"seed": 1}, {"split_by": "shape"}])
def test_a_format_1_run_is_not_scored_on_another_split(root, change):
    data, record = build_data(root, **change), get_format_1_split({"root": str(root)})
    data.restore_training_state(None, record)
    with pytest.raises(ValueError, match=f"trained on.*use {next(iter(change))}="):
        data.check_split(record)


def test_a_training_subset_is_stratified_nested_and_leaves_the_other_splits_whole(root):
    whole, half, tenth = (build_data(root, train_fraction=fraction) for fraction in (1, 0.5, 0.1))
    trained = [get_split_numbers(data, "training") for data in (whole, half, tenth)]
    assert trained[0] > trained[1] > trained[2]
    for desks in (True, False):
        counts = [sum((number <= 60) == desks for number in subset) for subset in trained]
        assert counts[1:] == [round(counts[0] * 0.5), round(counts[0] * 0.1)]
    assert all(
        get_split_numbers(tenth, name) == get_split_numbers(whole, name) for name in SPLITS[1:]
    )
