"""What a training loop does with labels, applied to `MixedLabels`."""

import copy
import pickle

import pytest
import torch
from lightning.pytorch.utilities import move_data_to_device
from torch.nn import functional as F

import lightning_pcaug as pcaug
from tests.structures import pyg


@pytest.fixture
def labels():
    """The labels of five clouds after two mixers."""
    mixer = pcaug.PointCutMix(p=1)
    mixed = mixer(torch.randn(5, 16, 3), torch.arange(5, dtype=torch.int32))
    return mixer(mixed.points, mixed.labels).labels


def test_the_length_is_the_batch_size(labels):
    assert len(labels) == labels.size(0) == 5
    assert labels.shape == labels.size() == (5,)


def test_every_tensor_moves_to_the_device(labels):
    for moved in labels.to("meta", non_blocking=True), move_data_to_device([labels], "meta")[0]:
        assert moved.weight.is_meta
        assert all(tensor.is_meta for tensor in (*moved.own, *moved.partner))


def test_a_conversion_keeps_the_mixing_weights(labels):
    for converted in labels.cpu().long(), labels.to(torch.long), labels.to("cpu", torch.long):
        assert converted.primary.dtype == torch.int64
        assert torch.equal(converted.soft(5), labels.soft(5))


def test_labels_are_unpacked_and_copied_as_a_named_tuple(labels):
    own, partner, weight = labels
    copies = [pcaug.MixedLabels(own, partner, weight), labels._replace(weight=weight)]
    copies += [copy.deepcopy(labels), pickle.loads(pickle.dumps(labels))]
    logits = torch.randn(5, 5)
    for each in copies:
        assert F.cross_entropy(logits, each) == F.cross_entropy(logits, labels)


def test_a_mixed_pyg_batch_splits_after_its_labels_are_converted():
    graphs = [pyg.Data(pos=torch.randn(16 + k, 3), y=torch.tensor([k])) for k in range(4)]
    batch = pcaug.Compose([pcaug.PointCutMix(p=1)])(pyg.Batch.from_data_list(graphs))
    with pytest.raises(TypeError, match=r"batch\.y = batch\.y\.soft"):
        batch.to_data_list()
    batch.y = batch.y.soft(4)
    assert torch.equal(torch.cat([graph.y for graph in batch.to_data_list()]), batch.y)
