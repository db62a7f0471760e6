"""What a user overrides, edits or wraps is what trains. Each case runs for all three modules."""

import copy
import json
from functools import partial

import pytest
import torch
import yaml
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy

import lightning_pcaug as pcaug
from tests.modules.helpers import (
    AUTOMATIC_MODULES,
    FirstPoint,
    LearningRateRecorder,
    RegularisedNet,
    build_module,
    build_small_dgcnn,
    build_small_generator,
    fit_seeded,
    flatten_weights,
    get_training_loss,
)
from tests.parts import TinyNet, build_loader, build_shapes, build_trainer


class Doubling(nn.Module):
    def forward(self, points):
        return 2 * points


def test_an_overridden_forward_trains_with_the_regulariser_and_features(base):
    class InModule(base):
        def forward(self, points):
            return super().forward(2 * points)

    class InNetwork(RegularisedNet):
        def forward(self, points):
            return super().forward(2 * points)

    class InPredict(RegularisedNet):
        def predict(self, points):
            return super().predict(2 * points)

    expected = fit_seeded(lambda: build_module(base, InPredict()), build_loader(2))
    assert get_training_loss(expected) > 500
    for build in (
        lambda: build_module(InModule, RegularisedNet()),
        lambda: build_module(base, InNetwork()),
        lambda: build_module(base, nn.Sequential(Doubling(), RegularisedNet())),
    ):
        assert torch.equal(
            flatten_weights(fit_seeded(build, build_loader(2))), flatten_weights(expected)
        )
    assert not torch.equal(
        flatten_weights(fit_seeded(lambda: build_module(base, RegularisedNet()), build_loader(2))),
        flatten_weights(expected),
    )


def test_saliency_goes_through_an_overridden_forward():
    class XOnly(pcaug.CutMixModule):
        def forward(self, points):
            return super().forward(points * torch.tensor([1.0, 0, 0]))

    class GradientRecorder(pcaug.SageMix):
        def saliency(self, points, gradient):
            self.gradient = gradient
            return super().saliency(points, gradient)

    gradient = fit_seeded(lambda: XOnly(TinyNet(4), GradientRecorder())).mixer.gradient
    assert gradient.abs().sum((0, 1)).sign().tolist() == [1, 0, 0]


def test_forward_hooks_fire_on_every_submodule(base):
    module, fired = build_module(base, build_small_dgcnn(), transforms=[pcaug.Jitter()]), set()
    submodules = {"": module, "jitter": module.transforms.transforms[0]} | {
        name: submodule
        for name in ("classifier", "mixer", "generator")
        if (submodule := getattr(module, name, None))
    }
    for name, submodule in submodules.items():
        submodule.register_forward_hook(lambda *_, name=name: fired.add(name))
    build_trainer().fit(module, build_loader(1))
    assert fired == set(submodules)


def test_overrides_without_super_keep_the_required_behaviour(base, tmp_path):
    hooks = [name for name in dir(base) if name.startswith("on_") and "transfer" not in name]
    hooks = [name for name in hooks if "_model_" not in name and name != "on_gpu"]
    no_op_hooks = {name: lambda *_, **__: None for name in [*hooks, "setup", "configure_callbacks"]}
    clipping = {"gradient_clip_val": 0.01} if base is pcaug.AdversarialModule else {}

    def run(cls, seed):
        torch.manual_seed(0)
        module = build_module(cls, transforms=[pcaug.Jitter()], **clipping)
        torch.manual_seed(seed)
        build_trainer(max_epochs=2).fit(module, build_shapes())
        return module

    cls = type("NoOpHooks", (base,), no_op_hooks)
    module, expected = run(cls, 1), run(base, 1)
    assert torch.equal(flatten_weights(module), flatten_weights(expected))
    assert module.trainer.callback_metrics == expected.trainer.callback_metrics
    assert not torch.equal(flatten_weights(run(cls, 2)), flatten_weights(module))
    module.trainer.save_checkpoint(tmp_path / "saved.ckpt", weights_only=True)
    components = {
        name: copy.deepcopy(component)
        for name, component in module.named_children()
        if "er" in name
    }
    components = {
        name: components[name] for name in components.keys() & {"classifier", "generator"}
    }
    assert cls.load_from_checkpoint(tmp_path / "saved.ckpt", **components).class_names[0] == "box"


def test_callbacks_and_checkpoint_entries_of_a_subclass_are_kept(base, tmp_path):
    class Subclass(base):
        def configure_callbacks(self):
            return rates

        def on_save_checkpoint(self, checkpoint):
            checkpoint["mine"] = 7

    rates = LearningRateRecorder()
    module = fit_seeded(lambda: build_module(Subclass))
    module.trainer.save_checkpoint(tmp_path / "saved.ckpt")
    assert (len(rates.history), torch.load(tmp_path / "saved.ckpt")["mine"]) == (4, 7)
    assert module.trainer.callbacks == [rates]


@pytest.mark.parametrize("base", AUTOMATIC_MODULES)
@pytest.mark.parametrize("own_loss", [False, True])
def test_a_training_step_from_augment_and_loss(base, own_loss):
    class Subclass(base):
        def training_step(self, batch, batch_idx):
            points, labels = self.augment(*self.unpack_batch(batch))
            return self.loss(self(points), labels)

        if own_loss:

            def loss(self, logits, target):
                return F.cross_entropy(logits, target)

    module = fit_seeded(lambda: build_module(Subclass))
    expected = fit_seeded(lambda: build_module(base))
    torch.testing.assert_close(flatten_weights(module)[-136:], flatten_weights(expected)[-136:])
    torch.testing.assert_close(get_training_loss(module), get_training_loss(expected))


def test_a_loss_module_replaces_the_method(base):
    class Subclass(base):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.loss = nn.CrossEntropyLoss(reduction="sum")

    assert get_training_loss(fit_seeded(lambda: build_module(Subclass))) > 4 * get_training_loss(
        fit_seeded(lambda: build_module(base))
    )


def test_validation_returns_its_logits_and_accepts_new_metrics(base):
    class Subclass(base):
        def validation_step(self, batch, batch_idx):
            out = super().validation_step(batch, batch_idx)
            is_correct = out["logits"].argmax(1) == out["labels"]
            self.log("val/mine", is_correct.float().mean())

        def configure_metrics(self, num_classes):
            top_k_accuracy = MulticlassAccuracy(num_classes, top_k=num_classes, average="micro")
            return super().configure_metrics(num_classes) | {"top": top_k_accuracy}

    module, passes = build_module(Subclass), []
    module.classifier.register_forward_hook(lambda *_: passes.append(1))
    scores = build_trainer().validate(module, build_loader(3), verbose=False)[0]
    assert (len(passes), scores["val/top"]) == (3, 1)
    assert scores["val/mine"] == pytest.approx(scores["val/accuracy"])


@pytest.mark.parametrize("saves", [False, True])
def test_hparams_are_the_settings_as_plain_data(base, saves, tmp_path):
    class Subclass(base):
        def __init__(self, gamma: float = 2.0, **kwargs):
            super().__init__(**kwargs)
            if saves:
                self.save_hyperparameters()
                assert self.hparams.gamma == 3

    module = build_module(Subclass, build_small_dgcnn(), gamma=3, optimizer=partial(SGD, lr=0.5))
    hparams = json.loads(json.dumps(module.hparams))
    assert (hparams["gamma"], hparams["classifier"]["init_args"]["k"]) == (3, 4)
    assert hparams["optimizer"]["init_args"] == {"lr": 0.5}
    build_trainer(logger=CSVLogger(tmp_path, "", "")).fit(module, build_loader(1))
    assert yaml.safe_load((tmp_path / "hparams.yaml").read_text()) == hparams


def test_declared_channels_reach_every_submodule_and_hook(base):
    class Subclass(base):
        def augment(self, points, labels):
            self.rotated = self.transforms(points)
            return super().augment(points, labels)

    def build(**options):
        if base is not pcaug.ClassificationModule:
            options["mixer"] = pcaug.PointMixup()
        if base is pcaug.AdversarialModule:
            options["generator"] = build_small_generator(drop=0)
        network = nn.Sequential(pcaug.PooledPointwise(6, 8))
        return build_module(Subclass, network, transforms=[pcaug.RotateUp()], votes=2, **options)

    module = fit_seeded(build, build_shapes(normals=True))
    assert module.data_channels[3:] == ["nx", "ny", "nz"]
    assert (
        module.trainer.test(module, build_shapes(normals=True), verbose=False)[0]["test/loss"] > 0
    )
    with pytest.raises(ValueError, match="trained on other channels"):
        module.trainer.test(module, build_shapes())
    red = F.pad(torch.ones(8, 24, 1), (0, 2))
    own = DataLoader([(torch.cat([torch.randn(24, 3), c], 1), 0) for c in red], 8)
    assert torch.equal(
        fit_seeded(partial(build, channels=list("xyzrgb")), own).rotated[..., 3:], red
    )
    with pytest.raises(ValueError, match="Name the channels"):
        fit_seeded(build, own)
    with pytest.raises(ValueError, match="but the points have 6"):
        fit_seeded(partial(build, channels=list("xyzi")), own)


def test_a_channels_first_network_that_returns_a_tuple(base):
    class ChannelsFirstNet(nn.Conv1d):
        def forward(self, x):
            return super().forward(x).amax(2), None

    with pytest.raises(RuntimeError, match=r"ChannelsFirst\(network\)"):
        fit_seeded(lambda: build_module(base, ChannelsFirstNet(3, 4, 1)))
    assert (
        get_training_loss(
            fit_seeded(lambda: build_module(base, pcaug.ChannelsFirst(ChannelsFirstNet(3, 4, 1))))
        )
        > 0
    )


def test_a_network_that_recomputes_its_activations(base):
    class Checkpointed(RegularisedNet):
        def forward(self, points):
            return checkpoint(super().forward, points, use_reentrant=False)

    checkpointed, baseline = (
        fit_seeded(lambda cls=cls: build_module(base, cls(4)), build_loader(1))
        for cls in (Checkpointed, RegularisedNet)
    )
    torch.testing.assert_close(flatten_weights(checkpointed), flatten_weights(baseline))


def test_class_weights_come_from_the_data(base):
    data, module = build_shapes(), build_module(base)
    baseline = build_trainer().test(module, data, verbose=False)[0]["test/loss"]
    data = type("Weighted", (type(data),), {"class_weights": [3.0] * 8})(**data.hparams)
    assert build_trainer().test(module, data, verbose=False)[0]["test/loss"] == pytest.approx(
        3 * baseline
    )


@pytest.mark.parametrize("name", ["prediction_with_mixing", "meet_data", "meet_split"])
def test_overriding_a_removed_hook_is_an_error(base, name):
    with pytest.raises(TypeError, match=f"defines {name}, which has been removed"):
        type("Subclass", (base,), {name: lambda self, *arguments: None})


def test_each_documented_hook_is_called_once_in_a_step():
    calls = []

    def record_calls(name):
        def hook(self, *arguments):
            calls.append(name)
            return getattr(pcaug.CutMixModule, name)(self, *arguments)

        return hook

    names = ["unpack_batch", "augment", "clouds", "saliency", "prediction", "forward", "loss"]
    module_class = type("Subclass", (pcaug.CutMixModule,), {n: record_calls(n) for n in names})
    build_trainer().fit(module_class(FirstPoint()), build_loader(1, classes=3))
    assert calls == names
