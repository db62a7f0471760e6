"""Groups, folds and few-shot subsets, and pretraining on shapes without labels."""

import warnings

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule

import lightning_pcaug as pcaug
from tests.data.test_annotations_file import write_clouds
from tests.parts import TinyNet, build_shapes, build_trainer

FILE_COUNT = 60
SITES = np.random.default_rng(0).integers(12, size=FILE_COUNT)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Write files whose numeric target is their index. A site has two spellings."""
    root = tmp_path_factory.mktemp("scans")
    write_clouds(root, [f"{index}.npy" for index in range(FILE_COUNT)])
    rows = [
        f"{index},{index},{'abc'[index % 3]},{'Site' if index % 2 else 'SITE'} {site}"
        for index, site in enumerate(SITES)
    ]
    (root.parent / "sites.csv").write_text("\n".join(["file,index,kind,site", *rows]))
    return root


def build_data(root, target_column="index", **options):
    options = {"annotations_file": root.parent / "sites.csv", "num_points": 8} | options
    return pcaug.FolderDataModule(root, target_column=target_column, **options)


def read_splits(data):
    """Return the labels of the training, validation and test splits."""
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    return [[int(label) for _, label in loader.dataset] for loader in loaders]


class Indexed(pcaug.PointCloudDataModule):
    """Has no ids, and its own test split."""

    groups = np.arange(40) // 4

    def load_shapes(self):
        points = np.random.default_rng(0).random((40, self.num_points, 3))
        labels = np.arange(40.0)[:, None]
        return pcaug.Shapes(points, labels, np.arange(40) >= 32, groups=self.groups)


@pytest.mark.parametrize("seed", range(3))
def test_no_group_crosses_a_drawn_split(root, seed):
    splits = read_splits(build_data(root, group_column="site", seed=seed))
    assert sorted(np.concatenate(splits)) == list(range(FILE_COUNT))
    assert sum(len(set(SITES[split])) for split in splits) == len(set(SITES))
    assert 0.1 <= len(splits[2]) / FILE_COUNT <= 0.3


@pytest.mark.parametrize("group_column", [None, "site"])
def test_the_folds_test_each_shape_once_and_no_group_crosses_them(root, group_column):
    options = {"group_column": group_column, "num_folds": 5}
    folds = [read_splits(build_data(root, fold_index=index, **options)) for index in range(5)]
    assert sorted(index for *_, test in folds for index in test) == list(range(FILE_COUNT))
    for splits in folds:
        assert sorted(np.concatenate(splits)) == list(range(FILE_COUNT))
        assert abs(len(splits[2]) - FILE_COUNT / 5) <= (3 if group_column else 0)
        if group_column:
            assert sum(len(set(SITES[split])) for split in splits) == len(set(SITES))


def test_folds_are_stratified_and_follow_the_seed(root):
    test_labels = read_splits(build_data(root, "kind", num_folds=4, fold_index=3))[2]
    assert np.bincount(test_labels).tolist() == [5, 5, 5]
    first, second = (read_splits(build_data(root, num_folds=4, seed=seed)) for seed in (0, 1))
    assert first[2] != second[2]


def test_the_fold_is_the_validation_split_beside_a_given_test_split():
    folds = [read_splits(Indexed(num_points=8, num_folds=4, fold_index=k)) for k in range(4)]
    assert sorted(index for _, validation, _ in folds for index in validation) == list(range(32))
    for training, validation, test in folds:
        assert test == list(range(32, 40))
        assert set(Indexed.groups[training]).isdisjoint(Indexed.groups[validation])
    with pytest.raises(ValueError, match="fold is the validation split"):
        Indexed(num_points=8, num_folds=4, val_fraction=0).setup()


def test_a_group_in_two_given_splits_is_refused():
    data = Indexed(num_points=8)
    data.groups = np.arange(40) // 5
    with pytest.raises(ValueError, match=r"1 group.* own splits \(6\)"):
        data.setup()


def test_a_table_may_give_only_the_groups_of_class_directories(tmp_path):
    names = [f"{'ab'[index % 2]}/{index}.npy" for index in range(8)]
    rows = [f"{name},{index // 2}" for index, name in enumerate(names)]
    (tmp_path / "sites.csv").write_text("\n".join(["file,site", *rows]))
    data = build_data(write_clouds(tmp_path / "root", names), None, group_column="site")
    assert data.class_names == ["a", "b"]
    assert read_splits(data) == [[0, 0, 1, 1], [0, 1], [0, 1]]


def test_files_with_part_labels_may_have_groups(tmp_path):
    write_clouds(tmp_path, [f"{index}.npy" for index in range(8)])
    for index in range(8):
        np.savetxt(tmp_path / f"{index}.seg", np.arange(8) % 2, "%d")
    rows = [f"{index},{index // 2}" for index in range(8)]
    (tmp_path / "patients.csv").write_text("\n".join(["file,patient", *rows]))
    options = {"annotations_file": "patients.csv", "group_column": "patient", "num_points": 8}
    data = pcaug.FolderDataModule(tmp_path, part_labels="*.seg", **options)
    first, second = data.test_dataloader().dataset.rows.tolist()
    assert first // 2 == second // 2
    assert data.part_names == ["0", "1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_folds": 1}, "num_folds must be at least 2"),
        ({"num_folds": 5, "fold_index": 5}, "fold_index must be from 0"),
        ({"fold_index": 1}, "num_folds=None"),
        ({"num_folds": 13, "group_column": "site"}, "only 12 group"),
        ({"target_column": "kind", "group_column": "kind"}, "training needs every class"),
        ({"shots_per_class": 2}, "shots_per_class, classes and balance need"),
        ({"shots_per_class": 2, "train_fraction": 0.5}, "excludes train_fraction"),
        ({"shots_per_class": 19, "target_column": "kind"}, r"\.npy has only \d+ training"),
    ],
)
def test_an_impossible_split_is_refused(root, options, message):
    with pytest.raises(ValueError, match=message):
        build_data(root, **options).setup()


def test_a_row_without_a_group_is_refused(root, tmp_path):
    table = tmp_path / "merged.csv"
    table.write_text((root.parent / "sites.csv").read_text().rpartition(",")[0])
    with pytest.raises(ValueError, match="line 61 has no group"):
        build_data(root, annotations_file=table, group_column="site")


def test_shots_are_exact_nested_and_leave_the_scored_splits_whole(root):
    whole, two, five = (build_data(root, "kind", shots_per_class=n) for n in (None, 2, 5))
    assert np.bincount(read_splits(five)[0]).tolist() == [5, 5, 5]
    assert read_splits(five)[1:] == read_splits(whole)[1:]
    rows = [set(data.train_dataloader().dataset.rows.tolist()) for data in (two, five)]
    assert rows[0] < rows[1]


def test_a_checkpoint_keeps_its_fold_when_rows_are_added_and_refuses_another(root, tmp_path):
    table = tmp_path / "earlier.csv"
    table.write_text("\n".join((root.parent / "sites.csv").read_text().splitlines()[:41]))
    options = {"group_column": "site", "num_folds": 3}
    with pytest.warns(UserWarning, match="left out 20 file"):
        earlier = build_data(root, annotations_file=table, **options)
    record, data = earlier.split_record(), build_data(root, **options)
    data.restore_training_state(None, record)
    for before, after in zip(read_splits(earlier), read_splits(data), strict=True):
        assert set(SITES[before]) <= set(SITES[after])
    with pytest.raises(ValueError, match="use fold_index=0 as in training"):
        build_data(root, fold_index=1, **options).check_split(record)


class Pretraining(LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = TinyNet(3)

    def training_step(self, batch, batch_idx):
        points, labels = batch
        assert labels.shape == (len(points), 0)
        return self.encoder(points).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def test_pretraining_without_labels_is_recorded_and_not_refused(root, tmp_path):
    unlabelled = pcaug.FolderDataModule(root, num_points=8, test_fraction=0, val_fraction=0)
    assert unlabelled.class_names is None
    pretraining_trainer = build_trainer()
    pretraining_trainer.fit(Pretraining(), unlabelled)
    pretraining_trainer.save_checkpoint(tmp_path / "pretrained.ckpt")

    module, data = pcaug.ClassificationModule(TinyNet(3)), build_data(root, "kind")
    expected_digests = build_data(root, "kind").compute_split_digests()
    module.init_from(tmp_path / "pretrained.ckpt", data)
    fit_trainer = build_trainer()
    with pytest.warns(UserWarning, match="pretrained, without labels, on .* validation shape"):
        fit_trainer.fit(module, data)
    assert data.compute_split_digests() == expected_digests
    counts = list(map(len, read_splits(data)))
    assert list(module.split_record["unlabelled_counts"].values()) == counts
    with pytest.warns(UserWarning, match=f"on {counts[2]} of the {counts[2]} test shape"):
        fit_trainer.test(module, data, verbose=False)
    with pytest.raises(ValueError, match="this checkpoint trained on"):
        fit_trainer.test(module, build_data(root, "kind", seed=1), verbose=False)


def test_withheld_labels_do_not_erase_an_earlier_record():
    unlabelled = build_shapes(labelled=False, parts=True, val_fraction=0)
    _, labels = next(iter(unlabelled.train_dataloader()))
    assert labels.shape == (8, 0)
    assert pcaug.get_metadata(unlabelled).class_names is None
    with warnings.catch_warnings(action="error"):
        build_shapes().check_split(unlabelled.split_record(), ["test"])
    record = unlabelled.split_record(build_shapes(val_fraction=0).split_record())
    with pytest.raises(ValueError, match="this checkpoint trained on"):
        build_shapes().check_split(record)
