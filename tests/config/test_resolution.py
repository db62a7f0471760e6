"""`resolve_settings`: from ordered layers to settings with their origins."""

import copy

import pytest

from lightning_pcaug.config.names import flatten_config
from lightning_pcaug.config.resolution import Layer, Source, resolve_settings

MIXER = {"class_path": "pkg.CutMix", "init_args": {"p": 0.5, "mode": "knn"}}
PRESET = Layer(Source.PRESET, "cutmix", {"model": {"init_args": {"mixer": MIXER}}})


def create_flag(name, value):
    return Layer(Source.FLAG, name, {name: value})


def resolve_values(*layers):
    return dict(flatten_config(resolve_settings(layers).to_plain()))


def test_each_setting_has_the_last_layer_that_gave_it_as_its_origin():
    checkpoint = Layer(Source.CHECKPOINT, "checkpoint", {"model": {"votes": 1, "refocus": False}})
    file = Layer(Source.FILE, "mine.yaml", {"model": {"votes": 3}})
    flag = create_flag("model.init_args.mixer.init_args.p", "1")
    layers = [checkpoint, PRESET, file, flag]
    original_layers = copy.deepcopy(layers)
    settings = resolve_settings(layers)
    names = ["refocus", "mixer.mode", "votes", "mixer.p"]
    assert [settings.find(f"model.{name}").origin for name in names] == layers
    assert settings.find("model.label_smoothing") is None
    assert layers == original_layers


def test_another_path_of_the_same_class_keeps_its_arguments():
    values = resolve_values(PRESET, create_flag("model.mixer", "CutMix"))
    assert values == {"model.mixer": "CutMix", "model.mixer.p": 0.5, "model.mixer.mode": "knn"}


def test_a_preset_that_changes_a_class_resets_its_arguments():
    other = Layer(Source.PRESET, "other", {"model": {"mixer": {"class_path": "pkg.Other"}}})
    assert resolve_values(PRESET, other) == {"model.mixer": "pkg.Other"}


def test_null_removes_a_component_with_its_arguments():
    assert resolve_values(PRESET, create_flag("model.mixer", None)) == {"model.mixer": None}


@pytest.mark.parametrize("first", [["A"], "A"])
def test_a_nested_flag_applies_to_the_item_that_was_appended_last(first):
    flags = [("callbacks", first), ("callbacks+", "B"), ("callbacks.interval", "2")]
    settings = resolve_settings(create_flag(f"trainer.{name}", value) for name, value in flags)
    expected = ["A", {"class_path": "B", "init_args": {"interval": "2"}}]
    assert settings.find("trainer.callbacks").to_plain() == expected


def test_a_plain_mapping_is_replaced_whole_and_keeps_its_keys():
    layers = [create_flag("data.names", value) for value in ({1: "a"}, {2: "b", "x.y": "c"})]
    assert resolve_settings(layers).find("data.names").to_plain() == {2: "b", "x.y": "c"}
