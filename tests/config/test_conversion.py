"""The arguments of a user's classes get their declared types, from flags and from checkpoints."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy

import lightning_pcaug
from tests.cli.conftest import TINY, TINY_NET, configure, run_fit


class Reduction(Enum):
    MEAN = 1
    SUM = 2


@dataclass
class Limits:
    low: float = 0.0
    high: float = 1.0


def cube(values):
    return values**3


def square(values):
    return values**2


class TypedModule(lightning_pcaug.ClassificationModule):
    def __init__(
        self,
        reduction: Reduction = Reduction.MEAN,
        limits: Limits | None = None,
        table_name: Path | None = None,
        activation: Callable = cube,
        size: tuple[int, int] = (1, 1),
        label: str = "",
        untyped=None,
        **kwargs,
    ):
        super().__init__(**kwargs)
        self.received = [reduction, limits, table_name, activation, size, label, untyped]


class OpenData(lightning_pcaug.SyntheticShapesDataModule):
    def __init__(self, **options):
        self.comment = options.pop("com" + "ment", None)  # no signature shows this name
        super().__init__(**options)


def test_values_have_their_declared_types_from_flags_a_config_and_a_checkpoint():
    flags = {
        "reduction": "SUM",
        "limits.high": "2",
        "table_name": "weights.csv",
        "activation": f"{__name__}.square",
        "size": "[2, 3]",
        "label": "007",
        "untyped": "0.5",
    }
    expected = [Reduction.SUM, Limits(0, 2), Path("weights.csv"), square, (2, 3), "007", 0.5]
    model = [f"--model={__name__}.TypedModule", *(f"--model.{k}={v}" for k, v in flags.items())]
    run = run_fit(flags=[TINY_NET, *model])
    for source in f"--config={run}/config.yaml", f"--ckpt_path={run}/checkpoints/last.ckpt":
        assert configure(source).module.received == expected


def test_a_flag_extends_a_checkpoints_list_whose_text_stays_text():
    run = run_fit(flags=[TINY_NET, f"--model={__name__}.TypedModule"])
    checkpoint = torch.load(run / "checkpoints/last.ckpt")
    checkpoint["hyper_parameters"]["untyped"] = ["{class_path: absent.Class}"]
    torch.save(checkpoint, "edited.ckpt")
    module = configure("--ckpt_path=edited.ckpt", "--model.untyped+=2").module
    assert module.received[-1] == ["{class_path: absent.Class}", 2]


def test_defaults_keep_their_types():
    module = configure(*TINY, TINY_NET, f"--model={__name__}.TypedModule").module
    assert module.received == [Reduction.MEAN, None, None, cube, (1, 1), "", None]


def test_dict_kwargs_reach_the_constructor():
    configuration = configure(f"--data={__name__}.OpenData", "--data.dict_kwargs.comment=first")
    assert configuration.datamodule.comment == "first"
    assert configuration.config["data"]["dict_kwargs"] == {"comment": "first"}


def test_text_is_a_class_or_a_value_as_the_type_allows():
    scheduler = ["--model.scheduler=StepLR", "--model.scheduler.step_size=2"]
    configuration = configure(*TINY, TINY_NET, *scheduler, "--trainer.strategy=DDPStrategy")
    assert configuration.module.scheduler.keywords["step_size"] == 2
    assert isinstance(configuration.trainer_arguments["strategy"], DDPStrategy)
    flags = [*scheduler, "--model.scheduler=cosine", "--trainer.strategy=ddp"]
    configuration = configure(*TINY, TINY_NET, *flags)
    assert configuration.module.scheduler == "cosine"
    assert configuration.trainer_arguments["strategy"] == "ddp"


def test_a_section_can_be_inline_yaml():
    data = "--data={class_path: SyntheticShapesDataModule, init_args: {num_points: 40}}"
    configuration = configure("--trainer={max_epochs: 7}", data, TINY_NET)
    assert configuration.trainer_arguments["max_epochs"] == 7
    assert configuration.datamodule.num_points == 40


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--model.mixer=RSMix"], "CutMixModule"),
        (["--config=cutmix-k", "--model.generator=SinPoint"], "AdversarialModule"),
        (["--config=sinpoint", "--model.mixer=RSMix"], "AdversarialModule"),
        (["--model.mixer=null", "--model=CutMixModule"], "CutMixModule"),
    ],
)
def test_a_component_selects_the_built_in_module_that_accepts_it(flags, expected):
    assert type(configure(*TINY, TINY_NET, *flags).module).__name__ == expected
