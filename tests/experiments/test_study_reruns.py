"""A study reuses a run only for the same data, labels, code and settings."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import trimesh
from torch.utils.data import DataLoader, default_collate

import lightning_pcaug
from lightning_pcaug import _C
from tests.cli.conftest import TINY, TINY_NET, parse_table, read_json, run_pcaug
from tests.experiments.conftest import FIRST_EPOCH_IS_BEST
from tests.parts import BareData
from tests.stored.record import STUDY

BASE = ["study", *TINY, TINY_NET, "--columns=all", "--jobs=1", "--seeds", "0"]
FORMAT_2_ARCHIVE = Path(__file__).parents[1] / "stored/format-2.tar.xz"
FOLDER_DATA = ["--data=FolderDataModule", "--data.root=meshes"]
TRANSFORM_SOURCE = """
from pathlib import Path
from torch import nn
from constants import FACTOR

class Stretch(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, points):
        return FACTOR * points

# Simulates a library whose new release adds an argument.
if Path("new-argument").exists():
    def initialize(self, axis: int = 0):
        nn.Module.__init__(self)

    Stretch.__init__ = initialize
"""


def write_meshes():
    for class_index, class_name in enumerate(["a", "b"]):
        for split_index, split in enumerate(["train", "val", "test"]):
            Path("meshes", class_name, split).mkdir(parents=True)
            for index in range(4):
                mesh = trimesh.creation.box([1 + 8 * class_index, 2 + split_index, 1 + index])
                mesh.export(f"meshes/{class_name}/{split}/{class_name}{index}.stl")


def move_to_other_class(split):
    Path(f"meshes/a/{split}/a0.stl").rename(f"meshes/b/{split}/a0.stl")


def test_corrected_labels_are_retrained_and_never_pooled(run_command):
    write_meshes()
    line = [*BASE, *FOLDER_DATA]
    first_row = parse_table(run_command(*line))["run"]
    (checkpoint,) = Path("runs").rglob("best.ckpt")
    for split in "train", "val", "test":
        move_to_other_class(split)
    assert "1 runs, 0 of them finished" in run_command(*line)
    run_pcaug("test", "--ckpt_path", checkpoint)

    output = run_command("compare", "runs", "--columns=all")
    rows = parse_table(output)
    first, retested, second = rows
    assert (first, second) == ("run data.version=1", "run data.version=2")
    assert retested.startswith(f"{first}, scored with test labels=")
    assert rows[first]["test, %"] == first_row["test, %"] != rows[retested]["test, %"]
    assert "not ranked" in output


def test_resuming_after_corrected_validation_labels_restarts_the_best():
    write_meshes()
    first = run_pcaug("fit", *TINY, TINY_NET, *FOLDER_DATA, *FIRST_EPOCH_IS_BEST)
    move_to_other_class("val")
    resumed = run_pcaug(
        "fit", "--ckpt_path", first / "checkpoints/last.ckpt", "--trainer.max_epochs=2"
    )
    summary = read_json(resumed / "summary.json")
    assert summary["best"]["epoch"] == 1
    changed_names = [entry.partition("=")[0] for entry in summary["history"]]
    assert changed_names == ["trainer.max_epochs", "validation_data"]


def test_changed_code_is_retrained_and_a_new_default_is_not(run_command):
    Path("stretching.py").write_text(TRANSFORM_SOURCE)
    Path("constants.py").write_text("FACTOR = 2")
    line = ["--test=false", "--vary", "none", "mine: model.transforms+=stretching.Stretch"]
    run_command(*BASE, *line)

    Path("new-argument").touch()
    Path("unrelated.py").write_text("value = 1")
    output = run_command(*BASE, "1", *line, "--model.votes=1")
    assert "4 runs, 2 of them finished" in output
    assert {label: row["seeds"] for label, row in parse_table(output).items()} == {
        "none": "2",
        "mine": "2",
    }

    Path("constants.py").write_text("FACTOR = 0.5")
    assert "2 runs, 1 of them finished" in run_command(*BASE, *line)
    Path("stretching.py").write_text(
        TRANSFORM_SOURCE.replace("FACTOR * points", "-FACTOR * points")
    )
    assert "2 runs, 1 of them finished" in run_command(*BASE, *line)
    labels = set(parse_table(run_command("compare", "runs", "--columns=all")))
    assert labels == {"none", *(f"mine code.version={number}" for number in (1, 2, 3))}


def test_a_module_that_only_training_imports_is_checked_too(run_command):
    source = TRANSFORM_SOURCE.replace("from constants import FACTOR", "")
    source = source.replace("return FACTOR", "from constants import FACTOR; return FACTOR")
    Path("stretching.py").write_text(source)
    Path("constants.py").write_text("FACTOR = 2")
    line = [*BASE, "--test=false", "--model.transforms+=stretching.Stretch"]
    first_loss = parse_table(run_command(*line))["run"]["loss"]
    assert "1 runs, 1 of them finished" in run_command(*line)
    Path("constants.py").write_text("FACTOR = 0.01")
    assert parse_table(run_command(*line))["run"]["loss"] != first_loss
    labels = list(parse_table(run_command("compare", "runs", "--columns=all")))
    assert labels == ["run code.version=1", "run code.version=2"]


def test_an_upgraded_package_is_retrained(run_command):
    line = [*BASE, "--test=false"]
    run_command(*line)
    package = shutil.copytree(Path(lightning_pcaug.__file__).parent, "upgraded/lightning_pcaug")
    with Path(package, "names.py").open("a") as file:
        file.write("UPGRADED = True\n")
    search_path = os.pathsep.join([os.path.abspath("upgraded"), *sys.path])
    shutil.copy(_C.__file__, package)
    # -S skips an editable install's import hook, which takes precedence over PYTHONPATH.
    command = [sys.executable, "-S", "-m", "lightning_pcaug", *line]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": search_path})
    assert b"1 runs, 0 of them finished" in output
    assert "1 runs, 1 of them finished" in run_command(*line)
    summaries = map(read_json, Path("runs").rglob("summary.json"))
    assert len({summary["code_digests"]["lightning_pcaug"] for summary in summaries}) == 2


def test_a_rerun_loses_nothing_of_a_released_study(run_command):
    with tarfile.open(FORMAT_2_ARCHIVE) as archive:
        members = [member for member in archive if member.name.startswith("./studies/")]
        archive.extractall(members=members, filter="data")
    files = [path for path in Path("studies/study").glob("*/**/*") if path.is_file()]
    contents = [path.read_bytes() for path in files]
    expected = parse_table(run_command("compare", "studies", "--columns=all"))
    flags = ["--jobs=1", "--test=false", "--trainer.default_root_dir=studies", "--seeds", "0"]
    assert "2 runs, 0 of them finished" in run_command("study", *STUDY, *flags)
    assert [path.read_bytes() for path in files] == contents
    rows = parse_table(run_command("compare", "studies", "--columns=all"))
    for label, row in expected.items():
        assert (rows[f"{label} code.version=1"] | {"run": label}).items() >= row.items()
        assert rows[f"{label} code.version=2"]["seeds"] == "1"


def test_a_label_only_renames_and_the_baseline_can_be_chosen(run_command):
    line = [*BASE, "--robustness=true", "--trainer.max_epochs=3", "--model.optimizer.lr=0.03"]
    before = parse_table(run_command(*line, "--vary", "conventional", "cutmix-k"))
    relabelled = [*line, "--vary", "Baseline: conventional", "cutmix-k"]
    output = run_command(*relabelled)
    assert "2 runs, 2 of them finished" in output
    assert parse_table(output) == {
        "Baseline": before["conventional"] | {"run": "Baseline"},
        "cutmix-k": before["cutmix-k"],
    }
    assert parse_table(output)["Baseline"]["mCE"] == "1.00" != before["cutmix-k"]["mCE"]
    assert parse_table(run_command("compare", "runs", "--columns=all")) == parse_table(output)

    rows = parse_table(run_command(*relabelled, "--baseline=cutmix-k"))
    assert rows["cutmix-k"]["mCE"] == "1.00" != rows["Baseline"]["mCE"]
    assert (
        parse_table(run_command("compare", "runs", "--columns=all", "--baseline=cutmix-k")) == rows
    )


@pytest.mark.parametrize("damaged_name", ["last.ckpt", "best.ckpt"])
def test_a_run_with_a_damaged_checkpoint_starts_again(damaged_name, run_command):
    run_command(*BASE, "--test=false")
    (summary_path,) = Path("runs").rglob("summary.json")
    expected_weights = read_json(summary_path)["weights"]
    checkpoint = summary_path.parent / "checkpoints" / damaged_name
    checkpoint.write_bytes(checkpoint.read_bytes()[:999])
    if damaged_name == "last.ckpt":
        summary_path.unlink()
    assert parse_table(run_command(*BASE))["run"]["test, %"]
    (tested,) = Path("runs").rglob("test.json")
    assert tested.parents[1] != summary_path.parent
    assert read_json(tested)["weights"] == expected_weights
    assert "1 runs, 1 of them finished" in run_command(*BASE)


class FilteredShapes(lightning_pcaug.SyntheticShapesDataModule):
    def __init__(self, class_count: int = 8, comment: str = "", **kwargs):
        super().__init__(**kwargs)
        self.class_count = class_count

    def load_shapes(self):
        shapes = super().load_shapes()
        return shapes.take((shapes.labels < self.class_count).nonzero()[0])


@pytest.mark.parametrize(
    ("flag", "expected"), [("class_count", "not ranked"), ("comment", "Best on validation")]
)
def test_ranking_follows_the_validation_shapes_not_the_flag(flag, expected, run_command):
    line = [*BASE, f"--data={__name__}.FilteredShapes", "--test=false"]
    assert expected in run_command(*line, "--vary", f"data.{flag}", "7", "8")


class WorkerData(BareData):
    def train_dataloader(self):
        # A lambda cannot be pickled, so only a forked worker can receive it.
        dataset = super().train_dataloader().dataset
        return DataLoader(dataset, 6, num_workers=1, collate_fn=lambda rows: default_collate(rows))


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms do not fork")
def test_a_users_loader_workers_are_forked_in_fit_and_in_a_study():
    flags = [f"--data={__name__}.WorkerData", TINY_NET, "--model.classifier.num_classes=5"]
    flags += [flag for flag in TINY if flag.startswith("--trainer")]
    run_pcaug("fit", *flags)
    run_pcaug("study", *flags, "--test=false", "--seeds", "0")
    first, second = (read_json(path) for path in Path("runs").rglob("summary.json"))
    assert first["train_epoch/loss"] == pytest.approx(second["train_epoch/loss"], rel=1e-4)
