"""A list has the same forms in every command."""

import pytest

from lightning_pcaug.cli.commands import prediction, study
from lightning_pcaug.cli.parser import parse_command_line
from lightning_pcaug.config.configuration import Configuration
from lightning_pcaug.config.errors import UsageError

FOLDER = ["--data=FolderDataModule", "--data.root=."]


def list_forms(*items):
    text = ",".join(map(str, items))
    return [list(map(str, items)), [text], [f"[{text}]"]]


def read_config(command, *arguments):
    return Configuration(command, parse_command_line(command, arguments), build=False).config


@pytest.mark.parametrize(
    ("name", "items"),
    [("drop", [50, 150]), ("drop", [50]), ("corruptions", ["jitter", "occlusion"])],
)
def test_robustness_and_study_take_the_same_forms(name, items):
    for words in list_forms(*items):
        assert read_config("robustness", f"--{name}", *words)[name] == items
        assert getattr(study._build_parser().parse([f"--{name}", *words]), name) == items


@pytest.mark.parametrize(
    ("name", "items"),
    [
        ("columns", ["x", "y", "z"]),
        ("features", ["intensity"]),
        ("ignore_label", [-1, 255]),
        ("target_column", ["height", "age"]),
    ],
)
def test_a_nested_setting_takes_every_form(name, items):
    for words in list_forms(*items):
        config = read_config("fit", *FOLDER, f"--data.{name}", *words)
        assert config["data"]["init_args"][name] == items


def test_a_path_may_follow_the_columns_of_predict():
    for words in [*list_forms("x", "y", "z")[1:], ["x, y, z"], ["x", "y", "z", "--up=z"]]:
        options = prediction._build_parser().parse(["--ckpt_path=c", "--columns", *words, "a.txt"])
        assert (options.columns, options.paths) == (["x", "y", "z"], ["a.txt"])


def test_commas_within_an_item_do_not_split_it():
    text = "noise: Jitter sigma=0.02,0.04"
    assert read_config("robustness", "--corruptions", text)["corruptions"] == [text]
    options = study._build_parser().parse(["--corruptions", text, "jitter", "--columns", "test, %"])
    assert (options.corruptions, options.columns) == ([text, "jitter"], ["test, %"])
    config = read_config("fit", *FOLDER, "--data.target_column", "height, m")
    assert config["data"]["init_args"]["target_column"] == "height, m"


def test_the_alternatives_of_a_study_take_every_form():
    for words in list_forms("none", "cutmix-k"):
        variants = study.parse_variants([], [words])
        assert [variant.name for variant in variants] == ["none", "cutmix-k"]


def test_a_list_may_be_empty_only_where_that_has_a_meaning():
    assert read_config("robustness", "--drop", "[]")["drop"] == []
    assert study._build_parser().parse(["--drop", "[]"]).drop == []
    with pytest.raises(UsageError, match="--seeds: expected at least one item"):
        study._build_parser().parse(["--seeds", "[]"])
