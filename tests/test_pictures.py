"""The captions of previews, and the orientation of clouds in W&B."""

import json

import numpy as np
import pytest
import torch
import wandb
from lightning.pytorch.loggers import WandbLogger
from matplotlib.figure import Figure
from torch.utils.data import DataLoader, TensorDataset

import lightning_pcaug as pcaug
from lightning_pcaug.evaluation.preview import draw_preview
from tests.parts import BareData, TinyNet, build_loader, build_shapes, build_trainer


class Quarter(pcaug.Mixer):
    def mix(self, pairs):
        size = pairs.a.shape[1]
        return (torch.arange(size) < size // 4).expand(len(pairs.a), -1)


@pytest.fixture
def figures(monkeypatch):
    saved = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: saved.append(figure))
    return saved


def get_titles(figure, row_count):
    return np.array([axes.get_title().replace("\n", " ") for axes in figure.axes]).reshape(
        row_count, -1
    )


def test_a_mix_names_both_classes_and_their_weights(figures, tmp_path):
    points, names = torch.randn(4, 24, 3), ["chair", "$5 lamp$", "a very long name indeed", "sofa"]
    mixed = Quarter(p=1)(points, torch.arange(4))
    pcaug.plot_clouds(mixed.views(points), tmp_path / "mix.png", class_names=names)
    own, partners, mixes = get_titles(figures[0], 3)
    assert list(own) == names
    assert list(partners) == [names[row] for row in mixed.partner]
    assert list(mixes) == [f"75% {a} + 25% {b}" for a, b in zip(own, partners, strict=True)]


def test_a_caption_gives_the_label_weight_or_says_not_mixed():
    points, labels = torch.randn(16, 24, 3), torch.arange(16)
    mixed = pcaug.PointMixup(p=0.5)(points, labels)
    assert 0 < mixed.weight.count_nonzero() < 16
    for row, weight in enumerate(mixed.weight):
        ending = f" + {weight:.0%} class {mixed.partner[row]}" if weight else "not mixed"
        assert mixed.views(points)["mix"].format_caption(row, []).endswith(ending)


@pytest.mark.parametrize("data", [build_shapes(), BareData()], ids=["named", "numbered"])
def test_a_preview_names_the_partner_that_was_drawn(data, figures, tmp_path):
    data.prepare_data()
    data.setup("fit")
    module = pcaug.CutMixModule(TinyNet(8), Quarter(p=1))
    draw_preview(module, data, tmp_path / "look.png")
    own, partners, mixes = get_titles(figures[0], 3)
    assert {*own, *partners} <= {*getattr(data, "class_names", (f"class {k}" for k in range(5)))}
    assert list(mixes) == [f"75% {a} + 25% {b}" for a, b in zip(own, partners, strict=True)]


def test_clouds_in_wandb_are_upright_and_are_not_mirrored(tmp_path):
    cloud = next(iter(build_loader()))[0][0]
    data = DataLoader(TensorDataset(cloud.expand(2, -1, -1), torch.arange(2)), 2)
    module = pcaug.CutMixModule(TinyNet(2), Quarter(p=1))
    logger = WandbLogger(save_dir=tmp_path, mode="offline")
    build_trainer(logger=logger, callbacks=pcaug.WandbClouds(count=1)).fit(module, data)
    wandb.finish()
    file = next(tmp_path.glob("wandb/offline-run-*/files/media/object3D/**/original*"))
    logged = np.array(json.loads(file.read_text()))[:, :3]
    matrix = np.linalg.lstsq(cloud.numpy(), logged, rcond=None)[0]
    assert logged[:, 2] == pytest.approx(cloud[:, 1].numpy())
    assert matrix @ matrix.T == pytest.approx(np.eye(3), abs=1e-5)
    assert np.linalg.det(matrix) == pytest.approx(1)


def test_a_legend_reads_row_by_row(figures, tmp_path):
    names = [f"part {index}" for index in range(7)]
    pcaug.plot_clouds({"": torch.randn(2, 8, 3)}, tmp_path / "parts.png", part_names=names)
    figures[0].draw_without_rendering()
    texts = figures[0].legends[0].get_texts()
    corners = {text.get_text(): text.get_window_extent().p0.round() for text in texts}
    assert 1 < len({y for _, y in corners.values()}) < len(names)
    assert sorted(names, key=lambda name: (-corners[name][1], corners[name][0])) == names
