import gc
import mmap
import os
import re
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_pcaug.data import FolderDataModule, UnusableFilesError
from lightning_pcaug.data.cache import incremental
from lightning_pcaug.data.cache.entries import get_cache_directory, load_or_build_entry
from tests.data.samples import POINTS, concatenate_batches, format_rows, write_boxes, write_file
from tests.disk import limit_file_size


@pytest.fixture
def root(tmp_path):
    write_boxes(tmp_path / "desk", 3)
    return tmp_path


@pytest.fixture
def reads(monkeypatch):
    """The names of the files that have been prepared."""
    names, prepare_file = [], incremental._prepare_file

    def record_call(path, **arguments):
        names.append(path.name)
        return prepare_file(path, **arguments)

    monkeypatch.setattr(incremental, "_prepare_file", record_call)
    return names


@pytest.fixture
def mapped(monkeypatch):
    """Makes even the smallest entry memory-mapped."""
    monkeypatch.setattr("lightning_pcaug.data.cache.entries._MAX_READ_BYTES", 0)


def load_shapes(root, **settings):
    return FolderDataModule(root, **{"num_points": 64, **settings}).load_shapes()


def load_points(root, **settings):
    return load_shapes(root, **settings).points


def list_entries():
    return sorted((get_cache_directory() / "clouds").iterdir())


def write_scans(directory, count):
    for index in range(count):
        write_file(directory / f"{index}.xyz", format_rows(POINTS * [1, 1, index + 1], " "))


def is_memory_mapped(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(getattr(array, "obj", array), mmap.mmap)


def test_files_are_read_once_and_nothing_is_written_beside_them(root, reads):
    before = sorted(root.rglob("*"))
    assert np.array_equal(load_points(root), load_points(root, batch_size=5, val_fraction=0.5))
    assert len(reads) == 3
    assert sorted(root.rglob("*")) == before
    [entry] = list_entries()
    with np.load(entry, allow_pickle=False) as stored:
        assert not any(array.dtype.hasobject for array in stored.values())


@pytest.mark.parametrize("change", [{"num_points": 9}, {"seed": 1}, {"up": "z"}, {"normals": True}])
def test_settings_are_part_of_the_key(root, change):
    assert not np.array_equal(load_points(root), load_points(root, **change))


def test_an_edit_is_noticed_even_if_it_keeps_the_size_and_modification_time(root, reads):
    before, mesh = load_points(root), root / "desk/0.off"
    status = mesh.stat()
    time.sleep(0.02)  # The change time has a resolution of one clock tick.
    write_file(mesh, mesh.read_text().replace("2.0", "3.0"))
    os.utime(mesh, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not np.array_equal(load_points(root)[0], before[0])
    mesh.unlink()
    assert np.array_equal(load_points(root), before[1:])
    assert reads[3:] == ["0.off"]


@pytest.mark.parametrize("is_mapped", [False, True])
def test_only_new_files_are_prepared_and_the_old_entry_is_removed(root, reads, request, is_mapped):
    if is_mapped:
        request.getfixturevalue("mapped")
    load_points(root)
    (root / "desk/0.off").chmod(0o600)
    os.utime(root / "desk/1.off", (0, 0))
    write_boxes(root / "bed", 1, start=7)
    shapes = load_shapes(root)
    assert reads[3:] == ["7.off"]
    [entry] = list_entries()
    entry.unlink()
    for actual, expected in zip(shapes, load_shapes(root), strict=True):
        np.testing.assert_equal(actual, expected)


def test_a_changed_label_file_or_cloud_array_is_prepared_again(tmp_path, reads):
    for name in "ab":
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "coord.npy", POINTS + ord(name))
        np.savetxt(tmp_path / f"{name}.seg", np.arange(40) % 2)
    load_shapes(tmp_path, part_labels="*.seg")
    np.savetxt(tmp_path / "a.seg", np.arange(40) // 20)
    load_shapes(tmp_path, part_labels="*.seg")
    np.save(tmp_path / "b/coord.npy", POINTS)
    load_shapes(tmp_path, part_labels="*.seg")
    assert reads == ["a", "b", "a", "b"]


def test_another_seed_prepares_only_the_files_that_it_affects(tmp_path, reads):
    write_scans(tmp_path / "lamp", 2)
    assert np.array_equal(load_points(tmp_path), load_points(tmp_path, seed=1))
    assert (len(reads), len(list_entries())) == (2, 1)
    write_boxes(tmp_path / "desk", 1)
    first, second, third = (load_points(tmp_path, seed=seed) for seed in (0, 1, 0))
    assert reads[2:] == ["0.off", "0.off"]
    assert np.array_equal(first, third)
    assert not np.array_equal(first[0], second[0])
    first, second = (load_points(tmp_path, seed=seed, sampling="random") for seed in (0, 1))
    assert not np.array_equal(first[1:], second[1:])


def test_a_subset_of_classes_reuses_the_whole_and_does_not_remove_it(root, reads):
    write_boxes(root / "lamp", 2)
    whole = load_points(root)
    assert np.array_equal(load_points(root, classes=["lamp"]), whole[3:])
    assert np.array_equal(load_points(root), whole)
    assert len(reads) == 5


def test_an_unusable_file_does_not_lose_the_preparation_of_the_others(root, reads):
    empty = write_file(root / "desk/1 empty.off", "")
    for _ in range(2):
        with pytest.raises(UnusableFilesError, match="1 file"):
            load_points(root)
    empty.unlink()
    points = load_points(root)
    assert reads[4:] == [empty.name]
    [entry] = list_entries()
    entry.unlink()
    assert np.array_equal(load_points(root), points)


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-40], lambda data: data[:1500] + b"oops" + data[1504:]],
    ids=["emptied", "truncated", "overwritten"],
)
def test_a_damaged_entry_is_rebuilt(root, reads, request, damage, is_mapped):
    before = load_points(root)
    if is_mapped:
        request.getfixturevalue("mapped")
    [entry] = list_entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert np.array_equal(load_points(root), before)
    load_points(root)
    assert len(reads) == 6


def test_a_failed_write_leaves_no_entry_and_the_run_continues(root):
    with limit_file_size(1000), pytest.warns(UserWarning, match="could not.*PCAUG_CACHE_DIR"):
        points = load_points(root)
    assert not list_entries()
    assert np.array_equal(points, load_points(root))


def test_an_unusable_cache_directory_gives_a_warning(root, monkeypatch):
    monkeypatch.setenv("PCAUG_CACHE_DIR", str(root / "desk/0.off"))
    with pytest.warns(UserWarning, match="PCAUG_CACHE_DIR"):
        assert load_points(root).shape == (3, 64, 3)


def test_the_least_recently_used_entries_are_removed_above_the_limit(root, reads, monkeypatch):
    load_points(root)
    entry_bytes = list_entries()[0].stat().st_size
    monkeypatch.setenv("PCAUG_CACHE_MAX_GB", str(2.5 * entry_bytes / 1e9))
    for seed in (1, 0, 2, 0):
        time.sleep(0.02)
        load_points(root, seed=seed)
    assert (len(list_entries()), len(reads)) == (2, 9)
    monkeypatch.setenv("PCAUG_CACHE_MAX_GB", "0")
    load_points(root, seed=3)
    assert len(list_entries()) == 1
    monkeypatch.setenv("PCAUG_CACHE_MAX_GB", "5 GB")
    with pytest.raises(ValueError, match="PCAUG_CACHE_MAX_GB must be a number"):
        load_points(root, seed=4)


def test_only_old_temporary_files_are_removed(root, cache):
    old, new = (write_file(cache / f"clouds/.{name}.partial", "") for name in ("old", "new"))
    os.utime(old, (0, 0))
    load_points(root)
    assert (old.exists(), new.exists()) == (False, True)


def test_an_entry_of_whole_files_replaces_its_predecessor(tmp_path):
    source = write_file(tmp_path / "set.h5", "1")

    def append_value(append_cloud):
        append_cloud(np.full((4, 3), float(source.read_text())))
        return {}

    def load_mean(build):
        return load_or_build_entry([source], {}, lambda: (1, 4, 3), build)["points"].mean()

    assert load_mean(append_value) == load_mean(pytest.fail) == 1
    write_file(source, "20")
    assert load_mean(append_value) == 20
    assert len(list_entries()) == 1


@pytest.mark.usefixtures("mapped")
def test_a_mapped_entry_is_not_removed_while_in_use_or_changed_by_edits(root):
    points = load_points(root)
    assert is_memory_mapped(points)
    assert points.ctypes.data % 64 == 0
    expected = points.copy()
    points[0] = 0
    write_boxes(root / "desk", 1, start=3)
    assert np.array_equal(load_points(root)[:3], expected)
    assert len(list_entries()) == 2
    del points
    gc.collect()
    write_boxes(root / "desk", 1, start=4)
    load_points(root)
    assert len(list_entries()) == 1


def test_loaders_read_from_the_mapping_without_a_copy(root, request):
    settings = {"num_points": 64, "classes": ["desk"], "num_workers": 2}
    expected = concatenate_batches(FolderDataModule(root, **settings).test_dataloader())[0]
    request.getfixturevalue("mapped")
    data = FolderDataModule(root, **settings)
    loader, points = data.test_dataloader(), data._get_partition().shapes.points
    assert is_memory_mapped(points)
    assert loader.dataset.points.data_ptr() == points.ctypes.data
    assert torch.equal(concatenate_batches(loader)[0], expected)


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA covers all memory only on Linux")
def test_a_data_set_larger_than_memory_is_prepared_and_loaded(tmp_path):
    write_scans(tmp_path / "train/lamp", 300)  # 180 MB at 50,000 points

    def load_under_limit():
        import resource

        import scipy.spatial  # noqa: F401

        torch.set_num_threads(1)
        status = Path("/proc/self/status").read_text()
        used_bytes = 1024 * int(re.search(r"VmData:\s+(\d+)", status)[1])
        resource.setrlimit(resource.RLIMIT_DATA, (used_bytes + 130_000_000, -1))
        data = FolderDataModule(tmp_path, num_points=50_000, batch_size=4, val_fraction=0)
        assert sum(len(labels) for _, labels in data.train_dataloader()) == 300

    process = torch.multiprocessing.get_context("fork").Process(target=load_under_limit)
    process.start()
    process.join()
    assert process.exitcode == 0
    list_entries()[0].unlink()


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_concurrent_runs_prepare_once_and_agree(root, reads):
    def compare_points(barrier, read_counts):
        torch.set_num_threads(1)
        barrier.wait()
        read_counts.put((load_points(root).tobytes(), len(reads)))

    context = torch.multiprocessing.get_context("fork")
    barrier, queue = context.Barrier(3), context.Queue()
    processes = [context.Process(target=compare_points, args=(barrier, queue)) for _ in range(3)]
    for process in processes:
        process.start()
    contents, read_counts = zip(*(queue.get(timeout=60) for _ in processes), strict=True)
    for process in processes:
        process.join()
    assert set(contents) == {load_points(root).tobytes()}
    assert (sum(read_counts), len(list_entries())) == (3, 1)


def test_the_default_is_the_users_cache_directory(tmp_path, monkeypatch):
    monkeypatch.delenv("PCAUG_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert get_cache_directory().is_relative_to(tmp_path)
    assert get_cache_directory().name == "lightning_pcaug"
