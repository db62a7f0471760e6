"""The network's input is the same in any unit, and input unlike the training data is reported."""

import warnings

import numpy as np
import pytest
import torch

from lightning_pcaug import (
    ClassificationModule,
    FolderDataModule,
    ModelNet40DataModule,
    predict_files,
)
from lightning_pcaug.data import OutOfRangeError, Preprocessing, UnusableFilesError, load_clouds
from tests.cli.conftest import read_json, run_pcaug
from tests.data.samples import (
    concatenate_batches,
    create_box,
    export_mesh,
    write_boxes,
    write_file,
    write_hdf5,
)
from tests.data.scans import (
    PooledLinear,
    fit_module,
    get_test_loss,
    make_data,
    make_scan,
    save_scan,
    write_scans,
)

BOTH_RANGES = (
    r"intensity ranges from [\d.]+ to 2\d\d[\d.]*, and the training split's from 0\.\d+ to 0\.9"
)


@pytest.fixture
def root(tmp_path):
    return write_scans(tmp_path / "root")


def load_preprocessing(data):
    data.setup()
    return data.preprocessing


def load_without_warning(*arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return load_clouds(*arguments, **options)[1]


def test_features_are_standardized_by_the_training_split_alone(root):
    data = make_data(root)
    intensity = concatenate_batches(data.train_dataloader())[0][..., 3].double()
    assert float(intensity.mean()) == pytest.approx(0, abs=1e-6)
    assert float(intensity.std(correction=0)) == pytest.approx(1, abs=1e-6)
    for split in ("val", "test"):
        save_scan(root / "class1" / split / "bright.csv", make_scan(len(split) + 50, 3, 1.5))
    assert make_data(root).preprocessing == data.preprocessing


@pytest.mark.parametrize("normalise", [True, False])
def test_batches_are_the_same_in_any_unit(tmp_path, root, normalise):
    other_root = write_scans(tmp_path / "millimetres", length=1000, intensity=65535)
    expected, actual = (
        concatenate_batches(make_data(each, normalise=normalise).test_dataloader())[0]
        for each in (root, other_root)
    )
    torch.testing.assert_close(actual, expected)


def test_unnormalised_clouds_have_unit_median_radius_and_keep_relative_sizes(tmp_path):
    data = make_data(write_scans(tmp_path, length=1000), normalise=False)
    points, labels = concatenate_batches(data.train_dataloader())
    radii = points[..., :3].norm(dim=2).amax(1)
    assert np.median(radii) == pytest.approx(1, abs=1e-6)
    assert float(radii[labels == 1].mean() / radii[labels == 0].mean()) == pytest.approx(1.5, 0.05)


@pytest.mark.parametrize("settings", [{}, {"pool_points": 48}, {"num_workers": 1}])
def test_batches_items_files_and_predictions_agree(tmp_path, settings):
    root = write_scans(tmp_path / "root", length=1000, intensity=65535)
    data = make_data(root, normalise=False, **settings)
    files = sorted(root.glob("*/test/*"))
    _, clouds = load_clouds(files, data.preprocessing)
    loader = data.test_dataloader()
    assert torch.equal(concatenate_batches(loader)[0], clouds)
    assert torch.equal(loader.dataset[1][0], clouds[1])
    expected = fit_module(data, tmp_path / "model.ckpt").eval()(clouds).softmax(1).amax(1)
    module = ClassificationModule.load_from_checkpoint(
        tmp_path / "model.ckpt", classifier=PooledLinear()
    )
    confidences = [row.confidence for row in predict_files(module, files)]
    assert confidences == pytest.approx(expected.tolist(), abs=1e-6)


def test_commands_give_the_same_scores_in_any_unit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit_flags = [
        *("--config=conventional", "--model.classifier=tests.data.scans.PooledLinear"),
        *("--data=FolderDataModule", "--data.features=[intensity]", "--data.normalise=false"),
        *("--data.num_points=32", "--data.batch_size=4", "--trainer.max_epochs=1"),
        *("--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"),
    ]
    results = []
    for name, units in {"mm": {"length": 1000, "intensity": 65535}, "m": {}}.items():
        run = run_pcaug("fit", *fit_flags, f"--data.root={write_scans(tmp_path / name, **units)}")
        checkpoint = f"--ckpt_path={run}/checkpoints/last.ckpt"
        loss = read_json(run_pcaug("test", checkpoint) / "test.json")["test/loss"]
        robustness = read_json(
            run_pcaug("robustness", checkpoint, "--drop=[4]") / "robustness.json"
        )
        results.append((pytest.approx(loss, rel=1e-4), robustness["corruptions"]))
    assert results[0] == (loss, robustness["corruptions"])
    conversion = f"--data.input_scale={{xyz: 0.001, intensity: {1 / 65535:.12f}}}"
    converted = run_pcaug("test", checkpoint, "--data.root=mm", conversion)
    assert read_json(converted / "test.json")["test/loss"] == pytest.approx(loss, rel=1e-4)


def test_standardise_false_keeps_file_values(tmp_path):
    root = write_scans(tmp_path, length=1000, intensity=255)
    points, _ = concatenate_batches(
        make_data(root, normalise=False, standardise=False).test_dataloader()
    )
    assert 250 < points[..., 3].max() <= 255
    assert 1400 < points[..., 2].max() < 1800


def test_a_constant_feature_becomes_zero(tmp_path):
    points, _ = concatenate_batches(make_data(write_scans(tmp_path, intensity=0)).test_dataloader())
    assert not points[..., 3].any()


def test_a_feature_in_other_units_is_an_error_until_it_is_converted(tmp_path, root):
    preprocessing = make_data(root).preprocessing
    expected = load_without_warning(save_scan(tmp_path / "a.csv", make_scan(21)), preprocessing)
    path = save_scan(tmp_path / "b.csv", make_scan(21, intensity=255))
    with pytest.raises(UnusableFilesError, match=rf"b\.csv.*{BOTH_RANGES}.*input_scale"):
        load_clouds(path, preprocessing)
    converted = load_without_warning(path, preprocessing, input_scale={"intensity": 1 / 255})
    torch.testing.assert_close(converted, expected)
    with pytest.warns(UserWarning, match=BOTH_RANGES):
        assert load_clouds(path, preprocessing, allow_out_of_range=True)[1].max() > 500


def test_a_feature_that_is_far_too_small_is_an_error(tmp_path):
    preprocessing = make_data(write_scans(tmp_path / "root", intensity=65535)).preprocessing
    with pytest.raises(
        UnusableFilesError, match=r"to 2\d\d[\d.]*, and the training .* to 65\d\d\d"
    ):
        load_clouds(save_scan(tmp_path / "a.csv", make_scan(21, intensity=255)), preprocessing)


def test_predicting_and_testing_in_other_units_are_errors_until_converted(tmp_path, root):
    module = fit_module(make_data(root))
    other_root, factors = write_scans(tmp_path / "other", intensity=255), {"intensity": 1 / 255}
    with pytest.raises(UnusableFilesError, match=BOTH_RANGES):
        predict_files(module, other_root)
    with pytest.raises(
        OutOfRangeError, match=r"4 of 4 test .* training split's from .*input_scale"
    ):
        get_test_loss(module, make_data(other_root))
    expected = get_test_loss(module, make_data(root))
    converted = make_data(other_root, input_scale=factors)
    assert get_test_loss(module, converted) == pytest.approx(expected, rel=1e-5)
    with pytest.warns(UserWarning, match="4 of 4 test"):
        assert get_test_loss(module, make_data(other_root, allow_out_of_range=True)) != expected


def test_one_unusual_shape_is_scored_with_a_warning(root):
    save_scan(root / "class1/test/unusual.csv", make_scan(21, intensity=255))
    with pytest.warns(UserWarning, match=r"1 of 5 test .*unusual\.csv"):
        assert len(make_data(root).test_dataloader().dataset) == 5


def test_unnormalised_clouds_in_other_units_are_an_error_until_converted(tmp_path, root):
    preprocessing = make_data(root, normalise=False).preprocessing
    expected = load_without_warning(save_scan(tmp_path / "m.csv", make_scan(21)), preprocessing)
    path = save_scan(tmp_path / "mm.csv", make_scan(21, length=1000))
    with pytest.raises(UnusableFilesError, match=r"radius is 1\d\d\d, .* from 1\.\d+ to 1\.\d+"):
        load_clouds(path, preprocessing)
    converted = load_without_warning(path, preprocessing, input_scale={"xyz": 0.001})
    torch.testing.assert_close(converted, expected)


@pytest.mark.parametrize(
    ("scan", "message"),
    [
        (make_scan(20, length=60), r"radius is 6\d.* radii range from 1\d"),
        (make_scan(20, length=12.5, point_count=3), r"has 3 point\(s\), .* at least 32"),
    ],
    ids=["large scan", "three points"],
)
def test_a_scan_unlike_the_training_tiles_gets_a_warning(tmp_path, scan, message):
    root = write_scans(tmp_path / "root", length=12.5)
    preprocessing = load_preprocessing(make_data(root, features=None))
    load_without_warning(root, preprocessing)
    with pytest.warns(UserWarning, match=f"new.csv.*unlike the training data.*{message}"):
        load_clouds(save_scan(tmp_path / "new.csv", scan), preprocessing)


def test_the_size_of_a_normalised_mesh_does_not_matter(tmp_path, root):
    write_boxes(tmp_path / "meshes/box", 6)
    from_meshes = load_preprocessing(FolderDataModule(tmp_path / "meshes", num_points=32))
    from_scans = load_preprocessing(make_data(root, features=None))
    mesh = write_file(tmp_path / "huge.off", export_mesh(create_box((1000, 2000, 4000)), "off"))
    scan = save_scan(tmp_path / "huge.csv", make_scan(0, length=1000))
    assert load_without_warning([mesh, scan], from_meshes).norm(dim=2).max() < 1.001
    assert load_without_warning(mesh, from_scans).norm(dim=2).max() < 1.001


def test_the_size_of_a_scan_does_not_matter_to_a_model_of_a_published_set(tmp_path):
    clouds = np.stack([make_scan(seed)[:, :3] for seed in range(8)])
    data = ModelNet40DataModule(write_hdf5(tmp_path / "root", clouds), num_points=32)
    scan = save_scan(tmp_path / "huge.csv", make_scan(0, length=1000))
    assert load_without_warning(scan, load_preprocessing(data)).norm(dim=2).max() < 1.001


def test_a_data_set_without_a_usable_training_split_says_that_it_has_no_statistics(tmp_path):
    with pytest.warns(UserWarning, match="no statistics"):
        assert make_data(tmp_path).preprocessing["statistics"] is None


@pytest.mark.parametrize("input_scale", [{"red": 2}, {"intensity": 0}, {"xyz": float("nan")}])
def test_bad_input_scale_is_refused(input_scale):
    with pytest.raises(ValueError, match="input_scale must map"):
        Preprocessing(8, features=["intensity"], input_scale=input_scale)


def test_preprocessing_of_a_later_version_is_refused():
    with pytest.raises(ValueError, match=r"version 99.*upgrade"):
        Preprocessing.from_dict({"num_points": 8, "version": 99, "unknown": 1})
