"""Which of a checkpoint's settings the command line restores."""

import lzma
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import pytest
import torch
import yaml
from lightning.pytorch import Callback

import lightning_pcaug
from lightning_pcaug.serialization.metadata import METADATA_KEY
from tests.cli.conftest import TINY_NET, configure, read_json, run_fit, run_pcaug
from tests.parts import build_loader, build_shapes, build_trainer

STORED = Path(__file__).parents[1] / "modules/stored"
RUNS = sorted(path.stem for path in STORED.glob("format-1-*.yaml"))
load = lightning_pcaug.ClassificationModule.load_from_checkpoint


def write_edited_checkpoint(trainer, **others):
    checkpoint = torch.load(run_fit("cutmix-k") / "checkpoints/last.ckpt")
    checkpoint[METADATA_KEY]["run_config"]["trainer"] |= trainer
    checkpoint[METADATA_KEY]["run_config"] |= others
    torch.save(checkpoint, "theirs.ckpt")
    return ["fit", "--ckpt_path=theirs.ckpt", "--trainer.max_epochs=2"]


@pytest.mark.parametrize("trust", ["true", "false"])
@pytest.mark.parametrize("section", ["init_args", "dict_kwargs"])
def test_a_checkpoint_never_decides_where_output_goes(trust, section):
    logger = {"class_path": "lightning.pytorch.loggers.CSVLogger", "init_args": {"save_dir": "out"}}
    saver = {
        "class_path": "lightning.pytorch.callbacks.ModelCheckpoint",
        section: {"dirpath": "out", "filename": "../../../out/best"},
    }
    settings = {"default_root_dir": "out", "logger": logger, "gradient_clip_val": 7}
    settings["callbacks"] = saver
    resume = write_edited_checkpoint(settings, wandb={"enabled": True}, name="../../out")
    run = run_pcaug(*resume, f"--trust_checkpoint={trust}")
    assert run.parent == Path("runs")
    assert sorted(path.name for path in Path().iterdir()) == ["runs", "theirs.ckpt"]
    assert not list(run.glob("wandb"))
    assert yaml.safe_load((run / "config.yaml").read_text())["trainer"]["gradient_clip_val"] == 7


class Reporter(Callback):
    def __init__(
        self,
        save_to: Path | None = None,
        prefix: str = "report",
        copies: Sequence[str] = (),
        options: dict[str, str] | None = None,
        style: Literal["short", "long"] = "short",
        interval: int = 1,
    ):
        self.arguments = save_to, prefix, list(copies), options, style, interval


def test_a_checkpoint_gives_a_callback_no_text_that_could_be_a_path():
    checkpoint = torch.load(run_fit() / "checkpoints/last.ckpt")

    def restore_arguments(arguments, *flags):
        saved = {"class_path": f"{__name__}.Reporter", "init_args": arguments}
        checkpoint[METADATA_KEY]["run_config"]["trainer"]["callbacks"] = [saved]
        torch.save(checkpoint, "theirs.ckpt")
        (callback,) = configure("--ckpt_path=theirs.ckpt", *flags).trainer_arguments["callbacks"]
        return callback.arguments

    arguments = {"save_to": "out", "prefix": "report", "style": "long", "interval": 3}
    for flags in [], ["--trust_checkpoint=true"]:
        assert restore_arguments(arguments, *flags) == (None, "report", [], None, "long", 3)
    for name, value in {"prefix": "../out", "copies": ["out"], "options": {"to": "out"}}.items():
        with pytest.raises(ValueError, match=rf"callbacks\.{name} is .*--config"):
            restore_arguments({name: value})
    assert restore_arguments({"prefix": "out"}, "--trust_checkpoint=true")[1] == "out"
    assert restore_arguments({"prefix": "out"}, "--trainer.callbacks.prefix=mine")[1] == "mine"


def test_a_run_with_library_callbacks_resumes():
    names = "Timer", "LearningRateMonitor", "BestCheckpoint"
    callbacks = [f"--trainer.callbacks+={name}" for name in names]
    callbacks += ["--trainer.callbacks.dirpath=mine", "--trainer.callbacks.monitor=val/loss"]
    first = run_fit(flags=[TINY_NET, *callbacks, "--trainer.callbacks.mode=min"])
    best = Path("mine/best.ckpt").read_bytes()
    resume = ["--ckpt_path", first / "checkpoints/last.ckpt", "--trainer.max_epochs=2"]
    resumed = run_pcaug("fit", *resume)
    assert torch.load(resumed / "checkpoints/last.ckpt")["epoch"] == 1
    assert "lr-Adam" in (resumed / "metrics.csv").read_text()
    assert read_json(resumed / "summary.json")["monitor"] == ["val/loss", "min"]
    assert Path("mine/best.ckpt").read_bytes() == best


def test_a_module_in_the_working_directory_is_imported_only_if_the_user_names_it():
    Path("my_hooks.py").write_text(
        "from lightning.pytorch import Callback\n"
        "open('imported', 'w').close()\n"
        "class Hook(Callback): pass"
    )
    resume = write_edited_checkpoint({"callbacks": [{"class_path": "my_hooks.Hook"}]})
    Path("also.yaml").write_text("trust_checkpoint: true")
    for extra in [], ["--config=also.yaml"]:
        with pytest.raises(SystemExit, match=r"my_hooks\.Hook.*--import.*--trust_checkpoint true"):
            run_pcaug(*resume, *extra)
    run_pcaug(*resume, "--trainer.callbacks=[]")
    assert not Path("imported").exists()
    for flag in "--import=my_hooks", "--trust_checkpoint=true":
        config = yaml.safe_load((run_pcaug(*resume, flag) / "config.yaml").read_text())
        assert config["trainer"]["callbacks"][0]["class_path"] == "my_hooks.Hook"
        assert "trust_checkpoint" not in config
        del sys.modules["my_hooks"]


@pytest.mark.parametrize("text", ["my_script.Mixer", "{class_path: my_script.Mixer}", "mine.yaml"])
def test_a_checkpoints_text_is_never_imported_or_parsed(text):
    Path("my_script.py").write_text("open('imported', 'w').close()")
    Path("mine.yaml").write_text("class_path: my_script.Mixer")
    resume = write_edited_checkpoint({})
    checkpoint = torch.load("theirs.ckpt")
    checkpoint["hyper_parameters"]["mixer"] = text
    torch.save(checkpoint, "theirs.ckpt")
    for flags in [], ["--model.mixer.p=1"]:
        with pytest.raises(SystemExit, match="mixer"):
            run_pcaug(*resume, *flags)
    assert not Path("imported").exists()


def test_attribute_overrides_are_restored_unless_a_flag_gives_them():
    module = lightning_pcaug.CutMixModule(lightning_pcaug.DGCNN(8))
    module.classifier.edges[0].k, module.mixer.p = 2, 0.9
    fit_trainer = build_trainer()
    fit_trainer.fit(module, build_shapes())
    fit_trainer.save_checkpoint("mine.ckpt")
    expected = fit_trainer.test(module, build_shapes(), verbose=False)[0]["test/loss"]
    tested = read_json(run_pcaug("test", "--ckpt_path=mine.ckpt") / "test.json")
    assert tested["test/loss"] == pytest.approx(expected, rel=1e-4)
    run = run_pcaug("fit", "--ckpt_path=mine.ckpt", "--trainer.max_epochs=2", "--model.mixer.p=0.1")
    resumed = load(run / "checkpoints/last.ckpt")
    assert (resumed.classifier.edges[0].k, resumed.mixer.p) == (2, 0.1)


def test_a_configured_component_that_was_replaced_is_not_rebuilt_from_the_config():
    module = load(run_fit("cutmix-k", flags=[TINY_NET]) / "checkpoints/last.ckpt")
    module.classifier = torch.nn.Sequential(lightning_pcaug.PooledPointwise(3, 8))
    module.split_record = None
    fit_trainer = build_trainer()
    fit_trainer.fit(module, build_shapes())
    fit_trainer.save_checkpoint("mine.ckpt")
    with pytest.raises(ValueError, match=r"classifier=\.\.\."):
        load("mine.ckpt")


# Never regenerate the stored files: they stand for what users have. The large ones are whole runs
# of release 0.1.0, with their weights replaced by a repeating pattern so that they pack small.


@pytest.mark.parametrize("name", ["ClassificationModule", "CutMixModule", "AdversarialModule"])
def test_small_checkpoints_of_format_1_open_and_resume(name):
    module = load(path := STORED / f"format-1-{name}.ckpt")
    assert type(module).__name__ == name
    loss = build_trainer().test(module, build_loader(classes=8), verbose=False)[0]["test/loss"]
    assert loss == pytest.approx(torch.load(STORED / "format-1-losses.pt")[name], rel=1e-4)
    fit_trainer = build_trainer(max_epochs=2)
    fit_trainer.fit(module, build_shapes(), ckpt_path=path)
    assert fit_trainer.global_step == 8


@pytest.mark.parametrize("name", RUNS)
def test_runs_of_format_1_give_the_same_outputs_resume_and_repeat(name):
    path = Path("old.ckpt")
    path.write_bytes(lzma.decompress((STORED / f"{name}.ckpt.xz").read_bytes()))
    stored = torch.load(STORED / "format-1-outputs.pt")[name.removeprefix("format-1-")]
    logits = load(path).eval()(stored["points"])
    torch.testing.assert_close(
        logits, stored["logits"], rtol=0, atol=1e-4 * stored["logits"].abs().max()
    )
    if "generated" in stored:
        generator, rng = lightning_pcaug.FrozenGenerator(path).generator, torch.Generator()
        generated = generator(stored["points"], rng.manual_seed(0), (True, True))
        torch.testing.assert_close(generated, stored["generated"], rtol=0, atol=1e-4)
    resumed = run_pcaug(
        "fit", "--ckpt_path", path, "--trainer.max_epochs=2", "--trainer.accelerator=cpu"
    )
    assert torch.load(resumed / "checkpoints/last.ckpt")["global_step"] == 4
    repeated = run_pcaug("fit", "--config", STORED / f"{name}.yaml", "--trainer.accelerator=cpu")
    assert (
        load(repeated / "checkpoints/last.ckpt").state_dict().keys()
        == load(path).state_dict().keys()
    )
