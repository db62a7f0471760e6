import pytest
import torch

from lightning_pcaug import models
from lightning_pcaug.models.radii import fix_radii
from tests.models import textbook_parts, textbook_pointnext
from tests.models.test_networks import build_network, compare, randomize_weights

SEGMENTERS = [
    "PointNetSegmenter",
    "PointNet2Segmenter",
    "DGCNNSegmenter",
    "PointNeXtSegmenter",
    "DeLASegmenter",
]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("PointNetSegmenter", {}),
        ("PointNet2Segmenter", {"dropout": 0, "centres": (24, 8)}),
        ("PointNet2Segmenter", {"dropout": 0, "centres": (12, 4), "multi_scale": True}),
        ("DGCNNSegmenter", {"dropout": 0, "k": 8}),
        ("PointNeXtSegmenter", {"dropout": 0}),
    ],
)
def test_segmenters_equal_their_references(device, name, options):
    def call(network, x):
        logits, features, regulariser = network.predict(x, torch.arange(len(x), device=device))
        return torch.cat([logits.flatten(1) + 100 * regulariser, features], 1)

    references = textbook_pointnext if name == "PointNeXtSegmenter" else textbook_parts
    fast, reference = (getattr(namespace, name)(**options) for namespace in (models, references))
    fix_radii(fast, 1024)  # the references have the published radii
    points = (torch.rand(8, 40, 3) * torch.rand(8, 1, 3)).to(device)
    compare(randomize_weights(fast), reference, points, call)


@pytest.mark.parametrize("name", SEGMENTERS)
def test_evaluation_on_the_fast_paths_equals_float64(device, name):
    network = randomize_weights(build_network(name, 7, 0, in_channels=6)).to(device).eval()
    points = torch.rand(3, 90, 6, device=device)
    with torch.no_grad():
        fast, single_cloud = network(points), network(points[:1])
        exact = network.double()(points.double())
    assert fast.shape == (3, 90, 7)
    torch.testing.assert_close(fast, exact.float(), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(single_cloud, fast[:1], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", SEGMENTERS)
def test_the_category_is_indices_or_soft_labels_and_is_checked(name):
    network, points = build_network(name, 5, 3).eval(), torch.rand(2, 6, 3)
    logits = network(points, torch.tensor([2, 0]))
    assert torch.equal(logits, network(points, torch.tensor([[0.0, 0, 1], [1, 0, 0]])))
    assert not torch.equal(logits, network(points, torch.tensor([1, 1])))
    for category, message in [(None, "needs each"), ([0, 3], "0 to 2"), ([0], r"\[2\] integers")]:
        with pytest.raises(ValueError, match=message):
            network(points, category and torch.tensor(category))
