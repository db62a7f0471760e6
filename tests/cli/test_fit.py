import csv
import itertools
import logging
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Callback
from torchmetrics import Metric

import lightning_pcaug
from lightning_pcaug import ClassificationModule
from lightning_pcaug.cli.parser import parse_command_line
from lightning_pcaug.config.configuration import Configuration
from lightning_pcaug.config.presets import METHOD_KINDS, PRESETS, get_preset_kind
from lightning_pcaug.tasks import PrimaryMetric
from tests import parts
from tests.cli.conftest import TINY, TINY_NET, configure, read_json, run_fit, run_pcaug

CLASSIFIERS = [name for name in PRESETS if get_preset_kind(name) == "classifier"]
CONTROLS = ("none", "conventional")
EVERY_METHOD = [
    name for name in PRESETS if get_preset_kind(name) in METHOD_KINDS and name not in CONTROLS
]
GENERATOR_FLAGS = {
    "edgeconv-augment": [],
    "sinpoint": [],
    "robust": [],
    "adaptpoint": ["--model.generator.width=4"],
}
OTHER_TRAINED_NETWORKS = {
    "sinpoint": [],
    "robust": [],
    "adaptpoint": ["generator", "discriminator"],
}


def load_module(run, name="last"):
    return ClassificationModule.load_from_checkpoint(run / "checkpoints" / f"{name}.ckpt")


class FixedTransforms(ClassificationModule):
    def __init__(self, classifier: torch.nn.Module):
        super().__init__(classifier, transforms=[])


class InputRecorder(Callback):
    """Keeps the first batch, and what the classifier and the loss were given for it."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        InputRecorder.batch, InputRecorder.points, InputRecorder.targets = batch, [], []
        InputRecorder.before = [parameter.clone() for parameter in module.parameters()]
        module.classifier.register_forward_pre_hook(
            lambda net, given: InputRecorder.points.append(given[0]) if net.training else None
        )
        loss = module.loss
        module.loss = lambda logits, target: (
            InputRecorder.targets.append(target) or loss(logits, target)
        )

    def on_train_batch_end(self, trainer, module, *_):
        pairs = zip(module.named_parameters(), InputRecorder.before, strict=True)
        InputRecorder.trained = {
            name.split(".")[0] for (name, a), b in pairs if not torch.equal(a, b)
        }


@pytest.mark.parametrize("classifier", CLASSIFIERS)
def test_every_method_preset_resolves_with_every_classifier_preset(classifier):
    for method in EVERY_METHOD:
        command_line = parse_command_line("fit", [f"--config={classifier}", f"--config={method}"])
        arguments = Configuration("fit", command_line, build=False).config["model"]["init_args"]
        assert arguments[get_preset_kind(method).replace("transform", "transforms")]


# These read the network's gradients, stages and features. The other methods only supply its input.
NETWORK_DEPENDENT_METHODS = ("cutmix-s", "manifold-mixup", "pointaugment")


@pytest.mark.parametrize(
    ("classifier", "method"),
    [
        *itertools.product(["a user's", "dgcnn-small"], EVERY_METHOD),
        *itertools.product(sorted({*CLASSIFIERS} - {"dgcnn-small"}), NETWORK_DEPENDENT_METHODS),
    ],
)
def test_a_method_changes_what_the_classifier_trains_on(classifier, method):
    kind = get_preset_kind(method)
    flags = [
        *("--trainer.enable_checkpointing=false", "--trainer.limit_val_batches=0"),
        *(
            "--trainer.max_steps=1",
            "--data.num_points=12",
            "--data.sampling=random",  # RSMix's ball would often miss twelve evenly spread points
            f"--trainer.callbacks={__name__}.InputRecorder",
        ),
        *{
            "mixer": ["--model.mixer.p=1", "--model.transforms=[]"],
            "generator": [
                "--model.transforms=[]",
                *GENERATOR_FLAGS.get(method, ["--model.generator.drop=0"]),
            ],
            "transform": [],
        }[kind],
    ]
    presets = [classifier] if classifier in PRESETS else []
    if method == "manifold-mixup" and not presets:
        with pytest.raises(SystemExit, match="TinyNet is not one"):
            run_fit(method, flags=[*flags, TINY_NET])
        return
    run_fit(*presets, method, flags=flags if presets else [*flags, TINY_NET])
    (points, _), trained_on = InputRecorder.batch, InputRecorder.points[-1]
    assert (trained_on != points).flatten(1).any(1).sum() >= 6 or method == "manifold-mixup"
    assert InputRecorder.trained == {
        "classifier",
        *OTHER_TRAINED_NETWORKS.get(method, ["generator"] * (kind == "generator")),
    }
    if kind == "mixer":
        assert ((InputRecorder.targets[-1] > 0).sum(1) == 2).sum() >= 4
    if kind == "transform":  # not a scale and shift of each axis, as the conventional ones are
        affine = torch.nn.functional.pad(points.mT[..., None], (0, 1), value=1)
        actual = trained_on.mT[..., None]
        fitted = affine @ torch.linalg.lstsq(affine, actual).solution
        assert (fitted - actual).abs().max() > 1e-3


def test_a_run_has_its_own_directory_and_loads_unaided():
    first, second = run_fit("pointnet", "cutmix-r"), run_fit("pointnet", "cutmix-r")
    assert first != second
    files = sorted(str(path.relative_to(first)) for path in first.rglob("*.*"))
    assert files == [
        "checkpoints/best.ckpt",
        "checkpoints/last.ckpt",
        "config.yaml",
        "metrics.csv",
        "summary.json",
    ]
    logged = next(csv.reader((first / "metrics.csv").read_text().splitlines()))
    assert {"train/loss", "val/loss", "val/accuracy", "val/mean_class_accuracy"} <= set(logged)
    module = load_module(first, "best")
    assert (type(module.classifier), module.mixer.mode) == (parts.TinyNet, "random")
    # The same seed gives the same run, and so does the saved config.
    for other in second, run_pcaug("fit", "--config", first / "config.yaml"):
        torch.testing.assert_close(
            load_module(other).state_dict(), load_module(first).state_dict(), rtol=0, atol=0
        )
    reseeded = run_fit("pointnet", "cutmix-r", flags=[TINY_NET, "--seed_everything=1"])
    assert not torch.equal(
        load_module(reseeded).classifier.head[1].bias, module.classifier.head[1].bias
    )


def test_the_order_of_presets_does_not_matter():
    names = ["dgcnn", "rsmix", "edgeconv-augment", "published-loss"]
    orders = list(itertools.permutations(names))[::7]
    first, *others = (configure(*(f"--config={name}" for name in order), *TINY) for order in orders)
    assert all(other.config == first.config for other in others)
    model = first.module
    assert (type(model.classifier), type(model.mixer)) == (
        lightning_pcaug.DGCNN,
        lightning_pcaug.RSMix,
    )
    assert (model.hardness_weight, model.generator.matrix_bound) == (1, None)


def test_presets_adapt_to_each_other():
    def summarize_presets(*names):
        configuration = configure(*(f"--config={name}" for name in names))
        widths = getattr(getattr(configuration.module, "generator", None), "widths", None)
        return (
            configuration.datamodule.batch_size,
            configuration.config["trainer"]["max_epochs"],
            widths,
        )

    for method in ["edgeconv-hardness"], ["edgeconv-augment", "published-loss"]:
        assert summarize_presets("pointnet", *method) == (32, 250, (64, 128, 1024))
        assert summarize_presets("pointnet", *method, "paper") == (24, 200, (64, 128, 1024))
        assert summarize_presets("dgcnn-small", *method) == (32, 250, (16, 32, 128))
    assert summarize_presets("dgcnn", "cutmix-k", "paper") == (16, 300, None)


@pytest.mark.parametrize("first", [True, False])
def test_presets_keep_a_users_class_mixer_and_callback(first):
    Path("mine.yaml").write_text("model: {init_args: {mixer: {class_path: SageMix}}}")
    own_flags = [
        "--model=tests.parts.DoubledLoss",
        "--config=mine.yaml",
        "--trainer.callbacks=LearningRateMonitor",
    ]
    presets = ["--config=cutmix-k", "--config=dgcnn", "--config=wandb"]
    configuration = configure(*(own_flags + presets if first else presets + own_flags), *TINY)
    kinds = [
        type(component).__name__
        for component in (
            configuration.module,
            configuration.module.mixer,
            configuration.module.classifier,
            configuration.trainer_arguments["callbacks"],
        )
    ]
    assert kinds == ["DoubledLoss", "SageMix", "DGCNN", "LearningRateMonitor"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config=robust", "--config=rsmix"], "its own mixer"),
        (["--config=sinpoint", "--config=published-loss"], "stacks on"),
        (["--config=manifold-mixup", "--config=sinpoint"], "mix_depth must be 0"),
        (["--config=cutmix-k", "--model=tests.parts.NoMixer"], "takes no mixer"),
        (["--config=pointaugment", "--model=lightning_pcaug.CutMixModule"], "takes no generator"),
        (["--config=pointwolf", f"--model={__name__}.FixedTransforms"], "takes no transforms"),
        (["--config=pointnet", "--config=dgcnn"], "one classifier preset"),
        (["--config=published-loss"], "stacks on a generator"),
        (["--config=cutmix"], "neither a file nor a preset"),
        (["--model.classifier.num_classes=5"], "given as 5, but the data has 8"),
        (["--config=cutmix-k", "--model.mixer.p=2"], "p must be between 0 and 1"),
        (["--data=ModelNet40DataModule", "--data.root=absent"], "root is not a"),
        (["--config=pointaugment", "--trainer.gradient_clip_val=1"], "pass --model.gradient_clip"),
        (["--ckpt_path=absent.ckpt"], "absent.ckpt"),
    ],
)
def test_invalid_settings_are_named_and_leave_no_directory(arguments, message):
    with pytest.raises(SystemExit, match=message):
        run_pcaug("fit", *TINY, *arguments)
    assert not list(Path().iterdir())


def test_classes_in_the_working_directory_run_from_a_file():
    Path("my_losses.py").write_text(
        "from tests.parts import ConstantGeneratorLoss\nclass Mine(ConstantGeneratorLoss): pass"
    )
    generator = {"class_path": "tests.parts.TinyGenerator"}
    classifier = {"class_path": "tests.parts.EightWays"}
    model = {
        "class_path": "my_losses.Mine",
        "init_args": {"generator": generator, "classifier": classifier},
    }
    Path("mine.yaml").write_text(
        yaml.safe_dump({"model": model}), encoding="utf-8-sig", newline="\r\n"
    )
    run = run_fit("mine.yaml", "pointaugment", flags=[])
    assert read_json(run / "summary.json")["train/generator_loss"] == 7
    module = load_module(run)
    assert (type(module).__name__, type(module.generator)) == ("Mine", parts.TinyGenerator)


def test_a_users_mixer_alone_selects_the_module_that_mixes():
    Path("my_mixers.py").write_text(
        "from lightning_pcaug import Mixer\n"
        "class Half(Mixer):\n"
        "    def mix(self, pairs): return (pairs.a[..., 0] > 0).float()"
    )
    module = load_module(run_fit(flags=[TINY_NET, "--model.mixer=my_mixers.Half"]))
    assert (type(module).__name__, type(module.mixer).__name__) == ("CutMixModule", "Half")


class ScriptedError(Metric):
    """Its value in each evaluation is the next of `values`."""

    values = itertools.cycle([0.5, 0.1, 0.9])

    def update(self, logits, labels):
        pass

    def compute(self):
        return torch.tensor(next(self.values))


class ErrorTask(lightning_pcaug.Classification):
    primary_metric = PrimaryMetric("error", "min")

    def metrics(self, num_classes):
        return {"error": ScriptedError()}


def test_a_task_whose_primary_metric_is_an_error_keeps_the_epoch_with_the_lowest(capsys):
    flags = [TINY_NET, f"--model.task={__name__}.ErrorTask", "--trainer.num_sanity_val_steps=0"]
    run = run_fit(flags=[*flags, "--trainer.max_epochs=3", "--then_test=true"])
    assert torch.load(run / "checkpoints/best.ckpt")["epoch"] == 1
    assert "Test error: 0.5" in capsys.readouterr().out
    tested = run_pcaug("test", "--ckpt_path", run / "checkpoints/best.ckpt")
    assert read_json(tested / "test.json")["test/error"] == pytest.approx(0.1)


def test_training_on_the_whole_split():
    run = run_fit("cutmix-k", flags=[TINY_NET, "--data.val_fraction=0"])
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["last.ckpt"]
    assert torch.load(run / "checkpoints/last.ckpt")["global_step"] == 3


def test_normals_reach_a_built_in_classifier():
    run = run_fit("pointnet", "cutmix-k", flags=["--data.normals=true"])
    assert load_module(run).classifier.in_channels == 6


def test_the_demo_ends_with_its_accuracy_and_a_picture(capsys):
    run = run_fit("demo")
    accuracy, picture = capsys.readouterr().out.splitlines()[-2:]
    assert accuracy == f"Test accuracy: {read_json(run / 'summary.json')['test/accuracy']:.1%}"
    assert Path(picture.removeprefix("Picture: ")).read_bytes().startswith(b"\x89PNG")
    assert isinstance(load_module(run).mixer, lightning_pcaug.PointCutMix)


def test_a_flag_beside_a_checkpoint_is_obeyed_or_refused():
    first = run_fit("pointnet", "cutmix-k")
    resume = ["fit", "--ckpt_path", first / "checkpoints/last.ckpt", "--trainer.max_epochs=2"]
    before = (first / "checkpoints/last.ckpt").read_bytes()
    second = run_pcaug(*resume, "--model.mixer.beta=9", "--data.batch_size=4")
    assert (
        load_module(second).mixer.beta,
        torch.load(second / "checkpoints/last.ckpt")["global_step"],
    ) == (9, 2 + 4)
    assert (first / "checkpoints/last.ckpt").read_bytes() == before
    assert load_module(second, "best").class_names
    for flag in (
        "--model.optimizer.lr=0.5",
        "--model.optimizer=SGD",
        "--seed_everything=3",
        "--model.scheduler=null",
    ):
        with pytest.raises(SystemExit, match="cannot change on resuming"):
            run_pcaug(*resume, flag)
    with pytest.raises(SystemExit, match="do not fit the checkpoint"):
        run_pcaug(*resume, "--model.classifier.width=3")


@pytest.mark.parametrize(
    ("code", "unloaded"),
    [
        ("from lightning_pcaug import match, PointCutMix, DGCNN", "lightning wandb matplotlib"),
        ("from lightning_pcaug.cli import main; main(['info'])", "lightning wandb"),
        (
            "from lightning_pcaug.cli import main\ntry: main(['--help'])\nexcept SystemExit: pass",
            "torch",
        ),
    ],
)
def test_imports_are_lazy(code, unloaded):
    script = f"{code}\nimport sys; print(sorted(set({unloaded.split()}) & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("[]\n")


def test_info_and_help(capsys):
    run_pcaug("info")
    assert "cpu: CPU solver" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="0"):
        run_pcaug("fit", "--help")
    assert "--trainer.max_epochs" in capsys.readouterr().out


def test_every_public_name_has_a_docstring():
    documented = [getattr(lightning_pcaug, name) for name in lightning_pcaug.__all__]
    documented = list(filter(callable, documented))
    assert len(documented) > 50
    assert [item for item in documented if not vars(item).get("__doc__", item.__doc__)] == []


def test_a_new_class_has_its_own_defaults():
    assert configure(*TINY, "--model=AdversarialModule").module.label_smoothing == 0.2
    assert configure(*TINY, "--config=cutmix-k", "--model.mixer=PointMixup").module.mixer.p == 1


def test_a_file_that_overrides_a_preset_is_reported(caplog, monkeypatch):
    saved = run_fit("cutmix-k") / "config.yaml"
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "handlers", [caplog.handler])
    assert configure(f"--config={saved}", "--config=cutmix-r").module.mixer.mode == "knn"
    assert "overrides these settings of the presets: model.mixer.mode" in caplog.text


def test_a_subclass_that_builds_its_own_classifier():
    run = run_fit("cutmix-r", flags=["--model=tests.parts.SelfContained"])
    assert type(load_module(run)) is parts.SelfContained
    assert run_pcaug("test", "--ckpt_path", run / "checkpoints/last.ckpt").parent == run


@pytest.mark.parametrize("classifier", ["tests.parts.TinyNet", "lightning_pcaug.PointNet"])
def test_a_stated_number_of_classes_is_kept_when_the_data_has_none(classifier):
    model = [f"--model.classifier={classifier}", "--model.classifier.num_classes=5"]
    run = run_pcaug("fit", "--data=tests.parts.BareData", *model, "--trainer.max_epochs=1")
    for repeated in run, run_pcaug("fit", "--config", run / "config.yaml"):
        assert load_module(repeated).eval()(torch.zeros(1, 9, 3)).shape == (1, 5)
    tested = run_pcaug("test", "--ckpt_path", run / "checkpoints/last.ckpt")
    assert len(read_json(tested / "test.json")["confusion"]) == 5


def test_a_head_never_takes_its_default_size():
    with pytest.raises(SystemExit, match="BareData does not say how many classes"):
        run_pcaug("fit", "--config=pointnet", "--data=tests.parts.BareData")
