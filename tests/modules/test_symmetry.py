"""`SymmetryGenerator`, alone and in `AdversarialModule`."""

import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import seed_everything
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lightning_pcaug as pcaug
from tests.modules.helpers import flatten_weights
from tests.parts import ConstantGeneratorLoss, TinyNet, build_loader, build_trainer

build_generator = partial(pcaug.SymmetryGenerator, k=4, widths=(4, 4, 8))


def recover_matrices(points, generated):
    """Return the linear map about each cloud's mean."""
    centre = points.mean(1, keepdim=True)
    return torch.linalg.lstsq(points - centre, generated - centre).solution


@pytest.mark.parametrize("up_axis", "xyz")
def test_it_starts_uniform_over_the_eight_upright_symmetries(up_axis):
    points = (torch.randn(1, 12, 3) + 5).repeat(400, 1, 1)
    generated = build_generator(transforms=[])(pcaug.Clouds(points, up_axis=up_axis)).points
    matrices, up_index = recover_matrices(points, generated), "xyz".index(up_axis)
    torch.testing.assert_close(
        matrices @ matrices.mT, torch.eye(3).expand(400, 3, 3), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(generated[..., up_index], points[..., up_index])
    _, counts = matrices.round().long().unique(dim=0, return_counts=True)
    assert len(counts) == 8
    assert counts.min() > 25


def test_normals_follow_the_symmetry():
    directions = F.normalize(torch.randn(16, 10, 3), dim=2)
    sphere = torch.cat([directions, -directions], 1)
    generated = build_generator(transforms=[], normals=True)(torch.cat([sphere, sphere], 2))
    torch.testing.assert_close(generated[..., 3:], generated[..., :3])
    assert not torch.allclose(generated[..., :3], sphere)


def test_the_result_does_not_depend_on_the_unit_or_the_origin():
    generator, points = build_generator().eval(), torch.randn(6, 20, 3)
    nn.init.normal_(generator.head[-1].weight)
    expected = generator(points, torch.Generator().manual_seed(0)) * 100 + 500
    actual = generator(points * 100 + 500, torch.Generator().manual_seed(0))
    torch.testing.assert_close(actual, expected, atol=1e-2, rtol=0)


def test_clouds_of_unequal_sizes_keep_their_sizes():
    clouds = pcaug.Clouds(torch.randn(30, 3), offsets=torch.tensor([0, 12, 30]))
    assert build_generator()(clouds).offsets.tolist() == [0, 12, 30]


class AxisClassifier(nn.Module):
    """Gives class 0 to a cloud whose first point has x = 1, class 1 if z = 1, and else class 2."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(()))

    def forward(self, points):
        x, _, z = (points[:, 0] - points.mean(1)).relu().unbind(1)
        return 3 * torch.stack([x, z, 1 - x - z], 1) + 0 * self.unused


def test_it_learns_the_symmetries_that_keep_each_class():
    seed_everything(0, verbose=False)
    labels = torch.arange(64) % 2
    points = 0.01 * torch.randn(64, 8, 3)
    points[torch.arange(64), 0, 2 * labels] = 1
    generator = build_generator(transforms=[], perplexity=2.2)
    module = pcaug.AdversarialModule(
        AxisClassifier(),
        generator,
        generator_optimizer=partial(torch.optim.Adam, lr=0.02),
        feature_weight=0,
        label_smoothing=0,
        replay_share=0,
    )
    build_trainer(max_epochs=60).fit(module, DataLoader(TensorDataset(points, labels), 64))

    sample = generator.sample(pcaug.Clouds(points, per_cloud={"label": labels}))
    logits = module(sample.clouds.points)
    is_label_kept = logits[torch.arange(64), labels] > 2
    assert is_label_kept.float().mean() > 0.85  # 2 of the 8 symmetries keep a label
    entropy = torch.special.entr(sample.probabilities).sum(1).mean()
    assert entropy.item() == pytest.approx(math.log(2.2), abs=0.15)


@pytest.mark.parametrize("mixer", [None, pcaug.PointCutMix(p=1)])
def test_a_step_calls_the_classifier_twice_and_trains_both_networks(mixer):
    module = pcaug.AdversarialModule(TinyNet(4), build_generator(), mixer)
    before = [flatten_weights(network) for network in module.networks()]
    build_trainer().fit(module, build_loader(3))
    assert module.classifier.features[1].num_batches_tracked == 6
    for network, weights in zip(module.networks(), before, strict=True):
        assert not torch.equal(flatten_weights(network), weights)
    assert module.generator.class_offsets.any(1).nonzero().flatten().tolist() == [0, 1, 2, 3]


class RandomReflection(pcaug.SamplingGenerator):
    """Reflects each cloud with a learned probability, which is trained by REINFORCE."""

    def __init__(self):
        super().__init__()
        self.logit = nn.Parameter(torch.zeros(()))

    def sample(self, clouds, rng=None):
        distribution = torch.distributions.Bernoulli(logits=self.logit)
        is_reflected = distribution.sample([clouds.batch_size])
        return SimpleNamespace(
            clouds=clouds.with_points(clouds.points * (1 - 2 * is_reflected)[:, None, None]),
            compute_loss=lambda increase: (distribution.log_prob(is_reflected) * increase).mean(),
        )


def test_a_custom_sampling_generator_is_trained_by_its_own_loss():
    seed_everything(0, verbose=False)
    points = torch.zeros(32, 8, 3)
    points[:, 0, 0] = 1
    module = pcaug.AdversarialModule(
        AxisClassifier(),
        RandomReflection(),
        generator_optimizer=partial(torch.optim.SGD, lr=1),
        feature_weight=0,
        replay_share=0,
    )
    build_trainer(max_epochs=5).fit(
        module, DataLoader(TensorDataset(points, torch.zeros(32).long()), 32)
    )
    assert module.generator.logit < -1  # A reflection changes the predicted class.
    assert module.generator(points).shape == points.shape


def test_a_frozen_generator_only_augments():
    module = pcaug.AdversarialModule(TinyNet(4), build_generator().requires_grad_(False))
    before = flatten_weights(module.generator)
    fit_trainer = build_trainer()
    fit_trainer.fit(module, build_loader(2))
    assert torch.equal(flatten_weights(module.generator), before)
    assert fit_trainer.callback_metrics["train/emd"] > 0


def test_a_trained_generator_becomes_a_transform(tmp_path):
    module = pcaug.AdversarialModule(TinyNet(4), build_generator([pcaug.SmoothWarp(0.3)]))
    fit_trainer = build_trainer()
    fit_trainer.fit(module, build_loader(2))
    fit_trainer.save_checkpoint(tmp_path / "run.ckpt")
    points = torch.randn(4, 24, 3)
    actual, expected = (
        generator(points, torch.Generator().manual_seed(0))
        for generator in (pcaug.FrozenGenerator(tmp_path / "run.ckpt"), module.generator.eval())
    )
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(
    ("module_class", "options", "name"),
    [
        (pcaug.AdversarialModule, {"hardness_weight": 3}, "hardness_weight"),
        (pcaug.AdversarialModule, {"emd_weight": 1}, "emd_weight"),
        (ConstantGeneratorLoss, {}, "ConstantGeneratorLoss.generator_loss"),
        (pcaug.AdaptPointModule, {}, "AdaptPointModule.shape_loss"),
    ],
)
def test_a_change_of_the_unused_loss_is_an_error(module_class, options, name):
    with pytest.raises(ValueError, match=f"{name}.* no effect.*edgeconv-hardness"):
        module_class(TinyNet(4), build_generator(), **options)
