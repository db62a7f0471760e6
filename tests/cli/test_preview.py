"""The output of `pcaug preview`."""

from pathlib import Path

import laspy
import pytest
import torch
from matplotlib.figure import Figure

from tests.cli.conftest import TINY, TINY_NET, capture_usage_error, run_pcaug
from tests.disk import limit_file_size
from tests.scenes.helpers import write_tiles


def test_a_named_file_is_not_overwritten():
    Path("mine.png").write_text("mine")
    with pytest.raises(SystemExit, match=r"mine\.png exists"):
        run_pcaug("preview", *TINY, TINY_NET, "--output=mine.png")
    assert Path("mine.png").read_text() == "mine"


def test_the_default_output_is_a_new_file():
    Path("preview.png").write_text("mine")
    run_pcaug("preview", *TINY, TINY_NET, "--count=1")
    assert Path("preview.png").read_text() == "mine"
    assert Path("preview-2.png").read_bytes().startswith(b"\x89PNG")


def test_several_methods_are_drawn_on_the_same_clouds(monkeypatch):
    calls = []
    monkeypatch.setattr(
        "lightning_pcaug.evaluation.preview.plot_clouds", lambda *args, **_: calls.append(args)
    )
    methods = ["none", "Ball: cutmix-k", "cutmix-r", "rotate-so3"]
    run_pcaug("preview", *TINY, TINY_NET, "--count=2", "--vary", *methods)
    ((views, _, rows, titles, _),) = calls
    assert list(views) == ["original", "none", "Ball", "cutmix-r", "rotate-so3"]
    original = views["original"].points
    assert torch.equal(views["none"].points, original)
    assert not torch.allclose(views["rotate-so3"].points, original)
    assert len(set(titles)) == 2
    for name in "Ball", "cutmix-r":
        is_own = views[name].source == 0
        assert torch.equal(views[name].points[is_own], original[is_own])
        assert not is_own[rows].all(1).any()
    assert torch.equal(views["Ball"].classes[1], views["cutmix-r"].classes[1])


@pytest.mark.parametrize(
    ("methods", "message"),
    [(["a: none", "a: rsmix"], "more than once"), (["data.seed", "1", "2"], "differ in data.seed")],
)
def test_methods_need_distinct_names_and_the_same_data(methods, message, capsys):
    assert message in capture_usage_error(capsys, "preview", *TINY, TINY_NET, "--vary", *methods)


def test_mixed_scene_crops_have_a_legend_and_no_class_titles(monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda self, *_, **__: figures.append(self))
    data = [f"--data.root={write_tiles(Path('tiles'))}", "--data.num_points=128"]
    run_pcaug("preview", "--config=scenes", "--config=mix3d", *data, "--count=1")
    assert [axes.get_title() for axes in figures[0].axes] == ["", ""]
    labels = [text.get_text() for text in figures[0].legends[0].get_texts()]
    assert labels == ["2 (ground)", "6 (building)"]


def test_a_numbering_with_a_reserved_las_code_gets_no_standard_names(monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda self, *_, **__: figures.append(self))
    root = write_tiles(Path("tiles"))
    for path in root.rglob("*.la[sz]"):
        scan = laspy.read(path)
        scan.classification[scan.classification == 6] = 8
        scan.write(path)
    data = [f"--data.root={root}", "--data.num_points=128", "--data.noise_classes=[]"]
    run_pcaug("preview", "--config=scenes", "--config=mix3d", *data, "--count=1")
    assert [text.get_text() for text in figures[0].legends[0].get_texts()] == ["2", "8"]


def test_a_full_disk_leaves_no_picture():
    with pytest.raises(SystemExit, match=r"look\.png"), limit_file_size(1000):
        run_pcaug("preview", *TINY, TINY_NET, "--count=1", "--output=look.png")
    assert not list(Path().iterdir())
