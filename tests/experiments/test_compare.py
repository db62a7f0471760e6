"""`pcaug compare`, and the tables and figures behind it."""

import csv
import itertools
import shutil
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import trimesh
from lightning.pytorch import Callback
from scipy.stats import ttest_ind

from lightning_pcaug.experiments import compare_runs
from lightning_pcaug.experiments.identity import identify_run
from lightning_pcaug.experiments.reports import tables
from lightning_pcaug.experiments.reports.figures import plot_confusion, select_most_confused
from lightning_pcaug.experiments.results.loading import load_config
from lightning_pcaug.experiments.results.ranking import compute_p_value
from lightning_pcaug.experiments.settings import flatten_settings
from tests.cli.conftest import (
    STORED,
    TINY_NET,
    configure,
    parse_table,
    read_json,
    run_fit,
    run_pcaug,
    write_mesh_directory,
)
from tests.experiments.conftest import copy_run, fit_cutmix, update_json

UNIQUE_NUMBERS = itertools.count(1)


def score_run(run, *flags, name="best"):
    """Test a checkpoint and give the result a unique accuracy. Return that as a table shows it."""
    directory = run_pcaug("test", "--ckpt_path", run / f"checkpoints/{name}.ckpt", *flags)
    accuracy = next(UNIQUE_NUMBERS) / 1000
    update_json(directory / "test.json", **{"test/accuracy": accuracy})
    return f"{100 * accuracy:.1f}"


@pytest.fixture
def compare(run_command):
    """A function that returns the rows of a comparison, and keeps its output as `text`."""

    def run(*arguments):
        run.text = run_command("compare", *arguments or ["runs"], "--columns=all")
        return parse_table(run.text)

    return run


def test_seeds_are_pooled_across_data_seeds(compare, figures):
    runs = [fit_cutmix(f"--seed_everything={seed}", f"--data.seed={seed}") for seed in range(3)]
    tested = [float(score_run(run)) for run in runs]
    fit_cutmix("--model.mixer.p=1")
    fit_cutmix("--model.mixer.p=1", "--trainer.log_every_n_steps=2")
    rows = compare()
    assert {label: row["seeds"] for label, row in rows.items()} == {
        "cutmix-k model.mixer.p=0.5": "3",
        "cutmix-k model.mixer.p=1.0": "1",
    }
    row = rows["cutmix-k model.mixer.p=0.5"]
    assert row["test, %"] == f"{np.mean(tested):.1f} ± {np.std(tested, ddof=1):.1f}"
    best = [100 * read_json(run / "summary.json")["best"]["val/accuracy"] for run in runs]
    assert row["best val, %"] == f"{np.mean(best):.1f} ± {np.std(best, ddof=1):.1f}"
    assert "1 run(s) that repeat a seed are left out" in compare.text
    compare_runs(["runs"]).write(["figure.png"])
    figure = figures[-1]
    seeds = [line for line in figure.axes[1].lines if line.get_marker() == "o"]
    assert seeds[0].get_xdata().tolist() == pytest.approx(tested)
    assert len(set(seeds[0].get_ydata())) == 3
    assert len(figure.legends[0].get_texts()) == 2
    with pytest.raises(SystemExit, match="no finished run"):
        run_pcaug("compare", "absent")


def test_each_other_test_protocol_has_its_own_row(compare):
    run = fit_cutmix()
    expected = {"cutmix-k": score_run(run, "--data.batch_size=3")}
    for flag in "model.votes=3", "data.num_points=30", "trainer.limit_test_batches=1":
        expected[f"cutmix-k, scored with {flag}"] = score_run(run, f"--{flag}")
    expected["cutmix-k, scored with checkpoint=last.ckpt"] = score_run(run, name="last")
    other = fit_cutmix("--seed_everything=1", "--trainer.default_root_dir=other")
    shutil.copy(other / "checkpoints/best.ckpt", run / "checkpoints")
    expected["cutmix-k, scored with checkpoint=another best.ckpt"] = score_run(run)
    assert {label: row["test, %"] for label, row in compare().items()} == expected


def test_data_is_identified_by_its_shapes_not_its_location(compare, monkeypatch, tmp_path):
    data = write_mesh_directory("a", "b")
    run = fit_cutmix(*data).resolve()
    shutil.copytree("meshes", "moved")
    fit_cutmix(*data, "--data.root=moved", "--seed_everything=1")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    accuracy = score_run(run, "--data.root=../moved")
    monkeypatch.chdir(tmp_path)
    assert compare("runs", "elsewhere")["cutmix-k"]["test, %"] == f"{accuracy} (1 of 2)"

    for k in range(20):
        trimesh.creation.box([2, 3, 4 + k]).export(f"meshes/a/new{k}.stl")
    score_run(run)
    fit_cutmix(*data, "--seed_everything=2")
    first, retested, second = compare()
    assert (first, second) == ("cutmix-k data.version=1", "cutmix-k data.version=2")
    assert retested.startswith(f"{first}, scored with test shapes=")
    assert "validated on different shapes" in compare.text


def test_labels_show_overridden_components_and_history(compare):
    run_fit("pointnet", "cutmix-k")
    run_fit(
        "dgcnn",
        "cutmix-k",
        flags=["--model.classifier=tests.parts.EightWays", "--model.mixer.mode=random"],
    )
    first = run_fit("none", flags=[TINY_NET, "--data.num_points=30"])
    run_pcaug("fit", "--ckpt_path", first / "checkpoints/last.ckpt", "--trainer.max_epochs=2")
    net = "model.classifier=tests.parts.TinyNet"
    assert set(compare()) == {
        "tests.parts.TinyNet+cutmix-k",
        "tests.parts.EightWays+PointCutMix-random",
        f"none trainer.max_epochs=1 {net}",
        f"none trainer.max_epochs=2 earlier=(trainer.max_epochs=1) {net}",
    }
    assert "data.num_points is 24 in " in compare.text


def test_a_resumed_segmentation_run_is_pooled_with_the_other_seeds(compare):
    presets = "segmentation", "dgcnn-small"
    interrupted = run_fit(*presets, flags=["--data.parts=true"])
    (interrupted / "summary.json").unlink()
    run_pcaug("fit", "--ckpt_path", interrupted / "checkpoints/last.ckpt")
    run_fit(*presets, flags=["--data.parts=true", "--seed_everything=1"])
    assert [row["seeds"] for row in compare().values()] == ["2"]


class CustomMonitor(Callback):
    """It may affect training, although Lightning's callbacks with such names do not."""


def test_a_callback_that_changes_training_makes_another_row(compare):
    fit_cutmix()
    fit_cutmix("--seed_everything=1", "--trainer.callbacks=LearningRateMonitor")
    fit_cutmix("--trainer.callbacks=EarlyStopping", "--trainer.callbacks.monitor=val/loss")
    fit_cutmix(f"--trainer.callbacks={__name__}.CustomMonitor")
    assert [row["seeds"] for row in compare().values()] == ["2", "1", "1"]


def test_format_1_run_directories_are_compared(compare):
    rows = compare(STORED)
    assert list(rows) == [
        "pointnet+cutmix-k",
        "pointnet+cutmix-k, scored with model.votes=3",
        "DGCNN",
    ]
    row, runs = rows["pointnet+cutmix-k"], sorted(STORED.iterdir())
    losses = [read_json(runs[k] / "summary.json")["train_epoch/loss"] for k in (0, 2)]
    assert row["loss"] == f"{np.mean(losses):.2f} ± {np.std(losses, ddof=1):.2f}"
    assert (row["best val, %"], row["corrupted, %"]) == ("12.5 ± 0.0", "12.5 (1 of 2)")
    assert rows["DGCNN"]["test, %"] == "12.5"

    # Its config.yaml trains on the same clouds, so it can be a baseline, and a seed of the row.
    again = [
        "--config",
        runs[0] / "config.yaml",
        "--seed_everything=5",
        "--trainer.accelerator=cpu",
    ]
    checkpoint = run_pcaug("fit", *again) / "checkpoints/best.ckpt"
    scores = run_pcaug("robustness", "--ckpt_path", checkpoint, "--drop=[]", "--baseline", runs[0])
    results = read_json(scores / "robustness.json")
    assert results["mCE"][str(runs[0])] == pytest.approx((1 - results["corrupted"]) / 0.875)
    assert compare(STORED, "runs")["pointnet+cutmix-k"]["seeds"] == "3"


def test_rows_are_ranked_by_validation_with_a_significance_test():
    run = fit_cutmix("--trainer.default_root_dir=original")
    assert read_json(run / "summary.json")["validation_size"] == 8
    expected_texts = {
        (0.5, 0.51, 0.52): "30.0 points ahead of b. The lead is beyond the noise",
        (0.7, 0.8, 0.9): "1.0 points ahead of b. The lead is within the noise",
        (0.5,): "One seed cannot tell",
    }
    for index, (lower_values, expected) in enumerate(expected_texts.items()):
        for name, values, tested in ("b", lower_values, 0.99), ("a", [0.8, 0.81, 0.82], 0.1):
            for seed, value in enumerate(values):
                entries = {"best": {"val/accuracy": value}, "test/accuracy": tested}
                entries |= {"name": name, "validation_size": 100}
                copy_run(run, f"{index}/{name}{seed}", {"seed_everything": seed}, **entries)
        ranking = compare_runs([str(index)]).notes[-1]
        assert "Best on validation: a, with val/accuracy 81.0" in ranking
        assert expected in ranking


def test_the_p_value_is_welchs_with_a_minimum_deviation():
    first, second = [0.1, 0.4, 0.3], [0.5, 0.9, 0.6, 1.0]
    expected = ttest_ind(first, second, equal_var=False).pvalue
    assert compute_p_value(first, second) == pytest.approx(expected)
    assert compute_p_value([0.5, 0.5], [0.6, 0.6]) == 1
    assert compute_p_value([0.5, 0.5], [0.6, 0.6], metric_resolution=0.1) > 0.05


def test_names_stay_text_in_every_format(compare, figures):
    name = r"=1+1 a|b <i> $x^2$ 5% \input{é}"
    summary = read_json(fit_cutmix(f"--name={name}") / "summary.json")
    compare("runs", "--table=out/a.csv", "--table=out/a.tex", "--table=out/a.md")
    (row,) = csv.DictReader(Path("out/a.csv").read_text("utf-8-sig").splitlines())
    assert row["run"] == f"'{name}"
    assert float(row["loss (mean)"]) == pytest.approx(summary["train_epoch/loss"], abs=1e-6)
    assert (
        r"=1+1 a\textbar{}b \textless{}i\textgreater{} \$x\textasciicircum{}2\$ 5\% "
        r"\textbackslash{}input\{é\} & 1 &"
    ) in Path("out/a.tex").read_text("utf-8")
    assert r"| =1+1 a\|b \<i\> \$x^2\$ 5% \\input{é} |" in Path("out/a.md").read_text("utf-8")
    assert not figures[-1].axes[0].get_yticklabels()[0].get_parse_math()
    markdown = tables.format_markdown_table(["run"], [["a\n*c* night_stand"]])
    assert markdown.splitlines()[2] == r"| a \*c\* night_stand |"


def test_a_confusion_matrix_shows_counts(figures):
    plot_confusion(np.array([[3, 1], [0, 12]]), ["a", "b"], Path("unused.png"))
    cells = {text.get_position(): text.get_text() for text in figures[0].axes[0].texts}
    assert cells == {(0, 0): "3", (1, 0): "1", (1, 1): "12"}


def test_a_confusion_matrix_of_many_classes_is_bounded():
    counts = 5 * np.eye(800, dtype=int)
    counts[700, 600] = 9
    plot_confusion(counts, ["long name " * 50] * 800, Path("many.png"))
    assert max(matplotlib.image.imread("many.png").shape) < 1600
    assert select_most_confused(counts, 2).tolist() == [600, 700]


@pytest.mark.parametrize("name", ["dgcnn+edgeconv-augment", "pointnet2+wolfmix"])
def test_a_format_1_config_gains_only_settings_at_their_defaults(name):
    path = Path(__file__).parents[1] / f"modules/stored/format-1-{name}.yaml"
    shutil.copy(path, "config.yaml")
    stored = flatten_settings(load_config(Path()))
    configuration = configure(f"--config={path}")
    current = identify_run(configuration.config, configuration.module, None, None, {})
    gained = {name for name in current.settings.keys() - stored if name.startswith("model")}
    assert gained <= set(current.default_settings)
