"""ScanObjectNN, on synthetic files in its documented layout."""

import h5py
import numpy as np
import pytest

from lightning_pcaug import ScanObjectNNDataModule

SUFFIXES = ["", "_augmented25_norot", "_augmented25rot", "_augmentedrot", "_augmentedrot_scale75"]
VARIANTS = ["OBJ_BG", "PB_T25", "PB_T25_R", "PB_T50_R", "PB_T50_RS", "OBJ_ONLY"]


def write_scanobjectnn(root):
    """Each variant's shapes are all of one class: its index in VARIANTS."""
    rng = np.random.default_rng(0)
    locations = [*(("main_split", suffix) for suffix in SUFFIXES), ("main_split_nobg", "")]
    for label, (directory, suffix) in enumerate(locations):
        (root / "h5_files" / directory).mkdir(parents=True, exist_ok=True)
        for name, count in ("training", 20), ("test", 4):
            path = root / "h5_files" / directory / f"{name}_objectdataset{suffix}.h5"
            with h5py.File(path, "w") as file:
                file["data"] = (3 + 2 * rng.random((count, 2048, 3))).astype(np.float32)
                file["label"] = np.full(count, label, np.int32)
                file["mask"] = np.full((count, 2048), -1, np.int32)
    return root


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_scanobjectnn(tmp_path_factory.mktemp("scans"))


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_reads_its_own_files_into_the_unit_ball(root, variant):
    data = ScanObjectNNDataModule(root, variant=variant, num_points=16)
    ((points, labels),) = data.test_dataloader()
    assert (points.shape, labels.tolist()) == ((4, 16, 3), [VARIANTS.index(variant)] * 4)
    assert points.norm(dim=2).amax(1).tolist() == pytest.approx([1] * 4)
    assert (data.num_classes, data.class_names[10]) == (15, "bed")
    # Copies of one object must not be on both sides of a drawn split.
    assert (data.val_dataloader() == []) == variant.startswith("PB")


def test_validation_among_perturbed_copies_is_warned_of(root):
    with pytest.warns(UserWarning, match="shares objects"):
        ScanObjectNNDataModule(root, val_fraction=0.2, num_points=16).setup()


@pytest.mark.parametrize("below", ["h5_files", "h5_files/main_split"])
def test_the_root_can_be_any_directory_on_the_path(root, below):
    data = ScanObjectNNDataModule(root / below, num_points=16)
    assert len(data.train_dataloader().dataset) == 20


def test_what_is_absent_is_named(root, tmp_path):
    (tmp_path / "main_split").mkdir()
    for settings, cause in [
        ({}, "terms of use"),
        ({"root": root, "split": "split2"}, "needs split2/"),
        ({"root": root / "h5_files/main_split", "variant": "OBJ_ONLY"}, "main_split_nobg"),
        ({"root": tmp_path}, "training_objectdataset_augmentedrot_scale75.h5"),
        ({"variant": "hardest"}, "PB_T50_RS"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=cause):
            ScanObjectNNDataModule(**settings).setup()
