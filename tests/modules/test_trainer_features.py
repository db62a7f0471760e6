"""Lightning's tuner, schedulers, averaging, resuming and compilation work with every module."""

import copy
import pickle
from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    LearningRateFinder,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.tuner import Tuner
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader

import lightning_pcaug as pcaug
from tests.cli.conftest import configure
from tests.modules.helpers import (
    AUTOMATIC_MODULES,
    LearningRateRecorder,
    RegularisedNet,
    build_module,
    build_small_dgcnn,
    build_small_generator,
    fit_seeded,
    flatten_weights,
)
from tests.parts import TinyGenerator, TinyNet, build_loader, build_shapes, build_trainer


@pytest.mark.parametrize("method", ["wrapped", "in place", "whole module", "by setting"])
def test_a_compiled_network_trains_compiled(base, method, monkeypatch, tmp_path):
    runs = []

    def backend(graph, _):
        has_weights = "linear" in graph.code
        return lambda *inputs: (runs.append(has_weights), graph(*inputs))[1]

    def build(method):
        network = RegularisedNet()
        if method == "in place":
            network.compile(backend=backend)
        if method == "wrapped":
            network = torch.compile(network, backend=backend)
        module = build_module(base, network, compile_networks=method == "by setting")
        return torch.compile(module, backend=backend) if method == "whole module" else module

    torch.compiler.reset()
    if method == "by setting":
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    module, eager = (
        fit_seeded(partial(build, variant), build_loader(2)) for variant in (method, "eager")
    )
    assert sum(runs) >= 2
    torch.testing.assert_close(flatten_weights(module), flatten_weights(eager))
    module.trainer.save_checkpoint(tmp_path / "saved.ckpt")
    components = {"generator": TinyGenerator()} if base is pcaug.AdversarialModule else {}
    loaded = base.load_from_checkpoint(tmp_path / "saved.ckpt", **components)
    assert torch.equal(flatten_weights(loaded), flatten_weights(module))
    resumed = build(method)
    build_trainer().fit(resumed, build_loader(2), ckpt_path=tmp_path / "saved.ckpt")
    assert torch.equal(flatten_weights(resumed), flatten_weights(module))


@pytest.mark.parametrize("base", AUTOMATIC_MODULES)
@pytest.mark.parametrize("in_the_fit", [False, True])
def test_the_learning_rate_of_the_finder_is_used(base, in_the_fit, tmp_path):
    module = build_module(base)
    rates = LearningRateRecorder()
    finder = LearningRateFinder(num_training_steps=30)
    callbacks = [rates, finder] if in_the_fit else [rates]
    fit_trainer = build_trainer(default_root_dir=tmp_path, max_epochs=10, callbacks=callbacks)
    if not in_the_fit:
        Tuner(fit_trainer).lr_find(module, build_loader(), num_training=30)
    fit_trainer.fit(module, build_loader())
    assert module.lr not in (None, 1e-3)
    assert [observed[0] for observed in rates.history[:2]] == pytest.approx(
        [module.lr] * 2, rel=0.01
    )


def test_the_finder_sets_the_rate_that_an_override_reads(tmp_path):
    class Subclass(pcaug.CutMixModule):
        learning_rate = 123.0

        def configure_optimizers(self):
            return SGD(self.parameters(), self.learning_rate)

    module = build_module(Subclass)
    Tuner(build_trainer(default_root_dir=tmp_path, max_epochs=10)).lr_find(
        module, build_loader(), num_training=30
    )
    assert module.learning_rate <= 1


def test_one_cycle_steps_each_batch_and_any_interval_can_be_set(base):
    def get_learning_rates(**options):
        rates = LearningRateRecorder()
        module = build_module(base, optimizer=partial(SGD, lr=1e-3, momentum=0.5), **options)
        build_trainer(callbacks=[rates], max_epochs=2).fit(module, build_loader(5))
        return [1e3 * observed[0] for observed in rates.history]

    cycle = get_learning_rates(
        scheduler=partial(lr_scheduler.OneCycleLR, max_lr=0.01, total_steps=10)
    )
    assert (cycle[2], len(set(cycle))) == (pytest.approx(10), 10)
    halving = partial(lr_scheduler.ExponentialLR, gamma=0.5)
    explicit = get_learning_rates(scheduler=halving, scheduler_interval="step")
    assert explicit == pytest.approx([0.5**step for step in range(10)])


@pytest.mark.parametrize("workers", [0, 1])
def test_resuming_with_a_shuffling_loader_is_exact(base, workers, tmp_path):
    def data():
        return DataLoader(
            build_loader().dataset,
            6,
            shuffle=True,
            num_workers=workers,
            multiprocessing_context="fork" if workers else None,
        )

    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    build = partial(build_module, base, transforms=[pcaug.Jitter()])
    uninterrupted = fit_seeded(
        build, data(), max_epochs=3, callbacks=[saver], enable_checkpointing=True
    )
    resumed = build()
    build_trainer(max_epochs=3).fit(resumed, data(), ckpt_path=tmp_path / "epoch=0.ckpt")
    assert torch.equal(flatten_weights(resumed), flatten_weights(uninterrupted))


def test_true_bfloat16_with_dgcnn(base, device):
    generator = {"generator": build_small_generator()} if base is pcaug.AdversarialModule else {}
    build = partial(
        build_module, base, build_small_dgcnn(), transforms=[pcaug.ScaleAndShift()], **generator
    )
    module = fit_seeded(build, build_shapes(), precision="bf16-true", accelerator=device.type)
    assert module.trainer.callback_metrics["val/loss"].isfinite()


def test_a_trained_module_can_be_copied_pickled_and_averaged(base):
    module = fit_seeded(
        lambda: build_module(base), build_shapes(), max_epochs=2, callbacks=[WeightAveraging()]
    )
    for duplicate in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert torch.equal(flatten_weights(duplicate), flatten_weights(module))


def test_stochastic_weight_averaging_delivers_the_average_with_its_own_statistics():
    class WeightRecorder(Callback):
        def on_train_epoch_start(self, trainer, module):
            epoch_weights.append(flatten_weights(module))

    module = configure("--config=robust", "--data=SyntheticShapesDataModule").module
    epoch_weights = []
    module.classifier = TinyNet(4)
    averaging = StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=1)
    build_trainer(max_epochs=4, callbacks=[WeightRecorder(), averaging]).fit(
        module, build_loader(2)
    )
    expected = torch.stack(epoch_weights[1:4]).mean(0)
    assert not torch.allclose(epoch_weights[1], epoch_weights[3])
    torch.testing.assert_close(flatten_weights(module), expected)
    assert module.classifier.features[1].running_mean.any()
