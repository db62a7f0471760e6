"""`init_from` with any module, and any checkpoint or `state_dict`."""

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn

import lightning_pcaug as pcaug
from lightning_pcaug.serialization.fine_tuning import init_from
from tests.parts import TinyNet, build_shapes, build_trainer
from tests.serialization.conftest import assert_same_weights, build_network, fit_and_save, save


class OwnModule(LightningModule):
    def __init__(self, num_classes=8):
        super().__init__()
        self.network = TinyNet(num_classes)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def get_network(module):
    return next(submodule for submodule in module.modules() if isinstance(submodule, TinyNet))


BUILDERS = {
    "built-in": lambda: pcaug.CutMixModule(TinyNet(8)),
    "Lightning": OwnModule,
    "network": lambda: TinyNet(8),
}


@pytest.mark.parametrize("target", BUILDERS)
@pytest.mark.parametrize("source", [*BUILDERS, "dictionary"])
def test_weights_move_between_any_kinds_of_module(source, target):
    pretrained, module = BUILDERS.get(source, BUILDERS["network"])(), BUILDERS[target]()
    checkpoint = "saved.ckpt"
    if isinstance(pretrained, LightningModule):
        save(pretrained)
    elif source == "dictionary":
        checkpoint = pretrained.state_dict()
    else:
        torch.save(pretrained.state_dict(), checkpoint)
    assert str(init_from(module, checkpoint)) == "Loaded 3 of 3 layers."
    assert_same_weights(get_network(module), get_network(pretrained))


def test_the_method_takes_a_state_dict():
    network, module = build_network(), pcaug.CutMixModule(build_network())
    assert module.init_from(network.state_dict()).reinitialized == []
    assert_same_weights(module.classifier, network)


@pytest.mark.filterwarnings("ignore:You passed in a `val_dataloader`")
def test_an_own_module_keeps_shared_classes_and_a_frozen_encoder():
    pretrained = pcaug.CutMixModule(TinyNet(8))
    path, data = fit_and_save(pretrained), build_shapes(classes=["torus", "box"])
    module = OwnModule(num_classes=2)
    report = init_from(module, path, data, freeze_encoder=True)
    assert (report.reinitialized, report.shared_classes) == (["network.head.1"], ["torus", "box"])
    rows = [pretrained.class_names.index(name) for name in data.class_names]
    initial_weight = pretrained.classifier.head[1].weight[rows]
    assert torch.equal(module.network.head[1].weight, initial_weight)
    build_trainer().fit(module, data)
    assert_same_weights(module.network.features, pretrained.classifier.features)
    assert not torch.equal(module.network.head[1].weight, initial_weight)


def test_a_backbone_loads_into_a_larger_module():
    backbone = TinyNet(8).features
    module = nn.ModuleDict({"backbone": TinyNet(8).features, "classifier": nn.Linear(16, 500)})
    report = init_from(module, backbone.state_dict(), freeze_encoder=True)
    assert (report.frozen, report.reinitialized) == (["backbone.0", "backbone.1"], ["classifier"])
    assert_same_weights(module.backbone, backbone)


@pytest.mark.parametrize("target", BUILDERS)
def test_another_network_is_an_error_and_changes_nothing(target):
    module = BUILDERS[target]()
    expected = {name: value.clone() for name, value in module.state_dict().items()}
    with pytest.raises(ValueError, match="holds another network"):
        init_from(module, build_network().state_dict())
    torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=0)


def test_a_dictionary_without_weights_is_an_error():
    with pytest.raises(ValueError, match="must be a state_dict"):
        init_from(TinyNet(8), {"epoch": 3, "model": TinyNet(8).state_dict()})
