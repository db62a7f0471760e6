"""`WandbClouds` with the user's own module. tests/cli/test_wandb.py reads real offline runs."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import WandbLogger
from torch.utils.data import DataLoader

import lightning_pcaug as pcaug
from tests.evaluation.components import AugmentingModule, OwnModule
from tests.parts import TinyNet, build_loader, build_trainer


class RecordingLogger(WandbLogger):
    """Keeps the logged xyz by key, rotated back to y-up, and starts no W&B process."""

    experiment = None

    def __init__(self):
        super().__init__()
        self.clouds = defaultdict(list)

    def log_metrics(self, metrics, step=None):
        for key, clouds in metrics.items():
            if key.startswith("clouds/"):
                xyz = np.stack(clouds)[..., [0, 2, 1]] * [1, 1, -1]
                self.clouds[key.removeprefix("clouds/")].append(xyz)

    def log_hyperparams(self, params):
        pass


@pytest.fixture(autouse=True)
def _keep_arrays(monkeypatch):
    monkeypatch.setattr("wandb.Object3D", lambda cloud, caption: cloud)


def fit_and_record(module, data=None, **options):
    logger = RecordingLogger()
    build_trainer(logger=logger, callbacks=pcaug.WandbClouds(), **options).fit(
        module, data or build_loader()
    )
    return logger.clouds


def get_first_clouds():
    return next(iter(build_loader()))[0][:2].numpy()


def test_the_batch_and_each_augmentation_are_logged():
    clouds, expected = fit_and_record(AugmentingModule(), max_epochs=3), get_first_clouds()
    names = ["batch", "transforms/before", "transforms/after"]
    names += ["mixer/before", "mixer/partner", "mixer/after"]
    assert {name: len(entries) for name, entries in clouds.items()} == dict.fromkeys(
        names,
        2,  # The first and the last epoch.
    )
    assert clouds["batch"][0] == pytest.approx(expected)
    assert clouds["transforms/before"][0] == pytest.approx(expected)
    assert clouds["transforms/after"][0] == pytest.approx(2 * expected)
    assert clouds["mixer/before"][0] == pytest.approx(2 * expected)
    assert clouds["mixer/after"][0] != pytest.approx(2 * expected)


def test_logging_changes_no_weight_and_leaves_no_hook():
    modules = []
    for fit in fit_and_record, lambda module: build_trainer().fit(module, build_loader()):
        torch.manual_seed(0)
        modules.append(AugmentingModule())
        fit(modules[-1])
    torch.testing.assert_close(*(module.state_dict() for module in modules), rtol=0, atol=0)
    assert not any(submodule._forward_hooks for submodule in modules[0].modules())


def test_augmentation_in_a_transfer_hook_is_recorded():
    class AugmentsAfterTransfer(OwnModule):
        def __init__(self):
            super().__init__()
            self.steps = torch.nn.ModuleList([pcaug.ScaleAndShift(2, 2, 0)])

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return self.steps[0](batch[0]), batch[1]

    clouds = fit_and_record(AugmentsAfterTransfer())
    assert clouds["steps.0/before"][0] == pytest.approx(get_first_clouds())
    assert clouds["steps.0/after"][0] == pytest.approx(clouds["batch"][0])


class WithoutAugment(pcaug.ClassificationModule):
    def training_step(self, batch, batch_idx):
        return self.loss(self(batch[0]), batch[1])


@pytest.mark.parametrize("build_module", [OwnModule, lambda: WithoutAugment(TinyNet(4))])
def test_without_augmentation_the_batch_is_logged_with_a_warning(build_module):
    with pytest.warns(UserWarning, match="logs only the batch.*one of its submodules"):
        clouds = fit_and_record(build_module())
    assert list(clouds) == ["batch"]
    assert clouds["batch"][0] == pytest.approx(get_first_clouds())


def test_a_batch_of_another_form_needs_unpack_batch():
    class ReadsDictionaries(AugmentingModule):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch["xyz"], batch["y"]), batch_idx)

    data = DataLoader([{"xyz": xyz, "y": y} for xyz, y in build_loader().dataset], 6)
    module = ReadsDictionaries()
    with pytest.warns(UserWarning, match=r"define ReadsDictionaries\.unpack_batch"):
        assert "mixer/after" in fit_and_record(module, data)
    module.unpack_batch = lambda batch: (batch["xyz"], batch["y"])
    assert fit_and_record(module, data)["batch"][0] == pytest.approx(get_first_clouds())


def test_a_trainer_without_a_wandb_logger_is_reported():
    with pytest.warns(UserWarning, match="no WandbLogger"):
        build_trainer(callbacks=pcaug.WandbClouds()).fit(OwnModule(), build_loader())
