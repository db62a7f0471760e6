"""AdaptPoint's networks against reference implementations of its paper."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm

import lightning_pcaug as pcaug
from lightning_pcaug.augment.geometry import build_rotation_matrix, to_unit_ball
from lightning_pcaug.models.discriminator import SpectralLinear
from tests.models.test_layers import assert_near
from tests.models.test_networks import compare, randomize_weights
from tests.models.textbook import Unit, ball_query, farthest_point_sample, gather_rows
from tests.models.textbook_parts import concatenate_per_cloud, upsample


def build_linear_norm(inputs, outputs, bias=False):
    return Unit(inputs, outputs, slope=1.0, bias=bias)


class Stage(nn.Module):
    def __init__(self, width, radius):
        super().__init__()
        self.radius, self.widen = radius, Unit(width, 2 * width, bias=False)
        self.gain, self.offset = (nn.Parameter(torch.ones(2 * width)) for _ in range(2))

    def forward(self, xyz, x):
        x, centre_indices = self.widen(x).mT, farthest_point_sample(xyz.detach(), xyz.shape[1] // 2)
        ball = ball_query(xyz, gather_rows(xyz, centre_indices), self.radius, 6)
        differences = gather_rows(x, ball) - gather_rows(x, centre_indices)[:, :, None]
        return gather_rows(xyz, centre_indices), (self.gain * differences + self.offset).max(
            2
        ).values.mT


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.project = nn.Conv1d(width, 3 * width, 1, bias=False)
        self.place = build_linear_norm(3, width, True)
        self.output = build_linear_norm(width, width, True)

    def forward(self, x, xyz):
        position = self.place((xyz - xyz.mean(1, keepdim=True)).mT)
        q, k, v = (
            (projection + position).unflatten(1, (4, -1))
            for projection in self.project(x).chunk(3, 1)
        )
        weights = (q.mT @ k / math.sqrt(q.shape[2])).softmax(3)
        return x + self.output((v @ weights.mT).flatten(1, 2))


class ReferenceGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = Unit(3, 8, bias=False)
        self.stages = nn.ModuleList(Stage(8 * 2**n, 0.1 * 2**n) for n in range(4))
        self.moves = nn.ModuleDict(
            {
                "attention": Attention(128),
                "summary": build_linear_norm(3, 128),
                "output": build_linear_norm(256, 9),
            }
        )
        upward = nn.ModuleList(Unit(3 * width, width, bias=False) for width in (64, 32, 16, 8))
        heads = {
            "local": build_linear_norm(8, 3),
            "summary": build_linear_norm(128, 3),
            "output": build_linear_norm(6, 2),
        }
        self.masker = nn.ModuleDict({"upward": upward, "attention": Attention(8), **heads})

    def forward(self, points, rng):
        def draw(*shape):
            return torch.rand(shape, generator=rng).to(points)

        def draw_axis_mask(*shape):
            code = 1 + (7 * draw(*shape)).long()
            return torch.stack([code % 2, code // 2 % 2, code // 4], -1)

        centre = points.mean(1, keepdim=True)
        size = (points - centre).norm(dim=2).max(1).values[:, None, None]
        xyz, batch = (points - centre) / size, len(points)
        levels = [(xyz, self.stem(xyz.mT))]
        for stage in self.stages:
            levels.append(stage(*levels[-1]))
        anchors = gather_rows(xyz, farthest_point_sample(xyz.detach(), 4))
        values = self.compute_anchor_values(anchors, *levels[-1])

        is_rotated, is_scaled, is_translated = draw(3, batch, 4, 1) < 0.5
        axes = draw_axis_mask(batch, 4)
        rotation = build_rotation_matrix(math.radians(10) * values[..., :3].tanh() * is_rotated)
        scale = 1 + 2 * values[..., 3:6].sigmoid() * is_scaled * axes
        translation = 0.25 * values[..., 6:].tanh() * is_translated * axes
        offsets = xyz[:, None] - anchors[:, :, None]
        moved = offsets @ rotation @ scale.diag_embed() + (translation + anchors)[:, :, None]
        weights = torch.exp(-(offsets * draw_axis_mask(batch, 1, 1)).square().sum(3, True) / 0.5)
        deformed = to_unit_ball((weights * moved).sum(1) / weights.sum(1))

        # The difference of two Gumbel draws is a logistic one.
        noise = F.pad(draw(batch, xyz.shape[1], 1).logit(), (0, 1))
        soft = ((self.compute_mask_logits(levels) + noise) / 0.1).softmax(2)
        hard = F.one_hot(soft.argmax(2), 2) - soft.detach() + soft
        return centre + size * deformed * hard[..., :1]

    def compute_anchor_values(self, anchors, xyz, x):
        neighbours = torch.cdist(anchors, xyz).topk(6, largest=False).indices
        local = self.moves.attention(gather_rows(x.mT, neighbours).max(2).values.mT, anchors)
        summary = self.moves.summary(anchors.mT).max(2).values
        return self.moves.output(concatenate_per_cloud(local, summary)).mT

    def compute_mask_logits(self, levels):
        xyz, x = levels[-1]
        summary = self.masker.summary(x).max(2).values
        for layer, (fine_xyz, fine) in zip(self.masker.upward, levels[-2::-1], strict=True):
            xyz, x = fine_xyz, layer(torch.cat([fine, upsample(xyz, x, fine_xyz, False)], 1))
        local = self.masker.local(self.masker.attention(x, xyz))
        return self.masker.output(concatenate_per_cloud(local, summary)).mT


def test_the_generator_equals_its_reference(device):
    generator = randomize_weights(
        pcaug.AdaptPointGenerator(width=8, k=6, resample=False, radius=0.1)
    )
    for stage in generator.stages:
        nn.init.normal_(stage.gain)
    points = (torch.randn(6, 128, 3) * torch.rand(6, 1, 3) + 2).to(device)
    compare(
        generator,
        ReferenceGenerator(),
        points,
        lambda net, x: net(x, torch.Generator().manual_seed(0)),
    )


@pytest.mark.parametrize("size", [2, 5, 70])
def test_without_resampling_masked_points_go_to_the_centre_and_other_channels_stay(size):
    points = torch.rand(8, size, 4)
    augmented = pcaug.AdaptPointGenerator(width=4, resample=False)(points)
    masked = (augmented[..., :3] - points[..., :3].mean(1, keepdim=True)).norm(dim=2) < 1e-6
    assert 0 < masked.float().mean() < 1
    assert torch.equal(augmented[..., 3], points[..., 3])


def build_indexed_points(size):
    """Points on a sphere, each with its index as a fourth channel."""
    indices = torch.arange(size).expand(4, size)[..., None]
    return torch.cat([F.normalize(torch.randn(4, size, 3), dim=2), indices], 2)


@pytest.mark.parametrize("size", [128, 1024])
def test_resampling_leaves_no_duplicate_masked_points(size):
    points = build_indexed_points(size)
    augmented = pcaug.AdaptPointGenerator(width=4)(points)
    assert augmented.shape == points.shape
    offsets = augmented[..., :3] - points[..., :3].mean(1, keepdim=True)
    assert offsets.norm(dim=2).min() > 1e-3
    assert max(cloud.unique(dim=0, return_counts=True)[1].max() for cloud in augmented) <= 4


@pytest.mark.parametrize("size", [1, 2, 5])
def test_tiny_clouds_are_resampled(size):
    augmented = pcaug.AdaptPointGenerator(width=4)(build_indexed_points(size))
    assert augmented.shape == (4, size, 4)
    assert augmented.isfinite().all()


class MaskUpperHalf(nn.Module):
    def forward(self, levels):
        return F.pad(-1e6 * levels[0].xyz[..., 1:2], (0, 1))


@pytest.mark.parametrize(("size", "low", "high"), [(1024, 0, 0), (128, 0.45, 0.55)])
def test_the_mask_removes_its_region_unless_points_are_few(size, low, high):
    points = build_indexed_points(size)
    generator = pcaug.AdaptPointGenerator(width=4, degrees=0, scale=1, shift=0)
    generator.masker = MaskUpperHalf()
    augmented = generator(points)
    heights = points[..., 1] - points[..., 1].mean(1, keepdim=True)
    source_heights = heights.gather(1, augmented[..., 3].long())
    assert low <= (source_heights > 1e-3).float().mean() <= high


def test_the_mask_has_a_gradient_after_resampling():
    generator = pcaug.AdaptPointGenerator(width=4)
    generator(build_indexed_points(256)).square().sum().backward()
    assert generator.masker.output.linear.weight.grad.abs().sum() > 0


def test_labelled_points_are_not_masked():
    clouds = pcaug.Clouds(torch.rand(2, 30, 3), per_point={"parts": torch.zeros(2, 30)})
    augmented = pcaug.AdaptPointGenerator(width=4)(clouds)
    assert (len(augmented.points[0].unique(dim=0)), augmented.per_point) == (30, clouds.per_point)


def test_spectral_norm_equals_the_torch_parametrization():
    spectral = SpectralLinear(5, 7)
    reference = nn.Linear(5, 7)
    reference.load_state_dict({"weight": spectral.weight, "bias": spectral.bias})
    reference, x = spectral_norm(reference), torch.randn(3, 5)
    for _ in range(300):
        actual, expected = spectral(x), reference(x)
    torch.testing.assert_close(actual, expected)
    gradients = (
        torch.autograd.grad(actual.sin().sum(), spectral.weight),
        torch.autograd.grad(expected.sin().sum(), reference.parametrizations.weight.original),
    )
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_the_discriminator_equals_its_reference(device):
    fast = pcaug.Discriminator((8, 16, 32), (16, 8, 3)).to(device).eval()
    reference, points = copy.deepcopy(fast).double(), torch.randn(4, 100, 3, device=device)
    actual = fast(points)
    expected = reference.head(reference.pooled(reference.local(points.double())).relu().amax(1))[
        :, 0
    ]
    assert_near(actual, expected, 1e-5)
    for network, logits in (fast, actual), (reference, expected):
        logits.sum().backward()
        network.flat = torch.cat([p.grad.flatten() for p in network.parameters()])
    assert_near(fast.flat, reference.flat, 1e-4)
