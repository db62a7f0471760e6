"""The files that `pcaug compare` writes, and how its work grows with the number of runs."""

import contextlib
import cProfile
import pstats
import shutil
from pathlib import Path

import pytest

from tests.cli.conftest import STORED, capture_usage_error, parse_table, run_fit, run_pcaug
from tests.disk import limit_file_size
from tests.experiments.conftest import copy_run


@pytest.mark.parametrize("flag", ["--table=notes.md", "--plot=mine.png"])
def test_an_existing_file_is_refused_before_anything_is_written(flag):
    path = Path(flag.partition("=")[2])
    path.write_text("mine")
    with pytest.raises(SystemExit, match=f"{path} exists"):
        run_pcaug("compare", STORED, "--table=new.csv", flag)
    assert list(Path().iterdir()) == [path]
    assert path.read_text() == "mine"


def test_the_default_figure_takes_an_unused_name(capsys):
    Path("comparison.png").write_text("mine")
    run_pcaug("compare", STORED)
    assert capsys.readouterr().out.endswith("Wrote comparison-2.png\n")
    assert Path("comparison.png").read_text() == "mine"
    assert Path("comparison-2.png").read_bytes().startswith(b"\x89PNG")


def test_a_full_disk_leaves_no_file_that_blocks_the_rerun(capsys):
    line = ["compare", STORED, "--table=table.csv", "--plot=figure.png"]
    with pytest.raises(SystemExit, match=r"^[^\n]*figure.png'$"), limit_file_size(5000):
        run_pcaug(*line)
    assert list(Path().iterdir()) == []
    run_pcaug(*line)
    assert {path.name for path in Path().iterdir()} == {"table.csv", "figure.png"}


def test_an_unknown_or_unscored_baseline_is_reported(capsys):
    assert "none of the rows: pointnet+cutmix-k; DGCNN" in capture_usage_error(
        capsys, "compare", STORED, "--baseline=absent"
    )
    run_pcaug("compare", STORED, "--baseline=DGCNN")
    assert "It is missing for pointnet+cutmix-k" in capsys.readouterr().out


@pytest.fixture(scope="module")
def tested_run(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("tested")):
        run = run_fit().resolve()
        run_pcaug("test", "--ckpt_path", run / "checkpoints/best.ckpt")
    shutil.rmtree(run / "checkpoints")
    return run


@pytest.mark.parametrize("setting", ["seed_everything", "trainer.max_epochs"])
def test_the_number_of_calls_is_linear_in_the_runs(setting, tested_run, capsys, monkeypatch):
    monkeypatch.setattr(
        "lightning_pcaug.experiments.reports.figures.plot_comparison", lambda *_: None
    )
    run_pcaug("compare", tested_run)  # imports and caches are not counted
    call_counts = []
    for start in 0, 30, 60:
        for index in range(start, start + 30):
            copy_run(tested_run, f"runs/{index}", {setting: index + 1})
        capsys.readouterr()
        with cProfile.Profile() as profile:
            run_pcaug("compare", "runs", "--columns=all")
        assert (
            sum(int(row["seeds"]) for row in parse_table(capsys.readouterr().out).values())
            == start + 30
        )
        call_counts.append(pstats.Stats(profile).total_calls)
    first, second, third = call_counts
    assert third - second == pytest.approx(second - first, rel=0.02)


def test_sampled_test_scores_are_not_pooled_with_those_of_whole_files(tested_run, capsys):
    for seed, scores in enumerate([{}, {"test/sampled_instance_miou": 0.9}]):
        settings = {"seed_everything": seed, "data.part_labels": "part"}
        scores |= {"test/instance_miou": [0.9, 0.6][seed]}
        copy_run(tested_run, f"runs/{seed}", settings, **scores)
    capsys.readouterr()
    run_pcaug("compare", "runs")
    row = parse_table(capsys.readouterr().out)["run"]
    assert row["test mIoU, %"] == "60.0 (1 of 2)"
    assert row["test mIoU of sampled points, %"] == "90.0 (1 of 2)"
