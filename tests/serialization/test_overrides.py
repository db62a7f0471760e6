"""A checkpoint restores components as they were when it was saved, or requires them by name."""

import copy
import gc
import random
import warnings
import weakref
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins import TorchSyncBatchNorm
from torch import nn

import lightning_pcaug as pcaug
from lightning_pcaug.serialization.metadata import METADATA_KEY
from tests import parts
from tests.parts import TinyNet, build_narrow_generator, build_shapes, build_trainer
from tests.serialization.conftest import (
    assert_same_weights,
    build_network,
    fit_and_save,
    load,
    save,
)

MODULE_CLASSES = [pcaug.CutMixModule, parts.DoubledLoss]
CHANGES = {
    "mixer": lambda m: setattr(m, "mixer", pcaug.RSMix(beta=2)),
    "no mixer": lambda m: setattr(m, "mixer", None),
    "mixer.p": lambda m: setattr(m.mixer, "p", 0.9),
    "mixer.mode": lambda m: setattr(m.mixer, "mode", "saliency"),
    "layer.k": lambda m: setattr(m.classifier.edges[1], "k", 5),
    "unused k": lambda m: setattr(m.classifier, "k", 5),
    "dropout": lambda m: setattr(m.classifier.head[1], "p", 0.1),
    "norm.eps": lambda m: setattr(m.classifier.embedding.norm, "eps", 0.5),
    "last layer": lambda m: m.classifier.head.__setitem__(-1, nn.Linear(8, 11, bias=False)),
    "added layer": lambda m: m.classifier.head.append(nn.LeakyReLU(0.3)),
    "network": lambda m: setattr(m, "classifier", build_network(widths=[6])),
    "transforms": lambda m: setattr(m, "transforms", [pcaug.Shift(0.3), pcaug.RotateUp()]),
    "up_axis": lambda m: setattr(m, "transforms", pcaug.Compose([pcaug.Shift()], up_axis="z")),
    "composed steps": lambda m: setattr(m.transforms, "transforms", [pcaug.Shift(0.3)]),
    "transform.sigma": lambda m: setattr(m.transforms.transforms[0], "sigma", 0.5),
    "label_smoothing": lambda m: setattr(m, "label_smoothing", 0.3),
    "lr": lambda m: setattr(m, "lr", 0.02),
}


def get_layout(module):
    """Return the class and the public scalars of each submodule."""
    return {
        path: (type(submodule), {n: v for n, v in vars(submodule).items() if is_setting(n, v)})
        for path, submodule in module.named_modules()
    }


def is_setting(name, value):
    return name[0] != "_" and name != "training" and isinstance(value, int | float | str)


def assert_same_logits(loaded, module):
    points = torch.randn(3, 24, 3)
    assert torch.equal(loaded.eval()(points), module.eval()(points))


def assert_same_module(loaded, module):
    assert get_layout(loaded) == get_layout(module)
    assert_same_weights(loaded, module)
    assert_same_logits(loaded, module)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("cls", MODULE_CLASSES)
def test_a_changed_module_is_restored(cls, change):
    module = cls(classifier=build_network(), transforms=[pcaug.Jitter()])
    CHANGES[change](module)
    loaded = load(save(module))
    assert_same_module(loaded, module)
    assert_same_module(load(save(loaded, weights_only=True)), module)


@pytest.mark.parametrize(
    "build",
    [
        lambda: pcaug.ClassificationModule(build_network(), [pcaug.PointWOLF()], clean_finish=0.5),
        lambda: pcaug.CutMixModule(build_network(), pcaug.PointMixup(), mix_depth=1),
        lambda: pcaug.AdversarialModule(build_network(), build_narrow_generator()),
        lambda: pcaug.AdaptPointModule(
            build_network(), pcaug.AdaptPointGenerator(4, 4), pcaug.Discriminator((8, 8), (8, 4))
        ),
    ],
)
def test_training_alone_overrides_nothing(build):
    assert torch.load(fit_and_save(build()))[METADATA_KEY]["attribute_overrides"] == {}


def test_changes_before_construction_and_inside_a_replacement_are_restored():
    network = build_network()
    network.edges[0].k = 3
    module = pcaug.AdversarialModule(pcaug.ChannelsFirst(TinyNet(8)), build_narrow_generator())
    module.classifier, module.generator = network, build_narrow_generator(noise=0.3)
    module.generator.local[0].slope = 0.5
    module.optimizer = partial(torch.optim.SGD, lr=0.01)
    loaded = load(path := fit_and_save(module))
    assert_same_module(loaded, module)
    assert list(map(type, loaded.configure_optimizers()[0])) == [torch.optim.SGD, torch.optim.Adam]
    assert get_layout(pcaug.FrozenGenerator(path).generator) == get_layout(module.generator)


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.head.__setitem__(-1, nn.Sequential(nn.Tanh(), nn.Linear(8, 8))),
        lambda net: net.head.__setitem__(1, nn.Tanh()),  # the same weights, another network
        lambda net: net.head.__delitem__(-1),
        lambda net: net.head.register_forward_hook(lambda _, __, output: -output),
        lambda net: setattr(net, "forward", lambda x: pcaug.DGCNN.forward(net, -x)),
        lambda net: nn.utils.parametrizations.weight_norm(net.head[-1]),
    ],
)
@pytest.mark.parametrize("cls", MODULE_CLASSES)
def test_a_network_with_an_unserializable_change_is_required(cls, change):
    def build_changed_network():
        change(network := build_network())
        return network

    path = save(module := cls(classifier=build_changed_network()))
    with pytest.raises(ValueError, match=r"classifier=\.\.\."):
        load(path)
    assert_same_logits(load(path, classifier=build_changed_network()), module)


def test_a_forward_hook_from_a_callback_does_not_prevent_loading():
    class ActivationLogger(Callback):
        def setup(self, trainer, module, stage):
            self.trainer, self.norms = trainer, []
            module.classifier.head.register_forward_hook(self.record_norm)

        def record_norm(self, layer, inputs, output):
            self.norms.append(output.norm().item())

    module = pcaug.CutMixModule(build_network())
    path = fit_and_save(module, callbacks=ActivationLogger())
    with pytest.warns(UserWarning, match=r"classifier\.head, had forward hooks"):
        assert_same_logits(load(path), module)
    path = fit_and_save(module)  # The hook is still registered when this run starts.
    with pytest.warns(UserWarning, match=r"classifier\.head, had forward hooks"):
        assert_same_logits(load(path), module)


def add_negating_hook(network):
    network.head.register_forward_hook(lambda _, __, output: -output)
    return network


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("save_module", [save, fit_and_save])
def test_a_network_with_a_hook_added_outside_a_run_is_required(save_module, has_run):
    module = pcaug.CutMixModule(build_network())
    if has_run:
        build_trainer(limit_val_batches=1).validate(module, build_shapes(), verbose=False)
    add_negating_hook(module.classifier)
    path = save_module(module)
    with pytest.raises(ValueError, match=r"classifier=\.\.\."):
        load(path)
    assert_same_logits(load(path, classifier=add_negating_hook(build_network())), module)


@pytest.mark.filterwarnings("ignore:.*had forward hooks")
@pytest.mark.parametrize("is_added_by_callback", [False, True])
def test_a_checkpoint_written_during_a_run_distinguishes_hooks(is_added_by_callback):
    class Saver(Callback):
        def setup(self, trainer, module, stage):
            if is_added_by_callback:
                add_negating_hook(module.classifier)

        def on_train_epoch_end(self, trainer, module):
            trainer.save_checkpoint("during.ckpt")

    module = pcaug.CutMixModule(build_network())
    if not is_added_by_callback:
        add_negating_hook(module.classifier)
    fit_and_save(module, callbacks=Saver())
    error = pytest.raises(ValueError, match=r"classifier=\.\.\.")
    with nullcontext() if is_added_by_callback else error:
        load("during.ckpt")


def test_a_network_assigned_during_a_run_keeps_its_hook():
    class Replacer(Callback):
        def setup(self, trainer, module, stage):
            module.classifier = add_negating_hook(build_network())

    path = fit_and_save(pcaug.CutMixModule(build_network()), callbacks=Replacer())
    with pytest.raises(ValueError, match=r"classifier=\.\.\."):
        load(path)


def test_a_hook_that_the_constructor_adds_needs_no_argument():
    class Negating(pcaug.CutMixModule):
        def __init__(self, classifier, **kwargs):
            super().__init__(classifier, **kwargs)
            add_negating_hook(self.classifier)

    module = Negating(build_network())
    assert_same_logits(Negating.load_from_checkpoint(fit_and_save(module)), module)


def test_a_hook_on_the_module_itself_is_reported():
    module = pcaug.CutMixModule(build_network())
    module.register_forward_hook(lambda _, __, output: -output)
    with pytest.warns(UserWarning, match="the root, had forward hooks"):
        load(save(module))


@pytest.mark.filterwarnings("ignore:.*had forward hooks")
def test_synchronised_norms_and_wandb_hooks_do_not_prevent_loading(tmp_path):
    module = pcaug.CutMixModule(build_network())
    module.classifier.embedding.norm.eps = 0.5
    module.classifier.edges.requires_grad_(False)
    with pytest.importorskip("wandb").init(dir=tmp_path, mode="offline") as run:
        run.watch(module, log="all", log_graph=True)
        for convert in TorchSyncBatchNorm().apply, TorchSyncBatchNorm().revert:
            network = load(save(convert(module))).classifier
            assert network.embedding.norm.eps == 0.5
            assert [next(c.parameters()).requires_grad for c in network.children()] == [0, 1, 1]
        watched, hooked = (pcaug.CutMixModule(build_network()) for _ in range(2))
        add_negating_hook(hooked.classifier)
        for module in watched, hooked:
            run.watch(module.classifier, log="all")
            fit_and_save(module)
    assert load(save(watched))  # also after the W&B run has finished
    with pytest.raises(ValueError, match=r"classifier=\.\.\."):
        load(save(hooked))


@pytest.mark.parametrize("cls", MODULE_CLASSES)
@pytest.mark.parametrize("is_trained", [False, True])
def test_a_replaced_network_is_freed(cls, is_trained):
    module = cls(classifier=TinyNet(8))
    if is_trained:
        save(module)
    reference = weakref.ref(module.classifier)
    module.classifier = build_network()
    gc.collect()
    assert reference() is None


def test_a_network_replaced_inside_a_component_is_freed():
    wrapper = pcaug.ChannelsFirst(TinyNet(8))
    reference = weakref.ref(wrapper.network)
    wrapper.network = TinyNet(8)
    gc.collect()
    assert reference() is None


def test_the_arguments_of_a_mixin_are_recorded():
    class Mixin:
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    cls = type("Mine", (Mixin, pcaug.CutMixModule), {})
    module = cls(build_network(), votes=2)
    module.mixer = pcaug.RSMix()
    assert module.hparams.votes == 2
    assert_same_module(cls.load_from_checkpoint(save(module)), module)


class OwnHead(pcaug.CutMixModule):
    def __init__(self, classifier, **kwargs):
        super().__init__(classifier, **kwargs)
        self.classifier.head = nn.Sequential(nn.Tanh(), nn.Linear(16, 8))


class Wrapping(pcaug.CutMixModule):
    def __init__(self, classifier, **kwargs):
        super().__init__(classifier, **kwargs)
        self.classifier = nn.Sequential(self.classifier, nn.Tanh())


class Converting(pcaug.CutMixModule):
    def __init__(self, classifier, **kwargs):
        super().__init__(classifier, **kwargs)
        self.classifier = nn.Sequential(copy.deepcopy(classifier), nn.Tanh())


class Transposing(pcaug.CutMixModule):
    """Its conversion gives a network that has a specification, and must not be applied twice."""

    def __init__(self, classifier, **kwargs):
        super().__init__(classifier, **kwargs)
        self.classifier = pcaug.ChannelsFirst(copy.deepcopy(classifier))

    def forward(self, points):
        return self.classifier(points.mT)


@pytest.mark.parametrize("cls", [OwnHead, Wrapping, Converting, Transposing])
def test_changes_by_the_constructor_need_no_argument(cls):
    module = cls(build_network())
    assert_same_module(load(save(module)), module)


def test_saving_does_not_let_the_constructor_change_a_user_network():
    module = OwnHead(TinyNet(8))
    head = module.classifier.head
    module.classifier.activations = head(torch.ones(16))  # `deepcopy` rejects such a tensor
    module.votes = 3
    loaded = load(save(module), classifier=TinyNet(8))
    assert module.classifier.head is head
    assert_same_module(loaded, module)


def test_the_reference_is_built_once_and_draws_no_random_numbers():
    constructions = []

    class Subclass(pcaug.CutMixModule):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            constructions.append((torch.rand(1), np.random.rand(), random.random()))  # noqa: NPY002

    def get_random_state():
        numpy_state = np.random.get_state()  # noqa: NPY002
        return torch.get_rng_state().tolist(), numpy_state[2], random.getstate()

    module = Subclass(classifier=build_network())
    expected = get_random_state()
    for probability in 0.1, 0.2, 0.3:
        module.mixer.p = probability
        save(module)
    assert (len(constructions), get_random_state()) == (2, expected)


@pytest.mark.parametrize("is_tracked", [False, True])
def test_a_constructor_that_cannot_run_twice_does_not_prevent_saving(is_tracked):
    class Subclass(pcaug.CutMixModule):
        tracks_attribute_overrides = is_tracked

        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            Path("output").mkdir()

    module = Subclass(classifier=build_network())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        save(module)
        path = save(module)
    assert sum("FileExistsError" in str(warning.message) for warning in caught) == is_tracked
    Path("output").rmdir()
    assert_same_logits(Subclass.load_from_checkpoint(path), module)


def test_a_replaced_submodule_that_is_not_an_argument_is_required_by_name():
    module = parts.SelfContained()
    module.classifier = TinyNet(8, width=5)
    with pytest.raises(ValueError, match=r"classifier=\.\.\."):
        load(path := save(module))
    assert_same_module(load(path, classifier=TinyNet(8, width=5)), module)


def test_an_unserializable_transform_is_required_only_for_training():
    module = parts.DoubledLoss(classifier=build_network())
    module.transforms = [torch.neg]
    loaded = load(save(module))
    assert build_trainer().test(loaded, build_shapes(), verbose=False)[0]["test/loss"] > 0
    with pytest.raises(ValueError, match=r"transforms=\.\.\."):
        build_trainer().fit(loaded, build_shapes())


def test_an_argument_on_loading_takes_priority_over_an_override():
    module = parts.DoubledLoss(classifier=build_network())
    module.factor, module.votes, module.mixer.p = 5, 3, 0.9
    path = save(module)
    loaded = load(path, factor=7, votes=2, mixer=pcaug.RSMix())
    assert (loaded.factor, loaded.votes, loaded.mixer.p) == (7, 2, 0.5)
    assert (load(path).factor, load(path).votes) == (5, 3)


def test_a_change_to_hparams_is_saved():
    module = parts.DoubledLoss(classifier=build_network())
    module.hparams.factor = 9.0
    assert load(save(module)).hparams.factor == 9
