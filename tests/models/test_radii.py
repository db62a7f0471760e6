"""Ball radii follow the number of points, and stored networks keep theirs."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lightning_pcaug as pcaug
from lightning_pcaug.serialization.metadata import METADATA_KEY
from tests.parts import build_shapes, build_trainer

# Each network's arguments, and its published radii.
NETWORKS = {
    "PointNet2": ({}, [0.2, 0.4]),
    "PointNet2Segmenter": ({"num_categories": 0}, [0.2, 0.4]),
    "RSCNN": ({}, [0.23, 0.32]),
    "PointNeXt": ({"width": 4}, [0.15 * 1.5**n for n in range(4)]),
    "PointNeXtSegmenter": ({"width": 4, "num_categories": 0}, [0.1 * 2.5**n for n in range(4)]),
    "AdaptPointGenerator": ({"width": 4}, [0.1, 0.2, 0.4, 0.8]),
}


@pytest.fixture
def measure_radii(monkeypatch):
    radii = []

    def record_radius(points, centres, radius, k):
        radii.append(radius)
        return pcaug.ball_query(points, centres, radius, k)

    for file in "set_abstraction", "rscnn":
        monkeypatch.setattr(f"lightning_pcaug.models.{file}.ball_query", record_radius)

    @torch.no_grad()
    def measure_radii(network, point_count):
        radii.clear()
        network.eval()(F.normalize(torch.randn(1, point_count, 3), dim=2))
        return list(radii)

    return measure_radii


@pytest.mark.parametrize("name", NETWORKS)
def test_radii_are_published_at_1024_points_and_larger_below(name, measure_radii):
    arguments, published = NETWORKS[name]
    network = getattr(pcaug, name)(**arguments)
    assert measure_radii(network, 1024) == measure_radii(network, 2048) == published
    # The second of two levels receives 128 points instead of 512.
    factors = [math.sqrt(8), 2] if len(published) == 2 else [math.sqrt(8)] * 4
    expected = [radius * factor for radius, factor in zip(published, factors, strict=True)]
    assert measure_radii(network, 128) == pytest.approx(expected)


@pytest.mark.parametrize("name", NETWORKS)
def test_an_explicit_radius_is_not_scaled(name, measure_radii):
    arguments, published = NETWORKS[name]
    network = getattr(pcaug, name)(radius=published[0] / 2, **arguments)
    assert measure_radii(network, 128) == pytest.approx([radius / 2 for radius in published])


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = pcaug.PointNeXt(8, width=4)

    def forward(self, points):
        return self.inner(points)


def fit_and_save(module, path):
    fitter = build_trainer(limit_train_batches=1, limit_val_batches=0)
    fitter.fit(module, build_shapes(num_points=64))
    fitter.save_checkpoint(path)
    return path


def rewrite_as_format_2(path):
    checkpoint = torch.load(path)
    checkpoint[METADATA_KEY]["format_version"] = 2
    del checkpoint[METADATA_KEY]["training_point_counts"]
    torch.save(checkpoint, path)


def test_a_trained_network_keeps_its_radii_at_other_point_counts(measure_radii, tmp_path):
    module = pcaug.ClassificationModule(Wrapper())
    path = fit_and_save(module, tmp_path / "last.ckpt")
    loaded = pcaug.ClassificationModule.load_from_checkpoint(path, classifier=Wrapper())
    expected = pytest.approx([4 * radius for radius in NETWORKS["PointNeXt"][1]])
    for network, point_count in (module, 32), (loaded, 32), (loaded, 1024):
        assert measure_radii(network, point_count) == expected


def test_a_format_2_network_keeps_the_published_radii_through_training(measure_radii, tmp_path):
    path = fit_and_save(pcaug.ClassificationModule(Wrapper()), tmp_path / "last.ckpt")
    rewrite_as_format_2(path)
    for _ in range(2):
        loaded = pcaug.ClassificationModule.load_from_checkpoint(path, classifier=Wrapper())
        assert measure_radii(loaded, 64) == NETWORKS["PointNeXt"][1]
        fit_and_save(loaded.train(), path)


def test_a_format_2_generator_keeps_its_mask(measure_radii, tmp_path):
    components = pcaug.AdaptPointGenerator(4, 4), pcaug.Discriminator((8, 8), (8, 4))
    path = fit_and_save(pcaug.AdaptPointModule(Wrapper(), *components), tmp_path / "last.ckpt")
    checkpoint = torch.load(path)
    for specification in (
        checkpoint[METADATA_KEY]["generator"],
        checkpoint["hyper_parameters"]["generator"],
    ):
        specification["init_args"] = {"width": 4, "k": 4}
    torch.save(checkpoint, path)
    rewrite_as_format_2(path)
    loaded = pcaug.ClassificationModule.load_from_checkpoint(path, classifier=Wrapper())
    for generator in loaded.generator, pcaug.FrozenGenerator(path).generator:
        assert generator.resample is False
        assert measure_radii(generator, 64) == NETWORKS["AdaptPointGenerator"][1]
