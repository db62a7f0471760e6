"""The parts are the labels in the files: dense inside, and under their own codes outside."""

import logging

import h5py
import numpy as np
import pytest
import torch

import lightning_pcaug as pcaug
from tests.labelled_scans import (
    create_data,
    fit_layer_net,
    load_layer_net,
    make_scan,
    score_test_split,
    write_csv,
    write_scans,
)
from tests.parts import build_trainer

NAN = float("nan")
# The files' labels and the options; then each layer's part index, the names, and the codes.
CASES = {
    "las-codes": ([2, 5, 6, 64], {}, [0, 1, 2, 3], ["2", "5", "6", "64"], [2, 5, 6, 64]),
    "undeclared-255": ([0, 255, 1], {}, [0, 2, 1], ["0", "1", "255"], [0, 1, 255]),
    "signs": ([1, -1], {"ignore_label": []}, [1, 0], ["-1", "1"], [-1, 1]),
    "ignored-list": ([0, 2, 1, 6], {"ignore_label": [0, 1]}, [-1, 0, -1, 1], ["2", "6"], [2, 6]),
    "ignored-nan": ([3, NAN, 4], {"ignore_label": NAN}, [0, -1, 1], ["3", "4"], [3, 4]),
    "numpy-ignored": ([0, 2, 6], {"ignore_label": np.array([0])}, [-1, 0, 1], ["2", "6"], [2, 6]),
    "named": ([2, 6], {"part_names": {2: "ground"}}, [0, 1], ["ground", "6"], [2, 6]),
    "merged": ([2, 4, 3], {"part_names": {4: "tree", 3: "tree"}}, [0, 1, 1], ["2", "tree"], [2, 3]),
    "listed": ([2, 0], {"part_names": ["a", "b", "c"]}, [2, 0], ["a", "b", "c"], [0, 1, 2]),
    "words": (
        ["soil", "unknown", "leaf"],
        {"ignore_label": "unknown"},
        *([1, -1, 0], ["leaf", "soil"], ["leaf", "soil"]),
    ),
    "listed-words": (
        ["leaf", "soil"],
        {"part_names": ["soil", "leaf"]},
        *([1, 0], ["soil", "leaf"], ["soil", "leaf"]),
    ),
}


def assert_layers_have_parts(loader, expected):
    for points, _, parts in loader:
        height = points[..., 1] - points[..., 1].amin(1, keepdim=True)
        layers = (height / height.amax(1, keepdim=True) * (len(expected) - 1)).round().long()
        assert torch.equal(parts, torch.tensor(expected)[layers])


@pytest.mark.parametrize("case", CASES)
def test_labels_keep_their_codes_through_a_checkpoint(tmp_path, case):
    labels, options, indices, names, codes = CASES[case]
    data = create_data(write_scans(tmp_path / "scans", labels), **options)
    assert data.part_names == names
    assert_layers_have_parts(data.train_dataloader(), indices)

    outputs = [max(0, index) for index in indices]
    fit_layer_net(data, outputs, tmp_path / "model.ckpt")
    module = load_layer_net(tmp_path / "model.ckpt", outputs, len(names))
    assert module.task.part_codes == codes
    assert score_test_split(module, data)["test/part_miou"] == 1
    (result,) = pcaug.segment_files(module, tmp_path / "scans/test/0.csv")
    assert result.parts[: len(labels)].tolist() == [codes[index] for index in outputs]


@pytest.mark.parametrize(("labels", "options"), [([1, -1], {}), ([0, 1], {"ignore_label": 0})])
def test_training_on_a_single_part_is_an_error(tmp_path, labels, options):
    data = create_data(write_scans(tmp_path, labels), **options)
    with pytest.raises(ValueError, match=r"only one part.*1 \(50%\)\. Ignored: 50%.*label=\[\]"):
        fit_layer_net(data, [0, 0])


def test_the_parts_and_the_ignored_fraction_are_printed(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "propagate", True)
    names = {3: "tree", 4: "tree"}
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        create_data(write_scans(tmp_path, [2, 3, 4, -1]), part_names=names).setup()
    assert "2 part(s) in 1,080 points: 2 (25%), tree [3+4] (50%). Ignored: 25%" in caplog.text


def test_undeclared_nan_is_an_error(tmp_path):
    with pytest.raises(pcaug.UnusableFilesError, match="add nan to ignore_label"):
        create_data(write_scans(tmp_path, [0, 1, NAN])).setup()


def add_unsampled_label(path, label):
    """Relabel a duplicate of one point, which farthest-point sampling takes last."""
    first_row = path.read_text().splitlines()[1]
    path.write_text(path.read_text() + f"{first_row.rpartition(',')[0]},{label}\n")


def test_a_part_that_sampling_misses_is_kept_and_scored(tmp_path):
    write_scans(tmp_path, [0, 1])
    add_unsampled_label(tmp_path / "test/0.csv", 9)
    data = create_data(tmp_path)
    assert (data.part_names, data.category_parts) == (["0", "1", "9"], [[0, 1]])
    module = fit_layer_net(data, [0, 1])
    scores = score_test_split(module, data)
    assert scores["test/sampled_part_miou"] == 1
    assert scores["test/part_miou"] == pytest.approx((180 / 181 + 1 + 0) / 3)
    assert scores["test/instance_miou"] == pytest.approx(((60 / 61 + 1 + 0) / 3 + 1 + 1) / 3)


def test_an_unsampled_label_without_an_output_is_an_error(tmp_path):
    module = fit_layer_net(create_data(write_scans(tmp_path / "a", [0, 1])), [0, 1])
    add_unsampled_label(write_scans(tmp_path / "b", [0, 1], seed=1) / "test/0.csv", 9)
    with pytest.raises(ValueError, match="no output for 9"):
        score_test_split(module, create_data(tmp_path / "b"))


@pytest.mark.parametrize("is_loader", [False, True])
def test_other_data_is_scored_with_the_mapping_of_the_checkpoint(tmp_path, is_loader):
    options = {"part_names": {4: "tree", 5: "tree"}, "ignore_label": 0}
    training = create_data(write_scans(tmp_path / "a", [2, 4, 5, 6, 0]), **options)
    fit_layer_net(training, [0, 1, 1, 2, 0], tmp_path / "model.ckpt")
    module = load_layer_net(tmp_path / "model.ckpt", [2, 1, 0], 3)
    data = create_data(write_scans(tmp_path / "b", [6, 5, 0], seed=1))
    scores = score_test_split(module, data.test_dataloader() if is_loader else data)
    assert scores["test/instance_miou"] == scores["test/sampled_instance_miou"] == 1
    assert module.confusion.diagonal().tolist() == [0, 120, 120]


@pytest.mark.parametrize(
    ("labels", "options", "cause"),
    [
        ([2, 7], {}, "no output for 7"),
        ([2, 6], {"part_names": {2: "water"}}, "no output for water"),
        ([2, 6], {"part_names": {2: "all", 6: "all"}}, "no output for all"),
        ([2, -1], {"ignore_label": -1}, "-1 is one of the model's parts"),
    ],
)
def test_data_that_contradicts_the_model_is_an_error(tmp_path, labels, options, cause):
    training = write_scans(tmp_path / "a", [-1, 2, 6])
    data = create_data(training, part_names={2: "ground"}, ignore_label=[])
    module = fit_layer_net(data, [0, 1, 2])
    other = create_data(
        write_scans(tmp_path / "b", labels, seed=1), **{"ignore_label": []} | options
    )
    with pytest.raises(ValueError, match=cause):
        score_test_split(module, other)


def test_a_model_with_an_output_for_each_code_keeps_its_numbering(tmp_path):
    data = create_data(write_scans(tmp_path, [2, 5, 6]))
    module = fit_layer_net(data, [2, 5, 6], task=pcaug.Segmentation(num_parts=7), num_parts=7)
    assert score_test_split(module, data)["test/instance_miou"] == 1
    assert module.confusion.diagonal().tolist() == [0, 0, 120, 0, 0, 120, 120]


def test_the_ignore_label_of_the_task_means_codes(tmp_path):
    data = create_data(write_scans(tmp_path, [1, 2, 255, 7]))
    module = fit_layer_net(data, [0, 1, 0, 0], task=pcaug.Segmentation(ignore_label=[255, 7]))
    assert score_test_split(module, data)["test/point_accuracy"] == 1
    assert module.confusion.diagonal().tolist() == [90, 90, 0, 0]


def test_the_task_ignores_several_labels_in_a_batch():
    task = pcaug.Segmentation(4, ignore_label=[0, 255])
    labels = task.validate_labels([torch.tensor([[0, 1, 255, 3]])], torch.zeros(1, 4, 3))
    assert labels.parts.tolist() == [[-1, 1, -1, 3]]


def test_loaders_passed_without_their_datamodule_supply_the_parts(tmp_path):
    data = create_data(write_scans(tmp_path, [2, 6]))
    module = pcaug.ClassificationModule(torch.nn.Linear(3, 2), task=pcaug.Segmentation())
    build_trainer().fit(module, data.train_dataloader(), data.val_dataloader())
    assert module.task.part_codes == [2, 6]


def test_balance_gives_each_part_an_equal_fraction_of_the_loss(tmp_path):
    data = create_data(write_scans(tmp_path, [2, 2, 2, 64]), balance="loss")
    module = fit_layer_net(data, [0, 0, 0, 1])
    _, labels = module.unpack_batch(next(iter(data.train_dataloader())))
    assert labels.parts.float().mean() < 0.4
    for target in labels.parts, torch.nn.functional.one_hot(labels.parts, 2).float():
        logits = torch.zeros(4, 24, 2, requires_grad=True)
        module.loss(logits, target).backward()
        gradient_sums = [logits.grad[labels.parts == part][:, part].sum().item() for part in (0, 1)]
        assert gradient_sums == pytest.approx([-0.25, -0.25])


def test_a_named_noise_code_is_a_part(tmp_path):
    write_scans(tmp_path, [2, 6, 18], ".las")
    with pytest.warns(UserWarning, match="noise"):
        assert create_data(tmp_path, part_labels="classification").part_names == ["2", "6"]
    data = create_data(tmp_path, part_labels="classification", part_names={18: "pole"})
    assert data.part_names == ["2", "6", "pole"]


def test_an_hdf5_set_has_its_own_codes_and_is_scored_on_every_point(tmp_path):
    for split, count in ("train", 4), ("test", 3):
        scans = [make_scan([count, index], [40, 7, 255]) for index in range(count)]
        points, labels = map(np.array, zip(*scans, strict=True))
        points[0, 0] = np.nan
        with h5py.File(tmp_path / f"{split}.h5", "w") as file:
            file.update(data=points, label=np.zeros(count, "u1"), seg=labels.astype("u1"))
    data = create_data(tmp_path, part_labels="seg", ignore_label=255, val_fraction=0)
    with pytest.warns(UserWarning, match="no return"):
        assert data.part_names == ["7", "40"]
    module = fit_layer_net(data, [1, 0, 0])
    assert score_test_split(module, data)["test/instance_miou"] == 1
    assert module.confusion.diagonal().tolist() == [120, 119]


def write_separate_labels(root, index, points, labels, suffixes, label_suffix):
    for name in "points", "labels":
        (root / name).mkdir(exist_ok=True)
    suffix = suffixes[index % len(suffixes)]
    save = np.save if suffix == ".npy" else np.savetxt
    save(root / f"points/{index}{suffix}", points)
    save = np.save if label_suffix == ".npy" else np.savetxt
    save(root / f"labels/{index}{label_suffix}", labels.astype(int))


@pytest.mark.parametrize(
    ("suffixes", "label_suffix"),
    [([".npy"], ".npy"), ([".txt", ".xyz"], ".npy"), ([".txt", ".xyz"], ".txt")],
)
def test_labels_in_a_sibling_directory_hide_no_cloud(tmp_path, suffixes, label_suffix):
    for index in range(12):
        write_separate_labels(tmp_path, index, *make_scan(index, [3, 8]), suffixes, label_suffix)
    data = create_data(tmp_path, part_labels=f"../labels/*{label_suffix}", val_fraction=0)
    assert len(data.train_dataloader().dataset) + len(data.test_dataloader().dataset) == 12
    module = fit_layer_net(data, [0, 1])
    for directory in tmp_path, tmp_path / "points":
        results = list(pcaug.segment_files(module, directory))
        assert [result.parts.tolist() for result in results] == [[3, 8] * 60] * 12


def test_text_clouds_are_predicted_after_training_with_text_labels(tmp_path):
    for name in "scans", "new":
        (tmp_path / name).mkdir()
    for index in range(6):
        points, labels = make_scan(index, [3, 8])
        np.savetxt(tmp_path / f"scans/{index}.xyz", points)
        np.savetxt(tmp_path / f"scans/{index}.txt", labels, "%d")
        np.savetxt(tmp_path / f"new/{index}{['.txt', '.xyz'][index % 2]}", points)
    module = fit_layer_net(create_data(tmp_path / "scans", part_labels="*.txt"), [0, 1])
    assert len(list(pcaug.segment_files(module, [tmp_path / "scans", tmp_path / "new"]))) == 12


def test_semantickitti_labels_are_read_without_their_instances(tmp_path):
    for name in "velodyne", "labels":
        (tmp_path / name).mkdir()
    for index in range(6):
        points, labels = make_scan(index, [40, 0, 10, 252])
        np.column_stack([points, np.ones(120)]).astype("<f4").tofile(
            tmp_path / f"velodyne/{index:06}.bin"
        )
        (labels + (np.arange(120) << 16)).astype("<u4").tofile(
            tmp_path / f"labels/{index:06}.label"
        )
    options = {"part_names": {10: "car", 252: "car", 40: "road"}, "ignore_label": 0}
    columns = ["x", "y", "z", "intensity"]
    data = create_data(tmp_path, part_labels="../labels/*.label", columns=columns, **options)
    module = fit_layer_net(data, [1, 1, 0, 0])
    assert module.task.part_names == ["car", "road"]
    assert score_test_split(module, data)["test/part_miou"] == 1
    results = list(pcaug.segment_files(module, tmp_path))
    assert [result.parts.tolist() for result in results] == [[40, 40, 10, 10] * 30] * 6


def test_a_pointcept_directory_is_one_labelled_cloud(tmp_path):
    for index, split in enumerate(["train"] * 3 + ["val", "test"]):
        points, labels = make_scan(index, [4, -1, 12])
        (scene := tmp_path / split / f"scene{index}").mkdir(parents=True)
        arrays = {
            "coord": points[:, [2, 0, 1]],  # z is up.
            "color": np.full((120, 3), 9, "u1"),
            "segment": labels.astype("i2"),
        }
        for name, array in arrays.items():
            np.save(scene / f"{name}.npy", array)
    data = create_data(tmp_path, part_labels="segment")
    assert (data.part_names, data.num_categories) == (["4", "12"], 0)
    module = fit_layer_net(data, [0, 0, 1])
    assert score_test_split(module, data)["test/part_miou"] == 1
    (result,) = pcaug.segment_files(module, tmp_path / "test")
    assert result.parts.tolist() == [4, 4, 12] * 40


def test_rows_without_a_return_are_distinct_from_the_part_minus_one(tmp_path):
    data = create_data(write_scans(tmp_path / "scans", [-1, 1]), ignore_label=[])
    points, labels = make_scan(0, [-1, 1])
    points[2] = np.nan
    write_csv(tmp_path / "new.csv", points, labels)
    (result,) = pcaug.segment_files(fit_layer_net(data, [0, 1]), tmp_path / "new.csv")
    assert result.parts[:4].tolist() == [-1, 1, -2, 1]
