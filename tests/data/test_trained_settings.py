"""A trained module is given data that is prepared as its training data was."""

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, TensorDataset

from lightning_pcaug import ClassificationModule, FolderDataModule, predict_files
from lightning_pcaug.data import (
    PointCloudDataModule,
    Preprocessing,
    Shapes,
    SyntheticShapesDataModule,
    load_clouds,
)
from tests.data.samples import concatenate_batches
from tests.data.scans import (
    PooledLinear,
    fit_module,
    get_test_loss,
    make_data,
    make_scan,
    save_scan,
    write_scans,
)
from tests.parts import build_trainer

pytestmark = pytest.mark.filterwarnings("error:this data is prepared with")


@pytest.fixture
def root(tmp_path):
    return write_scans(tmp_path / "root")


def add_bright_training_scans(root):
    for seed in range(51, 59, 2):
        save_scan(root / f"class1/train/{seed}.csv", make_scan(seed, 1.3, intensity=1.8))


def test_testing_follows_the_modules_settings_and_statistics(tmp_path, root):
    settings = {"features": ["intensity"], "normalise": False}
    data = make_data(root, up="z", **settings)
    module = fit_module(data, tmp_path / "model.ckpt")
    expected = get_test_loss(module, data)
    add_bright_training_scans(root)
    assert get_test_loss(module, FolderDataModule(root, **settings)) == expected
    untrained = ClassificationModule(PooledLinear())
    other = FolderDataModule(root, **settings)
    assert get_test_loss(untrained, other, ckpt_path=tmp_path / "model.ckpt") == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"up": "y"}, r"up='y' \(training: 'z'\)"),
        ({"num_points": 16}, r"num_points=16 \(training: 32\)"),
    ],
)
def test_an_explicit_setting_is_obeyed_and_reported(root, settings, message):
    module = fit_module(make_data(root, up="z"))
    with pytest.warns(UserWarning, match=message):
        actual = get_test_loss(module, make_data(root, **settings))
    assert actual != get_test_loss(module, make_data(root))


def test_another_normalise_is_an_error(root):
    module = fit_module(make_data(root, normalise=False))
    with pytest.raises(ValueError, match="trained with normalise=False"):
        get_test_loss(module, make_data(root))


def test_a_loader_scaled_by_other_statistics_is_an_error_until_it_follows(root):
    module = fit_module(make_data(root))
    expected = get_test_loss(module, make_data(root).test_dataloader())
    add_bright_training_scans(root)
    data = make_data(root)
    for evaluate in (build_trainer().test, build_trainer().predict):
        with pytest.raises(ValueError, match=r"other statistics.*follow_preprocessing"):
            evaluate(module, data.test_dataloader())
    data.follow_preprocessing(module.preprocessing)
    assert get_test_loss(module, data.test_dataloader()) == expected


def test_resuming_keeps_the_statistics_and_a_new_fit_computes_its_own(tmp_path, root):
    module = fit_module(make_data(root), tmp_path / "model.ckpt")
    first = module.preprocessing
    add_bright_training_scans(root)
    data, resumed = make_data(root), ClassificationModule(PooledLinear())
    build_trainer(max_epochs=2).fit(resumed, data, ckpt_path=tmp_path / "model.ckpt")
    assert resumed.preprocessing == first
    build_trainer().fit(module, data)
    assert module.preprocessing == make_data(root).preprocessing != first


def test_an_explicit_follow_lasts_through_a_new_fit(root):
    first = make_data(root).preprocessing
    add_bright_training_scans(root)
    data = make_data(root)
    data.follow_preprocessing(first)
    assert fit_module(data).preprocessing == first
    with pytest.raises(ValueError, match="preprocessing has channels"):
        make_data(root, features=None).follow_preprocessing(first)


def test_preprocessing_without_a_version_is_neither_scaled_nor_filtered(tmp_path):
    root = write_scans(tmp_path, length=1000, intensity=255)
    scan = make_scan(21, length=1000, intensity=255)
    scan[0, :3] = [50_000, 0, 0]
    path = save_scan(root / "class1/test/99.csv", scan)
    stored = {"num_points": 32, "up": "y", "features": ["intensity"], "normalise": False}
    data = make_data(root, normalise=False)
    data.follow_preprocessing(stored)
    cloud = concatenate_batches(data.test_dataloader())[0][-1]
    assert cloud[:, 0].max() > 45_000
    assert np.isin(cloud[:, 3], scan[:, 3].astype(np.float32)).all()
    for preprocessing in (stored, data.preprocessing):
        assert torch.equal(load_clouds(path, preprocessing)[1][0], cloud)


class OwnScans(PointCloudDataModule):
    class_names = ("small", "large")

    def __init__(self, directory, axes=(None,), **kwargs):
        super().__init__(**{"num_points": 32, "features": ["intensity"], **kwargs})
        self.files = sorted(directory.rglob("*.csv"), key=lambda path: path.name)
        self.axes = axes

    def load_shapes(self):
        groups = zip(np.array_split(self.files, len(self.axes)), self.axes, strict=True)
        clouds = [load_clouds(list(files), self.preprocessing, up=up)[1] for files, up in groups]
        indices = np.arange(len(self.files))
        return Shapes(torch.cat(clouds).numpy(), indices % 2, is_test=indices >= 10)


@pytest.mark.parametrize(
    "arguments",
    [
        {"axes": ["z"]},
        {"up": "z"},
        {"axes": ["y", "z"], "up": "z"},
        {"up": "z", "normalise": False, "input_scale": {"intensity": 9, "xyz": 2}},
    ],
)
def test_a_subclass_saves_the_settings_that_it_used(root, arguments):
    data = OwnScans(root, **arguments)
    module = fit_module(data).eval()
    assert module.preprocessing["up"] == "z"
    expected = module(concatenate_batches(data.test_dataloader())[0]).softmax(1).amax(1).tolist()
    confidences = [row.confidence for row in predict_files(module, data.files[10:])]
    assert confidences == pytest.approx(expected, abs=1e-6)
    assert get_test_loss(module, OwnScans(root, **arguments)) == get_test_loss(module, data)


def test_a_subclass_with_ambiguous_axes_cannot_predict_on_files(root):
    module = fit_module(OwnScans(root, axes=["y", "z"]))
    with pytest.raises(ValueError, match="several values of up"):
        predict_files(module, root)


def test_a_subclass_that_contradicts_its_declared_axis_is_an_error(root):
    with pytest.raises(ValueError, match="has up='y', but load_shapes passes up='z'"):
        OwnScans(root, axes=["z"], up="y").setup()


class PlainScans(LightningDataModule):
    class_names = ("small", "large")
    num_channels = 3
    preprocessing = Preprocessing(32, up="z").as_dict()

    def __init__(self, directory):
        super().__init__()
        self.files, self.clouds = load_clouds(directory, self.preprocessing)

    def train_dataloader(self):
        return DataLoader(TensorDataset(self.clouds, torch.arange(14) // 7), batch_size=7)


def test_a_plain_datamodule_declares_its_preprocessing(root):
    data = PlainScans(root)
    module = fit_module(data).eval()
    expected = module(data.clouds).softmax(1).amax(1).tolist()
    assert [row.confidence for row in predict_files(module, root)] == pytest.approx(expected)


def test_a_fixed_format_keeps_its_axes():
    with pytest.raises(ValueError, match="fixed format: omit up"):
        SyntheticShapesDataModule(up="z")
    data = SyntheticShapesDataModule()
    data.follow_preprocessing(Preprocessing(16, up="x").as_dict())
    assert (data.settings.num_points, data.settings.up) == (16, None)
