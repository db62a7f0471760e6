"""The commands of docs/paper.md and of the manual's cross-validation, on small data."""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from lightning_pcaug.experiments.reports.comparison import Comparison
from tests.cli.conftest import TINY, TINY_NET, parse_table, read_json, run_pcaug

DOCS = Path(__file__).parents[2] / "docs"
# Synthetic data replaces ModelNet40, and one baseline is enough.
SKIPPED_WORDS = ("--data.root", "DIR", "cutmix-k", "rsmix")


def read_blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (DOCS / page).read_text())


def split_command(block):
    return shlex.split(block.replace("\\\n", " "))[1:]


def test_a_mixer_in_a_users_file_reaches_the_table_and_the_figures(figures, request, monkeypatch):
    request.addfinalizer(lambda: sys.modules.pop("mine", None))
    Path("mine.py").write_text(*read_blocks("paper.md", "python"))
    preview, study, compare = (
        [word for word in split_command(block) if not word.endswith(SKIPPED_WORDS)]
        for block in read_blocks("paper.md", "sh")
    )
    run_pcaug(*preview, *TINY)
    assert figures[-1].axes[-6].get_ylabel() == "PlaneMix"
    with monkeypatch.context() as patch:
        patch.setattr(Comparison, "write", lambda *_, **__: None)
        run_pcaug(*study, *TINY, TINY_NET, "--seeds", "0", "--jobs=1")
    run_pcaug(*compare)
    header, *rows = (line for line in Path("table.tex").read_text().splitlines() if " & " in line)
    assert header.count(" & ") == 10
    assert [row.partition(" & ")[0] for row in rows] == ["No mixing", "PlaneMix (ours)"]
    assert rows[0].partition("&")[2].count(".") == 10
    assert [len(axes.lines) for axes in figures[-1].axes] == [2] * 8


def test_a_grouped_five_fold_regression_study_runs_from_one_command(run_command):
    rng, lines = np.random.default_rng(0), ["file,height,site"]
    Path("trees").mkdir()
    for index, height in enumerate(rng.uniform(10, 30, 40)):
        np.save(f"trees/{index}.npy", rng.random((32, 3)) * [2, height, 2])
        lines.append(f"{index}.npy,{height},site {index % 10}")
    Path("trees.csv").write_text("\n".join(lines))
    (block,) = (block for block in read_blocks("studies.md", "sh") if "num_folds" in block)
    line = [word for word in split_command(block) if word != "none"]
    line += [TINY_NET, "--data.num_points=24", "--trainer.max_epochs=1", "--jobs=1"]
    output = run_command(*line)

    runs = [path.parent for path in Path("runs").rglob("summary.json")]
    configs = [yaml.safe_load((run / "config.yaml").read_text()) for run in runs]
    assert sorted(config["data"]["init_args"]["fold_index"] for config in configs) == [*range(5)]
    errors = [read_json(path)["test/mae"] for path in Path("runs").rglob("test.json")]
    (row,) = parse_table(output).values()
    assert list(row) == ["run", "best val NMAE", "test MAE", "test RMSE", "test R²", "test NMAE"]
    statistics = list(map(float, row["test MAE"].split(" ± ")))
    assert statistics == pytest.approx([np.mean(errors), np.std(errors, ddof=1)], abs=0.01)
    assert "over 5 runs, one for each fold and seed" in output
