"""Scores under the user's own corruptions, rotations and occlusion."""

import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import lightning_pcaug as pcaug
from lightning_pcaug.config.corruptions import parse_corruptions
from lightning_pcaug.config.errors import UsageError
from lightning_pcaug.experiments.reports.comparison import Comparison
from tests.cli.conftest import TINY, TINY_NET, parse_table, read_json, run_fit, run_pcaug
from tests.scenes.helpers import write_tiles

SOURCE = """
import lightning_pcaug as pcaug

class Lift(pcaug.Transform):
    def __init__(self, height: float, factor: float = 1):
        super().__init__()
        self.height = height * factor

    def move(self, xyz, rng):
        return xyz + self.height, None

def keep(points, count=4):
    return points[:, :count]
"""


@pytest.fixture
def _user_module(monkeypatch):
    Path("my_corruptions.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("my_corruptions", None)


class Recorder(nn.Module):
    """Predicts class 1 where the first x is above 10, and keeps its inputs."""

    def __init__(self):
        super().__init__()
        self.inputs = []

    def forward(self, points):
        self.inputs.append(points)
        return torch.stack([torch.full((len(points),), 10), points[:, 0, 0]], 1)


POINTS = torch.rand(6, 32, 3, generator=torch.Generator().manual_seed(0))
LABELS = torch.zeros(6, dtype=torch.int64)


def record_inputs(corruptions, **options):
    model = Recorder()
    pcaug.corruption_accuracies(model, POINTS, LABELS, corruptions=corruptions, **options)
    return model.inputs


def test_each_level_is_scored_on_a_copy_of_the_clean_clouds():
    @pcaug.accepts_clouds
    def shift_in_place(clouds, rng=None):
        clouds.points.add_(20)
        return clouds

    corruptions = {"far": shift_in_place, "shift": [lambda x: x + 5, lambda x: x + 20]}
    scores = pcaug.corruption_accuracies(Recorder(), POINTS, LABELS, corruptions=corruptions)
    assert scores == {"far": [0], "shift": [1, 0]}


def test_global_random_numbers_follow_the_seed_and_are_restored():
    def add_noise(points):
        return points + torch.rand_like(points) + np.random.rand() + random.random()  # noqa: NPY002

    state = torch.get_rng_state()
    (first,) = record_inputs({"noise": add_noise})
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(first, torch.cat(record_inputs({"renamed": add_noise}, batch_size=4)))
    assert not torch.equal(first, *record_inputs({"noise": add_noise}, seed=1))


@pytest.mark.parametrize(("up_axis", "index"), [("y", 1), ("z", 2)])
def test_the_z_protocol_keeps_heights_and_the_so3_protocol_only_distances(up_axis, index):
    about_up, arbitrary = record_inputs(["rotate_z", "rotate_so3"], up_axis=up_axis)
    for rotated in about_up, arbitrary:
        torch.testing.assert_close(rotated.norm(dim=2), POINTS.norm(dim=2))
        assert not torch.allclose(rotated, POINTS, atol=0.1)
    torch.testing.assert_close(about_up[..., index], POINTS[..., index])
    assert not torch.allclose(arbitrary[..., index], POINTS[..., index], atol=0.1)


def test_occlusion_removes_more_points_at_each_level():
    sizes = [points.shape[1] for points in record_inputs(["occlusion"])]
    assert sizes == pytest.approx([32 * (1 - 0.15 * level) for level in range(1, 6)], abs=1)


def test_clouds_of_unequal_sizes_are_scored_without_padding():
    @pcaug.accepts_clouds
    def truncate(clouds, rng=None):
        return pcaug.pack_padded(clouds, [1, 2, 3, 4, 5, 6])

    assert [x.shape[:2] for x in record_inputs({"cut": truncate})] == [(1, n) for n in range(1, 7)]


@pytest.mark.parametrize(
    ("corruptions", "message"),
    [
        (["fog"], "not one of scale, jitter"),
        ({"jitter": pcaug.Jitter()}, "use another name"),
        ({"a": pcaug.Jitter}, "must be a transform or a function"),
        ({"a": []}, "must be a transform or a function"),
        ({"a": pcaug.Compose([pcaug.PointCutMix()])}, "has a mixer"),
        ({"a": [torch.clone, lambda points: points / 0]}, "'a' at level 2 .* not finite"),
    ],
)
def test_an_invalid_corruption_is_refused(corruptions, message):
    with pytest.raises(ValueError, match=message):
        record_inputs(corruptions)


def test_scenes_are_refused_before_any_training():
    with pytest.raises(SystemExit, match="does not score scenes"):
        run_pcaug(
            *("study", "--config=scenes", "--robustness=true"),
            f"--data.root={write_tiles(Path('tiles'))}",
        )
    assert not Path("runs").exists()


def test_mce_ignores_corruptions_outside_the_benchmark():
    scores, baseline = (dict.fromkeys(pcaug.CORRUPTIONS, (x,)) for x in (0.75, 0.5))
    assert pcaug.mean_corruption_error(scores | {"fog": [0]}, baseline | {"fog": [1]}) == 0.5


@pytest.mark.usefixtures("_user_module")
def test_the_command_line_gives_a_value_for_each_level():
    texts = ["up: my_corruptions.Lift height=1e-1,2 factor=3", "my_corruptions.keep count=2,1"]
    corruptions = parse_corruptions([*texts, "RandomFlip axes=[x,y]", "jitter", "benchmark"])
    assert list(corruptions)[:4] == ["up", "keep", "RandomFlip", "jitter"]
    assert [step.height for step in corruptions["up"].steps] == pytest.approx([0.3, 6])
    assert [step(POINTS).shape[1] for step in corruptions["keep"].steps] == [2, 1]
    assert len(corruptions["RandomFlip"].steps) == 1


@pytest.mark.usefixtures("_user_module")
@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["oclusion"], "expected one of benchmark, .*occlusion"),
        (["absent.Fog"], "cannot import absent.Fog"),
        (["my_corruptions.Lift"], "height"),
        (["my_corruptions.keep cont=2"], "cont"),
        (["Jitter sigma=0.1, 0.2"], "without spaces"),
        (["Jitter sigma=1,2,3 clip=1,2"], "1 value, or 3"),
        (["jitter: Jitter"], "use another name"),
        (["Jitter sigma=1", "Jitter sigma=2"], "two corruptions are named 'Jitter'"),
    ],
)
def test_an_invalid_command_line_is_a_usage_error(texts, message):
    with pytest.raises(UsageError, match=message):
        parse_corruptions(texts)


@pytest.mark.usefixtures("_user_module")
def test_added_corruptions_change_neither_the_benchmarks_scores_nor_its_mce(monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    run = run_fit("conventional")
    line = ["robustness", "--ckpt_path", run / "checkpoints/best.ckpt", "--drop=[]"]
    benchmark = read_json(run_pcaug(*line) / "robustness.json")
    line += ["--corruptions", "$up$: my_corruptions.Lift height=0,9", "rotate_so3"]
    added = read_json(run_pcaug(*line) / "robustness.json")
    assert (added["corrupted"], added["corruptions"]["$up$"][0]) == (None, added["clean"])
    with pytest.raises(SystemExit, match="needs --corruptions benchmark"):
        run_pcaug(*line, "--baseline", run)

    row = parse_table(str(pcaug.compare_runs([run])))["conventional"]
    assert (row["mCE"], row["corrupted, %"]) == ("1.00", f"{100 * benchmark['corrupted']:.1f}")
    assert row["$up$, %"] == f"{100 * np.mean(added['corruptions']['$up$']):.1f}"

    both = read_json(run_pcaug(*line, "benchmark", "--baseline", run) / "robustness.json")
    assert both["corruptions"] == benchmark["corruptions"] | added["corruptions"]
    assert (both["corrupted"], both["mCE"]) == (benchmark["corrupted"], {str(run): 1})


@pytest.mark.usefixtures("_user_module")
def test_a_study_rescores_an_edited_corruption_without_training_again(capsys, monkeypatch):
    monkeypatch.setattr(Comparison, "write", lambda *_, **__: 0)
    line = ["study", *TINY, TINY_NET, "--config=rotate-z", "--seeds", "0", "--test=false"]
    line += ["--corruptions", "rotate_z", "my_corruptions.keep count=2,1"]
    with pytest.raises(SystemExit, match=r"^2$"):
        run_pcaug(*line, "my_corruptions.absent")
    assert not Path("runs").exists()
    for source, result_count in (SOURCE, 1), (SOURCE, 1), (SOURCE.replace(":count", "-count:"), 2):
        Path("my_corruptions.py").write_text(source)
        capsys.readouterr()
        run_pcaug(*line)
        assert len(list(Path().rglob("robustness.json"))) == result_count
        columns = ["run", "best val, %", "val rotate_z, %", "val keep, %"]
        assert list(parse_table(capsys.readouterr().out)["rotate-z"]) == columns
    assert len(list(Path().rglob("summary.json"))) == 1
