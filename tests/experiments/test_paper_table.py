"""The selection of rows and columns, bold best values, severity curves and pooled folds."""

import contextlib
import csv
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import t, ttest_rel

from lightning_pcaug import CORRUPTIONS, compare_runs
from lightning_pcaug.experiments.reports.metrics import get_mode, is_fraction
from lightning_pcaug.experiments.reports.tables import Score, format_latex_table
from lightning_pcaug.experiments.results.pooling import Fold
from lightning_pcaug.experiments.results.ranking import compute_fold_p_value
from tests.cli.conftest import capture_usage_error, parse_table, read_json, run_fit, run_pcaug
from tests.experiments.conftest import copy_run, update_json


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A tested run with robustness results, whose copies get chosen scores."""
    with contextlib.chdir(tmp_path_factory.mktemp("template")):
        run = run_fit("conventional").resolve()
        run_pcaug("test", "--ckpt_path", run / "checkpoints/best.ckpt")
        run_pcaug("robustness", "--ckpt_path", run / "checkpoints/best.ckpt", "--drop=[]")
    shutil.rmtree(run / "checkpoints")
    return run


def write_row(template, name, accuracies, fog=(0.5, 0.3), definition="a"):
    """Write a run for each accuracy. Each severity level of the benchmark costs 0.1."""
    for seed, accuracy in enumerate(accuracies):
        directory, levels = f"runs/{name}-{seed}", [accuracy - 0.1 * k for k in range(1, 6)]
        entries = {"test/accuracy": accuracy, "test/mean_class_accuracy": accuracy}
        copy_run(template, directory, {"seed_everything": seed}, name=name, presets=[], **entries)
        update_json(
            next(Path(directory).rglob("robustness.json")),
            clean=accuracy,
            corrupted=np.mean(levels),
            corruptions=dict.fromkeys(CORRUPTIONS, levels) | {"fog": fog},
            definitions={"fog": definition},
        )


@pytest.fixture
def _runs(template):
    write_row(template, "conventional", [0.7, 0.9], fog=(0.6, 0.4))
    write_row(template, "mine", [0.88, 0.92])


def read_table(path):
    return parse_table(Path(path).read_text("utf-8"))


@pytest.mark.usefixtures("_runs")
def test_the_default_table_has_only_informative_columns_and_the_csv_has_all(run_command):
    output = run_command("compare", "runs", "--table=table.csv")
    expected = ["run", "best val, %", "test, %", "corrupted, %", "mCE", "fog, %"]
    assert list(parse_table(output)["mine"]) == expected
    assert "Mean ± standard deviation over 2 seeds." in output
    assert "mCE is relative to conventional." in output
    row, _ = csv.DictReader(Path("table.csv").read_text("utf-8-sig").splitlines())
    assert {"seeds", "loss (mean)", "last val, % (mean)", "jitter, % (sd)"} <= row.keys()


@pytest.mark.usefixtures("_runs")
def test_rows_and_columns_are_selected_ordered_and_renamed(run_command):
    rows = ["--rows", "Ours: v2: mine", "Baseline: conventional"]
    columns = ["--columns", "Method: run", "OA: test", "corruptions", "mce"]
    run_command("compare", "runs", *rows, *columns, "--table=table.md", "--table=table.tex")
    ours, baseline = read_table("table.md").values()
    assert list(ours) == ["Method", "OA", *(f"{n}, %" for n in (*CORRUPTIONS, "fog")), "mCE"]
    cells = ["Method", "OA", "jitter, %", "fog, %", "mCE"]
    assert [[row[name] for name in cells] for row in (ours, baseline)] == [
        ["Ours: v2", "**90.0** ± 2.8", "**60.0** ± 2.8", "40.0 ± 0.0", "**0.80** ± 0.06"],
        ["Baseline", "80.0 ± 14.1", "50.0 ± 14.1", "**50.0** ± 0.0", "1.00 ± 0.28"],
    ]
    latex = Path("table.tex").read_text("utf-8")
    assert r"Method & OA~$\uparrow$ & scale~$\uparrow$ &" in latex
    assert r"mCE~$\downarrow$ \\" in latex
    assert r"Ours: v2 & \textbf{90.0}{\scriptsize\,$\pm$\,2.8} &" in latex


@pytest.mark.usefixtures("_runs")
def test_the_baseline_may_be_renamed_or_hidden():
    renamed = compare_runs(["runs"], "Ours", rows=["conventional", "Ours: mine"], columns=["mCE"])
    hidden = compare_runs(["runs"], "mine", rows=["conventional"], columns=["mCE"])
    for comparison in renamed, hidden:
        assert parse_table(str(comparison))["conventional"]["mCE"] == "1.25 ± 0.35"


def test_equal_means_are_all_bold_unless_no_row_is_worse(template):
    for name, accuracy in ("a", 0.9001), ("b", 0.9002), ("c", 0.8), ("d", float("nan")):
        write_row(template, name, [accuracy])
    compare_runs(["runs"], columns=["test", "fog"]).write(["table.md"])
    rows = read_table("table.md").values()
    assert [row["test, %"] for row in rows] == ["**90.0**", "**90.0**", "80.0", "nan"]
    assert {row["fog, %"] for row in rows} == {"40.0"}


def test_unequal_seed_counts_and_definitions_are_shown(template):
    write_row(template, "a", [0.9], definition="old")
    write_row(template, "b", [0.9, 0.8], fog=(0.1,), definition="new")
    rows = parse_table(str(compare_runs(["runs"]))).values()
    cells = ["seeds", "fog (version 1), %", "fog (version 2), %"]
    assert [[row[name] for name in cells] for row in rows] == [
        ["1", "40.0", ""],
        ["2", "", "10.0 ± 0.0"],
    ]


@pytest.mark.usefixtures("_runs")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--columns", "tset"], "; test; test mean class; corrupted; mCE; scale;"),
        (["--columns", "All: corruptions"], "one title to several columns"),
        (["--columns", "seeds"], "at least one score"),
        (["--columns", "A: test", "A: mCE"], "'A' more than once"),
        (["--rows", "Ours: min"], "none of the rows: conventional; mine"),
        (["--rows", "A: mine", "A: conventional"], "'A' more than once"),
    ],
)
def test_an_invalid_selection_is_a_usage_error(arguments, message, capsys):
    assert message in capture_usage_error(capsys, "compare", "runs", *arguments)


@pytest.mark.usefixtures("_runs")
def test_curves_have_a_panel_for_each_corruption_and_a_line_for_each_row(run_command, figures):
    run_command("compare", "runs", "--curves=all.pdf")
    assert [axes.get_title() for axes in figures[-1].axes] == [*CORRUPTIONS, "fog"]
    selection = ["--columns", "test", "Noise: jitter", "--rows", "_$x$: mine", "conventional"]
    run_command("compare", "runs", "--curves=one.pdf", *selection)
    (axes,), (legend,) = figures[-1].axes, figures[-1].legends
    assert (axes.get_title(), axes.get_ylabel()) == ("Noise", "accuracy, %")
    curves = np.array([line.get_ydata() for line in axes.lines])
    assert curves == pytest.approx(np.array([range(90, 30, -10), range(80, 20, -10)]))
    texts = [(text.get_text(), text.get_parse_math()) for text in legend.get_texts()]
    assert texts == [("_$x$", False), ("conventional", False)]


def test_curves_without_robustness_results_are_refused(template, run_command):
    next(Path(shutil.copytree(template, "runs/a")).rglob("robustness.json")).unlink()
    with pytest.raises(SystemExit, match="need robustness results"):
        run_command("compare", "runs", "--curves=curves.pdf", "--table=table.tex")
    assert list(Path().iterdir()) == [Path("runs")]


def test_regression_columns_have_their_own_units_and_directions(template):
    for name, error, r2 in ("a", 0.25, -0.5), ("b", 12.5, 0.5):
        entries = {"primary_metric": ["val/mae", "min"], "monitor": ["val/mae", "min"]}
        entries |= {"name": name, "best": {"val/mae": error}, "test/mae": error, "test/r2": r2}
        copy_run(template, f"runs/{name}", {}, **entries, **{"test/mae/accuracy": error})
    compare_runs(["runs"], columns=["test mae", "test r2", "test/mae/accuracy"]).write(["t.md"])
    assert list(read_table("t.md").values()) == [
        {"run": "a", "test MAE": "**0.2500**", "test R²": "-0.5000"}
        | {"test MAE accuracy": "**0.2500**"},
        {"run": "b", "test MAE": "12.5000", "test R²": "**0.5000**"}
        | {"test MAE accuracy": "12.5000"},
    ]
    assert (is_fraction("test/mae/accuracy"), get_mode("test/unknown")) == (False, None)


NAMES = [r"λ=0.5 & Δ² _a_ #1 50% \input{x} ~^$", "[a] --b ``c'' !` <|> *", "é ≤ ± \n x"]


def test_latex_keeps_names_as_text():
    latex = format_latex_table(["λ --Δ"], [["a\nb"]], comments=["note\n\\input{x}"])
    assert r"$\lambda$ -{}-$\Delta$ \\" in latex
    assert latex.splitlines()[0] == r"% note \input{x}"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX with booktabs")
def test_latex_compiles():
    rows = [[name, Score("-1.0", " ± 0.1 (1 of 2)", True)] for name in NAMES]
    Path("table.tex").write_text(format_latex_table(["βθπΩ", NAMES[0]], rows, ["min"], NAMES))
    source = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}"
    command = ["pdflatex", "-halt-on-error", "-draftmode", source + r"\end{document}"]
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL)


def test_a_scenes_mean_over_classes_is_its_miou(template):
    metric = ["val/part_miou", "max"]
    entries = {"primary_metric": metric, "monitor": metric, "best": {"val/part_miou": 0.5}}
    copy_run(template, "runs/a", {}, **entries)
    next(Path("runs").rglob("robustness.json")).unlink()
    path = next(Path("runs").rglob("test.json"))
    content = {k: v for k, v in read_json(path).items() if not k.startswith("test/")}
    path.write_text(json.dumps(content | {"test/part_miou": 0.6, "test/point_accuracy": 0.9}))
    assert parse_table(str(compare_runs(["runs"])))["conventional"] == {
        "run": "conventional",
        "best val mIoU, %": "50.0",
        "test mIoU, %": "60.0",
        "test point accuracy, %": "90.0",
    }


def write_folds(template, name, scores):
    for fold, score in enumerate(scores):
        entries = {"name": name, "best": {"val/accuracy": score}, "validation_size": 10_000}
        entries["replicate"] = {"seed_everything": 0, "data.seed": 0, "data.fold_index": fold}
        copy_run(template, f"runs/{name}{fold}", {"data.num_folds": 4}, **entries)


def test_folds_are_pooled_and_compared_in_pairs(template):
    write_folds(template, "a", [0.52, 0.72, 0.93, 0.62])
    write_folds(template, "b", [0.5, 0.7, 0.9, 0.6])
    comparison = compare_runs(["runs"])
    assert parse_table(str(comparison))["b"]["best val, %"] == "67.5 ± 17.1"
    assert "over 4 runs, one for each fold and seed" in comparison.notes[0]
    assert "beyond the noise (corrected paired t-test over folds" in comparison.notes[-1]
    shutil.rmtree("runs/b2")
    first, *_, last = compare_runs(["runs"]).notes
    assert "b has only 3 of 4 folds" in first
    assert "not ranked" in last


def test_the_p_value_over_folds_has_the_corrected_variance():
    scores = [0.5, 0.7, 0.9, 0.6, 0.8], [0.45, 0.71, 0.8, 0.58, 0.7]
    first, second = ({Fold(0, k): score for k, score in enumerate(each)} for each in scores)
    statistic = ttest_rel(*scores).statistic / np.sqrt(1 + 5 / 4)
    assert compute_fold_p_value(first, second, 5) == pytest.approx(2 * t.sf(statistic, 4))
    assert compute_fold_p_value(first, first, 5) == 1
