"""Checkpoints of a user's own LightningModule, as `pcaug fit` writes them."""

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn

from lightning_pcaug.serialization.callback import CheckpointMetadataWriter
from lightning_pcaug.serialization.fine_tuning import init_from
from lightning_pcaug.serialization.loading import load_module
from tests.parts import TinyNet, build_shapes, build_trainer
from tests.serialization.conftest import assert_same_weights, fit_and_save, specify

pytestmark = pytest.mark.filterwarnings("ignore:You passed in a `val_dataloader`")


class Module(LightningModule):
    def __init__(self, network: nn.Module):
        super().__init__()
        self.network = network

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def create_writer():
    network = specify("tests.parts.TinyNet", num_classes=8)
    return CheckpointMetadataWriter({"model": specify(f"{__name__}.Module", network=network)})


def test_the_module_loads_with_the_metadata_of_its_data():
    module, data = Module(TinyNet(8)), build_shapes()
    path = fit_and_save(module, data, callbacks=create_writer())
    loaded = load_module(path)
    assert (type(loaded), loaded.class_names) == (Module, list(data.class_names))
    assert loaded.preprocessing == data.preprocessing
    assert_same_weights(loaded, module)
    assert_same_weights(Module.load_from_checkpoint(path), module)


def test_a_frozen_encoder_stays_frozen_on_resuming():
    pretrained, module, resumed = TinyNet(8), Module(TinyNet(8)), Module(TinyNet(8))
    init_from(module, pretrained.state_dict(), freeze_encoder=True)
    path = fit_and_save(module, callbacks=create_writer())
    build_trainer(max_epochs=2, callbacks=create_writer()).fit(
        resumed, build_shapes(), ckpt_path=path
    )
    assert_same_weights(resumed.network.features, pretrained.features)
    assert not torch.equal(resumed.network.head[1].weight, module.network.head[1].weight)
