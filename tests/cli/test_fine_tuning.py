"""`--init_from`, and `init_from` in Python."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch import nn

import lightning_pcaug
from lightning_pcaug import ClassificationModule, CutMixModule
from lightning_pcaug.serialization.metadata import METADATA_KEY
from tests.cli.conftest import TINY_NET, read_json, run_fit, run_pcaug, write_mesh_directory
from tests.parts import TinyNet, build_shapes, build_trainer

SHORT = [
    "--trainer.max_epochs=1",
    "--trainer.accelerator=cpu",
    "--trainer.enable_progress_bar=false",
]


def get_last_checkpoint(run):
    return run / "checkpoints/last.ckpt"


def load_module(run):
    return ClassificationModule.load_from_checkpoint(get_last_checkpoint(run))


def find_changed_layers(before, after):
    old = before.state_dict()
    return {
        name.rpartition(".")[0]
        for name, value in after.state_dict().items()
        if name not in old or not torch.equal(value, old[name])
    }


def train_and_save(module, data=None):
    fit_trainer = build_trainer()
    fit_trainer.fit(module, data or build_shapes())
    fit_trainer.save_checkpoint("mine.ckpt")
    return module


def test_other_classes_with_a_frozen_encoder_that_stays_frozen(capsys):
    first = run_fit("dgcnn-small", "cutmix-k", flags=["--data.train_fraction=0.9"])
    data = write_mesh_directory("a", "b")
    with pytest.raises(SystemExit, match=r"other classes.*--init_from"):
        run_pcaug("fit", "--ckpt_path", get_last_checkpoint(first), *data, "--trainer.max_epochs=2")
    capsys.readouterr()
    tuned = run_pcaug(
        "fit", "--init_from", get_last_checkpoint(first), *data, *SHORT, "--freeze_encoder=true"
    )
    assert "Reinitialized: classifier.head.2. Frozen: classifier." in capsys.readouterr().out
    resumed = run_pcaug("fit", "--ckpt_path", get_last_checkpoint(tuned), "--trainer.max_epochs=2")
    repeated = run_pcaug("fit", "--config", tuned / "config.yaml")
    for run in tuned, resumed:
        changed_layers = find_changed_layers(load_module(first), module := load_module(run))
        assert all(name.startswith("classifier.head.") for name in changed_layers)
        assert "classifier.head.0.linear" in changed_layers
    assert (module.class_names, module.mixer.mode) == (["a", "b"], "knn")
    assert find_changed_layers(load_module(tuned), load_module(repeated)) == set()
    checkpoint = torch.load(get_last_checkpoint(tuned))
    settings = checkpoint[METADATA_KEY]["run_config"]["data"]["init_args"]
    assert (checkpoint["epoch"], settings["num_points"], settings["train_fraction"]) == (0, 24, 1)
    with pytest.raises(SystemExit, match="freeze_encoder cannot change on resuming"):
        run_pcaug("fit", "--ckpt_path", get_last_checkpoint(tuned), "--freeze_encoder=false")
    unfrozen = run_pcaug("fit", "--init_from", get_last_checkpoint(tuned), *SHORT)
    assert not all(
        "head" in name for name in find_changed_layers(load_module(tuned), load_module(unfrozen))
    )


@pytest.mark.parametrize(
    ("before", "after", "cls", "expected_output"),
    [
        ("none", "rsmix", "CutMixModule", "Loaded 3 of 3 layers.\n"),
        ("cutmix-k", "pointaugment", "AdversarialModule", "Reinitialized: generator."),
        ("pointaugment", "none", "ClassificationModule", "Unused: generator."),
    ],
)
def test_a_preset_replaces_the_method(before, after, cls, expected_output, capsys):
    def list_generator_flags(method):
        return ["--model.generator=tests.parts.TinyGenerator"] * (method == "pointaugment")

    first = run_fit(before, flags=[TINY_NET, *list_generator_flags(before)])
    zero_rate = ["--model.optimizer=SGD", "--model.optimizer.lr=0", "--data.num_points=40"]
    tuned = run_pcaug(
        "fit",
        "--init_from",
        get_last_checkpoint(first),
        "--config",
        after,
        *list_generator_flags(after),
        *zero_rate,
        *SHORT,
    )
    module = load_module(tuned)
    assert expected_output in capsys.readouterr().out
    assert type(module).__name__ == cls
    assert type(getattr(module, "mixer", None)).__name__ == (
        "RSMix" if after == "rsmix" else "NoneType"
    )
    assert find_changed_layers(load_module(first).classifier, module.classifier) == {
        "features.1"
    }  # its statistics


class Pretraining(CutMixModule):
    """Its loss ignores the labels."""

    def __init__(self, pretext_weight: float = 1.0, **kwargs):
        super().__init__(**kwargs)
        self.pretext_weight = pretext_weight

    def loss(self, logits, target):
        return self.pretext_weight * logits.square().mean()


def test_a_method_preset_replaces_a_pretraining_subclass(capsys):
    subclass = f"{__name__}.Pretraining"
    first = run_fit(flags=[TINY_NET, f"--model={subclass}", "--model.pretext_weight=3"])
    start = ["fit", "--init_from", get_last_checkpoint(first), *SHORT]
    capsys.readouterr()
    assert type(load_module(run_pcaug(*start, "--config=conventional"))) is ClassificationModule
    output = capsys.readouterr().out
    assert "Loaded 3 of 3 layers." in output
    assert f"replaces the module class {subclass}" in output

    assert (
        load_module(
            run_pcaug(*start, "--config=conventional", f"--model={subclass}")
        ).pretext_weight
        == 3
    )
    assert load_module(run_pcaug(*start)).pretext_weight == 3
    assert f"The module class is the checkpoint's, {subclass}" in capsys.readouterr().out


def write_labelled_scans(root, seed):
    rng = np.random.default_rng(seed)
    Path(root).mkdir()
    for index in range(12):
        xyz = rng.normal(size=(40, 3))
        labels = np.array([2, 5, 9])[np.digitize(xyz[:, 2], [-0.3, 0.8])]
        np.savetxt(f"{root}/{index}.txt", np.column_stack([labels, xyz]))


def test_a_new_root_keeps_the_settings_that_describe_the_files(capsys):
    write_labelled_scans("first", seed=0)
    write_labelled_scans("second", seed=1)
    expected = {
        "up": "z",
        "columns": ["label", "x", "y", "z"],
        "part_labels": "label",
        "ignore_label": 9,
        "part_names": {2: "ground", 5: "tree"},
        "num_points": 24,
    }
    data = {"class_path": "FolderDataModule", "init_args": expected | {"root": "first"}}
    Path("data.yaml").write_text(yaml.safe_dump({"data": data}))
    presets = ["--config=dgcnn-small", "--config=segmentation", "--config=data.yaml"]
    first = run_pcaug("fit", *presets, "--data.train_fraction=0.8", *SHORT)
    capsys.readouterr()
    tuned = run_pcaug(
        "fit", "--init_from", get_last_checkpoint(first), "--data.root=second", *SHORT
    )
    actual = yaml.safe_load((tuned / "config.yaml").read_text())["data"]["init_args"]
    assert {name: actual[name] for name in expected} == expected
    assert actual["train_fraction"] == 1
    assert load_module(tuned).preprocessing["up"] == "z"
    output = capsys.readouterr().out
    assert "up=z" in output
    assert "Reinitialized" not in output


def test_what_cannot_be_fine_tuned_is_refused():
    start = ["fit", "--init_from", get_last_checkpoint(run_fit(flags=[TINY_NET])), *SHORT]
    for flags, message in (
        (["--config=dgcnn"], "holds another network"),
        (
            ["--init_from=null", "--data=SyntheticShapesDataModule", "--freeze_encoder=true"],
            "pass --init_from",
        ),
    ):
        with pytest.raises(SystemExit, match=message):
            run_pcaug(*start, *flags)
    start[2] = get_last_checkpoint(run_fit(flags=[TINY_NET, *write_mesh_directory("a", "b")]))
    with pytest.raises(SystemExit, match="that this checkpoint trained on"):
        run_pcaug(*start, "--data.seed=1")
    assert len(list(Path("runs").iterdir())) == 2


def test_the_checkpoint_is_validated_and_decides_no_output():
    checkpoint = torch.load(get_last_checkpoint(run_fit("cutmix-k")))
    checkpoint[METADATA_KEY]["run_config"] |= {"wandb": {"enabled": True}, "name": "theirs"}
    checkpoint[METADATA_KEY]["run_config"]["trainer"]["default_root_dir"] = "out"
    torch.save(checkpoint, "theirs.ckpt")
    run = run_pcaug("fit", "--init_from=theirs.ckpt", *SHORT)
    assert (run.parent, read_json(run / "summary.json")["name"]) == (Path("runs"), "run")
    assert not list(run.glob("wandb"))
    writer = {"class_path": "logging.FileHandler", "init_args": {"filename": "written"}}
    checkpoint["hyper_parameters"]["transforms"] = [writer]
    torch.save(checkpoint, "theirs.ckpt")
    Path("also.yaml").write_text("{init_from: theirs.ckpt, trust_checkpoint: true}")
    for flag in "--init_from=theirs.ckpt", "--config=also.yaml":
        with pytest.raises(SystemExit, match="--trust_checkpoint true"):
            run_pcaug("fit", flag, *SHORT)
    CutMixModule(TinyNet(8)).init_from("theirs.ckpt")
    assert not Path("written").exists()


def test_attribute_overrides_are_inherited_except_a_head_for_other_classes():
    network = lightning_pcaug.DGCNN(3)
    network.edges[0].k, network.head[-1] = 2, nn.Linear(256, 8)
    train_and_save(CutMixModule(network))
    module = load_module(
        run_pcaug("fit", "--init_from=mine.ckpt", *write_mesh_directory("a", "b"), *SHORT)
    )
    assert (module.classifier.edges[0].k, module.classifier.head[-1].out_features) == (2, 2)


@pytest.mark.parametrize("classes", [["torus", "box"], build_shapes().class_names[::-1]])
def test_from_python_outputs_follow_their_classes(classes):
    old = train_and_save(CutMixModule(TinyNet(8))).eval()
    data = build_shapes(classes=classes, val_fraction=0)
    module = ClassificationModule(TinyNet(len(classes)))
    report = module.init_from("mine.ckpt", data, freeze_encoder=True)
    assert (report.reinitialized, report.shared_classes) == (["classifier.head.1"], classes)
    points, columns = torch.randn(4, 24, 3), [old.class_names.index(name) for name in classes]
    torch.testing.assert_close(module.eval()(points), old(points)[:, columns])
    build_trainer().fit(module.train(), data)
    assert find_changed_layers(old, module) == {"classifier.head.1"}
    module.unfreeze()
    build_trainer().fit(module, data)
    assert len(find_changed_layers(old, module)) == 3


def test_new_channels_get_reinitialized_first_layers_that_learn():
    train_and_save(ClassificationModule(lightning_pcaug.DGCNN(8)))
    module = ClassificationModule(lightning_pcaug.DGCNN(8, in_channels=6))
    report = module.init_from("mine.ckpt", freeze_encoder=True)
    assert report.reinitialized == ["classifier.edges.0.linear"]
    before = module.classifier.edges[0].linear.weight.clone()
    build_trainer().fit(module, build_shapes(normals=True))
    assert not torch.equal(module.classifier.edges[0].linear.weight, before)
