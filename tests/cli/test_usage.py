"""Help, usage errors, and how flags are read."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

import lightning_pcaug
from lightning_pcaug.cli import COMMANDS
from lightning_pcaug.cli.parser import parse_command_line
from lightning_pcaug.config.configuration import Configuration
from lightning_pcaug.config.names import get_class_name
from lightning_pcaug.config.options import COMMAND_OPTIONS
from tests.cli.conftest import STORED, TINY, capture_usage_error, configure, run_fit, run_pcaug

DOCS = Path(__file__).parents[2] / "docs"


class AmountDataModule(lightning_pcaug.SyntheticShapesDataModule):
    def __init__(self, amount: float | int = 0.5, **kwargs):
        super().__init__(**kwargs)
        self.amount = amount


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ckpt", "x.ckpt"], "no flag --ckpt; did you mean --ckpt_path?"),
        (["--max_epochs=3"], "did you mean --trainer.max_epochs?"),
        (["--lr=3"], "did you mean --model.optimizer.lr?"),
        (["--trainer.max_ep=3"], "did you mean --trainer.max_epochs?"),
        (["--data.num_point", "3"], "did you mean --data.num_points?"),
        (["--wandb.projet=x"], "did you mean --wandb.project?"),
        (["--config=cutmix-k", "--model.mixer.bet=3"], "did you mean --model.mixer.beta?"),
        (["--config=pointnet", "--model.optimizer.lrr=3"], "did you mean --model.optimizer.lr?"),
        ([f"--data={__name__}.AmountDataModule", "--data.amont=1"], "did you mean --data.amount?"),
        (["--config=cutmix-k", "--model.mixer.p=x"], "--model.mixer.p: expected float, got 'x'"),
        (["--config=cutmix-k", "--model.mixer=Absent"], "--model.mixer: "),
        (["--config=typo.yaml"], "no flag --trainer.max_epoch; did you mean --trainer.max_epochs?"),
        (["--data.num_point=3", "--data=ModelNet40DataModule"], "did you mean --data.num_points?"),
        (["--model.mixer=absent.Mixer"], "--model.mixer: cannot import absent.Mixer"),
        (["--config=cutmix-k", "--model.mixer=Jitter"], "subclass of Mixer"),
        (["--model=CutMixModule", "--model.mixer.p=1"], "pass --model.mixer CLASS"),
        (["--model.scheduler=StepLR"], "--model.scheduler.step_size is required"),
        (["--wandb=true"], "--wandb takes no value"),
        (["--import=absent"], "--import absent: No module named"),
        (["--trainer.max_epochs"], "expected one argument"),
        (["pointnet"], "'pointnet' follows no flag"),
        (["--ckpt_path=a", "--init_from=b"], "give one"),
    ],
)
def test_a_mistyped_flag_gets_one_line(arguments, message, capsys):
    Path("typo.yaml").write_text("trainer: {max_epoch: 3}")
    assert message in capture_usage_error(capsys, "fit", *TINY, *arguments)
    assert not Path("runs").exists()


def test_a_section_or_a_component_can_be_a_file():
    files = {
        "trainer.yaml": "max_epochs: 7",
        "model.yaml": "{class_path: CutMixModule, init_args: {votes: 3}}",
        "mixer.yaml": "{class_path: PointCutMix, init_args: {beta: 2}}",
        "callbacks.yaml": "[{class_path: LearningRateMonitor}]",
        "configs/data.yaml": "{class_path: SyntheticShapesDataModule, init_args: {num_points: 9}}",
        "configs/all.yaml": "data: data.yaml",
    }
    Path("configs").mkdir()
    for name, text in files.items():
        Path(name).write_text(text)
    flags = ["--trainer=trainer.yaml", "--model=model.yaml", "--model.mixer=mixer.yaml"]
    for data in "--data=configs/data.yaml", "--config=configs/all.yaml":
        built = configure(*flags, data, "--trainer.callbacks=callbacks.yaml", "--model.mixer.p=1")
        module, trainer = built.module, built.trainer_arguments
        assert (module.votes, module.mixer.beta, module.mixer.p) == (3, 2, 1)
        assert (trainer["max_epochs"], len(trainer["callbacks"])) == (7, 1)
        assert built.datamodule.num_points == 9


def test_a_boolean_flag_without_a_value_is_true():
    configuration = configure("--then_test", "--trust_checkpoint", *TINY)
    assert (configuration.config["then_test"], configuration.trust) == (True, True)


@pytest.mark.parametrize("name", ["ckpt_path", "init_from"])
@pytest.mark.parametrize("saved_value", ["null", "earlier.ckpt"])
def test_a_later_config_file_does_not_replace_the_checkpoint(name, saved_value):
    Path("config.yaml").write_text(f"{name}: {saved_value}")
    command_line = parse_command_line("fit", [f"--{name}=best.ckpt", "--config=config.yaml"])
    assert command_line.values[name] == "best.ckpt"


def test_a_run_directory_is_not_a_checkpoint():
    Path("run").mkdir()
    with pytest.raises(SystemExit, match=r"run is a directory.*checkpoints/best\.ckpt"):
        run_pcaug("test", "--ckpt_path=run")


@pytest.mark.parametrize(
    ("flags", "expected_names"),
    [
        (["--config=pointnet"], []),
        (["--config=cutmix-k"], []),
        (["--config=pointnet", "--config=conventional"], ["ScaleAndShift"]),
        (["--config=pointnet", "--model.transforms+=Jitter"], ["Jitter"]),
    ],
)
def test_the_regression_task_drops_the_transforms_of_a_classifier_preset(flags, expected_names):
    command_line = parse_command_line("fit", [*flags, "--model.task=Regression"])
    model = Configuration("fit", command_line, build=False).config["model"]
    names = [get_class_name(step["class_path"]) for step in model["init_args"]["transforms"]]
    assert names == expected_names


def test_help_and_compare_do_not_import_torch():
    lines = [[command, "--help"] for command in COMMANDS]
    lines += [["fit", "--nmae=1"], ["study", "--vary", "cutmix"], ["compare", str(STORED)]]
    script = f"""
import sys
from lightning_pcaug.cli import main
for line in {lines}:
    try:
        main(line)
    except SystemExit:
        pass
    assert not {{"torch", "lightning"}} & set(sys.modules), line
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.count("usage: pcaug") == len(COMMANDS)
    assert Path("comparison.png").is_file()


def test_the_traceback_of_an_error_is_shown_on_request(monkeypatch):
    arguments = ["fit", *TINY, "--config=cutmix-k", "--model.mixer.p=2"]
    with pytest.raises(SystemExit, match="p must be between 0 and 1"):
        run_pcaug(*arguments)
    monkeypatch.setenv("PCAUG_TRACEBACK", "1")
    with pytest.raises(ValueError, match="p must be between 0 and 1"):
        run_pcaug(*arguments)


@pytest.mark.parametrize("command", [*COMMAND_OPTIONS, "study", "compare"])
def test_every_flag_is_in_the_manual(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_pcaug(command, "--help")
    own = set(re.findall(r"(?m)^  (?:-c X, )?(--\w+) ", capsys.readouterr().out))
    manual = "".join(page.read_text() for page in DOCS.glob("*.md"))
    assert own
    assert [flag for flag in own if not re.search(rf"{flag}\b", manual)] == []


@pytest.mark.parametrize(
    ("flag", "shown"),
    [
        ("--model.help=lightning_pcaug.CutMixModule", "--model.votes"),
        ("--model.mixer.help=PointCutMix", "--model.mixer.beta"),
        ("--trainer.help", "--trainer.max_epochs"),
    ],
)
def test_class_help_lists_its_flags(flag, shown, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_pcaug("fit", *flag.split("="))
    text = capsys.readouterr().out.replace(".init_args", "")
    assert shown in text
    assert "torch.nn.Tanh" not in text


def test_the_printed_config_repeats_the_command(capsys):
    with pytest.raises(SystemExit, match="0"):
        run_pcaug("fit", "--print_config", "--config=cutmix-k", *TINY, "--trainer.max_steps", "-1")
    Path("printed.yaml").write_text(capsys.readouterr().out)
    first, second = (
        configure(*given, "--name=x").config
        for given in (["--config=cutmix-k", *TINY], ["--config=printed.yaml"])
    )
    assert first == second


@pytest.mark.parametrize("text", ["1", "1.0"])
def test_one_batch_is_not_all_batches(text):
    names = ["overfit_batches", "val_check_interval"]
    names += [f"limit_{stage}_batches" for stage in ("train", "val", "test", "predict")]
    given = [f"--data={__name__}.AmountDataModule", f"--data.amount={text}"]
    first = configure(*given, *(f"--trainer.{name}={text}" for name in names))
    Path("saved.yaml").write_text(yaml.safe_dump(first.config))
    for each in first, configure("--config=saved.yaml"):
        values = [each.datamodule.amount, *(each.trainer_arguments[name] for name in names)]
        assert set(map(repr, values)) == {text}


def test_a_limit_of_one_batch_trains_one():
    run = run_fit(
        flags=["--model.classifier=tests.parts.TinyNet", "--trainer.limit_train_batches=1"]
    )
    assert torch.load(run / "checkpoints/last.ckpt")["global_step"] == 1
