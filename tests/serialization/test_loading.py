"""`load_from_checkpoint`, `load_module` and `FrozenGenerator`."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import lightning_pcaug as pcaug
from lightning_pcaug.serialization.loading import load_module
from lightning_pcaug.serialization.metadata import METADATA_KEY
from tests import parts
from tests.parts import TinyGenerator, TinyNet, build_narrow_generator, build_shapes, build_trainer
from tests.serialization.conftest import (
    assert_same_weights,
    build_network,
    fit_and_save,
    load,
    rewrite,
    save,
    specify,
)


def test_built_in_components_load_without_arguments():
    module = pcaug.AdversarialModule(
        build_network(),
        build_narrow_generator(noise=0.5),
        pcaug.PointCutMix("random", p=0.3),
        transforms=[pcaug.Compose([pcaug.Jitter(0.02)]), pcaug.RotateUp()],
        optimizer=partial(torch.optim.SGD, lr=0.01, momentum=0.5),
        scheduler=partial(torch.optim.lr_scheduler.StepLR, step_size=3),
    )
    path = fit_and_save(module, data := build_shapes())
    loaded = load(path)
    assert type(loaded) is pcaug.AdversarialModule
    assert_same_weights(loaded, module)
    assert (loaded.mixer.mode, loaded.mixer.p, loaded.generator.noise) == ("random", 0.3, 0.5)
    assert loaded.transforms.transforms[0].transforms[0].sigma == 0.02
    assert (loaded.class_names, loaded.preprocessing) == (data.class_names, data.preprocessing)
    assert loaded.configure_optimizers()[0][0].defaults["momentum"] == 0.5
    assert torch.load(path, weights_only=True)[METADATA_KEY]["format_version"] == 4
    reloaded = load(save(loaded, "again.ckpt"))
    assert reloaded.configure_optimizers()[1][0]["scheduler"].step_size == 3


def test_a_user_network_is_required_by_name():
    path = save(module := parts.DoubledLoss(3.0, classifier=TinyNet(8)))
    with pytest.raises(ValueError, match=r"load_from_checkpoint\(path, classifier=\.\.\.\)"):
        pcaug.CutMixModule.load_from_checkpoint(path)
    loaded = pcaug.CutMixModule.load_from_checkpoint(path, classifier=TinyNet(8))
    assert (type(loaded), loaded.factor) == (parts.DoubledLoss, 3.0)
    assert_same_weights(loaded, module)


def test_a_lambda_is_required_only_for_training():
    module = pcaug.CutMixModule(build_network(), optimizer=lambda p: torch.optim.SGD(p, 0.1))
    loaded = load(save(module))
    assert build_trainer().test(loaded, build_shapes(), verbose=False)[0]["test/loss"] > 0
    with pytest.raises(ValueError, match=r"optimizer=\.\.\."):
        build_trainer().fit(loaded, build_shapes())


def test_a_local_class_loads_through_itself():
    class Local(pcaug.ClassificationModule):
        pass

    path = save(Local(TinyNet(8)))
    assert type(Local.load_from_checkpoint(path, classifier=TinyNet(8))) is Local
    with pytest.raises(ValueError, match="call load_from_checkpoint on that class"):
        load(path, classifier=TinyNet(8))


def test_a_subclass_with_the_name_of_a_built_in_module_loads_as_itself():
    path = save(parts.CutMixModule(build_network()))
    for cls in pcaug.ClassificationModule, pcaug.CutMixModule, parts.CutMixModule:
        assert type(cls.load_from_checkpoint(path)) is parts.CutMixModule


def test_the_keywords_of_lightning_are_accepted():
    path = save(pcaug.CutMixModule(build_network()))
    defaults = dict.fromkeys(["map_location", "hparams_file", "strict", "weights_only"])
    assert load(path, **defaults).votes == 1
    Path("hparams.yaml").write_text("votes: 3")
    assert load(path, hparams_file="hparams.yaml").votes == 3


def test_data_with_other_classes_is_an_error():
    class Renamed(pcaug.SyntheticShapesDataModule):
        class_names = tuple("abcdefgh")

    path = fit_and_save(pcaug.ClassificationModule(TinyNet(8)))
    data = Renamed(train_per_class=5, test_per_class=1, num_points=24)
    for run in build_trainer().test, build_trainer().validate, build_trainer(max_epochs=2).fit:
        with pytest.raises(ValueError, match="trained on other classes"):
            run(pcaug.ClassificationModule(TinyNet(8)), datamodule=data, ckpt_path=path)


def test_a_new_fit_on_other_data_resets_the_preprocessing():
    module = pcaug.ClassificationModule(TinyNet(8))
    fit_and_save(module)
    build_trainer().fit(module, parts.BareData())
    assert module.preprocessing is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.pop(METADATA_KEY), "not written by a lightning_pcaug module"),
        (lambda c: c[METADATA_KEY].update(format_version=99), "upgrade lightning_pcaug"),
        (lambda c: c[METADATA_KEY].pop("class_names"), "lacks class_names"),
        (lambda c: c.pop("hyper_parameters"), "lacks hyper_parameters"),
        (lambda c: c["hyper_parameters"].pop("classifier"), "lacks the argument classifier"),
        (lambda c: c["state_dict"].popitem(), "weights do not fit"),
    ],
)
def test_an_invalid_checkpoint_is_an_error(change, message):
    path = rewrite(save(pcaug.ClassificationModule(build_network())), change)
    with pytest.raises(ValueError, match=message):
        load(path)


@pytest.mark.parametrize("name", ["transforms", "mixer", "generator", "optimizer"])
@pytest.mark.parametrize("trust", [False, True])
def test_inference_does_not_need_the_source_of_a_training_component(name, trust):
    module = pcaug.AdversarialModule(build_network(), build_narrow_generator()).eval()
    value = [specify("deleted.Component")] if name == "transforms" else specify("deleted.Component")
    path = rewrite(save(module), lambda c: c["hyper_parameters"].update({name: value}))
    with pytest.raises(ValueError, match=r"deleted\.Component"):
        load(path, trust=trust)
    points = torch.randn(2, 24, 3)
    loaded = load_module(path, trust=trust, for_inference=True).eval()
    assert torch.equal(loaded(points), module(points))
    assert "deleted" not in sys.modules


def test_inference_does_not_need_a_generator_from_python():
    module = pcaug.AdversarialModule(build_network(), TinyGenerator())
    assert_same_weights(load_module(save(module), for_inference=True).classifier, module.classifier)


def test_a_trained_generator_becomes_a_transform():
    trained = pcaug.AdversarialModule(TinyNet(8), build_narrow_generator(drop=0))
    path = fit_and_save(trained)
    frozen, points = pcaug.FrozenGenerator(path), torch.randn(2, 30, 3)
    assert not torch.allclose(frozen(points), points)
    second_path = fit_and_save(pcaug.ClassificationModule(TinyNet(8), [frozen]), path="second.ckpt")
    Path(path).unlink()
    loaded = load(second_path, classifier=TinyNet(8))
    assert_same_weights(loaded.transforms.transforms[0].generator, trained.generator)
    with pytest.raises(ValueError, match="holds no generator"):
        pcaug.FrozenGenerator(second_path)


def test_a_user_generator_is_required_by_name():
    path = save(trained := pcaug.AdversarialModule(TinyNet(8), TinyGenerator()))
    with pytest.raises(ValueError, match="pass generator="):
        pcaug.FrozenGenerator(path)
    assert_same_weights(pcaug.FrozenGenerator(path, TinyGenerator()).generator, trained.generator)


def test_a_generator_that_a_subclass_builds_and_changes_is_frozen_as_saved():
    class Local(parts.OwnGenerator):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.generator.noise = 0.7

    module = Local(classifier=TinyNet(8))
    frozen = pcaug.FrozenGenerator(save(module))
    assert (frozen.generator.matrix_bound, frozen.generator.noise) == (0.9, 0.7)
    points = torch.randn(2, 30, 3)
    expected = module.generator.eval()(points, torch.Generator().manual_seed(0))
    assert torch.equal(frozen(points, torch.Generator().manual_seed(0)), expected)
