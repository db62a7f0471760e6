"""The library's modules under a stock `LightningCLI`."""

import sys
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

import lightning_pcaug
from lightning_pcaug import ClassificationModule, CutMixModule, SyntheticShapesDataModule
from lightning_pcaug.config.lightning_cli import PresetParser
from tests.cli.conftest import TINY

FLAGS = [flag for flag in TINY if flag.startswith(("--data.", "--trainer."))]
NETWORK = ["--model.classifier=tests.parts.TinyNet", "--model.classifier.num_classes=8"]


@pytest.fixture(autouse=True)
def _clear_argv(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["main.py"])


def run_cli(command, *flags, module_class=CutMixModule, **options):
    return LightningCLI(
        module_class,
        SyntheticShapesDataModule,
        args=[*command.split(), *FLAGS, *flags],
        auto_configure_optimizers=False,
        **options,
    )


def find_checkpoint():
    (path,) = Path().rglob("*.ckpt")
    return path


@pytest.mark.parametrize("is_subclass_mode", [False, True])
def test_a_checkpoint_loads_unaided_and_is_tested(is_subclass_mode):
    flags = ["--model=lightning_pcaug.CutMixModule", *NETWORK] if is_subclass_mode else NETWORK
    run_cli("fit", *flags, "--model.optimizer=SGD", subclass_mode_model=is_subclass_mode)
    module = ClassificationModule.load_from_checkpoint(path := find_checkpoint())
    assert type(module.configure_optimizers()["optimizer"]) is torch.optim.SGD
    cli = run_cli("test", *flags, f"--ckpt_path={path}", subclass_mode_model=is_subclass_mode)
    assert cli.trainer.callback_metrics["test/loss"] > 0


def test_the_logged_hyperparameters_have_each_class_with_its_arguments():
    flags = ["--model.classifier.width=5", "--model.optimizer=SGD", "--model.optimizer.lr=0.25"]
    cli = run_cli("fit", *NETWORK, *flags)
    logged = yaml.safe_load(Path(cli.trainer.log_dir, "hparams.yaml").read_text())
    assert logged["classifier"]["class_path"] == "tests.parts.TinyNet"
    assert logged["classifier"]["init_args"]["width"] == 5
    assert logged["optimizer"]["class_path"].endswith(".SGD")
    assert logged["optimizer"]["init_args"]["lr"] == 0.25


@pytest.mark.parametrize("is_subclass_mode", [False, True])
def test_flags_override_a_checkpoint_which_supplies_the_rest(is_subclass_mode):
    options = {"parser_class": PresetParser, "subclass_mode_model": is_subclass_mode}
    common = ["--config=cutmix-r", *NETWORK]
    run_cli("fit", *common, "--model.classifier.width=5", "--model.mixer.beta=3", **options)
    common.append(f"--ckpt_path={find_checkpoint()}")
    assert run_cli("test", *common, "--model.votes=10", **options).model.votes == 10
    cli = run_cli("fit", *common, "--model.mixer.p=1", "--trainer.max_epochs=2", **options)
    mixer = cli.model.mixer
    assert (mixer.mode, mixer.p, mixer.beta, cli.trainer.global_step) == ("random", 1, 3, 4)


@pytest.mark.parametrize("is_subclass_mode", [False, True])
def test_a_checkpoint_imports_only_what_the_user_names(is_subclass_mode, capsys, monkeypatch):
    options = {"parser_class": PresetParser, "subclass_mode_model": is_subclass_mode}
    flags = ["--config=none", *NETWORK]
    run_cli("fit", *flags, **options)
    checkpoint = torch.load(find_checkpoint())
    checkpoint["hyper_parameters"]["mixer"] = {"class_path": "my_script.Mixer"}
    torch.save(checkpoint, "theirs.ckpt")
    Path("my_script.py").write_text(
        "import lightning_pcaug\nclass Mixer(lightning_pcaug.RSMix): pass"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(SystemExit, match="2"):
        run_cli("test", *flags, "--ckpt_path=theirs.ckpt", **options)
    assert "--import" in capsys.readouterr().err
    assert "my_script" not in sys.modules
    cli = run_cli("test", *flags, "--ckpt_path=theirs.ckpt", "--import=my_script", **options)
    assert isinstance(cli.model.mixer, sys.modules.pop("my_script").Mixer)


def test_flags_that_lightning_replaces_by_the_checkpoints_values_are_reported():
    run_cli("fit", *NETWORK)
    with pytest.warns(UserWarning, match="PresetParser"):
        run_cli("test", *NETWORK, f"--ckpt_path={find_checkpoint()}", "--model.votes=10")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [([], "CutMixModule"), (["--model", "tests.parts.DoubledLoss"], "DoubledLoss")],
)
def test_presets_stack_below_flags_and_keep_the_users_class(flags, expected):
    flags = [*flags, "--model.mixer.p=1", "-c", "cutmix-k", "--config", "dgcnn-small"]
    options = {"parser_class": PresetParser, "subclass_mode_model": True, "run": False}
    cli = run_cli("", *flags, "--config=paper", module_class=ClassificationModule, **options)
    assert type(cli.model).__name__ == expected
    assert isinstance(cli.model.classifier, lightning_pcaug.DGCNN)
    assert (cli.model.mixer.mode, cli.model.mixer.p, cli.datamodule.batch_size) == ("knn", 1, 8)


def test_a_preset_keeps_the_class_of_a_checkpoint():
    options = {"parser_class": PresetParser, "subclass_mode_model": True}
    run_cli("fit", "--model=tests.parts.DoubledLoss", "--config=rsmix", *NETWORK, **options)
    cli = run_cli("test", "--config=rsmix", *NETWORK, f"--ckpt_path={find_checkpoint()}", **options)
    assert type(cli.model).__name__ == "DoubledLoss"


@pytest.mark.parametrize(
    ("preset", "message"), [("pointaugment", "takes no generator"), ("wandb", "WandbLogger")]
)
def test_a_preset_that_cannot_apply_is_refused(preset, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_cli("fit", f"--config={preset}", *NETWORK, parser_class=PresetParser)
    assert message in capsys.readouterr().err
