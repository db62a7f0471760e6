"""Pins the private names of other libraries, so that an upgrade that moves one fails here."""

import warnings

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

import lightning_pcaug as pcaug
from lightning_pcaug import internals
from tests.parts import TinyGenerator, TinyNet, build_loader, build_trainer


def test_compiled_modules():
    layer, in_place = nn.Linear(2, 2), nn.Linear(2, 2)
    wrapped = torch.compile(layer)
    in_place.compile()
    assert internals.unwrap_compiled(wrapped) is internals.unwrap_compiled(layer) is layer
    assert list(map(internals.remove_compiled_prefixes, wrapped.state_dict())) == ["weight", "bias"]
    assert list(map(internals.is_compiled, [layer, wrapped, in_place])) == [False, True, True]


def test_children_and_hooks():
    layer = nn.Linear(2, 2)
    assert internals.get_submodules(nn.Sequential(layer, layer)) == {"0": layer, "1": layer}
    assert not internals.has_hooks(layer)
    layer.weight.register_hook(abs)
    assert internals.has_hooks(layer)
    handles = layer.register_forward_pre_hook(min), layer.register_forward_hook(max)
    assert internals.get_forward_hook_ids(layer) == [handle.id for handle in handles]
    layer.register_full_backward_hook(sum)
    assert internals.get_forward_hooks(layer) == [min, max]
    assert sum(map(len, internals.get_namespaces(layer))) == 5


def test_wandb_hook_ids(tmp_path):
    network = nn.Sequential(layer := nn.Linear(2, 2))
    with pytest.importorskip("wandb").init(dir=tmp_path, mode="offline") as run:
        run.watch(network, log="parameters", log_graph=True)
        expected = {
            *internals.get_forward_hook_ids(network),
            *internals.get_forward_hook_ids(layer),
        }
        layer.register_forward_hook(max)
        assert len(expected) == 2
        assert internals.get_wandb_hook_ids(network) == expected


def test_a_lightning_clis_arguments(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    arguments = ["--model.classifier=tests.parts.EightWays"]
    cli = LightningCLI(pcaug.CutMixModule, args=arguments, run=False)
    assert cli.model.hparams["classifier"]["class_path"] == "tests.parts.EightWays"


def test_given_hyperparameters():
    with internals.use_hyperparameters({"width": 3}):
        assert internals.get_configured_arguments()["width"] == 3


def test_the_attribute_that_names_the_running_hook():
    class HookRecorder(Callback):
        def on_fit_start(self, trainer, module):
            names.append(vars(module)[internals.HOOK_NAME_ATTRIBUTE])

    names = []
    build_trainer(callbacks=[HookRecorder()]).fit(pcaug.CutMixModule(TinyNet(4)), build_loader(1))
    assert names == ["on_fit_start"]


def test_the_position_in_training(tmp_path):
    class Resume(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            positions.append((trainer.current_epoch, batch_idx, int(batch[1][0])))

    positions, fit_trainer = [], build_trainer(max_epochs=2, max_steps=7)
    fit_trainer.fit(pcaug.CutMixModule(TinyNet(24)), build_loader(4, classes=24))
    fit_trainer.save_checkpoint(path := tmp_path / "inside.ckpt")
    checkpoint = torch.load(path)
    assert internals.get_training_position(checkpoint) == (1, 3)
    internals.rewind_to_epoch(checkpoint, 1)
    assert internals.get_training_position(checkpoint) == (1, 0)
    resume_trainer = build_trainer(max_epochs=2, callbacks=[Resume()])
    with warnings.catch_warnings(record=True, action="always") as caught:
        resume_trainer.fit(
            pcaug.CutMixModule(TinyNet(24)), build_loader(4, classes=24), ckpt_path=path
        )
    assert not any("not resumable" in str(warning.message) for warning in caught)
    assert positions == [(1, 3, 18)]


def test_unused_parameters():
    internals.allow_unused_parameters(strategy := DDPStrategy())
    assert strategy._ddp_kwargs == DDPStrategy(find_unused_parameters=True)._ddp_kwargs


def test_the_loop_its_step_count_and_its_logging_steps():
    class LoggingRecorder(Callback):
        def on_train_batch_end(self, trainer, *_):
            logging.append(internals.is_logging_step(trainer))

    for module in (
        pcaug.CutMixModule(TinyNet(4)),
        pcaug.AdversarialModule(TinyNet(4), TinyGenerator()),
    ):
        logging, fit_trainer = [], build_trainer(callbacks=[LoggingRecorder()], log_every_n_steps=2)
        fit_trainer.fit(module, build_loader(4))
        assert logging == [False, True] * 2
        internals.add_global_steps(fit_trainer, 3)
        assert fit_trainer.global_step == 7
