import pytest
import torch

from lightning_pcaug import models
from lightning_pcaug.callbacks.batch_norm import estimate_statistics
from lightning_pcaug.models.dela_layers import ResidualBlock
from lightning_pcaug.modes import find_tracking_norms
from tests.models import textbook_dela
from tests.models.test_layers import assert_near
from tests.models.test_networks import SMALL_DELA, compare, randomize_weights

SMALL_HEAD = {"embedding": 48, "head_widths": [16], "dropout": 0}


def build_points(batch_size=6, point_count=200, channel_count=3):
    return torch.rand(batch_size, point_count, channel_count) * torch.rand(batch_size, 1, 1).add(1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"strides": [2, 2, 3], "position_widths": [8, 12]},
        {"in_channels": 5, "position_widths": [11]},
    ],
)
def test_the_classifier_equals_its_reference(device, options):
    options = SMALL_DELA | SMALL_HEAD | options
    fast = randomize_weights(models.DeLA(5, drop_path=0, **options))
    points = build_points(channel_count=fast.in_channels).to(device)
    compare(fast, textbook_dela.DeLA(5, **options), points, torch.nn.Module.__call__)


def test_the_segmenter_equals_its_reference(device):
    def call(network, x):
        logits, features, _ = network.predict(x, torch.arange(len(x), device=device))
        return torch.cat([logits.flatten(1), features], 1)

    options = SMALL_DELA | {"head_width": 16}
    fast = randomize_weights(models.DeLASegmenter(drop_path=0, **options))
    compare(fast, textbook_dela.DeLASegmenter(**options), build_points().to(device), call)


def build_trained_segmenter(points):
    """Return a segmenter in evaluation mode, whose running statistics are those of `points`."""
    torch.manual_seed(1)
    network = randomize_weights(models.DeLASegmenter(5, 0, 4, head_width=16, **SMALL_DELA))
    estimate_statistics(network, find_tracking_norms(network), [(points,)])
    return network.eval()


@pytest.mark.parametrize(("unit", "origin"), [(2**-14, 0), (2**10, 0), (1, 100)])
def test_logits_do_not_depend_on_the_unit_or_the_origin(unit, origin):
    points = build_points(channel_count=4).mul(1024).round() / 1024
    converted = torch.cat([points[..., :3] * unit + origin, points[..., 3:]], 2)
    expected = build_trained_segmenter(points)(points)
    assert_near(build_trained_segmenter(converted)(converted), expected.double(), 1e-3)


def test_the_size_of_a_cloud_is_visible_in_evaluation():
    points = build_points(channel_count=4)
    network, enlarged = build_trained_segmenter(points), points * torch.tensor([2, 2, 2, 1])
    assert (network(enlarged) - network(points)).abs().mean() > 0.1


def test_logits_follow_their_points_under_a_permutation():
    points = build_points(channel_count=4)
    network = build_trained_segmenter(points)
    # Farthest-point sampling starts at the first point.
    permutation = torch.cat([torch.tensor([0]), 1 + torch.randperm(points.shape[1] - 1)])
    assert_near(network(points[:, permutation]), network(points)[:, permutation].double(), 1e-4)


@pytest.mark.parametrize("extent", [(0, 0, 0), (1, 0, 1)])
def test_coincident_and_planar_clouds_have_finite_gradients(extent):
    network = randomize_weights(models.DeLASegmenter(5, 0, head_width=16, **SMALL_DELA))
    network(build_points() * torch.tensor(extent)).square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_drop_path_skips_whole_clouds_and_only_in_training():
    block, x = ResidualBlock(8, depth=0, drop_path=0.25), torch.randn(400, 3, 8)
    is_skipped = (block(x, None) == x).all(2)
    assert torch.equal(is_skipped.all(1), is_skipped.any(1))
    assert 70 < is_skipped.all(1).sum() < 130
    assert not (block.eval()(x, None) == x).all(2).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"widths": [8, 8]}, "one value for each stage"),
        ({"strides": [1, 0, 4]}, "strides"),
        ({"depths": [1, -1, 1]}, "depths"),
        ({"position_widths": []}, "position_widths"),
        ({"drop_path": 2}, "drop_path"),
    ],
)
def test_invalid_sizes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        models.DeLA(**options)
