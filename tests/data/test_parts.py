"""Part labels in users' files and in ShapeNetPart's three layouts."""

import hashlib
import json
import shutil
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread

import h5py
import numpy as np
import pytest
import torch
import trimesh

import lightning_pcaug as pcaug
from lightning_pcaug.data.datasets import shapenetpart


def make_labelled_scan(seed, size=60):
    """Points whose part is 1 above the middle and 2 below, with a wide gap between."""
    points = np.random.default_rng(seed).uniform(-1, 1, (size, 3)).round(4)
    points[:, 1] = np.where(np.arange(size) % 2, 3, -3) + points[:, 1] / 4
    return points, np.where(points[:, 1] > 0, 1, 2)


def write_table(path, points, parts):
    np.savetxt(path, np.column_stack([parts, points]), "%g", ",", header="Label,x,y,z", comments="")


def write_ply(path, points, parts):
    properties = "".join(f"property float {axis}\n" for axis in "xyz") + "property uchar label\n"
    header = f"ply\nformat ascii 1.0\nelement vertex {len(points)}\n{properties}end_header"
    np.savetxt(path, np.column_stack([points, parts]), "%g", header=header, comments="")


def write_seg(path, points, parts):
    np.savetxt(path, points)
    path.with_suffix(".seg").write_text("\r\n".join(map(str, parts)) + "\r\n\r\n", "utf-8-sig")


def write_npy(path, points, parts):
    np.save(path, points)
    np.save(path.with_name(f"{path.stem}_labels.npy"), parts[:, None])


LABELLED_FORMATS = {
    ".csv": (write_table, "label"),
    ".ply": (write_ply, "label"),
    ".xyz": (write_seg, "*.seg"),
    ".npy": (write_npy, "*_labels.npy"),
}


def build_labelled_data(root, suffix, subdirectories=("",), count=5, **options):
    write, source = LABELLED_FORMATS[suffix]
    for directory_index, subdirectory in enumerate(subdirectories):
        (root / subdirectory).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            write(
                root / subdirectory / f"{index}{suffix}",
                *make_labelled_scan(100 * directory_index + index),
            )
    return pcaug.FolderDataModule(root, part_labels=source, **{"num_points": 20} | options)


def assert_labels_are_on_their_points(loader, above=0, below=1):
    for points, _, parts in loader:
        assert parts.dtype == torch.int64
        assert torch.equal(parts, torch.where(points[..., 1] > 0, above, below))


@pytest.mark.parametrize(
    "subdirectories", [[""], ["train", "test"], ["cup/train", "cup/test", "mug/train"]]
)
@pytest.mark.parametrize("suffix", LABELLED_FORMATS)
def test_labels_come_from_a_column_or_a_file_beside(tmp_path, suffix, subdirectories, recwarn):
    data = build_labelled_data(tmp_path, suffix, subdirectories, val_fraction=0)
    assert_labels_are_on_their_points([*data.train_dataloader(), *data.test_dataloader()])
    categories = 2 * (len(subdirectories) == 3)
    assert (data.num_channels, data.num_parts, data.num_categories) == (3, 2, categories)
    assert (data.part_names, data.category_parts[0]) == (["1", "2"], [0, 1])
    assert not [w for w in recwarn if "left out" in str(w.message)]


@pytest.mark.parametrize(
    "options", [{"pool_points": 40}, {"sampling": "random"}, {"num_workers": 1}]
)
def test_labels_follow_each_loading_option(tmp_path, options):
    assert_labels_are_on_their_points(
        build_labelled_data(tmp_path, ".csv", **options).train_dataloader()
    )


def test_a_surface_takes_the_labels_of_its_vertices(tmp_path):
    mesh = trimesh.util.concatenate(
        [trimesh.creation.box().apply_translation([0, y, 0]) for y in (3, -3)]
    )
    for index in range(4):
        mesh.apply_scale(1.1).export(tmp_path / f"{index}.obj")
        np.savetxt(tmp_path / f"{index}.seg", np.where(mesh.vertices[:, 1] > 0, 0, 5))
    data = pcaug.FolderDataModule(tmp_path, part_labels="*.seg", num_points=40, val_fraction=0)
    assert_labels_are_on_their_points(data.train_dataloader())
    assert data.part_names == ["0", "5"]


def test_ignored_labels_and_rows_with_no_return(tmp_path):
    data = build_labelled_data(
        tmp_path, ".csv", ignore_label=2, part_names=["rim", "top"], val_fraction=0
    )
    points, parts = make_labelled_scan(0)
    write_table(tmp_path / "0.csv", np.vstack([[np.nan] * 3, points]), [np.nan, *parts])
    with pytest.warns(UserWarning, match="dropped 1 row"):
        assert_labels_are_on_their_points(data.test_dataloader(), 1, pcaug.IGNORED)


def test_new_labels_are_seen_and_do_not_move_the_split(tmp_path):
    before = build_labelled_data(tmp_path, ".xyz", count=12).split_record()
    for file in tmp_path.glob("*.seg"):
        file.write_text(file.read_text("utf-8-sig").replace("2", "0"))
    data = pcaug.FolderDataModule(tmp_path, part_labels="*.seg", num_points=20)
    assert_labels_are_on_their_points(data.train_dataloader(), 1, 0)
    assert data.split_record() == before


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1\n" * 59, "has 60 points, but 3.seg has 59 labels"),
        ("1\n" * 59 + "3", "part label 3, which is neither ignored nor one of 0, 1, 2"),
        ("1\n" * 59 + "-2", "part label -2"),
        ("1\n" * 59 + "1.5", "part label 1.5"),
        ("1\n" * 59 + "leg", "part label 'leg'"),
        ("1 1\n" * 30, "not one column"),
        (None, "has no label file"),
    ],
)
def test_labels_that_do_not_fit_name_their_file(tmp_path, text, cause):
    data = build_labelled_data(tmp_path, ".xyz", part_names=["a", "b", "c"])
    (tmp_path / "3.seg").write_text(text) if text else (tmp_path / "3.seg").unlink()
    with pytest.raises(pcaug.UnusableFilesError, match=rf"1 file.*\n.*3\.xyz: .*{cause}"):
        data.setup()


def test_labels_cannot_be_a_feature_too(tmp_path):
    with pytest.raises(ValueError, match="leak its labels"):
        build_labelled_data(tmp_path, ".csv", features=["Label"]).setup()


def write_shapenet(root, layout, below=5):
    """Bags, whose parts are 4 and 5. Each split has its own number of them."""
    root.mkdir(parents=True, exist_ok=True)
    for split, count in ("train", 4), ("val", 3), ("test", 2):
        points, parts = map(
            np.array,
            zip(*(make_labelled_scan(10 * count + index) for index in range(count)), strict=True),
        )
        parts = np.where(parts == 1, 4, below)
        if layout == "hdf5":
            (root / f"{split}_hdf5_file_list.txt").write_text(f"ply_data_{split}0.h5\n")
            with h5py.File(root / f"ply_data_{split}0.h5", "w") as file:
                file.update(data=points, label=np.ones((count, 1), "u1"), pid=parts.astype("u1"))
            continue
        files = {}
        for index, (xyz, labels) in enumerate(zip(points, parts, strict=True)):
            if layout == "normal":
                files[f"{split}{index}.txt"] = np.column_stack(
                    [xyz, [[0, 1, 0]] * len(xyz), labels]
                )
            else:
                files |= {
                    f"points/{split}{index}.pts": xyz,
                    f"points_label/{split}{index}.seg": labels - 3,
                }
        for name, table in (files | {"unlisted.txt": np.zeros(1)}).items():
            (root / "02773838" / name).parent.mkdir(parents=True, exist_ok=True)
            np.savetxt(root / "02773838" / name, table, "%f")
        (root / "train_test_split").mkdir(exist_ok=True)
        names = [f"shape_data/02773838/{split}{index}" for index in range(count)]
        (root / f"train_test_split/shuffled_{split}_file_list.json").write_text(json.dumps(names))
    return root


LAYOUTS = ["hdf5", "plain", "normal"]


def test_shapenetparts_layouts_give_the_same_batches(tmp_path):
    batches = []
    for layout in LAYOUTS:
        write_shapenet(tmp_path / layout / "copy", layout)
        data = pcaug.ShapeNetPartDataModule(tmp_path / layout, num_points=20)
        loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
        assert [len(loader.dataset) for loader in loaders] == [4, 3, 2]
        assert_labels_are_on_their_points(loaders[0], 4, 5)
        batches.append(next(iter(loaders[2])))
        everything = pcaug.ShapeNetPartDataModule(tmp_path / layout, num_points=20, val_fraction=0)
        assert len(everything.train_dataloader().dataset) == 7
    torch.testing.assert_close(batches[1:], batches[:2])
    assert (data.num_parts, data.num_categories, data.category_parts[15]) == (50, 16, [47, 48, 49])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_part_of_another_category_is_refused(tmp_path, layout):
    data = pcaug.ShapeNetPartDataModule(write_shapenet(tmp_path, layout, below=6), num_points=20)
    with pytest.raises(pcaug.UnusableFilesError, match=r"test[01].*one of (4, 5|1, 2)"):
        data.setup()


def test_an_own_hdf5_set_with_parts(tmp_path):
    root = write_shapenet(tmp_path, "hdf5")
    data = pcaug.FolderDataModule(root, part_labels="pid", num_points=20)
    assert_labels_are_on_their_points(data.train_dataloader())
    assert data.part_names == ["4", "5"]
    with pytest.raises(ValueError, match="an array called seg, but has only data, label, pid"):
        pcaug.FolderDataModule(root, part_labels="seg", num_points=20).setup()


def test_shapenetpart_is_downloaded_and_its_digest_checked(tmp_path, monkeypatch):
    write_shapenet(tmp_path / "served" / shapenetpart.ARCHIVE, "normal")
    archive = Path(shutil.make_archive(str(tmp_path / "a"), "zip", tmp_path / "served"))
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("PCAUG_CACHE_DIR", str(tmp_path / "cache"))
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(shapenetpart, "URLS", [f"http://127.0.0.1:{server.server_port}/a.zip"])
        with pytest.raises(RuntimeError, match="SHA256"):
            pcaug.ShapeNetPartDataModule(num_points=20).setup()
        monkeypatch.setattr(
            shapenetpart, "SHA256", hashlib.sha256(archive.read_bytes()).hexdigest()
        )
        data = pcaug.ShapeNetPartDataModule(num_points=20, normals=True)
        assert next(iter(data.test_dataloader()))[0].shape == (2, 20, 6)
        server.shutdown()


def test_the_built_in_solids_have_parts():
    plain, labelled = (
        pcaug.SyntheticShapesDataModule(1, 1, parts, num_points=200) for parts in (False, True)
    )
    points, category, parts = next(iter(labelled.test_dataloader()))
    torch.testing.assert_close([points, category], list(next(iter(plain.test_dataloader()))))
    assert np.concatenate(labelled.category_parts).tolist() == list(range(17))
    height = {labelled.part_names[n]: points[..., 1][parts == n].mean() for n in range(17)}
    assert height["chair legs"] < height["chair seat"] < height["chair back"]
