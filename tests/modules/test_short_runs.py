"""Default settings give right results on short runs and small data sets."""

from functools import partial

import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, TensorDataset

import lightning_pcaug as pcaug
from lightning_pcaug.callbacks import BestCheckpoint
from tests.modules.helpers import (
    build_module,
    build_small_dgcnn,
    build_small_generator,
)
from tests.parts import TinyNet, build_loader, build_trainer


def build_accurate_dgcnn():
    return pcaug.DGCNN(8, k=10, widths=[32, 32], embedding=128, head_widths=[64])


@pytest.mark.parametrize("scheduler", ["cosine", None])
def test_fifteen_steps_score_as_well_as_with_exact_statistics(scheduler):
    data = pcaug.SyntheticShapesDataModule(16, 8, num_points=64, batch_size=16, val_fraction=0)
    optimizer = partial(torch.optim.Adam, lr=0.008)
    module = pcaug.ClassificationModule(build_accurate_dgcnn(), None, optimizer, scheduler)
    build_trainer(max_epochs=-1, max_steps=15).fit(module, data)
    accuracy = build_trainer().test(module, data, verbose=False)[0]["test/accuracy"]

    torch.optim.swa_utils.update_bn(data.train_dataloader(), module)
    expected = build_trainer().test(module, data, verbose=False)[0]["test/accuracy"]
    assert expected > 0.7
    assert accuracy >= expected - 0.05


class OwnStep(pcaug.ClassificationModule):
    def training_step(self, batch, batch_idx):
        return self.loss(self(batch[0]), batch[1])


@pytest.mark.parametrize("module_class", [pcaug.ClassificationModule, OwnStep])
def test_validation_and_checkpoints_have_the_statistics_of_current_weights(module_class, tmp_path):
    batches = build_loader()
    module = module_class(TinyNet(4), optimizer=partial(torch.optim.Adam, lr=0.1))
    convolution, norm, _ = module.classifier.features
    validated_means = []

    class RecordMean(Callback):
        def on_validation_batch_start(self, *_):
            validated_means.append(norm.running_mean.clone())

    callbacks = [RecordMean(), ModelCheckpoint(tmp_path, "last")]
    build_trainer(callbacks=callbacks, enable_checkpointing=True).fit(
        module, batches, build_loader(1)
    )
    expected = convolution(batches.dataset.tensors[0].mT).mean((0, 2))
    saved = torch.load(tmp_path / "last.ckpt")["state_dict"]
    torch.testing.assert_close(validated_means[-1], expected)
    torch.testing.assert_close(saved["classifier.features.1.running_mean"], expected)
    assert (norm.momentum, int(norm.num_batches_tracked)) == (0.1, len(batches))


def test_a_frozen_norm_keeps_its_statistics():
    module = pcaug.AdversarialModule(TinyNet(4), build_small_generator())
    norm = module.classifier.features[1].eval()
    build_trainer().fit(module, build_loader())
    assert not norm.running_mean.any()


def test_a_long_run_ends_with_the_moving_average():
    module = pcaug.ClassificationModule(TinyNet(4), optimizer=partial(torch.optim.SGD, lr=0))
    points = torch.zeros(520, 4, 3)
    points[-2:] = 1
    build_trainer().fit(module, DataLoader(TensorDataset(points, torch.zeros(520).long()), 2))
    convolution, norm, _ = module.classifier.features
    expected = convolution.bias + 0.1 * convolution.weight.sum((1, 2))
    torch.testing.assert_close(norm.running_mean, expected)


@pytest.mark.parametrize(("mode", "scores"), [("max", [1, 3, 3, 2]), ("min", [3, 1, 1, 2])])
def test_of_equal_scores_the_later_checkpoint_is_best(mode, scores, tmp_path):
    class LogScore(Callback):
        def on_validation_epoch_end(self, trainer, module):
            module.log("val/score", float(scores[trainer.current_epoch]))

    callbacks = [LogScore(), BestCheckpoint(tmp_path, "val/score", mode)]
    fit_trainer = build_trainer(callbacks=callbacks, enable_checkpointing=True, max_epochs=4)
    fit_trainer.fit(pcaug.ClassificationModule(TinyNet(4)), build_loader(1), build_loader(1))
    assert torch.load(tmp_path / "best.ckpt")["epoch"] == 2


@pytest.mark.parametrize("module_class", [pcaug.CutMixModule, pcaug.AdversarialModule])
def test_a_last_batch_of_one_cloud_names_drop_last(module_class):
    batches = DataLoader(build_loader(1, size=5).dataset, batch_size=4)
    with pytest.raises(ValueError, match="drop_last=True"):
        build_trainer().fit(build_module(module_class, build_small_dgcnn()), batches)


@pytest.mark.parametrize("module_class", [pcaug.CutMixModule, pcaug.AdversarialModule])
@pytest.mark.parametrize(
    ("mode", "monitor", "expected"),
    [
        ("max", None, "val/accuracy"),
        ("max", "val/mean_class_accuracy", "val/mean_class_accuracy"),
        ("min", "val/accuracy", "val/loss"),
    ],
)
def test_a_plateau_monitors_a_metric_of_its_own_direction(
    module_class, mode, monitor, expected, tmp_path
):
    module = build_module(module_class, scheduler=partial(ReduceLROnPlateau, mode=mode))
    callbacks = [BestCheckpoint(tmp_path, monitor)] if monitor else []
    fit_trainer = build_trainer(callbacks=callbacks, enable_checkpointing=bool(monitor))
    fit_trainer.fit(module, build_loader(1), build_loader(1, size=7))
    scheduler = fit_trainer.lr_scheduler_configs[0].scheduler
    assert scheduler.best == pytest.approx(float(fit_trainer.callback_metrics[expected]))


def test_votes_follow_the_seed():
    module, losses = pcaug.ClassificationModule(TinyNet(4), votes=3), []
    for seed in 0, 1, 0:
        seed_everything(seed, verbose=False)
        losses.append(build_trainer().test(module, build_loader(), verbose=False)[0]["test/loss"])
    assert losses[0] == losses[2] != losses[1]


def test_deterministic_scoring_allocates_no_array_of_batch_by_classes_squared():
    class_count, batch_size = 300, 64
    module = pcaug.ClassificationModule(TinyNet(class_count))
    try:
        with torch.profiler.profile(profile_memory=True) as profile:
            build_trainer(deterministic=True).test(
                module, build_loader(1, batch_size), verbose=False
            )
    finally:
        torch.use_deterministic_algorithms(False)
    assert module.confusion.sum() == batch_size
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= 8 * class_count**2
