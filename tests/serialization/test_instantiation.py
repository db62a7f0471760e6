"""Opening a checkpoint imports and instantiates only what the user has named."""

import enum
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LearningRateMonitor
from torch import nn

import lightning_pcaug as pcaug
from lightning_pcaug.cli import main
from lightning_pcaug.serialization.instantiation import instantiate
from lightning_pcaug.serialization.metadata import METADATA_KEY
from tests.parts import build_narrow_generator
from tests.serialization.conftest import build_network, fit_and_save, load, rewrite, save, specify

MODULE_SOURCE = (
    "from torch import nn\nopen('imported', 'w').close()\nclass Layer(nn.Identity): ...\n"
)
FILE_WRITER = specify("logging.FileHandler", filename="written")


@pytest.fixture(autouse=True)
def _write_importable_modules(_use_empty_directory, tmp_path):
    Path("installed").mkdir()
    Path("installed/foreign.py").write_text(MODULE_SOURCE)
    Path("nearby.py").write_text(MODULE_SOURCE)
    sys.path += [str(tmp_path / "installed"), str(tmp_path)]
    yield
    for name in "foreign", "nearby":
        sys.modules.pop(name, None)


def save_with_transform(specification, save=save):
    path = save(pcaug.CutMixModule(build_network()))
    return rewrite(path, lambda c: c["hyper_parameters"].update(transforms=[specification]))


def assert_rejected(path):
    with pytest.raises(ValueError, match="pass trust=True"):
        load(path)
    with pytest.raises(SystemExit, match="--trust_checkpoint true"):
        main(["test", f"--ckpt_path={path}", "--data=SyntheticShapesDataModule"])
    assert not Path("imported").exists()
    assert not Path("written").exists()


@pytest.mark.parametrize(
    "specification",
    [
        FILE_WRITER,
        specify("foreign.Layer"),
        specify("nearby.Layer"),
        specify("nearby.Undefined"),
        specify("torch.nn.Linear", in_features=3, out_features=3, device=FILE_WRITER),
        specify("torch.nn.Linear", in_features=3, out_features=3, device=specify("torch.nn.ReLU")),
        {"class_path": "torch.nn.Identity", "dict_kwargs": {"any": [{"deep": FILE_WRITER}]}},
        specify("torch.fx.GraphModule"),
        specify("pytest.__main__"),
        specify("torch.optim.SGD"),
        specify("lightning_pcaug.__main__.Anything"),
        specify("lightning_pcaug.FrozenGenerator", checkpoint="other.ckpt"),
        specify("lightning_pcaug.Compose", transforms=["foreign.Layer"]),
        specify("tests.parts.Trainer"),
        specify("tests.parts.Wrapper", untyped=specify("torch.nn.ReLU")),
        specify("tests.parts.Wrapper", typed=specify("tests.parts.Wrapper", typed="foreign.Layer")),
        specify("tests.parts.Wrapper", typed=specify("lightning_pcaug.FolderDataModule", root=".")),
    ],
)
def test_other_classes_and_undeclared_types_are_rejected(specification):
    assert_rejected(save_with_transform(specification))


@pytest.mark.parametrize(
    "change",
    [
        lambda c: c[METADATA_KEY].update(module_class="nearby.Layer"),
        lambda c: c[METADATA_KEY].update(
            attribute_overrides={"classifier.head.1": {"component": specify("foreign.Layer")}}
        ),
        lambda c: c["hyper_parameters"].update(optimizer=specify("foreign.Layer")),
        lambda c: c["hyper_parameters"].update(mixer=specify("torch.nn.ReLU")),
    ],
)
def test_every_entry_that_names_a_class_is_validated(change):
    assert_rejected(rewrite(save(pcaug.CutMixModule(build_network())), change))


def test_the_generator_is_validated():
    path = save(pcaug.AdversarialModule(build_network(), build_narrow_generator()))
    rewrite(path, lambda c: c[METADATA_KEY].update(generator=specify("foreign.Layer")))
    with pytest.raises(ValueError, match="pass trust=True"):
        pcaug.FrozenGenerator(path)
    assert not Path("imported").exists()


class Recorder(nn.Identity):
    def __init__(self, untyped=None, text: str = "", activation: str | Callable = "relu"):
        super().__init__()
        self.arguments = [untyped, text, activation]


@pytest.mark.parametrize(
    "text", ["foreign.Layer", "pytest.main", '{"class\\x5fpath": "foreign.Layer"}', "[1]", "null"]
)
def test_a_string_stays_a_string(text):
    specification = specify(f"{__name__}.Recorder", untyped=text, text=text, activation=text)
    loaded = load(save_with_transform(specification))
    assert loaded.transforms.transforms[0].arguments == [text] * 3
    assert not Path("imported").exists()


def test_a_string_in_place_of_a_list_is_not_parsed():
    path = save_with_transform(
        specify("lightning_pcaug.Compose", transforms='[{"class_path": "foreign.Layer"}]')
    )
    with pytest.raises(ValueError, match="Cannot instantiate Compose"):
        load(path)
    assert not Path("imported").exists()


def activate(values):
    return values


def test_only_a_function_of_an_imported_user_module_is_admitted():
    assert instantiate(f"{__name__}.activate", Callable) is activate
    for path in "foreign.activate", "torch.load", "shutil.rmtree", "os.getcwd":
        with pytest.raises(ValueError, match="pass trust=True"):
            instantiate(path, Callable)


def test_trust_or_an_earlier_import_admits_a_class():
    inner = specify("tests.parts.Wrapper", typed=specify("torch.nn.ReLU"))
    steps = specify("lightning_pcaug.Compose", transforms=[specify("foreign.Layer"), inner])
    path = save_with_transform(steps, fit_and_save)
    for trust in True, False:
        loaded = load(path, trust=trust).transforms.transforms[0].transforms
        assert [type(step).__name__ for step in loaded] == ["Layer", "Wrapper"]
    for flag in "--trust_checkpoint=true", "--import=foreign":
        del sys.modules["foreign"]
        main(["test", f"--ckpt_path={path}", flag])
    assert len(list(Path().rglob("test.json"))) == 2


def test_callbacks_of_lightning_and_of_this_package_are_admitted():
    paths = ["lightning.pytorch.callbacks.LearningRateMonitor", "lightning_pcaug.WandbClouds"]
    callbacks = instantiate(list(map(specify, paths)), list[Callback] | Callback | None)
    assert list(map(type, callbacks)) == [LearningRateMonitor, pcaug.WandbClouds]


class Pooling(enum.Enum):
    MAX = 1


@dataclass
class Widths:
    hidden: tuple[int, ...]


@pytest.mark.parametrize(
    ("value", "declared_type", "expected"),
    [
        ("data", Path | None, Path("data")),
        ("data", str | Path, "data"),
        ("MAX", Pooling, Pooling.MAX),
        ("cosine", Literal["cosine"] | Callable, "cosine"),
        ([1, 2], tuple[int, int], (1, 2)),
        ([1, 2], Sequence[int], [1, 2]),
        ({"hidden": [4]}, Widths | None, Widths((4,))),
        ({"a": ["b"]}, dict[str, list[Path]], {"a": [Path("b")]}),
        (FILE_WRITER, dict[str, Any], FILE_WRITER),
        ("torch.optim.SGD", Callable[..., torch.optim.Optimizer], torch.optim.SGD),
        (specify("torch.nn.ReLU"), type[nn.Module], nn.ReLU),
    ],
)
def test_plain_data_is_converted_to_its_declared_type(value, declared_type, expected):
    assert instantiate(value, declared_type) == expected
