import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lightning_pcaug as pcaug
from tests.models import textbook
from tests.models.test_networks import CLASSIFIERS, randomize_weights

MAXIMA = [
    lambda x: x.max(1).values,
    lambda x: torch.max(x.mT, dim=-1, keepdim=True)[0][..., 0],
    lambda x: x.amax(dim=[1]),
    lambda x: F.adaptive_max_pool1d(x.mT, 1).flatten(1),
    lambda x: nn.MaxPool1d(x.shape[1])(x.mT).flatten(1),
    lambda x: F.max_pool2d(x.mT[..., None], (x.shape[1], 1)).flatten(1),
]


class Pooling(nn.Module):
    def __init__(self, maximum):
        super().__init__()
        self.maximum = maximum

    def forward(self, points):
        pooled = self.maximum(points)
        return pooled + 0 * pooled.max(1, keepdim=True).values


@pytest.mark.parametrize("maximum", MAXIMA)
def test_a_hand_computed_case(maximum):
    # Two channels go to the last point and one each to two others: H = 1.5 bits of 2, so 3 stay.
    spread = torch.tensor([[1.0, 1, 1, 1], [2, 2, 5, 1], [3, 1, 2, 6], [9, 9, 1, 1]])
    # One point is the argmax of all channels, so H = 0, and only the first stays.
    peaked = torch.tensor([[1.0, 2, 3, 4], [9, 9, 9, 9], [5, 5, 5, 5], [6, 6, 6, 6]])
    points, network = torch.stack([spread, peaked, spread]), Pooling(maximum)
    assert pcaug.influence(network, points)[:2].tolist() == [[0, 1, 1, 2], [0, 4, 0, 0]]
    assert pcaug.refocused(network, points).tolist() == [[3, 2, 5, 6], [1, 2, 3, 4], [3, 2, 5, 6]]


@pytest.mark.parametrize("name", ["PointNet", "DGCNN"])
def test_fast_networks_refocus_as_their_references_do_cloud_by_cloud(name, device):
    fast = randomize_weights(getattr(pcaug, name)(5)).to(device).eval()
    reference = textbook.copy_weights(fast, getattr(textbook, name)(5)).to(device).eval()
    outputs, points = [], torch.rand(4, 70, 3, device=device)
    last = reference.encoder if name == "PointNet" else reference.embedding
    last.register_forward_hook(lambda _, __, output: outputs.append(output[0]))
    expected = []
    for cloud in points:
        reference(cloud[None])
        values, point_indices = outputs[-1].max(1)
        counts = point_indices[values != 0].bincount(minlength=70)
        fractions = counts[counts > 0] / counts.sum()
        retained = math.floor(-(fractions * fractions.log()).sum() / math.log(70) * 70)
        assert 35 < retained < 70
        expected.append(reference(cloud[counts.argsort(stable=True)[:retained]][None]))
    torch.testing.assert_close(
        pcaug.refocused(fast, points), torch.cat(expected), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_an_outlier_is_influential_in_every_network(name):
    network, points = getattr(pcaug, name)(5), torch.rand(4, 64, 3) - 0.5
    torch.optim.swa_utils.update_bn([points], network)
    points[:, 37] = 9
    counts = pcaug.influence(network.eval(), points)
    assert (counts[:, 37] > 3 * counts.mean(1)).all()
    assert pcaug.refocused(network, points).shape == (4, 5)


def test_refocus_drop_removes_the_most_influential_points_first():
    module = pcaug.ClassificationModule(Pooling(MAXIMA[0]), refocus_drop=0.75)
    points, sizes = torch.rand(2, 8, 3), set()
    points[:, 2] = 9
    for _ in range(60):
        retained, _ = module.augment(points, torch.arange(2))
        sizes.add(retained.shape[1])
        order = [0, 1, 3, 4, 5, 6, 7, 2]
        assert torch.equal(retained, points[:, sorted(order[: retained.shape[1]])])
    assert (sizes, module.classifier.training) == ({3, 4, 5, 6, 7, 8}, True)


def test_a_network_without_such_a_maximum_is_rejected():
    points = torch.rand(2, 8, 3)
    for pool, message in (
        (lambda x: x.mean(1), "takes none"),
        (lambda x: x[:, :4].amax(1), "over 4"),
    ):
        with pytest.raises(ValueError, match=message):
            pcaug.refocused(Pooling(pool), points)
    with pytest.raises(ValueError, match="segmentation must label them all"):
        pcaug.ClassificationModule(pcaug.PointNetSegmenter(), refocus=True)
