import os
import time
import unicodedata
import zlib
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_pcaug.data import FolderDataModule, UnusableFilesError, load_clouds
from lightning_pcaug.data.labels.sources import LabelSource
from lightning_pcaug.data.loading import parallel
from lightning_pcaug.data.loading.listing import list_input_files
from lightning_pcaug.data.loading.streaming import FileFailure, stream_clouds
from lightning_pcaug.data.preprocessing import Preprocessing
from tests.data.samples import (
    POINTS,
    compute_extents,
    concatenate_batches,
    create_box,
    export_mesh,
    format_rows,
    write_boxes,
    write_file,
)


def write_layout(root, layout, **counts):
    for name in ("lamp", "desk"):
        for split, count in counts.items():
            write_boxes(root / layout.format(name=name, split=split), count)
    return root


def count_split_classes(data):
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    return [concatenate_batches(loader)[1].bincount().tolist() for loader in loaders]


@pytest.mark.parametrize("layout", ["{name}/{split}", "{split}/{name}", "{split}/{name}/batch 1"])
def test_split_layouts(tmp_path, layout):
    root = write_layout(tmp_path, layout, train=4, Test=2)
    data = FolderDataModule(root, num_points=16, val_fraction=1e-9)
    assert data.class_names == ["desk", "lamp"]
    assert count_split_classes(data) == [[3, 3], [1, 1], [2, 2]]


def test_validation_directories_are_the_validation_split(tmp_path):
    write_layout(tmp_path, "{split}/{name}", train=3, val=2, test=1)
    assert count_split_classes(FolderDataModule(tmp_path, num_points=16)) == [
        [3, 3],
        [2, 2],
        [1, 1],
    ]


def test_class_names_need_no_reading(tmp_path):
    for name in ("train", unicodedata.normalize("NFD", "vélo"), "椅子"):
        write_file(tmp_path / name / "broken.off", "")
    assert FolderDataModule(tmp_path).class_names == ["train", "vélo", "椅子"]


@pytest.mark.filterwarnings("error")
def test_system_files_are_ignored_without_a_warning(tmp_path):
    write_layout(tmp_path, "{name}/{split}", train=3, test=1)
    ignored_names = [
        ".DS_Store",
        "README.txt",
        "labels.csv",
        "__MACOSX/desk/train/._0.off",
        ".git/a.txt",
    ]
    inner = ["._0.off", "Thumbs.db", "desktop.ini", "~$a.csv", "0.off~", "0.mtl", "readme.txt"]
    for name in ignored_names + [f"desk/train/{name}" for name in inner]:
        write_file(tmp_path / name, "stray")
    (tmp_path / "desk/train/loop").symlink_to(tmp_path / "desk/train")
    assert len(FolderDataModule(tmp_path).load_shapes().labels) == 8


@pytest.mark.parametrize("name", ["desk/train/scan.fbx", "desk/loose.off", "loose.off"])
def test_files_that_are_skipped_get_a_warning(tmp_path, name):
    write_file(write_layout(tmp_path, "{name}/{split}", train=2) / name, "content")
    with pytest.warns(UserWarning, match=f"left out 1 file.*{name[-8:]}"):
        FolderDataModule(tmp_path).setup()


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ([], "no class directories"),
        (["desk/train", "lamp"], "mixes layouts"),
        (["desk/train", "desk/extra"], "mixes layouts"),
        (["train/desk", "test/desk", "extra"], "extra beside its split directories"),
        (["train/desk", "test/Desks"], "no training directory for Desks"),
        (["train/desk", "eval/desk"], r"(?s)eval, train, where 'eval' may.*Found:.*train/: desk/"),
        (["train/desk", "Test set/desk"], "'Test set' may or may not be a split"),
        (["Training set/desk", "Test set/desk"], "may or may not be a split"),
        (["train/desk", "train/lamp", "unlabelled"], "'train' may or may not be a split"),
        (["desk/day 1/train", "lamp/day 1/test"], "may or may not be a split"),
        (["shapes/desk", "shapes/lamp"], "one class, shapes, which may be the root"),
        (["train/desk", "train/lamp", "val/desk"], "validation files, but none for lamp"),
    ],
)
def test_ambiguous_layouts_are_refused(tmp_path, directories, message):
    for directory in directories:
        write_boxes(tmp_path / directory, 1)
    with pytest.raises(ValueError, match=message):
        FolderDataModule(tmp_path).setup()


@pytest.mark.parametrize("layout", ["{split}/{name}", "{split}"])
@pytest.mark.parametrize("part_labels", [None, "label"])
def test_unknown_split_names_never_become_class_names(tmp_path, layout, part_labels):
    write_layout(tmp_path, layout, Training=1, holdout=1)
    with pytest.raises(ValueError, match="'holdout' may or may not be a split"):
        FolderDataModule(tmp_path, part_labels=part_labels).class_names  # noqa: B018


def test_classes_may_have_directories_of_their_own_and_be_called_train(tmp_path):
    for directory in ("desk/day 1", "desk/day 2", "test_tube/day 1", "train"):
        write_boxes(tmp_path / directory, 1)
    assert FolderDataModule(tmp_path).load_shapes().labels.tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize("target", ["", "lamp"])
def test_a_link_that_would_give_a_class_anothers_label_is_refused(tmp_path, target):
    write_layout(tmp_path, "{name}", all=2)
    (tmp_path / "desk/link").symlink_to(tmp_path / target)
    with pytest.raises(ValueError, match=r"from both .*desk and .*lamp, through a link"):
        FolderDataModule(tmp_path).setup()


def test_an_empty_class_is_refused(tmp_path):
    (write_layout(tmp_path, "{name}", all=2) / "sofa").mkdir()
    with pytest.raises(ValueError, match=r"no mesh or point files.*sofa"):
        FolderDataModule(tmp_path).setup()


def test_one_error_lists_every_bad_file(tmp_path):
    write_layout(tmp_path, "{name}/{split}", train=2, test=1)
    empty = write_file(tmp_path / "desk/train/empty.stl", "")
    nan = write_file(tmp_path / "lamp/test/nan.xyz", "nan 0 0\n1 inf 1\n")
    with pytest.raises(UnusableFilesError) as caught:
        FolderDataModule(tmp_path).prepare_data()
    assert str(caught.value).splitlines()[1:] == [
        f"  {empty}: is empty",
        f"  {nan}: has no point with a return: all 2 rows are 0 0 0 or non-finite",
    ]


def test_a_cause_that_many_files_share_is_stated_once(tmp_path):
    paths = [write_file(tmp_path / f"{count}.xyz", "nan 0 0\n" * count) for count in range(2, 9)]
    empty = write_file(tmp_path / "3.stl", "")
    with pytest.raises(UnusableFilesError) as caught:
        load_clouds(tmp_path, {"num_points": 8})
    message = str(caught.value)
    assert message.count("has no point with a return") == 1
    assert all(str(path) in message for path in paths)
    assert f"{empty}: is empty" in message
    assert "all 2 rows" in dict(caught.value.problems)[paths[0]]


def test_load_clouds_prepares_files_as_the_datamodule_does(tmp_path):
    write_file(tmp_path / "test/desk/a.PLY", export_mesh(create_box(), "ply"))
    write_file(tmp_path / "test/desk/b.csv", format_rows(POINTS[:9]))
    write_file(tmp_path / "test/lamp/c.xyz", format_rows(separator=" "))
    data = FolderDataModule(tmp_path, up="z", num_points=24, seed=3)
    paths = [tmp_path / "test/desk", str(tmp_path / "test/lamp/c.xyz")]
    files, clouds = load_clouds(paths, data.preprocessing)
    assert [file.name for file in files] == ["a.PLY", "b.csv", "c.xyz"]
    assert torch.equal(clouds, concatenate_batches(data.test_dataloader())[0])
    assert compute_extents(clouds[0]).argmax() == 1
    assert compute_extents(load_clouds(files, data.preprocessing, up="y")[1][0]).argmax() == 2


def test_load_clouds_names_what_it_cannot_find(tmp_path):
    with pytest.raises(UnusableFilesError, match=r"absent\.off: No such file"):
        load_clouds([tmp_path / "absent.off"], {"num_points": 8})
    with pytest.raises(ValueError, match="no mesh or point files"):
        load_clouds([tmp_path], {"num_points": 8})


@pytest.mark.parametrize("fork", sorted({False, parallel._CAN_FORK}))
def test_workers_give_the_same_clouds_under_a_progress_bar(tmp_path, monkeypatch, capsys, fork):
    write_boxes(tmp_path, 6)
    _, serial = load_clouds([tmp_path], {"num_points": 8})
    assert capsys.readouterr().err == ""  # It is not a terminal.
    monkeypatch.setattr("lightning_pcaug.data.loading.streaming._BYTES_PER_WORKER", 1)
    monkeypatch.setattr("lightning_pcaug.data.loading.parallel._CAN_FORK", fork)
    monkeypatch.setattr(parallel, "_count_cpus", lambda: 2)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert torch.equal(load_clouds([tmp_path], {"num_points": 8})[1], serial)
    assert "6/6" in capsys.readouterr().err


def get_process_id(_):
    return os.getpid()


@pytest.mark.skipif(not parallel._CAN_FORK, reason="threads serve elsewhere")
def test_work_leaves_the_calling_process(monkeypatch):
    monkeypatch.setattr(parallel, "_count_cpus", lambda: 2)
    assert os.getpid() not in parallel.map_in_parallel(get_process_id, range(4), max_workers=2)


def test_workers_run_a_bounded_distance_ahead_of_the_consumer(monkeypatch):
    monkeypatch.setattr(parallel, "_count_cpus", lambda: 2)
    monkeypatch.setattr(parallel, "_CAN_FORK", False)
    started = []
    results = parallel.map_in_parallel(started.append, range(10_000), max_workers=2)
    next(results)
    time.sleep(0.1)
    results.close()
    assert len(started) <= 9 * 16


def test_the_stream_yields_each_cloud_or_its_failure_in_order(tmp_path):
    write_boxes(tmp_path, 3)
    files = sorted(tmp_path.iterdir())
    expected = load_clouds(files, {"num_points": 8})[1]
    write_file(files[1], "")
    first, failure, last = stream_clouds(files, Preprocessing.for_files({"num_points": 8}))
    assert failure == FileFailure(files[1], "is empty")
    assert (first.path, last.path) == (files[0], files[2])
    assert np.array_equal([first.points, last.points], expected[::2])


def test_a_latin_1_class_directory_has_a_text_name(tmp_path):
    write_file(tmp_path / os.fsdecode(b"train/caf\xe9/a.off"), export_mesh(create_box(), "off"))
    write_file(tmp_path / "test/café/b.off", export_mesh(create_box((1, 1, 1)), "off"))
    assert FolderDataModule(tmp_path).class_names == ["café"]
    assert FolderDataModule(tmp_path).load_shapes().labels.tolist() == [0, 0]
    write_file(tmp_path / os.fsdecode(b"train/caf\xe9/empty.off"), "")
    with pytest.raises(UnusableFilesError, match="café/empty"):
        FolderDataModule(tmp_path).setup()


@pytest.mark.parametrize("names", [("Lernen", "Pruefen"), ("fit on these", "unseen")])
def test_classes_that_hold_the_same_directories_get_a_warning(tmp_path, names):
    write_layout(tmp_path, "{split}/{name}", **dict.fromkeys(names, 2))
    with pytest.warns(UserWarning, match="taken as classes.*desk, lamp.*rename them to train"):
        FolderDataModule(tmp_path).load_shapes()


def write_scan(points_path, labels_path=None):
    """Write 40 points that are unique to ``points_path``, and their labels."""
    rng = np.random.default_rng(zlib.crc32(os.fsencode(points_path)))
    for path, array in (points_path, rng.normal(size=(40, 3))), (labels_path, np.arange(40) % 2):
        if path is None:
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".npy":
            np.save(path, array)
        elif path.suffix == ".label":
            array.astype("<u4").tofile(path)
        else:
            np.savetxt(path, array, "%g")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("layout", "part_labels", "class_names"),
    [
        ("{split}/scene {index}.v1", "segment", ["shape"]),
        ("{split} scene {index}", "segment", ["shape"]),
        ("desk/{split}/{index}", None, ["desk"]),
        ("{split}/desk/{index}", "segment", ["desk"]),
    ],
)
def test_a_cloud_directory_is_one_cloud(tmp_path, layout, part_labels, class_names):
    for split, index in product(["train", "test"], range(2)):
        directory = tmp_path / layout.format(split=split, index=index)
        write_scan(directory / "coord.npy", directory / "segment.npy")
        np.save(directory / "color.npy", np.full((40, 3), 255, np.uint8))
    data = FolderDataModule(tmp_path, num_points=8, features=["colour"], part_labels=part_labels)
    assert data.class_names == class_names
    assert data.load_shapes().points.shape == (4, 8, 6)
    assert len(load_clouds(tmp_path, {"num_points": 8})[0]) == 4
    assert load_clouds(directory, {"num_points": 8})[0] == [directory]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("layout", "part_labels", "class_names"),
    [
        ("points/{name}{split}.npy", "../labels/*.npy", ["shape"]),
        ("{split}/points/{name}.npy", "../labels/*.npy", ["shape"]),
        ("{split}/{name}{split}.npy", "../labels/*.npy", ["shape"]),
        ("{name}/{name}{split}.npy", "../labels/*.npy", ["desk", "lamp"]),
        ("{name}/points/{split}.npy", "../labels/*.npy", ["desk", "lamp"]),
        ("{name}/{split}/points/0.txt", "../labels/*.txt", ["desk", "lamp"]),
        ("{split}/{name}/points/0.xyz", "../labels/*.txt", ["desk", "lamp"]),
        ("{name}{split}.txt", "labels/*.txt", ["shape"]),
        ("{split}/{name}.xyz", "*.txt", ["shape"]),
        ("{split}/{name}{split}/velodyne/0.npy", "../labels/*.label", ["shape"]),
    ],
)
def test_label_files_are_neither_clouds_nor_classes(tmp_path, layout, part_labels, class_names):
    for name, split in product(["desk", "lamp"], ["train", "test"]):
        path = tmp_path / layout.format(name=name, split=split)
        write_scan(path, Path(os.path.normpath(path.parent / part_labels.replace("*", path.stem))))
    data = FolderDataModule(tmp_path, num_points=8, part_labels=part_labels)
    assert data.class_names == class_names
    assert data.load_shapes().parts.shape == (4, 8)
    assert len(list_input_files(tmp_path, LabelSource(part_labels))) == 4


def test_a_text_label_pattern_keeps_text_clouds(tmp_path):
    for index, suffix in enumerate([".txt", ".xyz"] * 2):
        write_scan(tmp_path / f"points/{index}{suffix}", tmp_path / f"labels/{index}.txt")
    data = FolderDataModule(tmp_path, num_points=8, part_labels="../labels/*.txt")
    assert len(data.load_shapes().labels) == 4
    (tmp_path / "labels/0.txt").unlink()
    with pytest.raises(UnusableFilesError, match=r"0\.txt: has no label file"):
        data.load_shapes()


@pytest.mark.filterwarnings("error")
def test_a_semantic_kitti_sequence_is_one_class(tmp_path):
    for index in range(3):
        write_scan(tmp_path / f"velodyne/{index}.npy", tmp_path / f"labels/{index}.label")
    for name in ("calib.txt", "poses.txt", "image_2/0.png"):
        write_file(tmp_path / name, "content")
    data = FolderDataModule(tmp_path, num_points=8, part_labels="../labels/*.label")
    assert (data.class_names, len(data.load_shapes().labels)) == (["shape"], 3)
